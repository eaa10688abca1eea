//! A file or a pipe as UTF-8 text that can be read again from its start.

use std::fs::File;
use std::io::{self, Cursor, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::time::Duration;

use anyhow::{Result, bail};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const PIPE_CHUNK_BYTES: usize = 64 << 10;
/// When this many chunks wait, the writer of the pipe is held up.
const PIPE_CHUNKS: usize = 16;
/// A read from a silent pipe gives up after this, so that the rows before the silence can be sent.
const PIPE_PATIENCE: Duration = Duration::from_millis(50);

/// What a file is, by its first bytes, and what to do about it.
const FOREIGN_FORMATS: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "an Excel or OpenDocument workbook, or a zip archive: save the sheet as CSV, or unpack it"),
    (b"\xd0\xcf\x11\xe0", "an Excel 97 workbook: save the sheet as CSV"),
    (b"\xfd7zX", "packed with xz: pipe it in, as in `xzcat FILE | tallygrid ingest -`"),
    (b"\x28\xb5\x2f\xfd", "packed with zstd: pipe it in, as in `zstdcat FILE | tallygrid ingest -`"),
    (b"BZh9", "packed with bzip2: pipe it in, as in `bzcat FILE | tallygrid ingest -`"),
    (b"PAR1", "a Parquet file: export it as CSV"),
    (b"%PDF", "a PDF document: ask for the data as CSV"),
    (b"100,NEM1", "a NEM12 or NEM13 file: convert it to CSV with a row for each reading"),
];

type Text = Box<dyn Read + Send>;

/// Reading from a pipe fails with [`ErrorKind::WouldBlock`] while the pipe is silent.
pub struct Input {
    source: Source,
    encoding: Option<&'static Encoding>,
    bytes_read: Arc<AtomicU64>,
}

enum Source {
    File { path: PathBuf, length: u64, text: Text },
    Pipe(Pipe),
}

impl Input {
    /// Opens a path; `-` is standard input. Without an encoding, text is UTF-8, or what its byte-order mark says.
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self> {
        if path == Path::new("-") {
            return Ok(Self::pipe(io::stdin(), encoding));
        }
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Ok(Self::pipe(file, encoding));
        }
        let bytes_read = Arc::default();
        let text = decode(file, encoding, &bytes_read)?;
        Ok(Self { source: Source::File { path: path.into(), length: metadata.len(), text }, encoding, bytes_read })
    }

    pub fn pipe(raw: impl Read + Send + 'static, encoding: Option<&'static Encoding>) -> Self {
        let bytes_read = Arc::default();
        let counter = Arc::clone(&bytes_read);
        let (sender, chunks) = sync_channel(PIPE_CHUNKS);
        let reading = move || -> Result<()> {
            let forward = || {
                let mut text = decode(raw, encoding, &counter)?;
                let mut chunk = vec![0; PIPE_CHUNK_BYTES];
                while let length @ 1.. = text.read(&mut chunk)? {
                    sender.send(Ok(chunk[..length].to_vec()))?;
                }
                Ok(())
            };
            forward().or_else(|error| Ok(sender.send(Err(error))?))
        };
        std::thread::spawn(reading);
        Self { source: Source::Pipe(Pipe { chunks, held: Cursor::default(), keeps: true }), encoding, bytes_read }
    }

    /// The bytes read so far, before unpacking, and the length of a file.
    pub fn progress(&self) -> (u64, Option<u64>) {
        let length = match self.source {
            Source::File { length, .. } => Some(length),
            Source::Pipe(_) => None,
        };
        (self.bytes_read.load(Relaxed), length)
    }

    /// How much of a pipe is held in memory for the next [`Input::rewind`]. `None` for a file.
    pub(super) fn held_bytes(&self) -> Option<usize> {
        match &self.source {
            Source::File { .. } => None,
            Source::Pipe(pipe) => Some(pipe.held.get_ref().len()),
        }
    }

    /// Whether all that a pipe holds has been read since the last rewind.
    pub(super) fn is_replayed(&self) -> bool {
        matches!(&self.source, Source::Pipe(pipe) if pipe.is_drained())
    }

    /// Returns to the start. After the `last` time, a pipe no longer keeps what it reads.
    pub(super) fn rewind(&mut self, last: bool) -> Result<()> {
        match &mut self.source {
            Source::File { path, text, .. } => {
                self.bytes_read.store(0, Relaxed);
                *text = decode(File::open(path)?, self.encoding, &self.bytes_read)?;
            }
            Source::Pipe(pipe) => {
                pipe.held.set_position(0);
                pipe.keeps = !last;
            }
        }
        Ok(())
    }
}

impl Read for Input {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.source {
            Source::File { text, .. } => text.read(buffer),
            Source::Pipe(pipe) => pipe.read(buffer),
        }
    }
}

struct Pipe {
    chunks: Receiver<Result<Vec<u8>>>,
    held: Cursor<Vec<u8>>,
    keeps: bool,
}

impl Pipe {
    fn is_drained(&self) -> bool {
        self.held.position() == self.held.get_ref().len() as u64
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.is_drained() {
            match self.chunks.recv_timeout(PIPE_PATIENCE) {
                Ok(Ok(chunk)) if self.keeps => self.held.get_mut().extend(chunk),
                Ok(Ok(chunk)) => self.held = Cursor::new(chunk),
                Ok(Err(error)) => return Err(io::Error::other(error)),
                Err(RecvTimeoutError::Timeout) => return Err(ErrorKind::WouldBlock.into()),
                Err(RecvTimeoutError::Disconnected) => {}
            }
        }
        self.held.read(buffer)
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&length| _ = self.1.fetch_add(length as u64, Relaxed))
    }
}

fn decode(raw: impl Read + Send + 'static, encoding: Option<&'static Encoding>, read: &Arc<AtomicU64>) -> Result<Text> {
    let mut raw = Counted(raw, read.clone());
    let mut magic = Vec::new();
    raw.by_ref().take(8).read_to_end(&mut magic)?;
    if let Some((_, what)) = FOREIGN_FORMATS.iter().find(|(start, _)| magic.starts_with(start)) {
        bail!("tallygrid reads CSV and JSON Lines, and this is {what}");
    }
    let packed = magic.starts_with(&GZIP_MAGIC);
    let raw = Cursor::new(magic).chain(raw);
    let bytes: Text = if packed { Box::new(MultiGzDecoder::new(raw)) } else { Box::new(raw) };
    let mut decoder = DecodeReaderBytesBuilder::new();
    Ok(Box::new(decoder.encoding(encoding).bom_override(true).utf8_passthru(true).strip_bom(true).build(bytes)))
}
