//! Whole files in, readings or messages out.

mod dictionaries;
mod layouts;
mod sense;
mod spellings;

use std::io::Write;

use clap::Parser;
use jiff::Timestamp;

use super::*;
use crate::metering::decimal;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: ReadingOptions,
}

/// Flags are separated by spaces, and `~` stands for a space within one.
fn options(flags: &str) -> ReadingOptions {
    Flags::parse_from(["ingest"].into_iter().chain(flags.split_whitespace()).map(|flag| flag.replace('~', " "))).options
}

fn input(bytes: impl AsRef<[u8]>, options: &TextOptions) -> anyhow::Result<(Input, tempfile::NamedTempFile)> {
    let mut file = tempfile::NamedTempFile::new()?;
    file.write_all(bytes.as_ref())?;
    Ok((Input::open(file.path(), options.encoding)?, file))
}

fn show(event: Event) -> Option<String> {
    match event {
        Event::Reading(Reading { meter, quantity, time, seconds, millionths, .. }) => {
            let length = if *seconds > 0 { format!(" -{seconds}s") } else { String::new() };
            let (time, value) = (Timestamp::from_second(*time).unwrap(), decimal::format(*millionths));
            Some(format!("{meter} {time}{length} {value} {quantity}").trim_end().into())
        }
        Event::Empty => Some("empty".into()),
        Event::Refused(line, cause) => Some(format!("line {line}: {cause}")),
        Event::Pause(_) => None,
    }
}

fn events(mut file: ReadingsFile) -> anyhow::Result<Vec<String>> {
    let mut events = Vec::new();
    file.read(|event| {
        events.extend(show(event));
        Ok(())
    })?;
    Ok(events)
}

#[track_caller]
fn read(bytes: impl AsRef<[u8]>, flags: &str) -> Vec<String> {
    let options = options(flags);
    let (input, _file) = input(bytes, &options.text).unwrap();
    events(ReadingsFile::survey(input, &options).unwrap()).unwrap()
}

/// Asserts that the file is refused before any of it is given out, with a message that holds `cause`.
#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, flags: &str, cause: &str) {
    let options = options(flags);
    let survey = input(bytes, &options.text).and_then(|(input, _file)| ReadingsFile::survey(input, &options));
    let message = format!("{:#}", survey.err().expect("the file is refused"));
    assert!(message.contains(cause), "{message}");
}

/// A file of one meter with these values, one an hour.
fn hourly(values: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let rows = (0..).zip(values).map(|(hour, value)| format!("m,{},{value}\n", 1_709_596_800 + hour * 3600));
    std::iter::once("meter,time,value\n".to_owned()).chain(rows).collect()
}
