//! Answers that list only their first rows.

use std::collections::BTreeMap;

use tonic::Status;

/// The rows of a ranked answer.
const RANKED_ROWS: u32 = 100_000;

/// The first rows in the order of a key, in bounded memory.
pub struct Ranking<K, T> {
    limit: usize,
    pub rows: BTreeMap<(K, u64), T>,
    pub offered: u64,
}

impl<K: Ord, T> Ranking<K, T> {
    pub fn new(limit: usize) -> Self {
        Self { limit, rows: BTreeMap::new(), offered: 0 }
    }

    pub fn offer(&mut self, key: K, row: impl FnOnce() -> T) {
        self.offered += 1;
        if self.rows.len() < self.limit || self.rows.last_key_value().is_some_and(|((last, _), _)| key < *last) {
            self.rows.insert((key, self.offered), row());
        }
        if self.rows.len() > self.limit {
            self.rows.pop_last();
        }
    }
}

pub fn ranked_rows(limit: u32, default: usize) -> Result<usize, Status> {
    match limit {
        0 => Ok(default),
        1..=RANKED_ROWS => Ok(limit as usize),
        _ => Err(Status::invalid_argument(format!("the limit can be at most {RANKED_ROWS}"))),
    }
}
