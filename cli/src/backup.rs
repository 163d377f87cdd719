//! `mayfly scheduler backup` and `restore`.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use mayfly_proto::id::NodeName;
use mayfly_scheduler::backup;

use crate::daemon::name_or_default;
use crate::daemon::scheduler::DEFAULT_FLEET_ADDRESS;
use crate::draft::Draft;
use crate::{connect, terminal};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Write the fleet's state, with its blobs and its authority's key, to a file
    Backup {
        file: PathBuf,
        /// Read a stopped scheduler's folder, and not the fleet in MAYFLY_URL
        #[arg(long, value_name = "FOLDER")]
        dir: Option<PathBuf>,
    },
    /// Make an empty folder the only scheduler of the fleet that a backup holds
    Restore {
        file: PathBuf,
        #[arg(long, value_name = "FOLDER")]
        dir: PathBuf,
        /// Its name in the fleet [default: from the host's name]
        #[arg(long)]
        name: Option<NodeName>,
        /// Where other nodes will reach it; workers find it at any old scheduler's address
        #[arg(long, value_name = "HOST:PORT", default_value = DEFAULT_FLEET_ADDRESS, value_parser = address)]
        advertise: String,
    },
}

pub fn address(text: &str) -> Result<String> {
    let is_port = |port: &str| port.parse::<u16>().is_ok_and(|port| port > 0);
    let is_whole =
        text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && is_port(port));
    ensure!(is_whole && !text.contains('/'), "write it as HOST:PORT");
    Ok(text.into())
}

pub async fn run(action: Action) -> Result<ExitCode> {
    match action {
        Action::Backup { file, dir } => {
            let saved = save(&file, dir.as_deref()).await;
            saved.with_context(|| format!("can't back up to {}", file.display()))?;
        }
        Action::Restore { file, dir, name, advertise } => {
            let name = name_or_default(name, "scheduler")?;
            let restore =
                || backup::restore(BufReader::new(File::open(&file)?), &dir, &name, &advertise);
            restore().with_context(|| format!("can't restore {}", file.display()))?;
            terminal::complain(format_args!(
                "restored; keep the old schedulers stopped, and start this one with --dir {} at {advertise}",
                dir.display()
            ));
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn save(file: &Path, dir: Option<&Path>) -> Result<()> {
    let draft = Draft::of(file)?;
    match dir {
        Some(dir) => {
            let index = backup::from_folder(dir, draft.file())?;
            terminal::complain(format_args!("this scheduler's log ends at entry {index}"));
        }
        None => connect::client()?.backup(draft.file()).await?,
    }
    draft.keep()
}
