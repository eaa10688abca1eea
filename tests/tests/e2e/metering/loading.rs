//! Loads that go wrong, are cut off, or never end.

use std::process::Stdio;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::*;

#[tokio::test]
async fn the_demo_checks_its_totals_after_killing_the_leader() -> Result<()> {
    let mut demo = tokio::process::Command::new(binary());
    let output = demo.args(["demo", "--meters", "200", "--days", "7"]).kill_on_drop(true).output().await?;
    let story = String::from_utf8(output.stderr)?;
    assert!(output.status.success() && story.contains("Killed node") && story.contains("All 112 daily"), "{story}");
    Ok(())
}

#[tokio::test]
async fn bad_rows_are_told_and_counted_while_the_rest_load() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let path = file(&cluster, "readings.csv", &format!("{HEADER}\n{}", hourly("m", ["10", "", "oops", "13"])))?;
    let output = cluster.command(&["ingest", &path, "--wait", "--format", "csv"]).output().await?;
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stdout)?.ends_with(",2,1,1\n"));
    assert!(String::from_utf8(output.stderr)?.contains("line 4: the value `oops` is not a number"));
    assert_eq!(totals(&cluster, "all day").await?, ["all,2024-03-05,3"]);
    Ok(())
}

#[tokio::test]
async fn a_refused_file_and_a_dry_run_store_nothing() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let refusal = ingest(&cluster, &hourly("m", [5, 2, 6, 3, 7, 1, 4, 2, 9])).await.unwrap_err();
    assert!(refusal.to_string().contains("--kind interval"), "{refusal}");
    let refusal = ingest(&cluster, "m,2024-03-05 01:00,1\n").await.unwrap_err();
    assert!(refusal.to_string().contains("--timezone"), "{refusal}");
    let path = file(&cluster, "readings.csv", &format!("{HEADER}\n{}", hourly("m", [1, 2])))?;
    assert_eq!(ask(&cluster, &format!("ingest {path} --dry-run --wait"), "loaded").await?, ["2"]);

    assert!(ask(&cluster, "loads", "load").await?.is_empty());
    ingest(&cluster, &hourly("other", [1, 8])).await?;
    assert_eq!(totals(&cluster, "meter day").await?, ["other,2024-03-05,7"]);
    Ok(())
}

#[tokio::test]
async fn a_live_feed_shows_in_a_live_view_and_can_be_cut_off_and_run_again() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let mut view = cluster.command(&["rollup", "all", "day", "--follow", "--format", "csv"]);
    let mut view = view.stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(view.stdout.take().unwrap()).lines();
    let mut feed = cluster.command(&["ingest", "-"]).stdin(Stdio::piped()).spawn()?;
    let mut pipe = feed.stdin.take().unwrap();

    let rows = hourly("m", [100, 101, 103, 107]);
    let mut unsent = rows.split_inclusive('\n');
    pipe.write_all(format!("{HEADER}\n{}", unsent.next().unwrap()).as_bytes()).await?;
    for (row, total) in unsent.zip([1, 3]) {
        pipe.write_all(row.as_bytes()).await?;
        let shown = async {
            while !lines.next_line().await.unwrap().unwrap().starts_with(&format!("all,2024-03-05,{total},")) {}
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), shown).await?;
    }
    feed.kill().await?;

    ingest(&cluster, &rows).await?;
    assert_eq!(totals(&cluster, "all day").await?, ["all,2024-03-05,7"]);
    Ok(())
}

#[tokio::test]
async fn the_last_of_many_corrections_counts_though_they_travel_in_different_calls() -> Result<()> {
    let cluster = cluster(1).start().await?;
    // Long ids fill a call with few readings.
    let filler = "f".repeat(500);
    let mut rows = hourly("m", [0]);
    for version in 1..=8 {
        rows += &format!("m,2024-03-05T01:00Z,{version}\n");
        rows.extend((0..100).map(|meter| hourly(&format!("{filler}/{version}/{meter}"), [1; 60])));
    }
    ingest(&cluster, &rows).await?;
    assert_eq!(totals(&cluster, "all month").await?, ["all,2024-03,8"]);
    Ok(())
}

#[tokio::test]
async fn power_is_turned_into_amounts_and_quantities_stay_apart() -> Result<()> {
    let cluster = cluster(1).start().await?;
    let path = file(&cluster, "wide.csv", "time;Import;Export\n2024-03-05T23:30Z;4;1\n2024-03-06T00:00Z;2,5;0\n")?;
    let flags = "--meter pv --value-column import --value-column export --kind power --stamp end --wait";
    assert_eq!(ask(&cluster, &format!("ingest {path} {flags}"), "loaded").await?, ["4"]);
    let rows = ask(&cluster, "rollup all day", "period,quantity,total").await?;
    assert_eq!(rows, ["2024-03-05,Export,0.5", "2024-03-05,Import,3.25"]);
    Ok(())
}

#[tokio::test]
async fn a_wait_names_the_basket_server_that_another_process_lacks() -> Result<()> {
    let front = cluster(1).grid_only().service(["ingest", "enrichment", "analysis"]);
    let cluster = front.service(["router", "writer"]).service(["writer"]).start().await?;
    cluster.down().await?;
    // The front keeps no data.
    for process in [1, 3, 4] {
        fs::remove_dir_all(cluster.data_folder(process))?;
    }
    for process in 1..=3 {
        cluster.restart(process).await?;
    }
    let path = file(&cluster, "readings.csv", &format!("{HEADER}\n{}", hourly("m", [1, 2])))?;
    let mut load = cluster.command(&["ingest", &path, "--wait", "--addr", cluster.address(2)]);
    let mut load = load.stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(load.stderr.take().unwrap()).lines();
    let told = async { while !lines.next_line().await.unwrap().unwrap().contains("a basket server for each copy") {} };
    tokio::time::timeout(std::time::Duration::from_secs(60), told).await?;
    cluster.restart(4).await?;
    assert!(load.wait().await?.success());
    Ok(())
}
