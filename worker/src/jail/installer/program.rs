//! Runs the host's own programs for the installer.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use std::{env, thread};

use anyhow::{Context, Result, bail};

use super::SHUTDOWN_GRACE;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// All that is passed on of the worker's environment, which may hold its token.
const KEPT: [&str; 4] = ["APT_CONFIG", "http_proxy", "https_proxy", "no_proxy"];
/// In the helper's home. It holds all that the last program printed.
const LOG: &str = "install.log";
/// The end of that goes into a rollout's reason, which is cut off at `MAX_REASON_BYTES`.
const TAIL_BYTES: u16 = 600;
/// How `timeout` exits when it has had to step in.
const TIMED_OUT: i32 = 124;

pub struct Programs {
    log: PathBuf,
    pub environment: Vec<(&'static str, OsString)>,
}

impl Programs {
    pub fn new(home: &Path) -> Self {
        let kept = KEPT.into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
        let fixed = [("PATH", PATH), ("LC_ALL", "C.UTF-8"), ("HOME", "/root")];
        let environment = kept.chain(fixed.map(|(name, value)| (name, value.into()))).collect();
        Self { log: home.join(LOG), environment }
    }

    /// The limit is there because requests are served one at a time.
    fn command(&self, minutes: u32, words: &[&OsStr]) -> Result<Command> {
        let (mut command, log) = (Command::new("timeout"), File::create(&self.log)?);
        command.args(["--kill-after=30s", &format!("{minutes}m")]).args(words);
        command.env_clear().envs(self.environment.clone());
        // A file, since a daemon that the program starts would hold a pipe open.
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    pub fn run(&self, what: &str, minutes: u32, words: &[&OsStr]) -> Result<()> {
        let status = self.command(minutes, words)?.status().context("can't run timeout")?;
        if status.signal() == Some(libc::SIGTERM) || status.code() == Some(128 + libc::SIGTERM) {
            thread::sleep(SHUTDOWN_GRACE);
        }
        match status.code() {
            Some(0) => Ok(()),
            Some(TIMED_OUT) => bail!("{what} took over {minutes} minutes: {}", self.tail()?),
            _ => bail!("{what} failed ({status}): {}", self.tail()?),
        }
    }

    /// `read` may stop early. If it finds nothing, the program must have succeeded.
    pub fn search<T>(
        &self,
        words: &[&OsStr],
        read: impl FnOnce(ChildStdout) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut command = self.command(5, words)?;
        let mut child = command.stdout(Stdio::piped()).spawn().context("can't run timeout")?;
        let found = read(child.stdout.take().expect("it is piped"));
        if !child.wait()?.success() && !matches!(found, Ok(Some(_))) {
            bail!("{} failed: {}", words[0].display(), self.tail()?);
        }
        found
    }

    /// As one line.
    fn tail(&self) -> Result<String> {
        let (mut log, mut bytes) = (File::open(&self.log)?, Vec::new());
        let start = log.metadata()?.len().saturating_sub(TAIL_BYTES.into());
        log.seek(SeekFrom::Start(start))?;
        log.take(TAIL_BYTES.into()).read_to_end(&mut bytes)?;
        let text = String::from_utf8_lossy(&bytes);
        let lines = text.split(char::is_control).map(str::trim).filter(|line| !line.is_empty());
        let tail = Vec::from_iter(lines).join(" | ");
        let cut = tail.ceil_char_boundary(tail.len().saturating_sub(TAIL_BYTES.into()));
        Ok(match (start, cut) {
            (0, 0) if tail.is_empty() => "it printed nothing".into(),
            (0, 0) => tail,
            _ => format!("...{} (all of it is in {})", &tail[cut..], self.log.display()),
        })
    }
}
