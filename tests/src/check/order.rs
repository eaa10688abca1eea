//! Versions, across all families, are one order that agrees with real time.

use std::collections::HashMap;

use crate::history::{Anomaly, Op};

pub fn check(ops: &[Op]) -> Result<(), Anomaly> {
    let mut writers = HashMap::new();
    for op in ops {
        if let Some((_, version)) = op.committed()
            && let Some(other) = writers.insert(version, op)
        {
            return Err(Anomaly::new(
                "version reused",
                format!("two batches committed as version {version}"),
                [other, op],
            ));
        }
    }
    // A read at a version comes after the write of that version.
    let places = ops.iter().filter_map(|op| Some((op, (op.version()?, op.committed().is_none()))));
    against_real_time(places.collect())
}

/// Fails if an operation has an earlier place than one that was answered before it was sent.
pub fn against_real_time<P: Ord + Copy>(mut places: Vec<(&Op, P)>) -> Result<(), Anomaly> {
    places.sort_by_key(|(op, place)| (*place, op.invoked));
    let mut last_sent: Option<&Op> = None;
    for same_place in places.chunk_by(|a, b| a.1 == b.1) {
        if let Some(late) = last_sent
            && let Some((early, _)) = same_place.iter().find(|(op, _)| op.completed < late.invoked)
        {
            let explanation = "the second was sent after the first was answered, yet is placed before it";
            return Err(Anomaly::new("out of order", explanation, [*early, late]));
        }
        last_sent = same_place.iter().map(|(op, _)| *op).chain(last_sent).max_by_key(|op| op.invoked);
    }
    Ok(())
}
