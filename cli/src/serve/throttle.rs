//! Bounds what callers can make a server hold: connections, open calls, requests on their way in, and answers on their
//! way out. Calls between nodes pass uncounted, so that a flood cannot cost a group its quorum.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use axum::body::Bytes;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, Stream, TryFutureExt, TryStreamExt};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use parking_lot::Mutex;
use tallygrid_proto::limits::REQUEST_BYTES;
use tallygrid_proto::slots::{Slots, Taken};
use tallygrid_proto::v1::Reason;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::service::Routes;
use tonic::transport::server::Connected;

const CONNECTIONS: u32 = 4096;
const CALLS: u32 = 16_384;
const INCOMING_BYTES: u32 = 256 << 20;
const OUTGOING_BYTES: u32 = 256 << 20;
/// This much of a message is bounded by the number of calls, so that large ones cannot crowd out small ones.
const FREE_BYTES: usize = 16 << 10;
/// A flag and a length, before each gRPC message.
const PREFIX_BYTES: usize = 5;

const SERVICES: &str = "/tallygrid.v1.";
/// Decoding can multiply a message's size, so theirs have a limit that is checked before it.
const GRID_SERVICES: [&str; 2] = ["GridService/", "StreamService/"];
/// Not watches, which are bounded by their number, so that stalled ones take nothing from readers.
const LARGE_ANSWERS: [&str; 3] = ["GridService/Read", "GridService/Scan", "StreamService/Fetch"];

#[derive(Clone)]
pub struct Throttle {
    routes: Routes,
    calls: Slots,
    incoming: Slots,
    outgoing: Slots,
}

impl Throttle {
    pub fn new(routes: Routes) -> Self {
        Self {
            routes: routes.prepare(),
            calls: Slots::new(CALLS, "open calls", Reason::Overloaded),
            incoming: Slots::new(INCOMING_BYTES, "bytes of requests", Reason::Overloaded),
            outgoing: Slots::new(OUTGOING_BYTES, "bytes of unread answers", Reason::TooManyReads),
        }
    }

    pub fn call(&mut self, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, Infallible>> {
        let Some(method) = request.uri().path().strip_prefix(SERVICES) else {
            return self.routes.call(request).boxed();
        };
        let call = match self.calls.take(1) {
            Ok(call) => call,
            Err(refusal) => return future::ok(refusal.into_http()).boxed(),
        };
        let is_grid = GRID_SERVICES.iter().any(|service| method.starts_with(service));
        let outgoing = LARGE_ANSWERS.contains(&method).then(|| self.outgoing.clone());
        let in_hand = Arc::default();
        let meter = Meter::new(self.incoming.clone(), if is_grid { REQUEST_BYTES } else { usize::MAX }, &in_hand);
        let response = self.routes.call(request.map(|body| Body::new(Incoming { body, meter })));
        let counted = move |response: Response<Body>| {
            drop(in_hand);
            response.map(|body| Body::new(Outgoing { body, room: outgoing, _call: call }))
        };
        response.map_ok(counted).boxed()
    }
}

/// Counts the bytes of each message of a request as they arrive, and not as its prefix announces them, since a caller
/// that then sends nothing would hold room at no cost.
struct Meter {
    room: Slots,
    longest: usize,
    prefix: Vec<u8>,
    arrived: usize,
    taken: Vec<Taken>,
    /// The room of the last whole message, for as long as its handler has not begun to answer.
    in_hand: Weak<Mutex<Vec<Taken>>>,
}

impl Meter {
    fn new(room: Slots, longest: usize, in_hand: &Arc<Mutex<Vec<Taken>>>) -> Self {
        Self { room, longest, prefix: Vec::new(), arrived: 0, taken: Vec::new(), in_hand: Arc::downgrade(in_hand) }
    }

    fn count(&mut self, mut data: &[u8]) -> Result<(), Status> {
        while !data.is_empty() {
            let (prefix, rest) = data.split_at(data.len().min(PREFIX_BYTES - self.prefix.len()));
            self.prefix.extend(prefix);
            let [_, a, b, c, d] = self.prefix[..] else { break };
            let length = u32::from_be_bytes([a, b, c, d]) as usize;
            if length > self.longest {
                let message = format!("a message of {length} bytes is over the limit of {}", self.longest);
                return Err(Reason::RequestTooLarge.status(message));
            }
            let count = rest.len().min(length - self.arrived);
            (data, self.arrived) = (&rest[count..], self.arrived + count);
            if self.arrived > FREE_BYTES {
                let taken = self.room.take(count.min(self.arrived - FREE_BYTES))?;
                match self.taken.last_mut() {
                    Some(earlier) => earlier.merge(taken),
                    None => self.taken.push(taken),
                }
            }
            if self.arrived == length {
                let taken = std::mem::take(&mut self.taken);
                if let Some(in_hand) = self.in_hand.upgrade() {
                    *in_hand.lock() = taken;
                }
                self.prefix.clear();
                self.arrived = 0;
            }
        }
        Ok(())
    }
}

type Polled = Poll<Option<Result<Frame<Bytes>, Status>>>;

struct Incoming {
    body: Body,
    meter: Meter,
}

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)?);
        frame.as_ref().and_then(Frame::data_ref).map_or(Ok(()), |data| self.meter.count(data))?;
        Poll::Ready(frame.map(Ok))
    }
}

struct Outgoing {
    body: Body,
    room: Option<Slots>,
    _call: Taken,
}

/// Holds its room until the connection has written it, or has given up.
struct Unsent {
    data: Bytes,
    _room: Taken,
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(context)?) else { return Poll::Ready(None) };
        let length = frame.data_ref().map_or(0, Bytes::len);
        Poll::Ready(Some(Ok(match self.room.as_ref().filter(|_| length > FREE_BYTES).map(|room| room.take(length)) {
            None => frame,
            Some(Ok(_room)) => frame.map_data(|data| Bytes::from_owner(Unsent { data, _room })),
            Some(Err(refusal)) => {
                let mut trailers = HeaderMap::new();
                refusal.add_header(&mut trailers)?;
                self.body = Body::empty();
                Frame::trailers(trailers)
            }
        })))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

/// Closes each new connection while there are too many.
pub fn connections<C>(accepted: impl Stream<Item = io::Result<C>>) -> impl Stream<Item = io::Result<Counted<C>>> {
    let slots = Slots::new(CONNECTIONS, "connections", Reason::Overloaded);
    accepted.try_filter_map(move |connection| future::ok(slots.try_take(1).map(|_slot| Counted { connection, _slot })))
}

pub struct Counted<C> {
    connection: C,
    _slot: Taken,
}

impl<C: Connected> Connected for Counted<C> {
    type ConnectInfo = C::ConnectInfo;

    fn connect_info(&self) -> C::ConnectInfo {
        self.connection.connect_info()
    }
}

impl<C: AsyncRead + Unpin> AsyncRead for Counted<C> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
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

    use super::*;

    fn message(length: usize) -> Vec<u8> {
        [&[0][..], &(length as u32).to_be_bytes(), &vec![7; length]].concat()
    }

    #[test]
    fn a_message_holds_room_from_its_bytes_arriving_until_its_handler_answers() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let (room, in_hand) = (Slots::new(100, "bytes", Reason::Overloaded), Arc::default());
            let mut meter = Meter::new(room.clone(), 2 * FREE_BYTES, &in_hand);
            let sent = [0, FREE_BYTES + 30, 3, FREE_BYTES + 60].map(message).concat();
            let most = [4, 100_000][random.usize(..2)];
            sent.chunks(random.usize(1..most)).try_for_each(|part| meter.count(part)).unwrap();
            assert!(room.try_take(40).is_some() && room.try_take(41).is_none());

            let mut other = Meter::new(room.clone(), 2 * FREE_BYTES, &Arc::default());
            other.count(&message(FREE_BYTES)).unwrap();
            assert_eq!(Reason::of(&other.count(&message(FREE_BYTES + 41)).unwrap_err()), Reason::Overloaded);
            drop(in_hand);
            meter.count(&message(FREE_BYTES + 100)).unwrap();
            assert!(room.try_take(100).is_some());
            let too_long = meter.count(&message(2 * FREE_BYTES + 1)[..PREFIX_BYTES]);
            assert_eq!(Reason::of(&too_long.unwrap_err()), Reason::RequestTooLarge);
        }
    }

    #[tokio::test]
    async fn a_connection_past_the_limit_is_closed_until_another_ends() {
        let mut admitted = connections(stream::iter(0..CONNECTIONS + 1).map(Ok));
        assert_eq!(admitted.by_ref().try_collect::<Vec<_>>().await.unwrap().len(), CONNECTIONS as usize);
        assert_eq!(connections(stream::iter(0..CONNECTIONS + 1).map(Ok)).count().await, CONNECTIONS as usize + 1);
    }
}
