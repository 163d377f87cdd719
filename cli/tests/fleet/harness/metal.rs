//! A worker with real Firecracker, on an emulated Debian host that can reboot (`ops/metal --host`).

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{fs, thread};

use super::{binary, tool};

/// This machine, as the hosts see it. The caller's namespace has no other link than their taps.
pub const OUTSIDE: &str = "198.51.100.1";
/// All here is emulated twice over, on a machine that may be busy.
pub const PATIENCE: Duration = Duration::from_secs(30 * 60);
const METAL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../ops/metal");
const END: &str = "the script ended with ";

pub struct Metal {
    pub name: String,
    address: String,
    folder: PathBuf,
    power: Option<(Child, Receiver<String>)>,
}

impl Metal {
    /// The first one downloads Debian, so this comes before any namespace.
    pub fn install(parent: &Path, number: u8, kernel: &Path) -> Self {
        let (name, address) = (format!("h{number}"), format!("203.0.113.{number}"));
        let folder = parent.join(&name);
        tool(metal("--new-host", &folder).arg(kernel));
        Self { name, address, folder, power: None }
    }

    pub fn power_on(&mut self) {
        let Self { name, address, .. } = self;
        let plug_in = format!(
            "PATH=$PATH:/usr/sbin; ip tuntap add {name} mode tap; ip link set {name} up
            ip address add {OUTSIDE} peer {address} dev {name}"
        );
        tool(Command::new("sh").args(["-ec", &plug_in]));
        let mut host = metal("--host", &self.folder);
        let mut host = host.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (printed, (sender, lines)) = (host.stdout.take().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut lines = BufReader::new(printed).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into()))
        });
        self.power = Some((host, lines));
    }

    /// Runs a script as root, once the host has booted, and returns what it printed.
    #[track_caller]
    pub fn run(&mut self, script: &str) -> String {
        let (host, lines) = self.power.as_mut().expect("it is on");
        let shell = host.stdin.as_mut().unwrap();
        writeln!(shell, "(set -e\n{script}\n) </dev/null; echo \"{END}$?\"").unwrap();
        let mut printed = String::new();
        loop {
            let line = lines.recv_timeout(PATIENCE).expect("the host answers");
            if let Some((_, status)) = line.split_once(END) {
                assert_eq!(status, "0", "{script}\n{printed}");
                return printed;
            }
            printed += &(line + "\n");
        }
    }

    /// As a service that starts at each boot. Each start adds a line to `/root/boots`, with the
    /// kernel that runs and GRUB's saved entries.
    pub fn start_worker(&mut self, options: &str) {
        let Self { name, address, .. } = self;
        let script = format!(
            "cat >/root/start <<'END'
            ip link set eth0 up; ip address replace {address} peer {OUTSIDE} dev eth0
            echo $(uname -r) $(grub-editenv - list | sort) >>/root/boots
            exec mayfly worker --dir /var/lib/worker --name {name} {options} >>/root/log 2>&1\nEND
            printf '%s\\n' [Unit] After=metal.service [Service] 'ExecStart=sh /root/start' \
                EnvironmentFile=/metal/files/environment \
                [Install] WantedBy=multi-user.target >/etc/systemd/system/worker.service
            systemctl enable --quiet --now worker"
        );
        self.run(&script);
    }
}

fn metal(option: &str, folder: &Path) -> Command {
    let mut command = Command::new(METAL);
    command.arg(option).arg(folder).env("MAYFLY_BIN_DIR", binary().with_file_name(""));
    command
}

impl Drop for Metal {
    fn drop(&mut self) {
        let Some((mut host, lines)) = self.power.take() else { return };
        if thread::panicking() {
            let _ = writeln!(host.stdin.as_mut().unwrap(), "tail -n 30 /root/log");
            let console = fs::read(self.folder.join("console")).unwrap_or_default();
            let tail = String::from_utf8_lossy(&console[console.len().saturating_sub(2000)..]);
            eprintln!("--- {}\n{tail}", self.name);
            while let Ok(line) = lines.recv_timeout(Duration::from_secs(10)) {
                eprintln!("{line}");
            }
        }
        let _ = host.kill();
        let _ = host.wait();
    }
}
