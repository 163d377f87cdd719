//! `mayfly sandbox cp`: a command that does nothing, with files going in or coming out.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use mayfly_client::{Client, Event, Input};
use mayfly_proto::id::SandboxId;
use mayfly_proto::types::{Builtin, Command};

use crate::files::Transfer;
use crate::run::{Job, Place};

/// More levels than any real folder is below the root.
const LEVELS: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    /// A local path, or ID:PATH; with /. at its end, a folder's contents
    #[arg(value_name = "SRC", value_parser = end)]
    source: End,
    /// The other of the two; if it is a folder, SRC goes into it
    #[arg(value_name = "DST", value_parser = end)]
    destination: End,
    /// Read or write in the sandbox as this user
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum End {
    Local(String),
    Sandbox(SandboxId, String),
}

/// As with `scp`, a local name that holds a colon needs a slash before that.
fn end(text: &str) -> Result<End> {
    ensure!(!text.is_empty(), "write a path, or ID:PATH");
    Ok(match text.split_once(':').filter(|(id, _)| !id.contains('/')) {
        Some((id, path)) => {
            End::Sandbox(id.parse()?, if path.is_empty() { "." } else { path }.into())
        }
        None => End::Local(text.into()),
    })
}

pub fn carrier(user: &str, outputs: Vec<String>) -> Command {
    Command {
        argv: vec!["mayfly-cp".into()],
        builtin: Builtin::Nothing.into(),
        user: user.into(),
        outputs,
        ..Command::default()
    }
}

impl Args {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let user = &self.user.unwrap_or_default();
        let (id, job) = match (self.source, self.destination) {
            (End::Local(source), End::Sandbox(id, destination)) => {
                let is_folder = is_folder(client, &id, user, &destination).await?;
                let copy = Transfer::like_cp(&source, &destination, is_folder);
                (id, Job::new(carrier(user, Vec::new()), &[copy], &[])?)
            }
            (End::Sandbox(id, source), End::Local(destination)) => {
                let output =
                    Transfer::like_cp(&source, &destination, Path::new(&destination).is_dir());
                (id, Job::new(carrier(user, vec![source]), &[], &[output])?)
            }
            _ => bail!("write one of the two as ID:PATH, and the other as a local path"),
        };
        job.execute(client, Place::Sandbox(id)).await
    }
}

/// Asks for /dev/null by way of `path`. That has no contents, and is found only through a folder.
async fn is_folder(client: &Client, id: &SandboxId, user: &str, path: &str) -> Result<bool> {
    let way = format!("{path}/{}dev/null", "../".repeat(LEVELS));
    let mut run = client.exec(id, carrier(user, vec![way]), Input::default(), None);
    loop {
        if let Event::Result(result) = run.next().await? {
            return Ok(result.exit.is_some_and(|exit| exit.missing_outputs.is_empty()));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_names_a_sandbox_unless_a_slash_comes_first() {
        let remote = |path: &str| End::Sandbox("s1".parse().unwrap(), path.into());
        assert_eq!(end("s1:/a:b").unwrap(), remote("/a:b"));
        assert_eq!(end("s1:").unwrap(), remote("."));
        assert_eq!(end("./s1:a").unwrap(), End::Local("./s1:a".into()));
        assert!(end(":a").is_err() && end("").is_err());
    }
}
