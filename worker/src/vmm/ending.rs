//! Whose fault it is when a VMM ends by itself.

use mayfly_proto::types::{Exit, Outcome};

use crate::jail::Ending;

const FIRECRACKER_BAD_SYSCALL: i32 = 148;
const FIRECRACKER_SIGBUS: i32 = 149;
const FIRECRACKER_SIGHUP: i32 = 156;
/// A guest can cause none of these. SIGBUS is a host that can't read the snapshot.
const HOST_SIGNALS: [i32; 5] =
    [libc::SIGKILL, libc::SIGTERM, libc::SIGINT, libc::SIGHUP, libc::SIGBUS];
const MAX_QUOTE_CHARS: usize = 300;

impl Ending {
    /// For a VM that has run user code. Whatever a guest could have brought about is `crashed`.
    pub fn verdict(&self) -> Exit {
        let crashed = |reason: &str| Exit::because(Outcome::Crashed, reason);
        if self.overran_memory {
            return crashed("the VMM went past its memory limit");
        }
        if self.hit_seccomp() {
            return crashed("the VMM hit its seccomp filter");
        }
        if self.came_from_outside() {
            return Exit::because(Outcome::InfraError, format!("the host ended the VM: {self}"));
        }
        crashed(&self.to_string())
    }

    /// What the guest's kernel gave as the cause.
    pub fn panic(&self) -> Option<&str> {
        self.console.lines().find_map(|line| Some(line.split_once("Kernel panic - ")?.1))
    }

    pub fn hit_seccomp(&self) -> bool {
        self.signal == Some(libc::SIGSYS) || self.code == Some(FIRECRACKER_BAD_SYSCALL)
    }

    pub fn came_from_outside(&self) -> bool {
        match (self.code, self.signal) {
            (None, None) | (Some(FIRECRACKER_SIGBUS | FIRECRACKER_SIGHUP), _) => true,
            (_, Some(signal)) => HOST_SIGNALS.contains(&signal),
            // QEMU turns a signal into a clean exit.
            _ => self.complaint.contains("terminating on signal"),
        }
    }
}

impl std::fmt::Display for Ending {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let quote = |line: &str| line.trim().chars().take(MAX_QUOTE_CHARS).collect::<String>();
        match (self.panic(), self.complaint.trim().lines().last(), self.signal, self.code) {
            (Some(cause), ..) => write!(out, "the guest kernel panicked: {}", quote(cause)),
            (_, _, Some(signal), _) => write!(out, "the VMM died of signal {signal}"),
            (_, Some(complaint), ..) => out.write_str(&quote(complaint)),
            (.., Some(code @ 1..)) => write!(out, "the VMM exited with {code}"),
            _ => out.write_str("the guest shut down"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_host_can_earn_a_retry() {
        let outcome = |code, signal, overran_memory, console: &str| {
            let console = console.into();
            Ending { code, signal, overran_memory, console, ..Ending::default() }
                .verdict()
                .outcome()
        };
        assert_eq!(outcome(None, Some(libc::SIGKILL), false, ""), Outcome::InfraError);
        assert_eq!(outcome(None, None, false, ""), Outcome::InfraError);
        assert_eq!(outcome(None, Some(libc::SIGKILL), true, ""), Outcome::Crashed);
        assert_eq!(outcome(None, Some(libc::SIGSEGV), false, ""), Outcome::Crashed);
        assert_eq!(outcome(Some(148), None, false, ""), Outcome::Crashed);
        assert_eq!(outcome(Some(0), None, false, "terminating on signal 15"), Outcome::Crashed);
    }

    #[test]
    fn a_mangled_console_earns_no_retry_and_gives_one_short_line() {
        let long = format!("Kernel panic - {}\n", "é".repeat(2 * MAX_QUOTE_CHARS));
        let samples = ["terminating on signal 15\r\n[1.0] Kernel panic - init\r\nframe\r\n", &long];
        mayfly_fuzz::fuzz(5000, &samples, |console| {
            let console = String::from_utf8_lossy(console).into();
            let exit = Ending { code: Some(0), console, ..Ending::default() }.verdict();
            assert_eq!(exit.outcome(), Outcome::Crashed);
            let quoted = exit.reason.trim_start_matches("the guest kernel panicked: ");
            assert!(quoted.chars().count() <= MAX_QUOTE_CHARS && !quoted.contains('\n'));
        });
    }
}
