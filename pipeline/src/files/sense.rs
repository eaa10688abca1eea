//! Whether readings make sense as what they are said to be. Both checks work on a sample of bounded size.

use std::collections::BTreeSet;

use anyhow::Result;
use foldhash::HashMap;

use super::rows::Reading;

/// Picks, from some meters, those that the dictionary declares `net` or `resets`.
pub type MayFall = dyn Fn(Vec<String>) -> Result<BTreeSet<String>> + Send + Sync;

/// How values move with time: a register hardly ever falls, and amounts per interval fall as often as they rise.
#[derive(Default)]
pub struct Trend {
    series: HashMap<u64, Box<Series>>,
    pub forwards: u64,
    pub backwards: u64,
}

struct Series {
    meter: String,
    quantity_number: usize,
    /// The time and value that it had last.
    last: (i64, i64),
    moves: Moves,
    /// Whether the dictionary lets it fall, once that has been asked.
    may_fall: Option<bool>,
}

#[derive(Default, Clone, Copy)]
pub struct Moves {
    pub rises: u64,
    pub falls: u64,
    /// Rises by less than a fifth of the value, and by less than a hundredth.
    modest_rises: u64,
    tiny_rises: u64,
    /// Falls by more than a thousandth of the value. A net meter's are mostly smaller.
    deep_falls: u64,
}

impl Trend {
    const MOST_SERIES: usize = 4096;
    const ONE_IN: u64 = 8;

    pub fn add(&mut self, reading: &Reading) {
        // With meters to spare, most rows can do without the look-up.
        if self.series.len() == Self::MOST_SERIES && !reading.series().is_multiple_of(Self::ONE_IN) {
            return;
        }
        let now = (reading.time, reading.millionths);
        let Some(series) = self.series.get_mut(&reading.series()) else {
            if self.series.len() < Self::MOST_SERIES {
                let (meter, quantity_number) = (reading.meter.into(), reading.quantity_number);
                let series = Series { meter, quantity_number, last: now, moves: Moves::default(), may_fall: None };
                self.series.insert(reading.series(), Box::new(series));
            }
            return;
        };
        let Series { last, moves, .. } = &mut **series;
        self.forwards += u64::from(now.0 > last.0);
        self.backwards += u64::from(now.0 < last.0);
        // A zero tells nothing: it is a register's usual glitch, and an idle interval's usual amount.
        if now.1 == 0 {
            last.0 = now.0;
            return;
        }
        let before = std::mem::replace(last, now);
        if before.0 == now.0 || before.1 == 0 {
            return;
        }
        let (earlier, later) = (before.min(now).1, before.max(now).1);
        let (step, size) = (later - earlier, earlier.abs());
        if step > 0 {
            moves.rises += 1;
            moves.modest_rises += u64::from(step < size / 5);
            moves.tiny_rises += u64::from(step < size / 100);
        } else if step < 0 {
            moves.falls += 1;
            moves.deep_falls += u64::from(-step > size / 1000);
        }
    }

    /// The moves of each quantity, without those of registers that may fall.
    pub fn moves(&self, quantities: usize) -> Vec<Moves> {
        let mut sums = vec![Moves::default(); quantities];
        for Series { quantity_number, moves, .. } in
            self.series.values().map(|it| &**it).filter(|it| it.may_fall != Some(true))
        {
            let sum = &mut sums[*quantity_number];
            sum.rises += moves.rises;
            sum.falls += moves.falls;
            sum.modest_rises += moves.modest_rises;
            sum.tiny_rises += moves.tiny_rises;
            sum.deep_falls += moves.deep_falls;
        }
        sums
    }

    /// Asks the dictionary about the meters that it has not been asked about.
    pub fn excuse(&mut self, may_fall: &MayFall) -> Result<()> {
        let unasked: Vec<_> = self.series.values_mut().filter(|series| series.may_fall.is_none()).collect();
        if !unasked.is_empty() {
            let excused = may_fall(unasked.iter().map(|series| series.meter.clone()).collect())?;
            unasked.into_iter().for_each(|series| series.may_fall = Some(excused.contains(&series.meter)));
        }
        Ok(())
    }
}

impl Moves {
    /// A few rows need a larger share of falls, since a register's glitches are falls too.
    pub fn look_like_intervals(&self) -> bool {
        let changes = self.rises + self.falls;
        self.deep_falls >= 4 && 3 * self.deep_falls >= changes
            || self.deep_falls >= 20 && 8 * self.deep_falls >= changes
    }

    /// The start of a feed needs more rises than a whole file, since any morning begins with some.
    pub fn look_like_a_register(&self, is_whole_file: bool) -> bool {
        let rises_needed = match is_whole_file {
            true if self.tiny_rises == self.rises => 3,
            true => 12,
            false => 500,
        };
        self.rises >= rises_needed && 50 * self.falls <= self.rises && 2 * self.modest_rises >= self.rises
    }
}

/// How often a series has two values for one instant, however far apart the rows lie.
#[derive(Default)]
pub struct Conflicts {
    /// Instants are sampled by their hash, which must have these bits clear.
    mask: u64,
    instants: HashMap<u64, Sampled>,
    rows: u64,
    conflicts: u64,
    /// The lines of the first two rows that differed.
    example: Option<(u64, u64)>,
}

struct Sampled {
    line: u64,
    value: i64,
    rows: u64,
    conflicts: u64,
}

impl Conflicts {
    const MOST_INSTANTS: usize = 4096;

    pub fn add(&mut self, reading: &Reading) {
        const MIX: u64 = 0x9e37_79b9_7f4a_7c15;
        let key = (reading.series() ^ (reading.time as u64).wrapping_mul(MIX)).wrapping_mul(MIX).swap_bytes();
        if key & self.mask != 0 {
            return;
        }
        let first = Sampled { line: reading.line, value: reading.millionths, rows: 0, conflicts: 0 };
        let sampled = self.instants.entry(key).or_insert(first);
        sampled.rows += 1;
        self.rows += 1;
        if sampled.value != reading.millionths {
            sampled.conflicts += 1;
            self.conflicts += 1;
            self.example.get_or_insert((sampled.line, reading.line));
        }
        if self.instants.len() > Self::MOST_INSTANTS {
            self.mask = self.mask << 1 | 1;
            self.instants.retain(|key, _| key & self.mask == 0);
            self.rows = self.instants.values().map(|sampled| sampled.rows).sum();
            self.conflicts = self.instants.values().map(|sampled| sampled.conflicts).sum();
        }
    }

    /// Two lines that conflict, if conflicts are the rule and not the odd correction.
    pub fn as_a_rule(&self) -> Option<(u64, u64)> {
        self.example.filter(|_| self.conflicts >= 2 && 3 * self.conflicts > self.rows)
    }
}
