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
use crate::metering::names::split_series;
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
    load UInt32, seconds UInt32, kind String, time DateTime ALIAS toDateTime(unix_time)";
const KEY: &str = "meter, quantity, unix_time, stream_offset, ordinal";
const TYPICAL_LINE_BYTES: usize = 96;
/// Keeps a query that names them well under the size that the server parses.
const SERIES_PER_QUERY: usize = 2000;

struct Tables(ClickHouse);

pub async fn open(url: &ClickHouseUrl) -> Result<(Arc<dyn Store>, Option<BasketLedger>)> {
    let client = url.client();
    client.run(LEDGER_TABLE).await?;
    let stored =
        client.run("SELECT ledger FROM tallygrid_ledger ORDER BY serial DESC LIMIT 1 FORMAT RowBinary").await?;
    let mut ledger = (!stored.is_empty()).then(|| BasketLedger::decode_length_delimited(stored)).transpose()?;
    let tables = Tables(client);
    if let Some(BasketLedger { baskets, offsets, .. }) = &mut ledger {
        for (basket, held) in baskets {
            tables.create(basket).await?;
            let count = format!("SELECT count() FROM {} FORMAT RowBinary", quoted('`', basket));
            if tables.0.run(count).await?.try_get_u64_le()? < held.rows {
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
            table::lines(rows).for_each(|line| put_line(&line, &mut body));
            self.0.run(body).await
        };
        try_join_all(rows.iter().map(insert)).await?;
        // Checked and advanced in one statement, so that a ledger never covers rows that a restore has taken away.
        let (serial, text) = (ledger.serial, ledger.encode_to_vec());
        let text: String = text.iter().map(|byte| format!("{byte:02x}")).collect();
        let advance = format!(
            "INSERT INTO tallygrid_ledger SELECT 1, {serial}, unhex('{text}') \
             WHERE (SELECT sum(serial) FROM (SELECT max(serial) AS serial FROM tallygrid_ledger)) + 1 = {serial}"
        );
        self.0.run(advance).await?;
        ensure!(self.serial().await? == Some(serial), "the database has been restored, or has another writer");
        Ok(())
    }

    async fn read(&self, basket: &str, after: String, mut only: Vec<String>) -> Result<ReadBasketResponse> {
        let table = quoted('`', basket);
        if only.is_empty() {
            return self.scan(&table, &after).await;
        }
        only.retain(|series| *series > after);
        let mut page = Gather::default();
        for only in only.chunks(SERIES_PER_QUERY) {
            let meters: Vec<_> = only.iter().map(|series| quoted('\'', split_series(series).0)).collect();
            let pairs: Vec<_> = only.iter().map(|series| pair(split_series(series))).collect();
            let condition = format!("meter IN ({}) AND (meter, quantity) IN ({})", meters.join(","), pairs.join(","));
            if !self.gather(&table, &condition, &mut page).await? {
                break;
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
    async fn scan(&self, table: &str, after: &str) -> Result<ReadBasketResponse> {
        // The index serves a comparison of one column, and not of a pair.
        let compare = |sign: char, key: (&str, &str), or_equal: &str| {
            format!("meter {sign}= {} AND (meter, quantity) {sign}{or_equal} {}", quoted('\'', key.0), pair(key))
        };
        let mut condition = compare('>', split_series(after), "");
        let query = format!(
            "SELECT meter, quantity FROM {table} WHERE {condition} ORDER BY meter, quantity \
             LIMIT {SCAN_ROWS}, 1 FORMAT RowBinary"
        );
        let last = self.0.run(query).await?;
        if !last.is_empty() {
            let mut last = &*last;
            condition += &format!(" AND {}", compare('<', (take_text(&mut last)?, take_text(&mut last)?), "="));
        }
        let mut page = Gather::default();
        self.gather(table, &condition, &mut page).await?;
        Ok(page.finish(!last.is_empty()))
    }

    /// Returns false once the page is full.
    async fn gather(&self, table: &str, condition: &str, page: &mut Gather) -> Result<bool> {
        let answer =
            self.0.run(format!("SELECT * FROM {table} WHERE {condition} ORDER BY {KEY} FORMAT RowBinary")).await?;
        let (mut rest, mut last_key) = (&*answer, None);
        while !rest.is_empty() {
            let Line { meter, quantity, row, ordinal } = take_line(&mut rest)?;
            let key = (meter, quantity, row.time, row.offset, ordinal);
            if last_key.replace(key) != Some(key) && !page.push(meter, quantity, row) {
                return Ok(false);
            }
        }
        Ok(true)
    }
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
