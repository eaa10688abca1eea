//! A second opinion that ignores the grid's versions: porcupine searches for any order of a family's operations that
//! fits real time and the model. With a whole batch as one operation, that is strict serializability.

use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};

use crate::history::{Anomaly, Answer, Content, Family, Key, Op, Request, Write};

const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Transactions;

impl Model for Transactions {
    type State = Family;
    /// A read is a batch that changes nothing, guarded on all that it saw.
    type Op = (Write, Answer);
    type Metadata = ();

    fn init() -> Family {
        Family::default()
    }

    fn step(family: &Family, (write, answer): &Self::Op) -> (bool, Family) {
        let mut next = family.clone();
        if *answer == Answer::ConditionFailed {
            return (!family.meets_conditions(write), next);
        }
        next.apply(write);
        let guards_hold = write.guarded.iter().all(|(key, content)| family.get(*key) == content);
        (guards_hold && family.meets_conditions(write) && next.has_totals(write, answer), next)
    }
}

pub fn check(ops: &[&Op]) -> Result<(), Anomaly> {
    let operations: Vec<_> = ops.iter().filter_map(|op| operation(op)).collect();
    let family = format!("{}/{}", ops[0].workload, ops[0].family);
    match check_operations_timeout(&operations, PATIENCE) {
        CheckResult::Ok => Ok(()),
        CheckResult::Illegal => {
            Err(Anomaly::new("not serializable", format!("no order explains the operations on {family}"), []))
        }
        CheckResult::Unknown => Err(Anomaly::new("undecided", format!("the search of {family} ran out of time"), [])),
    }
}

fn operation(op: &Op) -> Option<Operation<Transactions>> {
    let write = match (&op.request, &op.answer) {
        (Request::Read(keys), Answer::Read { contents, .. }) => {
            let guarded: Vec<(Key, Content)> = keys.iter().copied().zip(contents.iter().cloned()).collect();
            Write { guarded, ..Write::default() }
        }
        (Request::Write(write), Answer::ConditionFailed) => write.clone(),
        _ => op.committed()?.0.clone(),
    };
    let (call_time, return_time) = (op.invoked.as_nanos() as i64, op.completed.as_nanos() as i64);
    Some(Operation {
        client_id: Some(op.client),
        call_time,
        return_time,
        op: (write, op.answer.clone()),
        metadata: None,
    })
}
