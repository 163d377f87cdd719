//! Mayfly's gRPC contracts, the types and rules that they share, and TLS identities.

#[cfg(feature = "host")]
pub mod audit;
mod codec;
#[cfg(feature = "host")]
pub mod durable;
#[cfg(feature = "host")]
pub mod egress;
pub mod flow;
#[cfg(feature = "host")]
pub mod id;
pub mod limits;
#[cfg(feature = "host")]
pub mod membership;
#[cfg(feature = "host")]
pub mod net;
mod outcome;
pub mod process;
#[cfg(feature = "host")]
mod request;
#[cfg(feature = "host")]
mod resources;
#[cfg(feature = "host")]
pub mod socket;
#[cfg(feature = "host")]
pub mod software;
#[cfg(feature = "host")]
mod stored;
#[cfg(feature = "host")]
pub mod tls;
mod tripwire;
#[cfg(feature = "host")]
pub mod tunnel;
pub mod wire;
#[cfg(feature = "host")]
pub mod wish;

mod generated {
    macro_rules! contract {
        ($name:ident, $package:tt) => {
            pub mod $name {
                #[allow(clippy::large_enum_variant)]
                pub mod v1 {
                    tonic::include_proto!($package);
                }
            }
        };
    }
    contract!(types, "mayfly.types.v1");
    contract!(guest, "mayfly.guest.v1");
    #[cfg(feature = "host")]
    contract!(fleet, "mayfly.fleet.v1");
    #[cfg(feature = "host")]
    contract!(public, "mayfly.public.v1");
    #[cfg(feature = "host")]
    contract!(regions, "mayfly.regions.v1");
}

#[cfg(feature = "host")]
pub use generated::{fleet::v1 as fleet, public::v1 as public, regions::v1 as regions};
pub use generated::{guest::v1 as guest, types::v1 as types};

/// What the agent writes at the start of each connection, before gRPC begins.
pub const AGENT_GREETING: &[u8] = b"mayfly agent\n";

/// The vsock port on which the agent listens under Firecracker.
pub const AGENT_VSOCK_PORT: u32 = 1024;

/// The folder that relative paths in a guest start from.
pub const TASK_DIR: &str = "/task";

/// The time since the Unix epoch, as the contracts carry it.
pub fn unix_time() -> std::time::Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn unix_ms() -> u64 {
    saturate(unix_time().as_millis())
}

/// Narrows a count of time units for the wire. Real clocks stay far below the ceiling.
pub fn saturate(units: u128) -> u64 {
    units.try_into().unwrap_or(u64::MAX)
}

/// A refusal that holds this tells a worker to keep its VMs as evidence.
pub const QUARANTINED: &str = "is quarantined";
