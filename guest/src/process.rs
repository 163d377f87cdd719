//! The agent's children: starting launchers, keeping one spare, and reaping.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use parking_lot::Mutex;
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{WaitOptions, WaitStatus};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use crate::cgroup::Cgroup;
use crate::launcher;
use crate::layout::Setting;

/// A launcher that waits for its job.
pub struct Process {
    pub pid: i32,
    pub job: pipe::Sender,
    pub stdin: pipe::Sender,
    pub stdout: pipe::Receiver,
    pub stderr: pipe::Receiver,
    pub exit: oneshot::Receiver<WaitStatus>,
    pub cgroup: Cgroup,
}

#[derive(Default)]
pub struct Children {
    pub setting: OnceLock<Setting>,
    waiting: Mutex<HashMap<u32, oneshot::Sender<WaitStatus>>>,
    spare: Mutex<Option<Process>>,
}

impl Children {
    /// Starts reaping. As PID 1 the agent inherits every orphan, so it waits for any child, and
    /// `tokio::process` would lose statuses to it.
    pub fn start() -> Result<Arc<Self>> {
        let children = Arc::<Self>::default();
        let mut deaths = signal(SignalKind::child())?;
        let reaper = Arc::clone(&children);
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                    let waiter = reaper.waiting.lock().remove(&pid.as_raw_pid().cast_unsigned());
                    if let Some(waiter) = waiter {
                        let _ = waiter.send(status);
                    }
                    // A fork bomb can die as fast as it is reaped.
                    tokio::task::coop::consume_budget().await;
                }
            }
        });
        Ok(children)
    }

    pub fn take(&self) -> Result<Process> {
        let alive = self.spare.lock().take().filter(|spare| spare.exit.is_empty());
        alive.map_or_else(|| self.spawn(), Ok)
    }

    pub fn keep_spare(&self) -> Result<()> {
        let mut spare = self.spare.lock();
        // One from before the VM is prepared would have the wrong setting.
        if spare.is_none() && self.setting.get().is_some() {
            *spare = Some(self.spawn()?);
        }
        Ok(())
    }

    /// It ends by itself when its pipe closes.
    pub fn drop_spare(&self) {
        self.spare.lock().take();
    }

    pub fn has_spare(&self) -> bool {
        self.spare.lock().as_ref().is_some_and(|spare| spare.exit.is_empty())
    }

    fn spawn(&self) -> Result<Process> {
        let provisional = Setting::provisional();
        let setting = self.setting.get().unwrap_or(&provisional);
        let cgroup = Cgroup::create()?;
        let (job_end, job) = io::pipe()?;
        let (stdin_end, stdin) = io::pipe()?;
        let (stdout, stdout_end) = io::pipe()?;
        let (stderr, stderr_end) = io::pipe()?;
        // Only this thread starts processes, so no other child can inherit it.
        fcntl_setfd(&job_end, FdFlags::empty())?;
        let child = std::process::Command::new("/proc/self/exe")
            .arg0(launcher::NAME)
            .arg(job_end.as_raw_fd().to_string())
            .arg(cgroup.members_file())
            .args([setting.profile.name(), &setting.user])
            .arg(&setting.work)
            .env_clear()
            .stdin(stdin_end)
            .stdout(stdout_end)
            .stderr(stderr_end)
            .spawn()?;
        let (waiter, exit) = oneshot::channel();
        self.waiting.lock().insert(child.id(), waiter);
        Ok(Process {
            pid: child.id().cast_signed(),
            job: pipe::Sender::from_owned_fd(job.into())?,
            stdin: pipe::Sender::from_owned_fd(stdin.into())?,
            stdout: pipe::Receiver::from_owned_fd(stdout.into())?,
            stderr: pipe::Receiver::from_owned_fd(stderr.into())?,
            exit,
            cgroup,
        })
    }
}
