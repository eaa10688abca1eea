//! The basket servers that run in a node's process, and so have to leave with it.

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use tallygrid_client::{Client, Error};
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::{ChangeShardingRequest, DrainServer, RebuildServer};
use tonic::Code;

use super::{POLL, change, describe, show};

pub struct Tenants<'a> {
    client: &'a Client,
    servers: Vec<Tenant>,
}

struct Tenant {
    name: String,
    is_away: bool,
}

impl<'a> Tenants<'a> {
    pub async fn at(client: &'a Client, address: &str) -> Result<Self> {
        let sharding = match describe(client).await {
            // These nodes run the grid alone.
            Err(Error::Refused(status)) if status.code() == Code::Unimplemented => Default::default(),
            sharding => sharding?,
        };
        let is_away = |name| sharding.servers.get(name).is_none_or(|report| report.ledger.is_none());
        let servers = sharding.config.iter().flat_map(|config| &config.servers);
        let here = servers.filter(|(_, server)| server.address == address);
        Ok(Self {
            client,
            servers: here.map(|(name, _)| Tenant { name: name.clone(), is_away: is_away(name) }).collect(),
        })
    }

    pub async fn check_drain(&self) -> Result<()> {
        self.each(true, |tenant| tenant.drain(false)).await
    }

    /// Returns once those that answer have no baskets left.
    pub async fn drain(&self) -> Result<()> {
        self.each(false, |tenant| tenant.drain(false)).await?;
        let spinner = ProgressBar::new_spinner();
        while !self.servers.is_empty() {
            let sharding = describe(self.client).await?;
            let is_waited_for = |server| self.servers.iter().any(|tenant| tenant.name == server && !tenant.is_away);
            match show::views(&sharding).iter().filter(|view| is_waited_for(&*view.copy.server)).count() {
                0 => break,
                baskets => spinner.set_message(format!("{baskets} baskets to move")),
            }
            tokio::time::sleep(POLL).await;
        }
        spinner.finish_and_clear();
        Ok(())
    }

    pub async fn undrain(&self) -> Result<()> {
        self.each(false, |tenant| tenant.drain(true)).await
    }

    pub async fn forget(&self) -> Result<()> {
        self.each(false, |tenant| Change::Rebuild(RebuildServer { server: tenant.name.clone() })).await
    }

    async fn each(&self, plan_only: bool, wanted: impl Fn(&Tenant) -> Change) -> Result<()> {
        for tenant in &self.servers {
            let request = ChangeShardingRequest { plan_only, if_version: None, change: Some(wanted(tenant)) };
            change(self.client, request).await.with_context(|| format!("the basket server {}", tenant.name))?;
        }
        Ok(())
    }
}

impl Tenant {
    fn drain(&self, undo: bool) -> Change {
        Change::Drain(DrainServer { server: self.name.clone(), undo })
    }
}
