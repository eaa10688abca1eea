//! Exports a history in Jepsen's format, so that Elle or Knossos can judge it too.

use std::io::{self, Write as _};

use crate::history::{Answer, Content, KEYS, Key, Mutation, Op, Request};
use crate::workloads::Workload;

/// Writes an invocation and a completion for each operation, in order of time.
///
/// A guarded batch is a transaction that reads its guarded keys: it commits only while they hold what was read.
pub fn export<'a>(ops: impl Iterator<Item = &'a Op>, out: impl io::Write) -> io::Result<()> {
    let mut events: Vec<_> = ops.flat_map(|op| [(op.invoked, false, op), (op.completed, true, op)]).collect();
    events.sort_by_key(|(time, ..)| *time);
    let mut out = io::BufWriter::new(out);
    for (index, (time, is_completion, op)) in events.into_iter().enumerate() {
        let kind = match op.answer {
            _ if !is_completion => "invoke",
            Answer::GuardFailed | Answer::ConditionFailed | Answer::Failed | Answer::Refused(_) => "fail",
            Answer::Unknown => "info",
            _ => "ok",
        };
        let (function, value) = describe(op, kind == "ok");
        let (time, process) = (time.as_nanos(), op.client);
        writeln!(
            out,
            "{{:index {index}, :time {time}, :type :{kind}, :process {process}, :f :{function}, :value {value}}}"
        )?;
    }
    out.flush()
}

fn describe(op: &Op, is_ok: bool) -> (&'static str, String) {
    let is_list = op.workload == Workload::ListAppend;
    let id = |key: &Key| op.family as usize * 2 * usize::from(KEYS) + key.slot();
    let show = |content: Option<&Content>| match content.map(Vec::as_slice) {
        None | Some([]) => "nil".into(),
        Some([number]) if !is_list => number.to_string(),
        Some(numbers) => vector(numbers),
    };
    let read = |key, content: Option<&Content>| format!("[:r {} {}]", id(key), show(content.filter(|_| is_ok)));
    let change = |(key, mutation): &(Key, Mutation)| match mutation {
        Mutation::Put(list) if is_list => format!("[:append {} {}]", id(key), list[list.len() - 1]),
        Mutation::Put(content) => format!("[:w {} {}]", id(key), show(Some(content))),
        Mutation::Add(delta) => format!("[:add {} {delta}]", id(key)),
        Mutation::Delete => format!("[:w {} nil]", id(key)),
    };
    let partition = op.family;
    match (&op.request, &op.answer) {
        (Request::Read(keys), Answer::Read { contents, .. }) => {
            ("txn", vector(keys.iter().zip(contents).map(|(key, content)| read(key, Some(content)))))
        }
        (Request::Read(keys), _) => ("txn", vector(keys.iter().map(|key| read(key, None)))),
        (Request::Write(write), _) => {
            let reads = write.guarded.iter().map(|(key, content)| read(key, Some(content)));
            ("txn", vector(reads.chain(write.mutations.iter().map(change))))
        }
        (Request::Append(records), Answer::Done(first)) if is_ok => {
            let sends =
                (*first..).zip(records).map(|(offset, record)| format!("[:send {partition} [{offset} {record}]]"));
            ("send", vector(sends))
        }
        (Request::Append(records), _) => {
            ("send", vector(records.iter().map(|record| format!("[:send {partition} {record}]"))))
        }
        (Request::Fetch { offset }, Answer::Records(records)) if is_ok => {
            let pairs = (*offset..).zip(records).map(|(offset, record)| format!("[{offset} {record}]"));
            ("poll", format!("[[:poll {{{partition} {}}}]]", vector(pairs)))
        }
        (Request::Fetch { .. }, _) => ("poll", "[[:poll]]".into()),
        (Request::Bulk(count), _) => ("bulk", count.to_string()),
    }
}

fn vector(items: impl IntoIterator<Item = impl ToString>) -> String {
    format!("[{}]", items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::examples::guarded_put;

    #[test]
    fn a_guarded_append_is_a_transaction_whose_read_is_known_on_completion() {
        let op = Op { workload: Workload::ListAppend, ..guarded_put(1..2, &[7], 1, &[7, 8], Answer::Done(2)) };
        let mut text = Vec::new();
        export([&op].into_iter(), &mut text).unwrap();
        assert_eq!(
            String::from_utf8(text).unwrap(),
            "{:index 0, :time 1000000000, :type :invoke, :process 0, :f :txn, :value [[:r 0 nil] [:append 0 8]]}\n\
             {:index 1, :time 2000000000, :type :ok, :process 0, :f :txn, :value [[:r 0 [7]] [:append 0 8]]}\n"
        );
    }
}
