//! Which of the rows for one instant counts: copies, corrections and voids.

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};

use crate::metering::row::{Row, RowKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Counts,
    /// An earlier row says the same.
    Copy,
    /// A correction or a swap took its place.
    Replaced,
    Voided,
}

/// The standing of each row of a history.
pub fn standings(rows: &[Row]) -> Vec<Standing> {
    let mut standings = vec![Standing::Counts; rows.len()];
    void_loads(rows, &mut standings);
    let mut first = 0;
    for instant in rows.chunk_by(|a, b| a.time == b.time) {
        if instant.len() > 1 {
            judge_instant(instant, &mut standings[first..first + instant.len()]);
        }
        first += instant.len();
    }
    standings
}

fn void_loads(rows: &[Row], standings: &mut [Standing]) {
    let mut acts: Vec<&Row> = rows.iter().filter(|row| row.kind == RowKind::VoidLoad).collect();
    if acts.is_empty() {
        return;
    }
    // Newest first, since such an act can itself be voided.
    acts.sort_by_key(|act| std::cmp::Reverse(act.offset));
    let mut void_before = HashMap::new();
    let is_void = |void_before: &HashMap<i64, u64>, row: &Row| {
        void_before.get(&row.load.into()).is_some_and(|offset| row.offset < *offset)
    };
    for act in acts {
        if !is_void(&void_before, act) {
            void_before.entry(act.value).or_insert(act.offset);
        }
    }
    for (_, standing) in rows.iter().zip(standings).filter(|(row, _)| is_void(&void_before, row)) {
        *standing = Standing::Voided;
    }
}

fn judge_instant(rows: &[Row], standings: &mut [Standing]) {
    let content = |row: &Row| (row.kind as u8, row.seconds, row.value);
    // A file that was loaded again needs no tables.
    if rows.iter().all(|row| content(row) == content(&rows[0])) {
        let live = standings.iter_mut().filter(|standing| **standing == Standing::Counts);
        return live.skip(1).for_each(|standing| *standing = Standing::Copy);
    }

    let mut seen = HashSet::new();
    // The row that counts so far, by the length of its interval, which is 0 for a register.
    let mut readings = HashMap::new();
    let (mut swap_old, mut swap_new) = (None, None);
    for (at, row) in rows.iter().enumerate() {
        let replaced = match row.kind {
            _ if standings[at] == Standing::Voided => None,
            RowKind::Register | RowKind::Interval if !seen.insert((row.seconds, row.value)) => {
                standings[at] = Standing::Copy;
                None
            }
            RowKind::Register | RowKind::Interval | RowKind::Correct => {
                seen.insert((row.seconds, row.value));
                readings.insert(row.seconds, at)
            }
            RowKind::Void => {
                readings.drain().for_each(|(_, at)| standings[at] = Standing::Voided);
                None
            }
            RowKind::SwapOld => swap_old.replace(at),
            RowKind::SwapNew => swap_new.replace(at),
            RowKind::Accept | RowKind::Dismiss | RowKind::VoidLoad => None,
        };
        if let Some(at) = replaced {
            standings[at] = Standing::Replaced;
        }
    }
    if let Some(at) = swap_new.and(readings.get(&0)) {
        standings[*at] = Standing::Replaced;
    }
}
