//! Baskets on real processes and databases. Rows go straight into the stream, and come back through the reader.

mod faults;
mod recovery;
mod sharding;

use std::collections::BTreeMap;

use anyhow::ensure;
use parking_lot::Mutex;
use tallygrid_client::{Client, Partition};
use tallygrid_pipeline::baskets::{ReadError, Reader};
use tallygrid_pipeline::metering::names::partition_of;
use tallygrid_pipeline::metering::record::{RecordWriter, STREAM};
use tallygrid_pipeline::metering::row::Row;

use crate::harness::*;

const PARTITIONS: u32 = 4;
/// 2024-12-31T00:00:00Z, so that a day's readings are followed by a new period.
const START: i64 = 1_735_603_200;

/// A grid of one node, and for each list of arguments a service. The first of them is process 2.
fn services(services: &[&[&str]]) -> Builder {
    services.iter().fold(cluster(1).grid_only(), |builder, args| builder.service(args.iter().copied()))
}

/// Appends readings, and remembers them.
struct Feed {
    grid: Client,
    reader: Reader,
    partitions: Vec<Partition>,
    meters: Vec<String>,
    model: Mutex<Model>,
}

#[derive(Clone, Default)]
struct Model {
    offsets: Vec<u64>,
    histories: BTreeMap<String, Vec<Row>>,
}

impl Feed {
    fn new(cluster: &Cluster, meters: impl IntoIterator<Item = String>) -> Self {
        let grid = cluster.client();
        Self {
            reader: Reader::new(grid.clone()),
            partitions: (0..PARTITIONS).map(|partition| grid.partition(STREAM, partition)).collect(),
            meters: meters.into_iter().collect(),
            model: Model { offsets: vec![0; PARTITIONS as usize], ..Model::default() }.into(),
            grid,
        }
    }

    fn of(cluster: &Cluster, meters: usize) -> Self {
        Self::new(cluster, (0..meters).map(|number| format!("meter-{number}")))
    }

    async fn hour(&self, hour: i64) -> Result<()> {
        self.append(hour, &self.meters).await
    }

    /// For each of some meters, a reading at that hour and its correction.
    async fn append(&self, hour: i64, meters: &[String]) -> Result<()> {
        let rows = [1000, 7].map(|more| Row { time: START + hour * 3600, value: hour * 5000 + more, ..Row::default() });
        for (number, partition) in (0..).zip(&self.partitions) {
            let meters: Vec<_> = meters.iter().filter(|meter| partition_of(meter, PARTITIONS) == number).collect();
            let mut record = RecordWriter::default();
            meters.iter().for_each(|meter| record.push(meter, &rows));
            let offset = partition.append(vec![record.finish(0)]).await?;
            let mut model = self.model.lock();
            model.offsets[number as usize] = offset + 1;
            for meter in meters {
                let history = model.histories.entry(meter.clone()).or_default();
                history.extend(rows.map(|row| Row { offset, ..row }));
                history.sort_by_key(|row| row.time);
            }
        }
        Ok(())
    }

    async fn hours(&self, hours: impl IntoIterator<Item = i64>) -> Result<()> {
        for hour in hours {
            self.hour(hour).await?;
        }
        Ok(())
    }

    /// Waits until every server that answers has all that has been appended.
    async fn stored(&self) {
        let offsets = self.model.lock().offsets.clone();
        eventually("the baskets have the readings", async || self.reader.wait(&offsets).await.is_ok()).await;
    }

    /// Does the part of analysis, and waits until the stream has let go of everything.
    async fn trimmed(&self) -> Result<()> {
        let offsets = self.model.lock().offsets.clone();
        for (partition, end) in self.partitions.iter().zip(offsets) {
            partition.hold("analysis", end).await?;
            let is_empty = async || partition.describe().await.is_ok_and(|extent| extent.start_offset == end);
            eventually("the stream is trimmed", is_empty).await;
        }
        Ok(())
    }

    /// Reads everything, by a scan and by name. A read may fail, but if it gives anything else, this panics.
    async fn check(&self) -> Result<(), ReadError> {
        let Model { offsets, histories } = self.model.lock().clone();
        let (mut scan, mut scanned) = (self.reader.scan(offsets.clone()).await?, Vec::new());
        while let Some(page) = scan.next_page().await? {
            scanned.extend(page);
        }
        assert!(scanned.iter().map(|(meter, rows)| (meter, rows)).eq(&histories), "a scan differs");
        for (partition, offset) in (0..).zip(offsets) {
            let meters: Vec<_> =
                histories.keys().filter(|meter| partition_of(meter, PARTITIONS) == partition).collect();
            let found = self.reader.histories(partition, &meters, offset).await?;
            assert!(found.iter().eq(meters.iter().map(|meter| &histories[*meter])), "a history differs");
        }
        Ok(())
    }

    fn rows(&self) -> usize {
        self.model.lock().histories.values().map(Vec::len).sum()
    }
}

/// Runs `tallygrid baskets` against one process, and returns the rows that it prints.
async fn baskets(cluster: &Cluster, process: u32, args: &str) -> Result<Vec<Vec<String>>> {
    table(cluster, &format!("baskets {args} --addr {}", cluster.address(process))).await
}

/// Waits until every copy is complete, and returns each server's count of rows.
async fn settled(cluster: &Cluster, process: u32) -> Result<BTreeMap<String, usize>> {
    tokio::time::timeout(std::time::Duration::from_secs(60), baskets(cluster, process, "wait")).await??;
    let mut counts = BTreeMap::new();
    for copy in baskets(cluster, process, "list").await? {
        ensure!(copy[2] == "complete", "{copy:?}");
        *counts.entry(copy[1].clone()).or_default() += copy[3].parse::<usize>()?;
    }
    Ok(counts)
}
