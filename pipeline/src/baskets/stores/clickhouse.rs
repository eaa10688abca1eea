//! Baskets as ClickHouse tables.
//!
//! There are no transactions, so the rows go in first and the ledger after them. Rows that a crash leaves ahead of the
//! ledger are written again under the same key: the table's engine merges them in time, and reads skip them until then.
//! Nor does the server sync its inserts, so a table that has fewer rows than its ledger counts is copied afresh.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut};
use futures::future::try_join_all;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};
use tallygrid_proto::v1::{BasketGap, BasketLedger, ReadBasketResponse};

use super::Store;
use super::table::{self, Gather, Line, SCAN_ROWS};
use crate::baskets::rows::Rows;
use crate::metering::names::{partition_of, split_series};
use crate::metering::row::Row;
use crate::store::{ClickHouse, ClickHouseUrl};

/// Each insert makes a part that the server must merge later, so they are few and large.
const RUN_ROWS: u32 = 400_000;

const LEDGER_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS tallygrid_ledger (one UInt8, serial UInt64, ledger String)
    ENGINE = ReplacingMergeTree(serial) ORDER BY one";
/// `DateTime` starts in 1970, so it is only a view of the time.
const COLUMNS: &str = "
    meter String, quantity String, unix_time Int64, millionths Int64, stream_offset UInt64, ordinal UInt32,
    load UInt32, seconds UInt32, kind String, stream_partition UInt32,
    time DateTime ALIAS toDateTime(unix_time)";
const SELECTED: &str = "meter, quantity, unix_time, millionths, stream_offset, ordinal, load, seconds, kind";
const KEY: &str = "meter, quantity, unix_time, stream_offset, ordinal";
const TYPICAL_LINE_BYTES: usize = 96;
/// Keeps a query that names them well under the size that the server parses.
const SERIES_PER_QUERY: usize = 2000;

struct Tables(ClickHouse);

pub async fn open(url: &ClickHouseUrl) -> Result<(Arc<dyn Store>, Option<BasketLedger>)> {
    let tables = Tables(url.client());
    tables.0.run(LEDGER_TABLE).await?;
    let mut ledger = tables.ledger().await?;
    if let Some(BasketLedger { baskets, offsets, .. }) = &mut ledger {
        for (basket, held) in baskets {
            tables.create(basket).await?;
            if tables.count(basket, offsets, &held.gaps).await? < held.rows {
                tracing::warn!(basket, "{url} has lost rows: copying the basket again");
                (held.rows, held.gaps) = (0, vec![BasketGap { to: offsets.clone(), ..BasketGap::default() }]);
            }
        }
    }
    Ok((Arc::new(tables), ledger))
}

#[tonic::async_trait]
impl Store for Tables {
    async fn create(&self, basket: &str) -> Result<()> {
        let table = quoted('`', basket);
        let engine = format!("ENGINE = ReplacingMergeTree ORDER BY ({KEY})");
        self.0.run(format!("CREATE TABLE IF NOT EXISTS {table} ({COLUMNS}) {engine}")).await.map(drop)
    }

    async fn remove(&self, basket: &str) -> Result<()> {
        self.0.run(format!("DROP TABLE IF EXISTS {}", quoted('`', basket))).await.map(drop)
    }

    async fn write(&self, rows: Vec<Rows>, ledger: &BasketLedger) -> Result<()> {
        let insert = async |rows: &Rows| {
            let mut body = format!("INSERT INTO {} FORMAT RowBinary\n", quoted('`', &rows.basket)).into_bytes();
            body.reserve(rows.count() * TYPICAL_LINE_BYTES);
            for line in table::lines(rows) {
                put_line(&line, &mut body);
                body.put_u32_le(partition_of(line.meter, ledger.offsets.len() as u32));
            }
            self.0.run(body).await
        };
        try_join_all(rows.iter().map(insert)).await?;
        // Checked and advanced in one statement, so that a ledger never covers rows that a restore has taken away.
        let serial = ledger.serial;
        let text = hex::encode(ledger.encode_to_vec());
        let advance = format!(
            "INSERT INTO tallygrid_ledger SELECT 1, {serial}, unhex('{text}') \
             WHERE (SELECT sum(serial) FROM (SELECT max(serial) AS serial FROM tallygrid_ledger)) + 1 = {serial}"
        );
        self.0.run(advance).await?;
        let is_stored = self.ledger().await?.as_ref() == Some(ledger);
        ensure!(is_stored, "the database has been restored, or has another writer");
        Ok(())
    }

    async fn read(&self, basket: &str, after: String, mut only: Vec<String>) -> Result<ReadBasketResponse> {
        let table = quoted('`', basket);
        let mut page = Gather::default();
        if only.is_empty() {
            let is_done = self.gather(&table, &compare('>', "", split_series(&after)), &mut page).await?;
            return Ok(page.finish(!is_done));
        }
        only.retain(|series| *series > after);
        for only in only.chunks(SERIES_PER_QUERY) {
            let meters: Vec<_> = only.iter().map(|series| quoted('\'', split_series(series).0)).collect();
            let pairs: Vec<_> = only.iter().map(|series| pair(split_series(series))).collect();
            let condition = format!("meter IN ({}) AND (meter, quantity) IN ({})", meters.join(","), pairs.join(","));
            if !self.gather(&table, &condition, &mut page).await? {
                return Ok(page.finish(true));
            }
        }
        Ok(page.finish(false))
    }

    fn run_rows(&self) -> u32 {
        RUN_ROWS
    }

    async fn serial(&self) -> Result<Option<u64>> {
        let mut stored = self.0.run("SELECT max(serial) FROM tallygrid_ledger FORMAT RowBinary").await?;
        Ok(Some(stored.try_get_u64_le()?))
    }
}

impl Tables {
    async fn ledger(&self) -> Result<Option<BasketLedger>> {
        let newest = "SELECT ledger FROM tallygrid_ledger ORDER BY serial DESC, ledger LIMIT 1 FORMAT RowBinary";
        let stored = self.0.run(newest).await?;
        Ok((!stored.is_empty()).then(|| BasketLedger::decode_length_delimited(stored)).transpose()?)
    }

    /// The distinct rows that a ledger with these offsets and gaps covers. Others would make up for rows that are lost.
    async fn count(&self, basket: &str, offsets: &[u64], gaps: &[BasketGap]) -> Result<u64> {
        let is_before =
            |offsets: &[u64]| format!("stream_offset < {:?}[stream_partition + 1]", [offsets, &[0]].concat());
        let mut query = format!("SELECT count() FROM {} FINAL WHERE {}", quoted('`', basket), is_before(offsets));
        for BasketGap { from, to, after } in gaps {
            let (from, to, after) = (is_before(from), is_before(to), pair(split_series(after)));
            query += &format!(" AND ({from} OR NOT ({to}) OR (meter, quantity) <= {after})");
        }
        Ok(self.0.run(query + " FORMAT RowBinary").await?.try_get_u64_le()?)
    }

    /// Adds the first series that meet a condition, up to about [`SCAN_ROWS`] rows. Says whether that was all of them.
    async fn gather(&self, table: &str, condition: &str, page: &mut Gather) -> Result<bool> {
        let mut lines = format!("FROM {table} WHERE {condition}");
        let query = format!("SELECT meter, quantity {lines} ORDER BY meter, quantity LIMIT {SCAN_ROWS}, 1");
        let last = self.0.run(query + " FORMAT RowBinary").await?;
        if !last.is_empty() {
            let mut last = &*last;
            lines += &format!(" AND {}", compare('<', "=", (take_text(&mut last)?, take_text(&mut last)?)));
        }
        let answer = self.0.run(format!("SELECT {SELECTED} {lines} ORDER BY {KEY} FORMAT RowBinary")).await?;
        let (mut rest, mut last_key) = (&*answer, None);
        while !rest.is_empty() {
            let Line { meter, quantity, row, ordinal } = take_line(&mut rest)?;
            let key = (meter, quantity, row.time, row.offset, ordinal);
            if last_key.replace(key) != Some(key) && !page.push(meter, quantity, row) {
                return Ok(false);
            }
        }
        Ok(last.is_empty())
    }
}

/// The index serves a comparison of one column, and not of a pair, so this makes both.
fn compare(sign: char, or_equal: &str, series: (&str, &str)) -> String {
    format!("meter {sign}= {} AND (meter, quantity) {sign}{or_equal} {}", quoted('\'', series.0), pair(series))
}

fn quoted(mark: char, text: &str) -> String {
    format!("{mark}{}{mark}", text.replace('\\', "\\\\").replace(mark, &format!("\\{mark}")))
}

fn pair((meter, quantity): (&str, &str)) -> String {
    format!("({},{})", quoted('\'', meter), quoted('\'', quantity))
}

fn put_line(Line { meter, quantity, row, ordinal }: &Line, out: &mut Vec<u8>) {
    put_text(meter, out);
    put_text(quantity, out);
    out.put_i64_le(row.time);
    out.put_i64_le(row.value);
    out.put_u64_le(row.offset);
    out.put_u32_le(*ordinal);
    out.put_u32_le(row.load);
    out.put_u32_le(row.seconds);
    put_text(row.kind.name(), out);
}

fn take_line<'a>(rest: &mut &'a [u8]) -> Result<Line<'a>> {
    let (meter, quantity) = (take_text(rest)?, take_text(rest)?);
    let (time, value, offset) = (rest.try_get_i64_le()?, rest.try_get_i64_le()?, rest.try_get_u64_le()?);
    let (ordinal, load, seconds) = (rest.try_get_u32_le()?, rest.try_get_u32_le()?, rest.try_get_u32_le()?);
    let kind = table::kind(take_text(rest)?)?;
    Ok(Line { meter, quantity, row: Row { time, value, offset, load, seconds, kind }, ordinal })
}

fn put_text(text: &str, out: &mut Vec<u8>) {
    encode_varint(text.len() as u64, out);
    out.put_slice(text.as_bytes());
}

fn take_text<'a>(rest: &mut &'a [u8]) -> Result<&'a str> {
    let length = decode_varint(rest)? as usize;
    Ok(str::from_utf8(rest.split_off(..length).context("ClickHouse's answer is cut short")?)?)
}
