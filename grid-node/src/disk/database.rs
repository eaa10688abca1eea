use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use atomic_write_file::AtomicWriteFile;
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use rocksdb::{
    DB, DBCompressionType, DBRawIterator, DBRecoveryMode, ErrorKind, LogLevel, Options, ReadOptions, WriteBatch,
    WriteOptions,
};
use tallygrid_proto::planted::planted;
use xxhash_rust::xxh3::xxh3_64;

use super::parcels::{Draft, Has, Parcels, Shelf, Ticket};

/// The file that says how many writes are durable. RocksDB cannot tell a journal that was cut short by damage from one
/// that was cut short by a crash; with this, a node that lost acknowledged writes finds out before it votes.
const MARK: &str = "DURABLE";
/// The row that counts the same writes, as a part of each.
const WRITES_KEY: &[u8] = b"writes";
/// What the rows that list the parcels start with. A file's number follows.
const PARCEL_PREFIX: &[u8] = b"writes/";
/// Larger values are written to blob files once, and not again by every compaction.
const BLOB_BYTES: u64 = 4096;
/// Large enough that most entries are purged before they would be flushed.
const LOG_BUFFER_BYTES: usize = 128 << 20;
const STATE_BUFFER_BYTES: usize = 64 << 20;
/// A flush goes to the disk in steps of this size. All at once, it would hold up the log's fsyncs.
const FLUSH_STEP_BYTES: u64 = 1 << 20;
/// Files of parcels that wait to be written over are deleted beyond this.
const SPARE_PARCEL_BYTES: u64 = 128 << 20;

/// An error for stored data that cannot be trusted, with the remedy.
pub fn damaged(cause: impl Display) -> io::Error {
    let remedy = "Empty this node's data folder and start it with --replace to rebuild it from the other nodes";
    io::Error::new(io::ErrorKind::InvalidData, format!("stored data is damaged ({cause}). {remedy}"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Many small writes, each made durable by the journal.
    Log,
    /// Few large writes, each made durable by a flush.
    State,
}

/// Writes that reach the disk together or not at all.
#[derive(Default)]
pub struct Edits {
    batch: WriteBatch,
    bulky: Draft,
    deleted: Vec<Range<Vec<u8>>>,
}

impl Edits {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        self.batch.put(key, value);
    }

    /// Far cheaper for each byte than [`Edits::put`], at the cost of one more fsync for the write. The space returns
    /// only when ranges have been deleted over all the bulky values of this write.
    pub fn put_bulky(&mut self, key: &[u8], value: Bytes) {
        self.batch.put(key, self.bulky.add(key, value));
    }

    pub fn delete(&mut self, key: impl AsRef<[u8]>) {
        self.batch.delete(key);
    }

    pub fn delete_range<K: AsRef<[u8]>>(&mut self, from: K, to: K) {
        self.deleted.push(from.as_ref().into()..to.as_ref().into());
        self.batch.delete_range(from, to);
    }
}

/// A RocksDB database whose every write is durable when it returns.
pub struct Database {
    db: DB,
    role: Role,
    mark: File,
    /// Held while writing, so that the mark only ever counts durable writes.
    writing: Mutex<Writing>,
    /// Has the parcel of every ticket that the database has.
    shelf: Mutex<Shelf>,
    written_bytes: AtomicU64,
    parcel_bytes: AtomicU64,
}

struct Writing {
    writes: u64,
    parcels: Parcels,
}

impl Database {
    pub fn exists(folder: &Path) -> bool {
        folder.join(MARK).exists()
    }

    pub fn open(folder: &Path, role: Role) -> io::Result<Self> {
        let is_new = !Self::exists(folder);
        fs::create_dir_all(folder)?;
        let db = DB::open(&options(role, is_new), folder).map_err(|error| match error.kind() {
            ErrorKind::IOError if error.as_ref().contains("LOCK") => io::Error::other("another process is using it"),
            ErrorKind::InvalidArgument | ErrorKind::NotFound => damaged(error),
            _ => failure(error),
        })?;
        let writes = db.get(WRITES_KEY).map_err(failure)?.map_or(Ok(0), |stored| super::trailing_number(&stored))?;
        if is_new {
            if writes > 0 {
                return Err(damaged(format!("the file {MARK} is missing")));
            }
            create_mark(folder)?;
        }
        let mark = File::options().read(true).write(true).open(folder.join(MARK))?;
        let mut stored = [0; 16];
        mark.read_exact_at(&mut stored, 0).map_err(damaged)?;
        let durable = u128::from_le_bytes(stored) as u64;
        if stored != mark_bytes(durable) {
            return Err(damaged(format!("the file {MARK} fails its checksum")));
        }
        if writes < durable {
            return Err(damaged(format!("{} durable writes are gone", durable - writes)));
        }
        let rows = db.prefix_iterator(PARCEL_PREFIX).map(|row| row.map_err(failure));
        let listed = rows.take_while(|row| row.as_ref().map_or(true, |(key, _)| key.starts_with(PARCEL_PREFIX)));
        let listed = listed.map(|row| super::decode(&*row?.1)).collect::<io::Result<_>>()?;
        let parcels = Parcels::open(folder.join("parcels"), listed, has_ticket(&db))?;
        let (shelf, parcel_bytes) = (parcels.shelf.clone().into(), parcels.stored_bytes().into());
        let writing = Writing { writes, parcels }.into();
        Ok(Self { db, role, mark, writing, shelf, written_bytes: 0.into(), parcel_bytes })
    }

    /// Comes before the first bulky write, and after the folder's format is known to be this one.
    pub fn check_parcels(&self) -> io::Result<()> {
        self.writing.lock().parcels.check()
    }

    pub fn is_unused(&self) -> bool {
        self.writing.lock().writes == 0
    }

    pub fn write(&self, Edits { mut batch, bulky, deleted }: Edits) -> io::Result<()> {
        let Writing { writes, parcels } = &mut *self.writing.lock();
        self.written_bytes.fetch_add(batch.size_in_bytes() as u64 + bulky.bytes(), Relaxed);
        if !bulky.is_empty() {
            let parcel = parcels.write(bulky)?;
            batch.put([PARCEL_PREFIX, &parcel.file.to_be_bytes()].concat(), parcel.encode_to_vec());
            self.publish(parcels);
        }
        *writes += 1;
        batch.put(WRITES_KEY, writes.to_be_bytes());
        let mut options = WriteOptions::new();
        options.set_sync(self.role == Role::Log && !planted("skip-fsync"));
        options.disable_wal(self.role == Role::State);
        self.db.write_opt(batch, &options).map_err(failure)?;
        if self.role == Role::State {
            self.db.flush().map_err(failure)?;
        }
        if !deleted.is_empty() {
            let is_deleted = |key: &[u8]| deleted.iter().any(|range| *range.start <= *key && *key < *range.end);
            parcels.retire(is_deleted, has_ticket(&self.db))?;
            self.publish(parcels);
            self.delete_spare_parcels(parcels, SPARE_PARCEL_BYTES)?;
        }
        if planted("skip-fsync") {
            return Ok(());
        }
        self.mark.write_all_at(&mark_bytes(*writes), 0)
    }

    /// Makes the mark itself durable. It may lag after a power loss, which only narrows what it can detect.
    pub fn sync_mark(&self) -> io::Result<()> {
        self.mark.sync_data()
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.last(key, &[key, &[0]].concat())
    }

    /// Visits the rows in `from..to`, all as of one moment, for as long as `visit` says to go on.
    pub fn scan(
        &self,
        from: &[u8],
        to: &[u8],
        mut visit: impl FnMut(&[u8], &[u8]) -> io::Result<bool>,
    ) -> io::Result<()> {
        let (mut rows, shelf) = self.rows(from, to);
        rows.seek_to_first();
        while let Some((key, stored)) = rows.item() {
            if !visit(key, shelf.redeem(key, stored)?.as_deref().unwrap_or(stored))? {
                return Ok(());
            }
            rows.next();
        }
        rows.status().map_err(failure)
    }

    /// The value of the last row in `from..to`.
    pub fn last(&self, from: &[u8], to: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let (mut rows, shelf) = self.rows(from, to);
        rows.seek_to_last();
        rows.status().map_err(failure)?;
        rows.item().map(|(key, stored)| Ok(shelf.redeem(key, stored)?.unwrap_or_else(|| stored.into()))).transpose()
    }

    /// All that has been written since opening.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes.load(Relaxed)
    }

    /// Returns the space of deleted rows. Further writes would do so too, but an idle database makes none.
    pub fn compact(&self) {
        self.db.compact_range(None::<&[u8]>, None::<&[u8]>);
    }

    /// Returns the space that waits for further bulky writes.
    pub fn release_spare(&self) -> io::Result<()> {
        self.delete_spare_parcels(&mut self.writing.lock().parcels, 0)
    }

    /// The size of its tables, blobs and parcels.
    pub fn stored_bytes(&self) -> u64 {
        let size = |property| self.db.property_int_value(property).ok().flatten().unwrap_or(0);
        size("rocksdb.total-sst-files-size") + size("rocksdb.total-blob-file-size") + self.parcel_bytes.load(Relaxed)
    }

    /// The rows of one moment, and the parcels that they need.
    fn rows(&self, from: &[u8], to: &[u8]) -> (DBRawIterator<'_>, Shelf) {
        let shelf = self.shelf.lock();
        (self.db.raw_iterator_opt(bounded(from, to)), shelf.clone())
    }

    fn publish(&self, parcels: &Parcels) {
        *self.shelf.lock() = parcels.shelf.clone();
        self.parcel_bytes.store(parcels.stored_bytes(), Relaxed);
    }

    fn delete_spare_parcels(&self, parcels: &mut Parcels, kept_bytes: u64) -> io::Result<()> {
        parcels.delete_spare_beyond(kept_bytes).map(|()| self.publish(parcels))
    }
}

fn has_ticket(db: &DB) -> impl Has {
    |key: &[u8], ticket: &Ticket| Ok(db.get_pinned(key).map_err(failure)?.is_some_and(|stored| *stored == *ticket))
}

fn options(role: Role, is_new: bool) -> Options {
    let mut options = Options::default();
    options.create_if_missing(is_new);
    options.set_compression_type(DBCompressionType::None);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options.set_enable_blob_files(true);
    options.set_min_blob_size(BLOB_BYTES);
    options.set_bytes_per_sync(FLUSH_STEP_BYTES);
    // Recovery stops at the first bad record. The mark tells whether that lost anything that mattered.
    options.set_wal_recovery_mode(DBRecoveryMode::PointInTime);
    match role {
        Role::Log => {
            options.set_write_buffer_size(LOG_BUFFER_BYTES);
            // Syncing a journal that is overwritten, and so does not grow, needs no write to the file system's own.
            options.set_recycle_log_file_num(1);
        }
        Role::State => {
            options.set_write_buffer_size(STATE_BUFFER_BYTES);
            // Long-lived values share blob files with short-lived ones here, unlike in the log.
            options.set_enable_blob_gc(true);
        }
    }
    options
}

fn bounded(from: &[u8], to: &[u8]) -> ReadOptions {
    let mut options = ReadOptions::default();
    options.set_iterate_range(from..to);
    options.fill_cache(false);
    options
}

fn failure(error: rocksdb::Error) -> io::Error {
    let is_missing_file = error.as_ref().contains("No such file");
    if error.kind() == ErrorKind::Corruption || is_missing_file { damaged(error) } else { io::Error::other(error) }
}

fn mark_bytes(durable: u64) -> [u8; 16] {
    (u128::from(xxh3_64(&durable.to_le_bytes())) << 64 | u128::from(durable)).to_le_bytes()
}

/// Creates the mark whole or not at all, and makes the path to it durable.
fn create_mark(folder: &Path) -> io::Result<()> {
    let mut mark = AtomicWriteFile::open(folder.join(MARK))?;
    mark.write_all(&mark_bytes(0))?;
    mark.commit()?;
    // A parent that cannot be opened was not made by us.
    folder
        .canonicalize()?
        .ancestors()
        .take(3)
        .filter_map(|path| File::open(path).ok())
        .try_for_each(|folder| folder.sync_all())
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn open(folder: &Path, role: Role) -> io::Result<Database> {
        Database::open(folder, role).and_then(|database| database.check_parcels().map(|()| database))
    }

    fn written(role: Role) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let database = open(folder.path(), role).unwrap();
        for key in 0..3u8 {
            let mut edits = Edits::new();
            edits.put([key], [key; 100]);
            edits.put_bulky(&[key; 2], vec![key; 100].into());
            database.write(edits).unwrap();
        }
        folder
    }

    #[test]
    fn whatever_file_is_cut_short_the_data_is_whole_or_refused_every_time() {
        let mut refused = Vec::new();
        for role in [Role::Log, Role::State] {
            for name_part in [".parcel", ".log", ".sst", MARK, "MANIFEST", "CURRENT"] {
                for kept_percent in [0, 50, 80, 97] {
                    let folder = written(role);
                    let folders = [folder.path().into(), folder.path().join("parcels")];
                    let files = folders.iter().flat_map(fs::read_dir).flatten().map(|entry| entry.unwrap().path());
                    let named = files.filter(|path| path.file_name().unwrap().to_str().unwrap().contains(name_part));
                    let Some(path) = named.max() else { continue };
                    let file = File::options().write(true).open(path).unwrap();
                    file.set_len(file.metadata().unwrap().len() * kept_percent / 100).unwrap();

                    let read = || open(folder.path(), role).and_then(|database| database.get(&[2]));
                    match (read(), read()) {
                        (Ok(first), Ok(second)) => {
                            assert_eq!([first, second], [Some(vec![2; 100]), Some(vec![2; 100])])
                        }
                        (Err(error), Err(_)) if error.to_string().contains("--replace") => refused.push(name_part),
                        other => panic!("{name_part} at {kept_percent}%: {other:?}"),
                    }
                }
            }
        }
        assert!([".parcel", ".log", ".sst", MARK, "MANIFEST", "CURRENT"].iter().all(|name| refused.contains(name)));
    }

    #[test]
    fn a_file_that_no_row_lists_stays_until_the_parcels_are_checked() {
        let folder = written(Role::Log);
        let stray = folder.path().join("parcels/9.parcel");
        fs::write(&stray, "of a later format, or left by a crash").unwrap();
        let database = Database::open(folder.path(), Role::Log).unwrap();
        assert!(stray.exists());
        database.check_parcels().unwrap();
        assert!(!stray.exists());
    }

    #[test]
    fn a_flipped_bit_in_a_parcel_is_found_at_the_start() {
        let folder = written(Role::Log);
        let parcel = File::options().write(true).open(folder.path().join("parcels/1.parcel")).unwrap();
        parcel.write_all_at(&[0], 50).unwrap();
        assert!(open(folder.path(), Role::Log).is_err_and(|error| error.to_string().contains("checksum")));
    }

    #[test]
    fn bulky_values_read_as_any_others_and_their_files_are_used_again() {
        let (folder, mut random) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let (mut database, mut model) = (open(folder.path(), Role::Log).unwrap(), BTreeMap::new());
        let files = || fs::read_dir(folder.path().join("parcels")).unwrap().count();
        for turn in 0..200 {
            let (before, mut seen) = (model.clone(), BTreeMap::new());
            let mut write = || {
                let mut edits = Edits::new();
                for _ in 0..random.usize(1..4) {
                    let (key, value) = (random.u8(..8), vec![random.u8(..); random.usize(12..20)]);
                    match random.u8(..5) {
                        0 => edits.put([key], &value),
                        1 | 2 => edits.put_bulky(&[key], value.clone().into()),
                        _ => {
                            edits.delete_range([key], [key + 3]);
                            model.retain(|other, _| !(key..key + 3).contains(other));
                            continue;
                        }
                    }
                    model.insert(key, value);
                }
                database.write(edits).unwrap();
            };
            // A scan keeps to its moment, whatever is deleted and written over meanwhile.
            let visit = |key: &[u8], value: &[u8]| {
                if seen.is_empty() {
                    (0..3).for_each(|_| write());
                }
                Ok(seen.insert(key[0], value.to_vec()).is_none())
            };
            database.scan(&[0], &[8], visit).unwrap();
            write();
            assert_eq!(seen, before);
            assert!(files() <= 24, "{} files", files());
            if turn % 50 == 0 {
                drop(database);
                database = open(folder.path(), Role::Log).unwrap();
            }
            (0..8).for_each(|key| assert_eq!(database.get(&[key]).unwrap().as_ref(), model.get(&key)));
        }
        let mut edits = Edits::new();
        edits.delete_range([0], [8]);
        database.write(edits).and_then(|()| database.release_spare()).unwrap();
        assert_eq!(files(), 0);
    }
}
