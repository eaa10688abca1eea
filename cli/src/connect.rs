//! How a command reaches the servers.

use tallygrid_client::Client;

use crate::Global;

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";

impl Global {
    /// A client of the servers that `--addr` names. It connects on first use.
    pub fn client(&self) -> anyhow::Result<Client> {
        Ok(Client::new(&self.addr)?)
    }
}
