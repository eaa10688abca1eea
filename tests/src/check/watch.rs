//! A watch reports exactly the batches that committed, whole and in order.

use std::collections::BTreeMap;

use crate::history::{Anomaly, History, Op, Watched};
use crate::workloads::Workload;

pub fn check(history: &History) -> Vec<Anomaly> {
    let watched = history.ops.iter().filter(|op| op.workload == Workload::Watch);
    let writes: BTreeMap<u64, &Op> = watched.filter_map(|op| Some((op.committed()?.1, op))).collect();
    history.watches.iter().filter_map(|watch| check_one(watch, &writes).err()).collect()
}

fn check_one(watch: &Watched, writes: &BTreeMap<u64, &Op>) -> Result<(), Anomaly> {
    let mut expected = writes.range(watch.after + 1..);
    for (version, changes) in &watch.batches {
        let op = match expected.next() {
            Some((next, op)) if next == version => *op,
            Some((next, op)) if next < version => {
                return Err(Anomaly::new(
                    "gap in a watch",
                    format!("it went on to version {version} without {next}"),
                    [*op],
                ));
            }
            _ => {
                let explanation = format!("it reported version {version} again, or without its being acknowledged");
                return Err(Anomaly::new("repeat in a watch", explanation, writes.get(version).copied()));
            }
        };
        let mutations = op.committed().map_or(&[][..], |(write, _)| &write.mutations);
        let is_reported = |(key, mutation): &(_, _)| changes.contains(&(op.family, *key, Clone::clone(mutation)));
        if changes.len() != mutations.len() || !mutations.iter().all(is_reported) {
            return Err(Anomaly::new(
                "torn batch in a watch",
                format!("version {version} was reported as {changes:?}"),
                [op],
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::examples::{kinds, transfer};
    use crate::history::{Key, Mutation};

    /// What is wrong with a watch that saw these versions, each with so many of its two changes.
    fn kinds_seen(seen: &[(u64, usize)]) -> Vec<&'static str> {
        let changes = [(0, Key::Counter(1), Mutation::Add(3)), (0, Key::Counter(0), Mutation::Add(-3))];
        let batches = seen.iter().map(|&(version, count)| (version, changes[..count].into())).collect();
        let ops = (1..4).map(|version| transfer(version..version + 1, 3, version)).collect();
        kinds(&History { ops, watches: vec![Watched { after: 1, batches }], ..History::default() })
    }

    #[test]
    fn gaps_repeats_and_torn_batches_are_each_found() {
        assert_eq!(kinds_seen(&[(2, 2), (3, 2)]), [""; 0]);
        assert_eq!(kinds_seen(&[(3, 2)]), ["gap in a watch"]);
        assert_eq!(kinds_seen(&[(2, 2), (2, 2), (3, 2)]), ["repeat in a watch"]);
        assert_eq!(kinds_seen(&[(2, 1), (3, 2)]), ["torn batch in a watch"]);
    }
}
