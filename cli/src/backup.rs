//! `tallygrid backup` and `tallygrid restore`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Subcommand;
use clap::builder::{PathBufValueParser, TypedValueParser};
use tallygrid_pipeline::backup::{self, Backup, Contents};

use crate::Global;
use crate::serve::stop_requests;

/// The name of a backup whose path is only a folder.
const FILE_IN_FOLDER: &str = "tallygrid.backup";

#[derive(Subcommand)]
pub enum Command {
    /// Write a consistent backup of a running system: keys, streams, baskets and tweets
    #[command(after_help = "It covers every keyspace, unless --keyspace names one.\n\n\
                            Example:\n  tallygrid backup monday.backup")]
    Backup {
        /// The file to write, or a folder for tallygrid.backup. An earlier backup is replaced once the new one is whole
        #[arg(value_parser = PathBufValueParser::new().map(file_at))]
        path: PathBuf,
    },
    /// Restore a backup into a running, empty system of any size
    #[command(
        after_help = "It covers every keyspace, unless --keyspace names one. If it is interrupted, run it again.\n\n\
                            Examples:\n  tallygrid restore monday.backup --check\n  tallygrid restore monday.backup"
    )]
    Restore {
        /// The backup, or a folder that has tallygrid.backup
        #[arg(value_parser = PathBufValueParser::new().map(file_at))]
        path: PathBuf,
        /// Only check the file and say what it holds; this needs no server
        #[arg(long)]
        check: bool,
    },
}

fn file_at(path: PathBuf) -> PathBuf {
    if path.is_dir() { path.join(FILE_IN_FOLDER) } else { path }
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let keyspaces = match command {
        Command::Backup { path } => {
            let grid = global.client()?;
            let keyspaces = match global.named_keyspace() {
                Some(_) => vec![grid],
                None => grid.keyspaces().await?.iter().map(|keyspace| grid.in_keyspace(&keyspace.name)).collect(),
            };
            let contents = backup::take(&keyspaces, &path, &stop_requests(false)?).await?;
            eprintln!("Wrote {} bytes to {}.", path.metadata()?.len(), path.display());
            contents
        }
        Command::Restore { path, check } => {
            let mut backup = Backup::open(&path)?;
            if let Some(name) = global.named_keyspace() {
                let names: Vec<_> = backup.keyspaces.iter().map(|contents| contents.keyspace.name.clone()).collect();
                backup.keyspaces.retain(|contents| contents.keyspace.name == name);
                ensure!(
                    !backup.keyspaces.is_empty(),
                    "the backup has no keyspace `{name}`, only: {}",
                    names.join(", ")
                );
            }
            eprintln!("The backup is whole, and was taken at {}.", backup.time);
            if !check {
                backup.restore(&global.client()?).await?;
                eprintln!("Restored. The pipelines go on from where they were.");
            }
            backup.keyspaces
        }
    };
    let mut rows = global.rows(&["keyspace", "partitions", "keys", "records", "readings", "tweets"]);
    for Contents { keyspace, keys, records, readings, tweets, .. } in keyspaces {
        let (name, partitions) = (keyspace.name.into(), keyspace.partitions.into());
        rows.write([name, partitions, keys.into(), records.into(), readings.into(), tweets.into()])?;
    }
    rows.finish()
}
