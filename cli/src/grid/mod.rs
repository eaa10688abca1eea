//! The commands on the grid itself: its keys, streams, keyspaces and nodes.

pub mod keyspaces;
pub mod kv;
pub mod nodes;
pub mod streams;
