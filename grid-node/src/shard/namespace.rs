//! A shard's values or its counters, with the deadlines of those that have one.
//!
//! A deadline is only a number here. No clock is read, and a key goes only when a run deletes it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::small_bytes::SmallBytes;
use super::table::{Content, Table};
use crate::raft::Changes;
use crate::verdict::mix;
use crate::wire::DeadlineChange;

pub struct Namespace<C> {
    pub contents: Table<C>,
    deadlines: Table<[u8; 8]>,
    /// An index of `deadlines`, earliest first.
    schedule: BTreeSet<(u64, SmallBytes)>,
}

impl<C> Default for Namespace<C> {
    fn default() -> Self {
        Self { contents: Table::default(), deadlines: Table::default(), schedule: BTreeSet::new() }
    }
}

impl<C: Content> Namespace<C> {
    /// Applies a run to the deadlines, before its contents change, and returns the bytes that it takes to remember
    /// that. `replaced` are the keys that the run deletes or puts.
    pub fn retime<'a>(&mut self, replaced: impl Iterator<Item = &'a [u8]>, changes: &'a [DeadlineChange]) -> usize {
        let mut after: BTreeMap<&[u8], u64> = BTreeMap::new();
        if !self.schedule.is_empty() {
            after.extend(replaced.filter(|key| self.deadline(key, 0) != 0).map(|key| (key, 0)));
        }
        for change in changes.iter().filter(|change| change.is_written || self.contents.get(&change.key, 0).is_some()) {
            let deadline = after.entry(&change.key).or_insert_with(|| self.deadline(&change.key, 0));
            if *deadline == 0 || !change.keep_existing {
                *deadline = change.unix_ms;
            }
        }
        for (key, deadline) in &after {
            self.schedule.remove(&(self.deadline(key, 0), (*key).into()));
            self.schedule.extend((*deadline != 0).then(|| (*deadline, (*key).into())));
        }
        let stored = |deadline: u64| move |_: Option<&[u8; 8]>| (deadline != 0).then(|| deadline.to_le_bytes());
        self.deadlines.apply(after.into_iter().map(|(key, deadline)| (key, stored(deadline))))
    }

    /// A key's deadline before the last `runs_back` runs, or 0.
    pub fn deadline(&self, key: &[u8], runs_back: usize) -> u64 {
        self.deadlines.get(key, runs_back).map_or(0, |stored| u64::from_le_bytes(*stored))
    }

    /// The keys whose deadlines have come by a time, earliest first.
    pub fn due(&self, unix_ms: u64) -> impl Iterator<Item = &[u8]> {
        self.schedule.iter().take_while(move |(deadline, _)| *deadline <= unix_ms).map(|(_, key)| &**key)
    }

    pub fn forget_oldest_run(&mut self) {
        self.contents.forget_oldest_run();
        self.deadlines.forget_oldest_run();
    }

    /// An estimate of the memory that its keys take.
    pub fn bytes(&self) -> usize {
        // The schedule has each deadline again, in a tree whose nodes may be half empty.
        self.contents.bytes + 3 * self.deadlines.bytes
    }

    /// The rows of deadlines start with the capital of `row_kind`.
    pub fn write_changes(&mut self, row_kind: u8, changes: &mut Changes) {
        self.contents.write_changes(row_kind, changes);
        self.deadlines.write_changes(row_kind.to_ascii_uppercase(), changes);
    }

    pub fn restore(&mut self, row_kind: u8, key: &[u8], stored: &[u8]) -> io::Result<()> {
        if row_kind.is_ascii_lowercase() {
            return self.contents.restore(key, stored);
        }
        self.deadlines.restore(key, stored)?;
        self.schedule.insert((self.deadline(key, 0), key.into()));
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        [self.deadlines.digest(), self.schedule.len() as u64, self.bytes() as u64]
            .into_iter()
            .fold(self.contents.digest(), mix)
    }
}
