//! What a series' rows prove. No I/O and no clock.
//!
//! [`derive`] is the whole truth: it takes a history and gives the steps of consumption, and what it set aside. A later
//! row can overturn any of that. So it also gives a [`Tail`], which takes the ordinary next reading in constant time, and
//! declines whenever `derive` might say anything but "one more step".

mod exceptions;
mod joins;
mod levels;
mod rates;
mod tail;
#[cfg(test)]
pub(super) mod tests;
mod versions;

use tallygrid_proto::v1::{MeterPlacement, MeterProfile};

pub use exceptions::Exception;
use exceptions::Verdict;
pub use joins::{join, may_join};
pub use tail::Tail;
pub use versions::{Standing, standings};

use super::calendar::DAY;
use super::decimal;
use super::row::{Row, RowKind};

/// Readings further apart than this prove nothing.
pub const SILENCE_SECONDS: i64 = 5 * 366 * DAY;

/// Consumption between two times.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Step {
    pub start: i64,
    pub end: i64,
    pub amount: i64,
    /// The register at the start and at the end. `None` for an interval reading.
    pub register: Option<(i64, i64)>,
}

impl Step {
    fn between(before: Point, after: Point, amount: i64) -> Self {
        Self { start: before.time, end: after.time, amount, register: Some((before.value, after.value)) }
    }

    fn of_interval(row: &Row) -> Self {
        Self { start: row.time - i64::from(row.seconds), end: row.time, amount: row.value, register: None }
    }

    /// The part of `amount` that falls before `time`. Parts are differences of these, so they add up exactly.
    pub fn share(&self, amount: i64, time: i64) -> i64 {
        if time == self.end {
            amount
        } else if time == self.start {
            0
        } else {
            (i128::from(amount) * i128::from(time - self.start)).div_euclid((self.end - self.start).into()) as i64
        }
    }

    /// The amount times a multiplier, unless that is too large to book.
    pub fn multiplied(&self, multiplier: i64) -> Option<i64> {
        if multiplier == decimal::ONE {
            return Some(self.amount);
        }
        // The register is rounded and not the step, so that roundings do not pile up.
        let closing = self.register.map_or(self.amount, |(_, closing)| closing);
        let scale = |value| decimal::scale(value, multiplier, decimal::ONE);
        (scale(closing) - scale(closing - self.amount)).try_into().ok()
    }

    /// The register at a time within the step.
    pub fn register_at(&self, time: i64) -> Option<i64> {
        let (opening, closing) = self.register?;
        let share = self.share(self.amount, time);
        // Counting back from the end is right once the register has wrapped or restarted.
        let counted_back = closing - (self.amount - share);
        Some(if time == self.start || counted_back < 0 { opening + share } else { counted_back })
    }
}

/// A register's value at a time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Point {
    pub time: i64,
    pub value: i64,
}

impl From<&Row> for Point {
    fn from(row: &Row) -> Self {
        Self { time: row.time, value: row.value }
    }
}

/// How the dictionary says that a register moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Behaviour {
    /// It only grows, and wraps to 0 at `rollover` unless that is 0.
    Grows {
        rollover: i64,
    },
    Net,
    Resets,
}

impl Behaviour {
    fn of(placement: &MeterPlacement) -> Self {
        match placement {
            MeterPlacement { net: true, .. } => Self::Net,
            MeterPlacement { resets: true, .. } => Self::Resets,
            MeterPlacement { rollover, .. } => Self::Grows { rollover: *rollover },
        }
    }

    /// A profile's last behaviour, and since when it has held.
    pub fn latest(profile: &MeterProfile) -> (Self, i64) {
        Self::changes(profile).last().unwrap_or((Self::Grows { rollover: 0 }, i64::MIN))
    }

    fn changes(profile: &MeterProfile) -> impl Iterator<Item = (Self, i64)> {
        profile.placements.chunk_by(|a, b| Self::of(a) == Self::of(b)).map(|same| (Self::of(&same[0]), same[0].from))
    }

    /// The step of a register that may fall, or why the reading is set aside.
    fn step(self, before: i64, after: i64) -> Result<i64, Verdict> {
        match self {
            Self::Net if after == 0 && before != 0 => Err(Verdict::Zero),
            Self::Resets if after < before && after < 0 => Err(Verdict::Dip),
            Self::Resets if after < before => Ok(after),
            _ => Ok(after - before),
        }
    }
}

/// All that a history proves.
#[derive(Debug, Default)]
pub struct Derivation {
    /// In order of time, and never overlapping.
    pub steps: Vec<Step>,
    pub tail: Tail,
    /// The exceptions that the steps alone do not show, whether settled or not.
    doubts: Vec<Exception>,
    /// The readings whose steps someone has vouched for, in order of time.
    accepted: Vec<Point>,
    dismissed: Vec<Point>,
}

/// Derives a series from its whole history, which is in order of time and then of arrival.
pub fn derive(rows: &[Row], profile: &MeterProfile) -> Derivation {
    let mut derived = Derivation { steps: Vec::with_capacity(rows.len()), ..Derivation::default() };
    let (mut points, mut intervals, mut swaps) = (Vec::with_capacity(rows.len()), Vec::new(), Vec::new());
    for (row, _) in rows.iter().zip(standings(rows)).filter(|(_, standing)| *standing == Standing::Counts) {
        match row.kind {
            RowKind::Register | RowKind::Interval | RowKind::Correct if row.seconds > 0 => {
                intervals.push(Step::of_interval(row));
            }
            RowKind::Register | RowKind::Interval | RowKind::Correct => points.push(Point::from(row)),
            RowKind::SwapOld => {
                points.push(row.into());
                derived.accepted.push(row.into());
            }
            RowKind::SwapNew => {
                swaps.push(points.len());
                points.push(row.into());
            }
            RowKind::Accept => derived.accepted.push(row.into()),
            RowKind::Dismiss => derived.dismissed.push(row.into()),
            RowKind::Void | RowKind::VoidLoad => {}
        }
    }

    let mut first = 0;
    for end in swaps.into_iter().chain([points.len()]) {
        derived.add_register(&points[first..end], first > 0, profile);
        first = end;
    }
    derived.add_intervals(intervals, &points);
    // Any other row may bear on a reading that is yet to come.
    if derived.tail.time() != rows.last().map(|row| row.time) {
        derived.tail = Tail::Doubtful;
    }
    derived
}

impl Derivation {
    /// Adds one physical register's readings. A step follows the behaviour that holds where it ends.
    fn add_register(&mut self, points: &[Point], declared_start: bool, profile: &MeterProfile) {
        let mut changes = Behaviour::changes(profile).peekable();
        let (mut rest, mut carried) = (points, None);
        while let Some((behaviour, _)) = changes.next() {
            let until = changes.peek().map_or(i64::MAX, |(_, from)| *from);
            let stretch;
            (stretch, rest) = rest.split_at(rest.partition_point(|point| point.time <= until));
            if stretch.is_empty() {
                continue;
            }
            let joined = carried.map(|last| [&[last], stretch].concat());
            let stretch = joined.as_deref().unwrap_or(stretch);
            let (last, ceiling) = match behaviour {
                Behaviour::Grows { rollover } => {
                    self.add_growing(stretch, rollover, declared_start && joined.is_none())
                }
                _ => (self.add_falling(stretch, behaviour), Some(i64::MAX)),
            };
            self.tail = ceiling.map_or(Tail::Doubtful, |ceiling| Tail::Register { last, ceiling });
            carried = Some(last);
        }
    }

    /// Returns the last reading that counts.
    fn add_falling(&mut self, points: &[Point], behaviour: Behaviour) -> Point {
        let mut last = points[0];
        for &point in &points[1..] {
            match behaviour.step(last.value, point.value) {
                _ if point.time - last.time > SILENCE_SECONDS => self.add_unproven(Verdict::Gap, last, point),
                Ok(amount) => self.steps.push(Step::between(last, point, amount)),
                Err(verdict) => {
                    self.doubts.push(Exception::new(verdict, last, point));
                    continue;
                }
            }
            last = point;
        }
        last
    }

    /// A step that books nothing, unless someone accepts it.
    fn add_unproven(&mut self, verdict: Verdict, before: Point, after: Point) {
        if verdict.can_be_accepted() && after.value >= before.value && lists(&self.accepted, after) {
            self.steps.push(Step::between(before, after, after.value - before.value));
        } else {
            self.doubts.push(Exception::new(verdict, before, after));
        }
    }

    /// No time is counted twice: a register wins over an interval, and an interval over those that end later or are longer.
    fn add_intervals(&mut self, mut intervals: Vec<Step>, points: &[Point]) {
        if intervals.is_empty() {
            return;
        }
        intervals.sort_by_key(|step| (step.end, -step.start));
        let registered = points.first().zip(points.last()).map(|(first, last)| first.time..last.time);
        let mut end = i64::MIN;
        for step in intervals {
            if step.start < end
                || registered.as_ref().is_some_and(|time| step.start < time.end && step.end > time.start)
            {
                self.doubts.push(Exception::of_step(Verdict::Overlap, &step));
            } else {
                self.steps.push(step);
                end = step.end;
            }
        }
        self.steps.sort_by_key(|step| step.start);
        self.tail = if points.is_empty() { Tail::Interval { end } } else { Tail::Doubtful };
    }
}

/// Whether a list in order of time holds a reading.
fn lists(points: &[Point], point: Point) -> bool {
    let from = points.partition_point(|listed| listed.time < point.time);
    points[from..].iter().take_while(|listed| listed.time == point.time).any(|listed| *listed == point)
}
