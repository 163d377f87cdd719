//! A VM's only way out. The worker answers its lookups, judges each connection, and dials out itself.
//!
//! ```text
//! lookup ─► resolver: allowed? ─► the worker's own ─► names: remembered as (address, name)
//! SYN ─► admission: allowed by address ─► dial ─► relay
//!          └─ by a remembered name ─► dial ─► screen: SNI or Host ─► relay
//!                                                └─ a secret's host, or unusual HTTP ─► mediator
//! ```

mod admission;
mod blank;
mod fleet;
mod flow;
mod gate;
mod mediator;
mod meter;
mod names;
mod opening;
mod policy;
mod proxy;
mod relay;
mod resolver;
mod screen;
mod tls;
mod uplink;
mod vault;
mod wire;

pub use self::gate::Gate;
pub use self::proxy::Proxy;
pub use self::uplink::{EgressSettings, Uplink};
pub use self::wire::Wire;
