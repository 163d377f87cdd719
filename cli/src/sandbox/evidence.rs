//! Quarantined VMs, and what is kept of them.

use std::io::Seek;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use mayfly_client::Client;
use mayfly_proto::id::SandboxId;
use mayfly_proto::public::Sandbox;

use crate::draft::Draft;
use crate::terminal;

pub async fn quarantine(client: &Client, id: &SandboxId, reason: &str) -> Result<()> {
    let Sandbox { evidence, exit, .. } = client.quarantine_sandbox(id, reason).await?;
    let evidence = evidence.with_context(|| {
        let why = exit.as_ref().and_then(crate::report::explain);
        format!(
            "{id} has ended, but no evidence was kept{}",
            why.map(|why| format!(" ({why})")).unwrap_or_default()
        )
    })?;
    terminal::complain(format_args!(
        "`mayfly sandbox evidence {id} --save FILE` fetches its memory and disk"
    ));
    terminal::print_escaped(&evidence.digest)
}

pub async fn save(client: &Client, id: &SandboxId, path: &Path) -> Result<()> {
    let draft = Draft::of(path)?;
    let recorded = client.read_evidence(id, draft.file()).await?;
    draft.file().rewind()?;
    let found = blake3::Hasher::new().update_reader(draft.file())?.finalize().to_string();
    ensure!(
        found == recorded,
        "it has been altered: its digest is {found}, and {recorded} was recorded"
    );
    draft.keep()
}

pub async fn delete(client: &Client, id: &SandboxId) -> Result<()> {
    let is_kept = |sandbox: &Sandbox| sandbox.id == id.as_str() && sandbox.evidence.is_some();
    if !client.list_sandboxes().await?.iter().any(is_kept) {
        terminal::complain(format_args!("there is no evidence of {id} to delete"));
    }
    Ok(client.delete_evidence(id).await?)
}
