use bytes::Bytes;
use tallygrid_proto::v1::{Kind, ReadRequest, ScanRequest, ScanResponse};
use tokio::time::timeout;
use tonic::{Response, Status, Streaming};

use crate::nodes::{ATTEMPT_TIMEOUT, Retry, grid, no_answer};
use crate::{Client, Error};

/// Values and counters at one version, in the order in which they were asked for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Snapshot {
    pub version: u64,
    pub values: Vec<Option<Bytes>>,
    /// `None` if nothing has been added to the counter.
    pub counters: Vec<Option<i128>>,
    /// When each value expires, in milliseconds since 1970 UTC.
    pub value_deadlines: Vec<Option<u64>>,
    /// When each counter expires.
    pub counter_deadlines: Vec<Option<u64>>,
}

/// The keys that start with `prefix`, from `start` and before `end`. An empty bound is no bound.
#[derive(Debug, Clone, Default)]
pub struct KeyRange {
    pub prefix: String,
    pub start: String,
    pub end: String,
    /// The most keys to return, or 0 for all.
    pub limit: u64,
}

impl KeyRange {
    pub fn prefix(prefix: impl Into<String>) -> Self {
        Self { prefix: prefix.into(), ..Self::default() }
    }
}

/// What a key holds.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Stored {
    Value(Bytes),
    Counter(i128),
}

/// A scan under way. All of its pages are at one version.
pub struct Scan<T> {
    pub version: u64,
    first: Option<ScanResponse>,
    rest: Streaming<ScanResponse>,
    rows: fn(ScanResponse) -> Result<TimedRows<T>, Error>,
}

type Rows<T> = Vec<(String, T)>;
type TimedRows<T> = Vec<(String, T, Option<u64>)>;

impl<T> Scan<T> {
    /// The next keys in order, or `None` at the end. After an error, start a new scan.
    pub async fn next_page(&mut self) -> Result<Option<Rows<T>>, Error> {
        let page = self.next_page_with_deadlines().await?;
        Ok(page.map(|rows| rows.into_iter().map(|(key, content, _)| (key, content)).collect()))
    }

    /// As [`Scan::next_page`], with when each key expires, in milliseconds since 1970 UTC.
    pub async fn next_page_with_deadlines(&mut self) -> Result<Option<TimedRows<T>>, Error> {
        let page = match self.first.take() {
            Some(page) => Some(page),
            None => timeout(ATTEMPT_TIMEOUT, self.rest.message()).await.map_err(|_| no_answer())??,
        };
        page.map(self.rows).transpose()
    }

    async fn collect(mut self) -> Result<(u64, Rows<T>), Error> {
        let mut rows = Vec::new();
        while let Some(page) = self.next_page().await? {
            rows.extend(page);
        }
        Ok((self.version, rows))
    }
}

impl Client {
    /// Reads values and counters at one version, which includes every batch that was answered before the call.
    pub async fn read<K: AsRef<str>>(&self, values: &[K], counters: &[K]) -> Result<Snapshot, Error> {
        let owned = |keys: &[K]| keys.iter().map(|key| key.as_ref().to_owned()).collect();
        let request = || ReadRequest { values: owned(values), counters: owned(counters) };
        let alone = self.call(|channel| {
            let request = request();
            async { grid(channel).read(request).await }
        });
        let response = self.shared_reads.read(request, values.len() + counters.len(), alone).await?;
        let counters =
            response.counters.iter().map(|counter| counter.exists.then(|| total(&counter.total)).transpose());
        Ok(Snapshot {
            version: response.version,
            counters: counters.collect::<Result<_, _>>()?,
            value_deadlines: response.values.iter().map(|value| deadline(value.expires_unix_ms)).collect(),
            counter_deadlines: response.counters.iter().map(|counter| deadline(counter.expires_unix_ms)).collect(),
            values: response.values.into_iter().map(|value| value.value).collect(),
        })
    }

    /// One value, and the version to guard it with.
    pub async fn get(&self, key: &str) -> Result<(u64, Option<Bytes>), Error> {
        let mut snapshot = self.read(&[key], &[]).await?;
        Ok((snapshot.version, snapshot.values.pop().flatten()))
    }

    /// Lists values page by page, for a range that may not fit in memory.
    pub async fn scan_values(&self, range: &KeyRange) -> Result<Scan<Bytes>, Error> {
        let rows = |page: ScanResponse| {
            Ok(page
                .values
                .into_iter()
                .map(|row| (row.key, row.value.unwrap_or_default(), deadline(row.expires_unix_ms)))
                .collect())
        };
        self.scan(Kind::Value, range, rows).await
    }

    /// Lists counters page by page, for a range that may not fit in memory.
    pub async fn scan_counters(&self, range: &KeyRange) -> Result<Scan<i128>, Error> {
        let rows = |page: ScanResponse| {
            page.counters
                .into_iter()
                .map(|row| total(&row.total).map(|sum| (row.key, sum, deadline(row.expires_unix_ms))))
                .collect()
        };
        self.scan(Kind::Counter, range, rows).await
    }

    /// Lists either kind, or with [`Kind::Both`] a range's values and then its counters.
    pub async fn scan_kind(&self, kind: Kind, range: &KeyRange) -> Result<Scan<Stored>, Error> {
        let rows = |ScanResponse { values, counters, .. }| {
            let values = values
                .into_iter()
                .map(|row| Ok((row.key, Stored::Value(row.value.unwrap_or_default()), deadline(row.expires_unix_ms))));
            let counters = counters
                .into_iter()
                .map(|row| Ok((row.key, Stored::Counter(total(&row.total)?), deadline(row.expires_unix_ms))));
            values.chain(counters).collect()
        };
        self.scan(kind, range, rows).await
    }

    /// All values in a range, and their version. Starts again if a node fails midway.
    pub async fn list_values(&self, range: &KeyRange) -> Result<(u64, Rows<Bytes>), Error> {
        self.list(|| self.scan_values(range)).await
    }

    /// All counters in a range, and their version. Starts again if a node fails midway.
    pub async fn list_counters(&self, range: &KeyRange) -> Result<(u64, Rows<i128>), Error> {
        self.list(|| self.scan_counters(range)).await
    }

    async fn list<T, F>(&self, scan: impl Fn() -> F) -> Result<(u64, Rows<T>), Error>
    where
        F: Future<Output = Result<Scan<T>, Error>>,
    {
        let mut retry = Retry::new();
        loop {
            let scan = scan().await?;
            let (at, _) = self.nodes.current();
            match scan.collect().await {
                Err(Error::Unavailable(cause) | Error::Overloaded(cause) | Error::TooOld(cause)) => {
                    self.nodes.before_retry(&mut retry, at, Status::unavailable(cause)).await?;
                }
                result => return result,
            }
        }
    }

    async fn scan<T>(
        &self,
        kind: Kind,
        range: &KeyRange,
        rows: fn(ScanResponse) -> Result<TimedRows<T>, Error>,
    ) -> Result<Scan<T>, Error> {
        let open = |channel| {
            let KeyRange { prefix, start, end, limit } = range.clone();
            async move {
                let request = ScanRequest { kind: kind.into(), prefix, start, end, limit };
                let mut rest = grid(channel).scan(request).await?.into_inner();
                let first = rest.message().await?.ok_or_else(|| Status::unavailable("the scan ended early"))?;
                Ok(Response::new(Scan { version: first.version, first: Some(first), rest, rows }))
            }
        };
        self.call(open).await
    }
}

pub fn total(decimal: &str) -> Result<i128, Error> {
    decimal.parse().map_err(|_| Error::Refused(Status::data_loss(format!("`{decimal}` is not a total"))))
}

fn deadline(unix_ms: u64) -> Option<u64> {
    (unix_ms != 0).then_some(unix_ms)
}
