use super::*;

const MADRID: &str = "--timezone Europe/Madrid";

fn table(times_and_values: &[(&str, &str)]) -> String {
    let rows = times_and_values.iter().map(|(time, value)| format!("m;{time};{value}\n"));
    std::iter::once("meter;time;value\n".to_owned()).chain(rows).collect()
}

fn at_times(times: &[&str]) -> String {
    table(&times.iter().map(|&time| (time, "1")).collect::<Vec<_>>())
}

#[test]
fn one_instant_is_read_in_all_its_spellings() {
    for time in [
        "2024-03-25T12:30:00Z",
        "2024-03-25 12:30:00.250 UTC",
        "2024-03-25T18:00+05:30",
        "2024-03-25T07:30:00-0500",
        "2024-03-25 13:30:00+01",
        "2024-03-25T13:30:00+01:00[Europe/Madrid]",
        "2024/3/25 13:30",
        "20240325T133000",
        "202403251330",
        "25.03.2024, 13.30",
        "3/25/2024 1:30:00 PM",
        "25-Mar-2024 13:30",
        "March 25, 2024 13:30",
        "1711369800",
        "1711369800.5",
        "1711369800000",
        "1711369800000000000",
    ] {
        assert_eq!(read(at_times(&[time]), MADRID), ["m 2024-03-25T12:30:00Z 1"], "{time}");
    }
    assert_eq!(
        read(at_times(&["45376,520833"]), "--timezone UTC --time-format spreadsheet"),
        ["m 2024-03-25T12:30:00Z 1"]
    );
    assert_eq!(read(at_times(&["2024-03-25 07:30"]), "--timezone -05:00"), ["m 2024-03-25T12:30:00Z 1"]);
    let pattern = "--timezone UTC --time-format %y.%j~%Hh%M";
    assert_eq!(read(at_times(&["24.085 12h30"]), pattern), ["m 2024-03-25T12:30:00Z 1"]);
    assert_eq!(read("meter,Date,Time,value\nm,2024-03-24,24:00,1", MADRID), ["m 2024-03-24T23:00:00Z 1"]);
}

#[test]
fn what_only_looks_like_a_time_is_refused() {
    for time in ["45376.52", "2024-03-25 7", "2024-03-25 00:00-00:15", "2024-03-25 12:30 CET", "2024-03", "24/03/25"] {
        assert_refused(at_times(&[time]), MADRID, "--time-format");
    }
    assert_refused(at_times(&["2024-03-31 02:30"]), MADRID, "the clocks skip it");
    assert_refused(
        at_times(&["2024-03-05T01:00Z", "2024-03-05 02:00"]),
        "",
        "line 3: the time `2024-03-05 02:00` is a local",
    );
}

#[test]
fn any_row_of_the_file_settles_day_and_month() {
    let mut times = vec!["01/02/2024"; 25_000];
    assert_refused(at_times(&times), MADRID, "line 2: the time `01/02/2024` could have the day or the month first");
    assert_eq!(read(at_times(&times[..1]), "--timezone UTC --time-format month-first"), ["m 2024-01-02T00:00:00Z 1"]);
    times.push("13/02/2024");
    assert_eq!(read(at_times(&times), "--timezone UTC")[0], "m 2024-02-01T00:00:00Z 1");
    assert_refused(at_times(&["01/02/2024", "13/02/2024", "02/13/2024"]), MADRID, "--time-format");
}

#[test]
fn any_number_of_the_file_settles_the_decimal_mark() {
    let file = |other| table(&[("1709600400", "1.234"), ("1709604000", other)]);
    for (other, first) in [("0.234", "1.234"), ("1234.567", "1.234"), ("1 234,5", "1234"), ("1.234.567", "1234")] {
        assert_eq!(read(file(other), "")[0], format!("m 2024-03-05T01:00:00Z {first}"), "{other}");
    }
    assert_refused(file("999"), "", "line 2: the value `1.234` could have a decimal mark or a thousands separator");
    assert_eq!(read(file("999"), "--decimal comma")[0], "m 2024-03-05T01:00:00Z 1234");
    assert_eq!(read(file("12,34"), "--decimal point")[1], "line 3: the value `12,34` is not a number");
    assert_eq!(read(hourly(["1.234"]), ""), ["m 2024-03-05T00:00:00Z 1.234"]);
    assert_refused(hourly(["\"1,234\""]), "", "--decimal");
}

#[test]
fn the_repeated_hour_is_resolved_in_any_order_that_files_write_it() {
    let rows = [("01:30", 0), ("02:00", 1), ("02:30", 2), ("02:00", 3), ("02:30", 4), ("03:00", 5)];
    let right = read(table(&[]) + &rows.map(|(_, n)| format!("m;{};{n}\n", 1_729_985_400 + n * 1800)).concat(), "");
    for order in [
        &[0, 1, 2, 3, 4, 5][..],
        &[0, 1, 3, 2, 4, 5],
        &[5, 4, 3, 2, 1, 0],
        &[5, 4, 2, 3, 1, 0],
        &[0, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 5],
    ] {
        let text: String = order.iter().map(|&n| format!("m;2024-10-27 {};{n}\n", rows[n].0)).collect();
        let expected: Vec<_> = order.iter().map(|&n| right[n].clone()).collect();
        assert_eq!(read(table(&[]) + &text, MADRID), expected, "{order:?}");
    }
    let uneven =
        read(at_times(&["2024-10-27 02:10", "2024-10-27 02:50", "2024-10-27 02:05", "2024-10-27 02:55"]), MADRID);
    assert_eq!(uneven.iter().map(|row| &row[13..18]).collect::<Vec<_>>(), ["00:10", "00:50", "01:05", "01:55"]);
}

#[test]
fn intervals_that_end_in_the_repeated_hour_neither_overlap_nor_leave_a_gap() {
    for (minutes, ends) in [
        (60, "01:00 02:00 02:00 03:00 04:00"),
        (60, "01:00 02:00 03:00 03:00 04:00"),
        (30, "01:30 02:00 02:30 02:00 02:30 03:00 03:30"),
        (30, "01:30 02:00 02:30 03:00 02:30 03:00 03:30"),
        (30, "01:30 02:00 02:00 02:30 02:30 03:00 03:30"),
        (30, "01:30 02:00 02:30 02:30 03:00 03:00 03:30"),
    ] {
        let mut times: Vec<String> = ends.split(' ').map(|end| format!("2024-10-27 {end}")).collect();
        let first = 1_729_987_200 - minutes * 60;
        let end = |n| Timestamp::from_second(first + n * minutes * 60).unwrap();
        let right: Vec<_> = (0..times.len() as i64).map(|n| format!("m {} -{}s 1", end(n), minutes * 60)).collect();
        for _direction in 0..2 {
            let file = at_times(&times.iter().map(String::as_str).collect::<Vec<_>>());
            let mut got = read(file, &format!("{MADRID} --kind interval --stamp end"));
            got.sort();
            assert_eq!(got, right, "{times:?}");
            times.reverse();
        }
    }
    let alone = read(at_times(&["2024-10-27 03:00"]), &format!("{MADRID} --kind interval --stamp end --interval 1h"));
    assert_eq!(alone, ["m 2024-10-27T02:00:00Z -3600s 1"]);
}

#[test]
fn an_empty_value_takes_its_turn_in_the_repeated_hour() {
    let file = table(&[("2024-10-27 02:00", ""), ("2024-10-27 02:00", "5")]);
    assert_eq!(read(file, MADRID), ["empty", "m 2024-10-27T01:00:00Z 5"]);
}

#[test]
fn an_interval_gets_its_ends_from_its_stamp_and_length() {
    let flags = |more| format!("{MADRID} --kind interval {more}");
    let halves = at_times(&["2024-03-31 01:30", "2024-03-31 02:00", "2024-03-31 03:30"]);
    assert_eq!(read(&halves, &flags("--stamp end"))[1], "m 2024-03-31T01:00:00Z -1800s 1");
    assert_eq!(read(&halves, &flags("--stamp start --interval 10m"))[0], "m 2024-03-31T00:40:00Z -600s 1");
    assert_refused(&halves, &flags(""), "--stamp");

    let days = at_times(&["2024-03-30", "2024-03-31", "2024-04-01"]);
    assert_eq!(read(days, &flags("--stamp start"))[1], "m 2024-03-31T22:00:00Z -82800s 1");
    let months = at_times(&["2024-01-01", "2024-02-01", "2024-03-01"]);
    assert_eq!(read(months, &flags("--stamp end"))[2], format!("m 2024-02-29T23:00:00Z -{}s 1", 29 * 86_400));
    assert_refused(at_times(&["2024-01-01"]), &flags("--stamp end"), "--interval");

    let with_ends = "meter,time,until,value\nm,2024-10-27 02:45,2024-10-27 02:00,1\n";
    assert_eq!(read(with_ends, &flags("--end-column until")), ["m 2024-10-27T01:00:00Z -900s 1"]);
}

#[test]
fn meters_with_different_intervals_are_not_given_one_length() {
    let quarters: String = (0..20).map(|n| format!("q,{},1\n", 1_709_596_800 + n * 900)).collect();
    assert_refused(hourly([1; 10]) + &quarters, "--kind power --stamp end", "every 15m and others every 1h");
}
