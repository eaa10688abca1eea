//! Accepts connections on a TLS port. Each handshake has a task of its own, so that a slow one delays no other.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::Stream;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

/// Past this many, the oldest is dropped: a caller in earnest needs only a round trip or two.
const UNFINISHED_HANDSHAKES: usize = 256;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Finished connections that the server has yet to take.
const WAITING_CONNECTIONS: usize = 64;
/// The first byte of every TLS connection.
const HANDSHAKE_RECORD: u8 = 22;
/// Without a pause, a process that is out of file descriptors would spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// Strangers cannot fill the log faster than this.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(10);

pub struct Handshakes {
    acceptor: TlsAcceptor,
    secure: mpsc::Sender<TlsStream<TcpStream>>,
    plaintext: mpsc::Sender<TcpStream>,
    last_complaint: Mutex<Option<Instant>>,
}

impl Handshakes {
    /// Also returns the connections that finish a handshake, and those that start none.
    pub fn new(
        acceptor: TlsAcceptor,
    ) -> (Self, impl Stream<Item = io::Result<TlsStream<TcpStream>>>, impl Stream<Item = io::Result<TcpStream>>) {
        let ((secure, secured), (plaintext, unsecured)) = (queue(), queue());
        (Self { acceptor, secure, plaintext, last_complaint: Mutex::default() }, secured, unsecured)
    }

    /// Never returns.
    pub async fn accept(self, listener: TcpListener) {
        let handshakes = Arc::new(self);
        let mut unfinished = VecDeque::<JoinHandle<()>>::new();
        loop {
            let (connection, caller) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    handshakes.complain(format_args!("cannot accept a connection: {error}"));
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            unfinished.retain(|task| !task.is_finished());
            if unfinished.len() == UNFINISHED_HANDSHAKES {
                unfinished.pop_front().inspect(|oldest| oldest.abort());
            }
            let handshakes = handshakes.clone();
            unfinished.push_back(tokio::spawn(async move {
                if let Ok(Err(error)) = timeout(HANDSHAKE_TIMEOUT, handshakes.shake(connection)).await {
                    handshakes.complain(format_args!("a TLS handshake with {caller} failed: {error}"));
                }
            }));
        }
    }

    async fn shake(&self, connection: TcpStream) -> io::Result<()> {
        connection.set_nodelay(true)?;
        let mut first = [0];
        // A probe of the port sends nothing. A queue closes only as the server stops.
        match (connection.peek(&mut first).await.unwrap_or(0), first) {
            (0, _) => {}
            (_, [HANDSHAKE_RECORD]) => drop(self.secure.send(self.acceptor.accept(connection).await?).await),
            _ => drop(self.plaintext.send(connection).await),
        }
        Ok(())
    }

    fn complain(&self, complaint: std::fmt::Arguments) {
        let mut last = self.last_complaint.lock();
        if last.is_none_or(|last| last.elapsed() > COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{complaint}");
        }
    }
}

fn queue<T>() -> (mpsc::Sender<T>, impl Stream<Item = io::Result<T>>) {
    let (sender, mut receiver) = mpsc::channel(WAITING_CONNECTIONS);
    (sender, futures::stream::poll_fn(move |context| receiver.poll_recv(context).map(|next| next.map(Ok))))
}
