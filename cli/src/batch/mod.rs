//! `mayfly batch`: a file of tasks in, one result for each out.
//!
//! ```text
//! check every line into a spool ─► create or continue ─┬─► upload ────────┬─► close
//!                                                      └─► print results ─┘
//! ```

mod blobs;
mod egress;
mod id;
mod line;
mod progress;
mod results;
mod source;
mod spool;
mod trail;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use mayfly_client::{Client, Error, Work};
use mayfly_proto::public::{Batch, CreateBatchRequest};

pub use self::id::decode as decode_id;
use self::line::Defaults;
use self::progress::{BatchRow, Progress};
use self::spool::Spool;
use self::trail::Trail;
use crate::egress::check_has_effect;
use crate::listing::Listing;
use crate::options::{Admission, CommandOptions};
use crate::run::signals::{INTERRUPTED, Signals};
use crate::{connect, terminal};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Run a file's tasks and print their results; run it again to continue
    Run(Submission),
    /// Hand a file's tasks over, and print the batch's id
    Submit(Submission),
    /// Show how far one batch is, or all of them
    Status {
        id: Option<String>,
        #[command(flatten)]
        listing: Listing,
    },
    /// Print a batch's results, always in the same order
    Results {
        id: String,
        /// Skip this many
        #[arg(long, value_name = "N", default_value_t = 0)]
        after: u32,
        /// Stay until the last one
        #[arg(long)]
        follow: bool,
    },
    /// End every task of a batch that has not ended
    Cancel { id: String },
    /// Delete a batch that has ended, with its results
    Delete { id: String },
}

#[derive(clap::Args)]
#[command(
    after_help = "The options for the VM, the network and the command are defaults, which a line's keys override."
)]
pub struct Submission {
    /// JSON Lines, plain or gzipped, such as {"id": 1, "command": ["echo", "hi"]}; - is stdin
    file: PathBuf,
    #[command(flatten)]
    admission: Admission,
    #[command(flatten)]
    command: CommandOptions,
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = connect::client()?;
    match action {
        Action::Run(submission) => return attend(&client, submission).await,
        Action::Submit(submission) => {
            let Opened { client, batch, spool, .. } = submission.open(&client, false).await?;
            let id = batch.id.clone();
            spool.upload(&client, batch).await.with_context(|| unfinished(&id))?;
            terminal::print_escaped(&id)?;
        }
        Action::Status { id, listing } => {
            let mut batches = match id {
                Some(id) => vec![client.get_batch(&id).await?],
                None => client.list_batches().await?,
            };
            batches.sort_by_key(|batch| batch.created_unix_ms);
            listing.print(&batches.into_iter().map(BatchRow::from).collect::<Vec<_>>())?;
        }
        Action::Results { id, after, follow } => {
            let batch = results::print(&client, &id, after, follow.then(Progress::new)).await?;
            if follow {
                judge(&batch)?;
            } else if batch.done < batch.tasks {
                let Batch { done, tasks, .. } = batch;
                terminal::complain(format_args!(
                    "{done} of {tasks} tasks have ended; --follow waits for the rest"
                ));
            }
        }
        Action::Delete { id } => client.delete_batch(&id).await?,
        Action::Cancel { id } => drop(client.cancel_batch(&id).await?),
    }
    Ok(ExitCode::SUCCESS)
}

async fn attend(client: &Client, submission: Submission) -> Result<ExitCode> {
    let Opened { client, batch, spool, trail } = submission.open(client, true).await?;
    let (client, id) = (&client, batch.id.clone());
    let mut signals = Signals::catch()?;
    if batch.received == 0 {
        terminal::complain(format_args!("started the batch {id}, of {} tasks", batch.tasks));
    }
    let both = async {
        let printed = results::print(client, &id, 0, Some(Progress::new()));
        tokio::try_join!(spool.upload(client, batch), printed)
    };
    let ((), batch) = tokio::select! {
        both = both => both.with_context(|| unfinished(&id))?,
        () = signals.first() => {
            terminal::complain(unfinished(&id));
            return Ok(INTERRUPTED.into());
        }
    };
    client
        .close_batch(&id)
        .await
        .context("all the results are printed, but the batch is not closed")?;
    trail.erase();
    judge(&batch).map(crate::success)
}

fn unfinished(id: &str) -> String {
    format!(
        "the batch goes on (repeat this command to continue it, or run `mayfly batch cancel {id}`)"
    )
}

/// A task's own outcome is a result like any other. These two mean that some tasks have no real one.
fn judge(batch: &Batch) -> Result<()> {
    ensure!(!batch.cancelled, "the batch was cancelled");
    let lost = batch.outcomes.get("infra_error").copied().unwrap_or(0);
    ensure!(lost == 0, "the fleet failed {lost} of the tasks; their outcome is infra_error");
    Ok(())
}

struct Opened {
    client: Client,
    batch: Batch,
    spool: Spool,
    trail: Trail,
}

impl Submission {
    async fn open(self, client: &Client, attended: bool) -> Result<Opened> {
        let Admission { idempotency_key, queueing, spec } = self.admission;
        let defaults = Defaults::new(spec, self.command)?;
        let spool = Spool::check(&self.file, &defaults)?;
        let request = CreateBatchRequest {
            only_by_key: idempotency_key.is_some(),
            idempotency_key: idempotency_key.unwrap_or_default(),
            priority: queueing.priority,
            attended,
            ..spool.request()
        };
        if request.shapes.iter().all(|shape| shape.egress.is_none()) {
            check_has_effect(&defaults.egress, "--allow, or the key `allow`")?;
        }
        let (client, trail) = (queueing.apply_to(client)?, Trail::of(&request)?);
        let last_region = trail.region();
        let work = Work::of_batch(&request, &last_region);
        let client = defaults.images.into_inner().provide_for(client, &work, attended).await?;
        let batch = client.continue_batch(request, &last_region).await;
        let batch = batch.map_err(|error| match &error {
            Error::Refused { shape: Some(shape), .. } if let Some(line) = spool.line_of(*shape) => {
                anyhow!("line {line}: {error}")
            }
            _ => error.into(),
        })?;
        if client.is_regional()
            && let Err(error) = trail.leave(&batch.id)
        {
            terminal::complain(format_args!("{error:#}; to continue the batch, name its region"));
        }
        if batch.received > 0 {
            let Batch { id, done, tasks, .. } = &batch;
            let replay = if attended { "; its results are printed from the first" } else { "" };
            terminal::complain(format_args!(
                "continuing the batch {id}, in which {done} of {tasks} tasks have ended{replay}"
            ));
        }
        Ok(Opened { client, batch, spool, trail })
    }
}
