//! Baskets as PostgreSQL tables. Rows go in by COPY, in one transaction with the ledger.

use std::pin::pin;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::{BufMut, Bytes};
use futures::{SinkExt, TryStreamExt};
use prost::Message;
use tallygrid_proto::v1::{BasketLedger, ReadBasketResponse};
use tokio::sync::Mutex;
use tokio_postgres::{Client, RowStream};

use super::Store;
use super::table::{self, Gather, Line, SCAN_ROWS};
use crate::baskets::rows::Rows;
use crate::metering::names::split_series;
use crate::metering::row::Row;
use crate::store::PostgresUrl;

/// PostgreSQL counts time from the year 2000.
const EPOCH_SECONDS: i64 = 946_684_800;
const MICROS: i64 = 1_000_000;
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
const COPY_MESSAGE_BYTES: usize = 64 << 10;

/// Enough to make the commit a small part of a write.
const RUN_ROWS: u32 = 200_000;

const LEDGER_TABLE: &str = "
    CREATE TABLE IF NOT EXISTS tallygrid_ledger (one boolean PRIMARY KEY, serial bigint NOT NULL, ledger bytea);
    INSERT INTO tallygrid_ledger VALUES (true, 0, NULL) ON CONFLICT DO NOTHING";
/// The collation makes the table's order the byte order of series.
const COLUMNS: &str = r#"
    meter text COLLATE "C" NOT NULL, quantity text COLLATE "C" NOT NULL, time timestamptz NOT NULL,
    millionths bigint NOT NULL, stream_offset bigint NOT NULL, ordinal integer NOT NULL, load bigint NOT NULL,
    seconds bigint NOT NULL, kind text NOT NULL, PRIMARY KEY (meter, quantity, time, stream_offset, ordinal)"#;
const SELECTED: &str = "meter, quantity, date_part('epoch', time), millionths, stream_offset, load, seconds, kind";
const ORDER: &str = "ORDER BY meter, quantity, time, stream_offset, ordinal";

struct Postgres {
    writer: Mutex<Client>,
    reader: Client,
    /// Asks for the serial, and so must never queue behind a long read.
    watcher: Client,
}

pub async fn open(url: &PostgresUrl) -> Result<(Arc<dyn Store>, Option<BasketLedger>)> {
    let (writer, reader, watcher) = tokio::try_join!(url.connect(), url.connect(), url.connect())?;
    writer.batch_execute("SET lock_timeout = '30s'").await?;
    writer.batch_execute(LEDGER_TABLE).await?;
    // Statistics lag far behind a table that is being loaded, and then suggest reading all of it.
    reader.batch_execute("SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off").await?;
    // The lock waits for the last commit of a writer that has died.
    let stored = writer.query_one("SELECT ledger FROM tallygrid_ledger FOR UPDATE", &[]).await?;
    let ledger = stored.try_get::<_, Option<&[u8]>>(0)?.map(BasketLedger::decode).transpose()?;
    Ok((Arc::new(Postgres { writer: writer.into(), reader, watcher }), ledger))
}

#[tonic::async_trait]
impl Store for Postgres {
    async fn create(&self, basket: &str) -> Result<()> {
        let statement = format!("CREATE TABLE IF NOT EXISTS {} ({COLUMNS})", quoted(basket));
        Ok(self.writer.lock().await.batch_execute(&statement).await?)
    }

    async fn remove(&self, basket: &str) -> Result<()> {
        Ok(self.writer.lock().await.batch_execute(&format!("DROP TABLE IF EXISTS {}", quoted(basket))).await?)
    }

    async fn write(&self, rows: Vec<Rows>, ledger: &BasketLedger) -> Result<()> {
        let mut client = self.writer.lock().await;
        let transaction = client.transaction().await?;
        let advance = "UPDATE tallygrid_ledger SET serial = $1, ledger = $2 WHERE serial = $1::bigint - 1";
        let advanced = transaction.execute(advance, &[&ledger.serial.cast_signed(), &ledger.encode_to_vec()]).await?;
        ensure!(advanced == 1, "the database has been restored, or has another writer");
        for rows in &rows {
            let statement = format!("COPY {} FROM STDIN (FORMAT binary)", quoted(&rows.basket));
            let mut copy = pin!(transaction.copy_in::<_, Bytes>(&statement).await?);
            let mut message = COPY_HEADER.to_vec();
            for line in table::lines(rows) {
                put_line(&line, &mut message);
                if message.len() >= COPY_MESSAGE_BYTES {
                    copy.send(std::mem::take(&mut message).into()).await?;
                }
            }
            message.put_i16(-1);
            copy.send(message.into()).await?;
            copy.finish().await?;
        }
        Ok(transaction.commit().await?)
    }

    async fn read(&self, basket: &str, after: String, only: Vec<String>) -> Result<ReadBasketResponse> {
        let table = quoted(basket);
        if !only.is_empty() {
            let wanted = only.iter().filter(|series| **series > after);
            let (meters, quantities): (Vec<_>, Vec<_>) = wanted.map(|series| split_series(series)).unzip();
            let query = format!(
                "SELECT {SELECTED} FROM unnest($1::text[], $2::text[]) AS wanted (m, q) \
                 JOIN {table} ON (meter, quantity) = (m, q) {ORDER}"
            );
            return gather(self.reader.query_raw(&query, [&meters, &quantities]).await?, false).await;
        }
        let (meter, quantity) = split_series(&after);
        let rest = format!("FROM {table} WHERE (meter, quantity) > ($1, $2)");
        let query = format!("SELECT meter, quantity {rest} ORDER BY 1, 2 OFFSET {SCAN_ROWS} LIMIT 1");
        let last = self.reader.query_opt(&query, &[&meter, &quantity]).await?;
        let mut bounds = vec![meter, quantity];
        let mut through = "";
        if let Some(last) = &last {
            bounds.extend([last.try_get::<_, &str>(0)?, last.try_get(1)?]);
            through = "AND (meter, quantity) <= ($3, $4)";
        }
        let query = format!("SELECT {SELECTED} {rest} {through} {ORDER}");
        gather(self.reader.query_raw(&query, bounds).await?, last.is_some()).await
    }

    fn run_rows(&self) -> u32 {
        RUN_ROWS
    }

    async fn serial(&self) -> Result<Option<u64>> {
        let stored = self.watcher.query_one("SELECT serial FROM tallygrid_ledger", &[]).await?;
        Ok(Some(stored.try_get::<_, i64>(0)?.cast_unsigned()))
    }
}

fn quoted(basket: &str) -> String {
    format!("\"{}\"", basket.replace('"', "\"\""))
}

fn put_line(Line { meter, quantity, row, ordinal }: &Line, out: &mut Vec<u8>) {
    let fields: [&[u8]; 9] = [
        meter.as_bytes(),
        quantity.as_bytes(),
        &row.time.saturating_sub(EPOCH_SECONDS).saturating_mul(MICROS).to_be_bytes(),
        &row.value.to_be_bytes(),
        &row.offset.to_be_bytes(),
        &ordinal.to_be_bytes(),
        &u64::from(row.load).to_be_bytes(),
        &u64::from(row.seconds).to_be_bytes(),
        row.kind.name().as_bytes(),
    ];
    out.put_u16(fields.len() as u16);
    for field in fields {
        out.put_u32(field.len() as u32);
        out.put_slice(field);
    }
}

async fn gather(lines: RowStream, cut: bool) -> Result<ReadBasketResponse> {
    let (mut lines, mut page) = (pin!(lines), Gather::default());
    while let Some(line) = lines.try_next().await? {
        let number = |column: usize| line.try_get::<_, i64>(column);
        let row = Row {
            time: line.try_get::<_, f64>(2)?.round() as i64,
            value: number(3)?,
            offset: number(4)?.cast_unsigned(),
            load: number(5)?.try_into()?,
            seconds: number(6)?.try_into()?,
            kind: table::kind(line.try_get(7)?)?,
        };
        if !page.push(line.try_get(0)?, line.try_get(1)?, row) {
            break;
        }
    }
    Ok(page.finish(cut))
}
