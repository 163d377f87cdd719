//! What a worker counts. All of it is its own, so a sum over workers is the fleet's figure.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mayfly_proto::membership::Member;
use mayfly_proto::saturate;
use mayfly_proto::types::sighting::Kind;
use mayfly_proto::types::{Sighting, Tripwire};
use mayfly_telemetry::metrics::{Counters, Durations, KeyValue, gauge, watch_node};

use crate::pool::Pool;

/// Where a VM came from.
#[derive(Clone, Copy)]
pub enum Supply {
    Hit,
    Miss,
    /// A saved VM, which no pool could have held.
    Restore,
}

const SUPPLIES: [&str; 3] = ["hit", "miss", "restore"];

impl Supply {
    pub fn name(self) -> &'static str {
        SUPPLIES[self as usize]
    }
}

struct Instruments {
    supplies: Counters,
    waits: [Durations; 3],
    denials: Counters,
    tripwires: Counters,
}

static INSTRUMENTS: LazyLock<Instruments> = LazyLock::new(|| {
    let tripwires = (1..).map_while(|number| Tripwire::try_from(number).ok()?.name());
    let wait = |supply| {
        let help = "How long a task or sandbox waited for its VM";
        Durations::new("mayfly.pool.wait", help, &[KeyValue::new("pool", supply)])
    };
    Instruments {
        supplies: Counters::new(
            "mayfly.pool.requests",
            "VMs that were handed out",
            "pool",
            SUPPLIES,
        ),
        waits: SUPPLIES.map(wait),
        denials: Counters::new(
            "mayfly.egress.denied",
            "What VMs were refused",
            "kind",
            ["lookup", "connection"],
        ),
        tripwires: Counters::new("mayfly.tripwires", "Tripwires set off", "tripwire", tripwires),
    }
});

pub fn watch(pool: &Arc<Pool>, member: &Arc<Member>, dir: PathBuf) {
    LazyLock::force(&INSTRUMENTS);
    watch_node(Arc::clone(member), vec![dir, pool.factory.jails.folder.path()]);
    let pool = Arc::downgrade(pool);
    gauge("mayfly.pool.ready", "VMs that wait in this worker's pools", move || {
        Some(pool.upgrade()?.report().pools.iter().map(|kind| u64::from(kind.ready)).sum())
    });
}

pub fn count_vm(supply: Supply, wait: Duration) {
    INSTRUMENTS.supplies.add(supply.name(), 1);
    INSTRUMENTS.waits[supply as usize].record_us(saturate(wait.as_micros()));
}

pub fn count_sighting(sighting: &Sighting) {
    if sighting.denied {
        let kind = if sighting.kind() == Kind::Lookup { "lookup" } else { "connection" };
        INSTRUMENTS.denials.add(kind, 1);
    }
    if let Some(tripwire) = sighting.tripwire().name() {
        INSTRUMENTS.tripwires.add(tripwire, 1);
    }
}
