//! A start that finds the pool empty, against the same start by hand.

use anyhow::{Result, ensure};
use mayfly_client::Client;
use mayfly_proto::types::Spec;

use crate::by_hand::ByHand;
use crate::dev::{Dev, Driver};
use crate::measure::Measure;
use crate::pools::until_warm;
use crate::samples::Samples;
use crate::timed::{ECHO, WARM_UP, breakdown};

const LEAST_SPEED_UP: f64 = 1.5;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    #[command(flatten)]
    driver: Driver,
}

pub fn run(args: &Args) -> Result<Vec<Measure>> {
    let mut by_hand = ByHand::start(args.driver)?;
    let (mut misses, mut samples) = (Vec::new(), Vec::new());
    crate::block_on(async {
        for _ in 0..args.samples {
            // A miss grows the pool, so each has a new fleet.
            let dev = Dev::start(args.driver, &["--pool=1"])?;
            let client = Client::new(&dev.config)?;
            // The baseline's process, too, has been at work before.
            for _ in 0..WARM_UP {
                until_warm(&client, 1).await?;
                ECHO.through_api(&client, &Spec::default()).await?;
            }
            until_warm(&client, 1).await?;
            samples.push(by_hand.sample()?);
            until_warm(&client, 1).await?;
            // It takes the one warm VM, and leaves it idle.
            client.create_sandbox(Spec::default(), None, None).await?;
            let missed = ECHO.through_api(&client, &Spec::default()).await?;
            ensure!(!missed.result.warm, "the pool was refilled before the start");
            misses.push(missed);
        }
        Ok(())
    })?;
    let own = Samples::from_iter(misses.iter().map(|missed| missed.times.first_output));
    let baseline = Samples::from_iter(samples.iter().map(|sample| sample.from_snapshot));
    let vmm_start = Samples::from_iter(samples.iter().map(|sample| sample.vmm_start));
    let (name, by_hand) = (format!("miss/{}", args.driver.name()), baseline.percentile_ms(50.0));
    let median = Measure::percentile(&format!("{name}/api/vs-by-hand"), &own, 50.0);
    let mut measures = vec![
        median.against(by_hand).at_most(by_hand / LEAST_SPEED_UP),
        Measure::slowest(&format!("{name}/api"), &own),
        Measure::slowest(&format!("{name}/by-hand"), &baseline),
        Measure::percentile(&format!("{name}/by-hand/vmm-start"), &vmm_start, 50.0),
    ];
    measures.extend(breakdown(&format!("{name}/api"), &misses));
    Ok(measures)
}
