//! Bounded queues between the tasks of a process, read in batches that close on size or time.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::Stage;

/// A batch closes once it has `size` messages, or `time` after its first was sent, whichever comes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchLimit {
    pub size: usize,
    /// With zero, a batch is whatever is waiting.
    pub time: Duration,
}

struct Queued<T> {
    item: T,
    sent: Instant,
    place: Place,
}

/// Counts towards a stage's queue depth until dropped.
struct Place {
    depth: Arc<AtomicUsize>,
    messages: usize,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.depth.fetch_sub(self.messages, Relaxed);
    }
}

pub struct Sender<T> {
    channel: mpsc::Sender<Queued<T>>,
    depth: Arc<AtomicUsize>,
}

pub struct Receiver<T> {
    channel: mpsc::Receiver<Queued<T>>,
}

impl Stage {
    /// A queue into this stage with room for `capacity` items. Senders wait while it is full.
    pub fn queue<T>(&self, capacity: usize) -> (Sender<T>, Receiver<T>) {
        queue(capacity, self.0.queue_depth.clone())
    }
}

fn queue<T>(capacity: usize, depth: Arc<AtomicUsize>) -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = mpsc::channel(capacity);
    (Sender { channel: sender, depth }, Receiver { channel: receiver })
}

impl<T> Clone for Sender<T> {
    fn clone(&self) -> Self {
        Self { channel: self.channel.clone(), depth: self.depth.clone() }
    }
}

impl<T> Sender<T> {
    /// Queues an item that holds `messages` messages. Fails if the receiver is gone.
    pub async fn send(&self, item: T, messages: usize) -> anyhow::Result<()> {
        let room = self.channel.reserve().await.map_err(|_| anyhow::anyhow!("the next stage has stopped"))?;
        self.depth.fetch_add(messages, Relaxed);
        room.send(Queued { item, sent: Instant::now(), place: Place { depth: self.depth.clone(), messages } });
        Ok(())
    }
}

impl<T> Receiver<T> {
    /// The next item, or `None` once every sender is gone.
    pub async fn next(&mut self) -> Option<T> {
        self.channel.recv().await.map(|queued| queued.item)
    }

    /// The next batch, or `None` once every sender is gone. Items are never split, so the last may take a batch past
    /// its size. Dropping the future loses the items that it has gathered.
    pub async fn next_batch(&mut self, limit: BatchLimit) -> Option<Vec<T>> {
        let first = self.channel.recv().await?;
        let deadline = first.sent + limit.time;
        let (mut messages, mut batch) = (first.place.messages, vec![first.item]);
        while messages < limit.size {
            let next = match self.channel.try_recv() {
                Ok(next) => Some(next),
                Err(_) if Instant::now() >= deadline => None,
                Err(_) => timeout_at(deadline, self.channel.recv()).await.ok().flatten(),
            };
            let Some(next) = next else { break };
            messages += next.place.messages;
            batch.push(next.item);
        }
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    const NEVER: Duration = Duration::from_secs(3600);

    #[tokio::test]
    async fn a_batch_closes_at_its_size_and_a_full_queue_holds_the_sender_back() {
        let depth = Arc::new(AtomicUsize::new(0));
        let (sender, mut receiver) = queue(3, depth.clone());
        for item in ["a", "b", "c"] {
            sender.send(item, 2).await.unwrap();
        }
        assert!(sender.send("d", 2).now_or_never().is_none());
        assert_eq!(depth.load(Relaxed), 6);
        assert_eq!(receiver.next_batch(BatchLimit { size: 4, time: NEVER }).await.unwrap(), ["a", "b"]);
        assert_eq!(depth.load(Relaxed), 2);
        drop(receiver);
        assert_eq!(depth.load(Relaxed), 0);
    }

    #[tokio::test]
    async fn a_batch_closes_at_its_time_though_nothing_more_arrives() {
        let (sender, mut receiver) = queue(3, Arc::default());
        let (started, time) = (Instant::now(), Duration::from_millis(30));
        sender.send("alone", 1).await.unwrap();
        assert_eq!(receiver.next_batch(BatchLimit { size: 100, time }).await.unwrap(), ["alone"]);
        assert!(started.elapsed() >= time);
    }
}
