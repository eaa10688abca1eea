//! The sequencer, its runs and the shards together, against a plain map.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use prost::Message;
use tallygrid_proto::limits::{KEY_BYTES, VALUE_BYTES};
use tallygrid_proto::v1::{CommitRequest, Guard, Increment, Kind, Put, ReadRequest, ScanRequest};

use super::runs::{self, Order};
use super::*;
use crate::layout::key_hash;
use crate::raft::tests::{Saver, encoded};
use crate::shard::Shard;
use crate::verdict::only_result;
use crate::wire::{ShardCommand, ShardVersions, Verdicts};

const SHARDS: usize = 3;
const SESSION: u64 = 9;
const KEYS: usize = 12;
const SMALL: Limits = Limits { window_bytes: 2000, outbox_bytes: 6000 };

fn apply(sequencer: &mut Sequencer, command: Command) -> Vec<Verdict> {
    let reply = sequencer.apply(encoded(&SequencerCommand { command: Some(command) })).unwrap();
    Verdicts::decode(reply).unwrap().verdicts.into_iter().map(Verdict::from_code).collect()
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

/// What the grid should hold after some version.
#[derive(Clone, Default)]
struct Model {
    values: BTreeMap<String, Bytes>,
    counters: BTreeMap<String, i128>,
    /// By key, and whether it is the counter.
    written: BTreeMap<(String, bool), u64>,
}

impl Model {
    fn after(&self, batch: &CommitRequest, version: u64) -> Self {
        let mut next = self.clone();
        for key in &batch.deletes {
            next.values.remove(key);
        }
        for key in &batch.counter_deletes {
            next.counters.remove(key);
        }
        next.values.extend(batch.puts.iter().map(|put| (put.key.clone(), put.value.clone())));
        for add in &batch.increments {
            *next.counters.entry(add.key.clone()).or_default() += i128::from(add.delta);
        }
        let values = batch.deletes.iter().chain(batch.puts.iter().map(|put| &put.key)).map(|key| (key.clone(), false));
        let counters = batch.counter_deletes.iter().chain(batch.increments.iter().map(|add| &add.key));
        next.written.extend(values.chain(counters.map(|key| (key.clone(), true))).map(|slot| (slot, version)));
        next
    }

    fn holds(&self, guard: &Guard) -> bool {
        self.written.get(&(guard.key.clone(), guard.counter)).is_none_or(|version| *version <= guard.unchanged_since)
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
            seen: BTreeSet::new(),
        }
    }

    fn apply(&mut self, command: Command) -> Vec<Verdict> {
        let verdicts = apply(&mut self.sequencer, command.clone());
        assert_eq!(apply(&mut self.restored, command), verdicts);
        verdicts
    }

    fn some<T>(&mut self, one_in: usize, make: impl Fn(&mut Rng, String) -> T) -> Vec<T> {
        let count = if self.random.usize(..one_in) == 0 { self.random.usize(1..4) } else { 0 };
        let keys: Vec<String> = (0..count).map(|_| format!("k{}", self.random.usize(..KEYS))).collect();
        keys.into_iter().map(|key| make(&mut self.random, key)).collect()
    }

    fn new_batch(&mut self) -> usize {
        let latest = self.sequencer.log.head.version;
        let batch = CommitRequest {
            session: SESSION,
            sequence: self.sent.len() as u64 + 1,
            guards: self.some(3, |random, key| {
                let age = [random.u64(..4), random.u64(..60)][random.usize(..2)];
                Guard { key, unchanged_since: latest.saturating_sub(age), counter: random.bool() }
            }),
            deletes: self.some(4, |_, key| key),
            counter_deletes: self.some(6, |_, key| key),
            puts: self.some(2, |random, key| Put { key, value: vec![random.u8(..); random.usize(..50)].into() }),
            increments: self
                .some(1, |random, key| Increment { key, delta: [0, 1, i64::MIN, i64::MAX][random.usize(..4)] }),
        };
        self.sent.push((batch, None));
        self.sent.len() - 1
    }

    fn commit(&mut self) {
        let mut chosen = Vec::new();
        for _ in 0..self.random.usize(1..5) {
            let is_repeat = !self.sent.is_empty() && self.random.usize(..4) == 0;
            chosen.push(if is_repeat { self.random.usize(..self.sent.len()) } else { self.new_batch() });
        }
        let floor = self.sequencer.log.head.floor;
        let verdicts = self.apply(packed(chosen.iter().map(|at| self.sent[*at].0.encode_to_vec())));
        assert_eq!(verdicts.len(), chosen.len());
        for (at, verdict) in chosen.into_iter().zip(verdicts) {
            let (batch, recorded) = &mut self.sent[at];
            let model = self.models.last().unwrap();
            let kind = match verdict {
                _ if recorded.is_some() => (*recorded == Some(verdict)).then_some("repeat"),
                Verdict::Done(version) => {
                    assert!(batch.guards.iter().all(|guard| model.holds(guard)));
                    self.models.push(model.after(batch, version));
                    (version == self.models.len() as u64 - 1).then_some("done")
                }
                Verdict::GuardFailed(guard) => (!model.holds(&batch.guards[guard as usize])).then_some("failed"),
                Verdict::GuardTooOld(guard) => (batch.guards[guard as usize].unchanged_since < floor).then_some("old"),
                Verdict::Full => Some("full"),
                _ => None,
            };
            self.seen.insert(kind.unwrap_or_else(|| panic!("{verdict:?} for {batch:?}")));
            *recorded = (verdict != Verdict::Full).then_some(verdict);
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
            assert_eq!(found.values[0].value.as_ref(), model.values.get(&key));
            let total = found.counters[0].exists.then(|| found.counters[0].total.parse().unwrap());
            assert_eq!(total.as_ref(), model.counters.get(&key));
        }
        let mut scanned = BTreeMap::new();
        for shard in &mut self.shards {
            self.seen.extend((shard.version > version).then_some("history"));
            let mut start = Some(String::new());
            while let Some(from) = start {
                let range = ScanRequest { kind: Kind::Value.into(), start: from, limit: 2, ..ScanRequest::default() };
                let page = shard.scan(version, &range).unwrap();
                for row in page.rows.unwrap().values {
                    assert!(scanned.insert(row.key, row.value.unwrap()).is_none());
                }
                start = page.next;
            }
        }
        assert_eq!(scanned, model.values);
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
            match world.random.usize(..10) {
                _ if step % 400 == 399 => world.checkpoint(),
                0..3 => world.commit(),
                3..5 => world.send_runs(),
                5..8 if !are_shards_away => world.arrive(),
                8 => {
                    world.readers.push((world.sequencer.log.head.version, world.sequencer.log.head.last_writes.clone()))
                }
                _ => world.read(),
            }
        }
        assert_eq!(world.restored.digest(), world.sequencer.digest());
        seen.append(&mut world.seen);
    }
    assert_eq!(Vec::from_iter(seen), ["done", "failed", "full", "history", "old", "repeat"]);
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
fn a_flawed_batch_is_refused_alone() {
    let put = |value_bytes| vec![Put { key: "k".into(), value: vec![0; value_bytes].into() }];
    let guards = vec![Guard { key: "k".into(), unchanged_since: 50, counter: false }];
    let mut not_text = adding(1, "k").encode_to_vec();
    not_text.extend([4 << 3 | 2, 1, 0xff]);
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
