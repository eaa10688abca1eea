//! The slow path: what is booked for some series, against what their histories now prove. No I/O.

use tallygrid_proto::v1::EnrichResponse;

use super::books::Mark;
use crate::metering::dictionary::profiles;
use crate::metering::row::Row;
use crate::metering::rules::{Step, Tail, derive};

/// Finding a series in the baskets and the dictionary costs about as much as this many rows.
const ROWS_PER_SERIES: u64 = 40;

/// Pending series that are derived again together.
pub struct Slice {
    /// Each series, and the offset that it is booked to.
    pub series: Vec<(String, u64)>,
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

    pub fn names(&self) -> Vec<String> {
        self.series.iter().map(|(name, _)| name.clone()).collect()
    }

    /// Takes each series' history as of the slice's mark, and its profiles as of the old and the new change.
    pub fn rederive(&self, histories: Vec<Vec<Row>>, old: EnrichResponse, new: EnrichResponse) -> Rederived {
        let same_layout = old.layout == new.layout;
        let inputs = self.series.iter().zip(histories).zip(profiles(&old).zip(profiles(&new)));
        let series = inputs.map(|(((_, booked_offset), mut history), (old, new))| {
            let (now, rows) = (derive(&history, new), history.len() as u32);
            history.retain(|row| row.offset < *booked_offset);
            let booked = derive(&history, old).steps;
            let (removed, added) = if same_layout && old == new {
                (without(&booked, &now.steps), without(&now.steps, &booked))
            } else {
                (booked, now.steps)
            };
            Difference { removed, added, tail: now.tail, rows }
        });
        Rederived { series: series.collect(), old, new }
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
