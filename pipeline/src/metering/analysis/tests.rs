//! One partition under random schedules, with the grid, the stream and the baskets as plain collections.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use fastrand::Rng;
use tallygrid_proto::limits::VALUE_BYTES;
use tallygrid_proto::v1::{DictionaryChange, ImportMetersRequest, MeterRow, SeriesStates};

use super::books::{Books, Mark};
use super::pages::{self, Recovery};
use super::rederive::Slice;
use crate::metering::calendar::{Calendar, DAY, HOUR};
use crate::metering::dictionary::{ALL, Dictionary, placement_at, profiles};
use crate::metering::ledger::increments;
use crate::metering::names::hash_meter;
use crate::metering::packer::Packer;
use crate::metering::record::Record;
use crate::metering::row::{Row, RowKind};
use crate::metering::rules::tests::faulty_register;
use crate::metering::rules::{derive, join};
use crate::metering::{Settings, decimal, import, stored};

const ZONE: &str = "Europe/Madrid";
/// Shortly before the clocks go back.
const START: i64 = 1_729_000_000;
const METERS: [&str; 4] = ["a", "b", "c", "d"];
/// In byte order. The dictionary may give the first label to readings that have none.
const SERIES: [&str; 7] = ["a", "a\u{1f}kWh", "a\u{1f}m3", "b", "c", "d", "d\u{1f}kWh"];

type Totals = BTreeMap<String, i128>;

#[derive(Default)]
struct Partition {
    dictionary: Dictionary,
    stream: Vec<Bytes>,
    books: Books,
    slice: Option<Slice>,
    totals: Totals,
    pages: Vec<SeriesStates>,
    committed: Mark,
    replay_offset: u64,
    /// Where it began, the pages before it, and the series that it has yet to save.
    snapshot: Option<(u64, usize, Range<u32>)>,
}

impl Partition {
    fn new(attribution: &str) -> Self {
        let settings = Settings { timezone: Some(ZONE.into()), attribution: Some(attribution.into()), windows: vec![] };
        let mut partition = Self::default();
        partition.dictionary.apply(settings.change(&partition.dictionary).unwrap().unwrap());
        partition.follow_dictionary();
        partition.commit(true);
        partition
    }

    fn append(&mut self, rows: &[(&str, Row)]) {
        let mut packer = Packer::new(self.stream.len() as u32, "");
        rows.iter().for_each(|(meter, row)| packer.push(meter, hash_meter(meter), *row));
        self.stream.extend(packer.finish());
    }

    fn import(&mut self, meter: &str, cells: &[(&str, String)]) {
        let (columns, cells) = cells.iter().map(|(column, cell)| (column.to_string(), cell.clone())).unzip();
        let request =
            ImportMetersRequest { columns, rows: vec![MeterRow { meter: meter.into(), cells }], dry_run: false };
        let (changes, response) = import::changes(&self.dictionary, &Calendar::new(ZONE).unwrap(), request).unwrap();
        assert_eq!(response.refused, []);
        changes.into_iter().for_each(|change| self.dictionary.apply(change));
    }

    fn history(&self, meter: &str, before_offset: u64) -> Vec<Row> {
        let mut history = Vec::new();
        for (offset, bytes) in (0..before_offset).zip(&self.stream) {
            let record = Record::decode(bytes, offset).unwrap();
            history.extend(record.series().filter(|(name, _)| *name == meter).flat_map(|(_, rows)| rows));
        }
        history.sort_by_key(|row: &Row| row.time);
        history
    }

    fn take_record(&mut self) -> bool {
        let Mark { offset, change } = self.books.mark;
        let Some(bytes) = self.stream.get(offset as usize) else { return false };
        let record = Record::decode(bytes, offset).unwrap();
        let strangers = self.books.take(&record);
        let enriched = self.dictionary.enrich(strangers.iter().map(|(name, _)| name), change);
        self.books.admit(strangers, &enriched).unwrap();
        true
    }

    fn follow_dictionary(&mut self) {
        if self.slice.is_none() {
            self.books.change(&self.dictionary.changes_after(self.books.mark.change));
        }
    }

    /// Cuts a slice, or finishes the one that is out.
    fn work_on_slice(&mut self) {
        let Some(slice) = self.slice.take() else {
            self.slice = (self.books.pending() > 0).then(|| self.books.cut_slice());
            return;
        };
        let histories = slice.names().iter().map(|name| self.history(name, slice.mark.offset)).collect();
        let [old, new] =
            [slice.old_change, slice.mark.change].map(|change| self.dictionary.enrich(slice.names(), change));
        let rederived = slice.rederive(histories, old, new);
        self.books.finish_slice(slice, rederived).unwrap();
    }

    fn commit(&mut self, begins_snapshot: bool) {
        for part in self.books.desk.ledger.drain() {
            assert!(stored::encode(&part).len() <= VALUE_BYTES);
            let mut sums: BTreeMap<&str, i128> = BTreeMap::new();
            for (key, delta) in increments(&part) {
                *self.totals.entry(key.into()).or_default() += i128::from(delta);
                let kept_from_the_start = ["all/day/", "all/week/", "all/month/", "all/year/"];
                let kind = kept_from_the_start.into_iter().find(|kind| key["totals/".len()..].starts_with(kind));
                kind.inspect(|kind| *sums.entry(kind).or_default() += i128::from(delta));
            }
            let days = sums.get("all/day/").copied().unwrap_or(0);
            assert!(sums.values().all(|sum| *sum == days), "a part does not add up: {sums:?}");
        }
        if begins_snapshot && self.snapshot.is_none() {
            self.snapshot = Some((self.books.mark.offset, self.pages.len(), self.books.series.places()));
        }
        // One series at a time.
        let share = self.snapshot.as_mut().and_then(|(_, _, places)| places.next());
        self.pages.extend(pages::save(&mut self.books, share.map_or(0..0, |place| place..place + 1)));
        if let Some((offset, old_pages, _)) = self.snapshot.take_if(|(_, _, places)| Range::is_empty(places)) {
            self.pages.drain(..old_pages);
            self.replay_offset = offset;
        }
        self.committed = self.books.mark;
    }

    fn crash(&mut self) {
        let mut recovery = Recovery::default();
        self.pages.iter().for_each(|page| recovery.add_page(page.clone()));
        for offset in self.replay_offset..self.committed.offset {
            recovery.add_record(&Record::decode(&self.stream[offset as usize], offset).unwrap());
        }
        (self.books, self.slice, self.snapshot) = (recovery.finish(self.committed), None, None);
    }

    fn do_anything(&mut self, random: &mut Rng) {
        match random.u32(..20) {
            0 => self.crash(),
            1 => self.slice.take().into_iter().for_each(|_| self.books.abandon_slice()),
            2..=5 => self.commit(random.u32(..6) == 0),
            6..=7 => self.follow_dictionary(),
            8..=13 => self.work_on_slice(),
            _ => _ = self.take_record(),
        }
    }

    fn catch_up(&mut self) -> Totals {
        while self.take_record() {}
        while self.books.pending() > 0 || self.books.mark.change < self.dictionary.change() {
            self.follow_dictionary();
            self.work_on_slice();
        }
        self.commit(false);
        let series = &self.books.series;
        assert!(
            series
                .places()
                .all(|place| series[place].rows as usize == self.history(series.name(place), u64::MAX).len())
        );
        self.totals.retain(|_, total| *total != 0);
        self.totals.clone()
    }

    /// Every total from the histories alone, and without the ledger.
    fn rebuild(&self) -> Totals {
        let (calendar, mut totals) = (Calendar::new(ZONE).unwrap(), Totals::new());
        let enriched = self.dictionary.enrich(SERIES, self.dictionary.change());
        let layout = enriched.layout.as_ref().unwrap();
        let mut histories = SERIES.map(|series| self.history(series, u64::MAX));
        let series = SERIES.into_iter().zip(&mut histories).zip(profiles(&enriched));
        join(series.map(|((name, rows), profile)| (name, rows, profile)));
        for (history, profile) in histories.iter().zip(profiles(&enriched)) {
            let steps = derive(history, profile).steps;
            for (step, window) in steps.iter().flat_map(|step| layout.windows.iter().map(move |window| (step, window)))
            {
                let (mut from, mut time) =
                    (step.start, if layout.attribution == "end" { step.end - 1 } else { step.start });
                while time < step.end {
                    let (kind, placement) = (window.parse().unwrap(), placement_at(profile, time));
                    let moves = profile.placements.iter().map(|later| later.from).filter(|from| *from > time);
                    let until = moves.chain([step.end, calendar.period(kind, time).end]).min().unwrap();
                    let amount = i128::from(step.multiplied(placement.multiplier).unwrap());
                    let by =
                        |time: i64| (amount * i128::from(time - step.start)).div_euclid((step.end - step.start).into());
                    let members =
                        layout.levels.iter().map(String::as_str).zip(placement.members.iter().map(String::as_str));
                    for (level, member) in members.chain([(ALL, ALL)]) {
                        let key = format!(
                            "totals/{level}/{window}/{member}/{}/{}",
                            calendar.label(kind, time),
                            placement.quantity
                        );
                        let key = key.trim_end_matches('/');
                        *totals.entry(key.into()).or_default() += by(until) - by(from);
                        *totals.entry(format!("{key}:seconds")).or_default() += i128::from(until - from);
                    }
                    (from, time) = (until, until);
                }
            }
        }
        totals.retain(|_, total| *total != 0);
        totals
    }
}

/// Three faulty registers and a meter of intervals over a few weeks, in order of time.
fn readings(random: &mut Rng) -> Vec<(&'static str, Row)> {
    let mut readings = Vec::new();
    for meter in METERS {
        let mut time = START;
        for row in faulty_register(random, 0, 25) {
            let seconds = random.i64(1..=30) * HOUR / 2;
            time += seconds;
            let interval = Row { time, seconds: seconds as u32, kind: RowKind::Interval, ..row };
            readings.push((meter, if meter == "d" { interval } else { Row { time, ..row } }));
        }
    }
    readings.sort_by_key(|(_, row)| row.time);
    readings
}

#[test]
fn order_repeats_batch_size_and_crashes_change_no_total() {
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let mut readings = readings(random);
        let mut at_once = Partition::new("spread");
        at_once.append(&readings);
        let expected = at_once.catch_up();
        assert!(expected.len() > 10 && expected == at_once.rebuild(), "seed {seed}");

        for disorder in [0, 4, 200] {
            for _ in 0..disorder {
                let moved = readings.remove(random.usize(..readings.len()));
                (0..random.u32(1..3)).for_each(|_| readings.insert(random.usize(..=readings.len()), moved));
            }
            let mut partition = Partition::new("spread");
            for batch in readings.chunks(random.usize(1..20)) {
                partition.append(batch);
                (0..random.u32(..8)).for_each(|_| partition.do_anything(random));
            }
            assert!(partition.catch_up() == expected, "seed {seed}, disorder {disorder}");
        }
    }
}

#[test]
fn a_sum_far_past_64_bits_is_exact_and_comes_in_parts_that_the_grid_takes() {
    let interval = Row { value: decimal::MAX, seconds: 1, kind: RowKind::Interval, ..Row::default() };
    let mut partition = Partition::new("spread");
    partition.append(&Vec::from_iter((0..20_000).map(|second| ("a", Row { time: START + second, ..interval }))));
    assert_eq!(partition.catch_up()["totals/all/year/all/2024"], 20_000 * i128::from(decimal::MAX));
}

#[test]
fn late_readings_corrections_swaps_and_moves_in_any_order_equal_a_rebuild() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let readings = readings(random);
        let mut partition = Partition::new(if seed % 5 == 0 { "end" } else { "spread" });
        for batch in readings.chunks(random.usize(1..6)) {
            partition.append(&if seed % 2 == 0 { batch.into() } else { labelled_at_random(batch, random) });
            if random.u32(..3) == 0 {
                disturb(&mut partition, readings[random.usize(..readings.len())], random);
            }
            (0..random.u32(..12)).for_each(|_| partition.do_anything(random));
        }
        assert!(partition.catch_up() == partition.rebuild(), "seed {seed}");
    }
}

#[test]
fn readings_with_and_without_the_dictionarys_label_count_once_whenever_it_is_imported() {
    for seed in 0..60 {
        let random = &mut Rng::with_seed(seed);
        let readings = readings(random);
        let declare = |partition: &mut Partition| {
            METERS.into_iter().for_each(|meter| partition.import(meter, &[("quantity", "kWh".into())]))
        };
        let mut unlabelled = Partition::new("spread");
        declare(&mut unlabelled);
        unlabelled.append(&readings);

        let (mut partition, declared_at) = (Partition::new("spread"), random.usize(..readings.len()));
        for (at, reading) in readings.iter().enumerate() {
            if at == declared_at {
                declare(&mut partition);
            }
            for _ in 0..random.u32(1..3) {
                let mut batch = labelled_at_random(&[*reading], random);
                batch[0].0 = batch[0].0.trim_end_matches("\u{1f}m3");
                partition.append(&batch);
                (0..random.u32(..8)).for_each(|_| partition.do_anything(random));
            }
        }
        assert!(partition.catch_up() == unlabelled.catch_up(), "seed {seed}");
    }
}

fn labelled_at_random(readings: &[(&str, Row)], random: &mut Rng) -> Vec<(&'static str, Row)> {
    let series = |meter: &str| Vec::from_iter(SERIES.into_iter().filter(|series| series.starts_with(meter)));
    readings.iter().map(|(meter, row)| (random.choice(series(meter)).unwrap(), *row)).collect()
}

/// Something that happens in a working day, near a reading that may not have arrived yet.
fn disturb(partition: &mut Partition, (meter, near): (&str, Row), random: &mut Rng) {
    let act = |kind, value| (meter, Row { kind, value, ..near });
    let pick = |random: &mut Rng, cells: &[&str]| cells[random.usize(..cells.len())].to_owned();
    let from = Calendar::new(ZONE).unwrap().format_time(near.time + random.i64(-1..=1) * random.i64(0..DAY));
    let from = ("from", pick(random, &["", &from, &from]));
    match random.u32(..13) {
        0 => partition.append(&[(meter, Row { time: near.time - random.i64(1..DAY), ..near })]),
        1 => partition.append(&[act(near.kind, near.value + random.i64(-20..20))]),
        2 => partition.append(&[act(RowKind::Correct, near.value + random.i64(0..2))]),
        3 => partition.append(&[act(RowKind::Void, 0)]),
        4 => partition.append(&[act(RowKind::Accept, near.value)]),
        5 => partition.append(&[act(RowKind::SwapOld, near.value + 3), act(RowKind::SwapNew, random.i64(0..9))]),
        6 => partition.append(&[act(RowKind::VoidLoad, random.i64(0..=partition.stream.len() as i64))]),
        7 | 8 => partition.import(meter, &[("group", pick(random, &["G1", "G2", ""])), from]),
        9 => partition.import(meter, &[("city", pick(random, &["Oslo", "Lima"])), ("multiplier", "2.5".into()), from]),
        10 => partition.import(meter, &[("quantity", pick(random, &["kWh", ""])), from]),
        11 => partition.import(meter, &[(&pick(random, &["net", "resets"]), pick(random, &["true", "false"])), from]),
        _ => partition.dictionary.apply(DictionaryChange { windows: vec!["7h".into()], ..DictionaryChange::default() }),
    }
}
