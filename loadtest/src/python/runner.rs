//! A Python process that runs one command through the client, as often as it is asked to.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use mayfly_client::Config;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::cluster::until;
use crate::process::{Process, client_of};
use crate::timed::Job;

pub struct Runner {
    socket: PathBuf,
    _process: Process,
    _dir: TempDir,
}

impl Runner {
    pub async fn start(python: &Path, config: &Config, argv: &[&str]) -> Result<Self> {
        // Whoever reaches the socket runs tasks with the caller's key.
        let dir = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir()?;
        let (socket, mut command) = (dir.path().join("socket"), client_of(config, python));
        command.args(["-Ic", include_str!("serve.py")]).arg(&socket).args(argv);
        let mut process = Process::spawn(&mut command)?;
        until("Python listens", async || {
            ensure!(process.is_running(), "{} can't run the client", python.display());
            Ok(socket.exists())
        })
        .await?;
        Ok(Self { socket, _process: process, _dir: dir })
    }

    /// The job must have the command that this was started with.
    pub async fn run(&self, job: &Job) -> Result<()> {
        let (mut stream, mut stdout) = (UnixStream::connect(&self.socket).await?, Vec::new());
        stream.write_all(&job.stdin).await?;
        stream.shutdown().await?;
        stream.read_to_end(&mut stdout).await?;
        ensure!(stdout == job.stdout, "a task went wrong in Python");
        Ok(())
    }
}
