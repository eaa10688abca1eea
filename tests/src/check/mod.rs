//! Judges a history. Every checker is a pure function, and its tests feed it histories that are wrong.

mod order;
mod replay;
mod search;
mod streams;
mod watch;

use std::collections::BTreeMap;

use crate::history::{Anomaly, Answer, History, Op};
use crate::workloads::Workload;

/// One checker's result.
pub struct Finding {
    pub checker: &'static str,
    /// How much it looked at, such as "310 families".
    pub covered: String,
    pub anomalies: Vec<Anomaly>,
}

pub fn check(history: &History) -> Vec<Finding> {
    let mut groups: BTreeMap<(Workload, u32), Vec<&Op>> = BTreeMap::new();
    for op in &history.ops {
        groups.entry((op.workload, op.family)).or_default().push(op);
    }
    // An unknown outcome is an anomaly already, and would make whatever followed it look like more.
    groups.retain(|_, ops| ops.iter().all(|op| op.answer != Answer::Unknown));
    let of = |wanted: fn(Workload) -> bool| groups.values().filter(|ops| wanted(ops[0].workload)).collect::<Vec<_>>();
    let (families, partitions) = (of(Workload::uses_families), of(|workload| workload == Workload::Streams));
    let each = |checker, unit, groups: &[&Vec<&Op>], check: fn(&[&Op]) -> Result<(), Anomaly>| Finding {
        checker,
        covered: format!("{} {unit}", groups.len()),
        anomalies: groups.iter().filter_map(|ops| check(ops).err()).collect(),
    };
    let watched: usize = history.watches.iter().map(|watch| watch.batches.len()).sum();
    let findings = [
        each("Replay by version", "families", &families, replay::check),
        each("Strict serializability (porcupine)", "families", &families, search::check),
        Finding {
            checker: "Versions follow real time",
            covered: format!("{} operations", history.ops.iter().filter_map(Op::version).count()),
            anomalies: order::check(&history.ops).err().into_iter().collect(),
        },
        Finding { checker: "Watches", covered: format!("{watched} batches"), anomalies: watch::check(history) },
        each("Streams", "partitions", &partitions, streams::check),
        Finding {
            checker: "Every write has an outcome",
            covered: format!("{} operations", history.ops.len()),
            anomalies: history.ops.iter().filter_map(unanswered).collect(),
        },
        Finding {
            checker: "Recovery, replicas, resent requests and totals",
            covered: format!("{} faults and the final state", history.faults.len()),
            anomalies: history.anomalies.clone(),
        },
    ];
    findings.into()
}

fn unanswered(op: &Op) -> Option<Anomaly> {
    match &op.answer {
        Answer::Unknown => Some(Anomaly::new("no outcome", "sending it again never resolved it", [op])),
        Answer::Refused(cause) => Some(Anomaly::new("wrongly refused", cause, [op])),
        _ => None,
    }
}

/// Small histories, timed in whole seconds, on one value and two counters.
#[cfg(test)]
pub mod examples {
    use std::ops::Range;
    use std::time::Duration;

    use super::*;
    use crate::history::{Key, Mutation, Request, Write};

    pub fn op(time: Range<u64>, request: Request, answer: Answer) -> Op {
        let (invoked, completed) = (Duration::from_secs(time.start), Duration::from_secs(time.end));
        Op { client: 0, workload: Workload::Watch, family: 0, invoked, completed, request, answer }
    }

    pub fn transfer(time: Range<u64>, amount: i64, version: u64) -> Op {
        let mutations = vec![(Key::Counter(0), Mutation::Add(-amount)), (Key::Counter(1), Mutation::Add(amount))];
        op(time, Request::Write(Write { mutations, ..Write::default() }), Answer::Done(version))
    }

    pub fn balances(time: Range<u64>, totals: [i64; 2], version: u64) -> Op {
        let contents = totals.map(|total| if total == 0 { vec![] } else { vec![total] }).into();
        op(time, Request::Read(vec![Key::Counter(0), Key::Counter(1)]), Answer::Read { version, contents })
    }

    pub fn guarded_put(time: Range<u64>, old: &[i64], since: u64, new: &[i64], answer: Answer) -> Op {
        let key = Key::Value(0);
        let write = Write {
            guarded: vec![(key, old.into())],
            since,
            mutations: vec![(key, Mutation::Put(new.into()))],
            ..Write::default()
        };
        op(time, Request::Write(write), answer)
    }

    pub fn kinds(history: &History) -> Vec<&'static str> {
        check(history).into_iter().flat_map(|finding| finding.anomalies).map(|anomaly| anomaly.kind).collect()
    }

    pub fn kinds_in(ops: &[Op]) -> Vec<&'static str> {
        kinds(&History { ops: ops.into(), ..History::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::examples::*;
    use super::*;
    use crate::history::{Condition, Key, Mutation, Request, Write};

    #[test]
    fn a_read_that_overlaps_a_write_may_see_it_or_not() {
        let ops = [transfer(1..5, 3, 1), balances(2..3, [0, 0], 0), balances(2..4, [-3, 3], 1)];
        assert_eq!(kinds_in(&ops), [""; 0]);
    }

    #[test]
    fn torn_lost_and_doubled_batches_are_found_by_both_checkers() {
        for totals in [[-3, 0], [0, 0], [-6, 6]] {
            assert_eq!(
                kinds_in(&[transfer(1..2, 3, 1), balances(3..4, totals, 1)]),
                ["wrong read", "not serializable"]
            );
        }
    }

    #[test]
    fn a_read_that_is_right_for_an_old_version_is_stale() {
        assert_eq!(kinds_in(&[transfer(1..2, 3, 1), balances(3..4, [0, 0], 0)]), ["not serializable", "out of order"]);
    }

    #[test]
    fn two_batches_never_share_a_version() {
        assert_eq!(kinds_in(&[transfer(1..3, 3, 1), transfer(2..4, 4, 1)]), ["version reused"]);
    }

    #[test]
    fn of_two_updates_from_one_read_only_one_commits() {
        let first = guarded_put(1..3, &[], 0, &[1], Answer::Done(1));
        let second = |answer| guarded_put(2..4, &[], 0, &[2], answer);
        assert_eq!(kinds_in(&[first.clone(), second(Answer::GuardFailed)]), [""; 0]);
        assert_eq!(kinds_in(&[first, second(Answer::Done(2))]), ["guard ignored", "not serializable"]);
        assert_eq!(kinds_in(&[second(Answer::GuardFailed)]), ["guard failed for nothing"]);
    }

    #[test]
    fn a_condition_is_decided_and_a_total_taken_where_the_batch_stands() {
        let kinds_when = |needed, answer| {
            let (key, conditions) = (Key::Counter(1), vec![(Key::Counter(1), Condition::AtLeast(needed))]);
            let write =
                Write { conditions, mutations: vec![(key, Mutation::Add(-1))], returns: vec![key], ..Write::default() };
            kinds_in(&[transfer(1..2, 3, 1), op(3..4, Request::Write(write), answer)])
        };
        let left = |total| Answer::Totals { version: 2, totals: vec![total] };
        assert_eq!([kinds_when(3, left(2)), kinds_when(4, Answer::ConditionFailed)], [[""; 0]; 2]);
        assert_eq!(kinds_when(4, left(2)), ["condition ignored", "not serializable"]);
        assert_eq!(kinds_when(3, left(3)), ["wrong total", "not serializable"]);
        assert_eq!(kinds_when(3, Answer::Done(2)), ["wrong total", "not serializable"]);
        assert_eq!(kinds_when(3, Answer::ConditionFailed), ["not serializable"]);
    }

    #[test]
    fn an_unknown_outcome_is_no_pass() {
        assert_eq!(kinds_in(&[guarded_put(1..3, &[], 0, &[1], Answer::Unknown)]), ["no outcome"]);
    }
}
