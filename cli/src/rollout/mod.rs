//! `mayfly rollout`: changes a kernel or Firecracker across the fleet.

mod plan;
mod view;

use std::collections::HashMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use mayfly_client::Client;
use mayfly_proto::public::Rollout;
use mayfly_proto::public::rollout::State;
use mayfly_proto::public::steer_rollout_request::Action as Steer;
use mayfly_proto::unix_ms;
use tokio::time::sleep;

use self::plan::Plan;
use self::view::{RolloutView, StepRow};
use crate::{connect, terminal, units};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Action {
    /// Change one part on every worker: a canary first, then waves, and one region at a time
    Start {
        #[command(flatten)]
        plan: Box<Plan>,
        /// Print the plan, and change nothing
        #[arg(long, conflicts_with = "watch")]
        dry_run: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Show how far a rollout is
    Status {
        /// [default: the latest]
        id: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Let workers that have begun finish, and begin no other
    Pause(Output),
    /// Go on after a pause or a halt
    Resume(Output),
    /// Return each worker to the version that it had, unless that is revoked
    Rollback(Output),
    /// End the rollout where it stands, so that another can start
    Cancel(Output),
}

#[derive(clap::Args)]
pub struct Output {
    /// Report each step on stderr until it ends or halts; exit with 1 unless it went as asked
    #[arg(long)]
    watch: bool,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn run(action: Action) -> Result<ExitCode> {
    let client = &connect::client()?;
    // A request that is repeated must not reach a later rollout.
    let steer =
        async |action| client.steer_rollout(&client.get_rollout("").await?.id, action).await;
    let (mut rollout, output, goal) = match action {
        Action::Start { plan, dry_run, output } => {
            let regions = connect::config()?.wish.regions;
            (client.start_rollout((*plan).into(), regions, dry_run).await?, output, State::Done)
        }
        Action::Status { id, output } => {
            (client.get_rollout(&id.unwrap_or_default()).await?, output, State::Done)
        }
        Action::Pause(output) => (steer(Steer::Pause).await?, output, State::Done),
        Action::Resume(output) => (steer(Steer::Resume).await?, output, State::Done),
        Action::Rollback(output) => (steer(Steer::RollBack).await?, output, State::RolledBack),
        Action::Cancel(output) => (steer(Steer::Cancel).await?, output, State::Cancelled),
    };
    if output.watch {
        rollout = watch(client, rollout).await?;
    }
    RolloutView::from(&rollout).print(output.json)?;
    Ok(if output.watch && rollout.state() != goal { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn watch(client: &Client, mut rollout: Rollout) -> Result<Rollout> {
    let (mut said, mut steps, mut legs) = (String::new(), HashMap::new(), HashMap::new());
    let say =
        |news: &str| terminal::complain(format_args!("{}  {news}", units::show_time(unix_ms())));
    loop {
        let parts = rollout
            .regions
            .iter()
            .filter_map(|part| Some((format!("{}: ", part.region), part.rollout.as_ref()?)));
        for (prefix, part) in parts.chain([(String::new(), &rollout)]) {
            for step in &part.steps {
                if steps.insert(format!("{prefix}{}", step.worker), step.state).unwrap_or_default()
                    != step.state
                {
                    say(&format!("{prefix}{}", StepRow::from(step).news()));
                }
            }
            if !prefix.is_empty()
                && legs.insert(prefix.clone(), part.state).unwrap_or_default() != part.state
            {
                say(&format!("{prefix}{}", RolloutView::from(part).progress()));
            }
        }
        let progress = RolloutView::from(&rollout).progress();
        if progress != said {
            say(&progress);
            said = progress;
        }
        if !matches!(rollout.state(), State::Running | State::Paused | State::RollingBack) {
            return Ok(rollout);
        }
        sleep(POLL_INTERVAL).await;
        rollout = client.get_rollout(&rollout.id).await?;
    }
}
