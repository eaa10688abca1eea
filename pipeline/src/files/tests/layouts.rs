use std::io::pipe;

use flate2::Compression;
use flate2::write::GzEncoder;
use proptest::prelude::*;

use super::super::split::Cells;
use super::super::table::ROW_BYTES;
use super::*;

const CLEAN: &str = "meter,time,value\nMünster,2024-03-05T01:00:00Z,1000.5\nb,2024-03-05T02:00:00Z,7\n";
const READINGS: [&str; 2] = ["Münster 2024-03-05T01:00:00Z 1000.5", "b 2024-03-05T02:00:00Z 7"];

#[test]
fn every_way_of_saving_a_table_gives_the_same_readings() {
    let (header, rows) = CLEAN.split_once('\n').unwrap();
    let quoted = CLEAN.lines().map(|line| format!("\"{}\"\n", line.replace(',', "\", \""))).collect();
    for text in [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', ",\n"),
        CLEAN.replace('\n', "\n\n , ,\n"),
        CLEAN.replace(',', " ; "),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "|"),
        CLEAN.replace(',', ";").replace("1000.5", "1.000,5"),
        CLEAN.replace("1000.5", "\"1,000.5\""),
        CLEAN.replace('ü', "u\u{308}"),
        CLEAN.replace("b,", "=\"b\","),
        CLEAN.replace("b,", "\"=\"\"b\"\"\","),
        CLEAN.replace("b,", &format!("{header}\nb,")),
        quoted,
        format!("{header}\n,UTC,m3\n{rows}"),
        format!("\u{feff}{CLEAN}"),
        format!("sep=,\nReadings of \"March\n\nMeter,all\n{CLEAN}"),
        format!(" Meter_ID ,TIMESTAMP,Value\u{a0}\n{rows}"),
        "value,note,time,meter\n1000.5,\"two\nlines\",1709600400,Münster\n7,,1709604000000,b".into(),
        r#"{"meter":"M\u00fcnster","time":"2024-03-05T01:00:00Z","value":1.0005e3,"tags":{"a":[1]}}

           {"Value":"7","time":1709604000,"meter":"b"}"#
            .into(),
    ] {
        assert_eq!(read(&text, ""), READINGS, "{text}");
    }
    assert_eq!(read(rows, "--meter-column 1 --time-column 2 --value-column 3"), READINGS);
    assert_eq!(read(CLEAN, "--meter-column 1 --time-column 2 --value-column 3"), READINGS);
}

#[test]
fn packed_and_encoded_text_is_read() {
    let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&utf16, ""), READINGS);
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(&utf16).unwrap();
    let packed = packed.finish().unwrap();
    assert_eq!(read(&packed, ""), READINGS);
    assert_refused(&packed[..packed.len() - 12], "", "");

    let windows = encoding_rs::WINDOWS_1252.encode(CLEAN).0;
    assert_eq!(read(&windows, "--encoding windows-1252"), READINGS);
    assert_refused(&windows, "", "--encoding");
}

#[test]
fn other_formats_are_refused_by_name() {
    assert_refused(b"PK\x03\x04\x14\0\x06\0", "", "workbook");
    assert_refused("100,NEM12,200405011135,MDA1,Ret1\n200,NMI,E1\n", "", "NEM12");
    assert_refused("<?xml version=\"1.0\"?>\n<feed>", "", "Green Button");
    assert_refused("[\n {\"meter\": 1}]", "", "JSON array");
    assert_refused("", "", "empty");
}

#[test]
fn a_missing_column_is_named_beside_those_that_exist() {
    let cause = "there is no column `meter`: the file has `id`, `time`, `value`; give --meter-column";
    assert_refused("Export\n\nid;time;value\na;1709600400;1,5\n", "", cause);
    assert_refused("meter,time,value,Value\n", "", "columns 3 and 4");
}

#[test]
fn a_bad_row_is_told_by_its_line_and_the_rest_load() {
    let text = "meter,time,value,note\r\n\
                a,1709600400,1,\"two\r\nlines\"\r\n\
                b,1709600400,1,5,more\r\n\
                \"c,1709600400,1\r\n\
                d,1709600400,\r\n\
                e,1709600400,n/a,\"x\"\r\n\
                ,1709600400,1\r\n\
                f,2099-01-01T00:00Z,1\r\n\
                g,2024-02-30T00:00Z,1\r\n\
                h\x1b[0m,1709600400,1\r\n\
                i,1709600400\r\n";
    assert_eq!(
        read(text, ""),
        [
            "a 2024-03-05T01:00:00Z 1",
            "line 4: 5 cells, where the table has 4 columns",
            "line 5: a quote is not closed at the end of its cell",
            "empty",
            "line 7: the value `n/a` is not a number",
            "line 8: the meter's id is empty",
            "line 9: the time `2099-01-01T00:00Z` is over a day in the future",
            "line 10: the time `2024-02-30T00:00Z` is no such time",
            "line 11: the meter's id holds a control character",
            "line 12: the row ends before column 3",
        ]
    );
}

#[test]
fn a_line_that_is_not_json_is_one_bad_row() {
    let text = "// export\n{\"meter\":\"m\",\"time\":1709600400,\"value\":null}\n";
    assert_eq!(read(text, ""), ["line 1: not a JSON object (character 1)", "empty"]);
}

#[test]
fn the_first_row_of_a_file_without_a_header_is_not_lost() {
    let flags = "--meter-column 1 --time-column 2 --value-column 3 --timezone UTC --time-format %Y.%j";
    assert_eq!(read("m,2024.065,1\nm,2024.066,2\n", flags), ["m 2024-03-05T00:00:00Z 1", "m 2024-03-06T00:00:00Z 2"]);
}

#[test]
fn an_id_that_a_spreadsheet_has_rounded_is_refused() {
    assert_refused("meter;time;value\n5,41449E+17;1709600400;1\n", "", "rounded by a spreadsheet");
}

#[test]
fn a_line_past_the_limit_is_refused() {
    assert_refused("x".repeat(2 * ROW_BYTES), "", "line 1 is longer than the limit");
    assert_refused(CLEAN.to_owned() + &"x".repeat(2 * ROW_BYTES), "", "line 4 is longer than the limit");
}

#[test]
fn each_value_column_register_and_unit_is_a_quantity() {
    let wide = "time,Import,Gas m3/h\n1709600400,1,2\n";
    assert_eq!(
        read(wide, "--meter house --value-column import --value-column 3"),
        ["house/Import 2024-03-05T01:00:00Z 1 Import", r"house/Gas m3\/h 2024-03-05T01:00:00Z 2 Gas m3/h"]
    );
    let long = "meter,Register,time,value,Unit\nm,Day,1709600400,1,kWh\nm,Night,1709600400,2,KWH.\n";
    assert_eq!(read(long, ""), ["m 2024-03-05T01:00:00Z 1 Day kWh", "m 2024-03-05T01:00:00Z 2 Night kWh"]);
}

#[test]
fn a_slow_pipe_gives_its_rows_while_it_is_still_open() {
    let (from, mut to) = pipe().unwrap();
    to.write_all(CLEAN.as_bytes()).unwrap();
    let mut file = ReadingsFile::survey(Input::pipe(from, None), &options("")).unwrap();
    let (mut to, mut events) = (Some(to), Vec::new());
    file.read(|event| {
        events.extend(show(event));
        if let Some(mut to) = to.take_if(|_| events.len() == 2) {
            to.write_all(b"c,1709600400,3")?;
        }
        Ok(())
    })
    .unwrap();
    assert_eq!(events, [READINGS[0], READINGS[1], "c 2024-03-05T01:00:00Z 3"]);
}

#[test]
fn a_long_pipe_gives_what_a_file_gives() {
    let text = hourly(1000..13_000).replace('\n', "\r\n") + "m,never,1";
    let piped = ReadingsFile::survey(Input::pipe(std::io::Cursor::new(text.clone()), None), &options("")).unwrap();
    let piped = events(piped).unwrap();
    assert!(piped.len() == 12_001 && piped[12_000].starts_with("line 12002:"));
    assert_eq!(piped, read(text, ""));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_row_splits_as_it_was_written_and_never_before_it_is_whole(cells in prop::collection::vec("[a,;\" \n]{0,5}", 2..5)) {
        let mut writer = csv::Writer::from_writer(Vec::new());
        writer.write_record(&cells).unwrap();
        let text = writer.into_inner().unwrap();
        let mut split = Cells::default();
        for end in 0..text.len() {
            prop_assert!(split.split_csv(&text[..end], b',', false).is_none());
        }
        prop_assert_eq!(split.split_csv(&text, b',', false).unwrap().length, text.len());
        prop_assert!(split.row(&text).cells().eq(cells.iter().map(|cell| cell.trim().as_bytes())));
    }

    #[test]
    fn no_text_makes_the_reader_panic(text in "([-0-9:/.,;\"\r\n TZ{}é]|2024-03-05|99999999999999999999|\nm,){0,30}") {
        for text in [format!("meter,time,value\nm,{text}"), text] {
            let options = options("--timezone Europe/Madrid");
            let (input, _file) = input(text, &options.text).unwrap();
            _ = ReadingsFile::survey(input, &options).and_then(events);
        }
    }
}
