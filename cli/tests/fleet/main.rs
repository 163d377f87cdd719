//! What a user can rely on, tested through the `mayfly` binary against real VMs.
//!
//! `MAYFLY_TEST_DRIVER=firecracker` runs the suite on Firecracker, and otherwise it runs on emulated
//! QEMU. `MAYFLY_TEST_BINARY` names another binary than the one that Cargo built.

mod harness;

mod contract {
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
