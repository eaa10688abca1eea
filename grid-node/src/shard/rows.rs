//! A sorted map that wastes little memory. A `BTreeMap` leaves up to half of each node empty, while the leaves here are
//! vectors that grow and shrink with their rows.

use std::collections::BTreeMap;

use super::small_bytes::SmallBytes;

/// A leaf with more is split. An insert moves half a leaf on average.
const LEAF_ROWS: usize = 64;

type Leaf<C> = Vec<(SmallBytes, C)>;

pub struct Rows<C> {
    /// By the lowest key that each may hold. The one for the empty key is always there.
    leaves: BTreeMap<SmallBytes, Leaf<C>>,
}

impl<C> Default for Rows<C> {
    fn default() -> Self {
        Self { leaves: BTreeMap::from([(SmallBytes::from(&[][..]), Vec::new())]) }
    }
}

fn position<C>(leaf: &Leaf<C>, key: &SmallBytes) -> Result<usize, usize> {
    leaf.binary_search_by(|(other, _)| other.cmp(key))
}

/// Moves rows to a new allocation, since the allocator keeps the old one's size if it is merely asked to shrink it.
fn with_room<C>(rows: impl ExactSizeIterator<Item = (SmallBytes, C)>) -> Leaf<C> {
    let mut leaf = Vec::with_capacity(rows.len() + rows.len() / 8 + 1);
    leaf.extend(rows);
    leaf
}

impl<C> Rows<C> {
    fn leaf(&self, key: &SmallBytes) -> (&SmallBytes, &Leaf<C>) {
        self.leaves.range::<SmallBytes, _>(..=key).next_back().expect("the first leaf stays")
    }

    pub fn get(&self, key: &SmallBytes) -> Option<&C> {
        let (_, leaf) = self.leaf(key);
        Some(&leaf[position(leaf, key).ok()?].1)
    }

    /// The rows from a key on, in order.
    pub fn from(&self, start: &[u8]) -> impl Iterator<Item = &(SmallBytes, C)> + use<'_, C> {
        let start = SmallBytes::from(start);
        let (lowest, first) = self.leaf(&start);
        let (Ok(at) | Err(at)) = position(first, &start);
        first[at..].iter().chain(self.leaves.range::<SmallBytes, _>(lowest..).skip(1).flat_map(|(_, leaf)| leaf))
    }

    /// Adds a row whose key is above all others.
    pub fn push(&mut self, key: SmallBytes, content: C) {
        match self.leaves.values_mut().next_back().filter(|leaf| leaf.len() < LEAF_ROWS) {
            Some(leaf) => leaf.push((key, content)),
            None => self.leaves.entry(key.clone()).or_insert(Vec::with_capacity(LEAF_ROWS)).push((key, content)),
        }
    }

    /// Gives a key what `change` makes of its content, and returns the content that it had.
    pub fn update(&mut self, key: &SmallBytes, change: impl FnOnce(Option<&C>) -> Option<C>) -> Option<C> {
        let (lowest, leaf) = self.leaves.range_mut::<SmallBytes, _>(..=key).next_back().expect("the first leaf stays");
        let found = position(leaf, key);
        match (found, change(found.ok().map(|at| &leaf[at].1))) {
            (Ok(at), Some(content)) => Some(std::mem::replace(&mut leaf[at].1, content)),
            (Ok(at), None) => {
                let (_, before) = leaf.remove(at);
                if leaf.is_empty() && !lowest.is_empty() {
                    let lowest = lowest.clone();
                    self.leaves.remove(&lowest);
                } else if leaf.len() < leaf.capacity() / 2 {
                    *leaf = with_room(leaf.drain(..));
                }
                Some(before)
            }
            (Err(at), Some(content)) => {
                if leaf.len() == leaf.capacity() {
                    *leaf = with_room(leaf.drain(..));
                }
                leaf.insert(at, (key.clone(), content));
                if leaf.len() > LEAF_ROWS {
                    let upper = with_room(leaf.drain(LEAF_ROWS / 2..));
                    *leaf = with_room(leaf.drain(..));
                    self.leaves.insert(upper[0].0.clone(), upper);
                }
                None
            }
            (Err(_), None) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_map_and_stays_dense_as_it_fills_and_empties() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut rows, mut plain) = (Rows::default(), BTreeMap::new());
        for (share_of_puts, least_fill) in [(1.0, 0.9), (0.5, 0.5), (0.0, 0.3), (1.0, 0.9)] {
            for step in 0..10_000 {
                let key = SmallBytes::from(random.u32(..2000).to_string().as_bytes());
                let content = (random.f64() < share_of_puts).then_some(step);
                let before = match content {
                    Some(content) => plain.insert(key.clone(), content),
                    None => plain.remove(&key),
                };
                assert_eq!(rows.update(&key, |found| content.filter(|_| found == before.as_ref())), before);
                assert_eq!(rows.get(&key), content.as_ref());
                if step % 200 == 0 {
                    let expected = plain.range::<SmallBytes, _>(&key..);
                    assert!(rows.from(&key).map(|(key, content)| (key, content)).eq(expected));
                }
            }
            let mut restored = Rows::default();
            plain.iter().for_each(|(key, content)| restored.push(key.clone(), *content));
            assert!(restored.from(&[]).eq(rows.from(&[])) && plain.keys().all(|key| restored.get(key).is_some()));
            let room: usize = rows.leaves.values().map(Vec::capacity).sum();
            assert!(plain.len() as f64 >= room as f64 * least_fill, "{} rows in room for {room}", plain.len());
        }
    }
}
