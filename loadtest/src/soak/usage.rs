//! What an idle fleet holds, and by how much that may grow.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use anyhow::{Context, Result};
use mayfly_proto::limits::MIB;
use tokio::time::sleep;

use super::fleet::{CACHE_MIB, Fleet};
use super::mischief::SPARED;
use crate::cluster::until;
use crate::measure::Measure;
use crate::process::{memory_mib, names_in, namespace, processes_in};

const CGROUPS: &str = "/sys/fs/cgroup";
const STEADY_FOR: Duration = Duration::from_secs(3);
const MEMORY_GROWTH: f64 = 1.25;
const MEMORY_SLACK_MIB: f64 = 8.0;
/// A scheduler's connections depend on whether it leads, and on which of them the client has tried.
const DESCRIPTOR_SLACK: f64 = 12.0;
/// A scheduler keeps a chore's result and its audit records.
const RECORDS_MIB_PER_CHORE: f64 = 16.0 / 1024.0;
/// A rollout leaves a kernel on each worker, and another snapshot in the store.
const DISK_SLACK_MIB: f64 = 128.0;
/// Parts of a daemon's folder that fill up to a limit, in MiB, and are then trimmed.
const BOUNDED: [(&str, u32); 2] = [("raft", 1024), ("cache", CACHE_MIB)];

pub struct Usage {
    daemons: Vec<Daemon>,
    host: Host,
    chores: u32,
    stored_bytes: u64,
}

struct Daemon {
    name: String,
    /// By their names, which end with their units.
    figures: BTreeMap<String, f64>,
}

type Host = BTreeMap<&'static str, usize>;

impl Usage {
    /// The arguments say how much work has been done so far.
    pub async fn once_steady(fleet: &Fleet, chores: u32, stored_bytes: u64) -> Result<Self> {
        let mut host = Host::new();
        until("the host's resources are steady", async || {
            sleep(STEADY_FOR).await;
            Ok(std::mem::replace(&mut host, on_host(fleet)?) == host)
        })
        .await?;
        let daemons = fleet.daemons()?.into_iter().map(|(name, pid)| Daemon::now(fleet, name, pid));
        Ok(Self { daemons: daemons.collect::<Result<_>>()?, host, chores, stored_bytes })
    }

    pub fn against(&self, early: &Self) -> Vec<Measure> {
        let stored_mib = (self.stored_bytes - early.stored_bytes) as f64 / MIB as f64;
        let records_mib = f64::from(self.chores - early.chores) * RECORDS_MIB_PER_CHORE;
        let mut measures = vec![Measure::new("late-vs-early/blobs-stored_mib", stored_mib)];
        for (late, early) in self.daemons.iter().zip(&early.daemons) {
            // A blob outlives its use by an hour.
            let kept_mib =
                if late.name.starts_with("scheduler") { stored_mib + records_mib } else { 0.0 };
            measures.extend(late.against(early, kept_mib));
        }
        measures.extend(self.host.iter().map(|(what, &late)| {
            let (name, early) = (format!("late-vs-early/host/{what}"), early.host[what] as f64);
            Measure::new(name, late as f64).against(early).at_most(early)
        }));
        measures
    }
}

impl Daemon {
    fn now(fleet: &Fleet, name: String, pid: u32) -> Result<Self> {
        let memory = memory_mib(pid, "VmRSS").with_context(|| format!("can't measure {name}"))?;
        let descriptors = names_in(format!("/proc/{pid}/fd"))?.len() as f64;
        let mut figures =
            BTreeMap::from([("memory_mib".into(), memory), ("descriptors".into(), descriptors)]);
        let folder = fleet.cluster.folder().join(&name);
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let part = BOUNDED.iter().find(|(part, _)| entry.file_name() == *part);
            let figure = format!("{}_mib", part.map_or("disk", |(part, _)| part));
            *figures.entry(figure).or_default() += mib_on_disk(&entry.path());
        }
        Ok(Self { name, figures })
    }

    /// Its disk may have grown by `kept_mib`.
    fn against(&self, early: &Self, kept_mib: f64) -> impl Iterator<Item = Measure> {
        let is_spared = self.name.ends_with(&format!("-{SPARED}"));
        self.figures.iter().map(move |(what, &late)| {
            let early = early.figures[what];
            let measure =
                Measure::new(format!("late-vs-early/{}/{what}", self.name), late).against(early);
            let limit = BOUNDED.iter().find(|(part, _)| what.starts_with(part));
            match (what.as_str(), limit) {
                (_, Some(&(_, mib))) => measure.at_most(f64::from(mib) + DISK_SLACK_MIB),
                ("disk_mib", _) => measure.at_most(early + kept_mib + DISK_SLACK_MIB),
                ("descriptors", _) => measure.at_most(early + DESCRIPTOR_SLACK),
                _ if is_spared => measure.at_most(early * MEMORY_GROWTH + MEMORY_SLACK_MIB),
                _ => measure,
            }
        })
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for Daemon { name, figures } in &self.daemons {
            let figures =
                Vec::from_iter(figures.iter().map(|(what, value)| format!("{what} {value:.1}")));
            writeln!(out, "  {name}: {}", figures.join(", "))?;
        }
        write!(out, "  host: {:?}", self.host)
    }
}

/// The folders, cgroups and processes that workers with these homes have not removed on stopping.
pub fn left_behind(homes: &[PathBuf]) -> Result<Measure> {
    let mut count = 0;
    for home in homes {
        let name = cgroup_name(home);
        count += usize::from(home.exists()) + cgroups(&name)? + processes_in(&name)?.len();
    }
    Ok(Measure::new("host/left-after-stopping", count as f64).at_most(0.0))
}

/// A process is the fleet's if it is in a jail, or on a worker's host.
fn on_host(fleet: &Fleet) -> Result<Host> {
    let mut pids = Vec::new();
    for host in &fleet.worker_hosts {
        pids.extend(host.processes()?);
    }
    let (mut host, own_mounts) = (Host::new(), fs::read_to_string("/proc/self/mountinfo")?);
    let mut add = |what, count: usize| *host.entry(what).or_default() += count;
    for home in fleet.homes()? {
        let name = cgroup_name(&home);
        pids.extend(processes_in(&name)?);
        add("cgroups", cgroups(&name)?);
        add("jails", names_in(home.join("vms"))?.len());
        add("mounts", own_mounts.matches(&*home.to_string_lossy()).count());
    }
    let tables: BTreeMap<_, _> = pids.iter().map(|&pid| (namespace(pid, "mnt"), pid)).collect();
    for (_, pid) in
        tables.iter().filter(|(table, _)| **table != namespace(std::process::id(), "mnt"))
    {
        let table = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap_or_default();
        add("mounts", table.lines().count());
    }
    let kinds = ["ipc", "mnt", "net", "pid", "uts"];
    let namespaces = pids.iter().flat_map(|&pid| kinds.map(|kind| namespace(pid, kind)));
    add("namespaces", BTreeSet::from_iter(namespaces.flatten()).len());
    add("processes", BTreeSet::from_iter(pids).len());
    Ok(host)
}

fn cgroup_name(home: &Path) -> String {
    format!("mayfly-{}", home.file_name().unwrap_or_default().display())
}

/// That one and its children, in the unified hierarchy or in each controller's own.
fn cgroups(name: &str) -> Result<usize> {
    let hierarchies = names_in(CGROUPS)?.into_iter().chain([String::new()]);
    let found = hierarchies.flat_map(|one| fs::read_dir(Path::new(CGROUPS).join(one).join(name)));
    Ok(found.map(|all| 1 + all.flatten().filter(|entry| entry.path().is_dir()).count()).sum())
}

/// It follows no link, and what vanishes meanwhile counts as nothing.
fn mib_on_disk(path: &Path) -> f64 {
    let Ok(meta) = fs::symlink_metadata(path) else { return 0.0 };
    let entries = meta.is_dir().then(|| fs::read_dir(path).ok()).flatten().into_iter().flatten();
    let inside: f64 = entries.flatten().map(|entry| mib_on_disk(&entry.path())).sum();
    (meta.blocks() * 512) as f64 / MIB as f64 + inside
}
