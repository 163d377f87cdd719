//! A fleet of separate daemons on loopback, put together the way an operator does it.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Deref;
use std::path::PathBuf;

use serde_json::Value;
use tempfile::TempDir;

use super::{Internet, Node, User, eventually, folder_on_disk};

/// It dereferences to its first admin.
pub struct Cluster {
    nodes: Vec<Node>,
    urls: BTreeMap<String, String>,
    admin: User,
    scheduler_options: String,
    folder: TempDir,
}

impl Deref for Cluster {
    type Target = User;

    fn deref(&self) -> &User {
        &self.admin
    }
}

impl Cluster {
    /// The schedulers are `s1`, `s2` and so on.
    pub fn start(schedulers: usize, options: &str) -> Self {
        let mut cluster = Self {
            nodes: Vec::new(),
            urls: BTreeMap::new(),
            admin: User::default(),
            scheduler_options: options.into(),
            folder: folder_on_disk(),
        };
        cluster.scheduler("s1", "");
        cluster.bring_up("s1");
        cluster.admin.key = fs::read_to_string(cluster.path("s1/admin.key")).unwrap().trim().into();
        cluster.grant("default", "emulated");
        (2..=schedulers).for_each(|number| cluster.add_scheduler(&format!("s{number}")));
        cluster
    }

    /// One scheduler, and the worker `w1` with room for this many VMs.
    pub fn with_slots(slots: u32) -> Self {
        let mut cluster = Self::start(1, "");
        cluster.add_worker("w1", slots, "");
        cluster
    }

    /// In a namespace with an internet of its own, which its first tenant may ask for. It takes root.
    pub fn online(schedulers: usize, options: &str) -> (Internet, Self) {
        let (internet, cluster) = (Internet::start(), Self::start(schedulers, options));
        cluster.set_ceiling("default", "0.0.0.0/0");
        (internet, cluster)
    }

    /// Starts `new` from the file `backup`, where the stopped `old` was.
    pub fn restore(&mut self, old: &str) {
        let (_, address) = self.node(old).addresses().unwrap();
        let words = format!("scheduler restore backup --dir new --name new --advertise {address}");
        self.mayfly(&words).in_folder(self.path("")).ok();
        self.scheduler("new", &format!("--fleet-listen {address}"));
        self.bring_up("new");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Not yet started, like [`Self::worker`].
    pub fn scheduler(&mut self, name: &str, options: &str) -> &mut Node {
        let options = format!("{} {options}", self.scheduler_options);
        let fleet =
            if options.contains("--fleet-listen") { "" } else { "--fleet-listen 127.0.0.1:0" };
        self.enlist(name, format!("scheduler --listen 127.0.0.1:0 {fleet} {options}"))
    }

    pub fn worker(&mut self, name: &str, slots: u32, options: &str) -> &mut Node {
        let size = format!("--cpus 1 --cpu-overcommit {slots} --memory 4G --disk 16G");
        self.enlist(
            name,
            format!("worker --listen 127.0.0.1:0 --emulate --pool 0 {size} {options}"),
        )
    }

    fn enlist(&mut self, name: &str, words: String) -> &mut Node {
        self.nodes.push(Node::new(name, self.path(name), words));
        self.nodes.last_mut().unwrap()
    }

    /// The option with which a node of this role joins.
    pub fn join(&self, role: &str) -> String {
        let flag = if role == "scheduler" { "--scheduler" } else { "" };
        format!("--join {}", self.mayfly(&format!("node token {flag}")).word())
    }

    pub fn add_scheduler(&mut self, name: &str) {
        self.scheduler(name, &self.join("scheduler"));
        self.bring_up(name);
        self.await_state(name, "follower");
    }

    pub fn add_worker(&mut self, name: &str, slots: u32, options: &str) {
        self.worker(name, slots, &format!("{} {options}", self.join("worker")));
        self.bring_up(name);
        self.await_state(name, "ready");
    }

    #[track_caller]
    pub fn bring_up(&mut self, name: &str) {
        let node = self.node(name);
        node.start();
        assert!(node.comes_up(), "{name} did not start");
        if let Some((users, _)) = node.addresses() {
            self.urls.insert(name.into(), format!("http://{users}"));
            self.admin.urls = Vec::from_iter(self.urls.values().cloned()).join(",");
        }
    }

    pub fn node(&mut self, name: &str) -> &mut Node {
        self.nodes.iter_mut().find(|node| node.name == name).expect("a node of that name")
    }

    /// The admin, at only these replicas and in this order.
    pub fn through(&self, names: &[&str]) -> User {
        let urls = Vec::from_iter(names.iter().map(|&name| self.urls[name].as_str())).join(",");
        User { urls, ..self.admin.clone() }
    }

    /// Its row of `node list`, or null.
    pub fn listed(&self, name: &str) -> Value {
        self.list("node list").into_iter().find(|node| node["name"] == name).unwrap_or_default()
    }

    #[track_caller]
    pub fn await_state(&self, name: &str, state: &str) {
        eventually(&format!("{name} is {state}"), || self.listed(name)["state"] == state);
    }

    pub fn in_state(&self, state: &str) -> Vec<String> {
        let nodes = self.list("node list").into_iter().filter(|node| node["state"] == state);
        nodes.map(|node| node["name"].as_str().unwrap().into()).collect()
    }

    pub fn leader(&self) -> String {
        self.in_state("leader").remove(0)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        Node::wind_down(&mut self.nodes);
    }
}
