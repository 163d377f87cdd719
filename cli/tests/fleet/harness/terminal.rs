//! A terminal at which a test is the user.

use std::fs::File;
use std::io::Write;
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::ptr::{null, null_mut};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use super::Call;

pub struct Terminal {
    keyboard: File,
    device: File,
}

impl Terminal {
    pub fn open(rows: u16, columns: u16) -> Self {
        let (mut outer, mut inner) = (0, 0);
        // SAFETY: on success the two descriptors are new, and nothing else owns them.
        let ends = unsafe {
            assert_eq!(libc::openpty(&mut outer, &mut inner, null_mut(), null(), null()), 0);
            [outer, inner].map(|end| File::from_raw_fd(end))
        };
        ends.iter().for_each(|end| fcntl_setfd(end, FdFlags::CLOEXEC).unwrap());
        let [keyboard, device] = ends;
        let terminal = Self { keyboard, device };
        terminal.resize(rows, columns);
        terminal
    }

    /// The call becomes its foreground job, and has it for stdin.
    pub fn control(&self, mut call: Call) -> Call {
        call.0.stdin(self.device.try_clone().unwrap());
        // SAFETY: both are plain system calls, which may be made between fork and exec.
        unsafe {
            call.0.pre_exec(|| {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
            })
        };
        call
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.keyboard, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    pub fn press(&self, keys: &str) {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.keyboard).unwrap().local_modes.contains(LocalModes::ICANON)
    }
}
