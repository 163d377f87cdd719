//! Regions, each in a network namespace of its own, with slow links between them that a test can cut.
//! The test has a namespace too, from which it always reaches every public port, with no delay.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::wan::{self, Wan};
use super::{Node, User, as_root, enter_loopback, eventually, folder_on_disk};

const SITES: usize = 5;

/// Nodes are called `REGION-s1`, `REGION-w1` and so on.
pub struct Regions {
    nodes: Vec<Node>,
    /// By site: the region's name, and the URLs of its schedulers.
    places: Vec<(String, Vec<String>)>,
    key: String,
    wan: Wan,
    folder: TempDir,
}

impl Regions {
    /// Each has one scheduler and no worker. The first is the home, and if it is called `home`, it
    /// is founded with no name. The first tenant may use emulated workers.
    pub fn run(names: &[&str], test: impl FnOnce(&mut Self)) {
        as_root(|| {
            enter_loopback();
            let mut regions = Self {
                nodes: Vec::new(),
                places: Vec::new(),
                key: String::new(),
                wan: Wan::new(SITES),
                folder: folder_on_disk(),
            };
            let home = names[0];
            let naming = if home == "home" { String::new() } else { format!("--region {home}") };
            let founder = regions.scheduler(home, &naming).name.clone();
            regions.bring_up(&founder);
            let key = fs::read_to_string(regions.path(&founder).join("admin.key")).unwrap();
            regions.key = key.trim().into();
            regions.at(home).grant("default", "emulated");
            names[1..].iter().for_each(|name| regions.found(name));
            regions.await_linked(names);
            test(&mut regions);
        });
    }

    /// The first admin, at this region's gateways.
    pub fn at(&self, region: &str) -> User {
        User { urls: self.places[self.site(region)].1.join(","), key: self.key.clone() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn site(&self, region: &str) -> usize {
        self.places.iter().position(|(name, _)| name == region).expect("a region of that name")
    }

    /// Not yet started. It listens for other regions, at an address of its own.
    pub fn scheduler(&mut self, region: &str, options: &str) -> &mut Node {
        if self.places.iter().all(|(name, _)| name != region) {
            self.places.push((region.into(), Vec::new()));
        }
        let site = self.site(region);
        let number = self.places[site].1.len() + 1;
        let (local, remote) = (format!("127.77.{site}.{number}"), wan::address(site, number));
        self.wan.expose(site, &format!("{local}:7070"));
        self.places[site].1.push(format!("http://{local}:7070"));
        let ports = format!(
            "--listen {local}:7070 --fleet-listen {local}:7071 --region-listen {remote}:7073"
        );
        self.enlist(region, &format!("s{number}"), format!("scheduler {ports} {options}"))
    }

    fn enlist(&mut self, region: &str, name: &str, words: String) -> &mut Node {
        let name = format!("{region}-{name}");
        let mut node = Node::new(&name, self.path(&name), words);
        node.network = Some(self.wan.sites[self.site(region)].clone());
        self.nodes.push(node);
        self.nodes.last_mut().unwrap()
    }

    pub fn token(&self, region: &str) -> String {
        self.at(&self.places[0].0).mayfly(&format!("region token {region}")).word()
    }

    /// It may not have the home's keys until [`Self::await_linked`] returns.
    pub fn found(&mut self, region: &str) {
        let options = format!("--region {region} --join {}", self.token(region));
        let founder = self.scheduler(region, &options).name.clone();
        self.bring_up(&founder);
    }

    /// Returns its name.
    pub fn add_scheduler(&mut self, region: &str) -> String {
        let token = self.at(region).mayfly("node token --scheduler").word();
        let name = self.scheduler(region, &format!("--join {token}")).name.clone();
        self.admit(region, name, "follower")
    }

    /// With room for this many VMs. Returns its name.
    pub fn add_worker(&mut self, region: &str, slots: u32, options: &str) -> String {
        let token = self.at(region).mayfly("node token").word();
        let stem = format!("{region}-w");
        let number = self.nodes.iter().filter(|node| node.name.starts_with(&stem)).count() + 1;
        let words = format!(
            "worker --listen 127.0.0.1:0 --emulate --pool 0 --cpus 1 --cpu-overcommit {slots} \
             --memory 4G --disk 16G --join {token} {options}"
        );
        let name = self.enlist(region, &format!("w{number}"), words).name.clone();
        self.admit(region, name, "ready")
    }

    fn admit(&mut self, region: &str, name: String, state: &str) -> String {
        self.bring_up(&name);
        eventually(&format!("{name} is {state}"), || {
            let nodes = self.at(region).list("node list");
            nodes.iter().any(|node| node["name"] == name && node["state"] == state)
        });
        name
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.iter_mut().find(|node| node.name == name).expect("a node of that name")
    }

    #[track_caller]
    pub fn bring_up(&mut self, name: &str) {
        self.node(name).start();
        assert!(self.node(name).comes_up(), "{name} did not start");
    }

    /// Runs `work`, and the processes that it starts, in the region's network.
    pub fn inside<T: Send>(&self, region: &str, work: impl FnOnce() -> T + Send) -> T {
        self.wan.sites[self.site(region)].visit(work)
    }

    /// Packets from one to the other vanish, and nobody is told.
    pub fn cut_one_way(&self, from: &str, to: &str) {
        self.wan.cuts.lock().unwrap().insert((self.site(from), self.site(to)));
    }

    pub fn cut(&self, one: &str, other: &str) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    pub fn isolate(&self, region: &str) {
        self.places.iter().for_each(|(other, _)| self.cut(region, other));
    }

    pub fn heal(&self) {
        self.wan.cuts.lock().unwrap().clear();
    }

    /// The row for `region` of `region list` at `from`. It is null if there is none, or no answer.
    pub fn seen(&self, from: &str, region: &str) -> Value {
        let printed = self.at(from).mayfly("region list --json").finish().stdout;
        let rows: Vec<Value> = serde_json::from_slice(&printed).unwrap_or_default();
        rows.into_iter().find(|row| row["name"] == region).unwrap_or_default()
    }

    /// `ready`, `leaderless` or `unreachable`.
    #[track_caller]
    pub fn await_seen(&self, from: &str, region: &str, state: &str) {
        let what = format!("{from} sees {region} as {state}");
        eventually(&what, || self.seen(from, region)["state"] == state);
    }

    /// Until each of these knows the admin's key, and sees each of them as ready.
    #[track_caller]
    pub fn await_linked(&self, names: &[&str]) {
        for from in names {
            for region in names {
                self.await_seen(from, region, "ready");
            }
        }
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        Node::wind_down(&mut self.nodes);
    }
}
