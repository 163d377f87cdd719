//! What makes a clone of a snapshot a machine of its own.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_proto::guest::Identity;
use rustix::time::{ClockId, clock_settime};

/// Smaller errors are left alone: they may be no more than the message's time in flight.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

pub fn assume(identity: &Identity) -> Result<()> {
    reseed(&identity.entropy)?;
    set_clock(identity.unix_ns)?;
    // The kernel draws the boot id at its first reading, and nothing reads it before the snapshot.
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    fs::write("/etc/machine-id", boot_id.replace('-', ""))?;
    let name = &identity.hostname;
    rustix::system::sethostname(name.as_bytes())?;
    fs::write("/etc/hostname", format!("{name}\n"))?;
    Ok(fs::write("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {name}\n"))?)
}

fn reseed(entropy: &[u8]) -> Result<()> {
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

fn set_clock(unix_ns: u64) -> Result<()> {
    Ok(clock_settime(ClockId::Realtime, Duration::from_nanos(unix_ns).try_into()?)?)
}

/// A VM's clock drifts, and stands still while its host sleeps.
pub fn correct_clock(unix_ns: u64) -> Result<()> {
    let error = mayfly_proto::unix_time().abs_diff(Duration::from_nanos(unix_ns));
    if error > CLOCK_TOLERANCE { set_clock(unix_ns) } else { Ok(()) }
}
