use bytes::Bytes;
use prost::Message;
use tallygrid_proto::limits::{BATCH_BYTES, BATCH_PROBES, KEY_BYTES, READ_BYTES, VALUE_BYTES};
use tallygrid_proto::v1::{Outcome, Reason};
use tonic::Status;

use crate::peer::decode_reply;
use crate::wire::Verdicts;

/// What became of one request. It fits in a number that is never 0, and is stored and sent as that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// With a batch's version, or an offset.
    Done(u64),
    /// These three carry the guard's position in its batch.
    GuardFailed(u64),
    GuardTooOld(u64),
    GuardAhead(u64),
    Expired,
    IdReused,
    /// Not recorded, so that the request can be sent again.
    Full,
    Malformed,
    NoId,
    BadKey,
    ValueTooLarge,
    BatchTooLarge,
    TooManyNames,
    /// With the condition's position in its batch.
    ConditionFailed(u64),
    /// Not recorded: the batch must come again with a fresh observation of the keys that it asks about.
    Unobserved,
    TooManyProbes,
    TooMuchToObserve,
    MemoryFull,
}

const KIND_BITS: u32 = 8;

impl Verdict {
    pub fn code(self) -> u64 {
        let (kind, detail) = match self {
            Self::Done(number) => (1, number),
            Self::GuardFailed(guard) => (2, guard),
            Self::GuardTooOld(guard) => (3, guard),
            Self::GuardAhead(guard) => (4, guard),
            Self::Expired => (5, 0),
            Self::IdReused => (6, 0),
            Self::Full => (7, 0),
            Self::Malformed => (8, 0),
            Self::NoId => (9, 0),
            Self::BadKey => (10, 0),
            Self::ValueTooLarge => (11, 0),
            Self::BatchTooLarge => (12, 0),
            Self::TooManyNames => (13, 0),
            Self::ConditionFailed(condition) => (20, condition),
            Self::Unobserved => (21, 0),
            Self::TooManyProbes => (22, 0),
            Self::TooMuchToObserve => (23, 0),
            Self::MemoryFull => (24, 0),
        };
        detail << KIND_BITS | kind
    }

    pub fn from_code(code: u64) -> Self {
        let detail = code >> KIND_BITS;
        match code as u8 {
            1 => Self::Done(detail),
            2 => Self::GuardFailed(detail),
            3 => Self::GuardTooOld(detail),
            4 => Self::GuardAhead(detail),
            6 => Self::IdReused,
            7 => Self::Full,
            8 => Self::Malformed,
            9 => Self::NoId,
            10 => Self::BadKey,
            11 => Self::ValueTooLarge,
            12 => Self::BatchTooLarge,
            13 => Self::TooManyNames,
            20 => Self::ConditionFailed(detail),
            21 => Self::Unobserved,
            22 => Self::TooManyProbes,
            23 => Self::TooMuchToObserve,
            24 => Self::MemoryFull,
            // Also for a later release's verdicts, since it is the one that claims nothing.
            _ => Self::Expired,
        }
    }

    /// Whether every later attempt under the same id gets this verdict too.
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Full | Self::Unobserved)
    }

    /// As a caller sees it.
    pub fn result(self) -> Result<u64, Status> {
        self.explained().map_err(|(reason, message)| reason.status(message))
    }

    pub fn outcome(self) -> Outcome {
        match self.explained() {
            Ok(version) => Outcome { version, ..Outcome::default() },
            Err((reason, message)) => reason.outcome(message),
        }
    }

    #[inline]
    fn explained(self) -> Result<u64, (Reason, String)> {
        Err(match self {
            Self::Done(number) => return Ok(number),
            Self::GuardFailed(guard) => {
                (Reason::GuardFailed, format!("the key of guard {guard} has changed: read it again"))
            }
            Self::GuardTooOld(guard) => {
                (Reason::VersionTooOld, format!("the version of guard {guard} is too old to check: read its key again"))
            }
            Self::GuardAhead(guard) => {
                (Reason::VersionAhead, format!("guard {guard} names a version that the grid has not reached"))
            }
            Self::ConditionFailed(condition) => {
                (Reason::ConditionFailed, format!("condition {condition} does not hold"))
            }
            Self::Expired => (Reason::IdExpired, "the request id has expired, or its session was never opened".into()),
            Self::IdReused => (Reason::IdReused, "the request id was used for a different request".into()),
            Self::Full => (
                Reason::BacklogFull,
                "earlier writes have yet to be taken by a shard or a stream's slowest consumer".into(),
            ),
            Self::Unobserved => {
                (Reason::BacklogFull, "the shards are too far behind to check conditions or return totals".into())
            }
            Self::MemoryFull => (
                Reason::MemoryFull,
                "the grid is full: a node is at its memory limit. Delete keys, add a node or raise `memory_bytes`"
                    .into(),
            ),
            Self::Malformed => (Reason::Malformed, "the batch is not a valid CommitRequest".into()),
            Self::NoId => (
                Reason::IdMissing,
                "a request needs a session or producer from the grid, and a sequence number from 1".into(),
            ),
            Self::BadKey => (Reason::BadKey, format!("a key must be 1 to {KEY_BYTES} bytes of UTF-8")),
            Self::ValueTooLarge => (Reason::ValueTooLarge, format!("a value is over the limit of {VALUE_BYTES} bytes")),
            Self::BatchTooLarge => {
                (Reason::RequestTooLarge, format!("the request is over the limit of {BATCH_BYTES} bytes"))
            }
            Self::TooManyProbes => (
                Reason::RequestTooLarge,
                format!("the batch is over the limit of {BATCH_PROBES} conditions and returned counters"),
            ),
            Self::TooMuchToObserve => (
                Reason::AnswerTooLarge,
                format!("the values that the conditions name are over the limit of {READ_BYTES} bytes"),
            ),
            Self::TooManyNames => (
                Reason::TooManyNames,
                "the partition has as many streams, or the stream as many consumers, as it can".into(),
            ),
        })
    }
}

/// A machine's reply to a command.
pub fn reply(verdicts: impl IntoIterator<Item = Verdict>) -> Bytes {
    Verdicts { verdicts: verdicts.into_iter().map(Verdict::code).collect() }.encode_to_vec().into()
}

/// The result of a command that held one request.
pub fn only_result(reply: Bytes) -> Result<u64, Status> {
    let verdicts = decode_reply::<Verdicts>(reply)?.verdicts;
    Verdict::from_code(verdicts.first().copied().unwrap_or_default()).result()
}

/// Folds a number into a running hash. Stored fingerprints depend on it.
pub fn mix(hash: u64, number: u64) -> u64 {
    let product = u128::from(hash ^ number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
