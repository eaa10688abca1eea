//! A file of protobuf messages, each compressed, and checksummed together with all before it.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use prost::Message;
use tallygrid_proto::limits::MESSAGE_BYTES;
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const MAGIC: &[u8; 16] = b"tallygrid backup";
const FORMAT: u32 = 1;
/// A frame has what one gRPC message had, though its rows may take more room in another order.
const FRAME_BYTES: usize = 4 * MESSAGE_BYTES;
pub const CUT_SHORT: &str = "it is cut short";

pub struct Writer {
    file: BufWriter<File>,
    checksum: u64,
}

impl Writer {
    pub fn new(file: File) -> Result<Self> {
        let mut file = BufWriter::new(file);
        file.write_all(&[&MAGIC[..], &FORMAT.to_le_bytes()].concat())?;
        Ok(Self { file, checksum: 0 })
    }

    pub fn write(&mut self, message: &impl Message) -> Result<()> {
        let encoded = message.encode_to_vec();
        let frame = lz4_flex::block::compress_prepend_size(&encoded);
        ensure!(encoded.len().max(frame.len()) <= FRAME_BYTES, "a part is over the limit of {FRAME_BYTES} bytes");
        self.checksum = xxh3_64_with_seed(&frame, self.checksum);
        let parts = [&(frame.len() as u32).to_le_bytes()[..], &self.checksum.to_le_bytes(), &frame];
        parts.iter().try_for_each(|part| self.file.write_all(part)).context("cannot write to the disk")
    }

    pub fn finish(self) -> Result<File> {
        self.file.into_inner().map_err(|error| error.into_error()).context("cannot write to the disk")
    }
}

pub struct Reader<'a> {
    file: BufReader<&'a File>,
    /// Of everything that has been read.
    pub checksum: u64,
}

impl<'a> Reader<'a> {
    /// Reads a file from its start.
    pub fn new(mut file: &'a File) -> Result<Self> {
        file.rewind().context("it must be a regular file, since it is checked whole before it is used")?;
        let mut reader = Self { file: BufReader::new(file), checksum: 0 };
        ensure!(reader.up_to(MAGIC.len())? == MAGIC, "it is not a tallygrid backup");
        let format = u32::from_le_bytes(reader.up_to(4)?.try_into().ok().context(CUT_SHORT)?);
        ensure!(format <= FORMAT, "it has format {format}, and this tallygrid reads format {FORMAT}: use a newer one");
        ensure!(format == FORMAT, "it is damaged in its header");
        Ok(reader)
    }

    /// The next message, or `None` where the file ends between two.
    pub fn read<M: Message + Default>(&mut self) -> Result<Option<M>> {
        let position = self.file.stream_position()?;
        let damaged = || format!("it is damaged after byte {position}");
        let head = self.up_to(12)?;
        if head.is_empty() {
            return Ok(None);
        }
        let (length, checksum) = head.split_first_chunk().filter(|_| head.len() == 12).context(CUT_SHORT)?;
        let length = u32::from_le_bytes(*length) as usize;
        ensure!(length <= FRAME_BYTES, damaged());
        let frame = self.up_to(length)?;
        ensure!(frame.len() == length, CUT_SHORT);
        self.checksum = xxh3_64_with_seed(&frame, self.checksum);
        ensure!(checksum == self.checksum.to_le_bytes(), damaged());
        let (size, block) = lz4_flex::block::uncompressed_size(&frame).with_context(damaged)?;
        ensure!(size <= FRAME_BYTES, damaged());
        let encoded = lz4_flex::block::decompress(block, size).with_context(damaged)?;
        M::decode(Bytes::from(encoded)).map(Some).with_context(damaged)
    }

    /// The items of all further messages.
    pub fn items<M: Message + Default, T>(mut self, items: fn(M) -> Vec<T>) -> impl Iterator<Item = Result<T>> {
        std::iter::from_fn(move || self.read().transpose()).flat_map(move |message| {
            let (items, error) =
                message.map_or_else(|error| (Vec::new(), Some(error)), |message| (items(message), None));
            items.into_iter().map(Ok).chain(error.map(Err))
        })
    }

    fn up_to(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        (&mut self.file).take(length as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(bytes: &[u8]) -> Result<Vec<String>> {
        let mut file = tempfile::tempfile()?;
        file.write_all(bytes)?;
        Reader::new(&file)?.items(|word| vec![word]).collect()
    }

    #[test]
    fn no_changed_bit_and_no_lost_frame_goes_unnoticed() -> Result<()> {
        let words = ["one", "two", "six"].map(String::from);
        let mut writer = Writer::new(tempfile::tempfile()?)?;
        words.iter().try_for_each(|word| writer.write(word))?;
        let (mut file, mut bytes) = (writer.finish()?, Vec::new());
        file.rewind()?;
        file.read_to_end(&mut bytes)?;
        assert_eq!(read_all(&bytes)?, words);

        for bit in 0..bytes.len() * 8 {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert!(read_all(&changed).is_err(), "bit {bit}");
        }
        let (header, frame) = (MAGIC.len() + 4, (bytes.len() - MAGIC.len() - 4) / 3);
        for length in 0..bytes.len() {
            let is_between_frames = length >= header && (length - header) % frame == 0;
            assert_eq!(read_all(&bytes[..length]).is_ok(), is_between_frames, "{length} bytes");
        }
        assert!(read_all(&[&bytes[..header + frame], &bytes[header + 2 * frame..]].concat()).is_err());
        Ok(())
    }
}
