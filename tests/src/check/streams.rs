//! A partition is exactly its acknowledged appends, in an order that fits real time, and every fetch agrees.

use super::order::against_real_time;
use crate::history::{Anomaly, Answer, Op, Request};

pub fn check(ops: &[&Op]) -> Result<(), Anomaly> {
    let mut appends: Vec<(u64, &Vec<i64>, &Op)> = Vec::new();
    for &op in ops {
        if let (Request::Append(records), Answer::Done(offset)) = (&op.request, &op.answer) {
            appends.push((*offset, records, op));
        }
    }
    appends.sort_by_key(|(offset, ..)| *offset);
    let mut log: Vec<(i64, &Op)> = Vec::new();
    for &(offset, records, op) in &appends {
        if offset != log.len() as u64 {
            let kind = if offset < log.len() as u64 { "offset reused" } else { "unacknowledged records" };
            let explanation = format!("earlier appends end at offset {}, and the next starts at {offset}", log.len());
            return Err(Anomaly::new(kind, explanation, log.last().map(|(_, op)| *op).into_iter().chain([op])));
        }
        log.extend(records.iter().map(|record| (*record, op)));
    }
    against_real_time(appends.iter().map(|(offset, _, op)| (*op, *offset)).collect())?;

    let mut unread = vec![true; log.len()];
    for &op in ops {
        let (Request::Fetch { offset }, Answer::Records(records)) = (&op.request, &op.answer) else { continue };
        let offset = *offset as usize;
        if let Some((_, append)) =
            log.get(offset).filter(|(_, append)| records.is_empty() && append.completed < op.invoked)
        {
            return Err(Anomaly::new(
                "record missing",
                format!("offset {offset} was acknowledged, then not found"),
                [*append, op],
            ));
        }
        for (offset, record) in (offset..).zip(records) {
            match log.get(offset) {
                Some((appended, _)) if appended == record => unread[offset] = false,
                other => {
                    let explanation = format!("offset {offset} holds record {record}, which was not appended there");
                    return Err(Anomaly::new(
                        "wrong record",
                        explanation,
                        other.map(|(_, op)| *op).into_iter().chain([op]),
                    ));
                }
            }
        }
    }
    match unread.iter().position(|unread| *unread) {
        Some(offset) => {
            Err(Anomaly::new("record missing", format!("no fetch returned offset {offset}"), [log[offset].1]))
        }
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::examples::op;

    /// Appends 1 and 2, then 3, at these offsets, and fetches from the start.
    fn kind(offsets: [u64; 2], fetched: &[i64]) -> Option<&'static str> {
        let first = op(1..2, Request::Append(vec![1, 2]), Answer::Done(offsets[0]));
        let second = op(3..4, Request::Append(vec![3]), Answer::Done(offsets[1]));
        let fetch = op(5..6, Request::Fetch { offset: 0 }, Answer::Records(fetched.into()));
        check(&[&first, &second, &fetch]).err().map(|anomaly| anomaly.kind)
    }

    #[test]
    fn loss_repeats_and_reordering_are_each_found() {
        assert_eq!(kind([0, 2], &[1, 2, 3]), None);
        assert_eq!(kind([0, 2], &[1, 2]), Some("record missing"));
        assert_eq!(kind([0, 2], &[]), Some("record missing"));
        assert_eq!(kind([0, 0], &[3]), Some("offset reused"));
        assert_eq!(kind([0, 4], &[1, 2, 1, 2, 3]), Some("unacknowledged records"));
        assert_eq!(kind([0, 2], &[1, 2, 3, 3]), Some("wrong record"));
        assert_eq!(kind([1, 0], &[3, 1, 2]), Some("out of order"));
    }
}
