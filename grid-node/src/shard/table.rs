//! A sorted table that can also be read as it was a few runs ago.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64;

use super::rows::Rows;
use super::small_bytes::{SmallBytes, heap_bytes};
use crate::disk::damaged;
use crate::raft::Changes;
use crate::verdict::mix;

/// What a table holds.
pub trait Content: Clone + AsRef<[u8]> + for<'a> TryFrom<&'a [u8]> + Send + 'static {}

impl Content for SmallBytes {}

/// A little-endian number. An `i128` would pad each row to a multiple of 16 bytes.
impl<const BYTES: usize> Content for [u8; BYTES] {}

/// What the keys of one run held before it, or after it, sorted by key.
type Image<C> = Vec<(SmallBytes, Option<C>)>;

pub struct Table<C> {
    rows: Rows<C>,
    /// An estimate of the memory that the rows take, the same on every replica.
    pub bytes: usize,
    /// From before each run that can be undone, oldest first.
    undos: VecDeque<Image<C>>,
    /// From after each run since the last checkpoint, oldest first.
    unsaved: Vec<Image<C>>,
}

/// The rows of a part of a range, and the key at which the rest begins.
pub struct Page<'a, C> {
    pub rows: BTreeMap<&'a [u8], &'a C>,
    pub next: Option<&'a [u8]>,
}

impl<C> Default for Table<C> {
    fn default() -> Self {
        Self { rows: Rows::default(), bytes: 0, undos: VecDeque::new(), unsaved: Vec::new() }
    }
}

impl<C: Content> Table<C> {
    /// Applies one run's changes, which are sorted by key, and returns the bytes that it takes to remember them.
    pub fn apply<'a, F: FnOnce(Option<&C>) -> Option<C>>(
        &mut self,
        changes: impl ExactSizeIterator<Item = (&'a [u8], F)>,
    ) -> usize {
        let (mut undo, mut redo, mut bytes) = (Vec::with_capacity(changes.len()), Vec::with_capacity(changes.len()), 0);
        for (key, change) in changes {
            let (key, mut after) = (SmallBytes::from(key), None);
            let before = self.rows.update(&key, |content| {
                after = change(content);
                after.clone()
            });
            self.bytes = self.bytes + row_bytes(&key, after.as_ref()) - row_bytes(&key, before.as_ref());
            bytes += size_of::<(SmallBytes, Option<C>)>() + key.len() + before.as_ref().map_or(0, len);
            redo.push((key.clone(), after));
            undo.push((key, before));
        }
        self.undos.push_back(undo);
        self.unsaved.extend((!redo.is_empty()).then_some(redo));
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
        for (key, content) in self.rows.from(start).take_while(|(key, _)| in_range(key)) {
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

    fn latest(&self, runs: usize) -> impl DoubleEndedIterator<Item = &Image<C>> {
        self.undos.range(self.undos.len() - runs..)
    }

    pub fn write_changes(&mut self, row_kind: u8, changes: &mut Changes) {
        let runs = std::mem::take(&mut self.unsaved);
        changes.later(move |changes| {
            let mut seen = HashSet::default();
            let mut rows: Vec<_> = runs.iter().rev().flatten().filter(|(key, _)| seen.insert(&**key)).collect();
            // Sorted, RocksDB's inserts find their places in cache.
            rows.sort_by_key(|(key, _)| key);
            for (key, content) in rows {
                match content {
                    Some(content) => changes.put(&[&[row_kind], key], content.as_ref()),
                    None => changes.delete(&[&[row_kind], key]),
                }
            }
        });
    }

    /// Rows come in the order of their keys.
    pub fn restore(&mut self, key: &[u8], stored: &[u8]) -> io::Result<()> {
        let content = C::try_from(stored).map_err(|_| damaged("a number has the wrong length"))?;
        self.bytes += row_bytes(key, Some(&content));
        self.rows.push(key.into(), content);
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        self.rows.from(&[]).fold(0, |hash, (key, content)| mix(mix(hash, xxh3_64(key)), xxh3_64(content.as_ref())))
    }
}

fn len(content: &impl Content) -> usize {
    content.as_ref().len()
}

fn row_bytes<C: Content>(key: &[u8], content: Option<&C>) -> usize {
    // Half as much again, for the room in leaves and in the allocator's pages.
    let place = size_of::<(SmallBytes, C)>() * 3 / 2;
    content.map_or(0, |content| place + heap_bytes(key.len()) + heap_bytes(len(content)))
}
