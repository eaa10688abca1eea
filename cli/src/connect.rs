//! How a command reaches the servers.

use anyhow::Result;
use clap::Args;
use tallygrid_client::{Client, Connector, DEFAULT_PATIENCE};
use tallygrid_proto::keyspace::{DEFAULT_KEYSPACE, check_name};

use crate::Global;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";

#[derive(Args)]
pub struct Options {
    /// The keyspace to work in, or to run the pipeline in
    #[arg(long, global = true, env = "TALLYGRID_KEYSPACE", value_name = "NAME", default_value = DEFAULT_KEYSPACE)]
    #[arg(value_parser = |name: &str| check_name(name).map(|()| name.to_owned()))]
    keyspace: String,
}

impl Global {
    /// A client of the servers that `--addr` names. It connects on first use.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::with_connector(&self.addr, self.connector()?, DEFAULT_PATIENCE)?)
    }

    pub fn connector(&self) -> Result<Connector> {
        Ok(Connector::default().in_keyspace(self.keyspace()))
    }

    pub fn keyspace(&self) -> &str {
        &self.connection.keyspace
    }
}
