//! Reads an encoded `CommitRequest` in place. Every replica does this for every batch, so it allocates nothing.

use prost::encoding::{WireType, decode_varint, encode_key, encode_varint};
use tallygrid_proto::commit_field as field;
use tallygrid_proto::limits::{BATCH_BYTES, KEY_BYTES, VALUE_BYTES};
use xxhash_rust::xxh3::xxh3_64;

use crate::layout::key_hash;
use crate::sessions::RequestId;
use crate::verdict::{Verdict, mix};

/// One batch after another, reusing its memory.
#[derive(Default)]
pub struct Batch<'a> {
    session: u64,
    sequence: u64,
    /// In the order in which they take effect.
    pub steps: Vec<Step<'a>>,
}

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub key: &'a [u8],
    pub hash: u64,
    pub action: Action<'a>,
}

#[derive(Clone, Copy)]
pub enum Action<'a> {
    Guard { since: u64, counter: bool },
    Delete,
    DeleteCounter,
    Put(&'a [u8]),
    Add(i64),
}

impl Step<'_> {
    /// A hash of the key that tells a value from the counter of the same name.
    pub fn slot(&self) -> u64 {
        match self.action {
            Action::Guard { counter: true, .. } | Action::DeleteCounter | Action::Add(_) => !self.hash,
            _ => self.hash,
        }
    }

    pub fn is_guard(&self) -> bool {
        matches!(self.action, Action::Guard { .. })
    }

    fn field(&self) -> u32 {
        match self.action {
            Action::Guard { .. } => field::GUARD,
            Action::Delete => field::DELETE,
            Action::DeleteCounter => field::COUNTER_DELETE,
            Action::Put(_) => field::PUT,
            Action::Add(_) => field::INCREMENT,
        }
    }
}

impl<'a> Batch<'a> {
    /// Becomes the batch in `encoded`, or gives `None` if that is not one.
    pub fn read(&mut self, mut encoded: &'a [u8]) -> Option<()> {
        (self.session, self.sequence) = (0, 0);
        self.steps.clear();
        let (mut in_order, mut last_field) = (true, 0);
        while !encoded.is_empty() {
            let (number, content) = next_field(&mut encoded)?;
            let (key, action) = match (number, content) {
                (field::SESSION, Content::Number(session)) => {
                    self.session = session;
                    continue;
                }
                (field::SEQUENCE, Content::Number(sequence)) => {
                    self.sequence = sequence;
                    continue;
                }
                (field::DELETE, Content::Bytes(key)) => (key, Action::Delete),
                (field::COUNTER_DELETE, Content::Bytes(key)) => (key, Action::DeleteCounter),
                (field::GUARD | field::PUT | field::INCREMENT, Content::Bytes(message)) => read_step(number, message)?,
                // A field from a later release might be a condition, so it cannot be passed over.
                _ => return None,
            };
            in_order &= number >= last_field;
            last_field = number;
            self.steps.push(Step { key, hash: key_hash(key), action });
        }
        if !in_order {
            self.steps.sort_by_key(Step::field);
        }
        Some(())
    }

    /// Reads a batch that has yet to be accepted. Its fingerprint is the same however it was encoded.
    pub fn admit(&mut self, encoded: &'a [u8]) -> Result<RequestId, Verdict> {
        if encoded.len() > BATCH_BYTES {
            return Err(Verdict::BatchTooLarge);
        }
        self.read(encoded).ok_or(Verdict::Malformed)?;
        let mut fingerprint = 0;
        for step in &self.steps {
            if !(1..=KEY_BYTES).contains(&step.key.len()) || !(step.key.is_ascii() || str::from_utf8(step.key).is_ok())
            {
                return Err(Verdict::BadKey);
            }
            let operand = match step.action {
                Action::Put(value) if value.len() > VALUE_BYTES => return Err(Verdict::ValueTooLarge),
                Action::Put(value) => xxh3_64(value),
                Action::Guard { since, .. } => since,
                Action::Add(delta) => delta.cast_unsigned(),
                Action::Delete | Action::DeleteCounter => 0,
            };
            fingerprint = mix(mix(fingerprint, step.slot().wrapping_add(step.field().into())), operand);
        }
        Ok(RequestId { session: self.session, sequence: self.sequence, fingerprint })
    }
}

/// Reads a `Guard`, a `Put` or an `Increment`.
#[inline(always)]
fn read_step(kind: u32, mut message: &[u8]) -> Option<(&[u8], Action<'_>)> {
    let (mut key, mut value, mut number, mut counter): (&[u8], &[u8], _, _) = (&[], &[], 0, false);
    while !message.is_empty() {
        match (kind, next_field(&mut message)?) {
            (_, (1, Content::Bytes(bytes))) => key = bytes,
            (field::PUT, (2, Content::Bytes(bytes))) => value = bytes,
            (field::GUARD | field::INCREMENT, (2, Content::Number(found))) => number = found,
            (field::GUARD, (3, Content::Number(flag))) => counter = flag != 0,
            _ => return None,
        }
    }
    let action = match kind {
        field::GUARD => Action::Guard { since: number, counter },
        field::PUT => Action::Put(value),
        _ => Action::Add((number >> 1).cast_signed() ^ -(number & 1).cast_signed()),
    };
    Some((key, action))
}

enum Content<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

#[inline(always)]
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, Content<'a>)> {
    const VARINT: u64 = WireType::Varint as u64;
    const DELIMITED: u64 = WireType::LengthDelimited as u64;
    let (key, number) = (varint(rest)?, varint(rest)?);
    let content = match key & 7 {
        VARINT => Content::Number(number),
        DELIMITED => Content::Bytes(rest.split_off(..usize::try_from(number).ok()?)?),
        _ => return None,
    };
    Some((u32::try_from(key >> 3).ok()?, content))
}

#[inline(always)]
fn varint(rest: &mut &[u8]) -> Option<u64> {
    match rest.split_first()? {
        (&byte, tail) if byte < 0x80 => {
            *rest = tail;
            Some(byte.into())
        }
        _ => decode_varint(rest).ok(),
    }
}

/// The batches in an encoded `CommitStreamRequest` that [`pack`] wrote.
pub fn unpack(mut packed: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || match next_field(&mut packed)? {
        (_, Content::Bytes(batch)) => Some(batch),
        (_, Content::Number(_)) => None,
    })
}

/// Adds a batch to an encoded `CommitStreamRequest`.
pub fn pack(batch: &[u8], packed: &mut Vec<u8>) {
    encode_key(1, WireType::LengthDelimited, packed);
    encode_varint(batch.len() as u64, packed);
    packed.extend_from_slice(batch);
}
