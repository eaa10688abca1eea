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
const NEWEST: &str = "metering/loads";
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
        self.add(StoredLoad { description, ..StoredLoad::default() }).await
    }

    /// Adds an act, which may void a load, and returns its number.
    pub async fn begin_act(&self, description: String, reason: String, voids: u32) -> Result<u32, Status> {
        check_reason(&reason)?;
        self.add(StoredLoad { description, reason, voids, time: 0 }).await
    }

    pub async fn check_exists(&self, load: u32) -> Result<(), Status> {
        if load > self.known.load(Relaxed) && load > self.newest().await?.1 {
            return Err(Status::not_found(format!("there is no load {load}")));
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

    async fn add(&self, load: StoredLoad) -> Result<u32, Status> {
        check_length("description", &load.description)?;
        let value = stored::encode(&StoredLoad { time: now(), ..load });
        loop {
            let (version, newest) = self.newest().await?;
            let mut batch = Batch::new();
            batch.guard_counter(NEWEST, version).add(NEWEST, 1).put(&key(newest + 1), &value);
            match self.grid.commit(batch).await {
                Ok(_) => return Ok(newest + 1),
                Err(Error::GuardFailed(_) | Error::TooOld(_)) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn newest(&self) -> Result<(u64, u32), Status> {
        let snapshot = self.grid.read(&[], &[NEWEST]).await?;
        let newest = snapshot.counters[0].unwrap_or(0) as u32;
        self.known.fetch_max(newest, Relaxed);
        Ok((snapshot.version, newest))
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
