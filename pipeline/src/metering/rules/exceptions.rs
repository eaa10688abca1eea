//! What a person should look at: whatever books nothing, and whatever is booked at far above the usual rate.

use tallygrid_proto::v1::MeterProfile;

use super::rates::{self, NEARBY, Rate};
use super::{Derivation, Point, Step, lists};
use crate::metering::dictionary::placement_at;

/// A step is high at over this many times the rate of the steps nearby,
const HIGH_RATE: u32 = 50;
/// but for one in this many of them, so that a few bad steps do not hide each other.
const HIGH_PEERS_ONE_IN: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Zero,
    Dip,
    Spike,
    /// An interval whose time is already counted.
    Overlap,
    Fall,
    Leap,
    /// Over five years without a reading.
    Gap,
    /// The step times its multiplier does not fit a counter's increment.
    TooLarge,
    /// Far above the usual rate.
    High,
    /// Another series of the meter books the same quantity for the same time.
    Double,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        match self {
            Self::Zero => "zero",
            Self::Dip => "dip",
            Self::Spike => "spike",
            Self::Overlap => "overlap",
            Self::Fall => "fall",
            Self::Leap => "leap",
            Self::Gap => "gap",
            Self::TooLarge => "too-large",
            Self::High => "high",
            Self::Double => "double",
        }
    }

    /// Whether accepting it changes no total.
    pub fn is_booked(self) -> bool {
        self == Self::High
    }

    /// Whether there is a step that could be real.
    pub fn can_be_accepted(self) -> bool {
        matches!(self, Self::Leap | Self::Gap | Self::High)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exception {
    pub verdict: Verdict,
    /// The last reading that counts before it. For an interval, its start and 0.
    pub previous: Point,
    pub reading: Point,
    pub size: i64,
    /// Someone has accepted or dismissed it.
    pub settled: bool,
}

impl Exception {
    pub(super) fn new(verdict: Verdict, previous: Point, reading: Point) -> Self {
        Self { verdict, previous, reading, size: reading.value - previous.value, settled: false }
    }

    pub(super) fn of_step(verdict: Verdict, step: &Step) -> Self {
        let (opening, closing) = step.register.unwrap_or((0, step.amount));
        let (previous, reading) =
            (Point { time: step.start, value: opening }, Point { time: step.end, value: closing });
        Self { size: step.amount, ..Self::new(verdict, previous, reading) }
    }
}

impl Derivation {
    /// Notes the stretch, if any, in which another series of the same meter books the same quantity.
    pub fn compare(&mut self, profile: &MeterProfile, other: &Self, other_profile: &MeterProfile) {
        let mut doubled = self.steps.iter().filter(|step| {
            let next = other.steps.get(other.steps.partition_point(|earlier| earlier.end <= step.start));
            let [ours, theirs] = [profile, other_profile].map(|profile| &placement_at(profile, step.end - 1).quantity);
            ours == theirs && next.is_some_and(|next| next.start < step.end)
        });
        if let Some(first) = doubled.next() {
            let whole = doubled.fold(Exception::of_step(Verdict::Double, first), |so_far, step| Exception {
                previous: so_far.previous,
                size: so_far.size.saturating_add(step.amount),
                ..Exception::of_step(Verdict::Double, step)
            });
            self.doubts.push(whole);
        }
    }

    /// In order of time.
    pub fn exceptions(&self, profile: &MeterProfile) -> Vec<Exception> {
        let mut exceptions = self.doubts.clone();
        let used: Vec<&Step> = self.steps.iter().filter(|step| step.amount != 0).collect();
        let rates: Vec<Rate> = used.iter().map(|step| (step.amount.unsigned_abs(), step.end - step.start)).collect();
        let peers = rates.len().min(2 * NEARBY) / HIGH_PEERS_ONE_IN;
        for (at, step) in used.into_iter().enumerate() {
            if step.multiplied(placement_at(profile, step.end - 1).multiplier).is_none() {
                exceptions.push(Exception::of_step(Verdict::TooLarge, step));
            } else if rates::stands_out(&rates, at, HIGH_RATE, peers) == Some(true) {
                exceptions.push(Exception::of_step(Verdict::High, step));
            }
        }
        for exception in &mut exceptions {
            let accepted = exception.verdict.is_booked() && lists(&self.accepted, exception.reading);
            exception.settled = accepted || lists(&self.dismissed, exception.reading);
        }
        exceptions.sort_by_key(|exception| exception.reading.time);
        exceptions
    }
}
