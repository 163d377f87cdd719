//! Making, listing, changing and ending sandboxes.

use std::process::ExitCode;
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use clap::value_parser;
use mayfly_client::{Client, Work, millis};
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::update_sandbox_request::Ports;
use mayfly_proto::public::{
    CreateSandboxRequest, ForkRequest, Sandbox, Settings, UpdateSandboxRequest,
};
use mayfly_proto::types::Egress;

use super::rows::SandboxRow;
use crate::egress::EgressOptions;
use crate::listing::Listing;
use crate::options::{Admission, variable};
use crate::{terminal, units};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OnTimeout {
    Kill,
    Pause,
}

fn tag(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.is_empty());
    pair.map(|(key, value)| (key.into(), value.into())).context("write KEY=VALUE")
}

#[derive(clap::Args)]
pub struct Create {
    /// How long it lasts, unless `update` renews it [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    lifetime: Option<Duration>,
    /// What happens at the end of its lifetime
    #[arg(long, value_name = "ACTION", value_enum, default_value_t = OnTimeout::Kill)]
    on_timeout: OnTimeout,
    /// While it is paused, a new command or a request to a port resumes it
    #[arg(long)]
    wake_on_use: bool,
    /// Set a variable for every command; a bare NAME takes its value from here
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, String)>,
    /// Something to find it by
    #[arg(long = "tag", value_name = "KEY=VALUE", value_parser = tag)]
    tags: Vec<(String, String)>,
    /// Serve this HTTP port to anyone, with no token
    #[arg(long, value_name = "PORT", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=65_535))]
    public: Vec<u32>,
    /// Start as a copy of this snapshot, with its template, size and profile
    #[arg(long, value_name = "SNAPSHOT", value_parser = NonEmptyStringValueParser::new())]
    #[arg(conflicts_with_all = ["template", "image", "cpus", "memory", "disk", "profile"])]
    from: Option<String>,
    #[command(flatten)]
    admission: Admission,
}

impl Create {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Admission { idempotency_key, queueing, spec } = self.admission;
        let (spec, images) = spec.spec()?;
        let (shapes, has_lasting_key) = (slice::from_ref(&spec), idempotency_key.is_some());
        let work = Work { shapes, has_lasting_key, ..Work::default() };
        let client = images.provide_for(queueing.apply_to(client)?, &work, false).await?;
        let request = CreateSandboxRequest {
            idempotency_key: idempotency_key.unwrap_or_default(),
            spec: Some(spec),
            lifetime_ms: millis(self.lifetime),
            priority: queueing.priority,
            tags: self.tags.into_iter().collect(),
            pause_at_end: self.on_timeout == OnTimeout::Pause,
            public_ports: self.public,
            snapshot: self.from.unwrap_or_default(),
            settings: Some(Settings {
                env: self.env.into_iter().collect(),
                wakes_on_use: self.wake_on_use,
                ..Settings::default()
            }),
        };
        announce(&client.create_sandbox_with(request).await?)
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Only those that have this tag
    #[arg(long = "tag", value_name = "KEY=VALUE", value_parser = tag)]
    tags: Vec<(String, String)>,
    #[command(flatten)]
    listing: Listing,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let has_tags = |sandbox: &Sandbox| {
            self.tags.iter().all(|(key, value)| sandbox.tags.get(key) == Some(value))
        };
        let sandboxes = client.list_sandboxes().await?.into_iter().filter(has_tags);
        self.listing.print(&Vec::from_iter(sandboxes.map(SandboxRow::from)))
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
pub struct Update {
    id: SandboxId,
    /// How long it lasts from now
    #[arg(long, group = "change", value_name = "DURATION", value_parser = units::duration)]
    lifetime: Option<Duration>,
    /// What happens at the end of its lifetime
    #[arg(long, group = "change", value_name = "ACTION", value_enum)]
    on_timeout: Option<OnTimeout>,
    /// Set a tag; an empty value removes it
    #[arg(long = "tag", group = "change", value_name = "KEY=VALUE", value_parser = tag)]
    tags: Vec<(String, String)>,
    /// Serve these HTTP ports, and no others, to anyone
    #[arg(long, group = "change", value_name = "PORT", value_delimiter = ',', value_parser = value_parser!(u32).range(1..=65_535))]
    public: Vec<u32>,
    /// Serve no port without a token
    #[arg(long, group = "change", conflicts_with = "public")]
    private: bool,
}

impl Update {
    pub async fn run(self, client: &Client) -> Result<()> {
        let sets_ports = self.private || !self.public.is_empty();
        let request = UpdateSandboxRequest {
            id: self.id.to_string(),
            lifetime_ms: millis(self.lifetime),
            tags: self.tags.into_iter().collect(),
            pause_at_end: self.on_timeout.map(|action| action == OnTimeout::Pause),
            public_ports: sets_ports.then_some(Ports { ports: self.public }),
            resumes_afresh: None,
        };
        Ok(client.update_sandbox(&request).await.map(drop)?)
    }
}

#[derive(clap::Args)]
pub struct Fork {
    id: SandboxId,
    /// How many copies
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..))]
    count: u32,
    /// How long each lasts [default: as long as the original was last given]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    lifetime: Option<Duration>,
    /// A tag for each, on top of the original's
    #[arg(long = "tag", value_name = "KEY=VALUE", value_parser = tag)]
    tags: Vec<(String, String)>,
    /// Make these copies at most once, however often the request is repeated with this key
    #[arg(long, value_name = "KEY", value_parser = NonEmptyStringValueParser::new())]
    idempotency_key: Option<String>,
    /// Let them reach nothing; with neither this nor --allow, each starts with the original's policy
    #[arg(long, conflicts_with = "EgressOptions")]
    no_egress: bool,
    #[command(flatten)]
    egress: EgressOptions,
}

impl Fork {
    pub async fn run(self, client: &Client) -> Result<()> {
        let request = ForkRequest {
            id: self.id.to_string(),
            idempotency_key: self.idempotency_key.unwrap_or_default(),
            count: self.count,
            egress: self.egress.policy()?.or(self.no_egress.then(Egress::default)),
            lifetime_ms: millis(self.lifetime),
            tags: self.tags.into_iter().collect(),
        };
        let copies = client.fork_sandbox(request).await?;
        copies.iter().try_for_each(announce)
    }
}

fn announce(new: &Sandbox) -> Result<()> {
    tell_of_reboot(new);
    terminal::print_escaped(&new.id)
}

pub fn tell_of_reboot(Sandbox { id, rebooted, kernel, .. }: &Sandbox) {
    if !rebooted.is_empty() {
        terminal::complain(format_args!(
            "{id} has booted afresh on {kernel}, with its files and without its processes: {rebooted}"
        ));
    }
}

pub async fn kill(client: &Client, ids: &[SandboxId]) -> Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for id in ids {
        match client.kill_sandbox(id).await {
            Ok(_) => {}
            // One wrong id must not leave the others running.
            Err(refusal @ mayfly_client::Error::Refused { .. }) => {
                terminal::complain(format_args!("can't kill {id}: {refusal}"));
                status = ExitCode::FAILURE;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(status)
}
