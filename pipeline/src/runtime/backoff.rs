use std::time::Duration;

use tokio::time::{Instant, sleep};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Pauses that double while failures follow each other closely.
#[derive(Debug, Default)]
pub struct Backoff {
    /// The last pause, and when it ended.
    last: Option<(Duration, Instant)>,
}

impl Backoff {
    /// Waits after a failure. One that follows a good spell starts again from the shortest pause.
    pub async fn pause(&mut self) {
        let pause = match self.last {
            Some((pause, ended)) if ended.elapsed() < LONGEST_PAUSE.min(pause * 10) => LONGEST_PAUSE.min(pause * 2),
            _ => FIRST_PAUSE,
        };
        // Tasks that failed together should not return together.
        sleep(pause.mul_f32(0.75 + fastrand::f32() / 4.0)).await;
        self.last = Some((pause, Instant::now()));
    }
}
