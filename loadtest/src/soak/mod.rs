//! Mixed work on real VMs for a long time, under random faults.
//!
//! It runs in rounds. After each, the faults are healed, the work ends and the pools fill, so what the
//! fleet then holds can be compared with what it held after an earlier round.

mod chores;
mod deck;
mod fleet;
mod mischief;
mod tally;
mod usage;

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mayfly_client::Client;
use tokio::time::timeout;

use self::chores::{Chore, Chores};
use self::deck::Deck;
use self::fleet::Fleet;
use self::mischief::Mischief;
use self::tally::Tally;
use self::usage::Usage;
use crate::dev::Driver;
use crate::measure::Measure;
use crate::open_loop::open_loop;
use crate::rollout;

const ROUNDS: u32 = 6;
/// By its end, buffers and caches have reached their working size.
const EARLY_ROUND: u32 = 2;
const ROLLOUT_ROUND: u32 = 3;
/// A chore that takes longer is lost.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(clap::Args)]
pub struct Args {
    /// Of load; the pauses between its rounds come on top
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u32).range(1..=1440))]
    minutes: u32,
    /// Roll this package out as the guest kernel; it must be another than workers come with
    #[arg(long, value_name = "FILE.deb")]
    kernel: Option<PathBuf>,
    /// It decides the order of the work and of the faults [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Between pieces of work, whether or not the last has ended
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(10..=10_000))]
    interval_ms: u32,
    #[command(flatten)]
    driver: Driver,
}

struct Soak {
    gap: Duration,
    chores_per_round: u32,
    chores: Chores,
    deck: RefCell<Deck<Chore>>,
    mischief: Mischief,
    tally: Tally,
}

pub async fn run(args: &Args) -> Result<Vec<Measure>> {
    let mut fleet = Fleet::start(args.driver).await?;
    let measures = soak(args, &mut fleet).await;
    let (homes, folder) = (fleet.homes(), fleet.cluster.folder().to_owned());
    fleet.stop_workers();
    let measures = measures.and_then(|mut measures| {
        let panics = fleet.cluster.count_in_logs("panicked at")?;
        measures.push(Measure::new("panics", panics as f64).at_most(0.0));
        measures.push(usage::left_behind(&homes?)?);
        Ok(measures)
    });
    let has_passed = measures.as_ref().is_ok_and(|all| !all.iter().any(Measure::is_missed));
    fleet.cluster.keep_folder(!has_passed);
    if !has_passed {
        eprintln!("the soak has failed; the daemons' logs and data are in {}", folder.display());
    }
    let prefix = format!("soak/{}", args.driver.name());
    Ok(measures?.into_iter().map(|measure| measure.under(&prefix)).collect())
}

async fn soak(args: &Args, fleet: &mut Fleet) -> Result<Vec<Measure>> {
    let seed = args.seed.unwrap_or_else(rand::random);
    note(format_args!("the seed is {seed}, and logs are in {}", fleet.cluster.folder().display()));
    let kernel = args.kernel.as_ref().map(|file| rollout::add_kernel(&fleet.config(), file));
    let kernel = kernel.transpose()?;
    if kernel.is_none() {
        note("there is no --kernel, so the rollout is skipped");
    }
    let mut soak = Soak {
        gap: Duration::from_millis(args.interval_ms.into()),
        chores_per_round: args.minutes * 60_000 / ROUNDS / args.interval_ms,
        chores: Chores::new(fleet.client.clone()),
        deck: RefCell::new(Deck::new(Chore::MIX, seed)),
        mischief: Mischief::new(seed),
        tally: Tally::default(),
    };
    let mut usages = Vec::new();
    fleet.until_quiet().await?;
    for round in 1..=ROUNDS {
        soak.round(round, fleet, kernel.as_deref().filter(|_| round == ROLLOUT_ROUND)).await?;
        fleet.until_quiet().await?;
        let usage =
            Usage::once_steady(fleet, soak.tally.chores(), soak.chores.stored_bytes()).await?;
        note(format_args!("after round {round} of {ROUNDS}: {}\n{usage}", soak.tally));
        usages.push(usage);
    }

    let (early, late) = (&usages[EARLY_ROUND as usize - 1], &usages[ROUNDS as usize - 1]);
    let mut measures = soak.tally.measures();
    measures.extend(soak.mischief.measures());
    measures.push(Measure::new("faults/rollouts", f64::from(kernel.is_some())));
    measures.extend(late.against(early));
    Ok(measures)
}

impl Soak {
    /// Returns once its work, its faults and the rollout of `kernel` have all ended.
    async fn round(&mut self, round: u32, fleet: &mut Fleet, kernel: Option<&str>) -> Result<()> {
        let (count, client, mut ended) = (self.chores_per_round, fleet.client.clone(), Vec::new());
        let (end, is_rolling) = (Instant::now() + self.gap * count, Cell::new(kernel.is_some()));
        let perform = async |number: u32| {
            let (chore, began) = (self.deck.borrow_mut().draw(), Instant::now());
            let work = self.chores.perform(chore, (round * count + number).into());
            (chore, timeout(PATIENCE, work).await.ok(), began..Instant::now())
        };
        let load = async {
            open_loop(count, self.gap, perform, |_, one| ended.push(one)).await;
            Ok(())
        };
        let roll = async {
            if let Some(version) = kernel {
                roll_out(&client, version).await?;
                is_rolling.set(false);
            }
            Ok(())
        };
        tokio::try_join!(load, roll, self.mischief.make_until(end, fleet, &is_rolling))?;
        for (chore, outcome, time) in ended {
            self.tally.add(chore, outcome, &self.mischief.outages_during(&time), time);
        }
        Ok(())
    }
}

async fn roll_out(client: &Client, version: &str) -> Result<()> {
    note(format_args!("rolling out {version}"));
    rollout::roll(client, version, async |_| Ok(())).await?;
    let nodes = client.list_nodes().await?;
    let mut workers = nodes.iter().filter_map(|node| node.worker.as_ref());
    ensure!(workers.all(|worker| worker.kernel == version), "the rollout has missed a worker");
    note("the rollout is done");
    Ok(())
}

/// With the time of day in UTC, by which to find the moment in the daemons' logs.
fn note(news: impl std::fmt::Display) {
    let seconds = mayfly_proto::unix_ms() / 1000;
    eprintln!("{:02}:{:02}:{:02} {news}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
}
