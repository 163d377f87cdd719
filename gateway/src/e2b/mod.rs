//! E2B's APIs, as a translation onto the gateway's own calls, which make every decision.
//!
//! ```text
//! /sandboxes, /snapshots ─► sandboxes     by API key
//! /templates             ─► templates     by API key
//! /process.*, /files ... ─► guest         by a sandbox's access token
//! ```

mod auth;
mod error;
mod guest;
mod sandboxes;
mod templates;

/// Where E2B's clients expect the guest API.
pub const GUEST_PORT: u16 = 49983;
/// Where they expect the code interpreter.
pub const INTERPRETER_PORT: u16 = 49999;
