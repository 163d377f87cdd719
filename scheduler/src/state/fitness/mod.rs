//! Which workers could run a job, and why none can.

mod stuck;

use mayfly_proto::limits::DEFAULT_TEMPLATE;
use mayfly_proto::public::Privilege;
use mayfly_proto::public::settings::Exposure;
use mayfly_proto::types::{Command, Isolation, Profile, Resources, Spec, WorkerInfo};
use tonic::Status;

use super::{State, revocations};
use crate::format::{Batch, Records, Single, Tenant};

/// What a job asks of its worker, beyond its spec.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Host<'a> {
    Any,
    /// Not the first release, which would ignore part of the request.
    Current,
    /// One that serves E2B's guest API.
    ForE2b,
    /// One that can resume what was saved on this machine, and if asked, serve that API too.
    Like {
        machine: &'a str,
        for_e2b: bool,
    },
}

impl Host<'_> {
    pub fn for_command(command: &Command) -> Self {
        let Command { user, terminal, builtin, capture, .. } = command;
        let is_plain = user.is_empty() && terminal.is_none() && *builtin == 0 && *capture == 0;
        if is_plain { Self::Any } else { Self::Current }
    }

    pub fn admits(self, info: &WorkerInfo) -> bool {
        match self {
            Self::Any => true,
            Self::Current => !info.machine.is_empty(),
            Self::ForE2b => info.finds_processes,
            Self::Like { machine, for_e2b } => {
                info.machine == machine && (!for_e2b || info.finds_processes)
            }
        }
    }
}

impl Single {
    pub fn host(&self) -> Host<'_> {
        match &self.command {
            Some(command) => Host::for_command(command),
            None if self.boots_disk() => self.host_for_disk(),
            None if !self.machine.is_empty() => self.host_for_memory(),
            None if self.is_for_e2b() => Host::ForE2b,
            None if self.pause_at_end || !self.public_ports.is_empty() => Host::Current,
            None => Host::Any,
        }
    }

    /// An older worker would refuse its commands, and lose track of its processes at the next save.
    pub fn is_for_e2b(&self) -> bool {
        self.exposure() != Exposure::Private
    }

    pub(super) fn host_for_disk(&self) -> Host<'static> {
        if self.is_for_e2b() { Host::ForE2b } else { Host::Current }
    }

    pub(super) fn host_for_memory(&self) -> Host<'_> {
        Host::Like { machine: &self.machine, for_e2b: self.is_for_e2b() }
    }
}

impl Batch {
    pub(crate) fn host(&self) -> Host<'static> {
        if self.needs_current { Host::Current } else { Host::Any }
    }
}

impl Records {
    pub(super) fn info(&self, worker: u32) -> Option<&WorkerInfo> {
        self.workers.get(&worker)?.info.as_ref()
    }

    /// Whether this may start on a worker that has room.
    pub(crate) fn may_start(
        &self,
        info: &WorkerInfo,
        spec: &Spec,
        host: Host,
        may_emulate: bool,
    ) -> bool {
        suits(info, spec, host, may_emulate) && self.bars(info, host).next().is_none()
    }

    /// The same, once the rollout that is under way has reached the worker.
    fn will_start(&self, info: &WorkerInfo, spec: &Spec, host: Host, may_emulate: bool) -> bool {
        suits(info, spec, host, may_emulate)
            && self.bars(info, host).all(|(part, _)| self.is_replacing(part))
    }
}

/// Whether a worker could ever run this, but for revocations.
fn suits(info: &WorkerInfo, spec: &Spec, host: Host, may_emulate: bool) -> bool {
    (may_emulate || info.isolation() == Isolation::Firecracker)
        && spec.resources().fits_in(largest(info))
        && (spec.egress.is_none() || info.has_egress)
        && can_boot(info, spec)
        && host.admits(info)
        && spec.labels.iter().all(|label| info.labels.contains(label))
}

fn can_boot(info: &WorkerInfo, spec: &Spec) -> bool {
    match spec.template.as_str() {
        DEFAULT_TEMPLATE => info.templates.contains(&spec.template),
        _ => Host::Current.admits(info),
    }
}

fn largest(info: &WorkerInfo) -> Resources {
    let (one, all) = (info.largest.unwrap_or_default(), info.capacity.unwrap_or_default());
    one.less(one.less(all))
}

/// How many VMs of one size fit.
pub(super) fn slots(free: Resources, each: Resources) -> u64 {
    let times = |free: u64, each| free.checked_div(each).unwrap_or(u64::MAX);
    times(free.cpus.into(), each.cpus.into())
        .min(times(free.memory_mib, each.memory_mib))
        .min(times(free.disk_mib, each.disk_mib))
}

/// A worker that is away or cordoned may come back, so it counts.
fn workers(state: &State) -> impl Iterator<Item = &WorkerInfo> {
    let trusted = state.records.workers.values().filter(|worker| !worker.quarantined);
    trusted.filter_map(|worker| worker.info.as_ref())
}

impl Tenant {
    /// Why no worker may run this for the tenant, if none may.
    pub(crate) fn objection(&self, spec: &Spec, unix_ms: u64) -> Option<String> {
        if spec.profile() == Profile::Root && !self.may(Privilege::Root, unix_ms) {
            return Some(
                "the root profile needs a grant; an admin gives one with `mayfly tenant grant`"
                    .into(),
            );
        }
        if !self.has_room(0, Resources::default(), spec) {
            let size = spec.resources();
            return Some(format!("a VM with {size} is more than the tenant's whole quota"));
        }
        self.egress_objection(spec.egress.as_ref()?, unix_ms)
    }
}

impl State {
    /// Refuses what could wait for ever.
    pub fn check_runnable(
        &self,
        tenant: &str,
        spec: &Spec,
        host: Host,
        unix_ms: u64,
    ) -> Result<(), Status> {
        if spec.template_digest.is_empty() {
            self.digest_of(tenant, &spec.template)?;
        }
        let tenant = &self.records.tenants[tenant];
        if let Some(objection) = tenant.objection(spec, unix_ms) {
            return Err(Status::permission_denied(objection));
        }
        let (workers, may_emulate) = (|| workers(self), tenant.may(Privilege::Emulated, unix_ms));
        if workers().any(|info| self.records.will_start(info, spec, host, may_emulate)) {
            return Ok(());
        }
        let suited = workers().filter(|info| suits(info, spec, host, may_emulate));
        let mut bars = suited.flat_map(|info| self.records.bars(info, host));
        if let Some((part, revocation)) = bars.find(|(part, _)| !self.records.is_replacing(*part)) {
            return Err(Status::failed_precondition(revocations::refusal(part, revocation)));
        }
        let is_able = |info: &&WorkerInfo| can_boot(info, spec) && host.admits(info);
        let has_labels =
            |info: &&WorkerInfo| spec.labels.iter().all(|label| info.labels.contains(label));
        let biggest = workers()
            .filter(is_able)
            .filter(has_labels)
            .map(largest)
            .max_by_key(|size| (size.memory_mib, size.cpus));
        let offline = Spec { egress: None, ..spec.clone() };
        Err(Status::failed_precondition(match biggest {
            _ if workers().next().is_none() => {
                match self.records.workers.values().any(|worker| worker.quarantined) {
                    true => "the fleet's only workers are in quarantine; join another".into(),
                    false => "the fleet has no workers yet".into(),
                }
            }
            _ if !workers().any(|info| is_able(&info)) => match host {
                Host::Like { .. } => "no worker has the CPU model, host kernel and VMM that this VM was saved with; join one that has, or keep only its files with `mayfly sandbox resume --reboot`".into(),
                _ => "the fleet's workers have a release that can't run this; upgrade them".into(),
            },
            _ if workers().any(|info| suits(info, spec, host, true)) => {
                "only emulated workers could run this, and the tenant has no `emulated` grant"
                    .into()
            }
            _ if workers().any(|info| suits(info, &offline, host, true)) => {
                "the workers that could run this have a release with no egress; upgrade them".into()
            }
            None => format!("no worker has the labels {}", spec.labels.join(", ")),
            Some(biggest) => {
                format!("no worker can fit {}: the largest offers {biggest}", spec.resources())
            }
        }))
    }

    /// Refuses copies that could never run all at once, beside the tenant's other sandboxes.
    pub fn check_room_for(
        &self,
        copy: &Single,
        host: Host,
        count: u32,
        unix_ms: u64,
    ) -> Result<(), Status> {
        let (tenant, spec) = (&self.records.tenants[&copy.tenant], copy.spec());
        self.check_storage(&copy.tenant)?;
        let sandboxes = self.records.singles.values().map(Box::as_ref).filter(|single| {
            single.command.is_none() && !single.paused && single.tenant == copy.tenant
        });
        let (mut vms, mut used) = (0, Resources::default());
        for other in sandboxes.chain((1..count).map(|_| copy)) {
            vms += 1;
            used += other.spec().resources();
        }
        if !tenant.has_room(vms, used, spec) {
            return Err(Status::resource_exhausted(format!(
                "{count} more VMs, beside the tenant's sandboxes, would pass its quota; ask for fewer, or pause some"
            )));
        }
        let (size, may_emulate) = (spec.resources(), tenant.may(Privilege::Emulated, unix_ms));
        let able =
            workers(self).filter(|info| self.records.will_start(info, spec, host, may_emulate));
        let places = able.filter_map(|info| info.capacity).map(|all| slots(all, size));
        match places.fold(0, u64::saturating_add) {
            most if most < count.into() => Err(Status::failed_precondition(format!(
                "the workers that can run these copies hold {most} in all; ask for fewer"
            ))),
            _ => Ok(()),
        }
    }
}
