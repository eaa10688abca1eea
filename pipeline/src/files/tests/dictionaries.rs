use super::*;

fn dictionary(text: &str, ignored: &[String]) -> anyhow::Result<Vec<String>> {
    let options = options("--timezone Europe/Oslo").text;
    let (input, _file) = input(text, &options)?;
    let file = DictionaryFile::read(input, &options, ignored)?;
    let rows = file.rows.iter().map(|row| format!("{}|{}", row.meter, row.cells.join("|")));
    let refused = file.refused.iter().map(|(line, cause)| format!("line {line}: {cause}"));
    Ok([file.columns.join("|")].into_iter().chain(rows).chain(refused).collect())
}

#[test]
fn a_dictionary_is_read_as_a_spreadsheet_saves_it() {
    let right = ["city|multiplier|net|from", "a|Tromsø|2.5|true|2024-03-24T23:00:00Z", "b||||"];
    for text in [
        "meter,city,multiplier,net,from\na,Tromsø,2.5,true,2024-03-25\nb,,,,\n",
        "Meter;list\r\n\r\nCity ;METER;Multiplier;Net;From;\r\nTromsø;a;2,5;YES;25.03.2024;\r\n;b;;;;\r\n;;;;;\r\n",
        r#"{"meter":"a","city":"Tromsø","multiplier":2.5,"net":true,"from":"2024-03-25"}
           {"meter":"b","city":null}"#,
    ] {
        assert_eq!(dictionary(text, &[]).unwrap(), right, "{text}");
    }
}

#[test]
fn rows_that_cannot_be_trusted_are_left_out() {
    let text = "meter,city,net,street\na,Oslo,,x\na,Oslo,,y\na,Bergen,,\nb,Oslo,perhaps,\nc\nTotal,,,12\n";
    assert_eq!(
        dictionary(text, &["street".into()]).unwrap(),
        [
            "city|net",
            "a|Oslo|",
            "a|Oslo|",
            "line 4: `a` has another row on line 2; a move needs a `from` time",
            "line 5: `perhaps` under `net` is neither true nor false",
            "line 6: the row ends before column 2",
            "line 7: this looks like a row of totals, and not like a meter",
        ]
    );
}

#[test]
fn doubts_about_a_dictionary_are_asked_about() {
    for (text, cause) in [
        ("meter,city,from\na,Oslo,01/02/2024\n", "--time-format"),
        ("meter;rollover\na;100.000\n", "--decimal"),
        ("meter,city,City\na,b,c\n", "both named"),
        ("id,city\na,b\n", "--meter-column"),
    ] {
        let message = dictionary(text, &[]).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn members_that_may_be_one_name_are_pointed_out() {
    let text = "meter,city\na,Oslo\nb,OSLO\nc,Bergen\nd,Bergen.\ne,Bergen\nf,Moss\n";
    let options = options("--timezone UTC").text;
    let (input, _file) = input(text, &options).unwrap();
    let file = DictionaryFile::read(input, &options, &[]).unwrap();
    assert_eq!(file.lookalikes(), [["city", "Bergen", "Bergen."], ["city", "OSLO", "Oslo"]]);
}
