//! Series that are one register.
//!
//! A meter's readings may come with a label in one file and without in the next, and are then stored as two series. Where
//! the dictionary gives both the same quantity, they are derived as one, so that a reading in both is a copy.

use tallygrid_proto::v1::MeterProfile;

use crate::metering::dictionary::placement_at;
use crate::metering::names::split_series;
use crate::metering::row::Row;

/// Moves to each series without a label the rows of its meter's series that have its quantity at every one of their rows.
/// A meter's series must come one after the other, that one first.
pub fn join<'a>(series: impl IntoIterator<Item = (&'a str, &'a mut Vec<Row>, &'a MeterProfile)>) {
    let mut unlabelled = None;
    for (name, rows, profile) in series {
        match (split_series(name), &mut unlabelled) {
            ((_, ""), _) => unlabelled = (!rows.is_empty()).then_some((name, rows, profile)),
            ((meter, _), Some((name, joined, other))) if meter == *name => {
                let quantity = |profile, row: &Row| &placement_at(profile, row.time - 1).quantity;
                if !rows.is_empty() && rows.iter().all(|row| quantity(profile, row) == quantity(other, row)) {
                    joined.append(rows);
                    joined.sort_by_key(|row| (row.time, row.offset));
                }
            }
            _ => {}
        }
    }
}

/// Whether there could be rows that join two series of a meter, one of them without a label.
pub fn may_join(one: &MeterProfile, other: &MeterProfile) -> bool {
    one.placements.iter().any(|ours| other.placements.iter().any(|theirs| ours.quantity == theirs.quantity))
}
