//! `mayfly template build`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_builder::dockerfile::Dockerfile;
use mayfly_builder::recipe::{Recipe, in_shell};
use mayfly_builder::{Location, Options};
use mayfly_client::{Client, millis};
use mayfly_proto::id::TemplateName;
use mayfly_proto::limits::{DEFAULT_TEMPLATE, READY_TIMEOUT_MS};
use mayfly_proto::types::{Spec, Template};

use super::watch::watch_until_signal;
use crate::egress::EgressOptions;
use crate::options::{VmOptions, variable};
use crate::{files, terminal, units};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("from").required(true))]
#[command(mut_arg("disk", |arg| arg.help("It holds all that one stage writes [default: 2G]")))]
#[command(mut_arg("profile", |arg| arg.help("The one with which the start command is tried")))]
pub struct Args {
    name: TemplateName,
    /// An image in a registry, an OCI or `docker save` archive, or `base`
    #[arg(long, value_name = "REF|ARCHIVE", group = "from", value_parser = super::image::location)]
    image: Option<Location>,
    /// Its steps run in VMs with the root profile, for which the tenant needs a grant
    #[arg(long, value_name = "FILE", group = "from")]
    dockerfile: Option<PathBuf>,
    /// The folder that COPY reads [default: the Dockerfile's]
    #[arg(long, value_name = "DIR", conflicts_with = "image")]
    context: Option<PathBuf>,
    /// Set an ARG; a bare NAME takes its value from here
    #[arg(long, value_name = "NAME[=VALUE]", conflicts_with = "image", value_parser = variable)]
    build_arg: Vec<(String, String)>,
    /// Build this stage, and not the last
    #[arg(long, value_name = "STAGE", conflicts_with = "image")]
    target: Option<String>,
    /// Run every step again, and copy `base` anew
    #[arg(long)]
    no_cache: bool,
    /// Kill a step after this long
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = units::duration)]
    timeout: Duration,
    /// Run this before the snapshot: a line for the shell, or a JSON array
    #[arg(long, value_name = "CMD", value_parser = Line::parse)]
    start: Option<Line>,
    /// Take the snapshot once this exits with 0 [default: once --start does]
    #[arg(long, value_name = "CMD", requires = "start", value_parser = Line::parse)]
    ready: Option<Line>,
    /// How long that may take [default: 2m]
    #[arg(long, value_name = "DURATION", requires = "start", value_parser = units::duration)]
    ready_timeout: Option<Duration>,
    #[command(flatten, next_help_heading = "The VMs for the steps, and for trying the template")]
    vms: VmOptions,
    #[command(flatten)]
    egress: EgressOptions,
}

#[derive(Clone)]
enum Line {
    Shell(String),
    Words(Vec<String>),
}

impl Line {
    fn parse(text: &str) -> Result<Self> {
        ensure!(!text.trim().is_empty(), "it is empty");
        // `[ -e file ]` is for the shell.
        match serde_json::from_str::<Vec<String>>(text) {
            Ok(words) if !words.is_empty() => Ok(Self::Words(words)),
            _ if ["[\"", "['", "[]"].iter().any(|start| text.trim_start().starts_with(start)) => {
                anyhow::bail!(
                    r#"write a JSON array of strings, such as ["server", "--port", "80"]"#
                )
            }
            _ => Ok(Self::Shell(text.into())),
        }
    }

    fn argv(self, template: &Template) -> Vec<String> {
        match self {
            Self::Shell(line) => in_shell(&template.config.clone().unwrap_or_default(), &line),
            Self::Words(words) => words,
        }
    }
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<()> {
        let name = &self.name;
        ensure!(name.as_str() != DEFAULT_TEMPLATE, "the name {name} is reserved; choose another");
        let ready_timeout_ms = READY_TIMEOUT_MS.resolve(millis(self.ready_timeout))?;
        let spec = Spec { egress: self.egress.policy()?, ..self.vms.spec() };
        let (step_timeout, no_cache) = (self.timeout, self.no_cache);
        let options =
            Options { spec: spec.resolved()?, step_timeout, no_cache, scratch: files::scratch };
        watch_until_signal(client, options, async |builder| {
            let (recipe, source) = self.recipe().await?;
            let built = builder.build(&recipe).await?;
            let [start, ready] = [&self.start, &self.ready]
                .map(|line| line.clone().map(|line| line.argv(&built)).unwrap_or_default());
            builder
                .publish(name, Template { start, ready, ready_timeout_ms, ..built }, &source)
                .await
        })
        .await?;
        terminal::print_line(name)
    }

    /// Also says where it came from.
    async fn recipe(&self) -> Result<(Recipe, String)> {
        if let Some(image) = &self.image {
            return Ok((image.open(files::scratch).await?.into(), image.to_string()));
        }
        let path =
            std::path::absolute(self.dockerfile.as_ref().expect("clap wants one of the two"))?;
        let path = if path.is_dir() { path.join("Dockerfile") } else { path };
        let context = self.context.as_deref().or(path.parent()).unwrap_or(Path::new("."));
        let args = self.build_arg.iter().cloned().collect();
        let dockerfile = Dockerfile::open(&path, context, args, self.target.as_deref())?;
        for name in dockerfile.unused_args() {
            terminal::complain(format_args!("no ARG takes --build-arg {name}"));
        }
        Ok((dockerfile.recipe(files::scratch).await?, path.display().to_string()))
    }
}
