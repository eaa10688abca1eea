//! Writing to the grid as the only holder of a key.

use bytes::Bytes;
use tallygrid_client::{Batch, Client, Error};

/// The right to write, held for as long as nobody else writes one key. Whoever takes it must write that key first, with
/// a value of their own, after which no batch of an earlier holder can commit.
pub struct Fence {
    grid: Client,
    key: String,
    value: Option<Bytes>,
    version: u64,
    guarded: bool,
}

impl Fence {
    pub async fn read(grid: &Client, key: String) -> Result<Self, Error> {
        let (version, value) = grid.get(&key).await?;
        Ok(Self { grid: grid.clone(), key, value, version, guarded: true })
    }

    /// Leaves the guard out, for a planted bug.
    pub fn unguarded_if(self, planted: bool) -> Self {
        Self { guarded: !planted, ..self }
    }

    pub fn value(&self) -> Option<&[u8]> {
        self.value.as_deref()
    }

    /// Commits a batch together with the key's next value. After an error the fence is of no more use.
    pub async fn commit(&mut self, batch: Batch, value: Vec<u8>) -> Result<(), Error> {
        let grid = self.grid.clone();
        self.commit_by(batch, value, |batch| grid.commit(batch)).await
    }

    /// The same, through something that acts as [`Client::commit`] does.
    pub async fn commit_by<F: Future<Output = Result<u64, Error>>>(
        &mut self,
        mut batch: Batch,
        value: Vec<u8>,
        commit: impl Fn(Batch) -> F,
    ) -> Result<(), Error> {
        batch.put(&self.key, &value);
        loop {
            let mut attempt = batch.clone();
            if self.guarded {
                attempt.guard(&self.key, self.version);
            }
            match commit(attempt).await {
                Ok(version) => {
                    (self.version, self.value) = (version, Some(value.into()));
                    return Ok(());
                }
                Err(Error::TooOld(_)) => match self.grid.get(&self.key).await? {
                    (version, current) if current == self.value => self.version = version,
                    _ => return Err(Error::GuardFailed(format!("`{}` has another writer", self.key))),
                },
                Err(error) => return Err(error),
            }
        }
    }
}
