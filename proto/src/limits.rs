//! Defaults and limits of a request, applied once, where it enters the fleet.

use std::fmt::Display;
use std::ops::RangeInclusive;

use crate::types::{Builtin, Capture, Command, Inputs, Payload, TerminalSize};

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

#[cfg(feature = "host")]
impl crate::types::Spec {
    /// Fills in the defaults and checks the limits.
    pub fn resolved(mut self) -> Result<Self, Invalid> {
        if self.template.is_empty() {
            DEFAULT_TEMPLATE.clone_into(&mut self.template);
        }
        require(self.template.len() <= MAX_NAME_BYTES, || {
            format!("a template's name has at most {MAX_NAME_BYTES} bytes")
        })?;
        require(crate::types::Profile::try_from(self.profile).is_ok(), || {
            format!("there is no profile {}", self.profile)
        })?;
        check_labels(&self.labels)?;
        self.labels.sort();
        require(self.agent.len() <= MAX_NAME_BYTES, || {
            format!("an agent label has at most {MAX_NAME_BYTES} bytes")
        })?;
        self.egress = self.egress.map_or(Ok(None), crate::types::Egress::resolved)?;
        self.cpus = CPUS.resolve(self.cpus)?;
        self.memory_mib = MEMORY_MIB.resolve(self.memory_mib)?;
        self.disk_mib = DISK_MIB.resolve(self.disk_mib)?;
        Ok(self)
    }
}

impl TerminalSize {
    pub fn check(&self) -> Result<(), Invalid> {
        require(
            [self.rows, self.columns].iter().all(|count| (1..=u16::MAX.into()).contains(count)),
            || "a terminal has 1 to 65535 rows, and as many columns".into(),
        )
    }
}

impl Command {
    /// Whether FILES_OUT may carry anything.
    pub fn sends_files(&self) -> bool {
        !self.outputs.is_empty() || self.capture() != Capture::None
    }

    /// Fills in the defaults and checks the limits, for a task.
    pub fn resolved(self) -> Result<Self, Invalid> {
        require(!self.is_for_a_process(), || {
            "`from_home`, `findable`, `open_stdin` and BUILTIN_FILES are only for a sandbox".into()
        })?;
        self.resolved_in_sandbox()
    }

    pub fn resolved_in_sandbox(mut self) -> Result<Self, Invalid> {
        require(self.argv.first().is_some_and(|program| !program.is_empty()), || {
            "the command is empty".into()
        })?;
        let env = self.env.iter().flat_map(|(name, value)| [name, value]);
        let mut bytes = 0;
        for text in self.argv.iter().chain(env).chain(&self.outputs).chain([&self.cwd, &self.user])
        {
            require(!text.contains('\0'), || {
                "an argument, variable or path holds a NUL byte".into()
            })?;
            bytes += text.len() + 1;
        }
        require(bytes <= MAX_COMMAND_BYTES, || {
            format!(
                "the command and its environment take {bytes} bytes, and the limit is \
                 {MAX_COMMAND_BYTES}; send large input as a file or on stdin"
            )
        })?;
        for name in self.env.keys() {
            require(!name.is_empty() && !name.contains('='), || {
                format!("{name:?} can't name an environment variable")
            })?;
        }
        require(self.outputs.len() <= MAX_OUTPUT_PATHS, || {
            format!("a command has at most {MAX_OUTPUT_PATHS} outputs; ask for their folder")
        })?;
        require(
            Builtin::try_from(self.builtin).is_ok() && Capture::try_from(self.capture).is_ok(),
            || "there is no such builtin or capture".into(),
        )?;
        require(self.capture() == Capture::None || self.outputs.is_empty(), || {
            "a command that captures a layer has no outputs".into()
        })?;
        require(!(self.open_stdin && self.stream_stdin), || {
            "a command has `open_stdin` or `stream_stdin`, and not both".into()
        })?;
        require(self.tag.is_empty() || self.findable && self.tag.len() <= MAX_NAME_BYTES, || {
            format!("a tag has at most {MAX_NAME_BYTES} bytes, and is for a `findable` command")
        })?;
        self.terminal.iter().try_for_each(TerminalSize::check)?;
        self.timeout_ms = TIMEOUT_MS.resolve(self.timeout_ms)?;
        self.max_output = OUTPUT_BYTES.resolve(self.max_output)?;
        self.max_processes = PROCESSES.resolve(self.max_processes)?;
        Ok(self)
    }
}

impl Inputs {
    pub fn payloads(&self) -> impl Iterator<Item = &Payload> {
        let files = self.files.iter().flat_map(|file| &file.contents);
        self.stdin.iter().chain(files).chain(&self.archive)
    }

    pub fn blobs(&self) -> impl Iterator<Item = &String> {
        self.payloads().map(|payload| &payload.blob).filter(|digest| !digest.is_empty())
    }

    /// Checks the inputs, and resolves the command that will be fed them.
    pub fn resolve(&self, command: Command) -> Result<Command, Invalid> {
        require(self.files.len() <= MAX_INPUT_FILES, || {
            format!("a task has at most {MAX_INPUT_FILES} files; send more as an archive")
        })?;
        for file in &self.files {
            check_file_path(&file.path)?;
        }
        let inline: usize = self.payloads().map(|payload| payload.data.len()).sum();
        require(inline <= MAX_INLINE_BYTES, || {
            format!(
                "{inline} bytes of input are inline, and past {MAX_INLINE_BYTES} they must be blobs"
            )
        })?;
        require(
            self.payloads().all(|payload| payload.blob.is_empty() || payload.data.is_empty()),
            || "a payload has both data and a blob".into(),
        )?;
        require(
            command.outputs.iter().map(String::len).sum::<usize>() <= MAX_INLINE_BYTES,
            || {
                format!(
                    "the outputs' paths take more than {MAX_INLINE_BYTES} bytes; ask for their folder"
                )
            },
        )?;
        Command {
            max_output: STORED_OUTPUT_BYTES.resolve(command.max_output)?,
            stream_stdin: self.stdin.is_some(),
            stream_files: !self.files.is_empty() || self.archive.is_some(),
            ..command
        }
        .resolved()
    }
}

pub fn check_file_path(path: &str) -> Result<(), Invalid> {
    let ends_in_a_name = !matches!(path.rsplit('/').next(), Some("" | "."));
    let plain =
        !path.contains('\0') && path.split('/').all(|step| step != ".." && step.len() <= 255);
    require(ends_in_a_name && plain && path.len() <= 1024, || {
        format!("{path:.100?} can't name a file: give a path of at most 1024 bytes, with no `..`")
    })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Profile, Spec};

    fn refusal(argv: &[&str], env: &[(&str, &str)]) -> String {
        let argv = argv.iter().map(|&word| word.into()).collect();
        let env = env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Command { argv, env, ..Command::default() }.resolved().unwrap_err().0
    }

    #[test]
    fn an_empty_spec_takes_the_defaults() {
        let spec = Spec::default().resolved().unwrap();
        assert_eq!((&*spec.template, spec.profile()), ("base", Profile::Strict));
        assert_eq!((spec.cpus, spec.memory_mib, spec.disk_mib), (1, 512, 2048));
    }

    #[test]
    fn refusals_name_the_cause() {
        let tiny = Spec { memory_mib: 1, ..Spec::default() }.resolved().unwrap_err();
        assert_eq!(tiny.0, "memory in MiB must be from 128 to 1048576, not 1");
        assert!(Spec { profile: 7, ..Spec::default() }.resolved().is_err());
        assert_eq!(refusal(&[], &[]), "the command is empty");
        assert!(refusal(&["a\0b"], &[]).contains("NUL"));
        assert!(refusal(&["true"], &[("A=B", "")]).contains("\"A=B\""));
        assert!(refusal(&[&"x".repeat(MAX_COMMAND_BYTES)], &[]).contains("the limit is"));
    }
}
