//! One daemon, which stays dead when it is killed, and can't outlive the test process.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use super::call::mayfly_at;
use super::internet::Namespace;
use super::{Call, binary, eventually, last_lines};

pub struct Node {
    pub name: String,
    pub dir: PathBuf,
    pub program: PathBuf,
    /// Its role, and then its options.
    pub words: String,
    /// A tmpfs of this size, which only the daemon sees, is mounted over its folder.
    pub disk: Option<&'static str>,
    pub env: Vec<(&'static str, String)>,
    /// With none, it runs in that of the thread that starts it.
    pub(super) network: Option<Arc<Namespace>>,
    process: Option<Child>,
}

impl Node {
    pub fn new(name: &str, dir: PathBuf, words: String) -> Self {
        Self {
            name: name.into(),
            dir,
            program: binary(),
            words,
            disk: None,
            env: Vec::new(),
            network: None,
            process: None,
        }
    }

    pub fn is_worker(&self) -> bool {
        self.words.starts_with("worker")
    }

    pub fn start(&mut self) {
        assert!(!self.is_running());
        let Call(mut daemon) = mayfly_at(
            &self.program,
            &format!("{} --lifeline --name {} --dir", self.words, self.name),
        );
        daemon.arg(&self.dir);
        if let Some(size) = self.disk {
            fs::create_dir_all(&self.dir).unwrap();
            let mount = format!(r#"mount -t tmpfs -o size={size} none "$0" && exec "$@""#);
            let mut wrapper = Command::new("unshare");
            wrapper.args(["--map-root-user", "--mount", "sh", "-c", &mount]).arg(&self.dir);
            wrapper.arg(daemon.get_program()).args(daemon.get_args());
            daemon = wrapper;
        }
        daemon.envs(self.env.clone());
        let log = File::create(self.dir.with_extension("log")).unwrap();
        daemon.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(log);
        let spawned = match &self.network {
            Some(network) => network.visit(|| daemon.spawn()),
            None => daemon.spawn(),
        };
        self.process = Some(spawned.unwrap());
    }

    /// Since its last start.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.with_extension("log")).unwrap_or_default()
    }

    /// Shows the end of each log if the test has failed, and has the workers dropped first.
    pub(super) fn wind_down(nodes: &mut [Self]) {
        for node in nodes.iter().filter(|_| thread::panicking()) {
            eprintln!("--- {}\n{}", node.name, last_lines(&node.log(), 15));
        }
        nodes.sort_by_key(|node| !node.is_worker());
    }

    pub fn is_running(&mut self) -> bool {
        self.process.as_mut().is_some_and(|process| process.try_wait().unwrap().is_none())
    }

    /// Waits until it serves or has given up, and says which.
    pub fn comes_up(&mut self) -> bool {
        let sign = if self.is_worker() { " offers " } else { "serving users on " };
        eventually("a node starts", || self.log().contains(sign) || !self.is_running());
        self.is_running()
    }

    /// Where a scheduler serves users, and where it serves nodes.
    pub fn addresses(&self) -> Option<(String, String)> {
        let log = self.log();
        let line = log.split_once("serving users on ")?.1.lines().next()?;
        line.split_once(", and nodes on ").map(|(users, nodes)| (users.into(), nodes.into()))
    }

    pub fn signal(&mut self, signal: Signal) {
        assert!(self.is_running(), "{} has stopped:\n{}", self.name, self.log());
        kill_process(Pid::from_child(self.process.as_ref().unwrap()), signal).unwrap();
    }

    pub fn stop(&mut self, signal: Signal) {
        self.signal(signal);
        eventually("a node stops", || !self.is_running());
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().id()
    }

    /// Waits until it has stopped.
    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        eventually(&format!("{} stops", self.name), || !self.is_running());
        self.process.as_mut().unwrap().wait().unwrap().code()
    }

    #[track_caller]
    pub fn fails_with(&mut self, words: &str) {
        let (code, log) = (self.exit_code(), self.log());
        assert!(code == Some(1) && log.contains(words), "{code:?}, and no {words:?} in:\n{log}");
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // Only a worker can take down the VMs that it left when it was killed.
        if self.is_worker() && self.process.is_some() && !self.is_running() {
            self.start();
            self.comes_up();
        }
        if self.is_running() {
            self.signal(Signal::CONT);
            // Waiting closes stdin first, which is the lifeline.
            let _ = self.process.as_mut().unwrap().wait();
        }
    }
}
