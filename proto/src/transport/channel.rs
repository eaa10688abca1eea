//! The client's end of a connection: what it trusts, and what it says with every call.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioIo;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::codegen::http::header::AUTHORIZATION;
use tonic::codegen::http::{HeaderName, HeaderValue, Request};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use tower::ServiceExt;

use super::gather::{CallStart, Gathering};
use super::{CONNECTION_WINDOW_BYTES, FRAME_BYTES, KEEPALIVE_INTERVAL, STREAM_WINDOW_BYTES};
use crate::keyspace::{self, DEFAULT_KEYSPACE};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(5);
static KEYSPACE: HeaderName = HeaderName::from_static(keyspace::HEADER);

/// Why a connector or a channel cannot be made.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error("`{0}` is not an address of the form host:port")]
    Address(String),
    #[error("it holds no certificate in PEM form")]
    NoCertificate,
    #[error("the certificate or its key cannot be used")]
    Tls(#[source] tonic::transport::Error),
    #[error("a token is one word of printable ASCII")]
    Token,
    #[error("a token is never sent without TLS")]
    TokenWithoutTls,
}

/// Makes channels. The default one speaks plaintext, has no token, and works in the default keyspace.
#[derive(Clone, Default)]
pub struct Connector {
    tls: Option<Arc<ClientTlsConfig>>,
    headers: Headers,
}

#[derive(Clone, Default)]
struct Headers {
    authorization: Option<HeaderValue>,
    /// `None` for the default keyspace, which need not be named.
    keyspace: Option<HeaderValue>,
}

impl Connector {
    /// Speaks TLS, and only to servers whose certificate comes from one of these authorities.
    pub fn with_tls(self, authorities_pem: &[u8]) -> Result<Self, SettingError> {
        self.tls(authorities_pem, ClientTlsConfig::new())
    }

    /// As [`Connector::with_tls`], and shows a node's certificate.
    pub fn with_mutual_tls(
        self,
        authorities_pem: &[u8],
        certificate_pem: &[u8],
        key_pem: &[u8],
    ) -> Result<Self, SettingError> {
        self.tls(authorities_pem, ClientTlsConfig::new().identity(Identity::from_pem(certificate_pem, key_pem)))
    }

    fn tls(self, authorities_pem: &[u8], config: ClientTlsConfig) -> Result<Self, SettingError> {
        if !matches!(CertificateDer::pem_slice_iter(authorities_pem).next(), Some(Ok(_))) {
            return Err(SettingError::NoCertificate);
        }
        let config = config.ca_certificate(Certificate::from_pem(authorities_pem)).timeout(HANDSHAKE_TIMEOUT);
        let connector = Self { tls: Some(config.into()), ..self };
        // A bad key shows now, and not with the first address.
        connector.endpoint("localhost:1")?;
        Ok(connector)
    }

    /// Sends this token with every call. It needs TLS.
    pub fn with_token(mut self, token: &str) -> Result<Self, SettingError> {
        let is_word = !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        let value = HeaderValue::try_from(format!("Bearer {token}")).ok().filter(|_| is_word);
        self.headers.authorization.insert(value.ok_or(SettingError::Token)?).set_sensitive(true);
        Ok(self)
    }

    /// Names this keyspace with every call. Servers refuse a name that [`keyspace::check_name`] does not pass.
    pub fn in_keyspace(&self, name: &str) -> Self {
        Self { tls: self.tls.clone(), headers: self.headers.in_keyspace(name) }
    }

    pub fn keyspace(&self) -> &str {
        self.headers.keyspace.as_ref().and_then(|name| name.to_str().ok()).unwrap_or(DEFAULT_KEYSPACE)
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// A channel to `host:port`, which connects on first use and again after a break.
    pub fn channel(&self, address: &str) -> Result<Channel, SettingError> {
        if self.headers.authorization.is_some() && !self.has_tls() {
            return Err(SettingError::TokenWithoutTls);
        }
        let (mut tcp, start) = (HttpConnector::new(), CallStart::default());
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let heard = start.clone();
        let dial = tcp.map_response(move |stream| TokioIo::new(Gathering::new(stream.into_inner(), heard)));
        let connection = self.endpoint(address)?.connect_with_connector_lazy(dial);
        Ok(Channel { connection, start, headers: self.headers.clone() })
    }

    fn endpoint(&self, address: &str) -> Result<Endpoint, SettingError> {
        let malformed = || SettingError::Address(address.into());
        let (host, _) = address
            .rsplit_once(':')
            .filter(|(host, port)| !host.is_empty() && !host.contains(['/', '@']) && port.parse::<u16>().is_ok())
            .ok_or_else(malformed)?;
        let scheme = if self.has_tls() { "https" } else { "http" };
        let endpoint = Endpoint::from_shared(format!("{scheme}://{address}"))
            .map_err(|_| malformed())?
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES)
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT);
        let Some(tls) = self.tls.as_deref() else { return Ok(endpoint) };
        endpoint.tls_config(tls.clone().domain_name(host.trim_matches(['[', ']']))).map_err(SettingError::Tls)
    }
}

/// Leaves out the key and the token.
impl std::fmt::Debug for Connector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Connector");
        fields.field("tls", &self.has_tls()).field("keyspace", &self.keyspace()).finish_non_exhaustive()
    }
}

impl Headers {
    fn in_keyspace(&self, name: &str) -> Self {
        // Escaped, any name reaches the server and is refused there. None falls back to the default keyspace.
        let header = || HeaderValue::try_from(name.escape_default().to_string()).expect("escaped text is ASCII");
        Self { authorization: self.authorization.clone(), keyspace: (name != DEFAULT_KEYSPACE).then(header) }
    }
}

/// One connection, for any generated client. Clones share it.
#[derive(Clone)]
pub struct Channel {
    connection: tonic::transport::Channel,
    start: CallStart,
    headers: Headers,
}

impl Channel {
    /// The same connection, with calls that name another keyspace.
    pub fn in_keyspace(&self, name: &str) -> Self {
        Self { connection: self.connection.clone(), start: self.start.clone(), headers: self.headers.in_keyspace(name) }
    }
}

impl std::fmt::Debug for Channel {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Channel").finish_non_exhaustive()
    }
}

impl Service<Request<Body>> for Channel {
    type Response = <tonic::transport::Channel as Service<Request<Body>>>::Response;
    type Error = tonic::transport::Error;
    type Future = tonic::transport::channel::ResponseFuture;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), Self::Error>> {
        self.connection.poll_ready(context)
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        if let Some(authorization) = &self.headers.authorization {
            request.headers_mut().insert(AUTHORIZATION, authorization.clone());
        }
        if let Some(keyspace) = &self.headers.keyspace {
            request.headers_mut().insert(&KEYSPACE, keyspace.clone());
        }
        self.start.announce();
        self.connection.call(request)
    }
}
