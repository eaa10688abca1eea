//! Watchers that follow a workload's writes from start to end, through the Rust client.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use tallygrid_client::Error;
use tallygrid_proto::v1::CommittedBatch;
use tokio::time::timeout;

use super::{Actor, Load, Workload, keys};
use crate::history::{Key, Mutation, Watched, WatchedBatch};

/// How often an idle watcher looks whether the run is over.
const POLL: Duration = Duration::from_millis(100);
/// A watcher resumes on another node after about this many batches.
const BATCHES_PER_NODE: u32 = 300;

pub async fn run(load: &Load) -> Result<()> {
    let (start, _) = load.client(0).await?.get("chaos").await?;
    let last_write = OnceLock::new();
    let writers = async {
        keys::run(load, Workload::Watch).await?;
        let history = load.history.lock();
        let versions =
            history.ops.iter().filter(|op| op.workload == Workload::Watch).filter_map(|op| Some(op.committed()?.1));
        last_write.get_or_init(|| versions.max().unwrap_or(0));
        Ok(())
    };
    let watchers = try_join_all((0..load.nodes.len() as u32).map(|node| follow(load, node, start, &last_write)));
    tokio::try_join!(writers, watchers).map(drop)
}

async fn follow(load: &Load, mut node: u32, start: u64, last_write: &OnceLock<u64>) -> Result<()> {
    let mut random = Actor::new(load, Workload::Watch, load.clients + node).random;
    let prefix = keys::prefix(Workload::Watch);
    let mut through = start;
    let mut at = begin_record(load, start);
    let mut open = None;
    while last_write.get().is_none_or(|last| through < *last) {
        ensure!(!load.abandon.is_cancelled(), "a watch never got past version {through}");
        let next = match &mut open {
            Some(watch) => timeout(POLL, tallygrid_client::Watch::next(watch)).await.ok().transpose(),
            None => load
                .client(node)
                .await?
                .watch(&prefix, Some(through))
                .await
                .map(|watch| open = Some(watch))
                .map(|()| None),
        };
        match next {
            Ok(None) => {}
            Ok(Some(batch)) => {
                through = batch.version;
                load.history.lock().watches[at]
                    .batches
                    .push(parse(&prefix, &batch).context("a watch reported a foreign key")?);
                if random.u32(..BATCHES_PER_NODE) == 0 {
                    (node, open) = (random.u32(..load.nodes.len() as u32), None);
                }
            }
            // The log of batches is bounded, and a heavy load can outrun a watcher that was cut off.
            Err(Error::TooOld(_)) => {
                (through, _) = load.client(node).await?.get("chaos").await?;
                (at, open) = (begin_record(load, through), None);
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

fn begin_record(load: &Load, after: u64) -> usize {
    let watches = &mut load.history.lock().watches;
    watches.push(Watched { after, batches: Vec::new() });
    watches.len() - 1
}

fn parse(prefix: &str, batch: &CommittedBatch) -> Option<WatchedBatch> {
    let change = |name: &str, kind: fn(u8) -> Key, mutation| {
        let (family, index) = name.strip_prefix(prefix)?.split_once('/')?;
        Some((family.parse().ok()?, kind(index.parse().ok()?), mutation))
    };
    let changes = (batch.deletes.iter().map(|name| change(name, Key::Value, Mutation::Delete)))
        .chain(batch.counter_deletes.iter().map(|name| change(name, Key::Counter, Mutation::Delete)))
        .chain(
            batch.puts.iter().map(|put| change(&put.key, Key::Value, Mutation::Put(keys::parse_content(&put.value)))),
        )
        .chain(batch.increments.iter().map(|add| change(&add.key, Key::Counter, Mutation::Add(add.delta))));
    Some((batch.version, changes.collect::<Option<_>>()?))
}
