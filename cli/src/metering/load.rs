//! Sends one file's readings. A thread reads while each lane has a call in flight and one waiting.

use std::io::{IsTerminal, Write, stderr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use futures::future::try_join_all;
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tallygrid_pipeline::files::{Call, Event, Lanes, ReadingsFile};
use tallygrid_proto::v1::BeginLoadRequest;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::service::{Metering, rpc};
use crate::output::printable;

/// Calls that wait in a lane. When it is full, reading waits.
const WAITING_CALLS: usize = 1;
/// How long a row from a pipe waits for others to share its call.
const LINGER: Duration = Duration::from_millis(50);
/// A terminal is shown this many refused rows of a file. Any other standard error gets them all.
const REFUSALS_ON_A_TERMINAL: u64 = 20;

/// A file's progress and counts, and the place where its refused rows are told.
pub struct Report {
    name: String,
    bar: ProgressBar,
    pub loaded: AtomicU64,
    pub empty: AtomicU64,
    pub refused: AtomicU64,
}

impl Report {
    /// `bytes` is the length of the file, if it has one.
    pub fn new(name: &str, bytes: Option<u64>) -> Self {
        let (bar, template) = match bytes {
            Some(bytes) => (ProgressBar::new(bytes), "{prefix} {wide_bar} {percent:>3}%  {msg}  {eta} left"),
            None => (ProgressBar::no_length(), "{prefix} {spinner} {msg}"),
        };
        let name = printable(name).into_owned();
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = bar.with_style(style).with_prefix(name.clone()).with_finish(ProgressFinish::AndClear);
        Self { name, bar, loaded: 0.into(), empty: 0.into(), refused: 0.into() }
    }

    pub fn say(&self, message: &str) {
        // One write, so that lines stay whole. A closed standard error must not stop a load.
        self.bar.suspend(|| _ = stderr().write_all(format!("{}\n", printable(message)).as_bytes()));
    }

    pub fn refuse(&self, line: u64, cause: &str) {
        let earlier = self.refused.fetch_add(1, Relaxed);
        if earlier < REFUSALS_ON_A_TERMINAL || !stderr().is_terminal() {
            self.say(&format!("{}: line {line}: {cause}", self.name));
        } else if earlier == REFUSALS_ON_A_TERMINAL {
            self.say(&format!("{}: more rows are refused; add `2> refused.txt` to list them all", self.name));
        }
    }

    /// Counts or shows an event that is not a reading.
    pub fn note(&self, event: &Event) {
        match event {
            Event::Reading(_) => {}
            Event::Empty => _ = self.empty.fetch_add(1, Relaxed),
            Event::Refused(line, cause) => self.refuse(*line, cause),
            Event::Pause(bytes) => self.bar.set_position(*bytes),
        }
    }

    fn add_loaded(&self, readings: u64) {
        let loaded = self.loaded.fetch_add(readings, Relaxed) + readings;
        self.bar.set_message(format!("{} readings", HumanCount(loaded)));
    }
}

/// A load that has begun.
pub struct Load {
    pub number: u32,
    metering: Metering,
    partitions: u32,
}

impl Load {
    pub async fn begin(metering: &Metering, partitions: u32, description: &str) -> Result<Self> {
        let request = BeginLoadRequest { description: description.into() };
        let number = metering.call(request, rpc!(begin_load)).await?.load;
        Ok(Self { number, metering: metering.clone(), partitions })
    }

    /// Returns once all that was read is stored, also when reading fails or is stopped.
    pub async fn send(&self, file: ReadingsFile, report: &Arc<Report>, stop: CancellationToken) -> Result<()> {
        let lanes = Lanes::new(self.partitions, file.kind(), self.number);
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..lanes.count()).map(|_| mpsc::channel(WAITING_CALLS)).unzip();
        let reader_report = report.clone();
        let reader = tokio::task::spawn_blocking(move || read(file, lanes, &senders, &reader_report, &stop));
        try_join_all(receivers.into_iter().map(|calls| self.send_lane(calls, report))).await?;
        reader.await?
    }

    async fn send_lane(&self, mut calls: mpsc::Receiver<Call>, report: &Report) -> Result<()> {
        while let Some(Call { request, lines, .. }) = calls.recv().await {
            let answer = self.metering.write(request, rpc!(ingest)).await?;
            report.add_loaded(answer.stored);
            answer.refused.iter().for_each(|row| report.refuse(lines[row.index as usize], &row.cause));
        }
        Ok(())
    }
}

fn read(
    mut file: ReadingsFile,
    mut lanes: Lanes,
    senders: &[mpsc::Sender<Call>],
    report: &Report,
    stop: &CancellationToken,
) -> Result<()> {
    let send = |call: Option<Call>| match call {
        Some(call) => senders[call.lane].blocking_send(call).map_err(|_| anyhow!("sending has stopped")),
        None => Ok(()),
    };
    let is_pipe = file.input().progress().1.is_none();
    let mut flushed = Instant::now();
    let outcome = file.read(|event| {
        if let Event::Reading(reading) = event {
            return send(lanes.add(reading));
        }
        report.note(&event);
        if let Event::Pause(_) = event {
            ensure!(!stop.is_cancelled() && !senders[0].is_closed(), "interrupted");
            if is_pipe && flushed.elapsed() >= LINGER {
                flushed = Instant::now();
                // A lane that is behind does better to gather a larger call.
                (0..senders.len()).filter(|&at| senders[at].capacity() > 0).try_for_each(|at| send(lanes.take(at)))?;
            }
        }
        Ok(())
    });
    (0..senders.len()).try_for_each(|lane| send(lanes.take(lane)))?;
    outcome
}
