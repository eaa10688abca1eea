//! The sequencer, its runs and the shards together, against a plain map.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use tallygrid_proto::limits::{BATCH_PROBES, KEY_BYTES, VALUE_BYTES};
use tallygrid_proto::v1::condition::Test;
use tallygrid_proto::v1::{
    CommitRequest, Condition, Counter, Expiry, Guard, Increment, Kind, Put, ReadRequest, ReadResponse, ScanRequest,
    ScanResponse, Value,
};

use super::runs::{self, Order};
use super::*;
use crate::raft::tests::{Saver, encoded};
use crate::shard::{Shard, is_in_range};
use crate::verdict::only_result;
use crate::wire::{ShardCommand, ShardVersions};

const SHARDS: usize = 3;
const SESSION: u64 = 9;
const KEYS: usize = 12;
const SMALL: Limits = Limits { window_bytes: 3000, outbox_bytes: 9000, returned_totals: 40 };

fn apply(sequencer: &mut Sequencer, command: Command) -> Vec<Verdict> {
    decide(sequencer, &command.into()).verdicts.into_iter().map(Verdict::from_code).collect()
}

fn decide(sequencer: &mut Sequencer, command: &SequencerCommand) -> Decisions {
    Decisions::decode(sequencer.apply(encoded(command)).unwrap()).unwrap()
}

fn packed(batches: impl IntoIterator<Item = Vec<u8>>) -> Command {
    let mut packed = Vec::new();
    batches.into_iter().for_each(|batch| batch::pack(&batch, &mut packed));
    commit_command(packed)
}

fn opened(limits: Limits) -> Sequencer {
    let mut sequencer = Sequencer::new(SHARDS, limits);
    apply(&mut sequencer, Command::OpenSession(SESSION));
    sequencer
}

fn adding(sequence: u64, key: &str) -> CommitRequest {
    let increments = vec![Increment { key: key.into(), delta: 1 }];
    CommitRequest { session: SESSION, sequence, increments, ..CommitRequest::default() }
}

fn shard_holding(key: &str) -> usize {
    shard_of(key_hash(key.as_bytes()), SHARDS)
}

fn some_value(random: &mut Rng) -> Bytes {
    vec![random.u8(..2); [0, 50][random.usize(..2)]].into()
}

/// What the grid should hold after some version.
#[derive(Clone, Default)]
struct Model {
    values: BTreeMap<String, Bytes>,
    counters: BTreeMap<String, i128>,
    /// By key, and whether it is the counter.
    written: BTreeMap<(String, bool), u64>,
    deadlines: BTreeMap<(String, bool), u64>,
}

impl Model {
    fn after(&self, batch: &CommitRequest, version: u64, unix_ms: u64) -> Self {
        let mut next = self.clone();
        for key in &batch.deletes {
            next.values.remove(key);
        }
        for key in &batch.counter_deletes {
            next.counters.remove(key);
            next.deadlines.remove(&(key.clone(), true));
        }
        next.values.extend(batch.puts.iter().map(|put| (put.key.clone(), put.value.clone())));
        for add in &batch.increments {
            *next.counters.entry(add.key.clone()).or_default() += i128::from(add.delta);
        }
        let values = batch.deletes.iter().chain(batch.puts.iter().map(|put| &put.key)).map(|key| (key.clone(), false));
        values.clone().for_each(|slot| _ = next.deadlines.remove(&slot));
        for Expiry { key, counter, at_unix_ms, after_ms, keep_existing } in &batch.expiries {
            let exists = if *counter { next.counters.contains_key(key) } else { next.values.contains_key(key) };
            if exists && !(*keep_existing && next.deadline(key, *counter) != 0) {
                next.deadlines.insert((key.clone(), *counter), after_ms.map_or(*at_unix_ms, |ms| unix_ms + ms));
            }
            next.written.insert((key.clone(), *counter), version);
        }
        let counters = batch.counter_deletes.iter().chain(batch.increments.iter().map(|add| &add.key));
        next.written.extend(values.chain(counters.map(|key| (key.clone(), true))).map(|slot| (slot, version)));
        next
    }

    fn holds(&self, guard: &Guard) -> bool {
        self.written.get(&(guard.key.clone(), guard.counter)).is_none_or(|version| *version <= guard.unchanged_since)
    }

    fn first_unmet(&self, batch: &CommitRequest) -> Option<u64> {
        let meets = |Condition { key, test }: &Condition| match test.as_ref().unwrap() {
            Test::ValueEquals(value) => self.values.get(key) == Some(value),
            Test::ValueExists(exists) => self.values.contains_key(key) == *exists,
            Test::CounterExists(exists) => self.counters.contains_key(key) == *exists,
            Test::CounterAtLeast(bound) => self.total(key) >= i128::from(*bound),
            Test::CounterAtMost(bound) => self.total(key) <= i128::from(*bound),
        };
        batch.conditions.iter().position(|condition| !meets(condition)).map(|position| position as u64)
    }

    fn total(&self, key: &str) -> i128 {
        self.counters.get(key).copied().unwrap_or(0)
    }

    fn deadline(&self, key: &str, counter: bool) -> u64 {
        self.deadlines.get(&(key.into(), counter)).copied().unwrap_or(0)
    }

    /// As a shard answers.
    fn read(&self, version: u64, keys: &ReadRequest) -> ReadResponse {
        let value = |key: &String| Value {
            key: String::new(),
            value: self.values.get(key).cloned(),
            expires_unix_ms: self.deadline(key, false),
        };
        let counter = |key: &String| Counter {
            key: String::new(),
            total: self.total(key).to_string(),
            exists: self.counters.contains_key(key),
            expires_unix_ms: self.deadline(key, true),
        };
        let (values, counters) = (keys.values.iter().map(value).collect(), keys.counters.iter().map(counter).collect());
        ReadResponse { version, values, counters }
    }
}

struct World {
    random: Rng,
    sequencer: Sequencer,
    /// A replica that is restored from a checkpoint now and then, and must never tell.
    restored: Sequencer,
    shards: Vec<Shard>,
    savers: Vec<Saver>,
    /// By version.
    models: Vec<Model>,
    sent: Vec<(CommitRequest, Option<Verdict>)>,
    /// Commands on their way to shards, to arrive late, twice or never.
    travelling: Vec<(usize, Bytes)>,
    /// The version and the last writes that each waiting reader was given.
    readers: Vec<(u64, Vec<u64>)>,
    /// What the batch with each version returned.
    returned: BTreeMap<u64, Vec<i128>>,
    unix_ms: u64,
    /// On their way to the sequencer, each with the time that its shard went by.
    sweeps: Vec<(Sweep, u64)>,
    /// The shards of a node that says that it is full, and how often that has been aged.
    full: (u64, u32),
    seen: BTreeSet<&'static str>,
}

impl World {
    fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            sequencer: opened(SMALL),
            restored: opened(SMALL),
            shards: (0..SHARDS).map(|_| Shard::default()).collect(),
            savers: (0..=SHARDS).map(|_| Saver::new()).collect(),
            models: vec![Model::default()],
            sent: Vec::new(),
            travelling: Vec::new(),
            readers: Vec::new(),
            returned: BTreeMap::new(),
            unix_ms: 1,
            sweeps: Vec::new(),
            full: (0, 0),
            seen: BTreeSet::new(),
        }
    }

    fn apply(&mut self, command: impl Into<SequencerCommand>) -> Decisions {
        let command = command.into();
        let decisions = decide(&mut self.sequencer, &command);
        assert_eq!(decide(&mut self.restored, &command), decisions);
        decisions
    }

    fn some<T>(&mut self, one_in: usize, make: impl Fn(&mut Rng, String) -> T) -> Vec<T> {
        let count = if self.random.usize(..one_in) == 0 { self.random.usize(1..4) } else { 0 };
        let keys: Vec<String> = (0..count).map(|_| format!("k{}", self.random.usize(..KEYS))).collect();
        keys.into_iter().map(|key| make(&mut self.random, key)).collect()
    }

    fn new_batch(&mut self) -> usize {
        let (latest, now) = (self.sequencer.log.head.version, self.unix_ms);
        let batch = CommitRequest {
            session: SESSION,
            sequence: self.sent.len() as u64 + 1,
            guards: self.some(3, |random, key| {
                let age = [random.u64(..4), random.u64(..60)][random.usize(..2)];
                Guard { key, unchanged_since: latest.saturating_sub(age), counter: random.bool() }
            }),
            deletes: self.some(4, |_, key| key),
            counter_deletes: self.some(6, |_, key| key),
            puts: self.some(2, |random, key| Put { key, value: some_value(random) }),
            expiries: self.some(2, |random, key| {
                let (at_unix_ms, after_ms) =
                    [(0, None), (now + random.u64(..40), None), (0, Some(random.u64(..40)))][random.usize(..3)];
                Expiry { key, counter: random.bool(), at_unix_ms, after_ms, keep_existing: random.bool() }
            }),
            conditions: self.some(3, |random, key| {
                let test = match random.usize(..5) {
                    0 => Test::ValueEquals(some_value(random)),
                    1 => Test::ValueExists(random.bool()),
                    2 => Test::CounterExists(random.bool()),
                    3 => Test::CounterAtLeast(random.i64(-1..3)),
                    _ => Test::CounterAtMost(random.i64(-1..3)),
                };
                Condition { key, test: Some(test) }
            }),
            return_counters: self.some(3, |_, key| key),
            increments: self
                .some(1, |random, key| Increment { key, delta: [0, 1, i64::MIN, i64::MAX][random.usize(..4)] }),
        };
        self.sent.push((batch, None));
        self.sent.len() - 1
    }

    /// What a node saw of a batch's keys, lately or long ago, if it has looked.
    fn observe(&mut self, position: usize, at: usize) -> Option<Observation> {
        let (encoded, mut batch) = (self.sent[at].0.encode_to_vec(), Batch::default());
        batch.read(&encoded).unwrap();
        let age = [self.random.u64(..6), self.random.u64(..30)][self.random.usize(..2)];
        let version = self.sequencer.log.head.version.saturating_sub(age);
        let seen = batch.observation(&self.models[version as usize].read(version, &batch.keys_to_observe())).unwrap();
        (!batch.probes.is_empty() && self.random.usize(..8) > 0)
            .then_some(Observation { batch: position as u32, ..seen })
    }

    fn commit(&mut self) {
        let mut chosen = Vec::new();
        for _ in 0..self.random.usize(1..5) {
            let age = [self.random.usize(..10), self.random.usize(..1000)][self.random.usize(..2)];
            let repeat = self.sent.len().checked_sub(1 + age).filter(|_| self.random.usize(..3) == 0);
            chosen.push(repeat.unwrap_or_else(|| self.new_batch()));
        }
        let observations: Vec<_> = (0..).zip(&chosen).map(|(position, at)| self.observe(position, *at)).collect();
        let floor = self.sequencer.log.head.floor;
        self.unix_ms += 1;
        let Decisions { verdicts, totals } = self.apply(SequencerCommand {
            command: Some(packed(chosen.iter().map(|at| self.sent[*at].0.encode_to_vec()))),
            unix_ms: self.unix_ms,
            observations: observations.iter().flatten().cloned().collect(),
        });
        assert_eq!(verdicts.len(), chosen.len());
        for ((at, verdict), seen) in
            chosen.into_iter().zip(verdicts.into_iter().map(Verdict::from_code)).zip(observations)
        {
            let (batch, recorded) = &mut self.sent[at];
            let model = self.models.last().unwrap();
            let is_ahead = |expiry: &&Expiry| expiry.after_ms.map_or(expiry.at_unix_ms > self.unix_ms, |ms| ms > 0);
            let timed = batch.expiries.iter().filter(is_ahead).map(|expiry| &expiry.key);
            let grown = batch.puts.iter().map(|put| &put.key).chain(batch.increments.iter().map(|add| &add.key));
            let is_out_of_memory = grown.chain(timed).any(|key| self.full.0 >> shard_holding(key) & 1 == 1);
            let kind = match verdict {
                _ if recorded.is_some() => (*recorded == Some(verdict)).then_some("repeat"),
                Verdict::Done(version) => {
                    assert!(batch.guards.iter().all(|guard| model.holds(guard)) && !is_out_of_memory);
                    assert_eq!(model.first_unmet(batch), None);
                    let was_unmet =
                        seen.is_some_and(|seen| self.models[seen.version as usize].first_unmet(batch).is_some());
                    self.seen.extend(was_unmet.then_some("caught up"));
                    let after = model.after(batch, version, self.unix_ms);
                    self.returned.insert(version, batch.return_counters.iter().map(|key| after.total(key)).collect());
                    self.models.push(after);
                    (version == self.models.len() as u64 - 1).then_some("done")
                }
                Verdict::GuardFailed(guard) => (!model.holds(&batch.guards[guard as usize])).then_some("failed"),
                Verdict::GuardTooOld(guard) => (batch.guards[guard as usize].unchanged_since < floor).then_some("old"),
                Verdict::ConditionFailed(position) => (model.first_unmet(batch) == Some(position)).then_some("unmet"),
                // Never for a write in between, which would be a conflict.
                Verdict::Unobserved => seen.is_none_or(|seen| seen.version < floor).then_some("unobserved"),
                Verdict::MemoryFull => is_out_of_memory.then_some("out of memory"),
                Verdict::Full => Some("full"),
                _ => None,
            };
            self.seen.insert(kind.unwrap_or_else(|| panic!("{verdict:?} for {batch:?}")));
            if let (Verdict::Done(version), false) = (verdict, batch.return_counters.is_empty()) {
                match totals.iter().find(|totals| totals.version == version) {
                    Some(found) => {
                        assert!(
                            found.totals.iter().map(|total| i128::from(*total)).eq(self.returned[&version].clone())
                        );
                        self.seen.extend(recorded.map(|_| "returned again"));
                    }
                    None => {
                        assert!(
                            self.returned.range(version..).flat_map(|(_, totals)| totals).count()
                                > SMALL.returned_totals
                        );
                        self.seen.insert("forgotten");
                    }
                }
            }
            *recorded = verdict.is_final().then_some(verdict);
        }
    }

    /// Has a shard, however far behind, name its expired keys, and a sweep arrive, however late.
    fn sweep(&mut self) {
        let due = self.shards[self.random.usize(..SHARDS)].due(self.unix_ms);
        self.sweeps.extend(due.map(|sweep| (sweep, self.unix_ms)));
        let at = self.sweeps.len().saturating_sub(1 + self.random.usize(..3));
        if let Some((sweep, unix_ms)) = self.sweeps.get(at).cloned() {
            self.apply_sweep(sweep, unix_ms);
        }
    }

    fn apply_sweep(&mut self, sweep: Sweep, unix_ms: u64) {
        let (before, asked) = (self.sequencer.log.head.version, sweep.values.len() + sweep.counters.len());
        self.apply(Command::Sweep(sweep));
        let Some(chunk) = self.sequencer.log.after(before).next() else { return };
        let deleted = CommitRequest::decode(batch::unpack(&chunk.batches).next().unwrap()).unwrap();
        let model = self.models.last().unwrap();
        for (keys, counter) in [(&deleted.deletes, false), (&deleted.counter_deletes, true)] {
            assert!(keys.iter().all(|key| (1..=unix_ms).contains(&model.deadline(key, counter))), "{deleted:?}");
        }
        self.seen.insert(if deleted.deletes.len() + deleted.counter_deletes.len() < asked {
            "reprieved"
        } else {
            "expired"
        });
        self.models.push(model.after(&deleted, before + 1, 0));
    }

    /// Once the shards have caught up and all time has passed, exactly the keys without a deadline are left.
    fn expire_all(&mut self) {
        let has_deadline = |model: &Model| model.deadlines.values().any(|deadline| *deadline != 0);
        for _ in 0..1000 {
            self.send_runs();
            self.arrive();
            let (shard, head) = (self.random.usize(..SHARDS), &self.sequencer.log.head);
            if let Some(sweep) =
                self.shards[shard].due(u64::MAX).filter(|sweep| sweep.version >= head.last_writes[shard])
            {
                self.apply_sweep(Sweep { version: head.version, ..sweep }, u64::MAX);
            }
            if !has_deadline(self.models.last().unwrap()) {
                return;
            }
        }
        panic!("some keys never expire");
    }

    fn report_memory(&mut self) {
        if self.random.usize(..3) == 0 {
            let full_shards = self.random.u64(..1 << SHARDS) * u64::from(self.random.bool());
            self.full = (full_shards, 0);
            self.apply(Command::Memory(MemoryReport { node: 1, full_shards }));
        } else {
            self.full = if self.full.1 == 0 { (self.full.0, 1) } else { (0, 1) };
            self.apply(Command::AgeMemoryReports(true));
        }
    }

    /// Makes runs as a leader would that may be out of date on what the shards have.
    fn send_runs(&mut self) {
        let log = &self.sequencer.log;
        let order = |shard: usize| {
            let after = if self.random.bool() { self.shards[shard].version } else { log.head.delivered[shard] };
            let cuts = self.readers.iter().map(|(_, last_writes)| last_writes[shard]).collect();
            (self.random.usize(..4) > 0).then_some(Order { after, cuts })
        };
        let orders: Vec<_> = (0..SHARDS).map(order).collect();
        let chunks: Vec<Chunk> = log.after(0).take(self.random.usize(1..60)).cloned().collect();
        let commands = runs::build(&chunks, &orders).into_iter().map(|runs| encoded(&ShardCommand { runs }));
        self.travelling.extend(commands.enumerate());
    }

    fn arrive(&mut self) {
        let at = self.travelling.len().saturating_sub(1 + self.random.usize(..6));
        let Some((shard, command)) = self.travelling.get(at).cloned() else { return };
        let version = only_result(self.shards[shard].apply(command).unwrap()).unwrap();
        if self.random.bool() {
            let versions = (0..SHARDS).map(|other| if other == shard { version } else { 0 }).collect();
            self.apply(Command::Delivered(ShardVersions { versions }));
        }
    }

    /// Lets a reader that can do so read every key, one by one and by scans in small pages.
    fn read(&mut self) {
        let can_read = |(_, last_writes): &(u64, Vec<u64>)| {
            self.shards.iter().zip(last_writes).all(|(shard, last)| shard.version >= *last)
        };
        let Some(at) = self.readers.iter().position(can_read) else { return };
        let (version, _) = self.readers.remove(at);
        let model = &self.models[version as usize];
        for key in (0..KEYS).map(|key| format!("k{key}")) {
            let request = ReadRequest { values: vec![key.clone()], counters: vec![key.clone()] };
            let found = self.shards[shard_holding(&key)].read(version, &request).unwrap();
            assert_eq!(found, model.read(version, &request));
        }
        let mut scanned = BTreeMap::new();
        for shard in &mut self.shards {
            self.seen.extend((shard.version > version).then_some("history"));
            let mut start = Some(String::new());
            while let Some(from) = start {
                let range = ScanRequest { kind: Kind::Value.into(), start: from, limit: 2, ..ScanRequest::default() };
                let page = shard.scan(version, &range).unwrap();
                for row in page.rows.unwrap().values {
                    assert_eq!(row.expires_unix_ms, model.deadline(&row.key, false));
                    assert!(scanned.insert(row.key, row.value.unwrap()).is_none());
                }
                start = page.next;
            }
        }
        assert_eq!(scanned, model.values);
    }

    /// Scans a few counters or values now, if that needs no delivery.
    fn scan_at_once(&mut self) {
        let key = format!("k{}", self.random.usize(..KEYS));
        let kind = [Kind::Counter, Kind::Value][self.random.usize(..2)].into();
        let range = match self.random.bool() {
            true => ScanRequest { kind, prefix: key, ..ScanRequest::default() },
            false => ScanRequest { kind, end: format!("{key}0"), start: key, ..ScanRequest::default() },
        };
        let Some(found) = Undelivered::of(&self.sequencer.log).unwrap().scan_point(&range) else { return };
        let (point, model) = (found.point.unwrap(), self.models.last().unwrap());
        assert_eq!(point.version as usize, self.models.len() - 1);
        let ScanResponse { values: puts, counters: gains, .. } = found.undelivered.unwrap();
        self.seen
            .extend((!gains.is_empty()).then_some("gained").into_iter().chain((!puts.is_empty()).then_some("put")));
        let mut counters: BTreeMap<_, i128> =
            gains.into_iter().map(|row| (row.key, row.total.parse().unwrap())).collect();
        let mut values = BTreeMap::new();
        for (shard, last_write) in self.shards.iter_mut().zip(point.last_writes) {
            let rows = shard.scan(last_write, &range).unwrap().rows.unwrap();
            for row in rows.counters {
                assert_eq!(row.expires_unix_ms, model.deadline(&row.key, true));
                *counters.entry(row.key).or_default() += row.total.parse::<i128>().unwrap();
            }
            values.extend(rows.values.into_iter().map(|row| (row.key.clone(), row)));
        }
        values.extend(puts.into_iter().map(|row| (row.key.clone(), row)));
        assert!(values.values().all(|row| row.expires_unix_ms == model.deadline(&row.key, false)));
        let values: BTreeMap<_, _> = values.into_iter().map(|(key, row)| (key, row.value.unwrap())).collect();
        let (mut model, is_asked) =
            (model.clone(), |key: &String, kind| range.kind() == kind && is_in_range(key.as_bytes(), &range));
        model.counters.retain(|key, _| is_asked(key, Kind::Counter));
        model.values.retain(|key, _| is_asked(key, Kind::Value));
        assert_eq!((counters, values), (model.counters, model.values));
    }

    fn checkpoint(&mut self) {
        self.restored = self.savers[SHARDS].save_and_restore(&mut self.sequencer);
        for (shard, saver) in self.shards.iter_mut().zip(&self.savers) {
            saver.save_and_restore(shard);
        }
    }
}

#[test]
fn readers_see_whole_batches_once_whatever_is_repeated_delayed_or_restored() {
    let mut seen = BTreeSet::new();
    for seed in 0..8 {
        println!("seed {seed}");
        let mut world = World::new(seed);
        for step in 0..2000 {
            let are_shards_away = step % 500 > 350;
            match world.random.usize(..12) {
                _ if step % 400 == 399 => world.checkpoint(),
                0..3 => world.commit(),
                3..5 => world.send_runs(),
                5..8 if !are_shards_away => world.arrive(),
                8 => {
                    world.readers.push((world.sequencer.log.head.version, world.sequencer.log.head.last_writes.clone()))
                }
                9 => world.sweep(),
                10 if step % 4 == 0 => world.report_memory(),
                _ => world.read(),
            }
            world.scan_at_once();
        }
        world.expire_all();
        assert_eq!(world.restored.digest(), world.sequencer.digest());
        seen.append(&mut world.seen);
    }
    assert_eq!(
        seen,
        [
            "caught up",
            "done",
            "expired",
            "failed",
            "forgotten",
            "full",
            "gained",
            "history",
            "old",
            "out of memory",
            "put",
            "reprieved",
            "repeat",
            "returned again",
            "unmet",
            "unobserved"
        ]
        .into_iter()
        .collect::<BTreeSet<_>>()
    );
}

#[test]
fn a_shard_refuses_a_version_inside_a_run() {
    let (mut sequencer, mut shard) = (opened(SMALL), Shard::default());
    (1..=2).for_each(|sequence| _ = apply(&mut sequencer, packed([adding(sequence, "k").encode_to_vec()])));
    let orders: Vec<_> = (0..SHARDS).map(|_| Some(Order { after: 0, cuts: BTreeSet::new() })).collect();
    let runs = runs::build(&Vec::from_iter(sequencer.log.after(0).cloned()), &orders).swap_remove(shard_holding("k"));
    shard.apply(encoded(&ShardCommand { runs })).unwrap();

    let request = ReadRequest { values: Vec::new(), counters: vec!["k".into()] };
    let total = |version| shard.read(version, &request).ok().map(|found| found.counters[0].total.clone());
    assert_eq!([0, 1, 2].map(total), [Some("0".into()), None, Some("2".into())]);
}

#[test]
fn a_full_outbox_stops_only_the_batches_that_touch_its_shard() {
    let mut sequencer = opened(SMALL);
    let mut commit = |sequence, key| apply(&mut sequencer, packed([adding(sequence, key).encode_to_vec()]))[0];
    let refused = (1..100).find(|sequence| commit(*sequence, "k") == Verdict::Full).unwrap();
    let elsewhere = ["a", "b", "c", "d", "e"].into_iter().find(|key| shard_holding(key) != shard_holding("k")).unwrap();
    assert_eq!(commit(100, elsewhere), Verdict::Done(refused));
}

#[test]
fn a_counter_expires_however_often_it_is_added_to() {
    let mut sequencer = opened(SMALL);
    let window = Expiry { key: "k".into(), counter: true, after_ms: Some(1), keep_existing: true, ..Expiry::default() };
    for sequence in 1..=3 {
        let batch = CommitRequest { expiries: vec![window.clone()], ..adding(sequence, "k") };
        apply(&mut sequencer, packed([batch.encode_to_vec()]));
    }
    let sweep = Command::Sweep(Sweep { version: 1, values: Vec::new(), counters: vec!["k".into()] });
    let versions = [sweep.clone(), sweep].map(|sweep| {
        apply(&mut sequencer, sweep);
        sequencer.log.head.version
    });
    assert_eq!(versions, [4, 4]);
}

#[test]
fn a_flawed_batch_is_refused_alone() {
    let put = |value_bytes| vec![Put { key: "k".into(), value: vec![0; value_bytes].into() }];
    let guards = vec![Guard { key: "k".into(), unchanged_since: 50, counter: false }];
    let mut not_text = adding(1, "k").encode_to_vec();
    not_text.extend([4 << 3 | 2, 1, 0xff]);
    let asking = |sequence, test, count| {
        let conditions = vec![Condition { key: "k".into(), test }; count];
        CommitRequest { conditions, ..adding(sequence, "k") }.encode_to_vec()
    };
    let both_times = Expiry { key: "k".into(), at_unix_ms: 1, after_ms: Some(1), ..Expiry::default() };
    let cases = [
        (vec![0x3a, 0x05, 0x0a], Verdict::Malformed),
        (not_text, Verdict::BadKey),
        (adding(1, "").encode_to_vec(), Verdict::BadKey),
        (adding(1, &"k".repeat(KEY_BYTES + 1)).encode_to_vec(), Verdict::BadKey),
        (adding(0, "k").encode_to_vec(), Verdict::NoId),
        (CommitRequest { puts: put(VALUE_BYTES + 1), ..adding(1, "k") }.encode_to_vec(), Verdict::ValueTooLarge),
        (CommitRequest { guards, ..adding(2, "k") }.encode_to_vec(), Verdict::GuardAhead(0)),
        (
            CommitRequest { puts: put(VALUE_BYTES), ..adding(3, &"k".repeat(KEY_BYTES)) }.encode_to_vec(),
            Verdict::Done(1),
        ),
        (adding(3, "k").encode_to_vec(), Verdict::IdReused),
        (asking(3, None, 1), Verdict::Malformed),
        (asking(3, Some(Test::CounterAtLeast(0)), BATCH_PROBES + 1), Verdict::TooManyProbes),
        (asking(4, Some(Test::CounterAtLeast(0)), BATCH_PROBES), Verdict::Unobserved),
        (adding(5, "k").encode_to_vec(), Verdict::Done(2)),
        (asking(5, Some(Test::CounterAtLeast(0)), 1), Verdict::IdReused),
        (CommitRequest { expiries: vec![both_times], ..adding(6, "k") }.encode_to_vec(), Verdict::Malformed),
    ];
    let (batches, verdicts): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    assert_eq!(apply(&mut opened(Limits::default()), packed(batches)), verdicts);
}

#[test]
fn a_batch_is_the_same_request_in_any_field_order() {
    let deleting = CommitRequest { counter_deletes: vec!["k".into()], ..CommitRequest::default() };
    let whole = CommitRequest { counter_deletes: vec!["k".into()], ..adding(1, "k") };
    let reordered = [adding(1, "k").encode_to_vec(), deleting.encode_to_vec()].concat();
    assert_eq!(apply(&mut opened(SMALL), packed([whole.encode_to_vec(), reordered])), [Verdict::Done(1); 2]);
}

#[test]
fn no_bytes_make_the_reader_panic_or_disagree_with_prost() {
    let mut world = World::new(1);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let at = world.new_batch();
        let mut bytes = world.sent[at].0.encode_to_vec();
        let damaged = world.random.usize(..bytes.len());
        bytes[damaged] = world.random.u8(..);
        let mut batch = Batch::default();
        // prost also checks keys that a later field of the same number replaces.
        if let (Ok(id), Ok(decoded)) = (batch.admit(&bytes), CommitRequest::decode(&*bytes)) {
            assert_eq!(Batch::default().admit(&decoded.encode_to_vec()).unwrap().fingerprint, id.fingerprint);
            assert_eq!((decoded.session, decoded.sequence), (id.session, id.sequence));
            accepted += 1;
        }
    }
    assert!(accepted > 1000);
}

#[test]
fn a_scan_takes_no_part_of_a_value_for_a_write() {
    let mut sequencer = opened(SMALL);
    let lookalike = Put { key: "other".into(), value: adding(1, "k/false").encode_to_vec().into() };
    apply(&mut sequencer, packed([CommitRequest { puts: vec![lookalike], ..adding(1, "k/true") }.encode_to_vec()]));
    let range = ScanRequest { kind: Kind::Both.into(), prefix: "k/".into(), ..ScanRequest::default() };
    let found = Undelivered::of(&sequencer.log).unwrap().scan_point(&range).unwrap().undelivered.unwrap();
    let gain = Counter { key: "k/true".into(), total: "1".into(), exists: true, expires_unix_ms: 0 };
    assert_eq!((found.values, found.counters), (vec![], vec![gain]));
}
