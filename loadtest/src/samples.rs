//! Latencies, in an HDR histogram that drops none, however slow.

use std::time::Duration;

use hdrhistogram::Histogram;

const DIGITS: u8 = 3;
const POINTS_PER_HALVING: u32 = 4;

pub struct Samples(Histogram<u64>);

impl Default for Samples {
    fn default() -> Self {
        Self(Histogram::new(DIGITS).expect("it allows up to five digits"))
    }
}

impl Samples {
    pub fn add(&mut self, time: Duration) {
        let nanos = time.as_nanos().try_into().expect("no run lasts for centuries");
        self.0.record(nanos).expect("the histogram grows");
    }

    /// By nearest rank.
    pub fn percentile_ms(&self, percent: f64) -> f64 {
        assert!(!self.0.is_empty(), "there is no sample");
        self.0.value_at_percentile(percent) as f64 / 1e6
    }

    pub fn distribution(&self) -> Vec<(f64, f64)> {
        let steps = self.0.iter_quantiles(POINTS_PER_HALVING);
        steps
            .map(|step| {
                (step.quantile_iterated_to() * 100.0, step.value_iterated_to() as f64 / 1e6)
            })
            .collect()
    }
}

impl Extend<Duration> for Samples {
    fn extend<T: IntoIterator<Item = Duration>>(&mut self, times: T) {
        times.into_iter().for_each(|time| self.add(time));
    }
}

impl FromIterator<Duration> for Samples {
    fn from_iter<T: IntoIterator<Item = Duration>>(times: T) -> Self {
        let mut samples = Self::default();
        samples.extend(times);
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_sample_among_many_stays_in_the_tail() {
        let mut samples = Samples::from_iter(vec![Duration::from_millis(2); 99_999]);
        samples.add(Duration::from_secs(7200));
        let is_near = |value: f64, expected: f64| (value / expected - 1.0).abs() < 0.001;
        assert!(is_near(samples.percentile_ms(99.9), 2.0));
        assert!(is_near(samples.percentile_ms(100.0), 7_200_000.0));
        assert_eq!(samples.distribution().pop(), Some((100.0, samples.percentile_ms(100.0))));
    }
}
