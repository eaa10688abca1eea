//! The gRPC API of tallygrid: the code generated from `tallygrid/v1/*.proto`, and the limits and transport settings
//! that both ends of a connection share.

pub mod keyspace;
pub mod limits;
pub mod planted;
mod reason;
pub mod slots;
pub mod transport;

use bytes::{Buf, BufMut, Bytes};
use prost::DecodeError;
use prost::encoding::{DecodeContext, WireType, skip_field};

/// Messages, clients and servers of the `tallygrid.v1` package.
#[allow(clippy::doc_overindented_list_items, clippy::doc_lazy_continuation)] // the comments are written for .proto files
pub mod v1 {
    tonic::include_proto!("tallygrid.v1");
}

/// gRPC's standard health check.
pub mod health {
    tonic::include_proto!("grpc.health.v1");
}

/// Every .proto file, with its comments, as an encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");

/// A `CommitRequest` as the server gets it. Decoding it would cost time, and drop any field from a later release, which
/// might be a condition.
#[derive(Debug, Default)]
pub struct EncodedBatch(pub Bytes);

impl prost::Message for EncodedBatch {
    fn merge(&mut self, mut encoded: impl Buf) -> Result<(), DecodeError> {
        self.0 = encoded.copy_to_bytes(encoded.remaining());
        Ok(())
    }

    /// Only for a message within another, which this never is.
    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        rest: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(kind, tag, rest, context)
    }

    fn encode_raw(&self, out: &mut impl BufMut) {
        out.put_slice(&self.0);
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// `CommitStreamRequest` with each batch left encoded, which is the same on the wire. Batches travel like this from the
/// client's builder to the sequencer's log.
#[derive(Clone, PartialEq, prost::Message)]
pub struct EncodedBatches {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pub batches: Vec<Bytes>,
}

/// The numbers of the fields of `CommitRequest`, for the code that writes and reads batches without building one.
pub mod commit_field {
    pub const SESSION: u32 = 1;
    pub const SEQUENCE: u32 = 2;
    pub const GUARD: u32 = 3;
    pub const DELETE: u32 = 4;
    pub const COUNTER_DELETE: u32 = 5;
    pub const PUT: u32 = 6;
    pub const INCREMENT: u32 = 7;
    pub const EXPIRY: u32 = 8;
    pub const CONDITION: u32 = 9;
    pub const RETURN_COUNTER: u32 = 10;
}
