//! Values that are found by key once, and by number from then on.

use std::hash::Hash;

use foldhash::HashMap;

pub struct Table<K, V> {
    numbers: HashMap<K, u32>,
    pub values: Vec<V>,
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self { numbers: HashMap::default(), values: Vec::new() }
    }
}

impl<K: Hash + Eq, V> Table<K, V> {
    pub fn number(&mut self, key: K, new: impl FnOnce(&K) -> V) -> u32 {
        *self.numbers.entry(key).or_insert_with_key(|key| {
            self.values.push(new(key));
            self.values.len() as u32 - 1
        })
    }
}
