use fastrand::Rng;
use tallygrid_proto::v1::{MeterPlacement, MeterProfile};

use super::*;
use crate::metering::calendar::HOUR;
use crate::metering::decimal::ONE;

fn profile(placement: MeterPlacement) -> MeterProfile {
    MeterProfile { placements: vec![MeterPlacement { from: i64::MIN, multiplier: ONE, ..placement }] }
}

fn plain() -> MeterProfile {
    profile(MeterPlacement::default())
}

fn row(kind: RowKind, hour: i64, value: i64) -> Row {
    Row { time: hour * HOUR, value, kind, ..Row::default() }
}

fn hourly(values: &[i64]) -> Vec<Row> {
    (0..).zip(values).map(|(hour, value)| row(RowKind::Register, hour, *value)).collect()
}

/// The total and the open exceptions, for rows in order of arrival. Each row is a load of its own.
fn outcome(arrivals: &[Row], profile: &MeterProfile) -> (i64, Vec<&'static str>) {
    let mut rows: Vec<Row> = (0..).zip(arrivals).map(|(at, row)| Row { offset: at, load: at as u32, ..*row }).collect();
    rows.sort_by_key(|row| row.time);
    let derived = derive(&rows, profile);
    let open = derived.exceptions(profile).into_iter().filter(|exception| !exception.settled);
    (derived.steps.iter().map(|step| step.amount).sum(), open.map(|exception| exception.verdict.name()).collect())
}

fn then(rows: &[Row], more: &[Row]) -> Vec<Row> {
    [rows, more].concat()
}

#[test]
fn faults_are_set_aside_and_named() {
    for (values, total, exceptions) in [
        (&[50, 0, 51][..], 1, &["zero"][..]),
        (&[300, 18000, 301], 1, &["spike"]),
        (&[500, 502, 40, 41, 509], 9, &["dip", "dip"]),
        (&[5420, 5422, 1, 2, 3, 4], 5, &["fall"]),
        (&[300, 301, 302, 303, 18000], 3, &["leap"]),
        (&[1000, 1002, 1004, 8004, 8006, 8008], 7008, &["high"]),
    ] {
        assert_eq!(outcome(&hourly(values), &plain()), (total, exceptions.to_vec()), "{values:?}");
    }
}

#[test]
fn a_wrap_is_booked_but_a_glitch_across_the_dial_is_not() {
    let dial = profile(MeterPlacement { rollover: 100_000, ..MeterPlacement::default() });
    for (values, total) in [
        (&[99_890, 2034][..], 2144),
        (&[99_990, 0, 10], 20),
        (&[60_000, 59_999, 60_001], 1),
        (&[60_000, 40, 41, 42, 43, 44, 60_001], 1),
        (&[100, 90_000, 101], 1),
        (&[90_000, 20_000, 50_000, 80_000, 10_000], 120_000),
    ] {
        assert_eq!(outcome(&hourly(values), &dial).0, total, "{values:?}");
    }
    let step = derive(&hourly(&[99_900, 300]), &dial).steps[0];
    assert_eq!([0, 450, 1800, 3600].map(|time| step.register_at(time).unwrap()), [99_900, 99_950, 100, 300]);
}

#[test]
fn net_meters_run_backwards_and_resetting_counters_restart() {
    let net = profile(MeterPlacement { net: true, ..MeterPlacement::default() });
    assert_eq!(outcome(&hourly(&[100, 97, 0, 98]), &net), (-2, vec!["zero"]));
    let resets = profile(MeterPlacement { resets: true, ..MeterPlacement::default() });
    assert_eq!(outcome(&hourly(&[5, 9, 0, 3, 2]), &resets), (9, vec![]));
}

#[test]
fn the_value_that_first_appeared_latest_counts_until_an_act_says_otherwise() {
    let reading = |value| row(RowKind::Register, 1, value);
    let corrected = then(&hourly(&[100, 130]), &[reading(120), reading(130)]);
    assert_eq!(outcome(&corrected, &plain()).0, 20);
    assert_eq!(outcome(&then(&corrected, &[row(RowKind::Correct, 1, 130), reading(120)]), &plain()).0, 30);

    let voided = then(&corrected, &[row(RowKind::Void, 1, 0), reading(120)]);
    assert_eq!(outcome(&voided, &plain()).0, 0);
    assert_eq!(outcome(&then(&voided, &[reading(125)]), &plain()).0, 25);
}

#[test]
fn voiding_a_load_brings_back_what_it_replaced_and_can_be_undone() {
    let corrected = then(&hourly(&[100, 130]), &[row(RowKind::Register, 1, 120)]);
    let voided = then(&corrected, &[row(RowKind::VoidLoad, 1, 2)]);
    assert_eq!(outcome(&voided, &plain()).0, 30);
    assert_eq!(outcome(&then(&voided, &[row(RowKind::VoidLoad, 1, 3)]), &plain()).0, 20);
    assert_eq!(outcome(&then(&voided, &[row(RowKind::Register, 1, 120)]), &plain()).0, 20);
}

#[test]
fn acts_settle_exceptions() {
    let fall = [(0, 5420), (1, 5422), (3, 4), (4, 5)].map(|(hour, value)| row(RowKind::Register, hour, value));
    let swap = [row(RowKind::SwapOld, 2, 5425), row(RowKind::SwapNew, 2, 0)];
    assert_eq!(outcome(&then(&fall, &swap), &plain()), (10, vec![]));
    assert_eq!(outcome(&then(&fall, &[row(RowKind::Dismiss, 3, 4)]), &plain()), (3, vec![]));

    let accepted = then(&hourly(&[300, 301, 302, 303, 18000]), &[row(RowKind::Accept, 4, 18000)]);
    assert_eq!(outcome(&accepted, &plain()), (17700, vec![]));
    assert_eq!(outcome(&then(&accepted, &[row(RowKind::Register, 4, 19000)]), &plain()), (3, vec!["leap"]));
}

#[test]
fn intervals_never_count_the_same_time_twice() {
    let interval = |end, hours: u32, value| Row { seconds: hours * 3600, ..row(RowKind::Interval, end, value) };
    let rows = [interval(2, 2, 30), interval(1, 1, 10), interval(2, 1, 20), interval(9, 1, 5)];
    assert_eq!(outcome(&rows, &plain()), (35, vec!["overlap"]));
}

#[test]
fn two_sentinels_do_not_hide_each_other() {
    let value = |hour| if hour == 10 || hour == 14 { 65_535 } else { 1 };
    let day: Vec<Row> =
        (0..24).map(|hour| Row { seconds: 3600, ..row(RowKind::Interval, hour, value(hour)) }).collect();
    assert_eq!(outcome(&day, &plain()).1, ["high", "high"]);
}

#[test]
fn multiplied_steps_add_up_to_the_multiplied_register() {
    let steps = derive(&hourly(&Vec::from_iter(1000..=1100)), &plain()).steps;
    assert_eq!(steps.iter().map(|step| step.multiplied(ONE * 3 / 10).unwrap()).sum::<i64>(), 30);
}

#[test]
fn a_step_that_its_multiplier_makes_too_large_is_an_exception() {
    let mut multiplied = plain();
    multiplied.placements[0].multiplier = 1000 * ONE;
    assert_eq!(outcome(&hourly(&[1, decimal::MAX]), &multiplied).1, ["too-large"]);
}

/// A register with every kind of fault, in order of time.
pub fn faulty_register(random: &mut Rng, start: i64, count: usize) -> Vec<Row> {
    let (mut time, mut level, mut offset) = (start, random.i64(0..3) * random.i64(0..50_000), 0);
    let (fault_in, pace) = (random.u32(3..40), [HOUR, DAY, 12 * DAY][random.usize(..3)]);
    let reading = |_| {
        time += if random.u32(..400) == 0 { SILENCE_SECONDS + random.i64(0..2) } else { random.i64(1..2 * pace) };
        level += random.i64(0..2) * random.i64(0..60);
        let mut value = level + offset;
        match random.u32(..fault_in * 8) {
            0 => value = 0,
            1 => value += random.i64(0..1_000_000_000),
            2 => value = value * 3 + random.i64(0..90_000),
            3 => value -= random.i64(0..100),
            4 => level = random.i64(0..100),
            5 => level += random.i64(0..2_000_000_000),
            6 => offset = random.i64(-level..=0) / 2,
            7 => offset = 0,
            _ => {}
        }
        Row { time, value, ..Row::default() }
    };
    (0..count).map(reading).collect()
}

#[test]
fn the_fast_path_equals_a_full_derivation_after_every_reading() {
    let (mut taken, mut declined) = (0, 0);
    for seed in 0..1200 {
        let random = &mut Rng::with_seed(seed);
        let mut rows = faulty_register(random, 0, 70);
        let any_behaviour = |random: &mut Rng| match random.u32(..6) {
            0 => MeterPlacement { net: true, ..MeterPlacement::default() },
            1 => MeterPlacement { resets: true, ..MeterPlacement::default() },
            2 => MeterPlacement { rollover: 500, ..MeterPlacement::default() },
            _ => MeterPlacement::default(),
        };
        let mut profile = profile(any_behaviour(random));
        if profile.placements[0].rollover > 0 {
            rows.iter_mut().for_each(|row| row.value %= 500);
        }
        if random.u32(..5) == 0 {
            let from = rows[random.usize(..40)].time + random.i64(-1..=1);
            profile.placements.push(MeterPlacement { from, ..any_behaviour(random) });
        }

        let (mut tail, mut steps) = (Tail::Empty, Vec::new());
        for end in 1..=rows.len() {
            let derived = derive(&rows[..end], &profile);
            if let Some(extended) = tail.extended(&rows[end - 1..end], Behaviour::latest(&profile), &mut steps) {
                assert_eq!(steps, derived.steps, "seed {seed}, reading {end}");
                (tail, taken) = (extended, taken + 1);
            } else {
                (tail, steps, declined) = (derived.tail, derived.steps, declined + 1);
            }
        }
    }
    assert!(taken > 3 * declined && declined > 5000, "{taken} readings were taken and {declined} declined");
}

#[test]
fn the_derivation_equals_the_rules_as_stated() {
    for seed in 0..3000 {
        let rows = faulty_register(&mut Rng::with_seed(seed), 0, 80);
        let readings: Vec<Point> = rows.iter().map(Point::from).collect();
        assert_eq!(derive(&rows, &plain()).steps, plainly_derived(&readings), "seed {seed}");
    }
}

/// The rules for a growing register, with no thought for speed.
fn plainly_derived(readings: &[Point]) -> Vec<Step> {
    let lasts = |count: usize, from: Point, to: Point| count > 3 && to.time - from.time > 35 * DAY;
    let mut levels = vec![vec![readings[0]]];
    for (at, &reading) in readings.iter().enumerate().skip(1) {
        let level = levels.last_mut().unwrap();
        let top = level.last().unwrap().value;
        let ahead = (0..).zip(&readings[at..]).take_while(|(count, later)| !lasts(*count, reading, **later));
        let ahead: Vec<i64> = ahead.map(|(_, later)| later.value).collect();
        let below = ahead.iter().take_while(|value| **value < top).filter(|value| **value > 0).count();
        let above = level.iter().filter(|kept| kept.value > reading.value).count();
        let fits = (1..level.len()).contains(&above) && !lasts(above, level[level.len() - above], reading);
        if reading.time - readings[at - 1].time > SILENCE_SECONDS {
            levels.push(vec![reading]);
        } else if reading.value >= top || reading.value > 0 && fits && above <= below {
            level.truncate(level.len() - above);
            level.push(reading);
        } else if reading.value > 0 && !fits && ahead.iter().all(|value| *value < top) {
            levels.push(vec![reading]);
        }
    }

    let pairs = levels.iter().flat_map(|level| level.windows(2));
    let mut steps: Vec<Step> =
        pairs.map(|pair| Step::between(pair[0], pair[1], pair[1].value - pair[0].value)).collect();
    let rises: Vec<Step> = steps.iter().filter(|step| step.amount > 0).copied().collect();
    let rate = |step: &Step| step.amount as f64 / (step.end - step.start) as f64;
    for (at, rise) in rises.iter().enumerate() {
        let (before, after) = rise.register.unwrap();
        let growth = if at == 0 || at == rises.len() - 1 { 2 } else { 500 };
        let nearby = rises.iter().enumerate().filter(|(other, _)| (1..=24).contains(&other.abs_diff(at)));
        let usual: Vec<f64> = nearby.map(|(_, step)| rate(step)).collect();
        if after > growth * before && usual.len() >= 3 && usual.iter().all(|usual| rate(rise) > 1000.0 * usual) {
            steps.retain(|step| step != rise);
        }
    }
    steps
}
