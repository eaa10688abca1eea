//! The state of the catalog's own Raft group.

use std::io;

use bytes::Bytes;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::decode;
use crate::raft::{Changes, Machine};
use crate::wire::Catalog;

const ROW: &[u8] = b"catalog";

/// Holds the latest catalog, and takes only the version after it. Changes are worked out by whoever proposes them, so
/// replicas agree even when their releases would place groups differently.
#[derive(Default)]
pub struct Register {
    /// Empty, at version 0, while the founding catalog is the latest.
    pub catalog: Catalog,
}

impl Machine for Register {
    /// Replies with the catalog that then stands.
    fn apply(&mut self, command: Bytes) -> io::Result<Bytes> {
        let proposed: Catalog = decode(command)?;
        if proposed.version == self.catalog.version.max(1) + 1 {
            self.catalog = proposed;
        }
        Ok(self.catalog.encode_to_vec().into())
    }

    fn write_changes(&mut self, changes: &mut Changes) {
        changes.put(&[ROW], &self.catalog.encode_to_vec());
    }

    fn emptied(&self) -> Box<dyn Machine> {
        Box::<Self>::default()
    }

    fn restore(&mut self, _: &[u8], value: &[u8]) -> io::Result<()> {
        decode(value).map(|catalog| self.catalog = catalog)
    }

    fn digest(&self) -> u64 {
        xxh3_64(&self.catalog.encode_to_vec())
    }
}
