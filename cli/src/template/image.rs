//! `--image`: templates that are built on first use, under names that follow from their images.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::{StreamExt, stream};
use mayfly_builder::{Location, Options};
use mayfly_client::{Client, Work};
use mayfly_proto::id::TemplateName;
use mayfly_proto::limits::TIMEOUT_MS;
use mayfly_proto::types::Spec;
use tokio_util::sync::CancellationToken;

use super::watch::{Interrupted, watch};
use crate::files;
use crate::run::signals::{INTERRUPTED, Signals};

const LOOKUPS_AT_ONCE: usize = 32;
const BUILDS_AT_ONCE: usize = 4;

#[derive(Clone)]
pub struct Image {
    location: Location,
    name: TemplateName,
}

/// clap shows only the outermost of an error's causes.
pub fn location(text: &str) -> Result<Location> {
    text.parse().map_err(|error| anyhow!("{error:#}"))
}

impl FromStr for Image {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        location(text).map(|location| Self { name: location.template_name(), location })
    }
}

/// The images that a request names.
#[derive(Default)]
pub struct Images {
    /// From the flag.
    default: Option<Image>,
    parsed: HashMap<String, Image>,
    /// Each is tried in the first kind of VM that needs it, whose snapshot is then ready.
    needed: BTreeMap<TemplateName, (Location, Spec)>,
}

impl Images {
    pub fn new(default: Option<Image>) -> Self {
        Self { default, ..Self::default() }
    }

    /// Names the template for `image`, or else for the flag's if `spec` has none of its own.
    pub fn assign(
        &mut self,
        image: Option<String>,
        has_template: bool,
        spec: &mut Spec,
    ) -> Result<()> {
        let Image { location, name } = match (image, &self.default) {
            (Some(text), _) => {
                ensure!(!has_template, "give image or template, not both");
                if !self.parsed.contains_key(&text) {
                    self.parsed.insert(text.clone(), text.parse().context("image")?);
                }
                &self.parsed[&text]
            }
            (None, Some(default)) if !has_template => default,
            (None, _) => return Ok(()),
        };
        spec.template = name.to_string();
        if *location != Location::Builtin && !self.needed.contains_key(name) {
            self.needed.insert(name.clone(), (location.clone(), spec.clone()));
        }
        Ok(())
    }

    /// As [`Self::provide`], in the region where `work` is to run. Returns the client for that work.
    pub async fn provide_for(
        self,
        client: Client,
        work: &Work<'_>,
        caller_catches_signals: bool,
    ) -> Result<Client> {
        let must_settle = !self.needed.is_empty() && client.has_alternatives();
        let client = if must_settle { client.place(work).await? } else { client };
        self.provide(&client, caller_catches_signals).await.map(|()| client)
    }

    /// Builds those that the tenant lacks. Unless the caller goes on to catch signals, the next
    /// one ends the process, as it would have.
    async fn provide(self, client: &Client, caller_catches_signals: bool) -> Result<()> {
        let mut lookups = stream::iter(self.needed)
            .map(async |one| (client.get_template(&one.0).await, one))
            .buffered(LOOKUPS_AT_ONCE);
        let mut missing = Vec::new();
        while let Some((found, one)) = lookups.next().await {
            missing.extend(found?.is_none().then_some(one));
        }
        if missing.is_empty() {
            return Ok(());
        }
        let mut signals = Signals::catch()?;
        let stop = CancellationToken::new();
        let mut builds = stream::iter(missing)
            .map(|(name, (location, spec))| build(client, name, location, spec, &stop))
            .buffer_unordered(BUILDS_AT_ONCE);
        // The first failure stops the others, and each still ends its VM.
        let mut outcome = Ok(());
        loop {
            let next = tokio::select! {
                next = builds.next() => next,
                () = signals.first(), if outcome.is_ok() => Some(Err(Interrupted.into())),
            };
            let Some(next) = next else { break };
            outcome = outcome.and(next).inspect_err(|_| stop.cancel());
        }
        if !caller_catches_signals && outcome.is_ok() {
            tokio::spawn(async move {
                signals.first().await;
                std::process::exit(INTERRUPTED.into())
            });
        }
        outcome
    }
}

async fn build(
    client: &Client,
    name: TemplateName,
    location: Location,
    spec: Spec,
    stop: &CancellationToken,
) -> Result<()> {
    let step_timeout = Duration::from_millis(TIMEOUT_MS.default);
    let options = Options { spec, step_timeout, no_cache: false, scratch: files::scratch };
    watch(client, options, stop.cancelled(), async |builder| {
        let template = builder.build(&location.open(files::scratch).await?.into()).await?;
        builder.publish_for_use(&name, template, &location.to_string()).await
    })
    .await
}
