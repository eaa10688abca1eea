//! Files and URLs as streams of messages.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use http::header::{ACCEPT, CONTENT_LENGTH, ETAG, LAST_MODIFIED};
use http::{Request, StatusCode, Uri};
use http_body_util::BodyExt;
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

use super::frames::Framer;

const READ_BYTES: usize = 512 << 10;
/// When this many chunks of a file or a pipe wait, reading stops.
const READ_AHEAD_CHUNKS: usize = 1;
/// A connection that says nothing for this long is taken for broken.
const SILENCE: Duration = Duration::from_secs(90);
/// Messages read and not yet sent on. It also keeps what is sent at once under the limit of an append.
const UNSENT_BYTES: usize = 6 << 20;
/// Chunks read and not yet sent on. A server may send one for each message.
const UNSENT_CHUNKS: usize = 4096;
/// Sent at once. An append takes only so many, however small.
const SENT_MESSAGES: usize = 50_000;
/// What a message takes in a request, beyond its own bytes.
const FRAMING_BYTES: usize = 4;

/// An `http` or `https` URL, `-` for standard input, or the path of a file.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub enum Location {
    Url(Uri),
    StandardInput,
    File(PathBuf),
}

/// An open [`Location`].
pub struct Input {
    chunks: BoxStream<'static, Result<Bytes>>,
    /// A feed has no end: if it stops, it has broken. A response of known length is a file.
    pub is_feed: bool,
    /// Changes when a file does. A feed or a pipe has none.
    pub(super) edition: Option<String>,
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if !text.contains("://") {
            return Ok(if text == "-" { Self::StandardInput } else { Self::File(text.into()) });
        }
        let url: Uri = text.parse().context("not a valid URL")?;
        ensure!(matches!(url.scheme_str(), Some("http" | "https")), "a URL must start with http:// or https://");
        ensure!(url.authority().is_some_and(|host| !host.as_str().contains('@')), "a URL cannot hold a user name");
        Ok(Self::Url(url))
    }
}

impl TryFrom<String> for Location {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// Leaves out a URL's query, which may hold a token.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Url(url) => f.write_str(url.to_string().split('?').next().unwrap_or_default()),
            Self::StandardInput => f.write_str("standard input"),
            Self::File(path) => path.display().fmt(f),
        }
    }
}

impl Location {
    pub async fn open(&self) -> Result<Input> {
        let input = match self {
            Self::Url(url) => get(url).await,
            Self::StandardInput => Ok(read(io::stdin())),
            Self::File(path) => open_file(path),
        };
        input.with_context(|| format!("cannot open {self}"))
    }
}

async fn get(url: &Uri) -> Result<Input> {
    #[allow(deprecated)] // for lacking post-quantum key exchange; the provider that has it is a long C build
    let tls = HttpsConnectorBuilder::new().with_webpki_roots();
    let client = Client::builder(TokioExecutor::new()).build(tls.https_or_http().enable_http1().build());
    let request = Request::get(url).header(ACCEPT, "text/event-stream, */*").body(String::new())?;
    let response = timeout(SILENCE, client.request(request)).await.context("no answer")??;
    ensure!(response.status().is_success(), "the server answered {}", response.status());
    let is_feed = !response.headers().contains_key(CONTENT_LENGTH) && response.status() != StatusCode::NO_CONTENT;
    let edition = (!is_feed)
        .then(|| format!("{:?}", [CONTENT_LENGTH, LAST_MODIFIED, ETAG].map(|name| response.headers().get(name))));
    let chunks = stream::try_unfold(response.into_body().into_data_stream(), async |mut body| {
        let chunk = timeout(SILENCE, body.try_next()).await.context("the server went silent")??;
        Ok(chunk.map(|chunk| (chunk, body)))
    });
    Ok(Input { chunks: chunks.boxed(), is_feed, edition })
}

fn open_file(path: &Path) -> Result<Input> {
    let file = File::open(path)?;
    let about = file.metadata()?;
    let edition = about.is_file().then(|| format!("{} {:?}", about.len(), about.modified().ok()));
    Ok(Input { edition, ..read(file) })
}

fn read(mut reader: impl Read + Send + 'static) -> Input {
    let (sender, mut chunks) = mpsc::channel(READ_AHEAD_CHUNKS);
    // Not one of tokio's threads, which would keep the process from ending while a pipe is silent.
    std::thread::spawn(move || {
        let mut buffer = vec![0; READ_BYTES];
        let mut next = || match reader.read(&mut buffer) {
            Ok(0) => None,
            read => Some(read.map(|length| Bytes::copy_from_slice(&buffer[..length])).map_err(Into::into)),
        };
        while next().is_some_and(|chunk| sender.blocking_send(chunk).is_ok()) {}
    });
    Input { chunks: stream::poll_fn(move |context| chunks.poll_recv(context)).boxed(), is_feed: false, edition: None }
}

impl Input {
    /// All of it, unless that is more than `limit_bytes`.
    pub async fn text(mut self, limit_bytes: usize) -> Result<String> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.chunks.try_next().await? {
            bytes.extend_from_slice(&chunk);
            ensure!(bytes.len() <= limit_bytes, "it is over the limit of {limit_bytes} bytes");
        }
        Ok(String::from_utf8(bytes)?)
    }

    /// Passes every message to `send` in order, in batches of whatever arrived during the last call. Reading stops
    /// while `send` is behind, which holds the other end back.
    pub async fn forward<F>(mut self, mut send: impl FnMut(Vec<Bytes>) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let room = &Semaphore::new(UNSENT_BYTES);
        let (sender, mut unsent) = mpsc::channel(UNSENT_CHUNKS);
        let reading = async move {
            let queue = async |messages: Vec<Bytes>, chunk_bytes: usize| {
                let bytes: usize = messages.iter().map(|message| message.len() + FRAMING_BYTES).sum();
                if bytes > 0 {
                    // A message keeps its whole chunk in memory.
                    let place = room.acquire_many(bytes.max(chunk_bytes).min(UNSENT_BYTES) as u32).await;
                    // The receiver outlives this future.
                    let _ = sender.send((messages, place)).await;
                }
            };
            let mut framer = Framer::default();
            while let Some(chunk) = self.chunks.try_next().await? {
                queue(framer.push(&chunk), chunk.len()).await;
            }
            queue(framer.finish(), 0).await;
            anyhow::Ok(())
        };
        let sending = async {
            let mut waiting = Vec::new();
            while unsent.recv_many(&mut waiting, UNSENT_CHUNKS).await > 0 {
                let messages: Vec<_> = waiting.iter_mut().flat_map(|(messages, _)| std::mem::take(messages)).collect();
                for batch in messages.chunks(SENT_MESSAGES) {
                    send(batch.into()).await?;
                }
                waiting.clear();
            }
            anyhow::Ok(())
        };
        // What was read before a break is still sent.
        tokio::try_join!(async { Ok(reading.await) }, sending)?.0
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tallygrid_proto::limits::BATCH_BYTES;

    use super::*;

    #[tokio::test]
    async fn tiny_and_huge_messages_all_go_in_order_and_within_the_limits_of_an_append() {
        let lines: Vec<String> = (0..200_000).map(|n| n.to_string()).chain(vec!["x".repeat(1 << 20); 20]).collect();
        let mut sent = Vec::new();
        let send = |batch: Vec<Bytes>| {
            assert!(batch.len() <= 100_000 && batch.concat().len() < BATCH_BYTES);
            sent.extend(batch);
            // Slow, so that reading gets ahead.
            tokio::time::sleep(Duration::from_millis(50)).map(Ok)
        };
        read(io::Cursor::new(lines.join("\n"))).forward(send).await.unwrap();
        assert!(sent == lines);
    }

    #[test]
    fn a_url_is_shown_without_its_query_and_refused_with_a_password() {
        let url: Location = "https://feed.example/tweets/1?token=secret".parse().unwrap();
        assert_eq!(url.to_string(), "https://feed.example/tweets/1");
        assert!("http://ana:secret@feed.example/".parse::<Location>().is_err());
    }
}
