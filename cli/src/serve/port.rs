//! A server's one port, and how it is protected.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::{SignedDuration, Timestamp};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tallygrid_client::{Client, Connector, DEFAULT_PATIENCE};
use tallygrid_proto::transport;
use tokio::net::{TcpListener, lookup_host};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;

use super::connections;
use super::guard::{Callers, Guard};
use super::handshakes::Handshakes;
use super::keyring::Keyring;
use crate::Global;
use crate::security::Identity;

const EXPIRY_NOTICE: SignedDuration = SignedDuration::from_hours(30 * 24);
const EXPIRY_REMINDER: Duration = Duration::from_hours(12);
/// A plaintext connection to a TLS port lasts only long enough to be told so.
const REFUSAL_TIME: Duration = Duration::from_secs(5);

pub struct Port {
    listener: TcpListener,
    pub bound: SocketAddr,
    /// Where others reach it.
    pub address: String,
    /// It listens on every address, and was not told which to give out.
    pub is_address_guessed: bool,
    /// Where this process reaches it.
    pub own_address: String,
    /// For this process's calls to other servers.
    pub connector: Connector,
    tls: Option<Tls>,
    insecure: bool,
}

struct Tls {
    identity: Identity,
    keyring: Arc<Keyring>,
    expiry: Timestamp,
}

impl Port {
    pub async fn open(listen: &str, advertised: Option<String>, insecure: bool, global: &Global) -> Result<Self> {
        let tls = global.identity()?.map(Tls::new).transpose()?;
        ensure!(tls.is_none() || !insecure, "--insecure and --security (or TALLYGRID_SECURITY) contradict each other");
        let remedy = "give it --security FOLDER, which `tallygrid security init` makes, or else --insecure";
        let listener = bind(listen, insecure || tls.is_some(), remedy).await?;
        let bound = listener.local_addr()?;
        if insecure {
            tracing::warn!("--insecure: anyone who reaches {bound} can read and change everything");
        }
        let reachable =
            if bound.ip().is_unspecified() { SocketAddr::from((Ipv4Addr::LOCALHOST, bound.port())) } else { bound };
        let mut own_address = reachable.to_string();
        let is_address_guessed = advertised.is_none() && reachable != bound;
        let address = advertised.unwrap_or_else(|| own_address.clone());
        let mut connector = Connector::default();
        if let Some(Tls { identity, .. }) = &tls {
            identity.check_for(host(&address))?;
            if identity.check_for(host(&own_address)).is_err() {
                own_address = address.clone();
            }
            connector = identity.connector.clone();
        }
        let connector = connector.in_keyspace(global.keyspace());
        Ok(Self { listener, bound, address, is_address_guessed, own_address, connector, tls, insecure })
    }

    /// A client of these servers, with this process's certificate and keyspace.
    pub fn client(&self, addresses: &[String]) -> Result<Client> {
        Ok(Client::with_connector(addresses, self.connector.clone(), DEFAULT_PATIENCE)?)
    }

    /// Fault controls have no place on a server that holds anything of value.
    pub fn check_faults_allowed(&self) -> Result<()> {
        ensure!(
            is_loopback(&self.bound) && self.tls.is_none(),
            "fault controls exist only on a local test cluster: on loopback, and without --security"
        );
        Ok(())
    }

    pub fn register_metrics(&self, registry: &mut Registry) {
        if let Some(tls) = &self.tls {
            let (name, help) =
                ("tallygrid_certificate_expiry_timestamp_seconds", "When this server's certificate ends");
            registry.register(name, help, ConstGauge::new(tls.expiry.as_second()));
        }
    }

    /// Returns only if it fails.
    pub async fn serve(self, routes: Routes, has_pipeline: bool) -> Result<()> {
        let keyspace = has_pipeline.then(|| self.connector.keyspace().to_owned());
        let server = || transport::server().accept_http1(true);
        if let Some(Tls { identity, keyring, expiry }) = self.tls {
            let (handshakes, secure, plaintext) = Handshakes::new(Arc::new(identity.server_config()?).into());
            let guard = Guard::new(routes, Callers::Known(keyring.clone()), keyspace);
            let refuser = Guard::new(Routes::default(), Callers::Nobody, None);
            let brief = server().max_connection_age(REFUSAL_TIME).max_connection_age_grace(REFUSAL_TIME);
            tokio::select! {
                served = server().serve_with_incoming(guard, connections::admit(secure)) => served?,
                served = brief.serve_with_incoming(refuser, connections::admit(plaintext)) => served?,
                followed = keyring.follow() => followed?,
                () = handshakes.accept(self.listener) => {}
                () = warn_of(expiry) => {}
            }
        } else {
            let callers = if self.insecure { Callers::Anyone } else { Callers::Local(host(&self.address).into()) };
            let admitted = connections::admit(TcpIncoming::from(self.listener).with_nodelay(Some(true)));
            server().serve_with_incoming(Guard::new(routes, callers, keyspace), admitted).await?;
        }
        bail!("the listener has closed")
    }
}

impl Tls {
    fn new(identity: Identity) -> Result<Self> {
        Ok(Self { keyring: Keyring::load(identity.tokens_file())?.into(), expiry: identity.expiry()?, identity })
    }
}

/// Listens, but beyond loopback only if `may_be_reached`. `remedy` says how that is granted.
pub async fn bind(listen: &str, may_be_reached: bool, remedy: &str) -> Result<TcpListener> {
    let failed = || format!("cannot listen on {listen}");
    let addresses: Vec<SocketAddr> = lookup_host(listen).await.with_context(failed)?.collect();
    ensure!(
        may_be_reached || addresses.iter().all(is_loopback),
        "other machines could reach {listen}, and this server has no TLS and no tokens: {remedy}"
    );
    TcpListener::bind(&addresses[..]).await.with_context(failed)
}

fn is_loopback(address: &SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

async fn warn_of(expiry: Timestamp) {
    loop {
        if Timestamp::now().duration_until(expiry) < EXPIRY_NOTICE {
            tracing::warn!(%expiry, "this server's certificate runs out: see `tallygrid security add-node --renew`");
        }
        tokio::time::sleep(EXPIRY_REMINDER).await;
    }
}
