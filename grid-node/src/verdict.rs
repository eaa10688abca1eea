use tallygrid_proto::limits::{BATCH_BYTES, KEY_BYTES, VALUE_BYTES};
use tonic::Status;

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
            // Also for a later release's verdicts, since it is the one that claims nothing.
            _ => Self::Expired,
        }
    }

    /// As a caller sees it.
    pub fn result(self) -> Result<u64, Status> {
        Err(match self {
            Self::Done(number) => return Ok(number),
            Self::GuardFailed(guard) => Status::aborted(format!("the key of guard {guard} has changed: read it again")),
            Self::GuardTooOld(guard) => {
                Status::out_of_range(format!("the version of guard {guard} is too old to check: read its key again"))
            }
            Self::GuardAhead(guard) => {
                Status::invalid_argument(format!("guard {guard} names a version that the grid has not reached"))
            }
            Self::Expired => Status::failed_precondition("the request id has expired, or its session was never opened"),
            Self::IdReused => Status::already_exists("the request id was used for a different request"),
            Self::Full => Status::resource_exhausted(
                "earlier writes have yet to be taken by a shard or a stream's slowest consumer",
            ),
            Self::Malformed => Status::invalid_argument("the batch is not a valid CommitRequest"),
            Self::NoId => Status::invalid_argument(
                "a request needs a session or producer from the grid, and a sequence number from 1",
            ),
            Self::BadKey => Status::invalid_argument(format!("a key must be 1 to {KEY_BYTES} bytes of UTF-8")),
            Self::ValueTooLarge => {
                Status::invalid_argument(format!("a value is over the limit of {VALUE_BYTES} bytes"))
            }
            Self::BatchTooLarge => {
                Status::invalid_argument(format!("the request is over the limit of {BATCH_BYTES} bytes"))
            }
            Self::TooManyNames => Status::invalid_argument(
                "the partition has as many streams, or the stream as many consumers, as it can",
            ),
        })
    }
}

/// A machine's reply to a command.
pub fn reply(verdicts: impl IntoIterator<Item = Verdict>) -> bytes::Bytes {
    prost::Message::encode_to_vec(&crate::wire::Verdicts {
        verdicts: verdicts.into_iter().map(Verdict::code).collect(),
    })
    .into()
}

/// The result of a command that held one request.
pub fn only_result(reply: bytes::Bytes) -> Result<u64, Status> {
    let verdicts = crate::peer::decode_reply::<crate::wire::Verdicts>(reply)?.verdicts;
    Verdict::from_code(verdicts.first().copied().unwrap_or_default()).result()
}

/// Folds a number into a running hash. Stored fingerprints depend on it.
pub fn mix(hash: u64, number: u64) -> u64 {
    let product = u128::from(hash ^ number ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
    (product >> 64) as u64 ^ product as u64
}
