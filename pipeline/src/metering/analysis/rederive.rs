//! The slow path: what is booked for some series, against what their histories now prove. No I/O.

use foldhash::HashMap;
use tallygrid_proto::v1::{EnrichResponse, MeterProfile};

use super::books::Mark;
use crate::metering::dictionary::profiles;
use crate::metering::names::split_series;
use crate::metering::row::Row;
use crate::metering::rules::{Step, Tail, derive, join, may_join};

/// Finding a series in the baskets and the dictionary costs about as much as this many rows.
const ROWS_PER_SERIES: u64 = 40;

/// Pending series that are derived again together.
pub struct Slice {
    /// Each series, and the offset that it is booked to.
    pub series: Vec<(String, u64)>,
    /// Other series whose rows may bear on theirs.
    pub relatives: Vec<String>,
    /// The dictionary change that they are booked under.
    pub old_change: u32,
    /// Where they are to be booked to.
    pub mark: Mark,
    pub rows: u64,
}

pub struct Rederived {
    pub old: EnrichResponse,
    pub new: EnrichResponse,
    pub series: Vec<Difference>,
}

pub struct Difference {
    /// To take back, from where the old profile put them.
    pub removed: Vec<Step>,
    pub added: Vec<Step>,
    pub tail: Tail,
    pub rows: u32,
}

impl Slice {
    pub fn cost_in_rows(&self) -> u64 {
        self.rows + ROWS_PER_SERIES * self.series.len() as u64
    }

    /// Those of its series, and then of their relatives.
    pub fn names(&self) -> Vec<String> {
        self.each_name().cloned().collect()
    }

    fn each_name(&self) -> impl Iterator<Item = &String> {
        self.series.iter().map(|(name, _)| name).chain(&self.relatives)
    }

    /// Takes each name's history as of the slice's mark, and its profiles as of the old and the new change.
    pub fn rederive(&self, histories: Vec<Vec<Row>>, old: EnrichResponse, new: EnrichResponse) -> Rederived {
        let (same_layout, family) = (old.layout == new.layout, Families::new(self.each_name(), &histories));
        let (old_profiles, new_profiles) = (Vec::from_iter(profiles(&old)), Vec::from_iter(profiles(&new)));
        let series = self.series.iter().enumerate().map(|(at, (_, booked_offset))| {
            let (old, new) = (old_profiles[at], new_profiles[at]);
            let now = derive(&family.history(at, &new_profiles, self.mark.offset), new);
            let booked = derive(&family.history(at, &old_profiles, *booked_offset), old).steps;
            let (removed, added) = if same_layout && old == new {
                (without(&booked, &now.steps), without(&now.steps, &booked))
            } else {
                (booked, now.steps)
            };
            let is_joinable = family.relatives(at).any(|relative| may_join(new, new_profiles[relative]));
            let tail = if is_joinable { Tail::Doubtful } else { now.tail };
            Difference { removed, added, tail, rows: histories[at].len() as u32 }
        });
        Rederived { series: series.collect(), old, new }
    }
}

/// Histories, and which of them are relatives. Each goes by its place in the list.
struct Families<'a> {
    names: Vec<&'a str>,
    histories: &'a [Vec<Row>],
    relatives: HashMap<usize, Vec<usize>>,
}

impl<'a> Families<'a> {
    fn new(names: impl Iterator<Item = &'a String>, histories: &'a [Vec<Row>]) -> Self {
        let names: Vec<&str> = names.map(String::as_str).collect();
        let places: HashMap<&str, usize> = names.iter().copied().zip(0..).collect();
        let mut relatives = HashMap::<usize, Vec<usize>>::default();
        for (at, name) in names.iter().enumerate() {
            if let Some(&unlabelled) = places.get(split_series(name).0).filter(|other| **other != at) {
                relatives.entry(at).or_default().push(unlabelled);
                relatives.entry(unlabelled).or_default().push(at);
            }
        }
        Self { names, histories, relatives }
    }

    fn relatives(&self, at: usize) -> impl Iterator<Item = usize> {
        self.relatives.get(&at).into_iter().flatten().copied()
    }

    /// The rows from before an offset that a series is derived from.
    fn history(&self, at: usize, profiles: &[&MeterProfile], before_offset: u64) -> Vec<Row> {
        let rows = |at: usize| {
            let mut rows = self.histories[at].clone();
            rows.retain(|row| row.offset < before_offset);
            rows
        };
        let mut family: Vec<_> = self.relatives(at).chain([at]).map(|at| (at, rows(at))).collect();
        family.sort_by_key(|(at, _)| self.names[*at]);
        join(family.iter_mut().map(|(at, rows)| (self.names[*at], rows, profiles[*at])));
        family.into_iter().find(|(member, _)| *member == at).unwrap_or_default().1
    }
}

/// The steps that are not among the others. Both are in order of time.
fn without(steps: &[Step], others: &[Step]) -> Vec<Step> {
    let mut others = others.iter().peekable();
    let is_new = |step: &&Step| {
        while others.next_if(|other| other.start < step.start).is_some() {}
        others.peek() != Some(step)
    };
    steps.iter().filter(is_new).copied().collect()
}
