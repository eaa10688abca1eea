use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::login::{self, Login};
use super::{CONNECT_TIMEOUT, SILENCE};

const DEFAULT_PORT: u16 = 5432;

/// A PostgreSQL database. `Display` leaves out the password.
#[derive(Clone)]
pub struct PostgresUrl {
    config: Box<Config>,
    tls: MakeRustlsConnect,
}

impl PostgresUrl {
    /// Opens a connection, which closes when the client is dropped. A broken one stays broken.
    pub async fn connect(&self) -> Result<Client> {
        let connected = timeout(CONNECT_TIMEOUT, self.config.connect(self.tls.clone())).await;
        let (client, connection) = connected
            .with_context(|| format!("{self} does not answer"))?
            .with_context(|| format!("cannot connect to {self}"))?;
        // Its error reaches the client's next call.
        tokio::spawn(connection);
        // A server may be set to answer before a commit is on disk. The stream is trimmed on that answer.
        let durable =
            "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
        client.batch_execute(durable).await?;
        // Otherwise a session whose client has vanished keeps its locks for two hours.
        client
            .batch_execute(
                "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3",
            )
            .await?;
        let encoding: String = client.query_one("SHOW server_encoding", &[]).await?.try_get(0)?;
        ensure!(["UTF8", "SQL_ASCII"].contains(&&*encoding), "{self} is in {encoding}: give a database in UTF8");
        Ok(client)
    }
}

impl FromStr for PostgresUrl {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        let Login { url, password, tls } = Login::parse(url, "PGPASSWORD")?;
        let mut config: Config = url.parse().context("the PostgreSQL URL cannot be read")?;
        config.application_name("tallygrid").keepalives_idle(SILENCE).tcp_user_timeout(SILENCE);
        if let (None, Some(password)) = (config.get_password(), password) {
            config.password(password);
        }
        config.ssl_mode(if tls.is_some() { SslMode::Require } else { SslMode::Disable });
        let tls = MakeRustlsConnect::new(tls.map_or_else(|| login::tls(None), Ok)?);
        Ok(Self { config: config.into(), tls })
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => host.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => String::new(),
        };
        let port = self.config.get_ports().first().unwrap_or(&DEFAULT_PORT);
        let (user, database) =
            (self.config.get_user().unwrap_or_default(), self.config.get_dbname().unwrap_or_default());
        write!(out, "postgres://{user}@{host}:{port}/{database}")
    }
}
