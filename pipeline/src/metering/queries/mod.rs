//! Questions about totals and meters.
//!
//! Totals of members come from their counters. Everything about a single meter is derived from its history when it is
//! asked for, by the rules that analysis books with. A [`Query`] runs on a thread of its own and holds one page of
//! histories at a time.

pub mod acts;
pub mod bill;
pub mod counters;
pub mod exceptions;
pub mod meters;
pub mod parts;
mod ranking;
pub mod readings;
pub mod verify;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tallygrid_client::Client;
use tallygrid_proto::v1::{EnrichResponse, MeterPlacement, MeterProfile, Within};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::analysis::read_progress;
use super::catalog::{Catalog, Outline};
use super::dictionary::{ALL, METER, UNASSIGNED, profiles};
use super::ingest::Stream;
use super::loads::Loads;
use super::names;
use super::row::Row;
use super::rules::{Derivation, Step, derive, join};
use super::totals::Attribution;
use crate::baskets::Reader;

/// Further ones wait their turn.
const RUNNING_QUERIES: usize = 64;
const PAGE_ROWS: usize = 1000;
/// Pages of an answer that wait for a slow caller.
const QUEUED_PAGES: usize = 4;
/// Past this many series, reading all histories is cheaper than naming them.
const NAMED_SERIES: usize = 20_000;
/// Named series whose histories are held at once.
const SERIES_AT_ONCE: usize = 64;

/// What the ingest role works with.
pub struct Sources {
    pub grid: Client,
    pub catalog: Arc<Catalog>,
    pub loads: Loads,
    pub stream: Stream,
    pub baskets: Reader,
    running: Arc<Semaphore>,
}

pub type Answers<T> = ReceiverStream<Result<T, Status>>;

impl Sources {
    pub fn new(grid: Client, catalog: Arc<Catalog>, baskets: Reader) -> Self {
        let (loads, stream) = (Loads::new(grid.clone()), Stream::new(grid.clone()));
        Self { grid, catalog, loads, stream, baskets, running: Arc::new(Semaphore::new(RUNNING_QUERIES)) }
    }

    /// Runs a query with one answer. It stops at its next wait if the caller goes away.
    pub async fn answer<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Query) -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.running.clone().acquire_owned().await;
        let outline = self.catalog.outline().await?;
        let attribution = outline.layout.attribution.parse().map_err(Status::data_loss)?;
        let abandoned = CancellationToken::new();
        let _on_drop = abandoned.clone().drop_guard();
        let query = Query { sources: self.clone(), outline, attribution, runtime: Handle::current(), abandoned };
        let span = tracing::Span::current();
        let answer = tokio::task::spawn_blocking(move || (span.in_scope(|| work(&query)), turn).0).await;
        answer.map_err(|error| Status::internal(error.to_string()))?
    }

    /// Runs a query whose rows are sent in pages as they are found.
    pub fn stream<R: 'static, T: Send + 'static>(
        self: &Arc<Self>,
        page: fn(Vec<R>) -> T,
        work: impl FnOnce(&Query, &mut dyn FnMut(R) -> Result<(), Status>) -> Result<(), Status> + Send + 'static,
    ) -> Answers<T> {
        let sources = self.clone();
        answers(|pages| async move {
            let paged = move |query: &Query| {
                let send = |rows| query.wait(send(&pages, page(rows)));
                let mut rows = Vec::new();
                work(query, &mut |row| {
                    rows.push(row);
                    if rows.len() < PAGE_ROWS { Ok(()) } else { send(std::mem::take(&mut rows)) }
                })?;
                send(rows)
            };
            sources.answer(paged).await
        })
    }
}

pub type Pages<T> = mpsc::Sender<Result<T, Status>>;

/// Runs `produce` until it ends or the caller goes away. Its error ends the stream.
pub fn answers<T: Send + 'static, F>(produce: impl FnOnce(Pages<T>) -> F) -> Answers<T>
where
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (pages, answers) = mpsc::channel(QUEUED_PAGES);
    let producing = produce(pages.clone());
    tokio::spawn(async move {
        tokio::select! {
            produced = producing => if let Err(status) = produced {
                let _ = pages.send(Err(status)).await;
            },
            () = pages.closed() => {}
        }
    });
    ReceiverStream::new(answers)
}

pub async fn send<T>(pages: &Pages<T>, page: T) -> Result<(), Status> {
    pages.send(Ok(page)).await.map_err(|_| abandoned())
}

fn abandoned() -> Status {
    Status::cancelled("the caller has gone")
}

/// One call under way, with the dictionary as it was when the call began.
pub struct Query {
    sources: Arc<Sources>,
    outline: Outline,
    attribution: Attribution,
    runtime: Handle,
    abandoned: CancellationToken,
}

/// Series, each with its rows.
type Page = Vec<(String, Vec<Row>)>;

/// One series, whole.
pub struct History<'a> {
    series: &'a str,
    meter: &'a str,
    rows: &'a [Row],
    profile: &'a MeterProfile,
    /// The meter's earlier series to which the dictionary gives a quantity, which may be this one's too.
    relabelled: &'a [(Vec<Row>, MeterProfile)],
}

impl History<'_> {
    fn derive(&self) -> Derivation {
        let mut derived = derive(self.rows, self.profile);
        self.relabelled
            .iter()
            .for_each(|(rows, profile)| derived.compare(self.profile, &derive(rows, profile), profile));
        derived
    }
}

/// Which meters a query is about.
#[derive(Default)]
pub struct Scope {
    meter: Option<String>,
    /// A level's place in the layout, and a member of it.
    within: Option<(usize, String)>,
}

impl Query {
    fn wait<T, E: Into<Status>>(&self, work: impl Future<Output = Result<T, E>>) -> Result<T, Status> {
        self.runtime.block_on(self.abandoned.run_until_cancelled(work)).ok_or_else(abandoned)?.map_err(Into::into)
    }

    fn range(&self, from: &str, to: &str) -> Result<Range<i64>, Status> {
        self.outline.calendar.parse_range(from, to).map_err(Status::invalid_argument)
    }

    fn time(&self, time: i64) -> String {
        self.outline.calendar.format_time(time)
    }

    fn scope(&self, meter: &str, within: Option<&Within>) -> Result<Scope, Status> {
        let mut scope = Scope { meter: (!meter.is_empty()).then(|| meter.into()), within: None };
        match within.map(|within| (within.level.as_str(), &within.member)) {
            None | Some((ALL, _)) => {}
            Some((METER, member)) => scope.meter = Some(member.clone()),
            Some((level, member)) => scope.within = Some((level_place(&self.outline, level)?, member.clone())),
        }
        Ok(scope)
    }

    /// Where analysis has got to. Histories as of there agree with the totals, and do not wait behind a load.
    /// Partitions that a scope has no meter in are left at 0.
    fn analysed_offsets(&self, scope: &Scope) -> Result<Vec<u64>, Status> {
        let count = self.wait(self.sources.stream.partitions())?.len() as u32;
        let own = scope.meter.as_ref().map(|meter| names::partition_of(meter, count));
        let partitions = own.map_or(0..count, |own| own..own + 1);
        let progress = self.wait(read_progress(&self.sources.grid, partitions.clone()))?;
        let mut offsets = vec![0; count as usize];
        partitions.zip(progress).for_each(|(partition, progress)| offsets[partition as usize] = progress.offset);
        Ok(offsets)
    }

    /// Visits each series in a scope that has rows, as analysis has seen it. A named meter must be known.
    fn walk(&self, scope: &Scope, visit: impl FnMut(History) -> Result<(), Status>) -> Result<(), Status> {
        self.walk_as_of(self.analysed_offsets(scope)?, scope, visit)
    }

    fn walk_as_of(
        &self,
        offsets: Vec<u64>,
        scope: &Scope,
        mut visit: impl FnMut(History) -> Result<(), Status>,
    ) -> Result<(), Status> {
        // A meter's series come one after the other, the one without a label first.
        let (mut last_meter, mut relabelled) = (String::new(), Vec::new());
        self.read_histories(offsets, scope, |mut page| {
            let enriched = self.join(&mut page, self.outline.change);
            for ((series, rows), profile) in
                page.iter().zip(profiles(&enriched)).filter(|((_, rows), _)| !rows.is_empty())
            {
                let (meter, label) = names::split_series(series);
                if meter != last_meter {
                    meter.clone_into(&mut last_meter);
                    relabelled.clear();
                }
                if scope.holds(meter, profile) {
                    visit(History { series, meter, rows, profile, relabelled: &relabelled })?;
                }
                if profile.placements.iter().any(|placement| placement.quantity != label) {
                    relabelled.push((rows.clone(), profile.clone()));
                }
            }
            Ok(())
        })?;
        match &scope.meter {
            Some(meter) if last_meter.is_empty() && !self.sources.catalog.dictionary().contains(meter) => {
                Err(Status::not_found(format!("the meter `{meter:.512}` has no readings and is not in the dictionary")))
            }
            _ => Ok(()),
        }
    }

    /// Enriches a page as of a change, and [joins](join) its series.
    fn join(&self, page: &mut Page, change: u32) -> EnrichResponse {
        let enriched = self.sources.catalog.dictionary().enrich(page.iter().map(|(series, _)| series), change);
        join(page.iter_mut().zip(profiles(&enriched)).map(|((series, rows), profile)| (&**series, rows, profile)));
        enriched
    }

    /// Visits at least the series in a scope, as they are stored. All those of one meter are on one page.
    fn read_histories(
        &self,
        offsets: Vec<u64>,
        scope: &Scope,
        mut visit: impl FnMut(Page) -> Result<(), Status>,
    ) -> Result<(), Status> {
        let (baskets, mut held) = (&self.sources.baskets, Page::new());
        let mut add = |page: Page| {
            held.extend(page);
            let meter = |at: usize| names::split_series(&held[at].0).0;
            let last_meter = (1..held.len()).rfind(|at| meter(at - 1) != meter(*at)).unwrap_or(0);
            visit(held.drain(..last_meter).collect())
        };
        if let Some(series) = self.named_series(scope) {
            let mut partitions: BTreeMap<u32, Vec<String>> = BTreeMap::new();
            for series in series {
                partitions.entry(names::partition_of(&series, offsets.len() as u32)).or_default().push(series);
            }
            for (partition, series) in partitions {
                for series in series.chunks(SERIES_AT_ONCE) {
                    let histories = self.wait(baskets.histories(partition, series, offsets[partition as usize]))?;
                    add(series.iter().cloned().zip(histories).collect())?;
                }
            }
        } else {
            let mut scan = self.wait(baskets.scan(offsets))?;
            while let Some(page) = self.wait(scan.next_page())? {
                add(page)?;
            }
        }
        visit(held)
    }

    /// Every series that a scope could hold, if they are known and few.
    fn named_series(&self, scope: &Scope) -> Option<Vec<String>> {
        let meters = match scope {
            Scope { meter: Some(_), .. } => self.listed_meters(scope, true),
            Scope { within: Some((_, member)), .. } if member != UNASSIGNED => self.listed_meters(scope, false),
            _ => return None,
        };
        let dictionary = self.sources.catalog.dictionary();
        let labels: Vec<&str> = [""].into_iter().chain(dictionary.quantities().iter().map(String::as_str)).collect();
        let series = meters.iter().flat_map(|(meter, _)| labels.iter().map(|label| names::series(meter, label).into()));
        (meters.len() * labels.len() <= NAMED_SERIES).then(|| series.collect())
    }

    /// The dictionary's meters in a scope, in order of id. With `as_named`, a meter that the scope names is always among them.
    fn listed_meters(&self, scope: &Scope, as_named: bool) -> Vec<(Arc<str>, Arc<MeterProfile>)> {
        let dictionary = self.sources.catalog.dictionary();
        let meters: Vec<Arc<str>> = match &scope.meter {
            Some(meter) if as_named || dictionary.contains(meter) => vec![meter.as_str().into()],
            Some(_) => Vec::new(),
            None => dictionary.meters().cloned().collect(),
        };
        let enriched = dictionary.enrich(&meters, self.outline.change);
        drop(dictionary);
        let profiles: Vec<_> = enriched.profiles.into_iter().map(Arc::new).collect();
        let placed =
            meters.into_iter().zip(enriched.profile_indexes.iter().map(|index| profiles[*index as usize].clone()));
        let mut listed: Vec<_> = placed.filter(|(meter, profile)| as_named || scope.holds(meter, profile)).collect();
        listed.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        listed
    }

    /// The steps that are booked in a stretch of time, each with the part of that time that it takes.
    fn booked_in<'a>(
        &self,
        steps: &'a [Step],
        time: Range<i64>,
    ) -> impl Iterator<Item = (&'a Step, Range<i64>)> + use<'a> {
        let attribution = self.attribution;
        let later = &steps[steps.partition_point(|step| step.end <= time.start)..];
        let parts = later.iter().map(move |step| (step, overlap(&attribution.time(step), &time)));
        parts.take_while(|(_, part)| !part.is_empty())
    }
}

impl Scope {
    fn admits(&self, placement: &MeterPlacement) -> bool {
        self.within.as_ref().is_none_or(|(level, member)| placement.members[*level] == *member)
    }

    /// Whether a meter is in the scope at any time.
    fn holds(&self, meter: &str, profile: &MeterProfile) -> bool {
        self.meter.as_ref().is_none_or(|named| named == meter) && profile.placements.iter().any(|at| self.admits(at))
    }

    /// The parts of a range during which a meter is in the scope, each with its placement.
    fn stays<'a>(&self, profile: &'a MeterProfile, range: &Range<i64>) -> Vec<(&'a MeterPlacement, Range<i64>)> {
        let ends = profile.placements.iter().skip(1).map(|next| next.from).chain([i64::MAX]);
        let stays = profile.placements.iter().zip(ends).map(|(at, until)| (at, overlap(&(at.from..until), range)));
        stays.filter(|(placement, time)| self.admits(placement) && !time.is_empty()).collect()
    }
}

fn overlap(a: &Range<i64>, b: &Range<i64>) -> Range<i64> {
    a.start.max(b.start)..a.end.min(b.end)
}

fn level_place(outline: &Outline, level: &str) -> Result<usize, Status> {
    let levels = &outline.layout.levels;
    levels.iter().position(|known| known == level).ok_or_else(|| {
        let known: Vec<&str> = [METER].into_iter().chain(levels.iter().map(String::as_str)).chain([ALL]).collect();
        Status::invalid_argument(format!("there is no level `{level:.128}`: the levels are {}", known.join(", ")))
    })
}

/// Takes the rows of an answer.
pub type Emit<'a, T> = &'a mut dyn FnMut(T) -> Result<(), Status>;
