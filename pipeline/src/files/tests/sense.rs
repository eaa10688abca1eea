use super::*;

const AS_INTERVALS: &str = "--kind interval --stamp start";
const A_DAY: [f64; 12] = [0.2, 0.1, 0.0, 0.3, 0.9, 0.4, 0.5, 0.3, 0.8, 1.2, 0.6, 0.2];

fn newest_first(file: &str) -> String {
    let (header, rows) = file.split_once('\n').unwrap();
    [header].into_iter().chain(rows.lines().rev()).collect::<Vec<_>>().join("\n")
}

#[test]
fn intervals_are_not_taken_for_a_register() {
    assert_refused(hourly(A_DAY), "", "--kind interval");
    assert_refused(newest_first(&hourly(A_DAY)), "", "--kind interval");
    assert_eq!(read(hourly(A_DAY), AS_INTERVALS).len(), 12);
    assert_eq!(read(hourly(A_DAY), "--force").len(), 12);
}

#[test]
fn a_register_is_not_taken_for_intervals() {
    assert_refused(hourly(5000..5004), AS_INTERVALS, "--kind register");
    assert_refused(newest_first(&hourly(0..48)), AS_INTERVALS, "--kind register");
    assert_eq!(read(hourly([1, 2, 4, 8]), AS_INTERVALS).len(), 4);
}

#[test]
fn a_register_with_glitches_or_one_that_runs_backwards_is_still_a_register() {
    assert_eq!(read(hourly([500, 0, 501, 0, 502, 40, 503, 0, 9000, 504, 0, 505]), "").len(), 12);
    assert_eq!(read(hourly([9000, 8998, 9001, 8999, 9002, 9000, 9003, 9001, 9004, 9002]), "").len(), 10);
}

#[test]
fn a_register_that_is_declared_to_fall_may_do_so() {
    let survey = |declared: &'static str| {
        let mut options = options("");
        options.may_fall = Some(std::sync::Arc::new(move |_| Ok([declared.to_owned()].into())));
        ReadingsFile::survey(Input::pipe(std::io::Cursor::new(hourly(A_DAY)), None), &options)
    };
    assert!(survey("m").is_ok() && survey("other").is_err());
}

#[test]
fn a_file_that_lacks_a_key_column_is_refused_and_a_correction_is_not() {
    let rows = |tariff, base| (0..50).map(move |n| format!("m,{},{},{tariff}\n", 1_709_596_800 + n * 60, base + n));
    let file = |second| {
        "meter,time,value,tariff\n".to_owned() + &rows("a", 100).chain(rows("b", 900).take(second)).collect::<String>()
    };
    assert_refused(file(50), "", "as on lines 2 and 52");
    assert_refused(file(50), "", "`tariff`");
    assert_eq!(read(file(50), "--meter-column meter --meter-column tariff")[50], "m/b 2024-03-05T00:00:00Z 900");
    assert_eq!(read(file(5), "").len(), 55);
}

#[test]
fn conflicts_that_begin_after_the_survey_stop_the_load() {
    let rows = |base| (0..110_000).map(move |n| format!("m,{},{}\n", 1_609_596_800 + n, base + n));
    let text = hourly([0; 0]) + &rows(0).chain(rows(5)).collect::<String>();
    let (input, _file) = input(text, &TextOptions::default()).unwrap();
    let mut file = ReadingsFile::survey(input, &options("")).unwrap();
    assert!(file.read(|_| Ok(())).unwrap_err().to_string().contains("--meter-column"));
}
