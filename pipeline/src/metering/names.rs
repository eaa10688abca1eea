//! Users' names: their limits, and how they become series, partitions and parts of keys.

use std::borrow::Cow;

use xxhash_rust::xxh3::xxh3_64;

const METER_BYTES: usize = 512;
/// This and the next two apply to the [`escape`]d name, and together keep every key within the grid's limit.
pub const MEMBER_BYTES: usize = 512;
pub const QUANTITY_BYTES: usize = 255;
pub const LEVEL_BYTES: usize = 128;

/// Joins a meter and a quantity. No name holds it, since it is a control character.
const SEPARATOR: char = '\u{1f}';
const ESCAPES: [(&str, &str); 3] = [("%", "%25"), ("/", "%2F"), (":", "%3A")];

/// Says what is wrong with a meter's id, if anything.
pub fn check_meter(meter: &str) -> Result<(), String> {
    if meter.is_empty() {
        return Err("the meter's id is empty".into());
    }
    check("meter's id", meter, METER_BYTES)
}

/// Says what is wrong with a name that goes into keys, if anything.
pub fn check_label(what: &str, name: &str, limit_bytes: usize) -> Result<(), String> {
    check(what, &escape(name), limit_bytes)
}

fn check(what: &str, name: &str, limit_bytes: usize) -> Result<(), String> {
    if name.len() > limit_bytes {
        Err(format!("the {what} takes {} bytes, over the limit of {limit_bytes}", name.len()))
    } else if has_control(name.as_bytes()) {
        Err(format!("the {what} holds a control character"))
    } else {
        Ok(())
    }
}

fn has_control(name: &[u8]) -> bool {
    // A fold has no early exit, so over a whole chunk it compiles to vector instructions.
    let any = |bytes: &[u8]| bytes.iter().fold(false, |found, byte| found | byte.is_ascii_control());
    match name.last_chunk::<16>() {
        Some(last) => any(last) || name.as_chunks::<16>().0.iter().any(|chunk| any(chunk)),
        None => any(name),
    }
}

/// The name under which a meter's readings of one quantity are streamed and stored.
pub fn series<'a>(meter: &'a str, quantity: &str) -> Cow<'a, str> {
    if quantity.is_empty() { meter.into() } else { format!("{meter}{SEPARATOR}{quantity}").into() }
}

/// The meter and the quantity of a series.
pub fn split_series(series: &str) -> (&str, &str) {
    memchr::memchr(SEPARATOR as u8, series.as_bytes()).map_or((series, ""), |at| (&series[..at], &series[at + 1..]))
}

/// How many of some series, end to end, have a label.
pub fn count_labels(series: &str) -> usize {
    memchr::memchr_iter(SEPARATOR as u8, series.as_bytes()).count()
}

/// The partition of the stream that holds a series. All series of one meter share it.
pub fn partition_of(series: &str, partitions: u32) -> u32 {
    partition_of_hash(hash_meter(split_series(series).0), partitions)
}

pub(crate) fn hash_meter(meter: &str) -> u64 {
    xxh3_64(meter.as_bytes())
}

/// Takes the hash's high bits, so that whatever else is spread by its remainder is spread within each partition too.
pub(crate) fn partition_of_hash(hash: u64, partitions: u32) -> u32 {
    (((hash >> 32) * u64::from(partitions)) >> 32) as u32
}

/// A name as one part of a key.
pub fn escape(name: &str) -> String {
    ESCAPES.iter().fold(name.to_owned(), |name, (plain, escaped)| name.replace(plain, escaped))
}

pub fn unescape(part: &str) -> String {
    if !part.contains('%') {
        return part.into();
    }
    ESCAPES.iter().rev().fold(part.to_owned(), |part, (plain, escaped)| part.replace(escaped, plain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_control_character_is_found_anywhere_in_a_name() {
        for length in 1..50 {
            assert!(check_meter(&"m".repeat(length)).is_ok());
            for at in 0..length {
                assert!(check_meter(&format!("{}\x7f{}", "m".repeat(at), "m".repeat(length - at - 1))).is_err());
            }
        }
    }

    #[test]
    fn escaped_names_hold_no_separator_and_read_back() {
        for name in ["a/b", "a%2Fb", "%25", "Málaga: sur", "%/:"] {
            assert!(!escape(name).contains(['/', ':']));
            assert_eq!(unescape(&escape(name)), name);
        }
    }
}
