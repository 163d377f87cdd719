//! The process that becomes a command.
//!
//! It is started ahead, enters its cgroup and profile, and waits for a job. When the request comes,
//! only `execve` is left. Files are packed and unpacked here too, with the command's own rights.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, FromRawFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use mayfly_proto::process::COMPLAINT;
use mayfly_proto::types::{Builtin, Capture, Command, Profile};
use prost::Message;
use rustix::process::{Gid, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};
use rustix::{stdio, thread};

use crate::account::{self, Account};
use crate::{archive, boot, build, files, layout, script, strict, terminal, watcher};

pub const NAME: &str = "mayfly-launcher";
pub const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Copy, PartialEq)]
pub enum Job {
    Mark,
    Unpack,
    Execute,
    Pack,
    Capture,
}

impl Job {
    const ALL: [Self; 5] = [Self::Mark, Self::Unpack, Self::Execute, Self::Pack, Self::Capture];

    pub fn message(self, command: &Command, terminal: u32) -> Vec<u8> {
        let mut message = command.encode_to_vec();
        message.extend(terminal.to_ne_bytes());
        message.push(self as u8);
        message
    }

    fn read(message: &[u8]) -> Option<(Self, Command, u32)> {
        let (&job, rest) = message.split_last()?;
        let (command, &terminal) = rest.split_last_chunk()?;
        let job = *Self::ALL.get(usize::from(job))?;
        Some((job, Command::decode(command).ok()?, u32::from_ne_bytes(terminal)))
    }
}

/// `Stdout` would flush at every newline.
pub fn raw_stdout() -> io::Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

pub fn main(settings: &[String]) -> ! {
    let status = launch(settings).unwrap_or_else(|error| {
        eprintln!("{COMPLAINT}{error:#}");
        CANNOT_RUN
    });
    std::process::exit(status)
}

fn launch(settings: &[String]) -> Result<i32> {
    let [job_fd, cgroup_members, profile, image_user, work] = settings else {
        bail!("wrong launcher arguments")
    };
    let profile = if profile == Profile::Root.name() { Profile::Root } else { Profile::Strict };
    let (confined, work) = (profile == Profile::Strict, Path::new(work));
    // SAFETY: the agent left this descriptor open for this process alone.
    let mut jobs = unsafe { File::from_raw_fd(job_fd.parse()?) };

    fs::write(cgroup_members, "0")?;
    fs::write("/proc/self/oom_score_adj", "0")?;
    rustix::process::setpriority_process(None, 0)?;
    rustix::process::setsid()?;
    // Under `root`, the user's entry may yet be changed by another command.
    let usual = account::choose(profile, "", image_user).ok().filter(|it| confined || it.uid == 0);
    usual.iter().try_for_each(approach)?;
    if confined {
        strict::confine()?;
    }

    let mut message = Vec::with_capacity(4096);
    jobs.by_ref().take(u64::MAX).read_to_end(&mut message)?;
    drop(jobs);
    let Some((job, command, terminal)) = Job::read(&message) else { return Ok(CANNOT_RUN) };
    let has_terminal = job == Job::Execute && command.terminal.is_some();
    if has_terminal {
        terminal::take(terminal).context("can't open a terminal")?;
    }
    let builtin = command.builtin();
    let copies_for_a_build = matches!(builtin, Builtin::Gather | Builtin::Place);
    ensure!(
        !confined || !copies_for_a_build && command.capture() == Capture::None,
        "a build step needs the root profile"
    );
    let args = command.argv.get(1..).unwrap_or_default();
    match (job, builtin) {
        (Job::Mark, _) => {
            layout::withdraw_disk();
            return boot::uncover().and_then(|()| build::mark()).map(|()| 0);
        }
        (Job::Capture, _) => {
            return boot::uncover().and_then(|()| build::capture(command.capture())).map(|()| 0);
        }
        (Job::Execute, Builtin::Gather) => {
            return boot::uncover().and_then(|()| build::gather(args));
        }
        (Job::Execute, Builtin::Place) => return boot::uncover().and_then(|()| build::place(args)),
        // With nothing to do, it is no matter whether the image's user exists.
        (Job::Execute, Builtin::Nothing)
            if command.user.is_empty() && command.outputs.is_empty() =>
        {
            return Ok(0);
        }
        _ => {}
    }

    let account = match usual.filter(|_| command.user.is_empty() && !has_terminal) {
        Some(account) => account,
        None => {
            let account = account::choose(profile, &command.user, image_user)?;
            approach(&account)?;
            account
        }
    };
    // Last, so that the user's other processes can't signal a launcher that is still waiting.
    let uid = Uid::from_raw(account.uid);
    if (job, builtin) == (Job::Execute, Builtin::Files) && !confined {
        become_with_all_files(uid)?;
    } else {
        thread::set_thread_uid(uid)?;
    }
    let cwd = cwd_of(&command, &account, work);
    match (job, builtin) {
        (Job::Unpack, _) => archive::unpack(work).map(|()| 0),
        (Job::Pack, _) => archive::pack(&command.outputs, work).map(|()| 0),
        (_, Builtin::Nothing) => Ok(0),
        (_, Builtin::Watch) => watcher::watch(args, &cwd),
        (_, Builtin::Files) => files::serve(args, &account, &cwd),
        _ => execute(command, &account, &cwd),
    }
}

/// E2B's callers count on reaching every file, and on owning what they make. Under the `root`
/// profile they could ask for root anyway.
fn become_with_all_files(uid: Uid) -> Result<()> {
    thread::set_keep_capabilities(true)?;
    thread::set_thread_uid(uid)?;
    let kept = CapabilitySet::CHOWN | CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    Ok(thread::set_capabilities(None, sets)?)
}

fn cwd_of(command: &Command, account: &Account, work: &Path) -> PathBuf {
    let is_homeless = || command.cwd.is_empty() && !Path::new(&account.home).is_dir();
    if command.from_home && !is_homeless() {
        account.locate(&command.cwd)
    } else {
        work.join(&command.cwd)
    }
}

/// Takes on all of an account but its uid.
fn approach(account: &Account) -> Result<()> {
    // Opening /dev/stdout checks the owner of the pipe or terminal.
    for stream in [stdio::stdin(), stdio::stdout(), stdio::stderr()] {
        fchown(stream, Some(account.uid), None)?;
    }
    let groups = Vec::from_iter(account.groups.iter().map(|&gid| Gid::from_raw(gid)));
    thread::set_thread_groups(&groups)?;
    Ok(thread::set_thread_gid(Gid::from_raw(account.gid))?)
}

/// Returns only if the program can't be started.
fn execute(mut command: Command, Account { name, home, .. }: &Account, cwd: &Path) -> Result<i32> {
    std::env::set_current_dir(cwd).with_context(|| format!("can't enter {}", cwd.display()))?;
    script::set_aside(&mut command.argv).context("can't keep the script")?;
    let (program, args) = command.argv.split_first().context("the command is empty")?;
    let error = std::process::Command::new(program)
        .args(args)
        .envs([("HOME", home), ("USER", name), ("LOGNAME", name)])
        .env("LANG", "C.UTF-8")
        .env("PATH", format!("{PATH}:{}/.local/bin", home.trim_end_matches('/')))
        .envs(command.terminal.map(|_| ("TERM", "xterm-256color")))
        .envs(&command.env)
        .exec();
    if error.kind() == ErrorKind::NotFound {
        eprintln!("{COMPLAINT}{program}: command not found");
        return Ok(NOT_FOUND);
    }
    Err(error).context(program.clone())
}
