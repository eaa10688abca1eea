//! Answers that all viewers share, and that are worked out again only after a rest in step with their cost.
//!
//! Nothing runs unless someone asks. A viewer who goes away does not cancel the work, so reloading the page costs nothing.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::time::{Instant, timeout};

/// Past this many questions, the one that was asked longest ago is forgotten.
const QUESTIONS: usize = 64;
/// Further ones wait their turn.
const RUNNING: usize = 2;
/// How long a viewer waits for fresh data, before being given what there is.
const VIEWER_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Pace {
    pub least_rest: Duration,
    /// The rest, as a multiple of the cost. That is the shorter of the last two runs, since one may have waited out a
    /// failover.
    pub rest_factor: u32,
    /// Stands in for the run before the first.
    pub assumed_cost: Duration,
}

pub struct Cache<Q> {
    pace: Pace,
    turns: Arc<Semaphore>,
    /// With the time at which each was last asked.
    answers: Mutex<BTreeMap<Q, (Instant, watch::Sender<Answer>)>>,
}

struct Answer {
    /// The last good data, and when it was found.
    data: Option<(Value, Instant)>,
    /// Why the last run failed.
    error: Option<String>,
    cost: Duration,
    /// When it may run again, or `None` while it runs.
    due: Option<Instant>,
}

impl<Q: Ord + Clone> Cache<Q> {
    pub fn new(pace: Pace) -> Self {
        Self { pace, turns: Arc::new(Semaphore::new(RUNNING)), answers: Mutex::default() }
    }

    /// The answer as the page takes it. `work` runs only if the last answer has rested.
    pub async fn get(&self, question: Q, work: impl Future<Output = Result<Value>> + Send + 'static) -> Value {
        let Some(answer) = self.slot(question) else {
            return json!({"error": format!("{QUESTIONS} other questions are waiting for their answers")});
        };
        if answer.send_if_modified(|answer| answer.due.take_if(|due| *due <= Instant::now()).is_some()) {
            let (answer, turns, pace) = (answer.clone(), self.turns.clone(), self.pace);
            tokio::spawn(async move {
                let _turn = turns.acquire().await;
                let started = Instant::now();
                let outcome = tokio::spawn(work).await.unwrap_or_else(|panic| Err(panic.into()));
                answer.send_modify(|answer| answer.record(outcome, started.elapsed(), Instant::now(), pace));
            });
        }
        let _ = timeout(VIEWER_WAIT, answer.subscribe().wait_for(|answer| answer.due.is_some())).await;
        answer.borrow().to_json()
    }

    fn slot(&self, question: Q) -> Option<watch::Sender<Answer>> {
        let (mut answers, now) = (self.answers.lock(), Instant::now());
        if answers.len() >= QUESTIONS && !answers.contains_key(&question) {
            let idle = answers.iter().filter(|(_, (_, answer))| answer.borrow().due.is_some());
            let oldest = idle.min_by_key(|(_, (asked, _))| *asked)?.0.clone();
            answers.remove(&oldest);
        }
        let (asked, answer) =
            answers.entry(question).or_insert_with(|| (now, watch::Sender::new(Answer::unknown(self.pace))));
        *asked = now;
        Some(answer.clone())
    }
}

impl Answer {
    fn unknown(pace: Pace) -> Self {
        Self { data: None, error: None, cost: pace.assumed_cost, due: Some(Instant::now()) }
    }

    fn record(&mut self, outcome: Result<Value>, took: Duration, now: Instant, pace: Pace) {
        let rest = match outcome {
            Ok(data) => {
                (self.data, self.error) = (Some((data, now)), None);
                took.min(std::mem::replace(&mut self.cost, took)) * pace.rest_factor
            }
            // A failure mostly waits, and the page should recover soon after the system does.
            Err(error) => {
                self.error = Some(format!("{error:#}"));
                took * pace.rest_factor.min(1)
            }
        };
        self.due = Some(now + rest.max(pace.least_rest));
    }

    fn to_json(&self) -> Value {
        json!({
            "data": self.data.as_ref().map(|(data, _)| data),
            "age_ms": self.data.as_ref().map(|(_, found)| found.elapsed().as_millis()),
            "next_ms": self.due.map(|due| due.duration_since(Instant::now()).as_millis()),
            "error": self.error,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use anyhow::anyhow;
    use futures::future::join_all;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const PACE: Pace = Pace { least_rest: HOUR, rest_factor: 100, assumed_cost: Duration::MAX };

    #[tokio::test]
    async fn viewers_share_one_run() {
        let (cache, runs) = (Cache::new(PACE), Arc::new(AtomicU32::new(0)));
        let view =
            async |runs: Arc<AtomicU32>| cache.get((), async move { Ok(runs.fetch_add(1, Relaxed).into()) }).await;
        for _ in 0..3 {
            join_all([(); 5].map(|()| view(runs.clone()))).await;
        }
        assert_eq!(runs.load(Relaxed), 1);
    }

    #[test]
    fn the_rest_follows_the_cost_but_not_one_slow_run_or_a_failure() {
        let (now, mut answer) = (Instant::now(), Answer::unknown(PACE));
        let mut hours_of_rest = |outcome, hours: u32| {
            answer.record(outcome, hours * HOUR, now, PACE);
            (answer.due.unwrap() - now).as_secs() / HOUR.as_secs()
        };
        assert_eq!(hours_of_rest(Ok(1.into()), 2), 200);
        assert_eq!(hours_of_rest(Ok(2.into()), 9), 200);
        assert_eq!(hours_of_rest(Ok(3.into()), 9), 900);
        assert_eq!(hours_of_rest(Ok(4.into()), 0), 1);
        assert_eq!(hours_of_rest(Err(anyhow!("no quorum")), 5), 5);
        let shown = answer.to_json();
        assert_eq!((&shown["data"], &shown["error"]), (&json!(4), &json!("no quorum")));
    }

    #[test]
    fn only_so_many_questions_are_kept_or_wait() {
        let cache = Cache::new(PACE);
        assert!((0..2 * QUESTIONS).all(|question| cache.slot(question).is_some()));
        assert_eq!(cache.answers.lock().len(), QUESTIONS);
        cache.answers.lock().values().for_each(|(_, answer)| answer.send_modify(|answer| answer.due = None));
        assert!(cache.slot(usize::MAX).is_none());
    }
}
