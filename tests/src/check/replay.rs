//! Replays a family's writes in the order of their versions, and holds every read and guard against the result.

use crate::history::{Anomaly, Answer, Family, Key, Op, Request};

/// How many of a key's last writes are shown with a wrong read.
const SHOWN_WRITES: usize = 3;

pub fn check(ops: &[&Op]) -> Result<(), Anomaly> {
    let mut ordered: Vec<&Op> = ops.iter().copied().filter(|op| op.version().is_some()).collect();
    ordered.sort_by_key(|op| (op.version(), op.committed().is_none()));
    let mut family = Family::default();
    for (at, &op) in ordered.iter().enumerate() {
        if let (Request::Read(keys), Answer::Read { version, contents }) = (&op.request, &op.answer)
            && let Some((&key, seen)) = keys.iter().zip(contents).find(|(key, seen)| family.get(**key) != *seen)
        {
            let explanation = format!(
                "{key:?} was read as {seen:?} at version {version}, where acknowledged writes leave {:?}",
                family.get(key)
            );
            let mut shown: Vec<&Op> = writes_to(key, &ordered[..at]).rev().take(SHOWN_WRITES).collect();
            shown.reverse();
            shown.extend(writes_to(key, &ordered[at..]).next());
            return Err(Anomaly::new("wrong read", explanation, shown.into_iter().chain([op])));
        }
        let Some((write, _)) = op.committed() else { continue };
        for &(key, _) in &write.guarded {
            if let Some(last) =
                writes_to(key, &ordered[..at]).next_back().filter(|last| last.version() > Some(write.since))
            {
                let explanation =
                    format!("a batch committed although {key:?} had changed since version {}", write.since);
                return Err(Anomaly::new("guard ignored", explanation, [last, op]));
            }
        }
        if !family.meets_conditions(write) {
            return Err(Anomaly::new("condition ignored", format!("it committed on {family:?}"), [op]));
        }
        family.apply(write);
        if !family.has_totals(write, &op.answer) {
            return Err(Anomaly::new("wrong total", format!("acknowledged writes leave {family:?}"), [op]));
        }
    }
    ops.iter().try_for_each(|op| check_refusal(op, &ordered))
}

/// A guard fails only because of another batch, which was sent before the refusal came back.
fn check_refusal(op: &Op, ordered: &[&Op]) -> Result<(), Anomaly> {
    let (Request::Write(write), Answer::GuardFailed) = (&op.request, &op.answer) else { return Ok(()) };
    let mut rivals = write.guarded.iter().flat_map(|(key, _)| writes_to(*key, ordered));
    if rivals.any(|rival| rival.version() > Some(write.since) && rival.invoked <= op.completed) {
        return Ok(());
    }
    Err(Anomaly::new("guard failed for nothing", "no other batch had written a guarded key", [op]))
}

fn writes_to<'a>(key: Key, ops: &[&'a Op]) -> impl DoubleEndedIterator<Item = &'a Op> {
    let changes_key = move |op: &&Op| {
        op.committed().is_some_and(|(write, _)| write.mutations.iter().any(|(changed, _)| *changed == key))
    };
    ops.iter().copied().filter(changes_key)
}
