//! A `mayfly dev` fleet that ends with this process.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mayfly_client::Config;
use tempfile::TempDir;

pub struct Dev {
    pub config: Config,
    process: Child,
    _dir: TempDir,
}

impl Dev {
    pub fn start(args: &[&str]) -> Result<Self> {
        let dir = crate::scratch()?;
        let mut command = Command::new(crate::mayfly()?);
        command
            .args(["dev", "--lifeline", "--dir"])
            .arg(dir.path())
            .args(args)
            .stdin(Stdio::piped());
        let mut process =
            command.spawn().context("can't start the `mayfly` beside this program")?;
        let env = loop {
            ensure!(process.try_wait()?.is_none(), "the fleet did not start");
            match fs::read_to_string(dir.path().join("env")) {
                Ok(env) => break env,
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        };
        let value =
            |prefix| env.lines().find_map(|line| line.strip_prefix(prefix)).unwrap_or_default();
        let config = Config::new(value("export MAYFLY_URL="), value("export MAYFLY_API_KEY="));
        Ok(Self { config, process, _dir: dir })
    }
}

impl Drop for Dev {
    /// Waiting closes its stdin first.
    fn drop(&mut self) {
        drop(self.process.wait());
    }
}
