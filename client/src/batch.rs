use std::time::Duration;

use bytes::{BufMut, Bytes};
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, message, uint64};
use tallygrid_proto::v1::condition::Test;
use tallygrid_proto::{commit_field as field, v1};

/// Room for a typical batch, so that building one allocates once.
const INITIAL_BYTES: usize = 448;

/// An atomic batch. If every guard and condition holds, its deletes apply, then its puts, its increments and its
/// expiries, whatever the order in which they were added.
///
/// It is built in its wire form, a `CommitRequest`, so adding to it copies the key and does nothing else.
#[derive(Debug, Clone)]
pub struct Batch {
    encoded: Vec<u8>,
}

/// When a key is to be deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Never,
    /// At this many milliseconds since 1970 UTC. As in reads, 0 stands for never.
    AtUnixMs(u64),
    /// This long after the commit.
    After(Duration),
    /// As `After`, unless the key has a deadline already.
    AfterUnlessSet(Duration),
}

impl Default for Batch {
    fn default() -> Self {
        Self::new()
    }
}

impl Batch {
    pub fn new() -> Self {
        Self { encoded: Vec::with_capacity(INITIAL_BYTES) }
    }

    /// Refuses the batch if the value `key` has been written since `version`.
    pub fn guard(&mut self, key: &str, version: u64) -> &mut Self {
        self.numbered(field::GUARD, key, version, &[])
    }

    /// Refuses the batch if the counter `key` has been written since `version`.
    pub fn guard_counter(&mut self, key: &str, version: u64) -> &mut Self {
        const COUNTER_IS_TRUE: [u8; 2] = [3 << 3, 1];
        self.numbered(field::GUARD, key, version, &COUNTER_IS_TRUE)
    }

    /// Refuses the batch unless the value `key` has exactly these bytes.
    pub fn if_equals(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.condition(key, Test::ValueEquals(Bytes::copy_from_slice(value.as_ref())))
    }

    /// Refuses the batch unless the value `key` exists, or unless it does not.
    pub fn if_exists(&mut self, key: &str, exists: bool) -> &mut Self {
        self.condition(key, Test::ValueExists(exists))
    }

    /// Refuses the batch unless the counter `key` exists, or unless it does not.
    pub fn if_counter_exists(&mut self, key: &str, exists: bool) -> &mut Self {
        self.condition(key, Test::CounterExists(exists))
    }

    /// Refuses the batch unless the counter is at least `bound` before it. One that does not exist counts as zero.
    pub fn if_at_least(&mut self, key: &str, bound: i64) -> &mut Self {
        self.condition(key, Test::CounterAtLeast(bound))
    }

    /// Refuses the batch unless the counter is at most `bound` before it. One that does not exist counts as zero.
    pub fn if_at_most(&mut self, key: &str, bound: i64) -> &mut Self {
        self.condition(key, Test::CounterAtMost(bound))
    }

    pub fn delete(&mut self, key: &str) -> &mut Self {
        self.delimited(field::DELETE, key.as_bytes())
    }

    pub fn delete_counter(&mut self, key: &str) -> &mut Self {
        self.delimited(field::COUNTER_DELETE, key.as_bytes())
    }

    /// Sets a value, and removes any deadline that it had.
    pub fn put(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.open(field::PUT, delimited_len(key.len()) + delimited_len(value.len()));
        self.delimited(1, key.as_bytes()).delimited(2, value)
    }

    /// Adds to a counter, which starts at zero and keeps its deadline.
    pub fn add(&mut self, key: &str, delta: i64) -> &mut Self {
        let zigzag = ((delta << 1) ^ (delta >> 63)).cast_unsigned();
        self.numbered(field::INCREMENT, key, zigzag, &[])
    }

    /// Sets or removes the deadline of the value `key`, if that exists once the batch's puts have applied.
    pub fn expire(&mut self, key: &str, expiry: Expiry) -> &mut Self {
        self.expiry(key, false, expiry)
    }

    /// Sets or removes the deadline of the counter `key`, if that exists once the batch's increments have applied.
    pub fn expire_counter(&mut self, key: &str, expiry: Expiry) -> &mut Self {
        self.expiry(key, true, expiry)
    }

    pub(crate) fn return_counter(&mut self, key: &str) -> &mut Self {
        self.delimited(field::RETURN_COUNTER, key.as_bytes())
    }

    /// Takes on all that another batch does, and its guards.
    pub fn append(&mut self, other: &Self) -> &mut Self {
        self.encoded.put_slice(&other.encoded);
        self
    }

    /// Its size so far, to hold against [`BATCH_BYTES`](tallygrid_proto::limits::BATCH_BYTES). The request id adds up
    /// to 22 bytes.
    pub fn encoded_len(&self) -> usize {
        self.encoded.len()
    }

    pub fn is_empty(&self) -> bool {
        self.encoded.is_empty()
    }

    /// The `CommitRequest` for this batch under a request id. Protobuf allows fields in any order.
    pub fn into_request(mut self, session: u64, sequence: u64) -> Vec<u8> {
        uint64::encode(field::SESSION, &session, &mut self.encoded);
        uint64::encode(field::SEQUENCE, &sequence, &mut self.encoded);
        self.encoded
    }

    fn condition(&mut self, key: &str, test: Test) -> &mut Self {
        message::encode(field::CONDITION, &v1::Condition { key: key.into(), test: Some(test) }, &mut self.encoded);
        self
    }

    fn expiry(&mut self, key: &str, counter: bool, expiry: Expiry) -> &mut Self {
        let (at_unix_ms, after_ms) = match expiry {
            Expiry::Never => (0, None),
            Expiry::AtUnixMs(deadline) => (deadline, None),
            Expiry::After(time) | Expiry::AfterUnlessSet(time) => {
                (0, Some(time.as_millis().try_into().unwrap_or(u64::MAX)))
            }
        };
        let keep_existing = matches!(expiry, Expiry::AfterUnlessSet(_));
        let expiry = v1::Expiry { key: key.into(), counter, at_unix_ms, after_ms, keep_existing };
        message::encode(field::EXPIRY, &expiry, &mut self.encoded);
        self
    }

    /// Writes a message of a key, a number and any further fields.
    fn numbered(&mut self, tag: u32, key: &str, number: u64, further: &[u8]) -> &mut Self {
        self.open(tag, delimited_len(key.len()) + 1 + encoded_len_varint(number) + further.len());
        self.delimited(1, key.as_bytes());
        uint64::encode(2, &number, &mut self.encoded);
        self.encoded.put_slice(further);
        self
    }

    fn delimited(&mut self, tag: u32, bytes: &[u8]) -> &mut Self {
        self.open(tag, bytes.len());
        self.encoded.put_slice(bytes);
        self
    }

    fn open(&mut self, tag: u32, len: usize) {
        encode_key(tag, WireType::LengthDelimited, &mut self.encoded);
        encode_varint(len as u64, &mut self.encoded);
    }
}

fn delimited_len(len: usize) -> usize {
    1 + encoded_len_varint(len as u64) + len
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use tallygrid_proto::v1::{CommitRequest, Guard, Increment, Put};

    use super::*;

    #[test]
    fn a_built_batch_decodes_as_the_same_request() {
        let long = "k".repeat(300);
        let mut batch = Batch::new();
        batch.add("n", i64::MIN).put(&long, [0; 200]).guard("g", 7).guard_counter("c", u64::MAX);
        batch.delete("d").delete_counter("e").add("m", 1);
        batch.return_counter("m").if_at_most("m", -1).expire_counter("m", Expiry::AfterUnlessSet(Duration::ZERO));

        let expected = CommitRequest {
            session: 5,
            sequence: 6,
            guards: vec![
                Guard { key: "g".into(), unchanged_since: 7, counter: false },
                Guard { key: "c".into(), unchanged_since: u64::MAX, counter: true },
            ],
            deletes: vec!["d".into()],
            counter_deletes: vec!["e".into()],
            puts: vec![Put { key: long, value: vec![0; 200].into() }],
            increments: vec![Increment { key: "n".into(), delta: i64::MIN }, Increment { key: "m".into(), delta: 1 }],
            expiries: vec![v1::Expiry {
                key: "m".into(),
                counter: true,
                at_unix_ms: 0,
                after_ms: Some(0),
                keep_existing: true,
            }],
            conditions: vec![v1::Condition { key: "m".into(), test: Some(Test::CounterAtMost(-1)) }],
            return_counters: vec!["m".into()],
        };
        assert_eq!(CommitRequest::decode(&*batch.into_request(5, 6)).unwrap(), expected);
    }
}
