//! A group's checkpoint: its machine's rows in the state database, and under the empty key the place in the log that
//! they stand for. Each checkpoint writes only what changed since the one before, in one atomic write.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::{Machine, Meta};
use crate::disk::{Bulk, Database, Edits, damaged, decode};
use crate::layout::GroupPath;
use crate::wire::{CheckpointMeta, Row};

#[derive(Clone)]
pub struct Checkpoint {
    prefix: [u8; 4],
    database: Arc<Database>,
    bulk: Bulk,
}

/// Rows to write and to delete. A key is given in parts, which are joined.
pub struct Changes {
    bulk: Bulk,
    edits: Edits,
    prefix: [u8; 4],
    key: Vec<u8>,
    postponed: Vec<Postponed>,
}

type Postponed = Box<dyn FnOnce(&mut Changes) + Send>;

/// openraft's snapshot. Sending one reads whichever checkpoint is the latest by then, which does no harm: it holds only
/// committed entries, and says itself how many.
pub enum Snapshot {
    Stored(Checkpoint),
    Received(Vec<Row>),
}

impl Checkpoint {
    pub fn new(group: GroupPath, database: Arc<Database>, bulk: Bulk) -> Self {
        Self { prefix: group.code().to_be_bytes(), database, bulk }
    }

    pub fn meta(&self) -> io::Result<Option<Meta>> {
        self.database.get(&self.prefix)?.map(|stored| decode_meta(&stored)).transpose()
    }

    /// Visits the rows from a key on, all of one checkpoint, for as long as `visit` says to go on.
    pub fn scan(&self, from: &[u8], mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<bool>) -> io::Result<()> {
        self.database
            .scan(&[&self.prefix, from].concat(), &self.end(), |key, value| visit(&key[self.prefix.len()..], value))
    }

    /// Fills an empty machine, and returns the place in the log that it then stands for.
    pub fn restore(&self, machine: &mut dyn Machine) -> io::Result<Meta> {
        let mut meta = Meta::default();
        self.scan(&[], |key, value| {
            match key {
                [] => meta = decode_meta(value)?,
                _ => machine.restore(key, value)?,
            }
            Ok(true)
        })?;
        Ok(meta)
    }

    pub fn changes(&self) -> Changes {
        Changes { bulk: self.bulk, edits: Edits::new(), prefix: self.prefix, key: Vec::new(), postponed: Vec::new() }
    }

    pub fn save(&self, mut changes: Changes, meta: &Meta) -> io::Result<()> {
        std::mem::take(&mut changes.postponed).into_iter().for_each(|write| write(&mut changes));
        changes.put(&[], &CheckpointMeta::from(meta).encode_to_vec());
        self.database.write(changes.edits)
    }

    /// Puts another replica's checkpoint in the place of this one.
    pub fn replace(&self, snapshot: Snapshot) -> io::Result<()> {
        let mut changes = self.changes();
        self.erase(&mut changes.edits);
        match snapshot {
            Snapshot::Received(rows) => rows.into_iter().for_each(|row| changes.put(&[&row.key], &row.value)),
            Snapshot::Stored(other) => other.scan(&[], |key, value| {
                changes.put(&[key], value);
                Ok(true)
            })?,
        }
        self.database.write(changes.edits)
    }

    pub fn erase(&self, edits: &mut Edits) {
        edits.delete_range(self.prefix, self.end());
    }

    fn end(&self) -> [u8; 4] {
        (u32::from_be_bytes(self.prefix) + 1).to_be_bytes()
    }
}

impl Snapshot {
    /// Pairs received rows with the meta that is the first of them.
    pub fn received(rows: Vec<Row>) -> io::Result<(Meta, Self)> {
        let first = rows.first().filter(|row| row.key.is_empty()).ok_or_else(|| damaged("a snapshot has no head"))?;
        Ok((decode_meta(&first.value)?, Self::Received(rows)))
    }
}

fn decode_meta(stored: &[u8]) -> io::Result<Meta> {
    Ok(decode::<CheckpointMeta>(stored)?.into())
}

impl Changes {
    /// For bulky rows that are cheap to share. They are copied after the machine's lock is released, since a copy that
    /// keeps the runtime's workers waiting for that lock also stops the heartbeats of every group.
    pub fn later(&mut self, write: impl FnOnce(&mut Self) + Send + 'static) {
        self.postponed.push(Box::new(write));
    }

    pub fn put(&mut self, key: &[&[u8]], value: &[u8]) {
        self.join(key);
        self.edits.put(&self.key, value);
    }

    /// Puts `count` short-lived rows of about `bytes` together, by [`Edits::put_bulky`] if they are worth it.
    pub fn put_all(&mut self, count: usize, bytes: usize, rows: impl Iterator<Item = (Vec<u8>, Bytes)>) {
        let is_bulky = self.bulk.includes_rows(count, bytes);
        for (key, value) in rows {
            self.join(&[&key]);
            if is_bulky { self.edits.put_bulky(&self.key, value) } else { self.edits.put(&self.key, &value) }
        }
    }

    pub fn delete(&mut self, key: &[&[u8]]) {
        self.join(key);
        self.edits.delete(&self.key);
    }

    pub fn delete_range(&mut self, from: &[&[u8]], to: &[&[u8]]) {
        self.join(from);
        let from = self.key.clone();
        self.join(to);
        self.edits.delete_range(&from, &self.key);
    }

    fn join(&mut self, parts: &[&[u8]]) {
        self.key.clear();
        self.key.extend(self.prefix);
        parts.iter().for_each(|part| self.key.extend_from_slice(part));
    }
}
