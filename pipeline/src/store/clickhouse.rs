//! ClickHouse over HTTP, which old and new servers speak alike.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Full};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_rustls::rustls::ClientConfig;

use super::login::{self, Login};
use super::{CONNECT_TIMEOUT, SILENCE};

const DEFAULT_PORT: u16 = 8123;
const DEFAULT_TLS_PORT: u16 = 8443;
/// Under the three seconds after which the server closes an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
/// Without `wait_end_of_query`, a query that fails midway has already answered "200 OK".
const SETTINGS: &str = "wait_end_of_query=1&buffer_size=67108864&max_query_size=16777216";

/// A ClickHouse database, at the server's HTTP port. `Display` leaves out the password.
#[derive(Clone)]
pub struct ClickHouseUrl {
    user: String,
    password: HeaderValue,
    address: String,
    database: String,
    scheme: &'static str,
    tls: Arc<ClientConfig>,
}

/// A client of one database.
pub struct ClickHouse {
    url: ClickHouseUrl,
    http: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
}

impl ClickHouseUrl {
    /// A client, which connects on first use and again after a break.
    pub fn client(&self) -> ClickHouse {
        let mut connector = HttpConnector::new();
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        connector.set_keepalive(Some(SILENCE));
        connector.set_keepalive_interval(Some(SILENCE));
        connector.set_nodelay(true);
        connector.enforce_http(false);
        let connector = HttpsConnector::from((connector, self.tls.clone()));
        let http = Client::builder(TokioExecutor::new()).pool_idle_timeout(IDLE_TIMEOUT).build(connector);
        ClickHouse { url: self.clone(), http }
    }
}

impl ClickHouse {
    /// Runs one statement, followed by its data if it is an insert, and returns the whole answer.
    pub async fn run(&self, statement: impl Into<Bytes>) -> Result<Bytes> {
        let ClickHouseUrl { user, password, address, database, scheme, .. } = &self.url;
        let database = utf8_percent_encode(database, NON_ALPHANUMERIC);
        let request = Request::post(format!("{scheme}://{address}/?database={database}&{SETTINGS}"))
            .header("X-ClickHouse-User", user)
            .header("X-ClickHouse-Key", password)
            .body(Full::new(statement.into()))?;
        let answer = async {
            let (head, body) = self.http.request(request).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            ensure!(head.status.is_success(), "{}", String::from_utf8_lossy(&body).trim());
            Ok(body)
        };
        answer.await.with_context(|| format!("a statement failed at {}", self.url))
    }
}

impl FromStr for ClickHouseUrl {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        const UNREADABLE: &str = "the ClickHouse URL cannot be read";
        let Login { url, password, tls } = Login::parse(url, "CLICKHOUSE_PASSWORD")?;
        let uri: Uri = url.parse().context(UNREADABLE)?;
        // A misspelt sslmode must not pass for none.
        ensure!(uri.query().is_none(), "a ClickHouse URL's only options are password_file, sslmode and sslrootcert");
        let (scheme, default_port) = if tls.is_some() { ("https", DEFAULT_TLS_PORT) } else { ("http", DEFAULT_PORT) };
        let authority = uri.authority().context(UNREADABLE)?;
        let (login, address) = authority.as_str().rsplit_once('@').unwrap_or(("default", authority.as_str()));
        let has_port = address != authority.host();
        ensure!(has_port == authority.port().is_some(), UNREADABLE);
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let (user, password) = match login.split_once(':') {
            Some((user, password)) => (user, decode(password)),
            None => (login, password.unwrap_or_default()),
        };
        let mut password = HeaderValue::from_bytes(password.as_bytes()).context(UNREADABLE)?;
        password.set_sensitive(true);
        let database = uri.path().trim_start_matches('/');
        Ok(Self {
            user: decode(user),
            password,
            address: format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(default_port)),
            database: if database.is_empty() { "default".into() } else { decode(database) },
            scheme,
            tls: tls.map_or_else(|| login::tls(None), Ok)?.into(),
        })
    }
}

impl fmt::Display for ClickHouseUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "clickhouse://{}@{}/{}", self.user, self.address, self.database)
    }
}
