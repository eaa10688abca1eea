use std::time::Duration;

use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// Going this long without a failure starts the pauses again from the shortest.
const GOOD_SPELL: Duration = Duration::from_secs(3);

/// Pauses that double while failures follow each other closely.
#[derive(Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    /// The last pause, and when it ended.
    last: Option<(Duration, Instant)>,
}

impl Default for Backoff {
    fn default() -> Self {
        Self::between(FIRST_PAUSE, LONGEST_PAUSE)
    }
}

impl Backoff {
    pub fn between(first: Duration, longest: Duration) -> Self {
        Self { first, longest, last: None }
    }

    /// Waits after a failure.
    pub async fn pause(&mut self) {
        let pause = match self.last {
            Some((pause, ended)) if ended.elapsed() < GOOD_SPELL => self.longest.min(pause * 2),
            _ => self.first,
        };
        // Tasks that failed together should not return together.
        sleep(pause.mul_f32(0.75 + fastrand::f32() / 4.0)).await;
        self.last = Some((pause, Instant::now()));
    }
}
