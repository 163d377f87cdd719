//! The process that becomes a command.
//!
//! It is started ahead, enters its cgroup and profile, and waits for a job. When the request comes,
//! only `execve` is left. Files are packed and unpacked here too, with the command's own rights.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::FromRawFd;
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use mayfly_proto::TASK_DIR;
use mayfly_proto::types::{Command, Profile};
use prost::Message;

use crate::{archive, strict};

pub const NAME: &str = "mayfly-launcher";
pub const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Unpack,
    Execute,
    Pack,
}

impl Job {
    const ALL: [Self; 3] = [Self::Unpack, Self::Execute, Self::Pack];

    pub fn message(self, command: &Command) -> Vec<u8> {
        let mut message = command.encode_to_vec();
        message.push(self as u8);
        message
    }
}

pub fn main(settings: &[String]) -> ! {
    let status = launch(settings).unwrap_or_else(|error| {
        eprintln!("mayfly: {error:#}");
        CANNOT_RUN
    });
    std::process::exit(status)
}

fn launch(settings: &[String]) -> Result<i32> {
    let [job_fd, cgroup_members, profile] = settings else { bail!("wrong launcher arguments") };
    let confined = profile != Profile::Root.name();
    // SAFETY: the agent left this descriptor open for this process alone.
    let mut jobs = unsafe { File::from_raw_fd(job_fd.parse()?) };

    fs::write(cgroup_members, "0")?;
    fs::write("/proc/self/oom_score_adj", "0")?;
    rustix::process::setpriority_process(None, 0)?;
    rustix::process::setsid()?;
    if confined {
        // Opening /dev/stdout checks the pipe's owner.
        let user = Some(strict::USER_ID);
        fchown(io::stdin(), user, user)?;
        fchown(io::stdout(), user, user)?;
        fchown(io::stderr(), user, user)?;
        strict::confine()?;
    }

    let mut message = Vec::with_capacity(4096);
    jobs.by_ref().take(u64::MAX).read_to_end(&mut message)?;
    drop(jobs);
    let job = message.pop().and_then(|job| Job::ALL.get(usize::from(job))).context("no job")?;
    let command = Command::decode(message.as_slice())?;
    if confined {
        strict::become_user()?;
    }
    match job {
        Job::Unpack => archive::unpack().map(|()| 0),
        Job::Pack => archive::pack(&command.outputs).map(|()| 0),
        Job::Execute => execute(&command, confined),
    }
}

/// Returns only if the program can't be started.
fn execute(command: &Command, confined: bool) -> Result<i32> {
    let (user, home) = if confined { (strict::USER, strict::HOME) } else { ("root", "/root") };
    let cwd = Path::new(TASK_DIR).join(&command.cwd);
    std::env::set_current_dir(&cwd).with_context(|| format!("can't enter {}", cwd.display()))?;
    let (program, args) = command.argv.split_first().context("the command is empty")?;
    let error = std::process::Command::new(program)
        .args(args)
        .envs([("HOME", home), ("USER", user), ("LOGNAME", user), ("LANG", "C.UTF-8")])
        .env("PATH", format!("{PATH}:{home}/.local/bin"))
        .envs(&command.env)
        .exec();
    if error.kind() == ErrorKind::NotFound {
        eprintln!("mayfly: {program}: command not found");
        return Ok(NOT_FOUND);
    }
    Err(error).context(program.clone())
}
