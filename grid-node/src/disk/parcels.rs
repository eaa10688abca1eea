//! Bulky values, in plain files beside a database.
//!
//! RocksDB would copy and checksum such a value for its journal, for its memory table and for each flush, and most are
//! deleted within seconds. Here the bulky values of one write are one file, a *parcel*, which is synced before the
//! database is given a *ticket* in the place of each. A parcel counts for as long as the database has one of its
//! tickets. Its file is then written over, which is cheaper to sync than a new one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::damaged;

/// A parcel goes to the disk about this much at a time, so that the log's writes never queue behind a whole checkpoint.
const SYNCED_BYTES: usize = 4 << 20;

/// A parcel's id, and the place of a value in it.
pub type Ticket = [u8; 16];

/// What a parcel holds. The database stores this with the tickets, so its numbers never change.
#[derive(prost::Message)]
pub struct Parcel {
    /// Random, so that no ticket fits the next parcel in the same file.
    #[prost(fixed64, tag = "1")]
    id: u64,
    #[prost(uint32, tag = "2")]
    pub file: u32,
    /// The file may go on past the last value.
    #[prost(uint64, tag = "3")]
    file_bytes: u64,
    #[prost(message, repeated, tag = "4")]
    items: Vec<Item>,
}

#[derive(prost::Message)]
struct Item {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(uint64, tag = "2")]
    start: u64,
    #[prost(uint64, tag = "3")]
    length: u64,
    #[prost(fixed64, tag = "4")]
    checksum: u64,
}

/// A parcel that is yet to be written.
#[derive(Default)]
pub struct Draft {
    parcel: Parcel,
    values: Vec<Bytes>,
}

impl Draft {
    pub fn add(&mut self, key: &[u8], value: Bytes) -> Ticket {
        if self.is_empty() {
            self.parcel.id = fastrand::u64(..);
        }
        let (start, length) = (self.bytes(), value.len() as u64);
        self.parcel.items.push(Item { key: key.into(), start, length, checksum: xxh3_64(&value) });
        self.values.push(value);
        ticket(self.parcel.id, self.values.len() - 1)
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.parcel.items.last().map_or(0, |last| last.start + last.length)
    }
}

fn ticket(parcel: u64, place: usize) -> Ticket {
    (u128::from(parcel) << 64 | place as u128).to_be_bytes()
}

/// The parcels that counted at some moment. While it lives, none of their files is written over.
#[derive(Clone)]
pub struct Shelf {
    folder: Arc<PathBuf>,
    parcels: Arc<BTreeMap<u64, Arc<Parcel>>>,
}

impl Shelf {
    /// The value that a row stands for, if it is a ticket.
    pub fn redeem(&self, key: &[u8], stored: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let find = || {
            let ticket = u128::from_be_bytes(stored.try_into().ok()?);
            let parcel = self.parcels.get(&((ticket >> 64) as u64))?;
            Some((parcel.file, parcel.items.get(ticket as u64 as usize).filter(|item| item.key == key)?))
        };
        find().map(|(file, item)| self.read(file, item)).transpose()
    }

    fn read(&self, file: u32, item: &Item) -> io::Result<Vec<u8>> {
        let mut value = vec![0; item.length as usize];
        match File::open(self.path(file)).and_then(|file| file.read_exact_at(&mut value, item.start)) {
            Ok(()) if xxh3_64(&value) == item.checksum => Ok(value),
            Ok(()) => Err(damaged(format!("parcel {file} fails its checksum"))),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::UnexpectedEof) => {
                Err(damaged(format!("parcel {file} is missing or cut short")))
            }
            Err(error) => Err(error),
        }
    }

    fn path(&self, file: u32) -> PathBuf {
        self.folder.join(format!("{file}.parcel"))
    }
}

/// A database's parcels, as its writer has them.
pub struct Parcels {
    pub shelf: Shelf,
    /// Those that no longer count. A reader with an older shelf may still need one.
    spare: Vec<Arc<Parcel>>,
}

impl Parcels {
    /// Takes those of the listed parcels that count. Reads and changes no file.
    pub fn open(folder: PathBuf, listed: Vec<Parcel>, has: impl Has) -> io::Result<Self> {
        let parcels = listed.into_iter().map(|parcel| (parcel.id, parcel.into())).collect();
        let mut this = Self { shelf: Shelf { folder: folder.into(), parcels: Arc::new(parcels) }, spare: Vec::new() };
        this.retire(|_| true, has)?;
        this.spare.clear();
        Ok(this)
    }

    /// Checks every value, and deletes the files that do not count.
    pub fn check(&self) -> io::Result<()> {
        for parcel in self.shelf.parcels.values() {
            parcel.items.iter().try_for_each(|item| self.shelf.read(parcel.file, item).map(drop))?;
        }
        fs::create_dir_all(&*self.shelf.folder)?;
        self.shelf.folder.parent().map(|parent| File::open(parent)?.sync_all()).transpose()?;
        let kept: BTreeSet<PathBuf> = self.all().map(|parcel| self.shelf.path(parcel.file)).collect();
        for entry in fs::read_dir(&*self.shelf.folder)? {
            Some(entry?.path()).filter(|path| !kept.contains(path)).map(fs::remove_file).transpose()?;
        }
        Ok(())
    }

    /// Makes a parcel durable, and puts it on the shelf.
    pub fn write(&mut self, draft: Draft) -> io::Result<Arc<Parcel>> {
        let bytes = draft.bytes();
        let unread = (0..self.spare.len()).filter(|at| Arc::strong_count(&self.spare[*at]) == 1);
        // A file is never much larger than its parcel.
        let fitting = unread.filter(|at| self.spare[*at].file_bytes <= 2 * bytes);
        let reused = fitting.min_by_key(|at| self.spare[*at].file_bytes.abs_diff(bytes));
        let reused = reused.map(|at| self.spare.remove(at));
        let number = reused.as_ref().map_or_else(|| self.unused_number(), |old| old.file);

        let is_new = !self.shelf.path(number).try_exists()?;
        let mut file = File::options().write(true).create(true).truncate(false).open(self.shelf.path(number))?;
        let mut unsynced = 0;
        for value in &draft.values {
            if unsynced >= SYNCED_BYTES {
                file.sync_data()?;
                unsynced = 0;
            }
            file.write_all(value)?;
            unsynced += value.len();
        }
        file.sync_data()?;
        if is_new {
            File::open(&*self.shelf.folder)?.sync_all()?;
        }
        let file_bytes = reused.map_or(bytes, |old| old.file_bytes.max(bytes));
        let parcel = Arc::new(Parcel { file: number, file_bytes, ..draft.parcel });
        Arc::make_mut(&mut self.shelf.parcels).insert(parcel.id, parcel.clone());
        Ok(parcel)
    }

    /// The oldest go first, since no parcel has fitted them.
    pub fn delete_spare_beyond(&mut self, kept_bytes: u64) -> io::Result<()> {
        let mut bytes: u64 = self.spare.iter().map(|parcel| parcel.file_bytes).sum();
        let goes = |parcel: &mut Arc<Parcel>| {
            let goes = bytes > kept_bytes && Arc::strong_count(parcel) == 1;
            bytes -= if goes { parcel.file_bytes } else { 0 };
            goes
        };
        self.spare.extract_if(.., goes).try_for_each(|parcel| match fs::remove_file(self.shelf.path(parcel.file)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        })
    }

    pub fn stored_bytes(&self) -> u64 {
        self.all().map(|parcel| parcel.file_bytes).sum()
    }

    /// Takes the parcels whose tickets are all gone off the shelf, from among those that have a `suspect` key.
    pub fn retire(&mut self, suspect: impl Fn(&[u8]) -> bool, has: impl Has) -> io::Result<()> {
        let mut gone = Vec::new();
        for parcel in self.shelf.parcels.values().filter(|parcel| parcel.items.iter().any(|item| suspect(&item.key))) {
            // Rows are mostly deleted oldest first, so the first look tends to settle it.
            let mut looks =
                parcel.items.iter().enumerate().rev().map(|(at, item)| has(&item.key, &ticket(parcel.id, at)));
            if looks.find(|found| !matches!(found, Ok(false))).transpose()?.is_none() {
                gone.push(parcel.id);
            }
        }
        self.spare.extend(gone.iter().filter_map(|id| Arc::make_mut(&mut self.shelf.parcels).remove(id)));
        Ok(())
    }

    /// The lowest, so that the database lists no more parcels than there have been files at one time.
    fn unused_number(&self) -> u32 {
        let used: BTreeSet<u32> = self.all().map(|parcel| parcel.file).collect();
        (0..).zip(&used).take_while(|(number, used)| number == *used).count() as u32
    }

    fn all(&self) -> impl Iterator<Item = &Arc<Parcel>> {
        self.shelf.parcels.values().chain(&self.spare)
    }
}

/// Says whether the database durably has a ticket under a key.
pub trait Has: Fn(&[u8], &Ticket) -> io::Result<bool> {}

impl<F: Fn(&[u8], &Ticket) -> io::Result<bool>> Has for F {}
