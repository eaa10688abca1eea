//! A sorted table that can also be read as it was a few runs ago.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Bound::{Included, Unbounded};

use xxhash_rust::xxh3::xxh3_64;

use super::small_bytes::SmallBytes;
use crate::disk::damaged;
use crate::raft::Changes;
use crate::verdict::mix;

/// What a table holds, as bytes.
pub trait Content: Clone {
    fn with_bytes<T>(&self, use_them: impl FnOnce(&[u8]) -> T) -> T;
    fn from_bytes(bytes: &[u8]) -> Option<Self>;
}

impl Content for SmallBytes {
    fn with_bytes<T>(&self, use_them: impl FnOnce(&[u8]) -> T) -> T {
        use_them(self)
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        Some(bytes.into())
    }
}

impl Content for i128 {
    fn with_bytes<T>(&self, use_them: impl FnOnce(&[u8]) -> T) -> T {
        use_them(&self.to_le_bytes())
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        bytes.try_into().ok().map(Self::from_le_bytes)
    }
}

/// What the keys of one run held before it, sorted by key.
type Undo<C> = Vec<(SmallBytes, Option<C>)>;

pub struct Table<C> {
    rows: BTreeMap<SmallBytes, C>,
    /// Oldest run first.
    undos: VecDeque<Undo<C>>,
    /// The keys of each run since the last checkpoint, one run after another.
    unsaved: Vec<SmallBytes>,
}

/// The rows of a part of a range, and the key at which the rest begins.
pub struct Page<'a, C> {
    pub rows: BTreeMap<&'a [u8], &'a C>,
    pub next: Option<&'a [u8]>,
}

impl<C> Default for Table<C> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), undos: VecDeque::new(), unsaved: Vec::new() }
    }
}

impl<C: Content> Table<C> {
    /// Applies one run's changes, which are sorted by key, and returns the bytes that it takes to remember them.
    pub fn apply<'a, F: FnOnce(Option<&C>) -> Option<C>>(
        &mut self,
        changes: impl ExactSizeIterator<Item = (&'a [u8], F)>,
    ) -> usize {
        let (mut undo, mut bytes) = (Vec::with_capacity(changes.len()), 0);
        for (key, change) in changes {
            let key = SmallBytes::from(key);
            let before = match self.rows.entry(key.clone()) {
                Entry::Occupied(mut row) => Some(match change(Some(row.get())) {
                    Some(content) => row.insert(content),
                    None => row.remove(),
                }),
                Entry::Vacant(place) => {
                    if let Some(content) = change(None) {
                        place.insert(content);
                    }
                    None
                }
            };
            bytes += size_of::<(SmallBytes, Option<C>)>() + key.len() + before.as_ref().map_or(0, len);
            self.unsaved.push(key.clone());
            undo.push((key, before));
        }
        self.undos.push_back(undo);
        bytes
    }

    pub fn forget_oldest_run(&mut self) {
        self.undos.pop_front();
    }

    /// What a key held before the last `runs_back` runs.
    pub fn get(&self, key: &[u8], runs_back: usize) -> Option<&C> {
        let key = SmallBytes::from(key);
        let undone = self
            .latest(runs_back)
            .find_map(|undo| Some(&undo[undo.binary_search_by(|(other, _)| other.cmp(&key)).ok()?].1));
        undone.map_or_else(|| self.rows.get(&key), Option::as_ref)
    }

    /// The keys from `start` on that are `in_range`, as they were before the last `runs_back` runs. The page ends at
    /// about `max_rows` rows or `max_bytes`.
    pub fn page(
        &self,
        start: &[u8],
        in_range: impl Fn(&[u8]) -> bool,
        (max_rows, max_bytes): (usize, usize),
        runs_back: usize,
    ) -> Page<'_, C> {
        let (mut page, mut bytes) = (Page { rows: BTreeMap::new(), next: None }, 0);
        for (key, content) in
            self.rows.range::<[u8], _>((Included(start), Unbounded)).take_while(|(key, _)| in_range(key))
        {
            if page.rows.len() >= max_rows || bytes >= max_bytes {
                page.next = Some(key);
                break;
            }
            bytes += key.len() + len(content);
            page.rows.insert(key, content);
        }
        for undo in self.latest(runs_back).rev() {
            let from_start = undo[undo.partition_point(|(key, _)| **key < *start)..].iter();
            for (key, before) in
                from_start.take_while(|(key, _)| in_range(key) && page.next.is_none_or(|next| **key < *next))
            {
                match before {
                    Some(content) => page.rows.insert(key, content),
                    None => page.rows.remove(&**key),
                };
            }
        }
        page
    }

    fn latest(&self, runs: usize) -> impl DoubleEndedIterator<Item = &Undo<C>> {
        self.undos.range(self.undos.len() - runs..)
    }

    pub fn write_changes(&mut self, row_kind: u8, changes: &mut Changes) {
        // Sorted, both look-ups here and RocksDB's inserts find their places in cache.
        let mut keys = std::mem::take(&mut self.unsaved);
        keys.sort();
        keys.dedup();
        for key in keys {
            match self.rows.get(&key) {
                Some(content) => content.with_bytes(|bytes| changes.put(&[&[row_kind], &key], bytes)),
                None => changes.delete(&[&[row_kind], &key]),
            }
        }
    }

    pub fn restore(&mut self, key: &[u8], stored: &[u8]) -> io::Result<()> {
        self.rows.insert(key.into(), C::from_bytes(stored).ok_or_else(|| damaged("a counter has the wrong length"))?);
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        self.rows.iter().fold(0, |hash, (key, content)| mix(mix(hash, xxh3_64(key)), content.with_bytes(xxh3_64)))
    }
}

fn len(content: &impl Content) -> usize {
    content.with_bytes(<[u8]>::len)
}
