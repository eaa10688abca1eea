//! An open loop: batches fall due at a stated rate, whether or not earlier ones have been answered.
//!
//! Each caller has a commit stream on a connection of its own. A batch that falls due while its stream takes nothing,
//! because the node holds it back or has refused it, is dropped unsent. None is sent twice.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::try_join_all;
use tallygrid_proto::EncodedBatches;
use tallygrid_proto::v1::{CommitStreamResponse, Reason};
use tokio::time::{MissedTickBehavior, interval, sleep};
use tonic::{Code, Status};

use super::unary::Stub;
use super::{Run, milliseconds};
use crate::Global;
use crate::output::Cell;

const TICK: Duration = Duration::from_millis(10);
/// What falls due beyond this in one tick is dropped unsent.
const MESSAGE_BATCHES: u64 = 1024;

#[derive(Default)]
pub struct Tally {
    pub committed: u64,
    refused: u64,
    /// Answered with an error that leaves the batch in doubt.
    pub unknown: u64,
}

pub async fn drive(run: &Run, stubs: Vec<Stub>, per_second: u32) -> anyhow::Result<Tally> {
    let (tally, each_per_second) = (RefCell::default(), f64::from(per_second) / stubs.len() as f64);
    run.started.set(Instant::now());
    let callers =
        stubs.into_iter().map(|stub| Caller { run, tally: &tally, stub, per_second: each_per_second, past: 0 });
    try_join_all(callers.map(Caller::offer)).await?;
    Ok(tally.into_inner())
}

pub fn report(run: &Run, tally: &Tally, offered: u32, global: &Global) -> anyhow::Result<()> {
    let (seconds, sent) = (run.started.get().elapsed().as_secs_f64(), run.turns.get() as u64);
    let latency = |quantile| milliseconds(&run.microseconds.borrow(), quantile);
    let columns = [
        "per_second",
        "p50_ms",
        "p99_ms",
        "offered_per_second",
        "committed",
        "refused",
        "unknown",
        "unsent",
        "seconds",
    ];
    let mut rows = global.rows(&columns);
    rows.write([
        Cell::number(format!("{:.0}", tally.committed as f64 / seconds)),
        latency(0.5),
        latency(0.99),
        offered.into(),
        tally.committed.into(),
        tally.refused.into(),
        tally.unknown.into(),
        (u64::from(offered) * run.duration.as_secs()).saturating_sub(sent).into(),
        Cell::number(format!("{seconds:.2}")),
    ])?;
    rows.finish()
}

struct Caller<'a> {
    run: &'a Run,
    tally: &'a RefCell<Tally>,
    stub: Stub,
    per_second: f64,
    /// The batches that have fallen due.
    past: u64,
}

impl Caller<'_> {
    fn is_over(&self) -> bool {
        self.run.started.get().elapsed() >= self.run.duration
    }

    async fn offer(mut self) -> anyhow::Result<()> {
        while !self.is_over() {
            let mut unanswered = VecDeque::new();
            let Err(status) = self.stream(&mut unanswered).await else { break };
            let pause = Reason::of(&status).retry_after().ok_or(status)?;
            // A node that refuses a stream first answers every message that it took.
            self.tally.borrow_mut().refused += unanswered.iter().map(|(_, count)| count).sum::<u64>();
            sleep(pause).await;
            self.fall_due();
        }
        Ok(())
    }

    /// Offers batches on one stream, until the time is up and all are answered.
    async fn stream(&mut self, unanswered: &mut VecDeque<(Instant, u64)>) -> Result<(), Status> {
        let (requests, mut outgoing) = tokio::sync::mpsc::channel(1);
        let outgoing = futures::stream::poll_fn(move |context| outgoing.poll_recv(context));
        let mut responses = self.stub.grid.commit_stream(outgoing).await?.into_inner();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_over() || !unanswered.is_empty() {
            tokio::select! {
                biased;
                response = responses.next() => match response.transpose()?.zip(unanswered.pop_front()) {
                    Some((response, (sent, _))) => self.count(&response, sent.elapsed()),
                    None => return Err(Status::internal("the node's answers do not match the messages")),
                },
                _ = ticks.tick() => {
                    let count = self.fall_due().min(MESSAGE_BATCHES);
                    if let (Ok(place), 1..) = (requests.try_reserve(), count) {
                        place.send(self.message(count));
                        unanswered.push_back((Instant::now(), count));
                    }
                }
            }
        }
        Ok(())
    }

    /// How many batches have fallen due since this was last asked.
    fn fall_due(&mut self) -> u64 {
        let due = (self.run.started.get().elapsed().min(self.run.duration).as_secs_f64() * self.per_second) as u64;
        due - std::mem::replace(&mut self.past, due)
    }

    fn message(&mut self, count: u64) -> EncodedBatches {
        let Run { workload, turns, .. } = self.run;
        let batches = (0..count).map(|_| self.stub.request(workload.batch(turns.replace(turns.get() + 1))).into());
        EncodedBatches { batches: batches.collect() }
    }

    fn count(&self, response: &CommitStreamResponse, waited: Duration) {
        let tally = &mut *self.tally.borrow_mut();
        let before = tally.committed;
        for outcome in &response.outcomes {
            match outcome.code.into() {
                Code::Ok => tally.committed += 1,
                Code::ResourceExhausted => tally.refused += 1,
                _ => tally.unknown += 1,
            }
        }
        // It fails only for a time that no run lasts.
        let _ = self.run.microseconds.borrow_mut().record_n(waited.as_micros() as u64, tally.committed - before);
    }
}
