//! Two network namespaces with no route beyond them: one for a fleet, and one that plays the internet.
//!
//! ```text
//! fleet, 198.51.100.2 ── veth ── 198.51.100.1, resolver and proxy
//!                                203.0.113.0/24, 10.1.0.0/24, 169.254.169.254, 2001:db8::1
//! ```

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::{env, thread};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use serde_json::Value;
use tempfile::TempDir;

use super::{folder_on_disk, make_certificate, tool};

pub const ROUTER: &str = "198.51.100.1";
pub const WORKER: &str = "198.51.100.2";
pub const METADATA: &str = "169.254.169.254";
pub const IPV6_HOST: &str = "2001:db8::1";
const SITES: u8 = 64;

/// Namespaces take root, so any other user runs this one test again through sudo.
pub fn as_root(test: impl FnOnce()) {
    if rustix::process::geteuid().is_root() {
        return test();
    }
    let is_needed = |name: &str| {
        name.starts_with("MAYFLY_") || ["HOME", "PATH", "XDG_CACHE_HOME"].contains(&name)
    };
    let kept = env::vars()
        .filter(|(name, _)| is_needed(name))
        .map(|(name, value)| format!("{name}={value}"));
    let mut again = Command::new("sudo");
    again.args(["-n", "env"]).args(kept).arg(env::current_exe().unwrap());
    let printed =
        tool(again.args(["--include-ignored", "--exact", thread::current().name().unwrap()]));
    assert!(printed.contains(" 1 passed"), "{printed}");
}

/// A network namespace is a thread's own, and passes to the threads and processes that it starts.
pub struct Namespace(File);

impl Namespace {
    pub(super) fn new() -> Self {
        let make = || {
            // SAFETY: this affects neither descriptors nor memory.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("root may make a namespace");
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(make).join().unwrap()
    }

    pub(super) fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        let [machine, here] = ["self", "thread-self"]
            .map(|of| fs::metadata(format!("/proc/{of}/ns/net")).unwrap().ino());
        assert!(
            here != machine && here == self.0.metadata().unwrap().ino(),
            "this is the machine's network"
        );
    }

    pub(super) fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let visit = || {
            self.enter();
            work()
        };
        thread::scope(|scope| scope.spawn(visit).join().unwrap())
    }

    pub(super) fn ip(&self, commands: &str) -> String {
        let program = mayfly_worker::host::find_program("ip").expect("ip is installed");
        let mut ip = Command::new("sh");
        self.visit(|| {
            tool(
                ip.args(["-c", r#"echo "$1" | "$0" -oneline -batch -"#]).arg(program).arg(commands),
            )
        })
    }

    /// The veth's other end is in the other namespace, so nothing else can carry a packet.
    pub(super) fn assert_sealed(&self) {
        let links = self.ip("link show up");
        let names =
            Vec::from_iter(links.lines().filter_map(|link| link.split([' ', ':', '@']).nth(2)));
        assert_eq!(names, ["lo", "wan"]);
    }
}

/// This thread has nothing but loopback from here on. It takes root.
pub fn enter_loopback() {
    let alone = Namespace::new();
    alone.ip("link set lo up");
    alone.enter();
}

pub struct Internet {
    fleet: Namespace,
    mocks: Child,
    sites: AtomicU8,
    folder: TempDir,
}

impl Internet {
    /// This thread is in the fleet's namespace from here on.
    pub fn start() -> Self {
        let [fleet, world] = [(); 2].map(|()| Namespace::new());
        world.ip(&format!(
            "link add wan type veth peer name wan netns /proc/{}/fd/{}
            link set lo up
            link set wan up
            address add {ROUTER}/24 dev wan
            address add {IPV6_HOST}/64 dev wan nodad
            address add {METADATA}/32 dev lo
            route add local 203.0.113.0/24 dev lo
            route add local 10.1.0.0/24 dev lo",
            std::process::id(),
            fleet.0.as_raw_fd(),
        ));
        fleet.ip(&format!(
            "link set lo up
            link set wan up
            address add {WORKER}/24 dev wan
            address add 2001:db8::2/64 dev wan nodad
            route add default via {ROUTER}"
        ));
        fleet.assert_sealed();
        world.assert_sealed();

        let folder = folder_on_disk();
        let mut mocks = Command::new("python3");
        mocks.args(["-ISc", include_str!("mocks.py"), &SITES.to_string()]).current_dir(&folder);
        let mut mocks =
            world.visit(|| mocks.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        let said = BufReader::new(mocks.stdout.take().unwrap()).lines().next();
        assert!(said.is_some_and(|line| line.unwrap() == "ready"), "the mocks did not start");
        fleet.enter();
        Self { fleet, mocks, sites: AtomicU8::new(1), folder }
    }

    pub(super) fn enter(&self) {
        self.fleet.enter();
    }

    /// For a test's own files too.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Those of a worker that uses this internet's resolver and trusts its authority.
    pub fn options(&self) -> String {
        format!("--resolver {ROUTER} --egress-ca {}", self.path("ca.pem").display())
    }

    /// A certificate for a name, from this internet's authority, and its key.
    pub fn certify(&self, name: &str) -> (PathBuf, PathBuf) {
        let options = format!(
            "-subj /CN=fleet -addext subjectAltName=DNS:{name} \
             -CA ca.pem -CAkey ca.key -out {name}.pem -keyout {name}.key"
        );
        make_certificate(&self.folder, &options);
        (self.path(&format!("{name}.pem")), self.path(&format!("{name}.key")))
    }

    /// One that no other test has.
    pub fn site(&self) -> Site<'_> {
        let number = self.sites.fetch_add(1, Ordering::Relaxed);
        assert!(number <= SITES, "the certificate covers no more sites");
        Site {
            internet: self,
            ip: format!("203.0.113.{number}"),
            private: format!("10.1.0.{number}"),
            domain: format!("h{number}.test"),
        }
    }

    /// What has reached an address, or has been asked about a domain.
    pub fn heard(&self, at: &str) -> Vec<Value> {
        let log = fs::read_to_string(self.path("log")).unwrap();
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let events = whole.map(|line| serde_json::from_str::<Value>(line).unwrap());
        let is_there = |to: &str| to == at || to.ends_with(&format!(".{at}"));
        events.filter(|event| is_there(event["to"].as_str().unwrap())).collect()
    }
}

impl Drop for Internet {
    fn drop(&mut self) {
        // Waiting closes stdin first.
        let _ = self.mocks.wait();
    }
}

/// A host that serves HTTP, HTTPS, echoes on ports 7 and 8, a sink on 9 and a greeting on 25.
pub struct Site<'a> {
    internet: &'a Internet,
    pub ip: String,
    /// The same servers, at a private address.
    pub private: String,
    /// Names below it lead to `ip`, except for `private`, `loopback`, `worker` and `metadata`.
    /// `forged` has a certificate that nobody vouches for.
    pub domain: String,
}

impl Site<'_> {
    /// Puts this site's own in place of `IP`, `PRIVATE` and `DOMAIN`.
    pub fn fill(&self, text: &str) -> String {
        let words = text.split_inclusive(|letter: char| !letter.is_ascii_alphabetic());
        let fill = |word: &str| {
            let known = [("IP", &self.ip), ("PRIVATE", &self.private), ("DOMAIN", &self.domain)];
            let found = known.into_iter().find(|(name, _)| {
                word.trim_end_matches(|c: char| !c.is_ascii_alphabetic()) == *name
            });
            found.map_or_else(|| word.into(), |(name, value)| word.replace(name, value))
        };
        words.map(fill).collect()
    }

    /// Its lookups, then all that has reached its addresses.
    pub fn log(&self) -> Vec<Value> {
        [&self.domain, &self.ip, &self.private].map(|at| self.internet.heard(at)).concat()
    }

    pub fn events(&self, kind: &str) -> Vec<Value> {
        self.log().into_iter().filter(|event| event["kind"] == kind).collect()
    }

    /// What its sink has taken in.
    pub fn bytes(&self) -> u64 {
        self.events("data").iter().map(|event| event["bytes"].as_u64().unwrap()).sum()
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!(self.log(), [] as [Value; 0]);
    }
}
