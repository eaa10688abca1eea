//! A basket's newest rows, in memory and already encoded.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops::Range;

use foldhash::HashMap;
use foldhash::fast::RandomState;

use crate::baskets::codec::Encoder;
use crate::baskets::rows::Rows;

/// How many series are fetched into the processor's cache at a time.
const STRIDE: usize = 64;

#[derive(Default)]
pub struct Buffer<H = RandomState> {
    hasher: H,
    /// From a name's hash to its place in `series`. A name whose hash is taken has the next number that is free.
    places: HashMap<u64, usize>,
    series: Vec<Series>,
    names: String,
}

struct Series {
    name: Range<usize>,
    rows: Encoder,
}

impl<H: BuildHasher> Buffer<H> {
    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }

    /// Meters come in no order, so nearly all the time goes on cache misses. Done one series at a time, each waits for
    /// the one before; in short loops over a stride of series, the processor overlaps them.
    pub fn add(&mut self, rows: &Rows) {
        let (mut groups, mut stride) = (rows.groups().peekable(), Vec::with_capacity(STRIDE));
        while groups.peek().is_some() {
            stride.extend(groups.by_ref().take(STRIDE).map(|group| (group, self.hasher.hash_one(group.0), None)));
            for (_, hash, guess) in &mut stride {
                *guess = self.places.get(hash).copied();
            }
            for series in stride.iter().filter_map(|(_, _, guess)| self.series.get((*guess)?)) {
                let name = &self.names.as_bytes()[series.name.clone()];
                black_box([name.first(), name.last(), series.rows.bytes().last()].map(|byte| byte.copied()));
            }
            for ((name, rows), _, guess) in stride.drain(..) {
                let place = guess.filter(|place| self.name(*place) == name).unwrap_or_else(|| self.find_or_add(name));
                let encoder = &mut self.series[place].rows;
                rows.iter().for_each(|row| encoder.push(row));
            }
        }
    }

    pub fn rows(&self, series: &str) -> &[u8] {
        self.find(series).map_or(&[], |place| self.series[place].rows.bytes())
    }

    /// The first `limit` series after `after`, in byte order.
    pub fn sorted(&self, after: &str, limit: usize) -> Vec<(&str, &[u8])> {
        let all = self.series.iter().map(|series| (&self.names[series.name.clone()], series.rows.bytes()));
        let mut series: Vec<_> = all.filter(|(series, _)| *series > after).collect();
        if series.len() > limit {
            series.select_nth_unstable_by_key(limit, |(series, _)| *series);
            series.truncate(limit);
        }
        series.sort_unstable_by_key(|(series, _)| *series);
        series
    }

    fn name(&self, place: usize) -> &str {
        &self.names[self.series[place].name.clone()]
    }

    /// A series' place, or else the key that is free for it.
    fn find(&self, name: &str) -> Result<usize, u64> {
        let mut key = self.hasher.hash_one(name);
        loop {
            match self.places.get(&key) {
                Some(&place) if self.name(place) == name => return Ok(place),
                Some(_) => key = key.wrapping_add(1),
                None => return Err(key),
            }
        }
    }

    fn find_or_add(&mut self, name: &str) -> usize {
        self.find(name).unwrap_or_else(|key| {
            let start = self.names.len();
            self.names.push_str(name);
            self.places.insert(key, self.series.len());
            self.series.push(Series { name: start..self.names.len(), rows: Encoder::default() });
            self.series.len() - 1
        })
    }
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, Hasher};

    use super::*;
    use crate::baskets::codec::encode;
    use crate::metering::row::Row;

    #[derive(Default)]
    struct Constant;

    impl Hasher for Constant {
        fn write(&mut self, _: &[u8]) {}

        fn finish(&self) -> u64 {
            u64::MAX
        }
    }

    #[test]
    fn series_whose_hashes_collide_are_kept_apart() {
        let row = |value| Row { value, ..Row::default() };
        let mut buffer = Buffer::<BuildHasherDefault<Constant>>::default();
        for run in [[("b", 1), ("a", 2), ("b", 3)], [("c", 4), ("a", 5), ("b", 6)]] {
            let mut rows = Rows::default();
            run.into_iter().for_each(|(series, value)| rows.push(series, &[row(value)]));
            buffer.add(&rows);
        }
        assert_eq!(buffer.rows("a"), encode(&[2, 5].map(row)));
        assert_eq!(buffer.rows("b"), encode(&[1, 3, 6].map(row)));
        assert_eq!(buffer.sorted("b", 9), [("c", &*encode(&[row(4)]))]);
        assert!(buffer.rows("d").is_empty());
    }
}
