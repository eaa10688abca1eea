//! Baskets move while readings arrive, and writers, routers and databases are killed under them.

use std::cell::Cell;
use std::time::Duration;

use tallygrid_cluster::databases::Database;
use tokio::time::sleep;

use super::*;

const ROUTERS: [u32; 2] = [2, 3];
const WRITERS: [u32; 4] = [4, 5, 6, 7];
/// The writer that is never killed, and so takes the commands.
const ADMIN: u32 = 4;
const OPERATIONS: [&str; 7] = [
    "widen 2024-12 --copies 4",
    "thin 2024-12 --copies 2",
    "drain c-postgres",
    "drain c-postgres --undo",
    "drain b",
    "drain b --undo",
    "drain d-clickhouse",
];

/// Set `TALLYGRID_SEED` to choose the faults.
#[tokio::test]
async fn no_row_is_lost_or_doubled_and_no_read_is_short_while_baskets_move_under_faults() -> Result<()> {
    let seed = std::env::var("TALLYGRID_SEED").map_or(Ok(6), |seed| seed.parse())?;
    eprintln!("seed {seed}");
    let databases = [Database::postgres().await?, Database::clickhouse().await?];
    let cluster = services(&[
        &["router"],
        &["router"],
        &["writer", "--server-name", "a"],
        &["writer", "--server-name", "b"],
        &["writer", "--server-name", "c", "--store", databases[0].url()],
        &["writer", "--server-name", "d", "--store", databases[1].url()],
    ]);
    let cluster = cluster.start().await?;
    baskets(&cluster, ADMIN, "set --baskets 4").await?;
    // Long names make a basket's copy take several pages, so that a crash can fall between them.
    let feed = Feed::new(&cluster, (0..9000).map(|number| format!("{number:0500}")));
    feed.hours([0, 24]).await?;
    feed.trimmed().await?;

    let (is_over, reads) = (Cell::new(false), Cell::new(0));
    let ingest = async {
        let mut random = fastrand::Rng::with_seed(seed);
        while !is_over.get() {
            feed.append(random.i64(0..48), &feed.meters[random.usize(..8900)..][..100]).await?;
            sleep(Duration::from_millis(200)).await;
        }
        anyhow::Ok(())
    };
    let read = async {
        while !is_over.get() {
            reads.set(reads.get() + u32::from(feed.check().await.is_ok()));
            sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    };
    let operate = async {
        let mut random = fastrand::Rng::with_seed(seed);
        for (round, operation) in OPERATIONS.into_iter().enumerate() {
            // A router sleeps through the change, and wakes with the old config and a run in hand.
            let sleeper = ROUTERS[round % 2];
            cluster.pause(sleeper).await?;
            baskets(&cluster, ADMIN, operation).await?;
            sleep(Duration::from_millis(random.u64(..300))).await;
            cluster.resume(sleeper).await?;
            let database = &databases[random.usize(..2)];
            cluster.kill(WRITERS[random.usize(1..4)]).await?;
            database.kill()?;
            sleep(Duration::from_millis(random.u64(..300))).await;
            database.start().await?;
            cluster.heal().await?;
            // Some changes are made while the one before is still under way.
            if round % 2 == 0 {
                settled(&cluster, ADMIN).await?;
            }
        }
        is_over.set(true);
        Ok(())
    };
    tokio::try_join!(ingest, read, operate)?;
    assert!(reads.get() > 0, "no read succeeded under the faults");

    feed.stored().await;
    let rows = settled(&cluster, ADMIN).await?;
    assert_eq!((rows.values().sum::<usize>(), rows.get("d-clickhouse")), (2 * feed.rows(), None));
    // Each basket is on two of these three, so each copy is read alone once.
    for writer in &WRITERS[..3] {
        cluster.kill(*writer).await?;
        feed.check().await?;
        cluster.heal().await?;
        cluster.wait_ready().await?;
    }
    Ok(())
}
