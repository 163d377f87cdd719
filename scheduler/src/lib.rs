//! Mayfly's scheduler.
//!
//! [`state`] is the deterministic state machine, and `placement` decides what goes where. `replica`
//! runs both under Raft and does no I/O, so the simulation tests the code that ships. `store` and
//! `server` give it a disk and a network.

mod frame;
mod placement;
mod replica;
mod server;
#[cfg(test)]
mod simulation;
pub mod state;
mod store;

pub use server::{Config, Found, Running, Scheduler, Tally, Watch};
pub use store::backup;

/// What is stored.
#[allow(clippy::large_enum_variant)]
pub mod format {
    /// Raise it, and add a migration, for any change that an older release would misread.
    pub const VERSION: u32 = 3;

    include!(concat!(env!("OUT_DIR"), "/mayfly.format.v1.rs"));
}
