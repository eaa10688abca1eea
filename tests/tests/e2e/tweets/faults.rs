//! A service that writes to PostgreSQL, under load, while the database stops or crawls and the service is killed.

use anyhow::ensure;
use tokio::time::sleep;

use super::*;

const NODE: u32 = 1;
const SERVICE: u32 = 2;
const SENT_AT_ONCE: u64 = 100;
/// How far the service's memory may rise while a backlog builds.
const GROWTH_MIB: u64 = 24;

struct Load {
    service: Remote,
    per_second: u64,
    accepted: u64,
    end_offset: u64,
}

impl Load {
    async fn send(&mut self, tweets: u64) -> Result<()> {
        for _ in 0..tweets / SENT_AT_ONCE {
            let pace = sleep(Duration::from_millis(1000 * SENT_AT_ONCE / self.per_second));
            self.end_offset = send(&self.service, self.accepted..self.accepted + SENT_AT_ONCE).await?;
            pace.await;
            self.accepted += SENT_AT_ONCE;
        }
        Ok(())
    }

    async fn send_while_killing(
        &mut self,
        cluster: &Cluster,
        tweets: u64,
        kills: u64,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let longest_gap_ms = 2000 * tweets / self.per_second / kills;
        let killing = async {
            for _ in 0..kills {
                sleep(Duration::from_millis(random.u64(..longest_gap_ms))).await;
                cluster.kill(SERVICE).await?;
                cluster.restart(SERVICE).await?;
            }
            cluster.wait_ready().await
        };
        tokio::try_join!(self.send(tweets), killing).map(drop)
    }

    /// The first tweets fill the queues. All the rest must wait in the stream.
    async fn send_into_a_backlog(&mut self, cluster: &Cluster, tweets: u64, what: &str) -> Result<()> {
        let enough = self.accepted + tweets;
        self.send(4000).await?;
        let (before, mut peak, mut lag) = (resident_mib(cluster, SERVICE)?, 0, 0);
        while self.accepted < enough || lag < tweets / 3 {
            ensure!(self.accepted < enough + tweets * 3, "{what}, yet no backlog builds in the stream");
            self.send(1000).await?;
            peak = peak.max(resident_mib(cluster, SERVICE)?);
            lag = figures(cluster, SERVICE, "tweet-split").await?["lag"].as_u64().unwrap_or(0);
        }
        println!("{what}: {lag} tweets wait in the stream; the service went from {before} to at most {peak} MiB");
        assert!(peak <= before + GROWTH_MIB);
        Ok(())
    }
}

fn resident_mib(cluster: &Cluster, process: u32) -> Result<u64> {
    let id = cluster.process_id(process).context("it has stopped")?.to_string();
    let listed = std::process::Command::new("ps").args(["-o", "rss=", "-p", &id]).output()?;
    Ok(String::from_utf8(listed.stdout)?.trim().parse::<u64>()? / 1024)
}

/// Each phase sends `tweets`. The node's embedded store takes the same stream with no faults, for comparison.
async fn survive(per_second: u64, tweets: u64, kills: u64) -> Result<()> {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let database = Database::postgres().await?;
    let cluster = cluster(1).service(["tweets", "--store", database.url()]).start().await?;
    let mut load = Load { service: remote(&cluster, SERVICE)?, per_second, accepted: 0, end_offset: 0 };
    let sink = async || figures(&cluster, SERVICE, "tweet-sink").await;
    load.send(1000).await?;
    load.service.stored(load.end_offset).await?;
    let write_seconds = sink().await?["execution_seconds"]["mean"].as_f64().context("no mean")?;

    database.kill()?;
    load.send_into_a_backlog(&cluster, tweets, "database stopped").await?;
    assert_eq!(sink().await?["waiting"], 1);
    database.start().await?;
    load.send_while_killing(&cluster, tweets / 3, kills, &mut random).await?;
    load.service.stored(load.end_offset).await?;

    let sql = database.url().parse::<PostgresUrl>()?.connect().await?;
    let crawl = format!(
        "CREATE TABLE pace AS SELECT {write_seconds} * 99 AS seconds;
         CREATE FUNCTION crawl() RETURNS trigger AS 'BEGIN PERFORM pg_sleep(seconds) FROM pace; RETURN NULL; END' LANGUAGE plpgsql;
         CREATE TRIGGER crawl AFTER UPDATE ON tweet_store EXECUTE FUNCTION crawl()"
    );
    sql.batch_execute(&crawl).await?;
    load.send_into_a_backlog(&cluster, tweets, "writes slowed a hundredfold").await?;
    load.send_while_killing(&cluster, tweets / 6, kills / 2, &mut random).await?;
    sql.batch_execute("DELETE FROM pace").await?;

    let stored = contents(&load.service, load.end_offset).await?;
    assert_first_made_up(&stored.0, load.accepted);
    assert!(stored == contents(&remote(&cluster, NODE)?, load.end_offset).await?, "the two stores differ");
    println!("{} tweets accepted, and each is stored once", load.accepted);
    Ok(())
}

#[tokio::test]
async fn every_accepted_tweet_is_stored_once_through_an_outage_a_slow_sink_and_kills() -> Result<()> {
    survive(4000, 6000, 2).await
}

#[tokio::test]
#[ignore = "takes three minutes"]
async fn memory_stays_flat_through_a_minute_without_the_database() -> Result<()> {
    survive(1000, 60_000, 12).await
}
