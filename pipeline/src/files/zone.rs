//! From a wall clock to an instant, with the repeated hour of autumn resolved by the order of a meter's rows.

use foldhash::HashMap;
use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

use crate::metering::calendar::DAY;

pub const NO_ZONE: &str = "is a local time, and the server is not configured with a zone: give --timezone";
/// Days whose offset is remembered. A file that jumps about among more of them is only slower.
const REMEMBERED_DAYS: usize = 1024;

/// The instants at which a clock shows some time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Shown {
    Once(i64),
    Twice(i64, i64),
    /// The clock skips it. The instant is when it would have shown it.
    Never(i64),
}

/// The instants that a row's time can mean. They differ only in the repeated hour.
#[derive(Clone, Copy)]
pub struct Stamped {
    pub earlier: i64,
    pub later: i64,
    pub is_local: bool,
    /// It is the 03:00 after a repeated hour, which some files also write for the end of that hour's first pass.
    pub closes_hour: bool,
}

pub struct Clock {
    pub zone: TimeZone,
    /// A day throughout which the offset stays the same, and that offset.
    days: Vec<(i64, i64)>,
}

impl Clock {
    pub fn new(zone: TimeZone) -> Self {
        Self { zone, days: vec![(i64::MIN, 0); REMEMBERED_DAYS] }
    }

    pub fn instants(&mut self, local: i64) -> Shown {
        let day = local.div_euclid(DAY);
        let slot = day as usize % REMEMBERED_DAYS;
        if self.days[slot].0 != day {
            match (self.look_up(day * DAY), self.look_up(day * DAY + DAY - 1)) {
                (Shown::Once(first), Shown::Once(last)) if last - first == DAY - 1 => {
                    self.days[slot] = (day, day * DAY - first)
                }
                _ => return self.look_up(local),
            }
        }
        Shown::Once(local - self.days[slot].1)
    }

    /// Whether a time that the clock skips is the first of those.
    pub fn jumps_at(&self, local: i64) -> bool {
        matches!(self.look_up(local - 1), Shown::Once(_))
    }

    /// If a time is the first after the repeated hour, the instant at which that hour's first pass ended.
    pub fn first_pass_end(&self, local: i64) -> Option<i64> {
        let is_plain_day = self.days[local.div_euclid(DAY) as usize % REMEMBERED_DAYS].0 == local.div_euclid(DAY);
        match (!is_plain_day).then(|| self.look_up(local - 1)) {
            Some(Shown::Twice(earlier, _)) => Some(earlier + 1),
            _ => None,
        }
    }

    fn look_up(&self, local: i64) -> Shown {
        let Ok(as_utc) = Timestamp::from_second(local) else { return Shown::Never(local) };
        let at = |offset: Offset| local - i64::from(offset.seconds());
        match self.zone.to_ambiguous_timestamp(Offset::UTC.to_datetime(as_utc)).offset() {
            AmbiguousOffset::Unambiguous { offset } => Shown::Once(at(offset)),
            AmbiguousOffset::Fold { before, after } => Shown::Twice(at(before), at(after)),
            AmbiguousOffset::Gap { before, .. } => Shown::Never(at(before)),
        }
    }
}

/// Where each meter has got to in the repeated hour that it met last.
///
/// Files write that hour in one of two ways: all of its first pass and then all of its second, or sorted by the wall
/// clock, with each time twice in a row.
#[derive(Default)]
pub struct RepeatedHours {
    pub newest_first: bool,
    meters: HashMap<u64, Progress>,
}

#[derive(Default)]
struct Progress {
    /// The rows taken for the pass that the file gives first: the earlier instant of each, and its value.
    first_pass: Vec<(i64, Option<i64>)>,
    second_pass: Vec<(i64, Option<i64>)>,
    previous: Option<i64>,
    /// The clock has gone back, so every later row is of the second pass.
    turned: bool,
}

impl RepeatedHours {
    /// Rows of one pass that are remembered for a meter: one every second.
    const MOST_ROWS: usize = 3600;

    pub fn new(newest_first: bool) -> Self {
        Self { newest_first, meters: HashMap::default() }
    }

    pub fn choose(&mut self, meter: u64, stamped: Stamped, value: Option<i64>) -> i64 {
        let Stamped { earlier, later, closes_hour, .. } = stamped;
        let progress = self.meters.entry(meter).or_default();
        if progress.previous.is_some_and(|previous| (previous - earlier).abs() > DAY) {
            *progress = Progress::default();
        }
        let previous = progress.previous.replace(earlier).unwrap_or(earlier);
        let row = (earlier, value);
        let has_time = |pass: &[(i64, _)]| pass.iter().any(|&(time, _)| time == earlier);
        // A row that the file repeats stays where it was.
        let second = if has_time(&progress.second_pass) {
            !progress.first_pass.contains(&row) || progress.second_pass.contains(&row)
        } else {
            progress.turned |= if self.newest_first { earlier > previous } else { earlier < previous };
            // A first pass ends at 02:00 or at 03:00, so whichever of the two came twice, the other does not end it.
            let came_twice = |at: i64| progress.second_pass.iter().any(|&(time, _)| time == at);
            let is_taken = match self.newest_first {
                true => came_twice(later),
                false => closes_hour && (came_twice(earlier - (later - earlier)) || progress.first_pass.is_empty()),
            };
            progress.turned || has_time(&progress.first_pass) || is_taken
        };
        let pass = if second { &mut progress.second_pass } else { &mut progress.first_pass };
        if pass.len() < Self::MOST_ROWS {
            pass.push(row);
        }
        if second == self.newest_first { earlier } else { later }
    }
}
