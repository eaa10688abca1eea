//! Bad files, unfit systems, and commands that are cut off.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use tallygrid_proto::v1::RollupRequest;
use tallygrid_proto::v1::metering_service_client::MeteringServiceClient;

use super::*;

#[tokio::test]
async fn a_bad_file_or_an_unfit_system_is_refused_before_anything_changes() -> Result<()> {
    let source = system(1, "timezone = 'Europe/Madrid'").start().await?;
    ingest(&source, &readings(0..METERS, 0..30)).await?;
    assert_refused(&source, &["backup", &path(&source, "readings.csv")], "exists and is not a backup").await;
    source.run(&["backup", &path(&source, "")]).await?;
    source.run(&["restore", &path(&source, "tallygrid.backup"), "--check"]).await?;
    back_up(&source).await?;
    let backup = back_up(&source).await?;
    assert_eq!(fs::metadata(&backup)?.permissions().mode() & 0o777, 0o600);
    assert_refused(&source, &["restore", &backup], "is not empty").await;

    let unfit = [("partitions = 3", "`partitions = 2`"), ("partitions = 2\ntimezone = 'UTC'", "\"Europe/Madrid\"`")];
    for (config, remedy) in unfit {
        assert_refused(&cluster(1).config(config).start().await?, &["restore", &backup], remedy).await;
    }

    let (target, whole) = (system(1, "").start().await?, fs::read(&backup)?);
    let changed = |at: usize| [&whole[..at], &[whole[at] ^ 2], &whole[at + 1..]].concat();
    let bad_files = [
        (whole[..whole.len() / 2].to_vec(), "cut short"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (changed(whole.len() - 1), "damaged"),
        ([&whole[..], b"\n"].concat(), "follows its end"),
        (changed(16), "has format 3"),
        (Vec::new(), "not a tallygrid backup"),
    ];
    for (bytes, cause) in bad_files {
        fs::write(path(&target, "bad"), bytes)?;
        assert_refused(&target, &["restore", &path(&target, "bad")], cause).await;
    }
    assert_refused(&target, &["restore", &backup, "--keyspace", "other"], "no keyspace `other`").await;
    target.run(&["restore", &backup, "--check"]).await?;
    assert_eq!(target.client().get("runtime/restore").await?.1, None);

    // The time zone comes with the backup, since this system's config names none.
    target.run(&["restore", &backup]).await?;
    target.run(&["verify"]).await?;
    assert_eq!(table(&target, "rollup all day").await?, table(&source, "rollup all day").await?);
    assert_refused(&target, &["restore", &backup], "restored here already").await;
    Ok(())
}

#[tokio::test]
async fn an_interrupted_restore_shows_until_it_is_run_again() -> Result<()> {
    let source = system(1, "").start().await?;
    let other = path(&source, "other");
    source.run(&["backup", &other]).await?;
    load_into_baskets(&source, 25).await?;
    ingest(&source, &readings(0..METERS, 25..49)).await?;
    let backup = back_up(&source).await?;
    source.down().await?;

    // With the writers paused, the restore gets as far as the baskets.
    let target = system(1, "").start().await?;
    target.run(&["pause", "writer"]).await?;
    let (mut restore, grid) = (target.command(&["restore", &backup]).stderr(Stdio::null()).spawn()?, target.client());
    let has_keys = async || grid.read(&[], &["metering/loads"]).await.is_ok_and(|read| read.counters[0].is_some());
    eventually("the keys are restored", has_keys).await;
    restore.kill().await?;
    target.restart(1).await?;

    let is_shown = async || target.run(&["status"]).await.is_err_and(|error| error.to_string().contains("interrupted"));
    eventually("the status says so", is_shown).await;
    let mut metering = MeteringServiceClient::new(tallygrid_proto::transport::channel(target.address(1))?);
    let refusal = metering.rollup(RollupRequest::default()).await.err().context("half of the totals were served")?;
    assert!(refusal.message().contains("a restore is under way"), "{refusal}");
    assert_refused(&target, &["backup", &path(&target, "half")], "a restore is under way").await;
    assert_refused(&target, &["restore", &other], "part of another backup").await;

    target.run(&["resume", "writer"]).await?;
    target.run(&["restore", &backup]).await?;
    target.wait_ready().await?;
    assert_totals(&target, 2).await?;
    assert_eq!(table(&target, "readings m7").await?.len(), 49);
    Ok(())
}

#[tokio::test]
async fn a_backup_that_is_stopped_leaves_nothing_and_one_that_is_killed_leaves_only_a_lease() -> Result<()> {
    let source = system(1, "").grid_only().service(["tweets"]).start().await?;
    let (stream, backup) = (source.client().partition("tweets", 0), back_up(&source).await?);
    let earlier = fs::read(&backup)?;
    stream.append(vec!["{}".into()]).await?;
    eventually("the stream is trimmed", async || stream.describe().await.is_ok_and(|now| now.start_offset > 0)).await;
    // A backup now waits for the tweet store, with the stream held.
    source.pause(2).await?;

    for (signal, holds_left) in [("-TERM", 0), ("-KILL", 1)] {
        let mut run = source.command(&["backup", &backup]).stderr(Stdio::null()).spawn()?;
        eventually("the stream is held", async || stream.describe().await.is_ok_and(|now| now.holds.len() == 2)).await;
        let kill = format!("kill {signal} {}", run.id().context("the backup has ended")?);
        tokio::process::Command::new("sh").args(["-c", &kill]).status().await?;
        assert!(!run.wait().await?.success());

        let extent = stream.describe().await?;
        assert_eq!((extent.holds.len() - 1, extent.leases.len()), (holds_left, holds_left));
        let partial =
            fs::read_dir(source.folder())?.flatten().filter(|file| file.path().extension() == Some("partial".as_ref()));
        assert_eq!(partial.count(), holds_left);
        assert_eq!(fs::read(&backup)?, earlier);
    }

    // The same consumer, with a lease that need not be waited for.
    let consumer = stream.describe().await?.leases.into_keys().next().context("no lease")?;
    stream.hold_for(&consumer, 0, std::time::Duration::from_millis(1)).await?;
    let has_lapsed = async || {
        stream.append(vec!["{}".into()]).await.is_ok() && stream.describe().await.is_ok_and(|now| now.holds.len() == 1)
    };
    eventually("an append ends the lease", has_lapsed).await;
    Ok(())
}

#[tokio::test]
async fn a_record_that_another_wrote_between_two_runs_does_not_pass_for_the_backups() -> Result<()> {
    let source = system(1, "").grid_only().start().await?;
    source.run(&["streams", "append", "orders", "saved"]).await?;
    let backup = back_up(&source).await?;
    let earlier = system(1, "").grid_only().start().await?;
    earlier.run(&["restore", &backup]).await?;
    let finished = earlier.client().get("runtime/restore").await?.1.context("the restore left no mark")?;
    let begun = str::from_utf8(&finished)?.replace("true", "false");

    // Each is as a run leaves it that dies at once.
    for stream in ["orders", "other"] {
        let target = system(1, "").grid_only().start().await?;
        target.run(&["kv", "put", "runtime/restore", &begun]).await?;
        target.run(&["streams", "append", stream, "foreign"]).await?;
        assert_refused(&target, &["restore", &backup], &format!("`{stream}` has been written to")).await;
        assert_refused(&target, &["status"], "interrupted").await;
    }
    Ok(())
}
