//! How one file writes its times and numbers.

use anyhow::{Result, bail};

use super::choice::Fault;
use super::names::shown;
use super::number::{DecimalMark, NumberReader};
use super::time::{TimeFormat, TimeReader, Written};

const WHICH_ORDER: &str = "could have the day or the month first: give --time-format day-first or month-first";
const WHICH_MARK: &str = "could have a decimal mark or a thousands separator: give --decimal point or comma";

/// Until [`Spelling::settle`] it only learns, and fails on whatever could be read in two ways.
pub struct Spelling {
    pub times: TimeReader,
    pub numbers: NumberReader,
    /// The first ambiguous time and the first ambiguous number, each as a message.
    doubts: [Option<String>; 2],
    /// Rows in time order repeat the time of the row before, which then is not read again.
    last_time: (Vec<u8>, Option<Written>),
}

impl Spelling {
    pub fn new(time_format: Option<&TimeFormat>, mark: Option<DecimalMark>) -> Self {
        let (times, numbers) = (TimeReader::new(time_format), NumberReader::new(mark));
        Self { times, numbers, doubts: Default::default(), last_time: Default::default() }
    }

    pub fn time(&mut self, line: u64, text: &[u8]) -> Result<Written, String> {
        if let (last, Some(written)) = &self.last_time
            && last == text
        {
            return Ok(*written);
        }
        let written = self.times.read(text);
        let written = written.map_err(|fault| explain(line, "time", text, fault, WHICH_ORDER, &mut self.doubts[0]))?;
        text.clone_into(&mut self.last_time.0);
        self.last_time.1 = Some(written);
        Ok(written)
    }

    pub fn number(&mut self, line: u64, text: &[u8]) -> Result<i64, String> {
        self.numbers.read(text).map_err(|fault| explain(line, "value", text, fault, WHICH_MARK, &mut self.doubts[1]))
    }

    /// Whether reading on could settle something that is in doubt.
    pub fn is_open(&self) -> bool {
        self.times.order.is_open() || self.numbers.mark.is_open()
    }

    pub fn settle(&mut self, file_reserves_commas: bool) -> Result<()> {
        self.times.order.settle(None);
        self.numbers.settle(file_reserves_commas);
        self.last_time.1 = None;
        for (choice, doubt) in [&self.times.order, &self.numbers.mark].into_iter().zip(&self.doubts) {
            if let (None, Some(doubt)) = (choice.chosen(), doubt) {
                bail!("{doubt}");
            }
        }
        Ok(())
    }
}

fn explain(line: u64, what: &str, text: &[u8], fault: Fault, question: &str, doubt: &mut Option<String>) -> String {
    let cause = |end: &str| format!("the {what} {} {end}", shown(text));
    match fault {
        Fault::Invalid(_) if text.is_empty() => format!("the {what} is empty"),
        Fault::Invalid(end) => cause(end),
        Fault::Ambiguous => {
            doubt.get_or_insert_with(|| format!("line {line}: {}", cause(question)));
            cause(question)
        }
    }
}
