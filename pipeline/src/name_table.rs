//! Values by name, for names that come in bulk and in no order.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::ops::{Index, IndexMut, Range};

use foldhash::fast::RandomState;
use smallvec::SmallVec;

/// How many names are fetched into the processor's cache at a time.
const STRIDE: usize = 64;
const FREE: Slot = Slot { hash: 0, place: u32::MAX };

/// Room for a UUID and a short label.
type Name = SmallVec<u8, 47>;

/// Names are only ever added, and each keeps its place, counted from 0.
///
/// Nearly all the time of a look-up goes on cache misses, so it visits only two spots: a slot, and an entry with its name
/// in it. A library's table would need a third, and could not be asked to fetch a slot ahead.
pub struct NameTable<T> {
    hasher: RandomState,
    /// A power of two, at most half of them taken. A name has the first that was free, from the one that its hash names.
    slots: Vec<Slot>,
    entries: Vec<(Name, T)>,
}

#[derive(Clone, Copy, PartialEq)]
struct Slot {
    hash: u32,
    place: u32,
}

impl<T> Default for NameTable<T> {
    fn default() -> Self {
        Self { hasher: RandomState::default(), slots: vec![FREE; 2], entries: Vec::new() }
    }
}

impl<T> NameTable<T> {
    pub fn places(&self) -> Range<u32> {
        0..self.entries.len() as u32
    }

    pub fn name(&self, place: u32) -> &str {
        str::from_utf8(&self.entries[place as usize].0).expect("it was added as text")
    }

    pub fn find(&self, name: &str) -> Option<u32> {
        self.candidates(self.hash(name)).find(|place| self.is_named(*place, name))
    }

    pub fn find_or_add(&mut self, name: &str, new: impl FnOnce() -> T) -> u32 {
        self.find(name).unwrap_or_else(|| {
            let place = self.places().end;
            self.entries.push((Name::from(name.as_bytes()), new()));
            if 2 * self.entries.len() > self.slots.len() {
                let larger = vec![FREE; 2 * self.slots.len()];
                let old = std::mem::replace(&mut self.slots, larger);
                old.into_iter().filter(|slot| *slot != FREE).for_each(|slot| self.insert(slot));
            }
            self.insert(Slot { hash: self.hash(name), place });
            place
        })
    }

    /// Calls `visit` for each item in order, with the place of its name if it has one.
    /// `touch` reads a byte from each part of a value that `visit` will use.
    ///
    /// One name at a time, each cache miss waits for the one before. In short loops over a stride of names, the processor
    /// overlaps them.
    pub fn look_up<'a, I>(
        &mut self,
        mut items: impl Iterator<Item = (&'a str, I)>,
        touch: impl Fn(&T) -> u8,
        mut visit: impl FnMut(&mut Self, &'a str, I, Option<u32>),
    ) {
        let (mut stride, mut hashes, mut guesses) = (Vec::new(), Vec::new(), Vec::new());
        loop {
            stride.extend(items.by_ref().take(STRIDE));
            if stride.is_empty() {
                return;
            }
            hashes.extend(stride.iter().map(|(name, _)| self.hash(name)));
            fetch(hashes.iter().map(|hash| self.slots[self.wrapped(*hash as usize)].place as u8));
            guesses.extend(hashes.drain(..).map(|hash| self.candidates(hash).next()));
            let entries = || guesses.iter().flatten().map(|place| &self.entries[*place as usize]);
            fetch(entries().map(|(name, _)| name.first().unwrap_or(&0) ^ name.last().unwrap_or(&0)));
            fetch(entries().map(|(_, value)| touch(value)));
            for ((name, item), guess) in stride.drain(..).zip(guesses.drain(..)) {
                let place = guess.filter(|place| self.is_named(*place, name)).or_else(|| self.find(name));
                visit(self, name, item, place);
            }
        }
    }

    fn hash(&self, name: &str) -> u32 {
        self.hasher.hash_one(name) as u32
    }

    fn is_named(&self, place: u32, name: &str) -> bool {
        *self.entries[place as usize].0 == *name.as_bytes()
    }

    /// The places of the names with this hash.
    fn candidates(&self, hash: u32) -> impl Iterator<Item = u32> {
        let taken = (hash as usize..).map(|at| self.slots[self.wrapped(at)]).take_while(|slot| *slot != FREE);
        taken.filter(move |slot| slot.hash == hash).map(|slot| slot.place)
    }

    fn insert(&mut self, slot: Slot) {
        let free = (slot.hash as usize..).map(|at| self.wrapped(at)).find(|at| self.slots[*at] == FREE);
        self.slots[free.expect("half of the slots are free")] = slot;
    }

    fn wrapped(&self, at: usize) -> usize {
        at & (self.slots.len() - 1)
    }
}

/// Reads bytes only to have them in the cache.
#[inline]
fn fetch(bytes: impl Iterator<Item = u8>) {
    black_box(bytes.fold(0, |all, byte| all ^ byte));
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
        let names: Vec<String> =
            (0..30_000).map(|number| format!("meter {:1$}", number % 20_000, number % 50)).collect();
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
