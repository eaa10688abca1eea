//! The format of metering's values in the grid.

use prost::Message;
use tonic::Status;

const FORMAT: u8 = 1;

pub fn encode(message: &impl Message) -> Vec<u8> {
    let mut value = Vec::with_capacity(1 + message.encoded_len());
    value.push(FORMAT);
    message.encode_raw(&mut value);
    value
}

pub fn decode<M: Message + Default>(value: &[u8]) -> Result<M, Status> {
    let [FORMAT, message @ ..] = value else {
        return Err(Status::data_loss("the grid holds metering data in a format that this version does not read"));
    };
    M::decode(message).map_err(|error| Status::data_loss(format!("the grid holds damaged metering data: {error}")))
}
