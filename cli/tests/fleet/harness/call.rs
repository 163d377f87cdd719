//! One run of the binary.

use std::ffi::OsStr;
use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::eventually;

pub fn binary() -> PathBuf {
    std::env::var_os("MAYFLY_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_mayfly").into()).into()
}

/// The binary with these space-separated arguments, and no fleet in its environment.
pub fn mayfly(words: &str) -> Call {
    mayfly_at(&binary(), words)
}

pub(super) fn mayfly_at(program: &Path, words: &str) -> Call {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    command.env_remove("MAYFLY_URL").env_remove("MAYFLY_API_KEY").env_remove("MAYFLY_CA");
    command.env_remove("MAYFLY_REGION").env_remove("MAYFLY_UPSTREAM_PROXY");
    for name in mayfly_telemetry::ENDPOINT_VARIABLES {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Call(command)
}

pub struct Call(pub(super) Command);

impl Call {
    pub fn script(mut self, script: &str) -> Self {
        self.0.args(["--", "bash", "-c", script]);
        self
    }

    /// Further arguments, which may hold spaces.
    pub fn args<'a>(mut self, words: impl IntoIterator<Item = &'a str>) -> Self {
        self.0.args(words);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn in_folder(mut self, folder: impl AsRef<Path>) -> Self {
        self.0.current_dir(folder);
        self
    }

    /// Stdin is then a pipe that stays open until it is closed.
    pub fn with_stdin(mut self) -> Self {
        self.0.stdin(Stdio::piped());
        self
    }

    /// Stdin is then these bytes.
    pub fn given(mut self, data: impl AsRef<[u8]>) -> Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(data.as_ref()).and_then(|()| file.rewind()).unwrap();
        self.0.stdin(file);
        self
    }

    /// Sets what SIGHUP does, whatever the suite itself inherited.
    pub fn on_hangup(mut self, action: libc::sighandler_t) -> Self {
        // SAFETY: `signal` may be called between fork and exec.
        unsafe {
            self.0.pre_exec(move || {
                libc::signal(libc::SIGHUP, action);
                Ok(())
            })
        };
        self
    }

    pub fn spawn(self) -> Process {
        let (mut process, stdout) = self.spawn_unread();
        process.stdout = Collector::of(stdout);
        process
    }

    /// Leaves stdout for the test to read, or not.
    pub fn spawn_unread(mut self) -> (Process, ChildStdout) {
        let mut child = self.0.spawn().expect("the binary starts");
        let stdout = child.stdout.take().unwrap();
        let stderr = Collector::of(child.stderr.take().unwrap());
        (Process { child, stdout: Collector::default(), stderr }, stdout)
    }

    #[track_caller]
    pub fn finish(self) -> Finished {
        self.spawn().finish()
    }

    /// Stdout, of a call that must succeed.
    #[track_caller]
    pub fn ok(self) -> String {
        self.finish().expect(0).text()
    }

    /// The one line that a call prints, such as an id or a key.
    #[track_caller]
    pub fn word(self) -> String {
        self.ok().trim_end().into()
    }

    #[track_caller]
    pub fn refused(self, words: &str) {
        let end = self.finish().mentions(words);
        assert!(matches!(end.status, Some(1 | 125)), "{:?}: {}", end.status, end.stderr);
    }
}

/// Killed on drop.
pub struct Process {
    child: Child,
    stdout: Collector,
    stderr: Collector,
}

impl Process {
    pub fn send(&mut self, data: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(data.as_ref()).unwrap();
    }

    pub fn close_stdin(&mut self) {
        self.child.stdin = None;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout.data.lock().unwrap()).into()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        eventually(&format!("stdout holds {text:?}"), || {
            self.stdout().contains(text) || self.has_ended()
        });
        if !self.stdout().contains(text) {
            let end = self.finish();
            assert!(end.text().contains(text), "ended with no {text:?}: {}", end.stderr);
        }
    }

    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        eventually("the binary exits", || self.has_ended());
        Finished {
            status: self.child.wait().unwrap().code(),
            stdout: self.stdout.finish(),
            stderr: String::from_utf8_lossy(&self.stderr.finish()).into(),
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Default)]
struct Collector {
    data: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Collector {
    fn of(mut pipe: impl Read + Send + 'static) -> Self {
        let data = Arc::<Mutex<Vec<u8>>>::default();
        let kept = data.clone();
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                kept.lock().unwrap().extend_from_slice(&buffer[..count]);
            }
        });
        Self { data, reader: Some(reader) }
    }

    fn finish(&mut self) -> Vec<u8> {
        if let Some(reader) = self.reader.take() {
            eventually("nothing holds the binary's output open", || reader.is_finished());
        }
        self.data.lock().unwrap().clone()
    }
}

pub struct Finished {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn expect(self, status: i32) -> Self {
        let stdout = String::from_utf8_lossy(&self.stdout[..self.stdout.len().min(2000)]);
        assert_eq!(self.status, Some(status), "\nstdout: {stdout}\nstderr: {}", self.stderr);
        self
    }

    /// Stderr must be one line from Mayfly, with these words in it.
    #[track_caller]
    pub fn says(self, words: &str) -> Self {
        let stderr = &self.stderr;
        assert!(stderr.starts_with("mayfly: ") && stderr.lines().count() == 1, "{stderr:?}");
        assert!(stderr.contains(words), "no {words:?} in {stderr:?}");
        self
    }

    /// Stderr must have these words somewhere.
    #[track_caller]
    pub fn mentions(self, words: &str) -> Self {
        assert!(self.stderr.contains(words), "no {words:?} in {:?}", self.stderr);
        self
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).into()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.stdout).expect("stdout is one JSON value")
    }
}
