//! Pools of workers that grow and shrink with load, and outlive any message.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use futures::future::OptionFuture;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::Instrument;

use super::stage::panic_error;
use super::{Backoff, Receiver, Rejected, Run, Sender, Stage};

/// Jobs that may wait for a worker.
const QUEUED_JOBS: usize = 16;
/// A worker with nothing to do for this long is retired.
const IDLE_LIFE: Duration = Duration::from_secs(2);
/// Pauses before a worker restarts. They are short because the stream waits: the fault is in the message, and is gone.
const RESTART_PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(16));

/// Bounds on the number of workers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolSize {
    pub min: usize,
    pub max: usize,
}

/// Work for a pool: one input for each record of a run.
pub struct Job<I> {
    pub run: Arc<Run>,
    pub inputs: Arc<[I]>,
}

/// A finished job: one output for each record, or `None` where the record is now a dead letter.
pub struct Done<O> {
    pub run: Arc<Run>,
    pub outputs: Vec<Option<O>>,
}

/// Workers that each run a copy of one function. The pool takes jobs only while [`Pool::next`] is awaited, and its
/// workers end when it is dropped.
pub struct Pool<I, O, W> {
    stage: Stage,
    size: PoolSize,
    jobs: Option<Receiver<Job<I>>>,
    original: W,
    /// Each with the time of its last job, the longest idle first.
    idle: Vec<(W, Instant)>,
    busy: JoinSet<Result<(W, Done<O>)>>,
    reported_workers: usize,
}

impl Stage {
    /// A pool, and the queue that feeds it. A record for which `worker` fails or panics becomes a dead letter. After a
    /// panic a fresh copy of `worker` takes up the rest of the job.
    pub fn pool<I, O, W>(&self, size: PoolSize, worker: W) -> (Sender<Job<I>>, Pool<I, O, W>)
    where
        W: FnMut(&I) -> Result<O> + Clone,
    {
        let (sender, jobs) = self.queue(QUEUED_JOBS);
        let idle = vec![(worker.clone(), Instant::now()); size.min];
        let (stage, jobs, busy) = (self.clone(), Some(jobs), JoinSet::new());
        (sender, Pool { stage, size, jobs, original: worker, idle, busy, reported_workers: 0 })
    }
}

impl<I> Sender<Job<I>> {
    pub async fn submit(&self, run: Arc<Run>, inputs: Arc<[I]>) -> Result<()> {
        assert_eq!(run.records.len(), inputs.len(), "a job has one input for each record");
        let messages = inputs.len();
        self.send(Job { run, inputs }, messages).await
    }
}

impl<I, O, W> Pool<I, O, W>
where
    I: Send + Sync + 'static,
    O: Send + 'static,
    W: FnMut(&I) -> Result<O> + Clone + Send + 'static,
{
    /// The next job to finish, which need not be the oldest. Its dead letters are already stored. Safe to cancel.
    pub async fn next(&mut self) -> Result<Done<O>> {
        loop {
            let workers = self.idle.len() + self.busy.len();
            self.report(workers);
            let retirement = self.idle.first().filter(|_| workers > self.size.min).map(|(_, since)| *since + IDLE_LIFE);
            let jobs = self.jobs.as_mut().filter(|_| self.busy.len() < self.size.max);
            tokio::select! {
                biased;
                Some(finished) = self.busy.join_next() => {
                    let (worker, done) = finished??;
                    self.idle.push((worker, Instant::now()));
                    return Ok(done);
                }
                Some(job) = OptionFuture::from(jobs.map(Receiver::next)) => match job {
                    Some(job) => self.start(job),
                    None => self.jobs = None,
                },
                Some(()) = OptionFuture::from(retirement.map(sleep_until)) => drop(self.idle.remove(0)),
                else => anyhow::bail!("the stage before {} has stopped", self.stage.name()),
            }
        }
    }

    fn start(&mut self, job: Job<I>) {
        // The most recently used worker goes first, so that those not needed stay idle and are retired.
        let worker = self.idle.pop().map_or_else(|| self.original.clone(), |(worker, _)| worker);
        let span = tracing::info_span!(parent: &job.run.span, "worker", stage = self.stage.name());
        self.busy.spawn(work(self.stage.clone(), worker, self.original.clone(), job).instrument(span));
    }
}

impl<I, O, W> Pool<I, O, W> {
    fn report(&mut self, workers: usize) {
        let change = workers.wrapping_sub(std::mem::replace(&mut self.reported_workers, workers));
        self.stage.0.pool_size.fetch_add(change, Relaxed);
    }
}

impl<I, O, W> Drop for Pool<I, O, W> {
    fn drop(&mut self) {
        self.report(0);
    }
}

async fn work<I, O, W>(stage: Stage, mut worker: W, original: W, job: Job<I>) -> Result<(W, Done<O>)>
where
    W: FnMut(&I) -> Result<O> + Clone,
{
    stage.unpaused().await;
    let started = Instant::now();
    let Job { run, inputs } = job;
    let (mut outputs, mut rejected) = (Vec::with_capacity(inputs.len()), Vec::new());
    // Set while crashes follow each other with no good message between. The first restart is immediate.
    let mut backoff: Option<Backoff> = None;
    for at in 0..inputs.len() {
        let cause = match catch_unwind(AssertUnwindSafe(|| worker(&inputs[at]))).map_err(|panic| panic_error(&*panic)) {
            Ok(Ok(output)) => {
                outputs.push(Some(output));
                backoff = None;
                continue;
            }
            Ok(Err(refusal)) => refusal,
            Err(crash) => {
                stage.0.metrics.lock().crash();
                match &mut backoff {
                    Some(backoff) => backoff.pause().await,
                    None => backoff = Some(Backoff::between(RESTART_PAUSES.0, RESTART_PAUSES.1)),
                }
                worker = original.clone();
                crash
            }
        };
        outputs.push(None);
        rejected.push(Rejected { offset: run.offset + at as u64, record: run.records[at].clone(), cause });
    }
    stage.record(inputs.len(), inputs.len() - rejected.len(), started.elapsed());
    stage.dead_letters(run.partition, &rejected).await?;
    Ok((worker, Done { run, outputs }))
}
