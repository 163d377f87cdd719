//! What a policy adds to a start.

use std::time::Duration;

use anyhow::{Result, ensure};
use mayfly_client::Client;
use mayfly_proto::types::{Egress, Spec};

use crate::dev::Dev;
use crate::measure::Measure;
use crate::pools::{USUAL_POOL, until_warm};
use crate::samples::Samples;
use crate::timed::TRUE;

const MOST_ADDED_US: f64 = 200.0;

/// It compares the fleet's own figures, from admission to the process running. The time to the first
/// output would add the command's run in the guest, which varies by far more than the target.
pub async fn overhead(dev: &Dev, allow: &[String], starts: u16) -> Result<Measure> {
    let client = Client::new(&dev.config)?;
    let policies = [Some(Egress { allow: allow.into(), ..Egress::default() }), None];
    let mut samples: [Samples; 2] = Default::default();
    for round in 0..usize::from(starts) {
        // Neither always gets the VM that has waited longer.
        for which in [round % 2, 1 - round % 2] {
            until_warm(&client, USUAL_POOL).await?;
            let spec = Spec { egress: policies[which].clone(), ..Spec::default() };
            let result = TRUE.through_api(&client, &spec).await?.result;
            ensure!(result.warm, "a start was cold");
            samples[which].add(Duration::from_micros(result.queue_us + result.start_us));
        }
    }
    let [with, without] = samples.map(|samples| samples.percentile_ms(50.0) * 1000.0);
    let measure = Measure::new("egress/admission-to-process/p50_us", with);
    Ok(measure.against(without).at_most(without + MOST_ADDED_US))
}
