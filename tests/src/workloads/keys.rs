//! The workloads on values and counters. All clients of one work on the same small family of keys, and move to a fresh
//! one before its history grows too long to search.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use futures::future::try_join_all;
use prost::Message;
use tallygrid_client::{Batch, Client, Error};
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tallygrid_proto::v1::{CommitRequest, Counter, Kind, OpenSessionRequest, ReadRequest, ScanRequest, Value};
use tonic::{Code, Response, Status};

use super::caller::{Caller, read_failure, write_answer};
use super::{Actor, Load, Workload};
use crate::history::{Anomaly, Answer, Condition, Content, KEYS, Key, Mutation, Op, Request, Write};

const FAMILY_STEPS: u32 = 100;
/// One client in this many commits through the Rust client and its pipelined stream.
const RUST_CLIENTS: u32 = 3;
/// About one write in this many is followed by an old one, sent again.
const RESEND_EVERY: u32 = 20;
/// The writes that a client may send again. They reach back across many faults, and stay inside the grid's window.
const REMEMBERED_WRITES: usize = 1000;
const HOT: Key = Key::Counter(0);

pub async fn run(load: &Load, workload: Workload) -> Result<()> {
    let steps = AtomicU32::new(0);
    let work = async |index| {
        let mut client = KeyClient::open(load, workload, index).await?;
        while let Some(_step) = client.actor.next_step().await {
            client.family = steps.fetch_add(1, Relaxed) / FAMILY_STEPS;
            client.step().await;
        }
        anyhow::Ok(client)
    };
    let mut clients = try_join_all((0..load.clients).map(work)).await?;
    load.healed.cancelled().await;
    // Whatever was lost or doubled, at any time, shows in a last read of every family.
    let (families, stride) = (steps.into_inner().div_ceil(FAMILY_STEPS), clients.len());
    let last_reads = clients.iter_mut().zip(0..).map(async |(client, first)| {
        for family in (first..families).step_by(stride) {
            client.family = family;
            while client.read(Key::all().collect()).await.is_none() {
                anyhow::ensure!(!load.abandon.is_cancelled(), "no node answers a read");
                tokio::time::sleep(load.tick).await;
            }
        }
        Ok(())
    });
    try_join_all(last_reads).await.map(drop)
}

struct KeyClient<'a> {
    actor: Actor<'a>,
    caller: Caller<'a>,
    rust_client: Option<Client>,
    session: u64,
    sequence: u64,
    family: u32,
    answered: Vec<(CommitRequest, Op)>,
}

impl<'a> KeyClient<'a> {
    async fn open(load: &'a Load, workload: Workload, index: u32) -> Result<Self> {
        let mut actor = Actor::new(load, workload, index);
        let mut caller = Caller::new(load, actor.random.fork());
        let open = |channel| async { GridServiceClient::new(channel).open_session(OpenSessionRequest {}).await };
        let session = caller.resolve(open).await?.session;
        let rust_client = if index % RUST_CLIENTS == 1 { Some(load.client(index).await?) } else { None };
        Ok(Self { actor, caller, rust_client, session, sequence: 0, family: 0, answered: Vec::new() })
    }

    async fn step(&mut self) {
        let workload = self.actor.workload;
        let is_counting = match workload {
            Workload::Conditions => self.actor.random.u8(..3) > 0,
            _ => matches!(workload, Workload::Counters | Workload::Transfers),
        };
        let kind = if is_counting { Key::Counter } else { Key::Value };
        let mut keys: Vec<Key> = (0..KEYS).map(kind).collect();
        self.actor.random.shuffle(&mut keys);
        let some = keys[..self.actor.random.usize(1..=3)].to_vec();
        match self.actor.random.u8(..10) {
            0 => drop(self.scan(kind).await),
            1 => drop(self.read(keys).await),
            2 => drop(self.read(some).await),
            choice => {
                if let Some(write) = self.plan_write(&keys, some.len()).await {
                    self.write(write).await;
                }
                // A read straight after a write races with the shards that are still to apply it.
                if choice < 6 {
                    self.read(some).await;
                }
            }
        }
    }

    /// A write to about the first `count` of the shuffled keys, after the read that it rests on.
    async fn plan_write(&mut self, keys: &[Key], count: usize) -> Option<Write> {
        let (workload, unique) = (self.actor.workload, self.actor.unique_number());
        let is_guarded = match workload {
            Workload::Conditions => return Some(self.plan_conditional_write(keys, count)),
            Workload::Counters | Workload::Watch => false,
            Workload::Transfers => self.actor.random.u8(..3) == 0,
            Workload::Registers => self.actor.random.u8(..4) > 0,
            _ => true,
        };
        let mut write = Write::default();
        if is_guarded {
            // Guarding a key that it does not write would expose write skew.
            let guarded = &keys[..count + self.actor.random.usize(..2)];
            let (version, contents) = self.read(guarded.into()).await?;
            (write.since, write.guarded) = (version, guarded.iter().copied().zip(contents).collect());
        }
        let (written, random) = (keys[..count].iter().copied(), &mut self.actor.random);
        write.mutations = match workload {
            Workload::Counters => {
                written.filter(|key| *key != HOT).chain([HOT]).map(|key| (key, Mutation::Add(unique))).collect()
            }
            Workload::Transfers => {
                let payer = (keys[count], Mutation::Add(-unique * count as i64));
                written.map(|key| (key, Mutation::Add(unique))).chain([payer]).collect()
            }
            Workload::ListAppend => {
                let longer = |(key, list): &(Key, Content)| (*key, Mutation::Put([list, &[unique][..]].concat()));
                write.guarded[..count].iter().map(longer).collect()
            }
            Workload::Watch => {
                let change = |key: Key| match (random.u8(..6), Key::Counter(key.slot() as u8)) {
                    (0, _) => (key, Mutation::Delete),
                    (1, counter) => (counter, Mutation::Delete),
                    (2 | 3, counter) => (counter, Mutation::Add(unique)),
                    _ => (key, Mutation::Put(vec![unique])),
                };
                written.map(change).collect()
            }
            _ => written.map(|key| (key, Mutation::Put(vec![unique]))).collect(),
        };
        Some(write)
    }

    /// Contents are few and small, so that conditions go either way, and keys come back to what they were.
    fn plan_conditional_write(&mut self, keys: &[Key], count: usize) -> Write {
        let random = &mut self.actor.random;
        let mut condition = |key: &Key| match (random.u8(..6), key) {
            (0, _) => (*key, Condition::Is(Vec::new())),
            (1, _) => (*key, Condition::Exists),
            (_, Key::Value(_)) => (*key, Condition::Is(vec![random.i64(0..2)])),
            (2 | 3, _) => (*key, Condition::AtLeast(random.i64(-3..3))),
            _ => (*key, Condition::AtMost(random.i64(-3..3))),
        };
        // None, one on a key that it writes, or one on a key that it does not, which would expose write skew.
        let conditions =
            [&keys[..0], &keys[..1], &keys[count..=count]].map(|keys| keys.iter().map(&mut condition).collect());
        let conditions = random.choice(conditions).unwrap_or_default();
        let change = |key: &Key| match (random.u8(..6), key) {
            (0, _) => (*key, Mutation::Delete),
            (_, Key::Value(_)) => (*key, Mutation::Put(vec![random.i64(0..2)])),
            _ => (*key, Mutation::Add(random.i64(-3..=3))),
        };
        let mutations = keys[..count].iter().map(change).collect();
        let returns = keys[..random.usize(..=count + 1)].iter().copied().filter(|key| matches!(key, Key::Counter(_)));
        Write { conditions, mutations, returns: returns.collect(), ..Write::default() }
    }

    async fn write(&mut self, write: Write) {
        let (batch, invoked) = (self.batch(&write), self.actor.load.now());
        let return_counters: Vec<String> = write.returns.iter().map(|key| self.name(*key)).collect();
        let (request, answer) = match &self.rust_client {
            Some(client) => {
                let commit = client.commit_returning(batch, &return_counters);
                match self.actor.load.abandon.run_until_cancelled(commit).await {
                    Some(Ok((version, totals))) => (None, committed(version, totals.unwrap_or_default())),
                    failure => (None, client_answer(failure.map(|failure| failure.map(|(version, _)| version)))),
                }
            }
            None => {
                self.sequence += 1;
                let request = CommitRequest::decode(&*batch.into_request(self.session, self.sequence))
                    .expect("a batch is a request");
                let request = CommitRequest { return_counters, ..request };
                let answer = self.commit(&request).await;
                (Some(request), answer)
            }
        };
        let op = self.actor.record(self.family, invoked, Request::Write(write), answer);
        if let Some(request) = request.filter(|_| op.is_answered()) {
            if self.answered.len() == REMEMBERED_WRITES {
                self.answered.drain(..REMEMBERED_WRITES / 2);
            }
            self.answered.push((request, op));
            if self.actor.random.u32(..RESEND_EVERY) == 0 {
                self.resend().await;
            }
        }
    }

    /// A request that has been answered gets the same answer for as long as its id is remembered.
    async fn resend(&mut self) {
        let (request, op) = self.answered[self.actor.random.usize(..self.answered.len())].clone();
        let again = self.commit(&request).await;
        if again != op.answer {
            self.actor.load.report(Anomaly::new(
                "answer changed",
                format!("sent again with the same id, it got {again:?}"),
                [&op],
            ));
        }
    }

    async fn commit(&mut self, request: &CommitRequest) -> Answer {
        let commit = |channel| async { GridServiceClient::new(channel).commit(request.clone()).await };
        match self.caller.resolve(commit).await {
            Ok(response) => committed(
                response.version,
                response.totals.iter().map(|total| total.parse().unwrap_or(i128::MIN)).collect(),
            ),
            Err(status) => write_answer(Err(status)),
        }
    }

    fn batch(&self, write: &Write) -> Batch {
        let mut batch = Batch::new();
        for (key, _) in &write.guarded {
            match key {
                Key::Value(_) => batch.guard(&self.name(*key), write.since),
                Key::Counter(_) => batch.guard_counter(&self.name(*key), write.since),
            };
        }
        for (key, condition) in &write.conditions {
            let name = &self.name(*key);
            match (condition, key) {
                (Condition::Is(content), Key::Value(_)) if !content.is_empty() => batch.if_equals(name, text(content)),
                (Condition::AtLeast(bound), _) => batch.if_at_least(name, *bound),
                (Condition::AtMost(bound), _) => batch.if_at_most(name, *bound),
                (_, Key::Value(_)) => batch.if_exists(name, *condition == Condition::Exists),
                (_, Key::Counter(_)) => batch.if_counter_exists(name, *condition == Condition::Exists),
            };
        }
        for (key, mutation) in &write.mutations {
            let name = &self.name(*key);
            match (mutation, key) {
                (Mutation::Put(content), _) => batch.put(name, text(content)),
                (Mutation::Add(delta), _) => batch.add(name, *delta),
                (Mutation::Delete, Key::Value(_)) => batch.delete(name),
                (Mutation::Delete, Key::Counter(_)) => batch.delete_counter(name),
            };
        }
        batch
    }

    async fn read(&mut self, keys: Vec<Key>) -> Option<(u64, Vec<Content>)> {
        let names = |is_value| {
            keys.iter().filter(|key| matches!(key, Key::Value(_)) == is_value).map(|key| self.name(*key)).collect()
        };
        let (request, invoked) = (ReadRequest { values: names(true), counters: names(false) }, self.actor.load.now());
        let response = self.caller.once(|channel| async { GridServiceClient::new(channel).read(request).await }).await;
        let found = response.map(|read| (read.version, read.values, read.counters));
        self.record_read(keys, invoked, found)
    }

    async fn scan(&mut self, kind: fn(u8) -> Key) -> Option<(u64, Vec<Content>)> {
        let scanned = if kind(0) == HOT { Kind::Counter } else { Kind::Value };
        let request = ScanRequest { kind: scanned.into(), prefix: self.prefix(), ..ScanRequest::default() };
        let scan = |channel| async {
            let mut pages = GridServiceClient::new(channel).scan(request).await?.into_inner();
            let mut found = (0, Vec::new(), Vec::new());
            while let Some(page) = pages.message().await? {
                found = (page.version, [found.1, page.values].concat(), [found.2, page.counters].concat());
            }
            Ok(Response::new(found))
        };
        let invoked = self.actor.load.now();
        let found = self.caller.once(scan).await;
        self.record_read((0..KEYS).map(kind).collect(), invoked, found)
    }

    fn record_read(
        &mut self,
        keys: Vec<Key>,
        invoked: Duration,
        found: Result<(u64, Vec<Value>, Vec<Counter>), Status>,
    ) -> Option<(u64, Vec<Content>)> {
        let answer = match found {
            Ok((version, values, counters)) => {
                let content = |key: &Key| {
                    let name = self.name(*key);
                    let text = match key {
                        Key::Value(_) => {
                            values.iter().find(|value| value.key == name).and_then(|value| value.value.as_deref())
                        }
                        Key::Counter(_) => counters
                            .iter()
                            .find(|counter| counter.key == name && counter.exists)
                            .map(|counter| counter.total.as_bytes()),
                    };
                    text.map(parse_content).unwrap_or_default()
                };
                Answer::Read { version, contents: keys.iter().map(content).collect() }
            }
            // A scan whose node stood still may find its version gone.
            Err(status) if status.code() == Code::OutOfRange => Answer::Failed,
            Err(status) => read_failure(&status),
        };
        match self.actor.record(self.family, invoked, Request::Read(keys), answer).answer {
            Answer::Read { version, contents } => Some((version, contents)),
            _ => None,
        }
    }

    fn prefix(&self) -> String {
        format!("{}{}/", prefix(self.actor.workload), self.family)
    }

    fn name(&self, (Key::Value(index) | Key::Counter(index)): Key) -> String {
        format!("{}{index}", self.prefix())
    }
}

/// A key's name is this, its family, a slash and its index.
pub fn prefix(workload: Workload) -> String {
    format!("chaos/{workload}/")
}

fn text(content: &Content) -> String {
    content.iter().map(|number| format!("{number} ")).collect()
}

fn committed(version: u64, totals: Vec<i128>) -> Answer {
    let totals: Vec<i64> = totals.into_iter().map(|total| total.try_into().unwrap_or(i64::MIN)).collect();
    if totals.is_empty() { Answer::Done(version) } else { Answer::Totals { version, totals } }
}

/// What is not a number becomes one that nobody writes, so that the checkers report it.
pub fn parse_content(text: &[u8]) -> Content {
    String::from_utf8_lossy(text).split_whitespace().map(|number| number.parse().unwrap_or(i64::MIN)).collect()
}

/// What a commit of the Rust client came to, or `None` if it was abandoned.
pub fn client_answer(answer: Option<Result<u64, Error>>) -> Answer {
    match answer {
        Some(Ok(version)) => Answer::Done(version),
        None | Some(Err(Error::Unknown(_))) => Answer::Unknown,
        Some(Err(Error::GuardFailed(_))) => Answer::GuardFailed,
        Some(Err(Error::ConditionFailed(_))) => Answer::ConditionFailed,
        Some(Err(Error::Refused(status))) => Answer::Refused(status.to_string()),
        Some(Err(_)) => Answer::Failed,
    }
}
