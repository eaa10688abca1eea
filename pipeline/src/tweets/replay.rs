//! A feed to try the pipeline on: Server-Sent Events at `/tweets/1`, `/tweets/2` and so on.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use bytes::Bytes;
use futures::stream;
use http::header::CONTENT_TYPE;
use tallygrid_proto::transport;
use tokio::net::TcpListener;
use tokio::time::{Instant, sleep};
use tonic::transport::server::TcpIncoming;

use super::made_up;

const CHUNK_BYTES: usize = 256 << 10;
const TICK: Duration = Duration::from_millis(10);
/// The last second of each such period is a burst.
const BURST_PERIOD_SECONDS: f64 = 5.0;
/// After its last message a feed stays open, and says that it is alive this often.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
/// Each feed's made-up tweets start this far after those of the feed before. Tweets come in threes.
const FEED_TWEETS: u64 = 3_000_000_000_000;

/// What every connection is sent, from the start.
#[derive(Debug, Clone)]
pub struct Replay {
    /// These messages, or else made-up tweets.
    pub messages: Option<Arc<[Bytes]>>,
    /// Stop after this many tweets.
    pub count: Option<u64>,
    /// Tweets a second between bursts, or as many as the reader takes.
    pub rate: Option<f64>,
    /// How many times the rate a burst has.
    pub burst: f64,
}

impl Replay {
    pub async fn serve(self, listener: TcpListener) -> Result<()> {
        let feed = async move |Path(feed): Path<u16>| ([(CONTENT_TYPE, "text/event-stream")], self.clone().body(feed));
        let routes = Router::new().route("/tweets/{feed}", get(feed)).into();
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        Ok(transport::server().accept_http1(true).add_routes(routes).serve_with_incoming(connections).await?)
    }

    fn body(self, feed: u16) -> Body {
        let available = self.messages.as_ref().map_or(FEED_TWEETS, |messages| messages.len() as u64);
        let total = self.count.unwrap_or(available).min(available);
        let started = Instant::now();
        Body::from_stream(stream::unfold((self, 0), move |(replay, mut sent)| async move {
            let mut chunk = Vec::new();
            if sent == total {
                sleep(KEEP_ALIVE).await;
                chunk.extend(b": alive\n\n");
            }
            while chunk.is_empty() {
                let due = replay.due(started.elapsed().as_secs_f64()).min(total);
                while sent < due && chunk.len() < CHUNK_BYTES {
                    replay.write(feed, sent, &mut chunk);
                    sent += 1;
                }
                if sent == due {
                    sleep(TICK).await;
                }
            }
            Some((Ok::<_, !>(chunk), (replay, sent)))
        }))
    }

    /// How many tweets should have been sent after this long.
    fn due(&self, seconds: f64) -> u64 {
        let burst_seconds = (seconds / BURST_PERIOD_SECONDS).floor()
            + (seconds % BURST_PERIOD_SECONDS - (BURST_PERIOD_SECONDS - 1.0)).max(0.0);
        self.rate.map_or(u64::MAX, |rate| (rate * (seconds + burst_seconds * (self.burst - 1.0))) as u64)
    }

    fn write(&self, feed: u16, number: u64, out: &mut Vec<u8>) {
        match &self.messages {
            Some(messages) => write_event(&messages[number as usize], out),
            None => made_up::messages(u64::from(feed.saturating_sub(1)) * FEED_TWEETS + number)
                .for_each(|message| write_event(message.as_bytes(), out)),
        }
    }
}

/// With the original feed's quirks: a quoted name, and a blank line after it.
fn write_event(message: &[u8], out: &mut Vec<u8>) {
    out.extend(b"event: \"message\"\n\n");
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', message).chain([message.len()]) {
        [b"data: ", &message[start..end], b"\n"].iter().for_each(|part| out.extend_from_slice(part));
        start = end + 1;
    }
    out.push(b'\n');
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fifth_second_is_a_burst() {
        let replay = Replay { messages: None, count: None, rate: Some(100.0), burst: 10.0 };
        assert_eq!(
            [1.0, 4.0, 4.5, 5.0, 9.0, 10.0].map(|seconds| replay.due(seconds)),
            [100, 400, 900, 1400, 1800, 2800]
        );
    }
}
