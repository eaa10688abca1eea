//! Numbers as files write them: with a decimal point or a decimal comma, and perhaps with thousands set apart.

use std::str::FromStr;

use super::choice::{Choice, Fault};
use crate::metering::decimal::{self, DecimalError};

const MALFORMED: Fault = Fault::Invalid("is not a number");
/// What may stand between thousands, whichever the decimal mark.
const GAPS: [char; 5] = [' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// What `--decimal` says.
#[derive(Debug, Clone, Copy)]
pub enum DecimalMark {
    Point,
    Comma,
}

impl FromStr for DecimalMark {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "point" | "." => Ok(Self::Point),
            "comma" | "," => Ok(Self::Comma),
            _ => Err("expected point or comma"),
        }
    }
}

pub struct NumberReader {
    pub mark: Choice,
    /// Whether any number has had a comma in it.
    saw_comma: bool,
    plain: String,
}

impl NumberReader {
    pub fn new(mark: Option<DecimalMark>) -> Self {
        Self { mark: Choice::given(mark.map(|mark| mark as usize)), saw_comma: false, plain: String::new() }
    }

    /// The number in millionths.
    pub fn read(&mut self, text: &[u8]) -> Result<i64, Fault> {
        self.mark.read(|mark| {
            let is_point = mark == DecimalMark::Point as usize;
            if is_point && let Ok(value) = decimal::parse(text) {
                return Ok(value);
            }
            let text = str::from_utf8(text).map_err(|_| MALFORMED)?;
            let (mark, other) = if is_point { ('.', ',') } else { (',', '.') };
            write_plain(text, mark, other, &mut self.plain).ok_or(MALFORMED)?;
            match decimal::parse(self.plain.as_bytes()) {
                Ok(value) => {
                    self.saw_comma |= text.contains(',');
                    Ok(value)
                }
                Err(DecimalError::Malformed) => Err(MALFORMED),
                Err(DecimalError::TooLarge) => Err(Fault::Invalid("is too large")),
            }
        })
    }

    /// Ends the survey. In a file whose syntax uses commas, `1.234` has a decimal point unless a number says otherwise.
    pub fn settle(&mut self, file_reserves_commas: bool) {
        self.mark.settle((file_reserves_commas && !self.saw_comma).then_some(DecimalMark::Point as usize));
    }

    pub fn describe(&self) -> Option<&'static str> {
        self.mark.chosen().map(|mark| if mark == DecimalMark::Point as usize { "point" } else { "comma" })
    }
}

/// Rewrites a number with a point for its `mark`, and without separators of thousands, which must be in their places.
fn write_plain(text: &str, mark: char, other: char, plain: &mut String) -> Option<()> {
    plain.clear();
    let unsigned = text.strip_prefix(['-', '−']).inspect(|_| plain.push('-')).unwrap_or(text);
    let (whole, fraction) = unsigned.split_once(mark).map_or((unsigned, None), |(whole, rest)| (whole, Some(rest)));
    let mut groups = whole.split(|c| c == other || GAPS.contains(&c));
    let first = groups.next()?;
    plain.push_str(first);
    let has_digits = |group: &str, counts: &[usize]| {
        counts.contains(&group.len()) && group.bytes().all(|byte| byte.is_ascii_digit())
    };
    for group in groups {
        (has_digits(first, &[1, 2, 3]) && !first.starts_with('0') && has_digits(group, &[3])).then_some(())?;
        plain.push_str(group);
    }
    plain.extend(fraction.into_iter().flat_map(|fraction| [".", fraction]));
    Some(())
}
