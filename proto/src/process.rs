//! What the agent, the worker and the gateway agree on about commands that several calls share.

use crate::types::{Builtin, Command};

/// Of one `Feed`, and of what a command may have yet to read when it takes another.
pub const MAX_FEED_BYTES: usize = 256 << 10;

/// What a polled watcher reads for each poll, and prints ahead of its answer.
pub type PollMark = [u8; 16];

/// What a launcher prints first when it can't become the command, and exits with 126.
pub const COMPLAINT: &str = "mayfly: ";

/// How a worker's refusal of a new command ends while it pauses the sandbox.
pub const BEING_PAUSED: &str = "is being paused; resume it first";

/// The reason of a command that was cancelled by itself, and not with its sandbox.
pub const CANCELLED: &str = "cancelled by the caller";

impl Command {
    /// Whether it needs a worker that has `finds_processes`, and that worker's agent.
    pub fn is_for_a_process(&self) -> bool {
        self.from_home || self.findable || self.open_stdin || self.builtin() == Builtin::Files
    }
}
