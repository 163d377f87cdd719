//! Figures, and how they are reported.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::samples::Samples;

#[derive(Deserialize, Serialize)]
pub struct Measure {
    /// It ends with its unit.
    pub measure: String,
    value: f64,
    baseline: Option<f64>,
    /// A bound on the value.
    target: Option<f64>,
    met: Option<bool>,
    /// Of a latency: pairs of a percentile and its milliseconds, up to the slowest sample.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub distribution: Vec<(f64, f64)>,
}

impl Measure {
    pub fn new(measure: impl Into<String>, value: f64) -> Self {
        let (measure, distribution) = (measure.into(), Vec::new());
        Self { measure, value, baseline: None, target: None, met: None, distribution }
    }

    pub fn percentile(name: &str, samples: &Samples, percent: f64) -> Self {
        Self::new(format!("{name}/p{percent}_ms"), samples.percentile_ms(percent))
    }

    /// The slowest sample, with all the others for a plot.
    pub fn slowest(name: &str, samples: &Samples) -> Self {
        let slowest = Self::new(format!("{name}/max_ms"), samples.percentile_ms(100.0));
        Self { distribution: samples.distribution(), ..slowest }
    }

    pub fn under(self, prefix: &str) -> Self {
        Self { measure: format!("{prefix}/{}", self.measure), ..self }
    }

    pub fn is_missed(&self) -> bool {
        self.met == Some(false)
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
    for Measure { measure, value, baseline, target, met, .. } in measures {
        let [baseline, target] = [baseline, target]
            .map(|figure| figure.map_or("-".into(), |figure| format!("{figure:.1}")));
        let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
        println!("{measure:width$} {value:>10.1} {baseline:>10} {target:>10}  {verdict}");
    }
    Ok(())
}
