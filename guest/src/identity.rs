//! What makes a clone of a snapshot a machine of its own.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_settime};

use crate::boot::PRIVATE;
use crate::root::Root;

/// Smaller errors are left alone: they may be no more than the message's time in flight.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
const OWN_ADDRESS: &str = "127.0.1.1";

#[derive(Default)]
pub struct Names {
    /// The last one that the agent gave.
    hostname: Option<String>,
    boot_id_is_covered: bool,
}

impl Names {
    /// Comes after the kernel is reseeded.
    pub fn assume(&mut self, name: &str, root: &Root) -> Result<()> {
        let boot_id = self.draw_boot_id()?;
        let old_name = self.hostname.replace(name.into()).unwrap_or_default();
        rustix::system::sethostname(name.as_bytes())?;
        // A guest may have made these unwritable, and must still be able to go on.
        let _ = root.edit("/etc/machine-id", |_| boot_id.replace('-', "").into());
        let _ = root.edit("/etc/hostname", |_| format!("{name}\n").into());
        let _ = root.edit("/etc/hosts", |hosts| renamed(hosts, &old_name, name));
        Ok(())
    }

    /// The kernel draws its own only once, at the first reading.
    fn draw_boot_id(&mut self) -> Result<String> {
        if self.hostname.is_none() {
            return Ok(fs::read_to_string(BOOT_ID)?);
        }
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
        let cover = format!("{PRIVATE}/boot_id");
        fs::write(&cover, &boot_id)?;
        if !self.boot_id_is_covered {
            rustix::mount::mount_bind(cover, BOOT_ID)?;
            self.boot_id_is_covered = true;
        }
        Ok(boot_id)
    }
}

/// The hosts table with `new` in place of the agent's line for `old`, and with `localhost`.
fn renamed(hosts: &[u8], old: &str, new: &str) -> Vec<u8> {
    let old_line = format!("{OWN_ADDRESS} {old}");
    let (mut table, mut has_localhost) = (Vec::new(), false);
    for line in hosts.split_inclusive(|&byte| byte == b'\n').map(<[u8]>::trim_ascii_end) {
        if line != old_line.as_bytes() {
            let words = line.split(u8::is_ascii_whitespace);
            has_localhost |=
                words.take_while(|word| !word.starts_with(b"#")).any(|word| word == b"localhost");
            table.extend(line.iter().chain(b"\n"));
        }
    }
    if !has_localhost {
        table.extend(b"127.0.0.1 localhost\n::1 localhost\n");
    }
    table.extend(format!("{OWN_ADDRESS} {new}\n").bytes());
    table
}

pub fn reseed(entropy: &[u8]) -> Result<()> {
    const RNDRESEEDCRNG: libc::Ioctl = 0x5207;
    ensure!(entropy.len() >= 32, "too little entropy");
    let mut random = File::options().write(true).open("/dev/urandom")?;
    random.write_all(entropy)?;
    // Otherwise the kernel goes on with the snapshot's key for up to a minute.
    // SAFETY: this request takes no argument.
    let status = unsafe { libc::ioctl(random.as_raw_fd(), RNDRESEEDCRNG) };
    ensure!(status == 0, "reseed the kernel: {}", std::io::Error::last_os_error());
    Ok(())
}

pub fn set_clock(unix_ns: u64) -> Result<()> {
    Ok(clock_settime(ClockId::Realtime, Duration::from_nanos(unix_ns).try_into()?)?)
}

/// A VM's clock drifts, and stands still while its host sleeps.
pub fn correct_clock(unix_ns: u64) -> Result<()> {
    let error = mayfly_proto::unix_time().abs_diff(Duration::from_nanos(unix_ns));
    if error > CLOCK_TOLERANCE { set_clock(unix_ns) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_keeps_every_other_host() {
        let first = renamed(b"# localhost", "", "a");
        assert_eq!(first, b"# localhost\n127.0.0.1 localhost\n::1 localhost\n127.0.1.1 a\n");
        let edited = b"127.0.0.1\tlocalhost\n127.0.1.1 a\n127.0.1.1 ab\n10.0.0.1 d\xffb";
        let expected = b"127.0.0.1\tlocalhost\n127.0.1.1 ab\n10.0.0.1 d\xffb\n127.0.1.1 b\n";
        assert_eq!(renamed(edited, "a", "b"), expected);
    }
}
