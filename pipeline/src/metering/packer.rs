//! Deals rows out to partitions, and groups them by series into records.

use bytes::Bytes;
use hashbrown::HashTable;

use super::names;
use super::record::RecordWriter;
use super::row::Row;

/// A record closes at either of these. Its rows then fit the processor's cache, here and in every later stage.
const RECORD_ROWS: usize = 4096;
const RECORD_NAME_BYTES: usize = 1 << 20;

/// A packer for each partition.
pub struct Packers<'a>(Vec<Packer<'a>>);

impl<'a> Packers<'a> {
    /// Rows are of one load. Their series is the name that they come with and this quantity.
    pub fn new(partitions: usize, load: u32, quantity: &'a str) -> Self {
        Self((0..partitions).map(|_| Packer::new(load, quantity)).collect())
    }

    #[inline]
    pub fn push(&mut self, meter: &'a str, row: Row) {
        self.push_series(meter, meter, row);
    }

    /// For a name that holds its quantity already.
    #[inline]
    pub fn push_series(&mut self, meter: &str, series: &'a str, row: Row) {
        let hash = names::hash_meter(meter);
        let partition = names::partition_of_hash(hash, self.0.len() as u32);
        self.0[partition as usize].push(series, hash, row);
    }

    /// Each partition's records.
    pub fn finish(self) -> Vec<Vec<Bytes>> {
        self.0.into_iter().map(Packer::finish).collect()
    }
}

#[derive(Default)]
pub struct Packer<'a> {
    load: u32,
    quantity: &'a str,
    /// Places in `groups`.
    places: HashTable<u32>,
    groups: Vec<Group<'a>>,
    rows: Vec<Row>,
    /// Each row's place in `groups`.
    row_groups: Vec<u32>,
    name_bytes: usize,
    records: Vec<Bytes>,
}

struct Group<'a> {
    name: &'a str,
    hash: u64,
    rows: usize,
}

impl<'a> Packer<'a> {
    pub fn new(load: u32, quantity: &'a str) -> Self {
        Self { load, quantity, ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, name: &'a str, hash: u64, row: Row) {
        // The table tells names apart by the top bits, which all of a partition's names share.
        let hash = hash.rotate_left(u32::BITS / 2);
        let (is_same, rehash) =
            (|at: &u32| self.groups[*at as usize].name == name, |at: &u32| self.groups[*at as usize].hash);
        let place = *self.places.entry(hash, is_same, rehash).or_insert(self.groups.len() as u32).get();
        if place as usize == self.groups.len() {
            self.groups.push(Group { name, hash, rows: 0 });
            self.name_bytes += name.len() + self.quantity.len();
        }
        self.groups[place as usize].rows += 1;
        self.rows.push(row);
        self.row_groups.push(place);
        if self.rows.len() >= RECORD_ROWS || self.name_bytes >= RECORD_NAME_BYTES {
            self.close();
        }
    }

    pub fn finish(mut self) -> Vec<Bytes> {
        if !self.rows.is_empty() {
            self.close();
        }
        self.records
    }

    fn close(&mut self) {
        if !self.row_groups.is_sorted() {
            self.group_rows();
        }
        let (mut writer, mut rest) =
            (RecordWriter::with_capacity(self.name_bytes, self.rows.len()), &mut self.rows[..]);
        for group in self.groups.drain(..) {
            let rows;
            (rows, rest) = rest.split_at_mut(group.rows);
            rows.sort_by_key(|row| row.time);
            writer.push(&names::series(group.name, self.quantity), rows);
        }
        self.records.push(writer.finish(self.load));
        self.places.clear();
        self.rows.clear();
        self.row_groups.clear();
        self.name_bytes = 0;
    }

    /// A counting sort, which keeps each group's rows in their order.
    fn group_rows(&mut self) {
        let starts = self.groups.iter().scan(0, |end, group| Some(std::mem::replace(end, *end + group.rows)));
        let mut next: Vec<usize> = starts.collect();
        for (row, place) in self.rows.clone().into_iter().zip(&self.row_groups) {
            self.rows[next[*place as usize]] = row;
            next[*place as usize] += 1;
        }
    }
}
