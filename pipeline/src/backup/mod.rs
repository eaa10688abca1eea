//! Backups of a running system, and restoring them into an empty one. Both are clients of the system.
//!
//! A backup holds each keyspace at one cut:
//!
//! ```text
//! stream   ───────── start ════════════════════════ end
//! baskets  ═════════╡            ▲
//! keys                           one version, whose offsets lie between the two
//! ```
//!
//! The streams are held, so their starts stand still. The keys are copied as of one version, and only then are the
//! streams' ends taken. Baskets are cut at the starts: rows from before those never change, so copying them needs no
//! hold, and the restored routers replay the rest. Nothing in a backup names a node, a shard or a server.
//!
//! Not provided: incremental backups, encryption, a cut across keyspaces, and another number of partitions, since
//! rows and states name offsets in theirs.

mod contents;
mod file;
mod holds;
mod keys;
mod restore;
mod roll;
mod take;
mod target;

pub use contents::Contents;
pub use restore::Backup;
pub use take::take;
