//! What a user can rely on, tested through the `mayfly` binary against real VMs.
//!
//! `MAYFLY_TEST_DRIVER=firecracker` runs the suite on Firecracker, and otherwise it runs on emulated
//! QEMU. `MAYFLY_TEST_BINARY` names another binary than the one that Cargo built.

mod harness;

/// Whole fleets of their own, whatever runs the VMs. They always use QEMU.
mod cluster {
    mod backups;
    mod batch_files;
    mod batches;
    mod damage;
    mod human_eval;
    mod membership;
    mod quotas;
    mod replicas;
    mod tenants;
    mod workers;
}

mod contract {
    mod batches;
    mod files;
    mod fleets;
    mod interrupts;
    mod isolation;
    mod limits;
    mod outcomes;
    mod recovery;
    mod refusals;
    mod sandboxes;
    mod streams;
}
