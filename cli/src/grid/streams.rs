//! `tallygrid streams`: append-only logs of records, and their consumers.

use std::io::{BufRead, Read};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use tallygrid_client::{Client, Partition};
use tallygrid_proto::limits::{BATCH_BYTES, RECORD_OVERHEAD_BYTES};
use tallygrid_proto::v1::DescribeResponse;
use tokio::sync::mpsc;

use crate::Global;
use crate::output::{Cell, shown};

/// An append takes the lines that are waiting, up to about this much, and a fetch as much.
const CALL_BYTES: usize = 1 << 20;
/// Leaves room in an append for the lines before it and the request's other fields.
const LINE_BYTES: usize = BATCH_BYTES - 2 * CALL_BYTES;
/// Appends that wait for the one in flight.
const WAITING_APPENDS: usize = 1;
const FOLLOW_WAIT: Duration = Duration::from_secs(5);

#[derive(Subcommand)]
pub enum Command {
    /// List the streams that are in use, one row for each partition
    List,
    /// Show a stream's consumers, and how far behind each is
    Describe { stream: String },
    /// Append records, together and once, or else the lines of standard input as they come
    #[command(after_help = "Examples:\n  tallygrid streams append orders first second\n  \
                            tail -f app.log | tallygrid streams append log")]
    Append {
        #[command(flatten)]
        place: Place,
        #[arg(value_name = "RECORD")]
        records: Vec<String>,
    },
    /// Print a partition's records
    #[command(after_help = "Example:\n  tallygrid streams read orders --from 1 --follow")]
    Read {
        #[command(flatten)]
        place: Place,
        /// Start at this offset [default: the first that is kept]
        #[arg(long, value_name = "OFFSET")]
        from: Option<u64>,
        /// Stop after this many records
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
        /// Wait for further records, until interrupted
        #[arg(long)]
        follow: bool,
    },
    /// Register a consumer, or move it forward; records before the slowest consumer are deleted
    Hold {
        #[command(flatten)]
        place: Place,
        consumer: String,
        /// The first record that it still needs
        #[arg(default_value_t = 0)]
        offset: u64,
    },
    /// Forget a consumer, in every partition
    Release { stream: String, consumer: String },
}

#[derive(Args)]
pub struct Place {
    stream: String,
    /// The partition's number, from 0
    #[arg(long, value_name = "K", default_value_t = 0)]
    partition: u32,
}

impl Place {
    fn open(&self, client: &Client) -> Partition {
        client.partition(&self.stream, self.partition)
    }
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let client = global.client()?;
    match command {
        Command::List => {
            let mut rows = global.rows(&["stream", "partition", "start", "end", "bytes", "consumers"]);
            for (stream, partition, extent) in client.streams().await? {
                let (start, end, bytes) = (extent.start_offset.into(), extent.end_offset.into(), extent.retained_bytes);
                rows.write([stream.into(), partition.into(), start, end, bytes.into(), extent.holds.len().into()])?;
            }
            rows.finish()
        }
        Command::Describe { stream } => {
            let extents = extents(&client, &stream).await?;
            let mut rows = global.rows(&["partition", "start", "end", "consumer", "offset", "behind"]);
            for (partition, DescribeResponse { start_offset, end_offset, holds, .. }) in extents {
                for hold in holds.iter().map(Some).chain(holds.is_empty().then_some(None)) {
                    let (consumer, offset) = (hold.map(|(name, _)| name), hold.map(|(_, offset)| *offset));
                    let behind = offset.map(|offset| end_offset - offset).into();
                    let (start, end) = (start_offset.into(), end_offset.into());
                    rows.write([partition.into(), start, end, consumer.into(), offset.into(), behind])?;
                }
            }
            rows.finish()
        }
        Command::Append { place, records } => append(&place.open(&client), records).await,
        Command::Read { place, from, limit, follow } => read(&place.open(&client), from, limit, follow, global).await,
        Command::Hold { place, consumer, offset } => {
            let offset = place.open(&client).hold(&consumer, offset).await?;
            eprintln!("The hold stands at offset {offset}.");
            Ok(())
        }
        Command::Release { stream, consumer } => {
            let mut extents = extents(&client, &stream).await?;
            extents.retain(|(_, extent)| extent.holds.contains_key(&consumer));
            ensure!(!extents.is_empty(), "the stream `{stream}` has no consumer `{consumer}`");
            for (partition, _) in extents {
                client.partition(&stream, partition).release(&consumer).await?;
            }
            Ok(())
        }
    }
}

async fn extents(client: &Client, stream: &str) -> Result<Vec<(u32, DescribeResponse)>> {
    let named = client.streams().await?.into_iter().filter(|(name, ..)| name == stream);
    let extents: Vec<_> = named.map(|(_, partition, extent)| (partition, extent)).collect();
    ensure!(!extents.is_empty(), "the stream `{stream}` has had no record and has no consumer");
    Ok(extents)
}

async fn append(partition: &Partition, records: Vec<String>) -> Result<()> {
    let (sender, mut appends) = mpsc::channel(WAITING_APPENDS);
    std::thread::spawn(move || {
        let send = |records| sender.blocking_send(Ok(records)).is_ok();
        if !records.is_empty() {
            send(records.into_iter().map(String::into_bytes).collect());
        } else if let Err(error) = read_lines(send) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    let (mut count, mut first) = (0, None);
    let appending = async {
        while let Some(records) = appends.recv().await.transpose()? {
            let appended = records.len();
            first = first.or(Some(partition.append(records.into_iter().map(Into::into).collect()).await?));
            count += appended;
        }
        anyhow::Ok(())
    };
    appending.await.with_context(|| format!("after {count} records"))?;
    let records = if count == 1 { "record" } else { "records" };
    eprintln!("Appended {count} {records}{}.", first.map(|first| format!(", from offset {first}")).unwrap_or_default());
    Ok(())
}

/// Sends the lines of standard input, without their ends, whenever no further whole one is at hand.
fn read_lines(send: impl Fn(Vec<Vec<u8>>) -> bool) -> Result<()> {
    let mut input = std::io::BufReader::with_capacity(CALL_BYTES, std::io::stdin());
    let (mut lines, mut bytes) = (Vec::new(), 0);
    loop {
        let mut line = Vec::new();
        let length = (&mut input).take(LINE_BYTES as u64 + 2).read_until(b'\n', &mut line);
        if length.context("cannot read standard input")? == 0 {
            return Ok(());
        }
        if line.pop_if(|last| *last == b'\n').is_some() {
            line.pop_if(|last| *last == b'\r');
        }
        ensure!(line.len() <= LINE_BYTES, "a line is over the limit of {LINE_BYTES} bytes");
        bytes += lines.push_mut(line).len() + RECORD_OVERHEAD_BYTES as usize;
        if bytes >= CALL_BYTES || !input.buffer().contains(&b'\n') {
            bytes = 0;
            if !send(std::mem::take(&mut lines)) {
                return Ok(());
            }
        }
    }
}

async fn read(
    partition: &Partition,
    from: Option<u64>,
    limit: Option<u64>,
    follow: bool,
    global: &Global,
) -> Result<()> {
    let extent = partition.describe().await?;
    let mut offset = from.unwrap_or(extent.start_offset);
    let end = offset.saturating_add(limit.unwrap_or(u64::MAX)).min(if follow { u64::MAX } else { extent.end_offset });
    let mut rows = global.rows(&["offset", "record"]);
    while offset < end {
        let records = partition.fetch(offset, CALL_BYTES as u32, FOLLOW_WAIT).await?.records;
        for (at, record) in (offset..end).zip(&records) {
            rows.write([Cell::from(at), shown(record)])?;
        }
        offset += records.len() as u64;
        if follow {
            rows.flush()?;
        }
    }
    rows.finish()
}
