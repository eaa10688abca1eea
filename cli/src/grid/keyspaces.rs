//! `tallygrid keyspaces`.

use anyhow::{Context, Result};
use clap::{Subcommand, value_parser};
use tallygrid_proto::v1::Keyspace;

use crate::Global;

#[derive(Subcommand)]
pub enum Command {
    /// Show each keyspace, and the nodes that order its writes
    List,
    /// Make a keyspace, with a sequencer, shards and streams of its own. Commands reach it with --keyspace
    Create {
        name: String,
        /// Fixed from then on [default: as many as the default keyspace has]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        shards: Option<u32>,
        /// Of each stream; fixed from then on [default: as many as the default keyspace has]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        partitions: Option<u32>,
    },
    /// Delete a keyspace, with all its keys and streams, for good
    Drop { name: String },
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let client = global.client()?;
    match command {
        Command::List => show(&client.keyspaces().await?, global),
        Command::Create { name, shards, partitions } => {
            show(&[client.create_keyspace(&name, shards, partitions).await?], global)
        }
        Command::Drop { name } => {
            let named = client.keyspaces().await?.into_iter().find(|keyspace| keyspace.name == name);
            client.drop_keyspace(&named.with_context(|| format!("there is no keyspace `{name}`"))?).await?;
            eprintln!("Dropped the keyspace {name}.");
            Ok(())
        }
    }
}

fn show(keyspaces: &[Keyspace], global: &Global) -> Result<()> {
    let mut rows = global.rows(&["keyspace", "shards", "partitions", "sequencer_nodes"]);
    for Keyspace { name, shards, partitions, sequencer_nodes, .. } in keyspaces {
        let nodes: Vec<String> = sequencer_nodes.iter().map(u32::to_string).collect();
        rows.write([name.into(), (*shards).into(), (*partitions).into(), nodes.join(" ").into()])?;
    }
    rows.finish()
}
