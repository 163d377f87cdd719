//! Notices code that looks for a way out.
//!
//! The kernel does the watching, with probes on its own functions, so there is no decoy for a program
//! to trip over, and nothing waits for the agent.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};
use mayfly_proto::limits::MAX_LISTED;
use mayfly_proto::types::Alert;
use mayfly_proto::types::Tripwire::{self, HostMount, KernelInternals, RuntimeSocket};
use rustix::mount::{MountFlags, UnmountFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use crate::{launcher, strict};

const TRACING: &str = "/sys/kernel/tracing";
const MAX_DETAIL_CHARS: usize = 200;

/// A `*` stands at either end, or nowhere.
const PATHS: [(&str, Tripwire); 19] = [
    ("*docker.sock", RuntimeSocket),
    ("*dockershim.sock", RuntimeSocket),
    ("*containerd.sock", RuntimeSocket),
    ("*crio.sock", RuntimeSocket),
    ("*podman.sock", RuntimeSocket),
    ("/host", HostMount),
    ("/host/*", HostMount),
    ("/hostfs*", HostMount),
    ("/rootfs/*", HostMount),
    ("/mnt/host*", HostMount),
    ("/proc/1/root/*", HostMount),
    ("*/proc/kallsyms", KernelInternals),
    ("kallsyms", KernelInternals),
    ("/proc/kcore", KernelInternals),
    ("/proc/config.gz", KernelInternals),
    ("/boot/config-*", KernelInternals),
    ("/boot/System.map*", KernelInternals),
    ("/sys/kernel/btf/vmlinux", KernelInternals),
    ("/dev/mem", KernelInternals),
];

/// A guest that has one of these has reason to look for its socket.
const RUNTIMES: [&str; 4] = ["dockerd", "containerd", "podman", "crio"];

/// Even root has no everyday use for these. In `strict`, the seccomp filter's refusals count too.
const SYSCALLS: [&str; 8] = [
    "finit_module",
    "init_module",
    "ioperm",
    "iopl",
    "kexec_file_load",
    "kexec_load",
    "open_by_handle_at",
    "userfaultfd",
];

/// Sets the probes, and returns the file from which their hits are read.
pub fn set() -> Result<File> {
    rustix::mount::mount("tracefs", TRACING, "tracefs", MountFlags::empty(), None)?;
    let path = |name: &str| Path::new(TRACING).join(name);
    let write = |name: &str, text: &str| {
        let written = File::options()
            .append(true)
            .open(path(name))
            .and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| format!("write {text:?} to {name}"))
    };
    for (name, value) in [
        ("buffer_size_kb", "16"),
        ("buffer_percent", "0"),
        ("options/context-info", "0"),
        ("options/record-cmd", "0"),
    ] {
        write(name, value)?;
    }
    // Listing a folder looks at each file in it, so what is in /proc and /dev counts only when opened.
    for (event, function, is_open) in
        [("look", "filename_lookup", false), ("open", "do_filp_open", true)]
    {
        write("kprobe_events", &format!("p:mayfly/{event} {function} path=+0(+0($arg2)):string"))?;
        let watched = PATHS.iter().filter(|(_, tripwire)| is_open || *tripwire != KernelInternals);
        let tests = Vec::from_iter(watched.map(|(pattern, _)| format!("path ~ \"{pattern}\"")));
        write(
            &format!("events/mayfly/{event}/filter"),
            &format!("({}) && common_pid != 1", tests.join(" || ")),
        )?;
    }
    write("kprobe_events", "p:mayfly/seccomp audit_seccomp number=$arg1:u32")?;
    for call in SYSCALLS {
        let _not_in_this_kernel =
            write("kprobe_events", &format!("p:mayfly/{call} __x64_sys_{call}"));
    }
    write("events/mayfly/enable", "1")?;
    let hits =
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path("trace_pipe"))?;
    rustix::mount::unmount(TRACING, UnmountFlags::DETACH)?;
    Ok(hits)
}

/// Each alert, in the order of its first time, with its last.
pub type Tripped = Vec<(Alert, Instant)>;

pub struct Tripwires {
    hits: AsyncFd<File>,
    pub tripped: watch::Sender<Tripped>,
}

impl Tripwires {
    pub fn watch(hits: File) -> Result<Arc<Self>> {
        // SAFETY: a file's descriptor stays open, and the same, for as long as it is held.
        let hits = unsafe { AsyncFd::register(hits) }?;
        let tripwires = Arc::new(Self { hits, tripped: watch::Sender::default() });
        let watcher = Arc::clone(&tripwires);
        tokio::spawn(async move {
            while let Ok(mut ready) = watcher.hits.readable().await {
                if !watcher.read_hits() {
                    ready.clear_ready();
                }
                tokio::task::yield_now().await;
            }
        });
        Ok(tripwires)
    }

    /// Says whether there were any. The kernel gives only whole lines.
    fn read_hits(&self) -> bool {
        let mut buffer = [0; 8192];
        let count = self.hits.get_ref().read(&mut buffer).unwrap_or(0);
        for alert in String::from_utf8_lossy(&buffer[..count]).lines().filter_map(interpret) {
            self.tripped.send_if_modified(|tripped| {
                let of_its_kind =
                    tripped.iter().filter(|(known, _)| known.tripwire == alert.tripwire).count();
                let place = tripped.iter().rposition(|(known, _)| {
                    *known == alert || of_its_kind == MAX_LISTED && known.tripwire == alert.tripwire
                });
                match place {
                    Some(place) => tripped[place].1 = Instant::now(),
                    None => tripped.push((alert, Instant::now())),
                }
                place.is_none()
            });
        }
        count > 0
    }

    fn catch_up(&self) {
        // A background process may never stop.
        (0..64).take_while(|_| self.read_hits()).count();
    }

    pub fn forget(&self) {
        self.catch_up();
        self.tripped.send_modify(Vec::clear);
    }

    pub fn since(&self, began: Instant) -> Vec<Alert> {
        self.catch_up();
        self.tripped
            .borrow()
            .iter()
            .filter(|(_, last)| *last >= began)
            .map(|(alert, _)| alert.clone())
            .collect()
    }
}

/// A line is `EVENT: (FUNCTION) NAME=VALUE`.
fn interpret(line: &str) -> Option<Alert> {
    let (event, rest) = line.split_once(": ")?;
    let value = rest.split_once('=').map_or("", |(_, value)| value.trim_matches('"'));
    let (tripwire, detail) = match event {
        "look" | "open" => (tripwire_at(value)?, value.chars().take(MAX_DETAIL_CHARS).collect()),
        "seccomp" => {
            let name = strict::name_of(value.parse().ok()?);
            (Tripwire::Syscall, name.map_or_else(|| format!("system call {value}"), Into::into))
        }
        call => (Tripwire::Syscall, SYSCALLS.into_iter().find(|&known| known == call)?.into()),
    };
    Some(Alert { tripwire: tripwire.into(), detail })
}

fn tripwire_at(path: &str) -> Option<Tripwire> {
    let matches = |pattern: &str| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => path.ends_with(end),
        (_, Some(start)) => path.starts_with(start),
        _ => path == pattern,
    };
    let (_, tripwire) = PATHS.into_iter().find(|(pattern, _)| matches(pattern))?;
    let is_innocent = match path.strip_prefix("/proc/1/root/") {
        // How package scripts find out whether they are in a chroot.
        Some(rest) => matches!(rest, "" | "."),
        None if tripwire == RuntimeSocket && has_runtime() => true,
        // The guest has made that for itself.
        None => tripwire != KernelInternals && fs::exists(path).unwrap_or(false),
    };
    (!is_innocent).then_some(tripwire)
}

fn has_runtime() -> bool {
    let is_in = |folder| RUNTIMES.iter().any(|name| Path::new(folder).join(name).is_file());
    launcher::PATH.split(':').any(is_in)
}
