//! What a backup must know about the keys of metering. No I/O.

use anyhow::{Result, ensure};
use tallygrid_proto::v1::{CommittedBatch, DictionaryChange};

use super::{analysis, catalog, loads, stored};

/// Starts every key that metering writes.
pub const KEY_PREFIX: &str = "metering/";
/// Analysis writes under these as soon as it starts.
const ANALYSIS_PREFIXES: [&str; 2] = [analysis::PROGRESS_PREFIX, analysis::PAGES_PREFIX];

/// Whether a batch adds a load or a change of the dictionary. Records name those, and having one too many does no harm.
pub fn introduces(batch: &CommittedBatch) -> bool {
    batch.increments.iter().any(|increment| increment.key == loads::NEWEST)
        || batch.puts.iter().any(|put| put.key.starts_with(catalog::PREFIX))
}

/// The dictionary's first change, which has the settings that never change, if this is its key.
pub fn settings(key: &str, value: &[u8]) -> Result<Option<DictionaryChange>> {
    let is_first = key.starts_with(catalog::PREFIX) && key == catalog::key(1);
    Ok(is_first.then(|| stored::decode(value)).transpose()?)
}

/// What metering has written in a system that has had no readings and no meters.
#[derive(Default)]
pub struct Start {
    first: Option<DictionaryChange>,
    timezone_configured: bool,
}

impl Start {
    /// Whether a value belongs to that. Values must come in the order of their keys.
    pub fn includes(&mut self, key: &str, value: &[u8]) -> bool {
        if !key.starts_with(catalog::PREFIX) {
            return ANALYSIS_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        }
        let Ok(change) = stored::decode::<DictionaryChange>(value) else { return false };
        let has_meters = !change.rows.is_empty();
        self.timezone_configured |= change.timezone_configured;
        self.first.get_or_insert(change);
        !has_meters
    }

    /// Fails if the system's config may contradict a backup's settings, which would stop its processes.
    pub fn check_agrees(&self, saved: &DictionaryChange) -> Result<()> {
        let Some(first) = &self.first else { return Ok(()) };
        let timezone = if self.timezone_configured { &first.timezone } else { &saved.timezone };
        for (name, here, saved) in
            [("timezone", timezone, &saved.timezone), ("attribution", &first.attribution, &saved.attribution)]
        {
            ensure!(
                here == saved,
                "its {name} is \"{here}\", unlike the backup's: start an empty system with `{name} = \"{saved}\"` in \
                 its config"
            );
        }
        Ok(())
    }
}
