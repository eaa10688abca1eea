//! The fast path: a reading in order, with no doubt open, needs only the one before it.

use super::levels::LEAP_GROWTH;
use super::{Behaviour, Point, SILENCE_SECONDS, Step};
use crate::metering::row::{Row, RowKind};

/// What the next reading needs to know of a history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Tail {
    /// There is no history.
    #[default]
    Empty,
    /// A value above `ceiling` may overturn a verdict.
    Register {
        last: Point,
        ceiling: i64,
    },
    Interval {
        end: i64,
    },
    /// Any row may overturn one.
    Doubtful,
}

impl Tail {
    /// Takes rows in order of time and adds their steps, or gives `None` if any of them needs the history. `behaviour`
    /// is from [`Behaviour::latest`].
    #[inline]
    pub fn extended(mut self, rows: &[Row], behaviour: (Behaviour, i64), steps: &mut Vec<Step>) -> Option<Self> {
        let (behaviour, since) = behaviour;
        for row in rows {
            match (self, row.kind) {
                (Self::Register { last, ceiling }, RowKind::Register) => {
                    let in_order = last.time > since && (1..=SILENCE_SECONDS).contains(&(row.time - last.time));
                    let could_leap = row.value > last.value.max(last.value * LEAP_GROWTH);
                    let could_glitch = row.value < last.value || row.value > ceiling || could_leap;
                    if !in_order || could_glitch && matches!(behaviour, Behaviour::Grows { .. }) {
                        return None;
                    }
                    steps.push(Step::between(last, row.into(), behaviour.step(last.value, row.value).ok()?));
                }
                (Self::Empty, RowKind::Register) => {}
                (Self::Interval { end }, RowKind::Interval) if Step::of_interval(row).start < end => return None,
                (Self::Empty | Self::Interval { .. }, RowKind::Interval) => steps.push(Step::of_interval(row)),
                _ => return None,
            }
            self = self.after(row);
        }
        Some(self)
    }

    /// The tail after a row that [`Tail::extended`] is known to take.
    #[inline]
    pub fn after(self, row: &Row) -> Self {
        match self {
            _ if row.kind == RowKind::Interval => Self::Interval { end: row.time },
            Self::Register { ceiling, .. } => Self::Register { last: row.into(), ceiling },
            _ => Self::Register { last: row.into(), ceiling: i64::MAX },
        }
    }

    pub(super) fn time(self) -> Option<i64> {
        match self {
            Self::Register { last, .. } => Some(last.time),
            Self::Interval { end } => Some(end),
            Self::Empty | Self::Doubtful => None,
        }
    }
}
