//! What a backup holds of one keyspace, gathered from its parts. No I/O.

use anyhow::Result;
use tallygrid_proto::v1::backup_key::Content;
use tallygrid_proto::v1::backup_part::Part;
use tallygrid_proto::v1::{BackupKeyspace, DictionaryChange, ShardingConfig};

use crate::{baskets, metering};

#[derive(Debug, Clone, Default)]
pub struct Contents {
    pub keyspace: BackupKeyspace,
    pub keys: u64,
    pub records: u64,
    /// The rows of baskets. Newer readings are among the records, and so are newer tweets.
    pub readings: u64,
    pub tweets: u64,
    pub(super) has_tweet_store: bool,
    pub(super) has_had_readings: bool,
    pub(super) sharding: Option<ShardingConfig>,
    pub(super) metering_settings: Option<DictionaryChange>,
    /// Where the stream of readings starts in each partition.
    pub(super) basket_offsets: Vec<u64>,
}

impl Contents {
    pub(super) fn note(&mut self, part: &Part) -> Result<()> {
        match part {
            Part::Keyspace(keyspace) => {
                self.basket_offsets = vec![0; keyspace.partitions as usize];
                self.keyspace = keyspace.clone();
            }
            Part::Tweets(rows) => (self.tweets, self.has_tweet_store) = (self.tweets + rows.tweets.len() as u64, true),
            Part::Keys(part) => {
                self.keys += part.keys.len() as u64;
                for row in &part.keys {
                    if let (None, Some(Content::Value(value))) = (&self.metering_settings, &row.content) {
                        self.metering_settings = metering::backup::settings(&row.key, value)?;
                    }
                }
            }
            Part::Sharding(config) => self.sharding = Some(config.clone()),
            Part::Stream(part) if part.stream == metering::record::STREAM => {
                if let (Some(offset), Some(extent)) =
                    (self.basket_offsets.get_mut(part.partition as usize), &part.extent)
                {
                    *offset = extent.start_offset;
                    self.has_had_readings |= extent.end_offset > 0;
                }
            }
            Part::Records(part) => self.records += part.records.len() as u64,
            Part::Basket(page) => self.readings += baskets::backup::count_rows(page)?,
            Part::Stream(_) | Part::End(_) => {}
        }
        Ok(())
    }
}
