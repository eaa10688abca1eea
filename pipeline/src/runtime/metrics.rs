//! What a stage counts. Everything here is touched once a batch, never once a record.

use std::collections::VecDeque;
use std::time::Duration;

use hdrhistogram::Histogram;
use tokio::time::Instant;

/// Crashes older than the latest this many are in the total only.
const REMEMBERED_CRASHES: usize = 100_000;
const SIGNIFICANT_DIGITS: u8 = 2;

pub struct Metrics {
    pub messages_in: u64,
    pub messages_out: u64,
    pub batch_sizes: Histogram<u64>,
    pub batch_micros: Histogram<u64>,
    pub crashes: u64,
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
}
