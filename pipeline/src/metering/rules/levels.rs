//! A register that only grows. A reset is never guessed: a zero, a dip that recovers and a spike that falls back are
//! set aside, and a lasting fall or a leap is a new level, which books nothing.

use std::borrow::Cow;

use super::rates::{self, NEARBY, Rate};
use super::{Derivation, Exception, Point, SILENCE_SECONDS, Step, Verdict, lists};
use crate::metering::calendar::DAY;

/// A glitch lasts no longer than this,
const GLITCH_SECONDS: i64 = 35 * DAY;
/// or than this many readings.
const GLITCH_READINGS: usize = 3;
/// A leap is over this many times as fast as every rise nearby,
const LEAP_RATE: u32 = 1000;
/// and multiplies the register by this if it is the first or last rise,
pub const LEAP_GROWTH: i64 = 2;
/// or by this if it is between others.
const CONFIRMED_LEAP_GROWTH: i64 = 500;

impl Derivation {
    /// Returns the last reading that counts, and how high the register can go from there without overturning a verdict.
    pub(super) fn add_growing(&mut self, read: &[Point], rollover: i64, declared_start: bool) -> (Point, Option<i64>) {
        let points = unwrap(read, rollover);
        let levels = Levels::of(&points);
        for &(at, verdict) in &levels.set_aside {
            let before = levels.kept[levels.kept.partition_point(|kept| *kept < at) - 1];
            self.doubts.push(Exception::new(verdict, read[before], read[at]));
        }

        let mut breaks = levels.breaks.iter().peekable();
        let first_step = self.steps.len();
        let mut rises = Vec::with_capacity(points.len());
        for (&before, &after) in levels.kept.iter().zip(&levels.kept[1..]) {
            let amount = points[after].value.saturating_sub(points[before].value);
            if let Some(&(_, verdict)) = breaks.next_if(|(at, _)| *at == after) {
                self.add_unproven(verdict, read[before], read[after]);
                continue;
            }
            if amount > 0 {
                rises.push((self.steps.len(), points[before].value));
            }
            self.steps.push(Step::between(read[before], read[after], amount));
        }
        let leap_in_doubt = self.remove_leaps(&rises, declared_start.then_some(first_step));

        let last = levels.kept[levels.kept.len() - 1];
        let top = points[last].value;
        let ceiling = match levels.ceiling {
            _ if leap_in_doubt => read[last].value,
            i64::MAX => i64::MAX,
            ceiling => ceiling - (top - read[last].value),
        };
        (read[last], (top >= levels.floor).then_some(ceiling))
    }

    /// Takes each rise's place among the steps, and the register before it. Says whether one more rise could change a verdict.
    fn remove_leaps(&mut self, rises: &[(usize, i64)], declared_step: Option<usize>) -> bool {
        let rate = |step: &Step| (step.amount.unsigned_abs(), step.end - step.start);
        let mut rates: Option<Vec<Rate>> = None;
        let (mut leaps, mut in_doubt) = (Vec::new(), false);
        for (at, &(place, before)) in rises.iter().enumerate() {
            let step = self.steps[place];
            let growth = if at == 0 || at == rises.len() - 1 { LEAP_GROWTH } else { CONFIRMED_LEAP_GROWTH };
            if step.amount <= before.saturating_mul(growth - 1) {
                continue;
            }
            let exception = Exception::of_step(Verdict::Leap, &step);
            if declared_step == Some(place) || lists(&self.accepted, exception.reading) {
                continue;
            }
            let rates = rates.get_or_insert_with(|| rises.iter().map(|(place, _)| rate(&self.steps[*place])).collect());
            let is_leap = rates::stands_out(rates, at, LEAP_RATE, 0);
            in_doubt |= is_leap != Some(false) && rises.len() - at <= NEARBY;
            if is_leap == Some(true) {
                self.doubts.push(exception);
                leaps.push(step.end);
            }
        }
        if !leaps.is_empty() {
            self.steps.retain(|step| leaps.binary_search(&step.end).is_err());
        }
        in_doubt
    }
}

/// Readings split into levels that never fall. Readings are named by their place.
struct Levels {
    kept: Vec<usize>,
    /// The kept readings that start a new level, and why.
    breaks: Vec<(usize, Verdict)>,
    set_aside: Vec<(usize, Verdict)>,
    /// A next reading below this could turn a dip into the end of a spike.
    floor: i64,
    /// One above this could turn a fall into a dip.
    ceiling: i64,
}

impl Levels {
    fn of(points: &[Point]) -> Self {
        let mut kept = Vec::with_capacity(points.len());
        kept.push(0);
        let mut levels = Self { kept, breaks: Vec::new(), set_aside: Vec::new(), floor: i64::MIN, ceiling: i64::MAX };
        // Where the current level starts in `kept`.
        let mut level_start = 0;
        let mut outlook = None;
        for (at, point) in points.iter().enumerate().skip(1) {
            let level = &levels.kept[level_start..];
            let top = points[level[level.len() - 1]].value;
            if point.time - points[at - 1].time > SILENCE_SECONDS {
                levels.breaks.push((at, Verdict::Gap));
                level_start = levels.kept.len();
            } else if point.value < top && point.value <= 0 {
                levels.set_aside.push((at, Verdict::Zero));
                continue;
            } else if point.value < top {
                let ahead = outlook.get_or_insert(Outlook { next: at, below: 0, recovers: false });
                ahead.extend(points, at, top);
                let is_open = ahead.next == points.len();
                let fitting = level.partition_point(|kept| points[*kept].value <= point.value);
                let above = level.len() - fitting;
                let fits_earlier = fitting > 0 && is_brief(above, point.time - points[level[fitting]].time);
                if fits_earlier && above <= ahead.below {
                    levels.set_aside.extend(levels.kept.drain(level_start + fitting..).map(|at| (at, Verdict::Spike)));
                } else if fits_earlier || ahead.recovers {
                    levels.set_aside.push((at, Verdict::Dip));
                    levels.floor = if is_open { levels.floor.max(top) } else { levels.floor };
                    ahead.below -= 1;
                    continue;
                } else {
                    levels.breaks.push((at, Verdict::Fall));
                    levels.ceiling = if is_open { levels.ceiling.min(top - 1) } else { levels.ceiling };
                    level_start = levels.kept.len();
                }
            }
            levels.kept.push(at);
            outlook = None;
        }
        levels
    }
}

/// What follows a fall, for as long as a glitch can last. The readings of one dip share it, so a dip costs linear time.
struct Outlook {
    /// The first reading not looked at.
    next: usize,
    /// The readings below the level, other than zeros.
    below: usize,
    recovers: bool,
}

impl Outlook {
    fn extend(&mut self, points: &[Point], from: usize, top: i64) {
        self.next = self.next.max(from);
        while let Some(later) = points.get(self.next)
            && is_brief(self.next - from, later.time - points[from].time)
        {
            self.recovers = later.value >= top;
            if self.recovers {
                return;
            }
            self.below += usize::from(later.value > 0);
            self.next += 1;
        }
    }
}

fn is_brief(readings: usize, seconds: i64) -> bool {
    readings <= GLITCH_READINGS || seconds <= GLITCH_SECONDS
}

/// The readings as if the register never wrapped. A fall of over half the dial is a wrap, unless it only takes back a
/// jump the other way. That pair is a glitch, and is left looking like one.
fn unwrap(points: &[Point], rollover: i64) -> Cow<'_, [Point]> {
    if rollover == 0 {
        return points.into();
    }
    let mut unwrapped = points.to_vec();
    let (mut wrapped, mut last) = (0_i64, None);
    // The last jump's place, whether it fell, the value that it left, and `wrapped` before it.
    let mut jump: Option<(usize, bool, i64, i64)> = None;
    for (at, point) in points.iter().enumerate().filter(|(_, point)| point.value > 0) {
        if let Some(before) = last.replace(point.value)
            && before.max(point.value) < rollover
            && (point.value - before).abs() > rollover / 2
        {
            let falls = point.value < before;
            let takes_back = |&(since, fell, left, _): &(usize, bool, i64, i64)| {
                // A register that rose by over half its dial may well go round again, so such a spike must be short.
                let seconds = if fell { point.time - points[since].time } else { i64::MAX };
                fell != falls && point.value >= left && is_brief(at - since, seconds)
            };
            if let Some((since, .., earlier)) = jump.take().filter(takes_back) {
                let glitch = unwrapped[since..at].iter_mut().filter(|point| point.value > 0);
                glitch.for_each(|point| point.value -= wrapped - earlier);
                wrapped = earlier;
            } else {
                jump = Some((at, falls, before, wrapped));
                wrapped = wrapped.saturating_add(if falls { rollover } else { 0 });
            }
        }
        unwrapped[at].value = point.value.saturating_add(wrapped);
    }
    unwrapped.into()
}
