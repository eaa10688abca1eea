use std::any::Any;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::watch;

use super::{Changes, Meta};

const LOCK_WAIT: Duration = Duration::from_micros(50);
const LOCK_RETRY: Duration = Duration::from_millis(2);

/// The replicated state of one kind of group. It is pure: no clock, randomness, I/O or hash-map order may reach its
/// state or its replies.
pub trait Machine: Swap + Send {
    /// Applies a committed command and returns the reply. It fails only on a command that it cannot decode, which stops
    /// the node; whatever a user did wrong is a reply.
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes>;

    /// A larger command is applied away from the runtime's workers, which every group's heartbeats need.
    fn quick_command_bytes(&self) -> usize {
        usize::MAX
    }

    /// Writes the rows that changed since the last call. No row has an empty key.
    fn write_changes(&mut self, changes: &mut Changes);

    /// The rows of the last `write_changes` are now durable.
    fn changes_saved(&mut self) {}

    /// A machine of the same kind with nothing in it, for a checkpoint's rows.
    fn emptied(&self) -> Box<dyn Machine>;

    /// Takes back one row. Rows come in the order of their keys.
    fn restore(&mut self, key: &[u8], value: &[u8]) -> io::Result<()>;

    /// A hash of the replicated state, the same whether it was applied or restored.
    fn digest(&self) -> u64;
}

/// Trades contents with another value of the same type.
pub trait Swap: Any {
    fn swap_with(&mut self, other: &mut dyn Any);
}

impl<T: Any> Swap for T {
    fn swap_with(&mut self, other: &mut dyn Any) {
        std::mem::swap(self, other.downcast_mut().expect("a machine is emptied into its own kind"));
    }
}

/// A machine, shared between Raft, which changes it, and those who read it.
pub struct Cell<M: ?Sized> {
    changed: watch::Sender<()>,
    pub(super) state: Mutex<Applied<M>>,
}

pub(super) struct Applied<M: ?Sized> {
    pub meta: Meta,
    /// The weight of the entries applied since the last checkpoint.
    pub unsaved_bytes: u64,
    pub machine: M,
}

impl<M: Machine> Cell<M> {
    pub fn new(machine: M) -> Arc<Self> {
        let state = Mutex::new(Applied { meta: Meta::default(), unsaved_bytes: 0, machine });
        Arc::new(Self { changed: watch::Sender::new(()), state })
    }

    pub fn lock(&self) -> MappedMutexGuard<'_, M> {
        MutexGuard::map(self.state.lock(), |state| &mut state.machine)
    }

    /// Tries `attempt` now and after every change, until it gives something.
    pub async fn when<T>(&self, mut attempt: impl FnMut(&mut M) -> Option<T>) -> T {
        let mut changed = self.changed.subscribe();
        loop {
            // Waiting out a long change on the lock would take a runtime worker for each reader.
            let attempted = self.state.try_lock_for(LOCK_WAIT).map(|mut state| attempt(&mut state.machine));
            match attempted {
                Some(Some(found)) => return found,
                Some(None) => _ = changed.changed().await, // cannot fail: the sender is ours
                None => _ = tokio::time::timeout(LOCK_RETRY, changed.changed()).await,
            }
        }
    }
}

impl Cell<dyn Machine> {
    /// Replaces the state by what `fill` puts in an empty machine. Filling one and freeing the other can take seconds, so
    /// nobody waits on the lock for either.
    pub(super) fn refill(&self, fill: impl FnOnce(&mut dyn Machine) -> io::Result<Meta>) -> io::Result<()> {
        let mut other = self.state.lock().machine.emptied();
        let meta = fill(&mut *other)?;
        self.change(|state| {
            state.machine.swap_with(&mut *other);
            (state.meta, state.unsaved_bytes) = (meta, 0);
            Ok(())
        })
    }

    /// Changes the state and wakes its readers. A change that does not finish ends the process, since half of one must
    /// never be read or saved.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Applied<dyn Machine>) -> io::Result<T>) -> io::Result<T> {
        struct ExitOnPanic;
        impl Drop for ExitOnPanic {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    std::process::abort();
                }
            }
        }
        let mut state = self.state.lock();
        let result = {
            let _guard = ExitOnPanic;
            change(&mut state)
        };

        drop(state);
        self.changed.send_replace(());
        result
    }
}
