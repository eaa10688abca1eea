//! The chaos suite, in brief.

use std::fs;

use tallygrid_tests::{Plan, Run};

use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_finds_no_anomaly_and_leaves_its_report() -> Result<()> {
    let (folder, plan) =
        (tempfile::tempdir()?, &Plan::from_options("--faults kill,partition,drop-replies --duration 5s --rate 300")?);
    let verdict = Run { plan, binary: binary(), folder: folder.path(), planted_bug: None }.execute().await?;
    assert!(verdict.anomalies().next().is_none(), "{verdict}");
    assert!(verdict.answered() > 0 && !verdict.history.faults.is_empty(), "{verdict}");
    assert!(fs::read_to_string(&verdict.report)?.contains(&verdict.history.faults[0].description));
    assert!(fs::read_to_string(folder.path().join("list-append.edn"))?.contains(":type :ok"));
    Ok(())
}

#[tokio::test]
async fn a_run_leaves_a_folder_of_other_files_alone() -> Result<()> {
    let (folder, plan) = (tempfile::tempdir()?, &Plan::from_options("")?);
    fs::write(folder.path().join("report.html"), "mine")?;
    assert!(Run { plan, binary: binary(), folder: folder.path(), planted_bug: None }.execute().await.is_err());
    assert_eq!(fs::read_to_string(folder.path().join("report.html"))?, "mine");
    Ok(())
}
