//! Opening periods, and choosing servers for baskets. No I/O.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use tallygrid_proto::v1::{Basket, BasketCopy, BasketPeriod, BasketServer, ShardingConfig};

use super::changes::Reports;
use super::config::{self, copy_on, is_open, staying};
use super::ledger::furthest;
use super::month::{Month, months};
use super::servers;

/// All time before the first and from the second is one period each, so wrong clocks cannot make many.
const USUAL_YEARS: (Month, Month) = (Month::january(2000), Month::january(2100));

/// The servers that answer, and their free bytes where they can tell.
pub type Space = BTreeMap<String, Option<u64>>;

/// Chooses servers for the next version of a config.
pub struct Placer<'a> {
    version: u64,
    servers: BTreeMap<String, BasketServer>,
    /// How many copies each server has.
    loads: BTreeMap<String, u32>,
    space: &'a Space,
}

impl<'a> Placer<'a> {
    pub fn new(config: &ShardingConfig, space: &'a Space) -> Self {
        let mut loads = BTreeMap::new();
        for server in config::baskets(config).flat_map(staying) {
            *loads.entry(server.into()).or_default() += 1;
        }
        Self { version: config.version, servers: config.servers.clone(), loads, space }
    }

    /// Adds copies until `count` are staying, in place of the copy on `from` if that is not empty.
    pub fn widen(&mut self, basket: &mut Basket, count: u32, from: &str) -> Result<()> {
        while staying(basket).count() < count as usize {
            let server = self.best(basket).with_context(|| {
                let group = if basket.group.is_empty() { String::new() } else { format!(" in {}", basket.group) };
                format!("basket {} needs {count} servers{group}, and there are fewer: start another", basket.id)
            })?;
            self.add(basket, server, from);
        }
        Ok(())
    }

    /// Gives a server a copy, or keeps the one that was leaving it.
    pub fn add(&mut self, basket: &mut Basket, server: String, from: &str) {
        *self.loads.entry(server.clone()).or_default() += 1;
        match basket.copies.iter_mut().find(|copy| copy.server == server) {
            Some(copy) => copy.leaving = false,
            None => basket.copies.push(BasketCopy {
                server,
                from: from.into(),
                leaving: false,
                added_version: self.version,
            }),
        }
    }

    /// Marks copies as leaving until `count` are staying: first those that have the least right to stay.
    pub fn thin(&mut self, basket: &mut Basket, count: u32) {
        while staying(basket).count() > count as usize {
            let copies = basket.copies.iter_mut().filter(|copy| !copy.leaving);
            let Some(copy) = copies.max_by_key(|copy| (copy.added_version, self.loads.get(&copy.server))) else {
                return;
            };
            copy.leaving = true;
            self.loads.entry(copy.server.clone()).and_modify(|load| *load -= 1);
        }
    }

    /// Prefers a server that answers, then one that has the rows already, then the most free space for each copy.
    fn best(&self, basket: &Basket) -> Option<String> {
        let known: Vec<u64> = self.space.values().flatten().copied().collect();
        let usual = known.iter().sum::<u64>().checked_div(known.len() as u64).unwrap_or(u64::MAX);
        let is_candidate = |(name, server): &(&String, &BasketServer)| {
            server.group == basket.group && !server.drained && staying(basket).all(|other| other != *name)
        };
        let merit = |name: &&String| {
            let (space, load) = (self.space.get(*name), self.loads.get(*name).copied().unwrap_or(0));
            let room = space.copied().flatten().unwrap_or(usual) / u64::from(load + 1);
            (space.is_some(), copy_on(basket, name).is_some(), room)
        };
        self.servers.iter().rev().filter(is_candidate).map(|(name, _)| name).max_by_key(merit).cloned()
    }
}

/// Opens the period that holds a month, making one if none does.
pub fn open_period(config: &mut ShardingConfig, month: Month, reports: &Reports) -> Result<()> {
    let spans = config.periods.iter().map(months).collect::<Result<Vec<_>>>()?;
    let at = spans.partition_point(|span| *span.end() < month);
    if !spans.get(at).is_some_and(|span| span.contains(&month)) {
        let (from, to) = usual_span(month, config.period_months);
        let from = spans[..at].last().map_or(from, |before| from.max(before.end().0 + 1));
        let to = spans.get(at).map_or(to, |after| to.min(after.start().0 - 1));
        config.periods.insert(at, planned(Month(from), Month(to), config.basket_count));
    }
    if is_open(&config.periods[at]) {
        return Ok(());
    }
    let space = servers::space(reports);
    let mut placer = Placer::new(config, &space);
    let period = &mut config.periods[at];
    // No server has passed a record that needs this period.
    period.first_offsets = furthest(reports.values().filter_map(|report| Some(&*report.ledger.as_ref()?.offsets)));
    (period.opened_version, period.level) = (config.version, config.level.clone());
    let pinned = config.pins.iter().map(|(member, pin)| (member.as_str(), pin.group.as_str(), pin.basket_count));
    for (member, group, count) in [("", "", period.basket_count)].into_iter().chain(pinned) {
        for number in 0..count {
            let dash = if member.is_empty() { "" } else { "-" };
            let id = format!("{}-{}-{member}{dash}{number}", period.from_month, period.to_month);
            let mut basket = Basket { id, copies: Vec::new(), member: member.into(), group: group.into() };
            placer.widen(&mut basket, config.copies, "")?;
            period.baskets.push(basket);
        }
    }
    Ok(())
}

pub fn planned(from: Month, to: Month, basket_count: u32) -> BasketPeriod {
    BasketPeriod { from_month: from.to_string(), to_month: to.to_string(), basket_count, ..BasketPeriod::default() }
}

fn usual_span(month: Month, length: u32) -> (u32, u32) {
    let (Month(first), Month(end)) = USUAL_YEARS;
    if month.0 < first {
        (Month::FIRST.0, first - 1)
    } else if month.0 >= end {
        (end, Month::LAST.0)
    } else {
        let from = month.0 - (month.0 - first) % length;
        (from, end.min(from + length) - 1)
    }
}
