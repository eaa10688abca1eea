//! A sample of real events, against a reference that shares no code with the pipeline. `tests/shared/tweets` runs it.

use std::process::Command;

use super::*;

/// Made up, with words and a phrase that the sample has.
const OTHER_LEXICON: &str = "river\t2\nthe river ação\t-4\nlove\t3\n東京\t1\n";

async fn check(store: &[&str], lexicon: Option<&str>) -> Result<()> {
    let sample = std::env::var("TWEET_SAMPLE").context("set TWEET_SAMPLE to the sample's path")?;
    let reference = concat!(env!("CARGO_MANIFEST_DIR"), "/shared/tweet_reference.py");
    let expected = Command::new("python3").args([reference, &sample]).args(lexicon).output()?;
    let expected: Value = serde_json::from_slice(&expected.stdout).context(String::from_utf8(expected.stderr)?)?;

    let response = format!("{FEED}{}", std::fs::read_to_string(&sample)?);
    let (first, again) = (serve(vec![response.clone()]).await?, serve(vec![response]).await?);
    let lexicon = lexicon.into_iter().flat_map(|path| ["--lexicon", path]);
    let cluster = cluster(1).args(["--source", &first]).args(store.to_vec()).args(lexicon).start().await?;
    remote(&cluster, 1)?.stored(103).await?;
    let (tweets, users) = (rows(&cluster, &["tweets", "list"]).await?, rows(&cluster, &["tweets", "users"]).await?);
    let counts = [&tweets, &users, &rows(&cluster, &["dead-letters"]).await?].map(|rows| rows.as_array().map(Vec::len));
    assert_eq!(counts, [Some(161), Some(159), Some(3)]);
    assert_same(&tweets, &expected["tweets"]);
    assert_same(&users, &expected["users"]);

    cluster.run(&["tweets", "load", &again, "--wait"]).await?;
    assert_eq!(remote(&cluster, 1)?.stored(0).await?.offset, 206);
    assert_eq!(rows(&cluster, &["tweets", "list"]).await?, tweets);
    assert_eq!(rows(&cluster, &["tweets", "users"]).await?, users);
    Ok(())
}

/// Numbers are compared by value, since one side writes 0 and the other 0.0.
fn assert_same(rows: &Value, expected: &Value) {
    let by_value = |rows: &Value| -> Vec<Vec<(String, Value)>> {
        let cell = |(name, cell): (&String, &Value)| (name.clone(), cell.as_f64().map_or(cell.clone(), Into::into));
        rows.as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_object)
            .map(|row| row.iter().map(cell).collect())
            .collect()
    };
    let (rows, expected) = (by_value(rows), by_value(expected));
    assert_eq!(rows.len(), expected.len());
    rows.iter().zip(&expected).for_each(|(row, expected)| assert_eq!(row, expected));
}

#[tokio::test]
#[ignore = "needs the sample"]
async fn the_sample_gives_the_reference_rows_in_both_stores_and_with_another_lexicon() -> Result<()> {
    check(&[], None).await?;
    let database = Database::postgres().await?;
    check(&["--tweet-store", database.url()], None).await?;
    let lexicon = tempfile::NamedTempFile::new()?;
    std::fs::write(&lexicon, OTHER_LEXICON)?;
    check(&[], lexicon.path().to_str()).await
}
