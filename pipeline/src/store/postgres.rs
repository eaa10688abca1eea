use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;
use tokio_postgres::config::Host;
use tokio_postgres::{Client, Config, NoTls};

use super::{CONNECT_TIMEOUT, SILENCE, check_login};

const DEFAULT_PORT: u16 = 5432;

/// A PostgreSQL database. `Display` leaves out the password.
#[derive(Clone)]
pub struct PostgresUrl(Box<Config>);

impl PostgresUrl {
    /// Opens a connection, which closes when the client is dropped. A broken one stays broken.
    pub async fn connect(&self) -> Result<Client> {
        let connected = timeout(CONNECT_TIMEOUT, self.0.connect(NoTls)).await;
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
        check_login(url)?;
        let mut config: Config = url.parse().context("the PostgreSQL URL cannot be read")?;
        config.application_name("tallygrid").keepalives_idle(SILENCE).tcp_user_timeout(SILENCE);
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        Ok(Self(config.into()))
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let host = match self.0.get_hosts().first() {
            Some(Host::Tcp(host)) => host.clone(),
            Some(Host::Unix(folder)) => folder.display().to_string(),
            None => String::new(),
        };
        let port = self.0.get_ports().first().unwrap_or(&DEFAULT_PORT);
        let (user, database) = (self.0.get_user().unwrap_or_default(), self.0.get_dbname().unwrap_or_default());
        write!(out, "postgres://{user}@{host}:{port}/{database}")
    }
}
