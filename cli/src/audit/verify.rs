//! `mayfly audit verify`. The checking is done here, so that no scheduler has to be believed.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_client::{Client, Config};

use super::chain::{Chain, Head, Mark};
use super::export;
use crate::{connect, terminal};

fn marks(noted: Option<Head>) -> Vec<Mark> {
    Vec::from_iter(noted.map(|head| Mark { head, origin: "the head in --head".into() }))
}

pub fn file(path: &Path, noted: Option<Head>) -> Result<()> {
    let head = export::load(path, Chain::through(marks(noted)), |_| Ok(()))?;
    terminal::complain(format_args!("{} is sound", path.display()));
    terminal::print_line(head)
}

/// A replica answers only once it has caught up, so each must pass through the head of the last.
pub async fn fleet(noted: Option<Head>) -> Result<()> {
    let (config, noted) = (connect::config()?, marks(noted));
    let urls = Vec::from_iter(config.urls.split(',').map(str::trim));
    let (mut last, mut failures) = (None, 0);
    for &url in &urls {
        let chain = Chain::through(noted.iter().chain(&last).cloned().collect());
        match replica(&Config { urls: url.into(), ..config.clone() }, chain).await {
            Ok(head) => {
                terminal::complain(format_args!("the log at {url} is sound"));
                last = Some(Mark { head, origin: format!("the head at {url}") });
            }
            Err(error) => {
                terminal::complain(format_args!("{url}: {error:#}"));
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "the log is not verified on {failures} of {} replicas", urls.len());
    terminal::print_line(last.context("MAYFLY_URL names no replica")?.head)
}

async fn replica(config: &Config, chain: Chain) -> Result<Head> {
    chain.follow_all(Client::new(config)?.export_audit().await?, |_| Ok(())).await
}
