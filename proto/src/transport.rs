//! HTTP/2 settings for every tallygrid client and server, and what a failed call means.

mod channel;
mod denial;
mod gather;

use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::crypto::{self, CryptoProvider};
use tonic::transport::Server;
use tonic::{Code, Status};

pub use channel::{Channel, Connector, SettingError};
pub use denial::{is_denial, tls_failure, was_never_sent};

const STREAM_WINDOW_BYTES: u32 = 8 << 20;
/// Far above a stream's window, so that one unread stream cannot starve the others, and so that h2 does not take many
/// small unread frames for an attack and close the connection.
const CONNECTION_WINDOW_BYTES: u32 = 1 << 30;
const FRAME_BYTES: u32 = 1 << 20;
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// Every call that a client gives up on is a reset, and a failover gives up on many at once.
const PENDING_RESETS: usize = 4096;

/// A plaintext channel to `host:port`, in the default keyspace. [`Connector`] makes the other kinds.
pub fn channel(address: &str) -> Result<Channel, SettingError> {
    Connector::default().channel(address)
}

/// A server with the matching settings. One that is given its own listener must set `TCP_NODELAY` on it.
pub fn server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL * 5))
        .http2_max_pending_accept_reset_streams(Some(PENDING_RESETS))
}

/// What TLS is done with.
#[allow(deprecated)] // for lacking post-quantum key exchange; the provider that has it is a long C build
pub fn cryptography() -> Arc<CryptoProvider> {
    crypto::ring::default_provider().into()
}

/// Whether the same call may succeed if it is sent again unchanged.
pub fn is_transient(status: &Status) -> bool {
    use Code::*;
    match status.code() {
        ResourceExhausted => crate::v1::Reason::of(status) != crate::v1::Reason::MemoryFull,
        code => matches!(code, Unavailable | DeadlineExceeded | Cancelled | Unknown | Internal),
    }
}

/// What to add to a timeout for sending this much, so that the largest requests still work over a 16 Mbit/s link.
pub fn transfer_time(bytes: usize) -> Duration {
    Duration::from_micros(bytes as u64 / 2)
}
