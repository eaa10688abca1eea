//! Who a data folder is, and the latest catalog that it has heard of.

use std::io;
use std::sync::Arc;

use anyhow::ensure;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use crate::NodeConfig;
use crate::disk::{Database, Edits, blocking, decode};
use crate::wire::{Catalog, Identity};

/// The format of everything that a node stores.
const FORMAT: u32 = 1;
const KEY: &[u8] = b"identity";

pub struct StoredIdentity {
    pub folder: u64,
    /// Held while it is being saved, so that the catalog on disk never goes back.
    number: Mutex<u32>,
    /// At version 0 until the folder belongs to a cluster. It is durable before anyone sees it here.
    catalog: watch::Sender<Arc<Catalog>>,
    log: Arc<Database>,
}

impl StoredIdentity {
    pub fn open(config: &NodeConfig, log: Arc<Database>) -> anyhow::Result<Self> {
        let identity = match log.get(KEY)? {
            Some(stored) => decode::<Identity>(&*stored)?,
            None => {
                let identity = Identity { format: FORMAT, folder: fastrand::u64(1..), ..Identity::default() };
                save(&identity, &log)?;
                identity
            }
        };
        let (Identity { format, number, folder, catalog }, path) = (identity, config.data.display());
        ensure!(
            format <= FORMAT,
            "{path} was written by a newer tallygrid (format {format}; this one reads up to {FORMAT})"
        );
        ensure!(folder != 0, "{path} was not written by a release of tallygrid");
        if let Some(given) = config.number.filter(|_| number != 0) {
            ensure!(number == given, "{path} belongs to node {number}, not to node {given}");
        }
        let catalog = watch::Sender::new(Arc::new(catalog.unwrap_or_default()));
        Ok(Self { folder, number: Mutex::new(number), catalog, log })
    }

    /// 0 until the folder belongs to a cluster.
    pub fn number(&self) -> u32 {
        *self.number.lock()
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    pub fn catalogs(&self) -> watch::Receiver<Arc<Catalog>> {
        self.catalog.subscribe()
    }

    /// What the node tells one that is starting.
    pub fn describe(&self) -> Identity {
        let catalog = self.catalog();
        let number = catalog.member_with_folder(self.folder).map_or(0, |own| own.number);
        Identity { format: FORMAT, number, folder: self.folder, catalog: (number != 0).then(|| (*catalog).clone()) }
    }

    /// Takes a committed catalog if it is news, and returns the latest.
    pub async fn learn(self: &Arc<Self>, catalog: Catalog) -> io::Result<Arc<Catalog>> {
        if catalog.version > self.catalog().version {
            let this = self.clone();
            blocking(move || this.record(catalog)).await?;
        }
        Ok(self.catalog())
    }

    fn record(&self, catalog: Catalog) -> io::Result<()> {
        let mut number = self.number.lock();
        if catalog.version > self.catalog().version {
            *number = catalog.member_with_folder(self.folder).map_or(*number, |own| own.number);
            save(
                &Identity { format: FORMAT, number: *number, folder: self.folder, catalog: Some(catalog.clone()) },
                &self.log,
            )?;
            self.catalog.send_replace(Arc::new(catalog));
        }
        Ok(())
    }
}

fn save(identity: &Identity, log: &Database) -> io::Result<()> {
    let mut edits = Edits::new();
    edits.put(KEY, identity.encode_to_vec());
    log.write(edits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::disk::Role;

    #[test]
    fn a_newer_format_is_refused_and_left_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let log = Arc::new(Database::open(folder.path(), Role::Log).unwrap());
        let newer = Identity { format: FORMAT + 1, folder: 1, ..Identity::default() };
        save(&newer, &log).unwrap();
        let error = StoredIdentity::open(&NodeConfig::new("data".into(), "a:1".into()), log.clone()).err().unwrap();
        assert_eq!(error.to_string(), "data was written by a newer tallygrid (format 2; this one reads up to 1)");
        assert_eq!(log.get(KEY).unwrap(), Some(newer.encode_to_vec()));
    }
}
