//! Tells a kernel that hangs at boot from one that is only waiting for the host's CPUs.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::time::{sleep, timeout};

use crate::jail::{Jail, Share};
use crate::vmm::CONTROL_SOCKET;

/// An emulated guest needs about a tenth of this.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);
const LAST_LINES: usize = 6;
const MAX_LINE_CHARS: usize = 160;

/// Returns once the VMM has had its time, not counting any for which it was kept from a CPU.
pub async fn runs_out_of_time(jail: &Jail, cpus: u32) -> anyhow::Error {
    let began = Instant::now();
    sleep(PATIENCE / 2).await;
    // On a busy host, the verdict would otherwise take many times as long.
    let _only_slower = jail.give(cpus, Share::Full).await;
    let socket = timeout(PATIENCE, jail.connect(CONTROL_SOCKET)).await.ok();
    let pid = socket.and_then(|socket| socket.peer_cred().ok()?.pid());
    while began.elapsed()
        < PATIENCE + pid.and_then(|pid| kept_waiting(pid).ok()).unwrap_or_default()
    {
        sleep(POLL).await;
    }
    anyhow!("the guest kernel did not finish booting within {PATIENCE:?}")
}

fn kept_waiting(pid: i32) -> Result<Duration> {
    let of_thread = |thread: fs::DirEntry| {
        let counters = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some(Duration::from_nanos(counters.split(' ').nth(1)?.parse().ok()?))
    };
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?.flatten().filter_map(of_thread).sum())
}

/// Ends the VMM, since its keeper gives up the console only then.
pub async fn with_last_words(jail: &Jail, error: anyhow::Error) -> anyhow::Error {
    let _it_has_ended = jail.kill().await;
    let Ok(ending) = timeout(PATIENCE, jail.ended()).await else { return error };
    match last_words(&ending.console).as_str() {
        "" => anyhow!("{error:#}; its console was silent"),
        words => anyhow!("{error:#}; its console ended with {words:?}"),
    }
}

/// The cause of a panic comes before it, and only a backtrace after.
fn last_words(console: &str) -> String {
    let mut lines = Vec::from_iter(console.lines().map(str::trim).filter(|line| !line.is_empty()));
    if let Some(panic) = lines.iter().position(|line| line.contains("Kernel panic - ")) {
        lines.truncate(panic + 1);
    }
    let last = &lines[lines.len().saturating_sub(LAST_LINES)..];
    Vec::from_iter(last.iter().map(|line| format!("{line:.MAX_LINE_CHARS$}"))).join(" | ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backtrace_does_not_push_out_the_cause() {
        let console =
            format!("Error: no disk\r\n\r\nKernel panic - init\r\n{}", "frame\n".repeat(40));
        assert_eq!(last_words(&console), "Error: no disk | Kernel panic - init");
        assert_eq!(last_words("1\n2\n3\n4\n5\n6\n7"), "2 | 3 | 4 | 5 | 6 | 7");
    }

    #[test]
    fn the_last_words_of_a_mangled_console_are_one_short_line() {
        let long = format!("{}\n", "é".repeat(2 * MAX_LINE_CHARS)).repeat(2 * LAST_LINES);
        let samples = ["Error: no disk\r\n\r\nKernel panic - init\r\nframe\r\n", &long];
        mayfly_fuzz::fuzz(5000, &samples, |console| {
            let console = String::from_utf8_lossy(console);
            let words = last_words(&console);
            assert!(words.chars().count() <= LAST_LINES * (MAX_LINE_CHARS + " | ".len()));
            assert!(!words.contains('\n') && words.is_empty() == console.trim().is_empty());
        });
    }
}
