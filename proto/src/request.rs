//! Holds a request to its limits and fills in its defaults, once, where it enters the fleet.

use crate::limits::{
    CPUS, DEFAULT_TEMPLATE, DISK_MIB, Invalid, MAX_COMMAND_BYTES, MAX_INLINE_BYTES,
    MAX_INPUT_FILES, MAX_NAME_BYTES, MAX_OUTPUT_PATHS, MEMORY_MIB, OUTPUT_BYTES, PROCESSES,
    STORED_OUTPUT_BYTES, TIMEOUT_MS, check_labels, require,
};
use crate::types::{
    Builtin, Capture, Command, Egress, Inputs, Payload, Profile, Spec, TerminalSize,
};

impl Spec {
    /// Fills in the defaults and checks the limits.
    pub fn resolved(mut self) -> Result<Self, Invalid> {
        if self.template.is_empty() {
            DEFAULT_TEMPLATE.clone_into(&mut self.template);
        }
        require(self.template.len() <= MAX_NAME_BYTES, || {
            format!("a template's name has at most {MAX_NAME_BYTES} bytes")
        })?;
        require(Profile::try_from(self.profile).is_ok(), || {
            format!("there is no profile {}", self.profile)
        })?;
        check_labels(&self.labels)?;
        self.labels.sort();
        require(self.agent.len() <= MAX_NAME_BYTES, || {
            format!("an agent label has at most {MAX_NAME_BYTES} bytes")
        })?;
        self.egress = self.egress.map_or(Ok(None), Egress::resolved)?;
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

fn check_file_path(path: &str) -> Result<(), Invalid> {
    let ends_in_a_name = !matches!(path.rsplit('/').next(), Some("" | "."));
    let plain =
        !path.contains('\0') && path.split('/').all(|step| step != ".." && step.len() <= 255);
    require(ends_in_a_name && plain && path.len() <= 1024, || {
        format!("{path:.100?} can't name a file: give a path of at most 1024 bytes, with no `..`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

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
