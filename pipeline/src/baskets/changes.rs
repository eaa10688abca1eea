//! The changes that a user can make to the sharding config, and what they come to. No I/O.
//!
//! A change only states where copies belong. The servers see to the rest: one that gains a copy fills it, and one whose
//! copy is leaving removes it when that is safe. So every operation is online, and resumes by itself after a crash.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::{
    Basket, BasketPeriod, BasketServerReport, MigrateBasket, ResizePeriod, SetBasketPeriod, SetBasketPin,
    SetShardingDefaults, ShardingConfig,
};

use super::config::{self, copy_on, is_open, staying};
use super::month::{Month, months};
use super::placement::{Placer, Space, planned};
use super::{ledger, servers};
use crate::metering::dictionary::METER;
use crate::metering::names::check_label;

const MOST_BASKETS: u32 = 256;
const LONGEST_PERIOD_MONTHS: u32 = 120;
/// With the rest of a basket's id, it fits the 63 bytes of a PostgreSQL table's name.
const PINNED_MEMBER_BYTES: usize = 40;

pub type Reports = BTreeMap<String, BasketServerReport>;

pub fn apply(config: &mut ShardingConfig, change: &Change, reports: &Reports) -> Result<()> {
    ensure!(config.format > 0, "no basket server has started yet");
    let space = servers::space(reports);
    match change {
        Change::Defaults(defaults) => set_defaults(config, defaults, &space)?,
        Change::Period(period) => set_period(config, period)?,
        Change::Pin(pin) => set_pin(config, pin)?,
        Change::Migrate(migration) => migrate(config, migration, &space)?,
        Change::Drain(drain) => {
            config.servers.get_mut(&drain.server).with_context(|| no_server(&drain.server))?.drained = !drain.undo;
            if !drain.undo {
                vacate(config, &drain.server, &space)?;
            }
        }
        Change::Rebuild(rebuild) => forget(config, &rebuild.server, reports)?,
        Change::Widen(size) => resize(config, size, &space, |placer, basket| placer.widen(basket, size.copies, ""))?,
        Change::Thin(size) => {
            ensure!(size.copies >= config.copies, "a basket keeps at least {} copies", config.copies);
            resize(config, size, &space, |placer, basket| {
                placer.thin(basket, size.copies);
                Ok(())
            })?;
        }
    }
    check_staffing(config)
}

/// Fails if the next period could not open, which would stop ingest.
pub fn check_staffing(config: &ShardingConfig) -> Result<()> {
    for group in config.pins.values().map(|pin| pin.group.as_str()).chain([""]) {
        let servers = config.servers.values().filter(|server| server.group == group && !server.drained).count();
        let which = if group.is_empty() { "in no group".into() } else { format!("in the group {group}") };
        ensure!(
            servers >= config.copies as usize,
            "{} copies need as many basket servers {which}, and there would be {servers}",
            config.copies
        );
    }
    Ok(())
}

fn set_defaults(config: &mut ShardingConfig, defaults: &SetShardingDefaults, space: &Space) -> Result<()> {
    config.copies = defaults.copies.unwrap_or(config.copies);
    config.period_months = defaults.period_months.unwrap_or(config.period_months);
    config.basket_count = defaults.basket_count.unwrap_or(config.basket_count);
    if let Some(level) = &defaults.level {
        config.level = if level == METER { String::new() } else { level.clone() };
    }
    ensure!(config.copies > 0, "a basket needs at least one copy");
    let longest = LONGEST_PERIOD_MONTHS;
    ensure!((1..=longest).contains(&config.period_months), "a period that is made unasked has 1 to {longest} months");
    check_count(config.basket_count)?;
    ensure!(defaults.level.is_none() || config.pins.is_empty(), "unpin every member before changing the level");
    let (mut placer, copies) = (Placer::new(config, space), config.copies);
    baskets_mut(config).try_for_each(|basket| placer.widen(basket, copies, ""))
}

fn set_period(config: &mut ShardingConfig, new: &SetBasketPeriod) -> Result<()> {
    let (from, to): (Month, Month) = (new.from_month.parse()?, new.to_month.parse()?);
    ensure!(from <= to, "the period ends before it starts");
    let spans = config.periods.iter().map(months).collect::<Result<Vec<_>>>()?;
    let overlapped =
        spans.partition_point(|span| *span.end() < from)..spans.partition_point(|span| *span.start() <= to);
    if let Some(open) = config.periods[overlapped.clone()].iter().find(|period| is_open(period)) {
        bail!("{} holds readings, which this change would strand: plan later months", name(open));
    }
    if new.basket_count > 0 {
        check_count(new.basket_count)?;
    }
    config.periods.splice(overlapped, (new.basket_count > 0).then(|| planned(from, to, new.basket_count)));
    Ok(())
}

fn set_pin(config: &mut ShardingConfig, SetBasketPin { member, pin }: &SetBasketPin) -> Result<()> {
    let Some(pin) = pin else {
        config.pins.remove(member);
        return Ok(());
    };
    ensure!(!config.level.is_empty(), "only a level's members can be pinned: hash by a level first");
    ensure!(!member.is_empty() && !pin.group.is_empty(), "a pin needs a member and a group");
    check_label("pinned member", member, PINNED_MEMBER_BYTES).map_err(anyhow::Error::msg)?;
    check_count(pin.basket_count)?;
    config.pins.insert(member.clone(), pin.clone());
    Ok(())
}

fn migrate(
    config: &mut ShardingConfig,
    MigrateBasket { basket, from, to }: &MigrateBasket,
    space: &Space,
) -> Result<()> {
    ensure!(config.servers.contains_key(from), no_server(from));
    ensure!(from != to, "the basket would go where it comes from");
    let target = config.servers.get(to).with_context(|| no_server(to))?.clone();
    ensure!(!target.drained, "{to} is drained");
    let mut placer = Placer::new(config, space);
    let basket = baskets_mut(config)
        .find(|known| known.id == *basket)
        .with_context(|| format!("no basket is named {basket}"))?;
    ensure!(target.group == basket.group, "{to} is not in the group of servers that {} belongs on", basket.id);
    let stays = |server: &str| staying(basket).any(|staying| staying == server);
    match (stays(from), stays(to)) {
        (true, false) => {
            leave(basket, from);
            placer.add(basket, to.clone(), from);
        }
        (false, true) => {}
        (true, true) => bail!("{to} has a copy of {} already", basket.id),
        (false, false) => bail!("{from} has no copy of {}", basket.id),
    }
    Ok(())
}

/// Marks all of a server's copies as leaving, and places one for each elsewhere.
fn vacate(config: &mut ShardingConfig, server: &str, space: &Space) -> Result<()> {
    let (mut placer, copies) = (Placer::new(config, space), config.copies);
    for basket in baskets_mut(config).filter(|basket| copy_on(basket, server).is_some()) {
        leave(basket, server);
        placer.widen(basket, copies, server)?;
    }
    Ok(())
}

fn forget(config: &mut ShardingConfig, server: &str, reports: &Reports) -> Result<()> {
    let held: Vec<&Basket> = config::baskets(config).filter(|basket| copy_on(basket, server).is_some()).collect();
    let answers = reports.get(server).is_some_and(|report| report.ledger.is_some());
    ensure!(
        held.is_empty() || !answers,
        "{server} is not lost: drain it, which keeps its copies until others have them"
    );
    for basket in held {
        let others = basket.copies.iter().filter(|copy| copy.server != server);
        let mut ledgers = others.filter_map(|copy| reports.get(&copy.server)?.durable.as_ref());
        let is_kept = ledgers.any(|other| ledger::is_whole(other, basket));
        ensure!(is_kept, "no other server that answers has all of {}", basket.id);
    }
    config.servers.remove(server).with_context(|| no_server(server))?;
    vacate(config, server, &servers::space(reports))?;
    baskets_mut(config).for_each(|basket| remove_copy(basket, server));
    Ok(())
}

fn resize(
    config: &mut ShardingConfig,
    size: &ResizePeriod,
    space: &Space,
    mut change: impl FnMut(&mut Placer, &mut Basket) -> Result<()>,
) -> Result<()> {
    let (month, mut placer) = (size.month.parse()?, Placer::new(config, space));
    let holds_month = |period: &&mut BasketPeriod| months(period).is_ok_and(|span| span.contains(&month));
    let period = config.periods.iter_mut().find(holds_month).filter(|period| is_open(period));
    let period = period.with_context(|| format!("no basket holds {month} yet"))?;
    period.baskets.iter_mut().try_for_each(|basket| change(&mut placer, basket))
}

pub fn baskets_mut(config: &mut ShardingConfig) -> impl Iterator<Item = &mut Basket> {
    config.periods.iter_mut().flat_map(|period| &mut period.baskets)
}

pub fn remove_copy(basket: &mut Basket, server: &str) {
    basket.copies.retain(|copy| copy.server != server);
    basket.copies.iter_mut().filter(|copy| copy.from == server).for_each(|copy| copy.from.clear());
}

fn leave(basket: &mut Basket, server: &str) {
    basket.copies.iter_mut().filter(|copy| copy.server == server).for_each(|copy| copy.leaving = true);
}

fn check_count(baskets: u32) -> Result<()> {
    ensure!((1..=MOST_BASKETS).contains(&baskets), "a period has 1 to {MOST_BASKETS} baskets");
    Ok(())
}

fn no_server(name: &str) -> String {
    format!("no server is named {name}")
}

fn name(period: &BasketPeriod) -> String {
    format!("period {} to {}", period.from_month, period.to_month)
}

/// What differs between two configs, in words.
pub fn steps(old: &ShardingConfig, new: &ShardingConfig) -> Vec<String> {
    let (old, new) = (facts(old), facts(new));
    let gone = old.iter().filter(|(subject, _)| !new.contains_key(*subject));
    let changed = new.iter().filter(|(subject, fact)| old.get(*subject) != Some(fact));
    let gone = gone.map(|(subject, _)| format!("{subject}: removed"));
    gone.chain(changed.map(|(subject, fact)| format!("{subject}: {fact}"))).collect()
}

/// The config's defaults, pins and periods: each one's name, and what it says.
pub fn settings_in_words(config: &ShardingConfig) -> Vec<(String, String)> {
    let hashing = |level: &str| format!("hashed by {}", if level.is_empty() { METER } else { level });
    let (months, count) = (config.period_months, config.basket_count);
    let mut settings = vec![
        ("copies".into(), format!("at least {}", config.copies)),
        ("new periods".into(), format!("{months} months in {count} baskets, {}", hashing(&config.level))),
    ];
    for (member, pin) in &config.pins {
        settings.push((format!("pin of {member}"), format!("{} baskets on the group {}", pin.basket_count, pin.group)));
    }
    for period in &config.periods {
        let state = if is_open(period) { hashing(&period.level) } else { "planned".into() };
        settings.push((name(period), format!("{} baskets, {state}", period.basket_count)));
    }
    settings
}

fn facts(config: &ShardingConfig) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::from_iter(settings_in_words(config));
    for (name, server) in &config.servers {
        facts.insert(format!("server {name}"), format!("takes {}new baskets", if server.drained { "no " } else { "" }));
    }
    for basket in config::baskets(config) {
        for copy in &basket.copies {
            let fact = if copy.leaving { "remove once the other copies are verified" } else { "keep a copy" };
            facts.insert(format!("{} on {}", basket.id, copy.server), fact.into());
        }
    }
    facts
}
