//! Many VMs: a burst out of a warm pool, and as many one-task VMs a second as a host sustains.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use mayfly_client::Client;
use mayfly_proto::types::Spec;
use mayfly_worker::factory::Factory;
use serde::{Deserialize, Serialize};

use crate::by_hand;
use crate::dev::{Dev, Driver};
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;
use crate::timed::ECHO;

const LEAST_SPEED_UP: f64 = 5.0;
const LEAST_SHARE: f64 = 0.9;
const WAITING_PER_CORE: usize = 4;

#[derive(clap::Args)]
pub struct Args {
    /// In the burst, and again one after another
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    vms: u16,
    #[command(flatten)]
    driver: Driver,
}

#[derive(Deserialize, Serialize)]
struct Baseline {
    /// To each first output.
    burst: Vec<Duration>,
    in_turn: Duration,
}

/// A VM's disk is allocated in full, and few hosts have room for a hundred of the default size.
fn small() -> Result<Spec> {
    Ok(Spec { memory_mib: 128, disk_mib: 64, ..Spec::default() }.resolved()?)
}

fn cores() -> Result<usize> {
    Ok(std::thread::available_parallelism()?.get())
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let (vms, spec, name) = (args.vms, small()?, format!("crowds/{}", args.driver.name()));
    let baseline: Baseline = by_hand::take(&["crowd-baseline", &vms.to_string()], args.driver)?;
    let room = [format!("--cpus={vms}"), format!("--memory={}M", 2048 + 128 * u32::from(vms))];
    let dev = Dev::start(args.driver, &[&room[0], &room[1], "--schedulers=3"])?;
    let (in_turn, burst) = crate::block_on(async {
        let client = Client::new(&dev.config)?;
        let echo = async |_| ECHO.through_api(&client, &spec).await;
        echo(0).await?;
        until_warm(&client, USUAL_POOL).await?;

        let began = Instant::now();
        let tasks = stream::iter(0..vms).map(&echo).buffer_unordered(WAITING_PER_CORE * cores()?);
        tasks.try_collect::<Vec<_>>().await?;
        let in_turn = began.elapsed();

        // Only demand makes a pool of this kind, and each miss adds one VM to it.
        try_join_all((0..vms).map(&echo)).await?;
        until_warm(&client, USUAL_POOL + u32::from(vms)).await?;
        Ok((in_turn, join_all((0..vms).map(&echo)).await))
    })?;

    let served = || burst.iter().flatten();
    let own = Samples::from_iter(served().map(|one| one.times.first_output));
    let by_hand = Samples::from_iter(baseline.burst);
    let last = by_hand.percentile_ms(100.0);
    let [rate, theirs] = [in_turn, baseline.in_turn].map(|all| f64::from(vms) / all.as_secs_f64());
    let count =
        |what: &str, count: usize| Measure::new(format!("{name}/burst/{what}"), count as f64);
    Ok(vec![
        Measure::slowest(&format!("{name}/burst"), &own)
            .against(last)
            .at_most(last / LEAST_SPEED_UP),
        Measure::slowest(&format!("{name}/burst-by-hand"), &by_hand),
        count("failed_tasks", burst.len() - served().count()).at_most(0.0),
        count("cold_tasks", served().filter(|one| !one.result.warm).count()),
        Measure::new(format!("{name}/sustained/vms_per_s"), rate)
            .against(theirs)
            .at_least(theirs * LEAST_SHARE),
    ])
}

/// Each VM has a jail and a disk made for it, on the clock, as the fleet's have.
pub async fn print_baseline(factory: &Factory, vms: u16) -> Result<()> {
    let spec = small()?;
    let root = factory.images.built_in(&spec.template)?;
    let use_one = async |_| {
        let staged = factory.stage(&spec, &root, &factory.images.kernel).await?;
        let vm = factory.launch(&spec, &root, staged).await?;
        let printed = by_hand::echo(&vm).await?;
        vm.jail.destroy().await;
        anyhow::Ok(printed)
    };
    use_one(0).await?;
    let began = Instant::now();
    let burst = try_join_all((0..vms).map(&use_one)).await?;
    let burst = burst.into_iter().map(|printed| printed - began).collect();
    let began = Instant::now();
    stream::iter(0..vms).map(&use_one).buffer_unordered(cores()?).try_collect::<Vec<_>>().await?;
    println!("{}", serde_json::to_string(&Baseline { burst, in_turn: began.elapsed() })?);
    Ok(())
}
