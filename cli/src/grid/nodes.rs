//! `tallygrid nodes`.

use anyhow::{Context, Result};
use clap::Subcommand;
use indicatif::ProgressBar;
use tallygrid_client::{Client, DEFAULT_PATIENCE};
use tallygrid_proto::v1::{Member, MemberState};

use crate::Global;
use crate::baskets::Tenants;

#[derive(Subcommand)]
#[command(after_help = "To add a node, start it with `tallygrid up --join ADDR` or `tallygrid node --join ADDR`.")]
pub enum Command {
    /// Show each node, with its zone and its share of the replicas
    List,
    /// Move every replica and basket off a node, which stays a member
    Drain { node: u32 },
    /// Let a drained node have its share again
    Undrain { node: u32 },
    /// Drain a node, running or lost, and forget it for good. If it runs, it stops
    Remove { node: u32 },
    /// Return once every replica is where it belongs
    Wait,
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let client = global.client()?;
    match command {
        Command::List => {}
        Command::Drain { node } => {
            let tenants = tenants(&client, node).await?;
            tenants.check_drain().await?;
            let version = client.drain_node(node).await?;
            tenants.drain().await?;
            wait(&client, version).await?;
        }
        Command::Undrain { node } => {
            let version = client.undrain_node(node).await?;
            tenants(&client, node).await?.undrain().await?;
            wait(&client, version).await?;
        }
        Command::Remove { node } => return list(&remove(&client, &global.addr, node).await?, global).await,
        Command::Wait => wait(&client, 0).await?,
    }
    list(&client, global).await
}

/// Returns a client that does not need the node. The baskets go first, since it stops once the grid has forgotten it.
pub async fn remove(client: &Client, addresses: &[String], node: u32) -> Result<Client> {
    let members = client.status().await?.members.into_iter().map(|member| member.address);
    let client = &client.at(addresses.iter().cloned().chain(members), DEFAULT_PATIENCE)?;
    let tenants = tenants(client, node).await?;
    tenants.check_drain().await?;
    client.drain_node(node).await?;
    tenants.drain().await?;
    wait(client, client.remove_node(node).await?).await?;
    tenants.forget().await?;
    Ok(client.clone())
}

/// How far a node is on its way out, unless it is active.
pub fn departure(member: &Member) -> Option<&'static str> {
    match member.state() {
        MemberState::Active | MemberState::Unspecified => None,
        MemberState::Draining if member.replicas == 0 => Some("drained"),
        MemberState::Draining => Some("draining"),
        MemberState::Leaving => Some("leaving"),
    }
}

async fn tenants(client: &Client, node: u32) -> Result<Tenants<'_>> {
    let member = client.status().await?.members.into_iter().find(|member| member.node == node);
    Tenants::at(client, &member.with_context(|| format!("the cluster has no node {node}"))?.address).await
}

async fn wait(client: &Client, catalog_version: u64) -> Result<()> {
    let spinner = ProgressBar::new_spinner();
    let tell = |groups| spinner.set_message(format!("{groups} groups to move; they go on if this is interrupted"));
    client.wait_for_moves(catalog_version, tell).await?;
    spinner.finish_and_clear();
    Ok(())
}

async fn list(client: &Client, global: &Global) -> Result<()> {
    let mut rows = global.rows(&["node", "address", "zone", "state", "answers", "replicas", "leads"]);
    for member in client.status().await?.members {
        let state = departure(&member).unwrap_or("active");
        rows.write([
            member.node.into(),
            member.address.into(),
            member.zone.into(),
            state.into(),
            if member.heard { "yes" } else { "no" }.into(),
            member.replicas.into(),
            member.leads.into(),
        ])?;
    }
    rows.finish()
}
