//! Sums steps, and turns the sums into increments of totals. No I/O.
//!
//! A step is added to one cell: its meter's *place* (a member of every level, and a quantity) in a *slot* (a stretch of
//! time within one period of every window). Only when the ledger is drained does a cell fan out to its totals, so the
//! cost of keys is paid for each total and not for each reading.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Error, Result};
use foldhash::HashMap;
use tallygrid_proto::v1::{EnrichResponse, MeterPlacement, TotalIncrements, TotalsLayout};

use super::calendar::{Calendar, Window};
use super::dictionary::ALL;
use super::rules::{Behaviour, Step};
use super::table::Table;
use super::totals::{self, Attribution, COVERAGE_SUFFIX, Sum};

/// A part closes at this size. With one more cell, it stays within the grid's limit for a value.
const PART_BYTES: usize = 448 << 10;

/// Where a series' steps go: a profile, made ready for booking. Equal routes book alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route(u32);

#[derive(Default)]
pub struct Ledger {
    /// One for each set of windows that has been in force.
    timetables: Table<Vec<String>, Timetable>,
    /// One for each level, member and quantity, under a timetable.
    accounts: Table<(u32, [String; 3]), Account>,
    places: Table<Vec<u32>, Place>,
    routes: Table<Vec<(Leg, bool, bool, i64)>, Legs>,
    /// The places whose open cell holds something.
    open: Vec<u32>,
    /// The other cells, by the start of their slot and their place.
    closed: HashMap<(i64, u32), Sum>,
}

struct Timetable {
    calendar: Calendar,
    attribution: Attribution,
    windows: Vec<Window>,
    /// Each slot by its start: its end, and its period of each window.
    slots: BTreeMap<i64, (i64, Vec<u32>)>,
    /// Each period's label, by its window and start.
    periods: Table<(Window, i64), String>,
    /// The places of the placements seen so far. Levels are only ever added, so the members say which they are.
    places: HashMap<MeterPlacement, u32>,
}

struct Account {
    /// For each window, what comes before the period in a key.
    prefixes: Vec<String>,
    suffix: String,
}

struct Place {
    /// The slot that was last booked to, where the next step most likely falls too.
    slot: Range<i64>,
    sum: Sum,
    timetable: u32,
    accounts: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Leg {
    until: i64,
    multiplier: i64,
    place: u32,
}

struct Legs {
    /// Apart from the others, since most routes have no other.
    last: Leg,
    earlier: Vec<Leg>,
    attribution: Attribution,
    behaviour: (Behaviour, i64),
}

impl Ledger {
    /// The route of each series that was enriched.
    pub fn routes(&mut self, enriched: &EnrichResponse) -> Result<Vec<Route>> {
        let layout = enriched.layout.as_ref().context("enrichment gave no layout")?;
        let new = Timetable::new(layout)?;
        let attribution = new.attribution;
        let timetable = self.timetables.number(layout.windows.clone(), |_| new);
        let mut routes = Vec::new();
        for profile in &enriched.profiles {
            let ends = profile.placements.iter().skip(1).map(|next| next.from).chain([i64::MAX]);
            let legs = profile.placements.iter().zip(ends).map(|(placement, until)| {
                let place = self.place(timetable, &layout.levels, placement);
                (
                    Leg { until, multiplier: placement.multiplier, place },
                    placement.net,
                    placement.resets,
                    placement.rollover,
                )
            });
            let key: Vec<_> = legs.collect();
            let mut earlier: Vec<Leg> = key.iter().map(|(leg, ..)| *leg).collect();
            let last = earlier.pop().context("enrichment gave an empty profile")?;
            let legs = Legs { last, earlier, attribution, behaviour: Behaviour::latest(profile) };
            routes.push(Route(self.routes.number(key, |_| legs)));
        }
        Ok(enriched.profile_indexes.iter().map(|index| routes[*index as usize]).collect())
    }

    #[inline]
    pub fn behaviour(&self, route: Route) -> (Behaviour, i64) {
        self.routes.values[route.0 as usize].behaviour
    }

    #[inline]
    pub fn book(&mut self, route: Route, steps: &[Step]) {
        self.add(route, steps, |sum| sum);
    }

    /// Takes back steps that were booked along the same route.
    pub fn unbook(&mut self, route: Route, steps: &[Step]) {
        self.add(route, steps, |sum| Sum { amount: -sum.amount, seconds: -sum.seconds });
    }

    /// How many cells wait to be drained.
    pub fn cells(&self) -> usize {
        self.open.len() + self.closed.len()
    }

    /// Empties the ledger. Within each part, children add up to their parents and days to their months.
    pub fn drain(&mut self) -> Vec<TotalIncrements> {
        for number in self.open.drain(..) {
            self.places.values[number as usize].close(number, &mut self.closed);
        }
        let mut cells: Vec<_> = std::mem::take(&mut self.closed).into_iter().collect();
        cells.sort_unstable_by_key(|(cell, _)| *cell);

        let (mut parts, mut part) = (Vec::new(), Part::default());
        for ((start, place), sum) in cells.into_iter().flat_map(|(cell, sum)| sum.pieces().map(move |sum| (cell, sum)))
        {
            if part.bytes >= PART_BYTES || part.amounts + sum.amount.abs() > i64::MAX.into() {
                parts.push(std::mem::take(&mut part).finish());
            }
            part.amounts += sum.amount.abs();
            let place = &self.places.values[place as usize];
            let timetable = &self.timetables.values[place.timetable as usize];
            for (window, &period) in timetable.slots[&start].1.iter().enumerate() {
                for &number in &place.accounts {
                    let account = &self.accounts.values[number as usize];
                    let label = &timetable.periods.values[period as usize];
                    part.add((number, period), [&account.prefixes[window], label, &account.suffix], sum);
                }
            }
        }
        parts.push(part.finish());
        parts.retain(|part| !part.deltas.is_empty());
        parts
    }

    #[inline]
    fn add(&mut self, route: Route, steps: &[Step], signed: impl Fn(Sum) -> Sum) {
        let legs = &self.routes.values[route.0 as usize];
        for step in steps {
            let Range { start: mut time, end } = legs.attribution.time(step);
            while time < end {
                let leg = legs.earlier.iter().find(|leg| time < leg.until).unwrap_or(&legs.last);
                let place = &mut self.places.values[leg.place as usize];
                if !place.slot.contains(&time) {
                    if place.slot.is_empty() {
                        self.open.push(leg.place);
                    }
                    place.close(leg.place, &mut self.closed);
                    place.slot = self.timetables.values[place.timetable as usize].slot(time);
                }
                let until = end.min(leg.until).min(place.slot.end);
                place.sum += signed(legs.attribution.part(step, leg.multiplier, time..until));
                time = until;
            }
        }
    }

    fn place(&mut self, timetable: u32, levels: &[String], placement: &MeterPlacement) -> u32 {
        let Timetable { windows, places, .. } = &mut self.timetables.values[timetable as usize];
        if let Some(place) = places.get(placement) {
            return *place;
        }
        let members = levels.iter().zip(&placement.members).map(|(level, member)| (level.as_str(), member.as_str()));
        let accounts = members.chain([(ALL, ALL)]).map(|(level, member)| {
            self.accounts.number((timetable, [level, member, &placement.quantity].map(String::from)), |_| Account {
                prefixes: windows.iter().map(|window| totals::member_prefix(level, *window, member)).collect(),
                suffix: totals::quantity_suffix(&placement.quantity),
            })
        });
        let new =
            |accounts: &Vec<u32>| Place { slot: 0..0, sum: Sum::default(), timetable, accounts: accounts.clone() };
        *places.entry(placement.clone()).or_insert(self.places.number(accounts.collect(), new))
    }
}

/// The keys and deltas of a part.
pub fn increments(part: &TotalIncrements) -> impl Iterator<Item = (&str, i64)> {
    part.keys.split_terminator('\n').zip(part.deltas.iter().copied())
}

impl Place {
    fn close(&mut self, number: u32, closed: &mut HashMap<(i64, u32), Sum>) {
        let (slot, sum) = (std::mem::take(&mut self.slot), std::mem::take(&mut self.sum));
        if sum != Sum::default() {
            *closed.entry((slot.start, number)).or_default() += sum;
        }
    }
}

impl Timetable {
    fn new(layout: &TotalsLayout) -> Result<Self> {
        let windows = layout.windows.iter().map(|name| name.parse()).collect::<Result<_, _>>();
        Ok(Self {
            calendar: Calendar::new(&layout.timezone).map_err(Error::msg)?,
            attribution: layout.attribution.parse().map_err(Error::msg)?,
            windows: windows.map_err(Error::msg)?,
            slots: BTreeMap::new(),
            periods: Table::default(),
            places: HashMap::default(),
        })
    }

    fn slot(&mut self, time: i64) -> Range<i64> {
        if let Some((start, (end, _))) = self.slots.range(..=time).next_back().filter(|(_, (end, _))| time < *end) {
            return *start..*end;
        }
        let (mut slot, mut periods) = (i64::MIN..i64::MAX, Vec::new());
        for &window in &self.windows {
            let period = self.calendar.period(window, time);
            slot = slot.start.max(period.start)..slot.end.min(period.end);
            periods.push(self.periods.number((window, period.start), |_| self.calendar.label(window, time)));
        }
        self.slots.insert(slot.start, (slot.end, periods));
        slot
    }
}

/// Totals on their way into one part, by account and period.
#[derive(Default)]
struct Part<'a> {
    totals: Table<(u32, u32), ([&'a String; 3], Sum)>,
    bytes: usize,
    /// The sizes of its cells together. While they fit 64 bits, each total takes one increment.
    amounts: i128,
}

impl<'a> Part<'a> {
    fn add(&mut self, total: (u32, u32), key: [&'a String; 3], sum: Sum) {
        /// The coverage's suffix, two line feeds and two deltas.
        const FIXED_BYTES: usize = 30;
        let number = self.totals.number(total, |_| {
            self.bytes += 2 * key.iter().map(|piece| piece.len()).sum::<usize>() + FIXED_BYTES;
            (key, Sum::default())
        });
        self.totals.values[number as usize].1 += sum;
    }

    fn finish(self) -> TotalIncrements {
        let mut part = TotalIncrements { keys: String::with_capacity(self.bytes), deltas: Vec::new() };
        for ([prefix, period, quantity], sum) in self.totals.values {
            for (suffix, delta) in [("", sum.amount as i64), (COVERAGE_SUFFIX, sum.seconds)] {
                if delta != 0 {
                    part.keys.extend([prefix, period, quantity, suffix, "\n"]);
                    part.deltas.push(delta);
                }
            }
        }
        part
    }
}
