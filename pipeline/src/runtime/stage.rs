//! A named step of a pipeline: its supervised tasks, the partitions that it owns, and its figures.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use futures::future::join_all;
use parking_lot::Mutex;
use tallygrid_proto::v1::StageStats;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::coordinator::View;
use super::metrics::Metrics;
use super::pull::Position;
use super::{Backoff, Process, Restore};

#[derive(Clone)]
pub struct Stage(pub(super) Arc<State>);

pub(super) struct State {
    pub name: String,
    pub process: Arc<Process>,
    pub metrics: Mutex<Metrics>,
    pub queue_depth: Arc<AtomicUsize>,
    pub pool_size: AtomicUsize,
    pub positions: Mutex<Vec<Weak<Position>>>,
    /// The latest failure of something that a task is still waiting for.
    waiting: Mutex<Weak<String>>,
}

impl Stage {
    pub(super) fn new(name: &str, process: Arc<Process>) -> Self {
        Self(Arc::new(State {
            name: name.into(),
            process,
            metrics: Mutex::default(),
            queue_depth: Arc::default(),
            pool_size: AtomicUsize::default(),
            positions: Mutex::default(),
            waiting: Mutex::default(),
        }))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Runs a task until it returns `Ok` or the process stops. After an error or a panic it is started afresh, with
    /// back-off.
    pub fn supervise<F>(&self, start: impl FnMut() -> F + Send + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let stage = self.clone();
        self.spawn(async move { stage.keep_running(start).await });
    }

    /// As [`Stage::supervise`], for a task that works on the grid's data: it is dropped while a restore is under way,
    /// and started afresh after it. So are the tasks of [`Stage::own`] and [`Stage::own_partitions`].
    pub fn supervise_between_restores<F>(&self, start: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let stage = self.clone();
        self.spawn(async move { stage.run_while(|_| true, start).await });
    }

    /// Shares the grid's partitions among the processes that call this for a stage of the same name, and supervises
    /// `start(partition)` for each that is ours. The task is dropped when its partition moves.
    pub fn own_partitions<F>(&self, start: impl Fn(u32) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (stage, start) = (self.clone(), Arc::new(start));
        self.supervise(move || {
            let (stage, start) = (stage.clone(), start.clone());
            async move {
                let mut tasks = JoinSet::new();
                for partition in 0..stage.0.process.grid.status().await?.partitions {
                    let (stage, start) = (stage.clone(), start.clone());
                    let task = async move { stage.while_owner(stage.name(), partition, || start(partition)).await };
                    tasks.spawn(task.instrument(tracing::info_span!("owner", partition)));
                }
                tasks.join_all().await;
                Ok(())
            }
        });
    }

    /// Supervises `start()` in just one of the processes that name the same `work`.
    pub fn own<F>(&self, work: String, start: impl Fn() -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let stage = self.clone();
        self.spawn(async move { stage.while_owner(&work, 0, start).await });
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = task.instrument(tracing::info_span!(parent: None, "stage", name = self.name()));
        self.0.process.tasks.spawn(self.0.process.stop.clone().run_until_cancelled_owned(task));
    }

    /// Supervises `start()` whenever this process owns the partition, and never returns.
    async fn while_owner<F>(&self, work: &str, partition: u32, start: impl Fn() -> F)
    where
        F: Future<Output = Result<()>>,
    {
        let coordinator = &self.0.process.coordinator;
        coordinator.share_in(work);
        self.run_while(|view| view.peers.owns(coordinator.instance(), work, partition), start).await;
    }

    /// Supervises `start()` whenever it is wanted and no restore is under way, and never returns.
    async fn run_while<F>(&self, is_wanted: impl Fn(&View) -> bool, start: impl Fn() -> F)
    where
        F: Future<Output = Result<()>>,
    {
        loop {
            let restore = self.until(|view| is_wanted(view) && !view.is_restoring()).await;
            tracing::debug!("took the work");
            tokio::select! {
                biased;
                _ = self.until(|view| !is_wanted(view) || view.restore != restore) => tracing::debug!("gave up the work"),
                () = self.keep_running(&start).then(|()| std::future::pending()) => {}
            }
        }
    }

    /// Does the work for one batch of `messages` once the stage is not paused, and records its size and time. They count
    /// as passed on if it succeeds.
    pub async fn measure<T, E>(&self, messages: usize, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        if self.is_paused() {
            self.unpaused().await;
        }
        let started = Instant::now();
        let result = work.await;
        self.record(messages, if result.is_ok() { messages } else { 0 }, started.elapsed());
        result
    }

    /// Records one batch, where [`Stage::measure`] does not fit.
    pub fn record(&self, messages_in: usize, messages_out: usize, took: Duration) {
        self.0.metrics.lock().batch(messages_in, messages_out, took);
    }

    /// Repeats a call to something outside, such as a database, with back-off until it succeeds. Meanwhile the stage
    /// shows as waiting, and takes no more input.
    pub async fn patiently<T, F: Future<Output = Result<T>>>(&self, mut call: impl FnMut() -> F) -> T {
        let mut backoff = Backoff::default();
        let mut last_cause: Option<Arc<String>> = None;
        loop {
            let cause = match call().await {
                Ok(answer) => {
                    last_cause.inspect(|_| tracing::info!("resuming"));
                    return answer;
                }
                Err(error) => Arc::new(format!("{error:#}")),
            };
            if last_cause.as_ref() != Some(&cause) {
                tracing::warn!("waiting: {cause}");
            }
            *self.0.waiting.lock() = Arc::downgrade(&cause);
            last_cause = Some(cause);
            backoff.pause().await;
        }
    }

    pub(super) async fn stats(&self, window: Duration) -> StageStats {
        let positions: Vec<_> = self.0.positions.lock().iter().filter_map(Weak::upgrade).collect();
        let lag = join_all(positions.iter().map(|position| position.lag())).await.into_iter().sum();
        let counted = self.0.metrics.lock().stats(window);
        StageStats {
            stage: self.name().into(),
            paused: self.is_paused(),
            waiting: self.0.waiting.lock().upgrade().map(|cause| cause.to_string()).unwrap_or_default(),
            lag,
            queue_depth: self.0.queue_depth.load(Relaxed) as u64,
            pool_size: self.0.pool_size.load(Relaxed) as u64,
            ..counted
        }
    }

    /// Returns once the stage is not paused.
    pub async fn unpaused(&self) {
        self.until(|view| !view.paused.contains(self.name())).await;
    }

    pub fn is_paused(&self) -> bool {
        self.0.process.coordinator.view.borrow().as_ref().is_some_and(|view| view.paused.contains(self.name()))
    }

    /// Returns the latest restore, as of the view for which the condition holds.
    async fn until(&self, holds: impl Fn(&View) -> bool) -> Option<Restore> {
        let mut views = self.0.process.coordinator.view.subscribe();
        // It cannot fail: `self` keeps the sender alive.
        views.wait_for(|view| view.as_ref().is_some_and(&holds)).await.ok()?.as_ref()?.restore
    }

    async fn keep_running<F: Future<Output = Result<()>>>(&self, mut start: impl FnMut() -> F) {
        let mut backoff = Backoff::default();
        loop {
            let outcome = AssertUnwindSafe(async { start().await }).catch_unwind().await;
            let Err(error) = outcome.unwrap_or_else(|panic| Err(panic_error(&*panic))) else { return };
            if self.0.process.stop.is_cancelled() {
                return;
            }
            self.0.metrics.lock().crash();
            tracing::warn!("restarting after an error: {error:#}");
            backoff.pause().await;
        }
    }
}

pub(super) fn panic_error(panic: &(dyn Any + Send)) -> anyhow::Error {
    let message = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    anyhow!("panicked: {}", message.unwrap_or("no message"))
}
