//! `tallygrid kv`: values and counters. Each command is one batch or one snapshot.

use anyhow::{Context, ensure};
use clap::Subcommand;
use tallygrid_client::{Batch, KeyRange};

use crate::Global;
use crate::output::Cell;

#[derive(Subcommand)]
pub enum Command {
    /// Read values at one version; a key without one has an empty cell
    Get {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Set a value
    Put {
        key: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
    },
    /// Add to counters, all or none
    #[command(after_help = "Example:\n  tallygrid kv add stock/apples=-3 sold/apples=3")]
    Add {
        #[arg(required = true, value_name = "KEY=DELTA", value_parser = increment)]
        increments: Vec<(String, i64)>,
    },
    /// Read counters at one version
    Count {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
    },
    /// Remove values, all or none
    Delete {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        /// Remove counters instead
        #[arg(long)]
        counters: bool,
    },
    /// List the values whose keys start with a prefix, in order and at one version
    Scan {
        #[arg(default_value = "")]
        prefix: String,
        /// List counters instead
        #[arg(long)]
        counters: bool,
    },
    /// Print each change to the keys that start with a prefix, until interrupted
    Watch {
        #[arg(default_value = "")]
        prefix: String,
        /// Start after this version instead of now
        #[arg(long, value_name = "VERSION")]
        after: Option<u64>,
    },
}

fn increment(argument: &str) -> anyhow::Result<(String, i64)> {
    let (key, delta) = argument.rsplit_once('=').context("write it as KEY=DELTA")?;
    ensure!(!key.is_empty(), "the key is empty");
    Ok((key.into(), delta.parse().ok().with_context(|| format!("`{delta}` is not a whole number that fits 64 bits"))?))
}

/// A value that is not UTF-8 is shown with its other bytes escaped.
pub fn shown(value: &[u8]) -> Cell<'_> {
    str::from_utf8(value).map_or_else(|_| value.escape_ascii().to_string().into(), Cell::from)
}

pub async fn run(command: Command, global: &Global) -> anyhow::Result<()> {
    let client = global.client()?;
    let commit = async |build: &dyn Fn(&mut Batch)| {
        let mut batch = Batch::new();
        build(&mut batch);
        let version = client.commit(batch).await?;
        eprintln!("Committed at version {version}.");
        anyhow::Ok(())
    };
    let keys_and_values = || global.rows(&["key", "value"]);
    match command {
        Command::Put { key, value } => commit(&|batch| _ = batch.put(&key, &value)).await,
        Command::Add { increments } => {
            commit(&|batch| increments.iter().for_each(|(key, delta)| _ = batch.add(key, *delta))).await
        }
        Command::Delete { keys, counters } => {
            let delete = if counters { Batch::delete_counter } else { Batch::delete };
            commit(&|batch| keys.iter().for_each(|key| _ = delete(batch, key))).await
        }
        Command::Get { keys } => {
            let (values, mut rows) = (client.read(&keys, &[]).await?.values, keys_and_values());
            for (key, value) in keys.iter().zip(&values) {
                rows.write([key.into(), value.as_deref().map_or(Cell::Empty, shown)])?;
            }
            rows.finish()
        }
        Command::Count { keys } => {
            let (totals, mut rows) = (client.read(&[], &keys).await?.counters, keys_and_values());
            for (key, total) in keys.iter().zip(totals) {
                rows.write([key.into(), Cell::number(total.unwrap_or(0))])?;
            }
            rows.finish()
        }
        Command::Scan { prefix, counters: false } => {
            let (mut scan, mut rows) = (client.scan_values(&KeyRange::prefix(prefix)).await?, keys_and_values());
            while let Some(page) = scan.next_page().await? {
                page.iter().try_for_each(|(key, value)| rows.write([key.into(), shown(value)]))?;
            }
            rows.finish()
        }
        Command::Scan { prefix, counters: true } => {
            let (mut scan, mut rows) = (client.scan_counters(&KeyRange::prefix(prefix)).await?, keys_and_values());
            while let Some(page) = scan.next_page().await? {
                page.iter().try_for_each(|(key, total)| rows.write([key.into(), Cell::number(total)]))?;
            }
            rows.finish()
        }
        Command::Watch { prefix, after } => {
            let mut watch = client.watch(&prefix, after).await?;
            let mut rows = global.rows(&["version", "change", "key", "value"]);
            loop {
                let batch = watch.next().await?;
                let deletes = batch.deletes.iter().map(|key| ("delete", key, Cell::Empty));
                let counter_deletes = batch.counter_deletes.iter().map(|key| ("delete-counter", key, Cell::Empty));
                let puts = batch.puts.iter().map(|put| ("put", &put.key, shown(&put.value)));
                let increments = batch.increments.iter().map(|add| ("add", &add.key, Cell::number(add.delta)));
                for (change, key, value) in deletes.chain(counter_deletes).chain(puts).chain(increments) {
                    rows.write([Cell::number(batch.version), change.into(), key.into(), value])?;
                }
                rows.flush()?;
            }
        }
    }
}
