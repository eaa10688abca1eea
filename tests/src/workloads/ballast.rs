//! As many writes as the grid takes, to keep checkpoints, purges and queues busy. Each also adds 1 to a counter, which
//! must end at the number that were acknowledged.

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tallygrid_client::Batch;

use super::keys::client_answer;
use super::{Actor, Load, Workload};
use crate::history::{Anomaly, Answer, Request};

const COUNTER: &str = "chaos/ballast/count";
const KEYS: u32 = 10_000;
const VALUE: [u8; 1024] = [b'x'; 1024];
/// Each client keeps this many in flight, and records them as one operation.
const DEPTH: usize = 64;

pub async fn run(load: &Load) -> Result<()> {
    let acknowledged: i128 = try_join_all((0..load.clients).map(|index| write(load, index))).await?.iter().sum();
    load.healed.cancelled().await;
    let counted = load.client(0).await?.read(&[], &[COUNTER]).await?.counters[0].unwrap_or(0);
    if counted != acknowledged {
        load.report(Anomaly::new(
            "wrong count",
            format!("{acknowledged} batches were acknowledged and {counted} counted"),
            [],
        ));
    }
    Ok(())
}

async fn write(load: &Load, index: u32) -> Result<i128> {
    let (mut actor, client) = (Actor::new(load, Workload::Ballast, index), load.client(index).await?);
    let mut acknowledged = 0;
    while let Some(_step) = load.stop.run_until_cancelled(load.gate.read()).await {
        let commit = |_| {
            let mut batch = Batch::new();
            batch.put(&format!("chaos/ballast/{}", actor.random.u32(..KEYS)), VALUE).add(COUNTER, 1);
            load.abandon.run_until_cancelled(client.commit(batch))
        };
        let invoked = load.now();
        let answers = join_all((0..DEPTH).map(commit)).await.into_iter().map(client_answer);
        let (done, failed): (Vec<_>, Vec<_>) = answers.partition(|answer| matches!(answer, Answer::Done(_)));
        acknowledged += done.len() as i128;
        // They are recorded under the worst of their answers.
        if let Some(answer) = failed.into_iter().chain(done).next() {
            actor.record(0, invoked, Request::Bulk(DEPTH), answer);
        }
    }
    Ok(acknowledged)
}
