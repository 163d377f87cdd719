//! `mayfly template`: root images of a tenant's own.

mod build;
mod image;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use mayfly_proto::id::TemplateName;
use mayfly_proto::public::NamedTemplate;
use serde::Serialize;

pub use self::image::{Image, Images};
pub use self::watch::{Interrupted, watch_until_signal};
use crate::listing::{Listing, Row};
use crate::{connect, terminal, units};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Build a template from an image or a Dockerfile, and print its name
    Build(Box<build::Args>),
    /// List your tenant's templates
    List(Listing),
    /// Delete templates; what runs on them, or is saved from them, goes on
    Delete {
        #[arg(value_name = "NAME", required = true)]
        names: Vec<TemplateName>,
    },
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Build(args) => args.run(&client).await?,
        Action::List(listing) => {
            let templates = client.list_templates().await?;
            listing.print(&Vec::from_iter(templates.into_iter().map(TemplateRow::from)))?;
        }
        Action::Delete { names } => {
            for name in names {
                let was_there = client.get_template(&name).await?.is_some();
                client.delete_template(&name).await?;
                if !was_there {
                    terminal::complain(format_args!("there is no template {name} to delete"));
                }
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(Serialize)]
struct TemplateRow {
    name: String,
    digest: String,
    bytes: u64,
    created: String,
    source: String,
}

impl From<NamedTemplate> for TemplateRow {
    fn from(
        NamedTemplate { name, digest, bytes, created_unix_ms, source, .. }: NamedTemplate,
    ) -> Self {
        Self { name, digest, bytes, created: units::show_time(created_unix_ms), source }
    }
}

impl Row for TemplateRow {
    const HEADINGS: &[&str] = &["NAME", "DIGEST", "SIZE", "CREATED", "SOURCE"];

    fn cells(&self) -> Vec<String> {
        let Self { name, digest, bytes, created, source } = self;
        vec![
            name.clone(),
            format!("{digest:.12}"),
            units::show_bytes(*bytes),
            created.clone(),
            source.clone(),
        ]
    }
}
