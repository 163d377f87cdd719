//! `mayfly audit`: who ran what, what it tried to reach, and what operators changed.

mod chain;
mod event;
mod export;
mod output;
mod summary;
mod totals;
mod verify;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::{NonEmptyStringValueParser as NonEmpty, PossibleValuesParser};
use mayfly_proto::audit::KINDS;
use mayfly_proto::public::{AuditBlock, AuditQuery};
use mayfly_proto::types::Severity;
use prost::Message;

use self::chain::{Chain, Head};
use self::output::Output;
use crate::options::one_of;
use crate::{connect, terminal, units};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Read a file from `mayfly audit export`, and not the fleet
    #[arg(long, value_name = "EXPORT")]
    file: Option<PathBuf>,
    /// Print every event, as a JSON array
    #[arg(long)]
    json: bool,
    /// Print every event, as one JSON object on each line
    #[arg(long, conflicts_with = "json")]
    jsonl: bool,
    /// Count each tenant's attempts, with the first start and the last end
    #[arg(long, conflicts_with = "jsonl")]
    totals: bool,
    #[command(flatten)]
    filters: Filters,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write the whole log to a file that can be checked and searched without the fleet
    Export { file: PathBuf },
    /// Check that an export, or else each replica's log, is unaltered, and print its head
    Verify {
        file: Option<PathBuf>,
        /// A head that was printed earlier, through which the log must pass
        #[arg(long, value_name = "NUMBER:DIGEST")]
        head: Option<Head>,
    },
}

#[derive(clap::Args)]
#[command(next_help_heading = "Filters, all of which must match")]
struct Filters {
    /// From this long ago (2h), this date (2030-01-31) or this time (2030-01-31T09:00:00Z)
    #[arg(long, value_name = "TIME", value_parser = units::since)]
    since: Option<u64>,
    /// Up to then; a date counts in full
    #[arg(long, value_name = "TIME", value_parser = units::until)]
    until: Option<u64>,
    /// Another's takes an `admin` key
    #[arg(long, value_parser = NonEmpty::new())]
    tenant: Option<String>,
    /// An API key's id
    #[arg(long, value_name = "ID", value_parser = NonEmpty::new())]
    key: Option<String>,
    /// As given to --agent
    #[arg(long, value_name = "LABEL", value_parser = NonEmpty::new())]
    agent: Option<String>,
    /// A task, a sandbox, a batch, or BATCH-INDEX for one of its tasks
    #[arg(long, value_parser = NonEmpty::new())]
    id: Option<String>,
    /// As `mayfly node list` names it
    #[arg(long, value_name = "NAME", value_parser = NonEmpty::new())]
    worker: Option<String>,
    /// The guest's kernel, as `uname -r` prints it
    #[arg(long, value_name = "VERSION", value_parser = NonEmpty::new())]
    kernel: Option<String>,
    /// The host's kernel
    #[arg(long, value_name = "VERSION", value_parser = NonEmpty::new())]
    host_kernel: Option<String>,
    /// Any of these kinds
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',', value_parser = PossibleValuesParser::new(KINDS))]
    kinds: Vec<String>,
    /// Only what a VM was refused
    #[arg(long)]
    denied: bool,
    /// Only tripwires of this severity or higher
    #[arg(long, value_parser = one_of([Severity::Low, Severity::Medium, Severity::High], Severity::name))]
    severity: Option<Severity>,
}

impl Filters {
    fn query(self) -> Result<AuditQuery> {
        let is_backwards = self.since.zip(self.until).is_some_and(|(since, until)| since > until);
        ensure!(!is_backwards, "--since is later than --until, so nothing could match");
        Ok(AuditQuery {
            cursor: 0,
            since_unix_ms: self.since.unwrap_or_default(),
            until_unix_ms: self.until.unwrap_or_default(),
            tenant: self.tenant.unwrap_or_default(),
            key: self.key.unwrap_or_default(),
            agent: self.agent.unwrap_or_default(),
            id: self.id.unwrap_or_default(),
            worker: self.worker.unwrap_or_default(),
            kernel: self.kernel.unwrap_or_default(),
            host_kernel: self.host_kernel.unwrap_or_default(),
            kinds: self.kinds,
            denied: self.denied,
            severity: self.severity.unwrap_or_default().into(),
        })
    }
}

pub async fn run(Args { action, file, json, jsonl, totals, filters }: Args) -> Result<ExitCode> {
    match action {
        Some(Action::Export { file }) => {
            let saved = export::save(&connect::client()?, &file).await;
            let head = saved.with_context(|| format!("can't export to {}", file.display()))?;
            terminal::complain(format_args!("exported the log up to its head, {head}"));
        }
        Some(Action::Verify { file: Some(file), head }) => verify::file(&file, head)?,
        Some(Action::Verify { file: None, head }) => verify::fleet(head).await?,
        None => {
            let (query, mut output) = (filters.query()?, Output::new(json, jsonl, totals));
            match file {
                Some(file) => search_file(&file, &query, &mut output)?,
                None => {
                    let mut pages = connect::client()?.read_audit(query);
                    while let Some(records) = pages.next().await? {
                        records.iter().try_for_each(|record| output.add(record))?;
                    }
                }
            }
            output.finish()?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn search_file(path: &Path, query: &AuditQuery, output: &mut Output) -> Result<()> {
    let search = |block| {
        let records = AuditBlock::decode(block)?.records.into_iter();
        records.filter_map(|record| query.select(record)).try_for_each(|record| output.add(&record))
    };
    export::load(path, Chain::through(Vec::new()), search).map(drop)
}
