//! A named step of a pipeline: its supervised tasks, the partitions that it owns, and its figures.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::Instrument;

use super::coordinator::View;
use super::metrics::Metrics;
use super::pull::Position;
use super::{Backoff, Process};

#[derive(Clone)]
pub struct Stage(pub(super) Arc<State>);

pub(super) struct State {
    pub name: String,
    pub process: Arc<Process>,
    pub metrics: Mutex<Metrics>,
    pub queue_depth: Arc<AtomicUsize>,
    pub positions: Mutex<Vec<Weak<Position>>>,
}

impl Stage {
    pub(super) fn new(name: &str, process: Arc<Process>) -> Self {
        Self(Arc::new(State {
            name: name.into(),
            process,
            metrics: Mutex::default(),
            queue_depth: Arc::default(),
            positions: Mutex::default(),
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
        let (stage, process) = (self.clone(), &self.0.process);
        let task = async move { stage.keep_running(start).await };
        let task = task.instrument(tracing::info_span!(parent: None, "stage", name = self.name()));
        process.tasks.spawn(process.stop.clone().run_until_cancelled_owned(task));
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
                    let task = async move { stage.while_owner(partition, || start(partition)).await };
                    tasks.spawn(task.instrument(tracing::info_span!("owner", partition)));
                }
                tasks.join_all().await;
                Ok(())
            }
        });
    }

    /// Supervises `start()` whenever this process owns the partition, and never returns.
    pub async fn while_owner<F>(&self, partition: u32, start: impl Fn() -> F)
    where
        F: Future<Output = Result<()>>,
    {
        let coordinator = &self.0.process.coordinator;
        coordinator.share_in(self.name());
        let owns = |view: &View| view.peers.owns(coordinator.instance(), self.name(), partition);
        loop {
            self.until(owns).await;
            tracing::debug!("took the partition");
            tokio::select! {
                () = self.until(|view| !owns(view)) => tracing::debug!("gave up the partition"),
                () = self.keep_running(&start).then(|()| std::future::pending()) => {}
            }
        }
    }

    /// Does the work for one batch of `messages`, and records its size and time. They count as passed on if it succeeds.
    pub async fn measure<T, E>(&self, messages: usize, work: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let started = Instant::now();
        let result = work.await;
        self.record(messages, if result.is_ok() { messages } else { 0 }, started.elapsed());
        result
    }

    /// Records one batch, where [`Stage::measure`] does not fit.
    pub fn record(&self, messages_in: usize, messages_out: usize, took: Duration) {
        self.0.metrics.lock().batch(messages_in, messages_out, took);
    }

    /// Returns once the stage is not paused. [`Pull`](super::Pull) calls it; a stage with another input does so itself.
    pub async fn unpaused(&self) {
        self.until(|view| !view.paused.contains(self.name())).await;
    }

    pub fn is_paused(&self) -> bool {
        self.0.process.coordinator.view.borrow().as_ref().is_some_and(|view| view.paused.contains(self.name()))
    }

    async fn until(&self, holds: impl Fn(&View) -> bool) {
        let mut views = self.0.process.coordinator.view.subscribe();
        // It cannot fail: `self` keeps the sender alive.
        let _ = views.wait_for(|view| view.as_ref().is_some_and(&holds)).await;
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
