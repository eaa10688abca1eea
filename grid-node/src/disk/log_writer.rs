use std::io;
use std::sync::Arc;
use std::time::Instant;

use prometheus_client::metrics::histogram::Histogram;
use tokio::sync::{mpsc, oneshot};

use super::{Database, Edits};

/// A group whose write finds the queue full waits.
const QUEUED_WRITES: usize = 1024;

struct Write {
    edit: Box<dyn FnOnce(&mut Edits) + Send>,
    done: Box<dyn FnOnce(io::Result<()>) + Send>,
}

/// The thread that writes the log database. Writes reach the disk in the order of their calls, and all that are waiting
/// share one fsync.
#[derive(Clone)]
pub struct LogWriter {
    queue: mpsc::Sender<Write>,
}

impl LogWriter {
    pub fn spawn(database: Arc<Database>, fsync_seconds: Histogram) -> io::Result<Self> {
        let (queue, waiting) = mpsc::channel(QUEUED_WRITES);
        std::thread::Builder::new().name("log-writer".into()).spawn(move || run(&database, waiting, &fsync_seconds))?;
        Ok(Self { queue })
    }

    /// Queues a write. `done` is called once it is durable, or has failed.
    pub async fn submit(
        &self,
        edit: impl FnOnce(&mut Edits) + Send + 'static,
        done: impl FnOnce(io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        self.queue.send(Write { edit: Box::new(edit), done: Box::new(done) }).await.map_err(|_| stopped())
    }

    /// Returns once the write is durable.
    pub async fn write(&self, edit: impl FnOnce(&mut Edits) + Send + 'static) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        self.submit(edit, |result| drop(done.send(result))).await?;
        result.await.map_err(|_| stopped())?
    }
}

fn run(database: &Database, mut waiting: mpsc::Receiver<Write>, fsync_seconds: &Histogram) {
    let (mut writes, mut callbacks) = (Vec::new(), Vec::new());
    // Nothing is written after a failure: a later entry must never be on disk without an earlier one.
    let mut failure: Option<String> = None;
    while waiting.blocking_recv_many(&mut writes, QUEUED_WRITES) > 0 {
        let mut edits = Edits::new();
        for write in writes.drain(..) {
            (write.edit)(&mut edits);
            callbacks.push(write.done);
        }
        let started = Instant::now();
        failure = failure.or_else(|| database.write(edits).err().map(|error| error.to_string()));
        fsync_seconds.observe(started.elapsed().as_secs_f64());
        for done in callbacks.drain(..) {
            done(failure.as_deref().map_or(Ok(()), |cause| Err(io::Error::other(cause))));
        }
    }
}

fn stopped() -> io::Error {
    io::Error::other("the log writer has stopped")
}
