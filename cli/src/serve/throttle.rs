//! Bounds what callers can make a server hold: open calls, requests on their way in, and answers on their way out.
//! Calls between nodes pass uncounted, so that a flood cannot cost a group its quorum.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Bytes;
use futures::future::{self, BoxFuture};
use futures::{FutureExt, TryFutureExt};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use parking_lot::Mutex;
use tallygrid_proto::limits::REQUEST_BYTES;
use tallygrid_proto::slots::{Slots, Taken};
use tallygrid_proto::v1::Reason;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::service::Routes;

use super::connections::{Deadline, Line};

const CALLS: u32 = 16_384;
const INCOMING_BYTES: u32 = 256 << 20;
const OUTGOING_BYTES: u32 = 256 << 20;
/// This much of a message is bounded by the number of calls, so that large ones cannot crowd out small ones.
const FREE_BYTES: usize = 16 << 10;
/// A message that holds room must get through in this time, or its connection is closed. Nothing else would make HTTP/2
/// let go of it.
const STALL: Duration = Duration::from_secs(60);
/// A flag and a length, before each gRPC message.
const PREFIX_BYTES: usize = 5;

const SERVICES: &str = "/tallygrid.v1.";
/// Decoding can multiply a message's size, so theirs have a limit that is checked before it.
const GRID_SERVICES: [&str; 2] = ["GridService/", "StreamService/"];
const LARGE_ANSWERS: [&str; 3] = ["GridService/Read", "GridService/Scan", "StreamService/Fetch"];
/// Watches have room of their own, so that stalled ones take nothing from readers.
const WATCH: &str = "GridService/Watch";

#[derive(Clone)]
pub struct Throttle {
    routes: Routes,
    calls: Slots,
    incoming: Slots,
    outgoing: Slots,
    watched: Slots,
}

impl Throttle {
    pub fn new(routes: Routes) -> Self {
        Self {
            routes: routes.prepare(),
            calls: Slots::new(CALLS, "open calls", Reason::Overloaded),
            incoming: Slots::new(INCOMING_BYTES, "bytes of requests", Reason::Overloaded),
            outgoing: Slots::new(OUTGOING_BYTES, "bytes of unread answers", Reason::TooManyReads),
            watched: Slots::new(OUTGOING_BYTES, "bytes of unread changes", Reason::TooManyWatches),
        }
    }

    pub fn call(&mut self, request: Request<Body>) -> BoxFuture<'static, Result<Response<Body>, !>> {
        let Some(method) = request.uri().path().strip_prefix(SERVICES) else {
            return self.routes.call(request).boxed();
        };
        let call = match self.calls.take(1) {
            Ok(call) => call,
            Err(refusal) => return future::ok(refusal.into_http()).boxed(),
        };
        let is_grid = GRID_SERVICES.iter().any(|service| method.starts_with(service));
        let is_watch = method == WATCH;
        let room =
            if is_watch { Some(&self.watched) } else { LARGE_ANSWERS.contains(&method).then_some(&self.outgoing) };
        let (room, line) = (room.cloned(), request.extensions().get::<Line>().cloned().unwrap_or_default());
        let in_hand = Arc::default();
        let meter = Meter::new(self.incoming.clone(), if is_grid { REQUEST_BYTES } else { usize::MAX }, &in_hand);
        let response = self
            .routes
            .call(request.map(|body| Body::new(Incoming { body, meter, line: line.clone(), deadline: None })));
        let counted = move |response: Response<Body>| {
            drop(in_hand);
            response.map(|body| Body::new(Outgoing { body, room, is_watch, line, _call: call }))
        };
        response.map_ok(counted).boxed()
    }
}

/// Counts the bytes of each message of a request as they arrive, and not as its prefix announces them, since a caller
/// that then sends nothing would hold room at no cost.
struct Meter {
    room: Slots,
    longest: usize,
    /// How many have arrived whole.
    messages: u64,
    prefix: Vec<u8>,
    arrived: usize,
    taken: Vec<Taken>,
    /// The room of the last whole message, for as long as its handler has not begun to answer.
    in_hand: Weak<Mutex<Vec<Taken>>>,
}

impl Meter {
    fn new(room: Slots, longest: usize, in_hand: &Arc<Mutex<Vec<Taken>>>) -> Self {
        Self {
            room,
            longest,
            messages: 0,
            prefix: Vec::new(),
            arrived: 0,
            taken: Vec::new(),
            in_hand: Arc::downgrade(in_hand),
        }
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
                (self.messages, self.arrived) = (self.messages + 1, 0);
            }
        }
        Ok(())
    }
}

type Polled = Poll<Option<Result<Frame<Bytes>, Status>>>;

struct Incoming {
    body: Body,
    meter: Meter,
    line: Line,
    /// With the number of the message that it is for.
    deadline: Option<(u64, Deadline)>,
}

impl http_body::Body for Incoming {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Polled {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context)?);
        frame.as_ref().and_then(Frame::data_ref).map_or(Ok(()), |data| self.meter.count(data))?;
        let holding = (!self.meter.taken.is_empty()).then_some(self.meter.messages);
        if holding != self.deadline.as_ref().map(|(message, _)| *message) {
            self.deadline = holding.map(|message| (message, self.line.close_after(STALL)));
        }
        Poll::Ready(frame.map(Ok))
    }
}

struct Outgoing {
    body: Body,
    room: Option<Slots>,
    /// Its small responses are timed too, since it holds a slot for as long as it lasts.
    is_watch: bool,
    line: Line,
    _call: Taken,
}

/// Holds its room until the connection has written it, or has given up.
struct Unsent {
    data: Bytes,
    _room: Taken,
    _deadline: Deadline,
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
        let room = self.room.as_ref().filter(|_| length > FREE_BYTES || self.is_watch);
        Poll::Ready(Some(Ok(match room.map(|room| room.take(length.saturating_sub(FREE_BYTES))) {
            None => frame,
            Some(Ok(_room)) => frame
                .map_data(|data| Bytes::from_owner(Unsent { data, _room, _deadline: self.line.close_after(STALL) })),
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

#[cfg(test)]
mod tests {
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
}
