//! From a request to the first output of `echo`, out of a warm pool.

use anyhow::{Result, ensure};
use mayfly_client::Client;
use mayfly_proto::types::Spec;

use crate::by_hand::{self, ByHand};
use crate::dev::{Dev, Driver};
use crate::measure::Measure;
use crate::nomad::Nomad;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;
use crate::timed::{ECHO, TRUE, Timed, Times, WARM_UP, breakdown};

const LEAST_SPEED_UP: f64 = 10.0;
/// By percentile.
const MOST_ADDED_MS: [(f64, f64); 2] = [(50.0, 2.0), (99.0, 6.0)];
const MOST_ADDED_BY_CLI_MS: f64 = 8.0;

#[derive(clap::Args)]
pub struct Args {
    /// Of each figure
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    #[arg(long, default_value_t = 3)]
    schedulers: u8,
    #[command(flatten)]
    driver: Driver,
}

struct Round {
    api: Timed,
    cli: Times,
    true_by_api: Timed,
    true_by_cli: Times,
    by_hand: by_hand::Sample,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let (rounds, name) = (take_rounds(args)?, format!("start/{}", args.driver.name()));
    let of = |time: fn(&Round) -> _| Samples::from_iter(rounds.iter().map(time));
    let (api, cli) = (of(|one| one.api.times.first_output), of(|one| one.cli.first_output));
    let (by_hand, straight) = (of(|one| one.by_hand.from_snapshot), of(|one| one.by_hand.straight));

    let mut measures = Vec::new();
    for (percent, most_added) in MOST_ADDED_MS {
        let compare = |what: &str, own: &Samples, baseline: f64| {
            Measure::percentile(&format!("{name}/{what}"), own, percent).against(baseline)
        };
        let (by_hand, straight) = (by_hand.percentile_ms(percent), straight.percentile_ms(percent));
        measures.extend([
            compare("api/vs-by-hand", &api, by_hand).at_most(by_hand / LEAST_SPEED_UP),
            compare("cli/vs-by-hand", &cli, by_hand),
            compare("api/vs-running-vm", &api, straight).at_most(straight + most_added),
        ]);
    }
    let connected = of(|one| one.true_by_api.times.whole).percentile_ms(50.0);
    let whole = of(|one| one.true_by_cli.whole);
    let whole = Measure::percentile(&format!("{name}/cli-true/vs-open-connection"), &whole, 50.0);
    measures.push(whole.against(connected).at_most(connected + MOST_ADDED_BY_CLI_MS));

    // The result's way back counts too, since the caller can't see the process begin.
    let own = of(|one| one.api.times.whole.saturating_sub(one.api.running()));
    let own = Measure::percentile(&format!("{name}/to-process/vs-nomad"), &own, 50.0);
    measures.push(match crate::block_on(Nomad::time_starts(args.samples))? {
        Some(nomad) => {
            let nomad = nomad.percentile_ms(50.0);
            own.against(nomad).at_most(nomad / LEAST_SPEED_UP)
        }
        None => own,
    });
    measures.extend(breakdown(&format!("{name}/api"), rounds.iter().map(|one| &one.api)));
    let lines = [("api", &api), ("cli", &cli), ("by-hand", &by_hand), ("running-vm", &straight)];
    measures.extend(lines.map(|(what, all)| Measure::slowest(&format!("{name}/{what}"), all)));
    Ok(measures)
}

fn take_rounds(args: &Args) -> Result<Vec<Round>> {
    let dev = Dev::start(args.driver, &[&format!("--schedulers={}", args.schedulers)])?;
    let mut by_hand = ByHand::start(args.driver)?;
    crate::block_on(async {
        let (client, spec, mut rounds) = (Client::new(&dev.config)?, Spec::default(), Vec::new());
        for _ in 0..usize::from(args.samples) + WARM_UP {
            let round = Round {
                api: when_warm(&client, ECHO.through_api(&client, &spec)).await?,
                cli: when_warm(&client, ECHO.through_cli(&dev.config)).await?,
                true_by_api: when_warm(&client, TRUE.through_api(&client, &spec)).await?,
                true_by_cli: when_warm(&client, TRUE.through_cli(&dev.config)).await?,
                by_hand: when_warm(&client, async { by_hand.sample() }).await?,
            };
            ensure!(round.api.result.warm && round.true_by_api.result.warm, "a start was cold");
            rounds.push(round);
        }
        Ok(rounds.split_off(WARM_UP))
    })
}

async fn when_warm<T>(client: &Client, sample: impl Future<Output = Result<T>>) -> Result<T> {
    until_warm(client, USUAL_POOL).await?;
    sample.await
}
