//! The limits that the .proto files state.

pub const KEY_BYTES: usize = 1024;
pub const VALUE_BYTES: usize = 1 << 20;
/// One encoded batch, or one append to a stream.
pub const BATCH_BYTES: usize = 8 << 20;
/// The conditions and returned counters of one batch, together.
pub const BATCH_PROBES: usize = 1024;
/// The batches in one message of a commit stream, and those unanswered on it. Well inside a session's window.
pub const MESSAGE_BATCHES: usize = 32_768;
/// One message to the grid's or the streams' service.
pub const REQUEST_BYTES: usize = 16 << 20;
/// Appends to a stream are turned away while a partition holds this much of it.
pub const STREAM_CAPACITY_BYTES: u64 = 256 << 20;
/// What a record counts for besides its bytes, so that tiny ones are bounded too.
pub const RECORD_OVERHEAD_BYTES: u64 = 64;
/// Keys in one read.
pub const READ_KEYS: usize = 100_000;
/// The keys and values in the answer to one read.
pub const READ_BYTES: usize = 64 << 20;
/// The name of a stream or of a consumer.
pub const NAME_BYTES: usize = 255;
/// Any gRPC message. It leaves room around the largest read.
pub const MESSAGE_BYTES: usize = READ_BYTES + (8 << 20);
