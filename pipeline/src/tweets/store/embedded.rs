//! The store in RocksDB: a column family for each table, with protobuf rows under big-endian ids.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use prost::Message;
use rocksdb::{ColumnFamily, DB, DBCompactionStyle, DBRecoveryMode, Direction, IteratorMode, WriteBatch};
use tallygrid_proto::v1::{Tweet, TweetUser};
use tokio::task::spawn_blocking;

use super::{FORMAT, Rows, Store, random_id};
use crate::store::rocksdb_options;

const TWEETS: &str = "tweets";
const USERS: &str = "users";
const FORMAT_KEY: &str = "format";
const ID_KEY: &str = "id";
const STREAM_KEY: &str = "stream";
const OFFSET_KEY: &str = "offset";
/// For each table. Small, since a smaller table in memory is quicker to add to.
const WRITE_BUFFER_BYTES: usize = 16 << 20;
/// Past this, the tables that keep the oldest log alive are flushed.
const LOG_BYTES: u64 = 64 << 20;

pub struct Embedded(Arc<Database>);

struct Database {
    db: DB,
    /// Held from checking the offset to moving it. A write outlives the task that was dropped while waiting for it.
    writing: Mutex<()>,
}

impl Embedded {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut options = rocksdb_options();
        // A power cut can damage any write since the last sync. Those are replayed from the stream, and damage further
        // back shows as an offset behind the store's hold.
        options.set_wal_recovery_mode(DBRecoveryMode::PointInTime);
        options.set_write_buffer_size(WRITE_BUFFER_BYTES);
        options.set_max_total_wal_size(LOG_BYTES);
        options.set_compaction_style(DBCompactionStyle::Universal);
        let tables = [TWEETS, USERS].map(|name| (name, options.clone()));
        let open = || {
            std::fs::create_dir_all(folder)?;
            let db = DB::open_cf_with_opts(&options, folder, tables)?;
            let format = db.get(FORMAT_KEY)?;
            ensure!(format.is_none_or(|format| format == [FORMAT]), "a newer version of tallygrid wrote it");
            Ok(Self(Arc::new(Database { db, writing: Mutex::default() })))
        };
        open().with_context(|| format!("cannot open the tweet store in {}", folder.display()))
    }

    async fn run<T: Send + 'static>(&self, call: impl FnOnce(&Database) -> Result<T> + Send + 'static) -> Result<T> {
        let database = self.0.clone();
        spawn_blocking(move || call(&database)).await?
    }
}

#[tonic::async_trait]
impl Store for Embedded {
    async fn attach(&self, stream_id: &str) -> Result<String> {
        let stream_id = stream_id.as_bytes().to_vec();
        self.run(move |Database { db, .. }| {
            let id = db.get(ID_KEY)?.map_or_else(|| Ok(random_id()), String::from_utf8)?;
            if db.get(STREAM_KEY)?.as_ref() != Some(&stream_id) {
                let mut batch = WriteBatch::default();
                batch.put(FORMAT_KEY, [FORMAT]);
                batch.put(ID_KEY, &id);
                batch.put(STREAM_KEY, stream_id);
                batch.put(OFFSET_KEY, 0_u64.to_be_bytes());
                db.write(batch)?;
                db.flush_wal(true)?;
            }
            Ok(id)
        })
        .await
    }

    async fn offset(&self) -> Result<u64> {
        self.run(Database::offset).await
    }

    async fn write(&self, offsets: Range<u64>, rows: Arc<Rows>) -> Result<bool> {
        self.run(move |database| {
            let mut batch = WriteBatch::default();
            database.put(&mut batch, TWEETS, rows.tweets.iter().map(|tweet| (tweet.id, tweet)))?;
            database.put(&mut batch, USERS, rows.users.iter().map(|user| (user.id, user)))?;
            batch.put(OFFSET_KEY, offsets.end.to_be_bytes());
            let _writing = database.writing.lock();
            let is_next = database.offset()? == offsets.start;
            if is_next {
                database.db.write(batch)?;
            }
            Ok(is_next)
        })
        .await
    }

    async fn sync(&self) -> Result<()> {
        self.run(|database| Ok(database.db.flush_wal(true)?)).await
    }

    async fn tweets(&self, start_id: i64, limit: usize) -> Result<Vec<Tweet>> {
        self.run(move |database| database.list(TWEETS, start_id, limit)).await
    }

    async fn users(&self, start_id: i64, limit: usize) -> Result<Vec<TweetUser>> {
        self.run(move |database| database.list(USERS, start_id, limit)).await
    }
}

impl Database {
    fn table(&self, name: &str) -> Result<&ColumnFamily> {
        self.db.cf_handle(name).with_context(|| format!("the tweet store has no table {name}"))
    }

    fn offset(&self) -> Result<u64> {
        let offset = self.db.get(OFFSET_KEY)?.and_then(|bytes| bytes.try_into().ok());
        offset.map(u64::from_be_bytes).context("the tweet store has no offset")
    }

    fn put<'a, T: Message + 'a>(
        &self,
        batch: &mut WriteBatch,
        table: &str,
        rows: impl Iterator<Item = (i64, &'a T)>,
    ) -> Result<()> {
        let (table, mut encoded) = (self.table(table)?, Vec::new());
        for (id, row) in rows {
            encoded.clear();
            row.encode(&mut encoded)?;
            batch.put_cf(table, id.to_be_bytes(), &encoded);
        }
        Ok(())
    }

    fn list<T: Message + Default>(&self, table: &str, start_id: i64, limit: usize) -> Result<Vec<T>> {
        let start = start_id.max(0).to_be_bytes();
        let rows = self.db.iterator_cf(self.table(table)?, IteratorMode::From(&start, Direction::Forward));
        rows.take(limit).map(|row| Ok(T::decode(&*row?.1)?)).collect()
    }
}
