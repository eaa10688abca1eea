//! How a command reaches the servers.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use tallygrid_client::{Client, Connector, DEFAULT_PATIENCE};
use tallygrid_proto::keyspace::{DEFAULT_KEYSPACE, check_name};

use crate::Global;
use crate::security::{AUTHORITY_FILE, Identity, read};

pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7400";
/// No option takes a token itself, since anyone on the machine can read a process's arguments.
const TOKEN_VARIABLE: &str = "TALLYGRID_TOKEN";

#[derive(Args)]
pub struct Options {
    /// The keyspace to work in, or to run the pipeline in [default: default]
    #[arg(long, global = true, env = "TALLYGRID_KEYSPACE", value_name = "NAME")]
    #[arg(value_parser = |name: &str| check_name(name).map(|()| name.to_owned()))]
    keyspace: Option<String>,
    /// Connect with TLS, to servers whose certificate comes from this authority
    #[arg(long, global = true, env = "TALLYGRID_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A file that holds the token to show [default: the token in TALLYGRID_TOKEN]
    #[arg(long, global = true, env = "TALLYGRID_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A node's folder from `tallygrid security`. A server then demands TLS and tokens; other commands act as that node
    #[arg(long, global = true, env = "TALLYGRID_SECURITY", value_name = "DIR")]
    security: Option<PathBuf>,
}

impl Options {
    /// The token, and where it was found.
    fn token(&self) -> Result<Option<(String, String)>> {
        Ok(match &self.token_file {
            Some(file) => Some((read(file)?, file.display().to_string())),
            None => std::env::var_os(TOKEN_VARIABLE)
                .filter(|token| !token.is_empty())
                .map(|token| (token.to_string_lossy().into(), TOKEN_VARIABLE.into())),
        })
    }
}

impl Global {
    /// A client of the servers that `--addr` names. It connects on first use.
    pub fn client(&self) -> Result<Client> {
        Ok(Client::with_connector(&self.addr, self.connector()?, DEFAULT_PATIENCE)?)
    }

    /// With a token, a command has that token's rights and no more, even beside a node's folder.
    pub fn connector(&self) -> Result<Connector> {
        let Options { ca, security, .. } = &self.connection;
        let token = self.connection.token()?;
        if token.is_none()
            && ca.is_none()
            && let Some(identity) = self.identity()?
        {
            return Ok(identity.connector.in_keyspace(self.keyspace()));
        }
        let mut connector = Connector::default().in_keyspace(self.keyspace());
        if let Some(file) = ca.clone().or_else(|| Some(security.as_ref()?.join(AUTHORITY_FILE))) {
            connector = connector
                .with_tls(read(&file)?.as_bytes())
                .with_context(|| format!("cannot trust {}", file.display()))?;
        }
        let Some((token, source)) = token else { return Ok(connector) };
        ensure!(connector.has_tls(), "the token in {source} is never sent without TLS: give --ca, or set TALLYGRID_CA");
        connector.with_token(token.trim_start_matches('\u{feff}').trim()).with_context(|| format!("in {source}"))
    }

    pub fn identity(&self) -> Result<Option<Identity>> {
        self.connection.security.as_deref().map(Identity::load).transpose()
    }

    pub fn keyspace(&self) -> &str {
        self.named_keyspace().unwrap_or(DEFAULT_KEYSPACE)
    }

    pub fn named_keyspace(&self) -> Option<&str> {
        self.connection.keyspace.as_deref()
    }
}
