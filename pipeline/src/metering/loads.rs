//! The list of loads and acts. Every row names one, which is how it has a source or a reason, and how it is taken back.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::{HashMap, HashMapExt};
use tallygrid_client::{Batch, Client, Error, KeyRange};
use tallygrid_proto::v1::{Load, StoredLoad};
use tonic::Status;

use super::calendar::{Calendar, now};
use super::stored;

const PREFIX: &str = "metering/loads/";
/// A counter: the number of the newest load.
pub const NEWEST: &str = "metering/loads";
/// Counters: the number of the act that came with each id.
const ACT_IDS: &str = "metering/acts/";
const TEXT_BYTES: usize = 4096;
/// In one read, whose answer then stays within the limit.
const READ_LOADS: usize = 4096;

pub struct Loads {
    grid: Client,
    /// Loads up to this one are known to exist.
    known: AtomicU32,
}

impl Loads {
    pub fn new(grid: Client) -> Self {
        Self { grid, known: AtomicU32::new(0) }
    }

    /// Adds a load, and returns its number.
    pub async fn begin(&self, description: String) -> Result<u32, Status> {
        self.add(StoredLoad { description, ..StoredLoad::default() }, 0).await
    }

    /// Adds an act, unless one came with this id before, and returns its number.
    pub async fn begin_act(&self, description: String, reason: String, id: u64) -> Result<u32, Status> {
        self.add(StoredLoad { description, reason, ..StoredLoad::default() }, id).await
    }

    /// Notes that an act has voided all of a load.
    pub async fn finish_void(&self, act: u32, voids: u32) -> Result<(), Status> {
        let begun = stored::decode(&self.grid.get(&key(act)).await?.1.unwrap_or_default())?;
        let mut batch = Batch::new();
        batch.put(&key(act), stored::encode(&StoredLoad { voids, ..begun }));
        Ok(self.grid.commit(batch).await.map(drop)?)
    }

    pub async fn check_exists(&self, load: u32) -> Result<(), Status> {
        if load > self.known.load(Relaxed) {
            let newest = self.grid.read(&[], &[NEWEST]).await?.counters[0].unwrap_or(0) as u32;
            if load > newest {
                return Err(Status::not_found(format!("there is no load {load}")));
            }
            self.known.fetch_max(newest, Relaxed);
        }
        Ok(())
    }

    /// An act's reason, or else the description, of each of these that exists.
    pub async fn notes(&self, loads: &[u32]) -> Result<HashMap<u32, String>, Status> {
        let mut notes = HashMap::new();
        for loads in loads.chunks(READ_LOADS) {
            let keys: Vec<String> = loads.iter().copied().map(key).collect();
            for (load, value) in loads.iter().zip(self.grid.read(&keys, &[]).await?.values) {
                let Some(value) = value else { continue };
                let StoredLoad { description, reason, .. } = stored::decode(&value)?;
                notes.insert(*load, if reason.is_empty() { description } else { reason });
            }
        }
        Ok(notes)
    }

    pub async fn list(&self, calendar: &Calendar) -> Result<Vec<Load>, Status> {
        let (mut loads, mut voided_by) = (Vec::new(), HashMap::new());
        // Newest first, since a void can itself be voided.
        for (key, value) in self.grid.list_values(&KeyRange::prefix(PREFIX)).await?.1.into_iter().rev() {
            let load = key[PREFIX.len()..].parse().map_err(|_| Status::data_loss(format!("`{key}` names no load")))?;
            let StoredLoad { time, description, reason, voids } = stored::decode(&value)?;
            let by = voided_by.remove(&load).unwrap_or(0);
            if by == 0 {
                voided_by.insert(voids, load);
            }
            loads.push(Load { load, time: calendar.format_time(time), description, reason, voided_by: by });
        }
        loads.reverse();
        Ok(loads)
    }

    async fn add(&self, load: StoredLoad, id: u64) -> Result<u32, Status> {
        check_length("description", &load.description)?;
        let (value, id_key) = (stored::encode(&StoredLoad { time: now(), ..load }), format!("{ACT_IDS}{id:016x}"));
        loop {
            let snapshot = self.grid.read(&[], &[NEWEST, &id_key]).await?;
            if let Some(number) = snapshot.counters[1] {
                return Ok(number as u32);
            }
            let (number, mut batch) = (snapshot.counters[0].unwrap_or(0) as u32 + 1, Batch::new());
            batch.guard_counter(NEWEST, snapshot.version).add(NEWEST, 1).put(&key(number), &value);
            if id != 0 {
                batch.add(&id_key, number.into());
            }
            match self.grid.commit(batch).await {
                Ok(_) => return Ok(number),
                Err(Error::GuardFailed(_) | Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
}

pub fn check_reason(reason: &str) -> Result<(), Status> {
    if reason.trim().is_empty() {
        return Err(Status::invalid_argument("an act needs a reason"));
    }
    check_length("reason", reason)
}

fn check_length(what: &str, text: &str) -> Result<(), Status> {
    match text.len() {
        ..=TEXT_BYTES => Ok(()),
        bytes => {
            Err(Status::invalid_argument(format!("the {what} takes {bytes} bytes, over the limit of {TEXT_BYTES}")))
        }
    }
}

fn key(load: u32) -> String {
    format!("{PREFIX}{load:010}")
}
