//! A file of readings. Its start is surveyed first, so that a file that would be misread is refused before anything is
//! stored.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use super::columns::{Columns, title};
use super::input::Input;
use super::interval::Length;
use super::names::{NOT_UTF8, shown};
use super::options::{Kind, ReadingOptions, Stamp};
use super::rows::{Event, RowReader};
use super::sense::{Conflicts, Moves, Trend};
use super::table::{Step, Table};
use super::zone::{NO_ZONE, RepeatedHours};

/// The survey of a file's spelling reads this many rows, and goes on while something is in doubt.
const SPELLING_ROWS: u64 = 20_000;
/// The survey of its sense reads this many, and goes on until enough of them have followed another of their meter.
const SENSE_ROWS: u64 = 100_000;
const SENSE_PAIRS: u64 = 1000;
/// Times from which the length of an interval is detected.
const INTERVAL_SAMPLE: usize = 2_000_000;
/// A pipe is surveyed while it gives this many bytes a millisecond, after some grace, and up to a limit.
const PIPE_GRACE: Duration = Duration::from_millis(250);
const PIPE_BYTES_A_MILLISECOND: usize = 500;
const PIPE_SURVEY_BYTES: usize = 64 << 20;

pub struct ReadingsFile {
    table: Table,
    rows: RowReader,
    options: ReadingOptions,
    trend: Trend,
    conflicts: Conflicts,
    /// The last line that the checks have seen.
    checked_line: u64,
    first_row_at: Option<Instant>,
}

impl ReadingsFile {
    pub fn survey(input: Input, options: &ReadingOptions) -> Result<Self> {
        options.check()?;
        let table = Table::open(input, &Columns::wanted(options))?;
        let rows = RowReader::new(Columns::find(&table, options)?, options);
        let (trend, conflicts) = Default::default();
        let mut file =
            Self { table, rows, options: options.clone(), trend, conflicts, checked_line: 0, first_row_at: None };
        file.survey_spelling()?;
        file.survey_sense()?;
        Ok(file)
    }

    pub fn input(&self) -> &Input {
        self.table.input()
    }

    pub fn kind(&self) -> Kind {
        self.options.kind
    }

    /// Whether a pipe's survey must end, for its rows to show up promptly and to fit in memory.
    fn must_hurry(&self) -> bool {
        let (Some(held), Some(started)) = (self.input().held_bytes(), self.first_row_at) else { return false };
        let earned = Duration::from_millis((held / PIPE_BYTES_A_MILLISECOND) as u64);
        self.input().is_replayed() && (held > PIPE_SURVEY_BYTES || started.elapsed() > PIPE_GRACE + earned)
    }

    fn survey_spelling(&mut self) -> Result<()> {
        let mut rows = 0;
        while rows < SPELLING_ROWS || self.rows.spelling.is_open() {
            match self.table.step()? {
                Step::Row(line, row) => self.rows.learn(line, row),
                Step::Bad(..) => {}
                Step::End => break,
                Step::Pause => match self.must_hurry() {
                    true => break,
                    false => continue,
                },
            }
            self.first_row_at.get_or_insert_with(Instant::now);
            rows += 1;
        }
        self.rows.spelling.settle(self.table.reserves_commas())
    }

    fn survey_sense(&mut self) -> Result<()> {
        self.restart(false)?;
        (self.trend, self.conflicts) = Default::default();
        let detects_length = self.options.stamp.is_some() && self.rows.length.is_none();
        let (mut times, mut id) = (Vec::new(), String::new());
        let (mut rows, mut good, mut first_refusal) = (0, 0, None);
        let is_whole_file = loop {
            let mut take = |event: Event| match event {
                Event::Reading(reading) => {
                    good += 1;
                    self.checked_line = reading.line;
                    self.trend.add(reading);
                    self.conflicts.add(reading);
                    if detects_length && times.len() < INTERVAL_SAMPLE {
                        times.push((reading.series(), reading.time));
                    }
                }
                Event::Refused(line, cause) if first_refusal.is_none() || needs_a_flag(&cause) => {
                    first_refusal = Some((line, cause))
                }
                Event::Empty => good += 1,
                _ => {}
            };
            match self.table.step()? {
                Step::Row(line, row) => self.rows.read(line, row, &mut id, &mut take),
                Step::Bad(line, cause) => take(Event::Refused(line, cause)),
                Step::End => break true,
                Step::Pause => {
                    let is_enough = good == 0 || self.trend.forwards + self.trend.backwards >= SENSE_PAIRS;
                    if rows >= SENSE_ROWS && is_enough || rows > 0 && self.must_hurry() {
                        break false;
                    }
                    continue;
                }
            }
            rows += 1;
            if let Some((line, cause)) = first_refusal.as_ref().filter(|(_, cause)| needs_a_flag(cause)) {
                bail!("line {line}: {cause}");
            }
        };
        if let Some((line, cause)) = first_refusal {
            ensure!(good > 0 || !is_whole_file && rows < SENSE_ROWS, "no row can be read; line {line}: {cause}");
        }
        if self.trend.backwards > self.trend.forwards && !self.rows.repeated_hours.newest_first {
            // The repeated hour was read the wrong way round.
            self.rows.repeated_hours.newest_first = true;
            return self.survey_sense();
        }
        self.check(is_whole_file)?;
        if detects_length && !(times.is_empty() && is_whole_file) {
            self.rows.length = Some(Length::detect(times)?);
        }
        Ok(())
    }

    fn restart(&mut self, last: bool) -> Result<()> {
        self.rows.repeated_hours = RepeatedHours::new(self.rows.repeated_hours.newest_first);
        self.rows.set_now(Timestamp::now());
        self.table.rewind(last)
    }

    fn check(&mut self, is_whole_file: bool) -> Result<()> {
        if self.options.force {
            return Ok(());
        }
        if let Some((one, other)) = self.conflicts.as_a_rule() {
            let unused = self.titles(&self.rows.columns.unused(&self.table));
            let hint = if unused.is_empty() { unused } else { format!(" (not used so far: {unused})") };
            bail!(
                "a meter has several values for one time as a rule, as on lines {one} and {other}: name the column \
                 that tells them apart with a further --meter-column or --time-column{hint}, or give --force if \
                 they are corrections"
            );
        }
        let quantities = self.rows.quantities();
        if let (Kind::Register, Some(may_fall)) = (self.options.kind, &self.options.may_fall)
            && self.trend.moves(quantities.len()).iter().any(Moves::look_like_intervals)
        {
            self.trend.excuse(&**may_fall)?;
        }
        for (moves, quantity) in self.trend.moves(quantities.len()).iter().zip(quantities) {
            let values =
                if quantity.is_empty() { "the values".into() } else { format!("the values of {}", shown(quantity)) };
            let seen = format!("{values} rise {} times and fall {} times", moves.rises, moves.falls);
            match self.options.kind {
                Kind::Register => ensure!(
                    !moves.look_like_intervals(),
                    "{seen}, like amounts per interval and unlike a register: give --kind interval (or power) with \
                     --stamp start or end, declare `resets` or `net` in the dictionary, or give --force"
                ),
                Kind::Interval | Kind::Power => ensure!(
                    !moves.look_like_a_register(is_whole_file),
                    "{seen}, like a register and unlike amounts per interval: give --kind register, or --force"
                ),
            }
        }
        Ok(())
    }

    /// Gives every row's events, in order. The checks go on past the surveyed start, and can still stop the load.
    pub fn read(&mut self, mut take: impl FnMut(Event) -> Result<()>) -> Result<()> {
        self.restart(true)?;
        let (mut id, mut failure) = (String::new(), None);
        let (mut unchecked, mut next_check) = (0, 1);
        loop {
            let mut emit = |event: Event| {
                if let Event::Reading(reading) = event
                    && reading.line > self.checked_line
                {
                    unchecked += 1;
                    self.trend.add(reading);
                    self.conflicts.add(reading);
                }
                if let Err(error) = take(event) {
                    failure = Some(error);
                }
            };
            match self.table.step()? {
                Step::Row(line, row) => self.rows.read(line, row, &mut id, &mut emit),
                Step::Bad(line, cause) => emit(Event::Refused(line, cause)),
                Step::Pause => {
                    emit(Event::Pause(self.table.input().progress().0));
                    self.rows.set_now(Timestamp::now());
                    // Less and less often, since a check costs as much as thousands of rows.
                    if unchecked >= next_check {
                        (unchecked, next_check) = (0, next_check + next_check / 4 + 1);
                        self.check(false)?;
                    }
                }
                Step::End => return self.check(false),
            }
            if let Some(error) = failure {
                return Err(error);
            }
        }
    }

    /// How the file was understood, as pairs of a topic and a finding.
    pub fn describe(&self) -> Vec<(&'static str, String)> {
        let (rows, columns) = (&self.rows, &self.rows.columns);
        let values: Vec<usize> = columns.values.iter().map(|&(column, _)| column).collect();
        let zone = rows
            .clock
            .as_ref()
            .filter(|_| rows.saw_local_time)
            .map(|clock| clock.zone.iana_name().unwrap_or("a fixed offset"));
        let what = match self.options.kind {
            Kind::Register => "the state of a register",
            Kind::Interval => "the amount used",
            Kind::Power => "the mean power",
        };
        let when = match (rows.length, self.options.stamp) {
            (Some(length), Some(Stamp::Start)) => format!(" in the {length} from its time"),
            (Some(length), _) => format!(" in the {length} up to its time"),
            (None, _) => String::new(),
        };
        let mut findings = vec![
            ("format", self.table.describe()),
            ("meter", columns.fixed_meter.clone().unwrap_or_else(|| self.titles(&columns.meter))),
            ("time", self.titles(&columns.time)),
            ("end", self.titles(&columns.end)),
            ("dates", rows.spelling.times.describe().unwrap_or_default().into()),
            ("zone", zone.unwrap_or_default().into()),
            ("order", if rows.repeated_hours.newest_first { "newest first" } else { "" }.into()),
            ("value", self.titles(&values)),
            ("decimal", rows.spelling.numbers.describe().unwrap_or_default().into()),
            ("kind", format!("a value is {what}{when}")),
            ("quantity", rows.quantities().join(", ")),
            ("ignored", self.titles(&columns.unused(&self.table))),
        ];
        findings.retain(|(_, finding)| !finding.is_empty());
        findings
    }

    fn titles(&self, columns: &[usize]) -> String {
        columns.iter().map(|&column| shown(title(&self.table, column))).collect::<Vec<_>>().join(", ")
    }
}

/// Whether what is wrong with a row is wrong with the whole file, which then is better not loaded in part.
pub fn needs_a_flag(cause: &str) -> bool {
    cause.ends_with(NO_ZONE) || cause.ends_with(NOT_UTF8)
}
