//! The defaults and limits of requests.

use std::fmt::Display;
use std::ops::RangeInclusive;

pub const MIB: u64 = 1 << 20;
const HOUR_MS: u64 = 3_600_000;

pub const DEFAULT_TEMPLATE: &str = "base";
pub const CPUS: Limit<u32> = Limit::new("CPUs", 1, 1..=32);
pub const MEMORY_MIB: Limit<u64> = Limit::new("memory in MiB", 512, 128..=MIB);
pub const DISK_MIB: Limit<u64> = Limit::new("disk in MiB", 2048, 16..=4 * MIB);
pub const TIMEOUT_MS: Limit<u64> = Limit::new("the timeout in ms", 600_000, 1..=720 * HOUR_MS);
pub const LIFETIME_MS: Limit<u64> = Limit::new("the lifetime in ms", HOUR_MS, 1..=720 * HOUR_MS);
pub const OUTPUT_BYTES: Limit<u64> =
    Limit::new("the output limit in bytes", 128 * MIB, 1..=4096 * MIB);
pub const PROCESSES: Limit<u32> = Limit::new("the process limit", 1024, 1..=32_768);

/// For a task whose output the fleet stores.
pub const STORED_OUTPUT_BYTES: Limit<u64> =
    Limit::new("the output limit in bytes", MIB, 1..=128 * MIB);
pub const JOIN_TOKEN_MS: Limit<u64> =
    Limit::new("a join token's lifetime in ms", HOUR_MS / 4, 1..=168 * HOUR_MS);
pub const BATCH_TASKS: Limit<u32> = Limit::new("the tasks in a batch", 0, 1..=10_000_000);
pub const EGRESS_BYTES_PER_SECOND: Limit<u64> =
    Limit::new("the bandwidth in bytes a second", 1 << 40, 1024..=1 << 40);
pub const EGRESS_BYTES: Limit<u64> = Limit::new("the egress limit in bytes", 64 << 30, 1..=1 << 50);
pub const CONNECTIONS: Limit<u64> = Limit::new("the connection limit", 100_000, 1..=1_000_000);
pub const LOOKUPS: Limit<u64> = Limit::new("the lookup limit", 100_000, 1..=1_000_000);
pub const READY_TIMEOUT_MS: Limit<u64> =
    Limit::new("the ready timeout in ms", 120_000, 1..=HOUR_MS / 2);
pub const PORT_TOKEN_MS: Limit<u64> =
    Limit::new("a port token's lifetime in ms", 24 * HOUR_MS, 1..=720 * HOUR_MS);
pub const FORKS: Limit<u32> = Limit::new("the number of copies", 1, 1..=256);

/// Of one message to the public API.
pub const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Of one task's inputs, or of its outputs. More goes to the blob store.
pub const MAX_INLINE_BYTES: usize = 16 << 10;
pub const MAX_BLOB_BYTES: u64 = 1024 * MIB;
pub const MAX_BLOB_PIECE: usize = 256 << 10;
/// Of each blob in a bundle.
pub const BUNDLE_PART_BYTES: usize = 64 << 20;
pub const MAX_LAYERS: usize = 256;
/// Of a template, encoded, and of a saved VM's list of blobs.
pub const MAX_MANIFEST_BYTES: usize = 256 << 10;
/// All of a template's layers together, once unpacked.
pub const MAX_IMAGE_BYTES: u64 = 64 << 30;
pub const MAX_IMAGE_ENTRIES: usize = 4_000_000;
/// Of a kernel or a release of Firecracker, as stored and as unpacked.
pub const MAX_PACKAGE_BYTES: u64 = 1 << 30;
pub const MAX_UNPACKED_PACKAGE_BYTES: u64 = 4 << 30;
pub const MAX_INPUT_FILES: usize = 1024;
pub const MAX_BATCH_SHAPES: usize = 16_384;
pub const MAX_TASKS_PER_REQUEST: usize = 4096;
pub const MAX_TASK_ID_BYTES: usize = 256;
pub const MAX_LABELS: usize = 32;
/// Tries at a task that the fleet keeps failing.
pub const MAX_ATTEMPTS: u32 = 3;
/// Arguments, environment and paths together.
pub const MAX_COMMAND_BYTES: usize = 2 << 20;
pub const MAX_OUTPUT_PATHS: usize = 1024;
pub const MAX_RUNNING_COMMANDS: usize = 1024;
pub const MAX_NAME_BYTES: usize = 128;
pub const MAX_REASON_BYTES: usize = 1024;
/// In a policy or a grant, once presets are spelled out.
pub const MAX_RULES: usize = 256;
/// Quarantined VMs of one tenant, past which only an admin adds any, so that none can fill a disk.
pub const MAX_EVIDENCE: usize = 16;
pub const MAX_SECRETS_PER_VM: usize = 32;
pub const MAX_SECRET_BYTES: usize = 8 << 10;
/// Of denials, and of alerts, in one result.
pub const MAX_LISTED: usize = 32;

/// Why a request was refused, in words for the user.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

impl From<Invalid> for tonic::Status {
    fn from(invalid: Invalid) -> Self {
        Self::invalid_argument(invalid.0)
    }
}

pub struct Limit<T> {
    what: &'static str,
    pub default: T,
    pub range: RangeInclusive<T>,
}

impl<T: Copy + Default + Display + PartialOrd> Limit<T> {
    const fn new(what: &'static str, default: T, range: RangeInclusive<T>) -> Self {
        Self { what, default, range }
    }

    /// The default for zero, and otherwise `asked` if it is in range.
    pub fn resolve(&self, asked: T) -> Result<T, Invalid> {
        let value = if asked == T::default() { self.default } else { asked };
        let (least, most) = (self.range.start(), self.range.end());
        require(self.range.contains(&value), || {
            format!("{} must be from {least} to {most}, not {value}", self.what)
        })?;
        Ok(value)
    }
}

pub fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Invalid> {
    if holds { Ok(()) } else { Err(Invalid(otherwise())) }
}

pub fn check_labels(labels: &[String]) -> Result<(), Invalid> {
    let plain = |label: &String| {
        (1..=MAX_NAME_BYTES).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_graphic())
    };
    require(labels.len() <= MAX_LABELS && labels.iter().all(plain), || {
        format!(
            "there may be {MAX_LABELS} labels, each of 1 to {MAX_NAME_BYTES} ASCII characters with no space"
        )
    })
}
