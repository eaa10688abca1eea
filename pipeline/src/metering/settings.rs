//! What a config file says about metering, and how that meets what is stored.

use tallygrid_proto::v1::DictionaryChange;

use super::calendar::{Calendar, Window};
use super::dictionary::Dictionary;
use super::totals::Attribution;

const DEFAULT_WINDOWS: [Window; 4] = [Window::Day, Window::Week, Window::Month, Window::Year];

/// A setting that is left out is the stored one, or for a new system the default.
#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// Default UTC.
    pub timezone: Option<String>,
    /// `spread`, the default, or `end`.
    pub attribution: Option<String>,
    /// Kept besides day, week, month and year.
    pub windows: Vec<String>,
}

impl Settings {
    /// Says what is wrong with the settings in themselves, if anything.
    pub fn check(&self) -> Result<(), String> {
        self.windows()?;
        self.change(&Dictionary::default()).map(drop)
    }

    pub(super) fn windows(&self) -> Result<Vec<Window>, String> {
        self.windows.iter().map(|name| name.parse()).collect()
    }

    /// What a dictionary lacks of the zone and the attribution, or how it contradicts them.
    pub(super) fn change(&self, dictionary: &Dictionary) -> Result<Option<DictionaryChange>, String> {
        let zone = self.timezone.as_deref().map(Calendar::new).transpose()?;
        let zone = zone.as_ref().map(Calendar::zone);
        let attribution = self.attribution.as_deref();
        attribution.map(str::parse::<Attribution>).transpose()?;
        let change = DictionaryChange { timezone_configured: zone.is_some(), ..DictionaryChange::default() };
        if dictionary.change() == 0 {
            return Ok(Some(DictionaryChange {
                timezone: zone.unwrap_or("UTC").into(),
                attribution: attribution.unwrap_or("spread").into(),
                windows: DEFAULT_WINDOWS.iter().map(Window::to_string).collect(),
                ..change
            }));
        }
        let layout = dictionary.layout(dictionary.change());
        for (name, given, stored) in
            [("timezone", zone, &layout.timezone), ("attribution", attribution, &layout.attribution)]
        {
            if let Some(given) = given.filter(|given| given != stored) {
                return Err(format!(
                    "the config says {name} = \"{given}\", but this data was created with \"{stored}\": \
                     change the config, or start on an empty data folder and load the readings again"
                ));
            }
        }
        Ok((zone.is_some() && !dictionary.timezone_configured()).then_some(change))
    }
}
