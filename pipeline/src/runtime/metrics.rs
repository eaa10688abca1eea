//! What a stage counts. Everything here is touched once a batch, never once a record.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;
use tallygrid_proto::v1::{Distribution, StageStats};
use tokio::time::Instant;

/// Crashes older than the latest this many are in the total only.
const REMEMBERED_CRASHES: usize = 100_000;
const SIGNIFICANT_DIGITS: u8 = 2;

pub struct Metrics {
    messages_in: u64,
    messages_out: u64,
    batch_sizes: Histogram<u64>,
    batch_micros: Histogram<u64>,
    dead_letters: u64,
    crashes: u64,
    crash_times: VecDeque<Instant>,
}

impl Default for Metrics {
    fn default() -> Self {
        let histogram = || Histogram::new(SIGNIFICANT_DIGITS).expect("up to five digits are allowed");
        Self {
            messages_in: 0,
            messages_out: 0,
            batch_sizes: histogram(),
            batch_micros: histogram(),
            dead_letters: 0,
            crashes: 0,
            crash_times: VecDeque::new(),
        }
    }
}

impl Metrics {
    pub fn batch(&mut self, messages_in: usize, messages_out: usize, took: Duration) {
        self.messages_in += messages_in as u64;
        self.messages_out += messages_out as u64;
        // The histograms grow to fit any value.
        let _ = self.batch_sizes.record(messages_in as u64);
        let _ = self.batch_micros.record(took.as_micros() as u64);
    }

    pub fn crash(&mut self) {
        self.crashes += 1;
        if self.crash_times.len() == REMEMBERED_CRASHES {
            self.crash_times.pop_front();
        }
        self.crash_times.push_back(Instant::now());
    }

    /// Returns the total before and after.
    pub fn add_dead_letters(&mut self, count: usize) -> (u64, u64) {
        let before = self.dead_letters;
        self.dead_letters += count as u64;
        (before, self.dead_letters)
    }

    /// The figures that are kept here, with the crashes of the last `window`.
    pub fn stats(&self, window: Duration) -> StageStats {
        let old_crashes = self.crash_times.partition_point(|time| time.elapsed() > window);
        StageStats {
            messages_in: self.messages_in,
            messages_out: self.messages_out,
            batches: self.batch_sizes.len(),
            batch_size: Some(distribution(&self.batch_sizes, 1.0)),
            execution_seconds: Some(distribution(&self.batch_micros, 1e6)),
            crashes: self.crashes,
            recent_crashes: (self.crash_times.len() - old_crashes) as u64,
            dead_letters: self.dead_letters,
            ..StageStats::default()
        }
    }
}

fn distribution(histogram: &Histogram<u64>, per_unit: f64) -> Distribution {
    let at = |quantile| histogram.value_at_quantile(quantile) as f64 / per_unit;
    Distribution { mean: histogram.mean() / per_unit, p75: at(0.75), p90: at(0.9), p95: at(0.95), p99: at(0.99) }
}
