//! The options that make up a batch.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use jiff::{Span, SpanRelativeTo, Timestamp};
use tallygrid_client::{Batch, Client, Error, Expiry};

use crate::Global;
use crate::output::Cell;

/// Any mix of changes.
#[derive(Args, Default)]
#[command(next_help_heading = "Changes")]
pub struct Changes {
    /// Set a value, and remove its deadline
    #[arg(long, num_args = 2, value_names = ["KEY", "VALUE"], allow_hyphen_values = true)]
    pub put: Vec<String>,
    /// Add to a counter
    #[arg(long, value_name = "KEY=DELTA", value_parser = keyed(whole_number))]
    pub add: Vec<(String, i64)>,
    /// Remove a value
    #[arg(long, value_name = "KEY")]
    pub delete: Vec<String>,
    /// Remove a counter
    #[arg(long, value_name = "KEY")]
    pub delete_counter: Vec<String>,
    /// Set a value's deadline: 90s, 7d, 2030-01-31T00:00Z or never
    #[arg(long, value_name = "KEY=WHEN", value_parser = keyed(when))]
    pub expire: Vec<(String, Expiry)>,
    /// Set a counter's deadline
    #[arg(long, value_name = "KEY=WHEN", value_parser = keyed(when))]
    pub expire_counter: Vec<(String, Expiry)>,
    /// Set a counter's deadline, unless it has one
    #[arg(long, value_name = "KEY=DURATION", value_parser = keyed(window))]
    pub window: Vec<(String, Expiry)>,
    /// Print a counter's total as it stands just after the batch
    #[arg(long, value_name = "KEY")]
    pub total: Vec<String>,
}

/// Nothing changes unless all of these hold.
#[derive(Args)]
#[command(next_help_heading = "Conditions, which must all hold")]
pub struct Conditions {
    /// The value has exactly these bytes
    #[arg(long, num_args = 2, value_names = ["KEY", "VALUE"], allow_hyphen_values = true)]
    if_equals: Vec<String>,
    /// The value exists
    #[arg(long, value_name = "KEY")]
    if_present: Vec<String>,
    /// The value does not exist
    #[arg(long, value_name = "KEY")]
    if_absent: Vec<String>,
    /// The counter exists
    #[arg(long, value_name = "KEY")]
    if_counter_present: Vec<String>,
    /// The counter does not exist
    #[arg(long, value_name = "KEY")]
    if_counter_absent: Vec<String>,
    /// The counter is N or more; one that does not exist is 0
    #[arg(long, value_name = "KEY=N", value_parser = keyed(whole_number))]
    if_at_least: Vec<(String, i64)>,
    /// The counter is N or less
    #[arg(long, value_name = "KEY=N", value_parser = keyed(whole_number))]
    if_at_most: Vec<(String, i64)>,
    /// The value has not been written since a version, which --long prints
    #[arg(long, value_name = "KEY=VERSION", value_parser = keyed(version))]
    if_unchanged: Vec<(String, u64)>,
    /// The counter has not been written since a version
    #[arg(long, value_name = "KEY=VERSION", value_parser = keyed(version))]
    if_counter_unchanged: Vec<(String, u64)>,
}

impl Conditions {
    /// Returns the keys of the conditions, and of the guards, in the order in which a refusal counts them.
    fn add_to(&self, batch: &mut Batch) -> (Vec<&str>, Vec<&str>) {
        let (mut conditions, mut guards) = (Vec::new(), Vec::new());
        for [key, value] in self.if_equals.as_chunks().0 {
            batch.if_equals(conditions.push_mut(key.as_str()), value);
        }
        for (keys, exists) in [(&self.if_present, true), (&self.if_absent, false)] {
            keys.iter().for_each(|key| _ = batch.if_exists(conditions.push_mut(key), exists));
        }
        for (keys, exists) in [(&self.if_counter_present, true), (&self.if_counter_absent, false)] {
            keys.iter().for_each(|key| _ = batch.if_counter_exists(conditions.push_mut(key), exists));
        }
        self.if_at_least.iter().for_each(|(key, bound)| _ = batch.if_at_least(conditions.push_mut(key), *bound));
        self.if_at_most.iter().for_each(|(key, bound)| _ = batch.if_at_most(conditions.push_mut(key), *bound));
        self.if_unchanged.iter().for_each(|(key, since)| _ = batch.guard(guards.push_mut(key.as_str()), *since));
        self.if_counter_unchanged.iter().for_each(|(key, since)| _ = batch.guard_counter(guards.push_mut(key), *since));
        (conditions, guards)
    }
}

pub async fn commit(changes: Changes, conditions: &Conditions, client: &Client, global: &Global) -> Result<()> {
    let mut batch = Batch::new();
    changes.put.as_chunks().0.iter().for_each(|[key, value]| _ = batch.put(key, value));
    changes.add.iter().for_each(|(key, delta)| _ = batch.add(key, *delta));
    changes.delete.iter().for_each(|key| _ = batch.delete(key));
    changes.delete_counter.iter().for_each(|key| _ = batch.delete_counter(key));
    changes.expire.iter().for_each(|(key, expiry)| _ = batch.expire(key, *expiry));
    changes.expire_counter.iter().chain(&changes.window).for_each(|(key, when)| _ = batch.expire_counter(key, *when));
    ensure!(!batch.is_empty(), "the batch changes nothing: see --help");
    let (conditions, guards) = conditions.add_to(&mut batch);

    let refused = |cause: String, keys: &[&str]| {
        let numbered: Vec<_> = keys.iter().enumerate().map(|(at, key)| format!("{at} is on `{key}`")).collect();
        anyhow!("nothing was changed, since {cause} ({})", numbered.join(", "))
    };
    let (version, totals) = client.commit_returning(batch, &changes.total).await.map_err(|error| match error {
        Error::ConditionFailed(cause) => refused(cause, &conditions),
        Error::GuardFailed(cause) => refused(cause, &guards),
        error => error.into(),
    })?;
    eprintln!("Committed at version {version}.");
    if changes.total.is_empty() {
        return Ok(());
    }
    // Not a failure, which would invite running the command again.
    if totals.is_none() {
        eprintln!("Its answer was lost for so long that the grid has forgotten the totals.");
    }
    let mut rows = global.rows(&["key", "value"]);
    for (at, key) in changes.total.iter().enumerate() {
        rows.write([key.into(), Cell::from(totals.as_ref().map(|totals| totals[at]))])?;
    }
    rows.finish()
}

/// A parser of `KEY=...`. The key may have `=` in it.
pub fn keyed<T>(parse: fn(&str) -> Result<T>) -> impl Fn(&str) -> Result<(String, T)> + Clone {
    move |argument| {
        let (key, rest) = argument.rsplit_once('=').context("it has no `=`")?;
        ensure!(!key.is_empty(), "the key is empty");
        Ok((key.into(), parse(rest)?))
    }
}

pub fn whole_number(text: &str) -> Result<i64> {
    text.parse().ok().with_context(|| format!("`{text}` is not a whole number that fits 64 bits"))
}

fn version(text: &str) -> Result<u64> {
    text.parse().ok().with_context(|| format!("`{text}` is not a version"))
}

pub fn when(text: &str) -> Result<Expiry> {
    let at = |time: Timestamp| Expiry::AtUnixMs(time.as_millisecond().max(1).cast_unsigned());
    let expiry = text.parse().ok().map(at).or_else(|| duration(text).map(Expiry::After));
    expiry.or((text == "never").then_some(Expiry::Never)).with_context(|| {
        format!("`{text}` is not a duration such as 90s or 7d, a time such as 2030-01-31T00:00Z, or `never`")
    })
}

pub fn window(text: &str) -> Result<Expiry> {
    duration(text).map(Expiry::AfterUnlessSet).with_context(|| format!("`{text}` is not a duration such as 90s or 7d"))
}

fn duration(text: &str) -> Option<Duration> {
    text.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_is_a_duration_a_time_with_its_zone_or_never() {
        assert_eq!(when("1d 30m").unwrap(), Expiry::After(Duration::from_mins(24 * 60 + 30)));
        assert_eq!(when("1970-01-01T01:00:02+01:00").unwrap(), Expiry::AtUnixMs(2000));
        assert_eq!(when("1970-01-01T00:00Z").unwrap(), Expiry::AtUnixMs(1));
        assert_eq!(when("never").unwrap(), Expiry::Never);
        for unclear in ["", "90", "-5s", "1mo", "2030-01-31T00:00"] {
            assert!(when(unclear).is_err(), "{unclear}");
        }
    }
}
