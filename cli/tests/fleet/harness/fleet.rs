//! A `mayfly dev` fleet that can't outlive the test process.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{Call, Sandbox, User, eventually, folder_on_disk, last_lines, mayfly};

static SHARED: OnceLock<Result<Fleet, String>> = OnceLock::new();
static TURNS: RwLock<()> = RwLock::new(());

/// What results must say of the driver under test.
pub fn isolation() -> &'static str {
    match std::env::var("MAYFLY_TEST_DRIVER").as_deref() {
        Ok("firecracker") => "firecracker",
        Ok(other) => panic!("MAYFLY_TEST_DRIVER is {other:?}; unset it or make it `firecracker`"),
        Err(_) => "emulated",
    }
}

pub struct Fleet {
    dev: Mutex<Child>,
    folder: TempDir,
    url: String,
    key: String,
}

/// A turn on the fleet that the tests share.
pub struct Lease<Turn> {
    fleet: &'static Fleet,
    _turn: Turn,
}

impl<Turn> Lease<Turn> {
    fn new(turn: Turn) -> Self {
        // A static is never dropped.
        extern "C" fn clean_up() {
            if let Some(Ok(fleet)) = SHARED.get() {
                fleet.clean_up();
            }
        }
        let fleet = SHARED.get_or_init(|| {
            // SAFETY: the handler is a plain function, and can't unwind.
            unsafe { libc::atexit(clean_up) };
            Fleet::try_start(2, "")
        });
        Self { fleet: fleet.as_ref().unwrap_or_else(|log| panic!("{log}")), _turn: turn }
    }
}

impl<Turn> Deref for Lease<Turn> {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        self.fleet
    }
}

impl<Turn> Drop for Lease<Turn> {
    fn drop(&mut self) {
        self.fleet.show_logs_on_failure();
    }
}

impl Fleet {
    /// For a test that needs one VM at a time, and disturbs nobody.
    pub fn shared() -> impl Deref<Target = Self> {
        Lease::new(TURNS.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The shared fleet, with no other test on it.
    pub fn exclusive() -> impl Deref<Target = Self> {
        Lease::new(TURNS.write().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn start() -> Self {
        Self::with_options("")
    }

    pub fn with_options(options: &str) -> Self {
        Self::try_start(2, options).unwrap_or_else(|log| panic!("{log}"))
    }

    pub(super) fn try_start(cpus: u32, options: &str) -> Result<Self, String> {
        let folder = folder_on_disk();
        let log = File::create(folder.path().join("log")).unwrap();
        let emulate = if isolation() == "emulated" { "--emulate" } else { "" };
        let Call(mut dev) =
            mayfly(&format!("dev --lifeline --cpus {cpus} {emulate} {options} --dir"));
        dev.arg(folder.path().join("fleet"));
        // The login of the tests' registry, which a gateway must never take from its own host.
        dev.env("MAYFLY_REGISTRY_AUTH", "ali:sesame");
        dev.stdin(Stdio::piped()).stdout(log.try_clone().unwrap()).stderr(log);
        let dev = Mutex::new(dev.spawn().unwrap());
        let mut fleet = Self { dev, folder, url: String::new(), key: String::new() };
        eventually("the fleet is ready", || fleet.has_stopped() || fleet.settings().is_some());
        let failure = || format!("the fleet did not start:\n{}", fleet.logs());
        (fleet.url, fleet.key) = fleet.settings().ok_or_else(failure)?;
        Ok(fleet)
    }

    fn settings(&self) -> Option<(String, String)> {
        let mut variables = self.variables();
        Some((variables.remove("MAYFLY_URL")?, variables.remove("MAYFLY_API_KEY")?))
    }

    /// What its `env` file exports, once it is ready.
    pub(super) fn variables(&self) -> BTreeMap<String, String> {
        let env = fs::read_to_string(self.path("env")).unwrap_or_default();
        let exports = env.lines().filter_map(|line| line.strip_prefix("export ")?.split_once('='));
        exports.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// A path in the folder that `mayfly dev` was given.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("fleet").join(name)
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn admin(&self) -> User {
        User { urls: self.url.clone(), key: self.key.clone() }
    }

    pub fn mayfly(&self, words: &str) -> Call {
        self.admin().mayfly(words)
    }

    pub fn run(&self, options: &str, script: &str) -> Call {
        self.mayfly(&format!("run {options}")).script(script)
    }

    #[track_caller]
    pub fn sandbox(&self, options: &str) -> Sandbox {
        self.admin().sandbox(options)
    }

    /// What `sandbox list` or `node list` prints.
    #[track_caller]
    pub fn list(&self, noun: &str) -> Vec<Value> {
        serde_json::from_str(&self.mayfly(&format!("{noun} list --json")).ok()).unwrap()
    }

    pub fn worker(&self) -> Value {
        self.list("node").into_iter().find(|node| node["role"] == "worker").expect("a worker")
    }

    /// How many warm VMs there are in the pools that `counts` picks.
    pub fn warm_vms(&self, counts: impl Fn(&Value) -> bool) -> u64 {
        let worker = self.worker();
        let pools = worker["pools"].as_array().unwrap().iter().filter(|pool| counts(pool));
        pools.map(|pool| pool["ready"].as_u64().unwrap()).sum()
    }

    pub fn wait_until_warm(&self) {
        let is_default = |pool: &Value| pool["memory_mib"] == 512 && pool["profile"] == "strict";
        eventually("the pool is full", || self.warm_vms(is_default) >= 2);
    }

    pub fn pid(&self, node: &str) -> Option<i32> {
        fs::read_to_string(self.path(node).join("pid")).ok()?.trim().parse().ok()
    }

    /// Kills a node with SIGKILL, and waits until the fleet has it back.
    pub fn crash(&self, node: &str) {
        self.outage(node, || ());
    }

    /// The same, but the node stays dead until `meanwhile` returns.
    pub fn outage(&self, node: &str, meanwhile: impl FnOnce()) {
        let old = self.pid(node).expect("a pid file");
        self.signal(Signal::STOP);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            kill_process(Pid::from_raw(old).unwrap(), Signal::KILL).unwrap();
            meanwhile();
        }));
        self.signal(Signal::CONT);
        outcome.unwrap_or_else(|failure| panic::resume_unwind(failure));
        eventually("the node restarts", || self.pid(node).is_some_and(|pid| pid != old));
        eventually("the fleet answers", || self.mayfly("node list").finish().status == Some(0));
        eventually("the worker is ready", || self.worker()["state"] == "ready");
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.dev.lock().unwrap()), signal).unwrap();
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
        eventually("the fleet stops", || self.has_stopped());
    }

    fn has_stopped(&self) -> bool {
        self.dev.lock().unwrap().try_wait().unwrap().is_some()
    }

    fn cut_lifeline(&self) {
        // Waiting closes stdin first.
        let _ = self.dev.lock().unwrap_or_else(PoisonError::into_inner).wait();
    }

    /// For one that is never dropped.
    pub(super) fn clean_up(&self) {
        self.cut_lifeline();
        let _ = fs::remove_dir_all(&self.folder);
    }

    fn logs(&self) -> String {
        let tail = |path: PathBuf| {
            let log = fs::read_to_string(&path).unwrap_or_default();
            format!("--- {}\n{}\n", path.display(), last_lines(&log, 20))
        };
        let dev = self.folder.path().join("log");
        [dev, self.path("scheduler-1/log"), self.path("worker-1/log")].map(tail).concat()
    }

    pub(super) fn show_logs_on_failure(&self) {
        if thread::panicking() {
            eprint!("{}", self.logs());
        }
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.show_logs_on_failure();
        self.cut_lifeline();
    }
}
