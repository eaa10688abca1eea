//! Scans: every shard's part of a range, page by page at one version, merged into one order, with the writes that
//! the shards have yet to get.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{OptionFuture, try_join_all};
use futures::{Stream, StreamExt, stream};
use prost::Message;
use tallygrid_proto::v1::{Counter, Kind, Reason, ScanRequest, ScanResponse, Value};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::{Grid, check_bounds};
use crate::host::stopping;
use crate::layout::GroupId;
use crate::peer::decode_reply;
use crate::wire::{ReadPoint, ScanPoint, ShardPage, ShardScan, call::Body};

/// A page closes once it has this much, which keeps it under the 4 MiB that a stub takes by default.
const PAGE_BYTES: usize = 1 << 20;
/// A scan whose caller takes no page for this long gives up its slot and its rows.
const STALL: Duration = Duration::from_secs(60);

enum Row {
    Value(Value),
    Counter(Counter),
}

impl Row {
    fn key(&self) -> &str {
        match self {
            Self::Value(value) => &value.key,
            Self::Counter(counter) => &counter.key,
        }
    }

    /// A shard's row after what has yet to reach it.
    fn after(self, undelivered: Option<Self>) -> Result<Self, Status> {
        let total = |row: &Counter| row.total.parse::<i128>().map_err(|_| Status::internal("a total is unreadable"));
        Ok(match (self, undelivered) {
            (Self::Counter(counter), Some(Self::Counter(gain))) => {
                Self::Counter(Counter { total: total(&counter)?.wrapping_add(total(&gain)?).to_string(), ..counter })
            }
            (row, put) => put.unwrap_or(row),
        })
    }
}

/// The values, then the counters.
fn rows(page: Option<ScanResponse>) -> VecDeque<Row> {
    let ScanResponse { values, counters, .. } = page.unwrap_or_default();
    values.into_iter().map(Row::Value).chain(counters.into_iter().map(Row::Counter)).collect()
}

/// The rows of one shard that have come and are not yet passed on, and where its next page starts.
struct Cursor {
    rows: VecDeque<Row>,
    next: Option<String>,
}

struct Scan {
    grid: Arc<Grid>,
    range: ScanRequest,
    point: Arc<ReadPoint>,
    cursors: Vec<Cursor>,
    /// What the shards lack at the version.
    undelivered: VecDeque<Row>,
    rows_left: u64,
    counters_follow: bool,
}

impl Grid {
    pub async fn scan(
        self: Arc<Self>,
        range: ScanRequest,
    ) -> Result<impl Stream<Item = Result<ScanResponse, Status>>, Status> {
        if range.kind() == Kind::Unspecified {
            return Err(Reason::Malformed.status("a scan needs a kind: KIND_VALUE, KIND_COUNTER or KIND_BOTH"));
        }
        check_bounds(&[&range.prefix, &range.start, &range.end])?;
        let counters_follow = range.kind() == Kind::Both;
        let slot = self.capacity.scans.take(1)?;
        let first_pages = |point: Arc<ReadPoint>| {
            try_join_all((0..self.shards.len()).map(|shard| self.page(shard, &point, range.clone())))
        };
        let ScanPoint { point, mut undelivered } =
            decode_reply(self.ask_leader(GroupId::Sequencer, Body::ScanPoint(range.clone())).await?)?;
        let at_once =
            OptionFuture::from(point.map(Arc::new).map(async |point| (point.clone(), first_pages(point).await)));
        let (point, cursors) = match at_once.await {
            Some((point, Ok(cursors))) => (point, cursors),
            Some((_, Err(status))) if status.code() != Code::OutOfRange => return Err(status),
            _ => {
                undelivered = None;
                self.at_a_read_point(u64::MAX >> (64 - self.shards.len()), first_pages).await?
            }
        };
        let rows_left = if range.limit == 0 { u64::MAX } else { range.limit };
        let mut scan =
            Scan { grid: self, range, point, cursors, undelivered: rows(undelivered), rows_left, counters_follow };
        let (sender, pages) = mpsc::channel(1);
        let paging = AbortOnDropHandle::new(tokio::spawn(async move {
            let _slot = slot;
            loop {
                let stalled = |_| Reason::VersionTooOld.status(format!("no page was taken for {STALL:?}: scan again"));
                let (page, is_last) = scan.next_page().await?;
                sender.send_timeout(Ok(page), STALL).await.map_err(stalled)?;
                if is_last {
                    return Ok(());
                }
            }
        }));
        let failure = async { paging.await.unwrap_or_else(|_| Err(stopping())).err().map(Err) };
        Ok(ReceiverStream::new(pages).chain(stream::once(failure).filter_map(std::future::ready)))
    }

    fn page(
        &self,
        shard: usize,
        point: &ReadPoint,
        range: ScanRequest,
    ) -> impl Future<Output = Result<Cursor, Status>> + use<'_> {
        let scan = ShardScan { last_write: point.last_writes[shard], range: Some(range) };
        async move {
            let page: ShardPage =
                decode_reply(self.ask_any_replica(GroupId::Shard(shard as u32), Body::Scan(scan)).await?)?;
            Ok(Cursor { rows: rows(page.rows), next: page.next })
        }
    }
}

impl Scan {
    /// The next page, and whether it is the last.
    async fn next_page(&mut self) -> Result<(ScanResponse, bool), Status> {
        let (mut page, mut bytes) = (ScanResponse { version: self.point.version, ..ScanResponse::default() }, 0);
        while bytes < PAGE_BYTES {
            bytes += match self.next_row().await? {
                Some(Row::Value(value)) => page.values.push_mut(value).encoded_len(),
                Some(Row::Counter(counter)) => page.counters.push_mut(counter).encoded_len(),
                None => return Ok((page, true)),
            };
            self.rows_left -= 1;
        }
        Ok((page, false))
    }

    async fn next_row(&mut self) -> Result<Option<Row>, Status> {
        while self.rows_left > 0 {
            let upcoming = self.cursors.iter().enumerate().filter_map(|(shard, cursor)| {
                Some((cursor.rows.front().map(Row::key).or(cursor.next.as_deref())?, shard))
            });
            let (upcoming, is_at_counters) = (upcoming.min(), self.range.kind() == Kind::Counter);
            let is_due = |row: &Row| matches!(row, Row::Counter(_)) == is_at_counters;
            let is_first = |row: &Row| upcoming.is_none_or(|(key, _)| row.key() < key);
            // No shard has this key yet.
            if let Some(row) = self.undelivered.pop_front_if(|row| is_due(row) && is_first(row)) {
                return Ok(Some(row));
            }
            let Some((_, shard)) = upcoming else {
                if !std::mem::take(&mut self.counters_follow) {
                    break;
                }
                self.range.set_kind(Kind::Counter);
                self.cursors.iter_mut().for_each(|cursor| cursor.next = Some(self.range.start.clone()));
                continue;
            };
            if let Some(row) = self.cursors[shard].rows.pop_front() {
                let undelivered = self.undelivered.pop_front_if(|later| is_due(later) && later.key() == row.key());
                return row.after(undelivered).map(Some);
            }
            let rest = ScanRequest { start: self.cursors[shard].next.take().unwrap_or_default(), ..self.range.clone() };
            self.cursors[shard] = self.grid.page(shard, &self.point, rest).await?;
        }
        Ok(None)
    }
}
