//! A VM's only way out. The worker answers its lookups, judges each connection, and dials out itself.
//!
//! ```text
//! lookup ─► names: allowed? ─► the worker's resolver ─► remembered as (address, name)
//! SYN ─► gate: allowed by address ─► dial ─► relay
//!          └─ by a remembered name ─► dial ─► screen: SNI or Host ─► relay
//!                                                └─ a secret's host, or unusual HTTP ─► mediator
//! ```

mod blank;
mod fleet;
mod flow;
mod gate;
mod mediator;
mod meter;
mod names;
mod opening;
mod policy;
mod relay;
mod screen;
mod tls;
mod uplink;
mod vault;
mod wire;

pub use self::gate::Gate;
pub use self::uplink::{EgressSettings, Proxy, Uplink};
pub use self::wire::Wire;
