//! Values by name, for names that come in bulk and in no order.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops::{Index, IndexMut, Range};

use foldhash::fast::RandomState;
use hashbrown::HashTable;

/// How many names are fetched into the processor's cache at a time.
const STRIDE: usize = 64;

/// Names are only ever added, and each keeps its place, counted from 0.
pub struct NameTable<T> {
    hasher: RandomState,
    places: HashTable<u32>,
    entries: Vec<(Range<usize>, T)>,
    names: String,
}

impl<T> Default for NameTable<T> {
    fn default() -> Self {
        Self { hasher: RandomState::default(), places: HashTable::new(), entries: Vec::new(), names: String::new() }
    }
}

impl<T> NameTable<T> {
    pub fn places(&self) -> Range<u32> {
        0..self.entries.len() as u32
    }

    pub fn name(&self, place: u32) -> &str {
        &self.names[self.entries[place as usize].0.clone()]
    }

    pub fn find(&self, name: &str) -> Option<u32> {
        self.places.find(self.hasher.hash_one(name), |place| self.name(*place) == name).copied()
    }

    pub fn find_or_add(&mut self, name: &str, new: impl FnOnce() -> T) -> u32 {
        self.find(name).unwrap_or_else(|| {
            let (place, start) = (self.places().end, self.names.len());
            self.names.push_str(name);
            self.entries.push((start..self.names.len(), new()));
            let hash = |place: &u32| self.hasher.hash_one(&self.names[self.entries[*place as usize].0.clone()]);
            self.places.insert_unique(hash(&place), place, hash);
            place
        })
    }

    /// Calls `visit` for each item in order, with the place of its name if it has one.
    /// `touch` reads a byte from each part of a value that `visit` will use.
    ///
    /// Nearly all the time of a look-up goes on cache misses. One name at a time, each miss waits for the one before; in
    /// short loops over a stride of names, the processor overlaps them.
    pub fn look_up<'a, I>(
        &mut self,
        mut items: impl Iterator<Item = (&'a str, I)>,
        touch: impl Fn(&T) -> u8,
        mut visit: impl FnMut(&mut Self, &'a str, I, Option<u32>),
    ) {
        let mut stride = Vec::with_capacity(STRIDE);
        loop {
            stride.extend(items.by_ref().take(STRIDE).map(|(name, item)| (name, item, None)));
            if stride.is_empty() {
                return;
            }
            for (name, _, guess) in &mut stride {
                // Seven bits of the hash pick the right entry nearly always, and need no look at it.
                *guess = self.places.find(self.hasher.hash_one(*name), |_| true).copied();
            }
            for (name, value) in stride.iter().filter_map(|(_, _, guess)| self.entries.get((*guess)? as usize)) {
                let name = &self.names.as_bytes()[name.clone()];
                black_box((name.first().copied(), name.last().copied(), touch(value)));
            }
            for (name, item, guess) in stride.drain(..) {
                let place = guess.filter(|place| self.name(*place) == name).or_else(|| self.find(name));
                visit(self, name, item, place);
            }
        }
    }
}

impl<T> Index<u32> for NameTable<T> {
    type Output = T;

    fn index(&self, place: u32) -> &T {
        &self.entries[place as usize].1
    }
}

impl<T> IndexMut<u32> for NameTable<T> {
    fn index_mut(&mut self, place: u32) -> &mut T {
        &mut self.entries[place as usize].1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_name_finds_its_own_value_among_many() {
        let names: Vec<String> = (0..30_000).map(|number| format!("meter {}", number % 20_000)).collect();
        let mut counts = NameTable::default();
        counts.look_up(
            names.iter().map(|name| (name.as_str(), ())),
            |count| *count,
            |counts, name, (), place| {
                let place = place.unwrap_or_else(|| counts.find_or_add(name, || 0));
                counts[place] += 1;
            },
        );
        assert_eq!(counts.places(), 0..20_000);
        for place in counts.places() {
            assert_eq!((counts.name(place), counts[place]), (&*names[place as usize], 1 + u8::from(place < 10_000)));
        }
    }
}
