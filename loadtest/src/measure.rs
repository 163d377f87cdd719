//! Figures, and how they are reported.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct Measure {
    /// It ends with its unit.
    measure: String,
    value: f64,
    baseline: Option<f64>,
    /// A bound on the value.
    target: Option<f64>,
    met: Option<bool>,
}

impl Measure {
    pub fn new(measure: impl Into<String>, value: f64) -> Self {
        Self { measure: measure.into(), value, baseline: None, target: None, met: None }
    }

    pub fn against(self, baseline: f64) -> Self {
        Self { baseline: Some(baseline), ..self }
    }

    pub fn at_least(self, target: f64) -> Self {
        Self { target: Some(target), met: Some(self.value >= target), ..self }
    }

    pub fn at_most(self, target: f64) -> Self {
        Self { target: Some(target), met: Some(self.value <= target), ..self }
    }
}

pub fn print(measures: &[Measure], json: bool) -> Result<()> {
    if json {
        println!("{}", serde_json::to_string_pretty(measures)?);
        return Ok(());
    }
    let width = measures.iter().map(|one| one.measure.len()).max().unwrap_or(0);
    println!("{:width$} {:>10} {:>10} {:>10}", "MEASURE", "VALUE", "BASELINE", "TARGET");
    for Measure { measure, value, baseline, target, met } in measures {
        let [baseline, target] = [baseline, target]
            .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.1}")));
        let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
        println!("{measure:width$} {value:>10.1} {baseline:>10} {target:>10}  {verdict}");
    }
    Ok(())
}

#[derive(Default, Deserialize, Serialize)]
pub struct Samples(pub Vec<Duration>);

impl Samples {
    /// By nearest rank.
    pub fn percentile_ms(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort();
        sorted[(sorted.len() * percent).div_ceil(100) - 1].as_secs_f64() * 1000.0
    }
}
