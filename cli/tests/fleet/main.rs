//! What a user can rely on, tested through the `mayfly` binary against real VMs.
//!
//! `MAYFLY_TEST_DRIVER=firecracker` runs the suite on Firecracker, and otherwise it runs on emulated
//! QEMU. `MAYFLY_TEST_BINARY` names another binary than the one that Cargo built.

mod harness;
mod monitoring;

/// Real clients, which `ops/setup --test` installs. It needs root or sudo.
mod clients {
    mod dashboard;
    mod e2b;
    mod python;
}

/// Whole fleets of their own, whatever runs the VMs. They always use QEMU.
mod cluster {
    mod admission;
    mod audit;
    mod backups;
    mod batch_files;
    mod batches;
    mod connections;
    mod damage;
    mod docker;
    mod egress;
    mod human_eval;
    mod layers;
    mod membership;
    mod object_store;
    mod quotas;
    mod replicas;
    mod rollouts;
    mod sandboxes;
    mod secrets;
    mod templates;
    mod tenants;
    mod workers;
}

/// What hostile code can reach, and what an operator learns of it. It needs root or sudo.
mod containment {
    mod audit;
    mod closed;
    mod jail;
    mod limits;
    mod names;
    mod policy;
    mod secrets;
    mod tripwires;
}

/// The daemons on their hosts, and what rollouts do to those. It needs root or sudo.
mod hosts {
    mod reboots;
    mod restarts;
    mod settings;
    mod trust;
}

/// Several fleets, in network namespaces with links between them. It needs root or sudo.
mod regions {
    mod copying;
    mod link;
    mod rollouts;
    mod routing;
}

mod contract {
    mod batches;
    mod files;
    mod fleets;
    mod interrupts;
    mod isolation;
    mod limits;
    mod outcomes;
    mod ports;
    mod recovery;
    mod refusals;
    mod sandboxes;
    mod saving;
    mod streams;
    mod templates;
    mod tools;
}
