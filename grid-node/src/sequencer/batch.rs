//! Reads an encoded `CommitRequest` in place. Every replica does this for every batch, so it allocates nothing.

use std::hash::{Hash, Hasher};

use memchr::memmem::Finder;
use prost::encoding::{WireType, decode_varint, encode_key, encode_varint};
use tallygrid_proto::commit_field as field;
use tallygrid_proto::limits::{BATCH_BYTES, BATCH_PROBES, KEY_BYTES, VALUE_BYTES};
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
    /// What it asks of keys' contents: its conditions, then the counters to return.
    pub probes: Vec<Probe<'a>>,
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
    Expire(Expiry),
}

#[derive(Clone, Copy, Default)]
pub struct Expiry {
    ms: u64,
    is_relative: bool,
    pub counter: bool,
    pub keep_existing: bool,
}

impl Expiry {
    /// The deadline that it sets in a batch committed at a time, or 0 for none.
    pub fn deadline(self, committed_unix_ms: u64) -> u64 {
        if self.is_relative { committed_unix_ms.saturating_add(self.ms).max(1) } else { self.ms }
    }
}

#[derive(Clone, Copy)]
pub struct Probe<'a> {
    /// With its slot for a hash.
    pub key: Key<'a>,
    pub test: Test<'a>,
}

#[derive(Clone, Copy)]
pub enum Test<'a> {
    Value(ValueTest<'a>),
    CounterExists(bool),
    AtLeast(i64),
    AtMost(i64),
    Return,
}

#[derive(Clone, Copy)]
pub enum ValueTest<'a> {
    Equals(&'a [u8]),
    Exists(bool),
}

impl ValueTest<'_> {
    pub fn holds(self, value: Option<&[u8]>) -> bool {
        match self {
            Self::Equals(expected) => value == Some(expected),
            Self::Exists(exists) => value.is_some() == exists,
        }
    }
}

impl<'a> Probe<'a> {
    fn new(key: &'a [u8], test: Test<'a>) -> Self {
        Self { key: Key(slot(key_hash(key), !matches!(test, Test::Value(_))), key), test }
    }
}

/// A key, with a hash that it already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Key<'a>(pub u64, pub &'a [u8]);

impl Hash for Key<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0);
    }
}

/// A hash of a key that tells a value from the counter of the same name.
pub fn slot(hash: u64, counter: bool) -> u64 {
    if counter { !hash } else { hash }
}

impl Step<'_> {
    pub fn slot(&self) -> u64 {
        slot(self.hash, self.is_for_counter())
    }

    pub fn is_for_counter(&self) -> bool {
        match self.action {
            Action::Guard { counter, .. } | Action::Expire(Expiry { counter, .. }) => counter,
            Action::DeleteCounter | Action::Add(_) => true,
            Action::Delete | Action::Put(_) => false,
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
            Action::Expire(_) => field::EXPIRY,
        }
    }
}

impl<'a> Batch<'a> {
    /// Whether this committed batch is one that the sequencer made, to delete expired keys.
    pub fn is_sweep(&self) -> bool {
        self.session == 0
    }

    pub fn returns_totals(&self) -> bool {
        self.probes.last().is_some_and(|probe| matches!(probe.test, Test::Return))
    }

    /// Becomes the batch in `encoded`, or gives `None` if that is not one.
    pub fn read(&mut self, mut encoded: &'a [u8]) -> Option<()> {
        (self.session, self.sequence) = (0, 0);
        self.steps.clear();
        self.probes.clear();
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
                (field::EXPIRY, Content::Bytes(message)) => read_expiry(message)?,
                (field::CONDITION, Content::Bytes(message)) => {
                    self.probes.push(read_condition(message)?);
                    continue;
                }
                (field::RETURN_COUNTER, Content::Bytes(key)) => {
                    self.probes.push(Probe::new(key, Test::Return));
                    continue;
                }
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
        self.probes.sort_by_key(|probe| matches!(probe.test, Test::Return));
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
            check_key(step.key)?;
            let operand = match step.action {
                Action::Put(value) if value.len() > VALUE_BYTES => return Err(Verdict::ValueTooLarge),
                Action::Put(value) => xxh3_64(value),
                Action::Guard { since, .. } => since,
                Action::Add(delta) => delta.cast_unsigned(),
                Action::Delete | Action::DeleteCounter => 0,
                Action::Expire(Expiry { ms, is_relative, keep_existing, .. }) => {
                    mix(mix(ms, 0), u64::from(is_relative) << 1 | u64::from(keep_existing))
                }
            };
            fingerprint = mix(mix(fingerprint, step.slot().wrapping_add(step.field().into())), operand);
        }
        if self.probes.len() > BATCH_PROBES {
            return Err(Verdict::TooManyProbes);
        }
        for probe in &self.probes {
            check_key(probe.key.1)?;
            let (kind, operand) = match probe.test {
                Test::Value(ValueTest::Equals(value)) if value.len() > VALUE_BYTES => {
                    return Err(Verdict::ValueTooLarge);
                }
                Test::Value(ValueTest::Equals(value)) => (1, xxh3_64(value)),
                Test::Value(ValueTest::Exists(exists)) | Test::CounterExists(exists) => (2, exists.into()),
                Test::AtLeast(bound) => (3, bound.cast_unsigned()),
                Test::AtMost(bound) => (4, bound.cast_unsigned()),
                Test::Return => (5, 0),
            };
            fingerprint = [probe.key.0, kind, operand].into_iter().fold(fingerprint, mix);
        }
        Ok(RequestId { session: self.session, sequence: self.sequence, fingerprint })
    }
}

#[inline(always)]
fn check_key(key: &[u8]) -> Result<(), Verdict> {
    let is_good = (1..=KEY_BYTES).contains(&key.len()) && (key.is_ascii() || str::from_utf8(key).is_ok());
    if is_good { Ok(()) } else { Err(Verdict::BadKey) }
}

fn read_expiry(mut message: &[u8]) -> Option<(&[u8], Action<'_>)> {
    let (mut key, mut expiry, mut after): (&[u8], _, _) = (&[], Expiry::default(), None);
    while !message.is_empty() {
        match next_field(&mut message)? {
            (1, Content::Bytes(bytes)) => key = bytes,
            (2, Content::Number(flag)) => expiry.counter = flag != 0,
            (3, Content::Number(at)) => expiry.ms = at,
            (4, Content::Number(ms)) => after = Some(ms),
            (5, Content::Number(flag)) => expiry.keep_existing = flag != 0,
            _ => return None,
        }
    }
    match after {
        None => Some((key, Action::Expire(expiry))),
        Some(ms) => (expiry.ms == 0).then_some((key, Action::Expire(Expiry { ms, is_relative: true, ..expiry }))),
    }
}

fn read_condition(mut message: &[u8]) -> Option<Probe<'_>> {
    let (mut key, mut test): (&[u8], _) = (&[], None);
    while !message.is_empty() {
        match next_field(&mut message)? {
            (1, Content::Bytes(bytes)) => key = bytes,
            (2, Content::Bytes(value)) => test = Some(Test::Value(ValueTest::Equals(value))),
            (3, Content::Number(flag)) => test = Some(Test::Value(ValueTest::Exists(flag != 0))),
            (4, Content::Number(flag)) => test = Some(Test::CounterExists(flag != 0)),
            (5, Content::Number(bound)) => test = Some(Test::AtLeast(signed(bound))),
            (6, Content::Number(bound)) => test = Some(Test::AtMost(signed(bound))),
            _ => return None,
        }
    }
    Some(Probe::new(key, test?))
}

#[inline(always)]
fn signed(zigzag: u64) -> i64 {
    (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed()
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
        _ => Action::Add(signed(number)),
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

/// The fields of an encoded batch in which some text begins. Each can be read as a batch, and passing over the others
/// costs far less than reading them.
pub fn fields_with<'a>(mut encoded: &'a [u8], text: &Finder) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || {
        let from_text = encoded.len() - text.find(encoded)?;
        loop {
            let from_field = encoded;
            next_field(&mut encoded)?;
            if encoded.len() < from_text {
                return Some(&from_field[..from_field.len() - encoded.len()]);
            }
        }
    })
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
    write_field(1, batch, packed);
}

pub fn write_field(number: u32, content: &[u8], message: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, message);
    encode_varint(content.len() as u64, message);
    message.extend_from_slice(content);
}
