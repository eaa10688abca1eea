//! The config file.

use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use tallygrid_pipeline::metering;

/// Every process of a system is given the same one. A setting that is left out has its default.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The calendar of days, weeks and months.
    pub timezone: Option<String>,
    /// `spread` books a step evenly over its time, and `end` whole where it ends.
    pub attribution: Option<String>,
    /// Kept besides day, week, month and year, such as `hour` or `15m`.
    pub windows: Vec<String>,
    pub shards: Option<u32>,
    pub partitions: Option<u32>,
    pub checkpoint_bytes: Option<u64>,
    /// What the keys on one node may take.
    pub memory_bytes: Option<u64>,
    pub tweets: tallygrid_pipeline::tweets::Settings,
    /// The least number of copies of a basket, in a new system.
    pub copies: Option<u32>,
}

impl Config {
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self::default()) };
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&text).with_context(|| format!("in {}", path.display()))
    }

    pub fn metering(&self) -> metering::Settings {
        let Self { timezone, attribution, windows, .. } = self;
        metering::Settings { timezone: timezone.clone(), attribution: attribution.clone(), windows: windows.clone() }
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text)?;
        config.metering().check().map_err(anyhow::Error::msg)?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_key_or_zone_is_refused_by_name() {
        assert!(Config::parse("time_zone = 'UTC'").unwrap_err().to_string().contains("time_zone"));
        assert!(Config::parse("timezone = 'Europe/Madird'").unwrap_err().to_string().contains("Madird"));
        assert_eq!(Config::parse("timezone = 'Europe/Madrid'\nshards = 2").unwrap().shards, Some(2));
    }
}
