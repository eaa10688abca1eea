//! The stage runtime, in this process, on a real grid.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use parking_lot::Mutex;
use tallygrid_client::KeyRange;
use tallygrid_pipeline::runtime::{PoolSize, Rejected, Runtime, Stage};
use tallygrid_proto::v1::StageStats;
use tokio_util::sync::CancellationToken;

use crate::harness::*;

#[allow(dead_code)] // its `main`
#[path = "../../../pipeline/examples/line_lengths.rs"]
mod line_lengths;

fn runtime(cluster: &Cluster, instance: &str) -> Runtime {
    Runtime::new(instance, cluster.client(), CancellationToken::new())
}

async fn stats(runtime: &Runtime) -> StageStats {
    runtime.stats(Duration::MAX).await.remove(0)
}

/// The instances that are working on each partition. An entry lasts as long as the task that made it.
#[derive(Clone, Default)]
struct Owners(Arc<Mutex<Tasks>>);
type Tasks = BTreeMap<(u32, String), std::sync::Weak<()>>;

impl Owners {
    fn join(&self, runtime: &Runtime) {
        let (owners, instance) = (self.clone(), runtime.instance().to_owned());
        runtime.stage("count").own_partitions(move |partition| {
            let alive = Arc::new(());
            owners.0.lock().insert((partition, instance.clone()), Arc::downgrade(&alive));
            async move {
                let _alive = alive;
                std::future::pending().await
            }
        });
    }

    async fn become_these(&self, expected: [&str; 4]) {
        eventually("each partition has one owner", async || {
            let owners = self.0.lock();
            let live = owners.iter().filter(|(_, task)| task.strong_count() > 0);
            let (partitions, mut instances): (Vec<_>, Vec<_>) =
                live.map(|((number, name), _)| (*number, &**name)).unzip();
            instances.sort();
            partitions == [0, 1, 2, 3] && instances == expected
        })
        .await;
    }
}

#[tokio::test]
async fn partitions_are_shared_with_a_newcomer_and_taken_over_from_the_dead() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let (owners, first) = (Owners::default(), runtime(&cluster, "a"));
    owners.join(&first);
    owners.become_these(["a"; 4]).await;

    let second = runtime(&cluster, "b");
    owners.join(&second);
    owners.become_these(["a", "a", "b", "b"]).await;

    // Without `stopped` it leaves its lease behind, as a killed process does.
    first.stop_token().cancel();
    owners.become_these(["b"; 4]).await;

    owners.join(&runtime(&cluster, "a"));
    owners.become_these(["a", "a", "b", "b"]).await;
    Ok(())
}

#[tokio::test]
async fn a_task_is_restarted_after_errors_and_panics_until_it_succeeds() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let runtime = runtime(&cluster, "a");
    let (ready, mut attempts) = (runtime.condition("the third attempt"), 0);
    assert_eq!(runtime.not_ready().as_deref(), Some("waiting for the third attempt"));
    runtime.stage("flaky").supervise(move || {
        attempts += 1;
        let ready = ready.clone();
        async move {
            ensure!(attempts != 1, "the first attempt fails");
            assert!(attempts != 2, "the second attempt panics");
            ready.met();
            Ok(())
        }
    });
    eventually("the task succeeds", async || runtime.not_ready().is_none()).await;
    assert_eq!((stats(&runtime).await.crashes, stats(&runtime).await.recent_crashes), (2, 2));
    assert_eq!(runtime.stats(Duration::ZERO).await[0].recent_crashes, 0);
    Ok(())
}

/// Puts the numbers below `count` through a pool, ten in a job, and returns its outputs in their order.
async fn put_through(
    stage: &Stage,
    count: usize,
    worker: impl FnMut(&usize) -> Result<usize> + Clone + Send + 'static,
    afterwards: impl AsyncFnOnce(),
) -> Result<Vec<Option<usize>>> {
    let (jobs, mut pool) = stage.pool(PoolSize { min: 1, max: 3 }, worker);
    let mut pull = stage.pull("numbers", 0, 0);
    pull.partition().append((0..count).map(|number| number.to_string().into()).collect()).await?;
    let all = pull.next(1 << 20).await?;
    let submitting = async {
        for run in all.chunks(10) {
            let numbers = (run.offset as usize..run.end() as usize).collect();
            jobs.submit(Arc::new(run), numbers).await?;
        }
        anyhow::Ok(())
    };
    let collecting = async {
        let mut outputs = BTreeMap::new();
        while outputs.len() < count / 10 {
            let done = pool.next().await?;
            outputs.insert(done.run.offset, done.outputs);
        }
        Ok(outputs.into_values().flatten().collect())
    };
    let ((), outputs) = tokio::try_join!(submitting, collecting)?;
    tokio::select! {
        _ = pool.next() => bail!("a job too many"),
        () = afterwards() => Ok(outputs),
    }
}

#[tokio::test]
async fn a_pool_grows_under_load_outlives_bad_messages_and_shrinks_again() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let runtime = runtime(&cluster, "a");
    let worker = |&number: &usize| {
        assert!(!(41..=43).contains(&number), "{number} is poison");
        ensure!(number != 77, "77 is refused");
        Ok(number * 2)
    };
    let watch_it_shrink = async || {
        assert_eq!(stats(&runtime).await.pool_size, 3);
        eventually("the pool shrinks", async || stats(&runtime).await.pool_size == 1).await;
    };
    let outputs = put_through(&runtime.stage("double"), 200, worker, watch_it_shrink).await?;

    assert_eq!(outputs, Vec::from_iter((0..200).map(|n| (![41, 42, 43, 77].contains(&n)).then_some(n * 2))));
    let StageStats { messages_in, messages_out, crashes, dead_letters, .. } = stats(&runtime).await;
    assert_eq!((messages_in, messages_out, crashes, dead_letters), (200, 196, 3, 4));
    assert_eq!(cluster.client().list_values(&KeyRange::prefix("dead-letters/double/")).await?.1.len(), 4);
    Ok(())
}

#[tokio::test]
async fn a_flood_of_bad_messages_leaves_only_the_latest_dead_letters() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let rejected = |offset| Rejected { offset, record: "bad".into(), cause: anyhow::anyhow!("bad") };
    runtime(&cluster, "a").stage("strict").dead_letters(0, &Vec::from_iter((0..14_000).map(rejected))).await?;
    let (_, letters) = cluster.client().list_values(&KeyRange::prefix("dead-letters/")).await?;
    assert_eq!(letters.len(), 10_000);
    assert!(letters[0].0.ends_with("04000"));
    Ok(())
}

#[tokio::test]
async fn the_example_counts_each_line_once_even_with_two_owners() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let (grid, lines) = (cluster.client(), cluster.client().partition("lines", 0));
    for instance in ["a", "b"] {
        let (stage, grid) = (runtime(&cluster, instance).stage("line-lengths"), grid.clone());
        stage.clone().supervise(move || line_lengths::count(stage.clone(), grid.clone(), 0));
    }
    for _ in 0..20 {
        lines.append(vec!["one".into(), "two".into(), "three".into()]).await?;
    }
    let is_done = async || grid.get("lines/offset/0").await.is_ok_and(|(_, offset)| offset == Some("60".into()));
    eventually("every line is counted", is_done).await;
    assert_eq!(grid.read(&[], &["lines/length/3", "lines/length/5"]).await?.counters, [Some(40), Some(20)]);
    Ok(())
}
