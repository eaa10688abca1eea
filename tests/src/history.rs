//! What the clients asked and were told. The checkers see nothing else.

use std::fmt::{self, Display};
use std::time::Duration;

use crate::workloads::Workload;

/// A family has this many values, and as many counters of the same names.
pub const KEYS: u8 = 5;

/// A key within a family. Each operation stays inside one family, so families are checked one by one without hiding a
/// torn batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Value(u8),
    Counter(u8),
}

impl Key {
    pub fn all() -> impl Iterator<Item = Self> {
        (0..KEYS).map(Self::Value).chain((0..KEYS).map(Self::Counter))
    }

    /// Its place in [`Key::all`].
    pub fn slot(self) -> usize {
        match self {
            Self::Value(index) => index.into(),
            Self::Counter(index) => (KEYS + index).into(),
        }
    }
}

/// A value's numbers, or a counter's one total. Empty if the key does not exist.
pub type Content = Vec<i64>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mutation {
    Put(Content),
    Add(i64),
    Delete,
}

/// On a key's content just before a batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Condition {
    /// A value has this content, or with none, a value or a counter does not exist.
    Is(Content),
    Exists,
    AtLeast(i64),
    AtMost(i64),
}

/// A batch. It changes each key at most once.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Write {
    /// The keys that it guards, as they were read at version `since`.
    pub guarded: Vec<(Key, Content)>,
    pub since: u64,
    pub conditions: Vec<(Key, Condition)>,
    pub mutations: Vec<(Key, Mutation)>,
    /// The counters whose totals it asks for.
    pub returns: Vec<Key>,
}

/// The contents of a family: the model against which the grid is checked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Family([Content; 2 * KEYS as usize]);

impl Family {
    pub fn get(&self, key: Key) -> &Content {
        &self.0[key.slot()]
    }

    pub fn total(&self, key: Key) -> i64 {
        self.get(key).first().copied().unwrap_or(0)
    }

    pub fn meets_conditions(&self, write: &Write) -> bool {
        write.conditions.iter().all(|(key, condition)| match condition {
            Condition::Is(content) => self.get(*key) == content,
            Condition::Exists => !self.get(*key).is_empty(),
            Condition::AtLeast(bound) => self.total(*key) >= *bound,
            Condition::AtMost(bound) => self.total(*key) <= *bound,
        })
    }

    /// Whether these are the totals that a write, just applied, was answered with.
    pub fn has_totals(&self, write: &Write, answer: &Answer) -> bool {
        let totals = if let Answer::Totals { totals, .. } = answer { &totals[..] } else { &[] };
        write.returns.iter().map(|key| self.total(*key)).eq(totals.iter().copied())
    }

    pub fn apply(&mut self, write: &Write) {
        for (key, mutation) in &write.mutations {
            let content = &mut self.0[key.slot()];
            *content = match mutation {
                Mutation::Put(new) => new.clone(),
                Mutation::Add(delta) => vec![content.first().unwrap_or(&0) + delta],
                Mutation::Delete => Vec::new(),
            };
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Read(Vec<Key>),
    Write(Write),
    /// Records for a stream, each known by a unique number.
    Append(Vec<i64>),
    Fetch {
        offset: u64,
    },
    /// This many readings or batches, which their workload checks by itself.
    Bulk(usize),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Answer {
    /// The version of a write, or the offset of an append.
    Done(u64),
    /// A write that returned totals.
    Totals {
        version: u64,
        totals: Vec<i64>,
    },
    Read {
        version: u64,
        contents: Vec<Content>,
    },
    Records(Vec<i64>),
    GuardFailed,
    ConditionFailed,
    /// Nothing happened, for a reason that the API allows: no node answered a read, or a guard was too old.
    Failed,
    /// A refusal that these requests should never get.
    Refused(String),
    /// Sending it again did not help, even after healing.
    Unknown,
}

/// One operation. A write lasts from its first sending until an attempt with the same id has an answer.
#[derive(Debug, Clone)]
pub struct Op {
    pub client: u32,
    pub workload: Workload,
    /// A family of keys, or a partition.
    pub family: u32,
    pub invoked: Duration,
    pub completed: Duration,
    pub request: Request,
    pub answer: Answer,
}

impl Op {
    /// The write and its version, if this is one that committed.
    pub fn committed(&self) -> Option<(&Write, u64)> {
        match (&self.request, &self.answer) {
            (Request::Write(write), Answer::Done(version) | Answer::Totals { version, .. }) => Some((write, *version)),
            _ => None,
        }
    }

    /// Where a read or a committed write stands in the grid's order.
    pub fn version(&self) -> Option<u64> {
        match self.answer {
            Answer::Read { version, .. } => Some(version),
            _ => self.committed().map(|(_, version)| version),
        }
    }

    pub fn is_answered(&self) -> bool {
        !matches!(self.answer, Answer::Failed | Answer::Refused(_) | Answer::Unknown)
    }
}

impl Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { client, workload, family, request, answer, .. } = self;
        let (from, to) = (self.invoked.as_secs_f64(), self.completed.as_secs_f64());
        write!(f, "{from:.4} to {to:.4} s, client {client}, {workload}/{family}: {request:?} -> {answer:?}")
    }
}

/// A batch as a watch reported it: its version, and each change with its family.
pub type WatchedBatch = (u64, Vec<(u32, Key, Mutation)>);

/// What one watcher saw, from a version on and across any number of reconnections.
#[derive(Debug, Clone, Default)]
pub struct Watched {
    pub after: u64,
    pub batches: Vec<WatchedBatch>,
}

/// A broken promise.
#[derive(Debug, Clone)]
pub struct Anomaly {
    pub kind: &'static str,
    pub explanation: String,
    /// The few operations that show it.
    pub ops: Vec<Op>,
}

impl Anomaly {
    pub fn new<'a>(kind: &'static str, explanation: impl Display, ops: impl IntoIterator<Item = &'a Op>) -> Self {
        Self { kind, explanation: explanation.to_string(), ops: ops.into_iter().cloned().collect() }
    }
}

impl Display for Anomaly {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.explanation)?;
        self.ops.iter().try_for_each(|op| write!(f, "\n    {op}"))
    }
}

/// A fault, from its start until it was healed.
#[derive(Debug, Clone)]
pub struct Episode {
    pub from: Duration,
    pub to: Duration,
    /// When every process was ready again.
    pub recovered: Duration,
    pub description: String,
}

/// Times count from the start of the run, on the one clock that all clients share.
#[derive(Debug, Default)]
pub struct History {
    pub ops: Vec<Op>,
    pub watches: Vec<Watched>,
    pub faults: Vec<Episode>,
    pub anomalies: Vec<Anomaly>,
}
