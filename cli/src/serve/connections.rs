//! Bounds a server's connections, and lets a call that has stalled close its own.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{FutureExt, Stream, TryStreamExt, future};
use http::Extensions;
use tallygrid_proto::slots::{Slots, Taken};
use tallygrid_proto::v1::Reason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;
use tonic::transport::server::Connected;

const CONNECTIONS: u32 = 4096;

/// Closes each new connection while there are too many.
pub fn admit<C>(accepted: impl Stream<Item = io::Result<C>>) -> impl Stream<Item = io::Result<Counted<C>>> {
    let slots = Slots::new(CONNECTIONS, "connections", Reason::Overloaded);
    accepted.try_filter_map(move |connection| {
        future::ok(slots.try_take(1).map(|_slot| Counted { connection, line: Line::default(), _slot }))
    })
}

/// A call's way to close its connection. That shows at the next read, which keepalives bring about.
#[derive(Clone, Default)]
pub struct Line {
    is_closed: Arc<AtomicBool>,
}

/// Called off when it is dropped.
pub type Deadline = AbortOnDropHandle<()>;

impl Line {
    pub fn close_after(&self, time: Duration) -> Deadline {
        let is_closed = self.is_closed.clone();
        AbortOnDropHandle::new(tokio::spawn(tokio::time::sleep(time).map(move |()| is_closed.store(true, Relaxed))))
    }
}

/// A connection's own facts and its [`Line`], since tonic gives each request only one thing from its connection.
#[derive(Clone)]
pub struct Packed(Extensions);

/// Puts what is known of a request's connection where others look for it.
pub fn unpack(extensions: &mut Extensions) {
    if let Some(Packed(both)) = extensions.remove() {
        extensions.extend(both);
    }
}

pub struct Counted<C> {
    connection: C,
    line: Line,
    _slot: Taken,
}

impl<C: Connected> Connected for Counted<C> {
    type ConnectInfo = Packed;

    fn connect_info(&self) -> Packed {
        let mut both = Extensions::new();
        both.insert(self.connection.connect_info());
        both.insert(self.line.clone());
        Packed(both)
    }
}

impl<C: AsyncRead + Unpin> AsyncRead for Counted<C> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        if self.line.is_closed.load(Relaxed) {
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "a message has stalled")));
        }
        Pin::new(&mut self.connection).poll_read(context, buffer)
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for Counted<C> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.connection).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.connection.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.connection).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use futures::{StreamExt, stream};
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_connection_ends_at_a_deadline_that_was_not_called_off() {
        let mut accepted = admit(stream::iter([Ok(tokio::io::repeat(7))]));
        let mut connection = accepted.next().await.unwrap().unwrap();
        drop(connection.line.close_after(Duration::ZERO));
        Line::default().close_after(Duration::ZERO).await.unwrap();
        assert_eq!(connection.read_u8().await.unwrap(), 7);
        connection.line.close_after(Duration::ZERO).await.unwrap();
        assert!(connection.read_u8().await.is_err());
    }

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_until_another_ends() {
        let mut admitted = admit(stream::iter(0..CONNECTIONS + 1).map(Ok));
        assert_eq!(admitted.by_ref().try_collect::<Vec<_>>().await.unwrap().len(), CONNECTIONS as usize);
        assert_eq!(admit(stream::iter(0..CONNECTIONS + 1).map(Ok)).count().await, CONNECTIONS as usize + 1);
    }
}
