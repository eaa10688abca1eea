//! Which node to talk to, and when to give up.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tallygrid_proto::limits::MESSAGE_BYTES;
use tallygrid_proto::transport::{Channel, Connector, is_denial, is_transient, tls_failure, was_never_sent};
use tallygrid_proto::v1::Reason;
use tallygrid_proto::v1::grid_service_client::GridServiceClient;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Code, Status};

use crate::Error;

/// A node answers or says UNAVAILABLE well within this, unless it is paused or cut off.
pub const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long to look for a server that has never answered.
const FIRST_CONTACT_PATIENCE: Duration = Duration::from_secs(2);
/// How long a node that failed is not returned to for being the leader.
const DISTRUST: Duration = Duration::from_secs(30);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
/// Short, since every pause adds to the time that a failover takes.
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Nodes {
    addresses: Vec<String>,
    channels: Vec<Channel>,
    current: AtomicUsize,
    last_failures: Mutex<Vec<Option<Instant>>>,
    ever_reached: AtomicBool,
    pub connector: Connector,
    pub patience: Duration,
}

impl Nodes {
    pub fn new(
        addresses: impl IntoIterator<Item = impl AsRef<str>>,
        connector: Connector,
        patience: Duration,
    ) -> Result<Self, Error> {
        let addresses: Vec<String> = addresses.into_iter().map(|address| address.as_ref().trim().into()).collect();
        if addresses.is_empty() {
            return Err(Error::invalid("a client needs at least one address"));
        }
        let open = |address: &String| connector.channel(address).map_err(|error| Error::invalid(error.to_string()));
        let channels = addresses.iter().map(open).collect::<Result<_, _>>()?;
        let last_failures = Mutex::new(vec![None; addresses.len()]);
        let (current, ever_reached) = Default::default();
        Ok(Self { addresses, channels, last_failures, current, ever_reached, connector, patience })
    }

    /// The same connections, for calls in another keyspace, whose leader may be another node.
    pub fn in_keyspace(&self, name: &str) -> Self {
        Self {
            addresses: self.addresses.clone(),
            channels: self.channels.iter().map(|channel| channel.in_keyspace(name)).collect(),
            current: self.current.load(Relaxed).into(),
            last_failures: Mutex::new(self.last_failures.lock().clone()),
            ever_reached: self.ever_reached.load(Relaxed).into(),
            connector: self.connector.in_keyspace(name),
            patience: self.patience,
        }
    }

    /// The node to use now, and its position for [`Nodes::failed`].
    pub fn current(&self) -> (usize, Channel) {
        let at = self.current.load(Relaxed);
        (at, self.channels[at].clone())
    }

    pub fn is_at_first(&self) -> bool {
        self.current.load(Relaxed) == 0
    }

    /// Moves on from a node, unless another call has already done so.
    pub fn failed(&self, at: usize) {
        self.last_failures.lock()[at] = Some(Instant::now());
        let _ = self.current.compare_exchange(at, (at + 1) % self.channels.len(), Relaxed, Relaxed);
    }

    /// The position of an address, if the user gave it. Others may not be reachable from here.
    pub fn position(&self, address: &str) -> Option<usize> {
        self.addresses.iter().position(|known| known == address)
    }

    /// Whether a node is worth moving to. The leader may be healthy and still be out of this client's reach.
    pub fn trusts(&self, at: usize) -> bool {
        self.last_failures.lock()[at].is_none_or(|failure| failure.elapsed() > DISTRUST)
    }

    pub fn prefer(&self, at: usize) {
        self.current.store(at, Relaxed);
    }

    /// Repeats a call, on one node after another, until it has a final answer or patience runs out.
    pub async fn call<T, F>(&self, attempt_timeout: Duration, mut call: impl FnMut(Channel) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<tonic::Response<T>, Status>>,
    {
        let mut retry = Retry::new();
        loop {
            let (at, channel) = self.current();
            let answer = timeout(attempt_timeout, call(channel)).await.unwrap_or_else(|_| Err(no_answer()));
            // A status that a server sent has no source; one that the transport made up does.
            if !answer.as_ref().is_err_and(|status| std::error::Error::source(status).is_some()) {
                self.ever_reached.store(true, Relaxed);
            }
            match answer {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => self.before_retry(&mut retry, at, status).await?,
            }
        }
    }

    /// Gives up with the error that `status` stands for, or waits and leaves the best node current.
    pub async fn before_retry(&self, retry: &mut Retry, at: usize, status: Status) -> Result<(), Error> {
        if is_denial(&status) && retry.may_have_acted {
            // Not a refusal, which would promise that the call has had no effect.
            return Err(Error::Unavailable(status.message().into()));
        }
        retry.may_have_acted |= !was_never_sent(&status);
        let status = match tls_failure(&status) {
            Some(cause) => {
                let complaint = format!("no TLS connection to {}: {cause}", self.addresses[at]);
                Status::unavailable(retry.tls_failure.insert(complaint).clone())
            }
            None => status,
        };
        if !is_transient(&status) || retry.started.elapsed() >= self.patience {
            return Err(status.into());
        }
        let tried_all = retry.attempts >= self.channels.len();
        if !self.ever_reached.load(Relaxed) && tried_all {
            if let Some(complaint) = retry.tls_failure.as_ref().filter(|_| !retry.may_have_acted) {
                return Err(Error::Refused(Status::unauthenticated(complaint)));
            }
            if retry.started.elapsed() >= FIRST_CONTACT_PATIENCE {
                return Err(Error::NoServer(self.addresses.join(", ")));
            }
        }
        tracing::debug!(address = self.addresses[at], %status, "trying again");
        // A backlog is the same from any other node, while reads and watches are counted by each.
        let is_local = matches!(Reason::of(&status), Reason::TooManyReads | Reason::TooManyWatches);
        if status.code() != Code::ResourceExhausted || is_local {
            self.failed(at);
        }
        retry.pause(Reason::of(&status).retry_after()).await;
        Ok(())
    }
}

/// The attempts that one call has made.
pub struct Retry {
    started: Instant,
    attempts: usize,
    /// Whether any of them may have reached a server.
    may_have_acted: bool,
    tls_failure: Option<String>,
}

impl Retry {
    pub fn new() -> Self {
        Self { started: Instant::now(), attempts: 0, may_have_acted: false, tls_failure: None }
    }

    /// For no less than a node has advised, if it has.
    pub async fn pause(&mut self, advised: Option<Duration>) {
        let pause = advised.map_or(LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.attempts.min(8))), |advised| advised * 2);
        self.attempts += 1;
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}

pub fn no_answer() -> Status {
    Status::deadline_exceeded("the node did not answer in time")
}

pub fn grid(channel: Channel) -> GridServiceClient<Channel> {
    GridServiceClient::new(channel).max_decoding_message_size(MESSAGE_BYTES)
}
