//! The one layer that every request passes before it is routed.

use std::borrow::Cow;
use std::sync::Arc;
use std::task::{Context, Poll};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::{self, BoxFuture, FutureExt, TryFutureExt};
use http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Request, Response, StatusCode, Version};
use tallygrid_proto::keyspace;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic::transport::server::{TcpConnectInfo, TlsConnectInfo};
use tonic::{Code, Status};

use super::access::{self, Need};
use super::gate::Gate;
use super::keyring::{Keyring, Pass};
use super::throttle::Throttle;
use super::{browser, connections};
use crate::security::Level;

/// Whom a port lets in.
#[derive(Clone)]
pub enum Callers {
    /// Every program on this machine, but no web site. With the name that the server goes by.
    Local(String),
    Anyone,
    /// Those with a token or a node's certificate.
    Known(Arc<Keyring>),
    /// For connections to a TLS port that speak plaintext, which are told so.
    Nobody,
}

#[derive(Clone)]
pub struct Guard {
    routes: Throttle,
    rules: Arc<Rules>,
}

struct Rules {
    callers: Callers,
    /// The keyspace of this process's pipeline, if it runs one.
    keyspace: Option<String>,
}

impl Guard {
    pub fn new(routes: Routes, callers: Callers, keyspace: Option<String>) -> Self {
        Self { routes: Throttle::new(routes), rules: Arc::new(Rules { callers, keyspace }) }
    }
}

impl Service<Request<Body>> for Guard {
    type Response = Response<Body>;
    type Error = !;
    type Future = BoxFuture<'static, Result<Response<Body>, !>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), !>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        connections::unpack(request.extensions_mut());
        match self.rules.admit(&request) {
            Err(refusal) => future::ok(refuse(&request, refusal)).boxed(),
            Ok(None) => self.routes.call(request),
            Ok(Some(pass)) => {
                // No handler can log what it never sees.
                request.headers_mut().remove(AUTHORIZATION);
                if !is_grpc(&request) && access::is_page(request.method(), request.uri().path()) {
                    return self.routes.call(request);
                }
                let response = self.routes.call(request.map(|body| until_revoked(body, pass.clone())));
                response.map_ok(|response| response.map(|body| until_revoked(body, pass))).boxed()
            }
        }
    }
}

impl Rules {
    /// Returns the pass of the token that lets a request in, if it took one.
    fn admit(&self, request: &Request<Body>) -> Result<Option<Arc<Pass>>, Status> {
        let pass = match &self.callers {
            Callers::Nobody => {
                return Err(Status::unauthenticated(
                    "this server speaks only TLS: connect with its ca.pem (--ca, or --security on a server), or by https://",
                ));
            }
            // No browser speaks HTTP/2 without TLS, so gRPC pays nothing for the checks against them.
            Callers::Local(_) | Callers::Anyone if request.version() == Version::HTTP_2 => None,
            callers => {
                browser::check_origin(request).map_err(Status::permission_denied)?;
                match callers {
                    Callers::Known(keyring) => authorize(request, keyring)?,
                    Callers::Local(host) => {
                        browser::check_host(request, host).map(|()| None).map_err(Status::permission_denied)?
                    }
                    _ => None,
                }
            }
        };
        self.check_keyspace(request).map(|()| pass)
    }

    fn check_keyspace(&self, request: &Request<Body>) -> Result<(), Status> {
        let Some(own) = self.keyspace.as_ref().filter(|_| access::is_for_pipeline(request.uri().path())) else {
            return Ok(());
        };
        match keyspace::named_by(request.headers().get(keyspace::HEADER).map(|name| name.as_bytes()))? {
            named if named == own => Ok(()),
            named => Err(Status::failed_precondition(format!(
                "this server's pipeline runs in keyspace `{own}`, and the call is for `{named}`"
            ))),
        }
    }
}

fn authorize(request: &Request<Body>, keyring: &Keyring) -> Result<Option<Arc<Pass>>, Status> {
    let connection = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>();
    // The handshake has verified it.
    if connection.and_then(TlsConnectInfo::peer_certs).is_some_and(|chain| !chain.is_empty()) {
        return Ok(None);
    }
    let path = request.uri().path();
    let token = token(request).ok_or_else(|| {
        Status::unauthenticated("this server needs a token: give --token-file, or send `authorization: Bearer TOKEN`")
    })?;
    let pass = keyring.find(&token).ok_or_else(|| Status::unauthenticated("the token is unknown here, or revoked"))?;
    let (name, level) = (&pass.grant.name, pass.grant.level);
    match access::need(request.method(), path) {
        Need::Node => Err(Status::permission_denied("only a node, with its certificate, may call this")),
        Need::Token(needed) if level < needed => Err(Status::permission_denied(format!(
            "this needs a token of level {needed}, and the token `{name}` has level {level}"
        ))),
        Need::Token(needed) => {
            if needed == Level::Admin {
                tracing::info!(token = name, path, "an admin's call");
            }
            Ok(Some(pass))
        }
    }
}

/// A browser sends Basic credentials unasked, so they open only pages, which change nothing.
fn token(request: &Request<Body>) -> Option<Cow<'_, [u8]>> {
    let (scheme, credentials) = request.headers().get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(credentials.trim().as_bytes().into());
    }
    if !scheme.eq_ignore_ascii_case("basic") || !access::is_page(request.method(), request.uri().path()) {
        return None;
    }
    let login = BASE64_STANDARD.decode(credentials.trim()).ok()?;
    let password = login.splitn(2, |byte| *byte == b':').nth(1)?;
    Some(password.trim_ascii().to_vec().into())
}

/// The status is not UNAUTHENTICATED, which promises that the call had no effect.
fn until_revoked(body: Body, pass: Arc<Pass>) -> Body {
    let check = move || if pass.is_revoked() { Err(Status::unavailable("the token was revoked")) } else { Ok(()) };
    Body::new(Gate::new(body, check))
}

fn is_grpc(request: &Request<Body>) -> bool {
    request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"))
}

fn refuse(request: &Request<Body>, refusal: Status) -> Response<Body> {
    tracing::debug!(path = request.uri().path(), reason = refusal.message(), "refused a request");
    if is_grpc(request) {
        return refusal.into_http();
    }
    let is_tls = request.extensions().get::<TlsConnectInfo<TcpConnectInfo>>().is_some();
    let response = Response::builder().header(CONTENT_TYPE, "text/plain; charset=utf-8");
    let response = match refusal.code() {
        // Never without TLS, where a browser would ask for the token and send it in the clear.
        Code::Unauthenticated if is_tls => {
            response.status(StatusCode::UNAUTHORIZED).header(WWW_AUTHENTICATE, r#"Basic realm="tallygrid""#)
        }
        Code::PermissionDenied => response.status(StatusCode::FORBIDDEN),
        _ => response.status(StatusCode::BAD_REQUEST),
    };
    response.body(Body::new(format!("{}\n", refusal.message()))).expect("the headers are constants")
}
