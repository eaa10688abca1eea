//! openraft's storage and network traits, written once for every kind of group.
//!
//! Commands and replies are opaque bytes here. A kind of group is a [`Machine`].

mod checkpoint;
mod convert;
mod group;
mod log_store;
mod machine;
mod moves;
mod network;
mod owners;
mod pace;
mod state_machine;
#[cfg(test)]
pub mod tests;
mod upkeep;

use std::fmt;

use bytes::Bytes;

pub use checkpoint::{Changes, Checkpoint, Snapshot};
pub use group::Group;
pub use machine::{Cell, Machine};
pub use owners::{claim, erase_others};
pub use upkeep::keep_up;

openraft::declare_raft_types!(pub Types: D = Command, R = Bytes, Node = openraft::EmptyNode);

pub type Raft = openraft::Raft<Types, state_machine::StateMachine>;
type Entry = openraft::type_config::alias::EntryOf<Types>;
type LogId = openraft::type_config::alias::LogIdOf<Types>;
type Vote = openraft::type_config::alias::VoteOf<Types>;
type Membership = openraft::Membership<u64, openraft::EmptyNode>;
type Meta = openraft::type_config::alias::SnapshotMetaOf<Types>;

/// An encoded command for a [`Machine`].
#[derive(Clone)]
pub struct Command(pub Bytes);

impl fmt::Display for Command {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} bytes", self.0.len())
    }
}

/// Users' data stays out of the logs.
impl fmt::Debug for Command {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// What an entry costs to keep or to replay.
fn weight(entry: &Entry) -> usize {
    const OVERHEAD_BYTES: usize = 256;
    match &entry.payload {
        openraft::EntryPayload::Normal(Command(bytes)) => OVERHEAD_BYTES + bytes.len(),
        _ => OVERHEAD_BYTES,
    }
}
