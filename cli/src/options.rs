//! The options that describe a VM and a command, shared by every subcommand that takes them.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use clap::value_parser;
use mayfly_client::{Client, millis};
use mayfly_proto::types::{self, Command, Spec};

use crate::egress::EgressOptions;
use crate::files::Transfer;
use crate::template::{Image, Images};
use crate::{connect, units};

#[derive(clap::Args)]
#[command(next_help_heading = "The VM")]
pub struct SpecOptions {
    /// The root image [default: base]
    #[arg(long, value_name = "NAME")]
    template: Option<String>,
    /// An image in a registry, or an archive of one, to build a template from on first use
    #[arg(long, value_name = "REF|ARCHIVE", conflicts_with = "template")]
    pub image: Option<Image>,
    #[command(flatten)]
    vm: VmOptions,
    /// Whatever wrote the code, for the audit log and the inventory
    #[arg(long, value_name = "LABEL")]
    agent: Option<String>,
    #[command(flatten)]
    pub egress: EgressOptions,
}

#[derive(clap::Args)]
pub struct VmOptions {
    /// [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    memory: Option<u64>,
    /// The size of the private, writable disk [default: 2G]
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    disk: Option<u64>,
    /// What commands may do inside the VM
    #[arg(long, value_enum, default_value_t = Profile::Strict)]
    profile: Profile,
    /// Run only on a worker that has this label
    #[arg(long = "label", value_name = "LABEL", value_parser = NonEmptyStringValueParser::new())]
    labels: Vec<String>,
}

impl VmOptions {
    pub fn spec(&self) -> Spec {
        Spec {
            cpus: self.cpus.unwrap_or_default(),
            memory_mib: self.memory.unwrap_or_default(),
            disk_mib: self.disk.unwrap_or_default(),
            profile: self.profile.into(),
            labels: self.labels.clone(),
            ..Spec::default()
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Profile {
    /// An ordinary user, who can write only to /task, /tmp and its home
    Strict,
    /// Root inside the guest; the tenant needs a grant
    Root,
}

impl From<Profile> for i32 {
    fn from(profile: Profile) -> Self {
        match profile {
            Profile::Strict => types::Profile::Strict.into(),
            Profile::Root => types::Profile::Root.into(),
        }
    }
}

impl SpecOptions {
    /// The images must be provided before the spec is used.
    pub fn spec(mut self) -> Result<(Spec, Images)> {
        let mut images = Images::new(self.image.take());
        let mut spec = Spec { egress: self.egress.policy()?, ..self.without_egress() };
        images.assign(None, false, &mut spec)?;
        Ok((spec, images))
    }

    pub fn without_egress(self) -> Spec {
        Spec {
            template: self.template.unwrap_or_default(),
            agent: self.agent.unwrap_or_default(),
            ..self.vm.spec()
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "The command")]
pub struct CommandOptions {
    /// Kill the command after this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
    /// Set a variable; a bare NAME takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The folder to start in [default: /task]
    #[arg(long, value_name = "PATH")]
    cwd: Option<String>,
    /// Run as this name or number, and not as the image's user; root takes --profile root
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Copy a file or folder in first; a relative DST is under /task
    #[arg(long, value_name = "SRC[:DST]")]
    pub copy: Vec<Transfer>,
    /// Bring a file or folder back afterwards; a relative SRC is under /task
    #[arg(long, value_name = "SRC[:DST]")]
    pub output: Vec<Transfer>,
    /// Drop what stdout, or stderr, prints beyond this [default: 128M; in a batch, 1M]
    #[arg(long, value_name = "SIZE", value_parser = units::bytes)]
    max_output: Option<u64>,
    /// The most processes and threads at one time [default: 1024]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_processes: Option<u32>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The command")]
pub struct RunOptions {
    #[command(flatten)]
    pub command: CommandOptions,
    /// Run at most once, however often the request is repeated with this key
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub idempotency_key: Option<String>,
    /// Leave stdin unread, and give the command an empty one
    #[arg(short, long)]
    pub no_stdin: bool,
    /// Print the result, with the output in it, as one JSON object
    #[arg(long)]
    pub json: bool,
    /// The program and its arguments
    #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
    pub argv: Vec<String>,
}

impl CommandOptions {
    pub fn command(&self, argv: Vec<String>) -> Command {
        Command {
            argv,
            env: self.env.iter().cloned().collect(),
            cwd: self.cwd.clone().unwrap_or_default(),
            user: self.user.clone().unwrap_or_default(),
            timeout_ms: millis(self.timeout),
            max_output: self.max_output.unwrap_or_default(),
            max_processes: self.max_processes.unwrap_or_default(),
            outputs: self.output.iter().map(|output| output.source.clone()).collect(),
            ..Command::default()
        }
    }
}

#[derive(clap::Args)]
pub struct Queueing {
    /// Higher goes first, among your tenant's waiting work
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    pub priority: i32,
    /// Go to any other region if this one, or each of --region, is full or down
    #[arg(long, help_heading = "Regions")]
    spill: bool,
}

impl Queueing {
    pub fn apply_to(&self, client: &Client) -> Result<Client> {
        let mut wish = connect::wish()?;
        wish.spill |= self.spill;
        Ok(client.with_wish(wish)?.with_priority(self.priority))
    }
}

// What a new sandbox and a new batch both take. A doc comment would become their help.
#[derive(clap::Args)]
pub struct Admission {
    /// Make at most one, however often the request is repeated with this key
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    pub idempotency_key: Option<String>,
    #[command(flatten)]
    pub queueing: Queueing,
    #[command(flatten)]
    pub spec: SpecOptions,
}

/// Parses an enum of the contract by the names that every interface uses.
pub fn one_of<T: Copy + Send + Sync + 'static>(
    all: [T; 3],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name)).map(move |text| {
        all.into_iter().find(|&one| name(one) == text).expect("clap has checked it")
    })
}

pub fn variable(text: &str) -> Result<(String, String)> {
    ensure!(!text.is_empty() && !text.starts_with('='), "the variable has no name");
    if let Some((name, value)) = text.split_once('=') {
        return Ok((name.into(), value.into()));
    }
    let value = std::env::var(text).ok();
    let value = value.with_context(|| format!("{text} has no value here; write {text}=VALUE"))?;
    Ok((text.into(), value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_splits_at_its_first_equals_sign_or_is_taken_from_here() {
        assert_eq!(variable("A=b=c").unwrap(), ("A".into(), "b=c".into()));
        assert_eq!(variable("A=").unwrap().1, "");
        assert_eq!(variable("PATH").unwrap().1, std::env::var("PATH").unwrap());
        assert!(variable("MAYFLY_NEVER_SET").is_err() && variable("=b").is_err());
    }
}
