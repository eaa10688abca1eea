//! Calls through a bare gRPC stub, as a client in any language would make them.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use tallygrid_proto::transport::{Channel, is_transient};
use tallygrid_proto::v1::Reason;
use tokio::time::{sleep, timeout};
use tonic::{Code, Response, Status};

use super::Load;
use crate::history::Answer;

/// Short, so that an attempt is often still alive in one node while the next is sent to another.
const ATTEMPT_MS: Range<u64> = 100..1500;
const RETRY_PAUSE: Duration = Duration::from_millis(30);
/// A caller keeps to a node for about this many calls, so that some stay on the wrong side of a partition.
const CALLS_PER_NODE: u32 = 30;

pub struct Caller<'a> {
    load: &'a Load,
    random: Rng,
    node: usize,
}

impl<'a> Caller<'a> {
    pub fn new(load: &'a Load, mut random: Rng) -> Self {
        Self { load, node: random.usize(..load.channels.len()), random }
    }

    /// Makes one attempt.
    pub async fn once<T, F>(&mut self, call: impl FnOnce(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let patience = Duration::from_millis(self.random.u64(ATTEMPT_MS));
        let answer = timeout(patience, call(self.load.channels[self.node].clone())).await;
        let answer = answer.unwrap_or_else(|_| Err(Status::deadline_exceeded("no answer")));
        if answer.as_ref().is_err_and(is_transient) || self.random.u32(..CALLS_PER_NODE) == 0 {
            self.node = self.random.usize(..self.load.channels.len());
        }
        answer.map(Response::into_inner)
    }

    /// Sends a call again, unchanged, until it has a final answer or the run is abandoned.
    pub async fn resolve<T, F>(&mut self, call: impl Fn(Channel) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        loop {
            match self.once(&call).await {
                Err(status) if is_transient(&status) && !self.load.abandon.is_cancelled() => sleep(RETRY_PAUSE).await,
                answer => return answer,
            }
        }
    }
}

/// What a commit or an append came to, by the rules of grid.proto.
pub fn write_answer(answer: Result<u64, Status>) -> Answer {
    match answer {
        Ok(place) => Answer::Done(place),
        Err(status) if is_transient(&status) => Answer::Unknown,
        Err(status) => match status.code() {
            Code::Aborted if Reason::of(&status) == Reason::ConditionFailed => Answer::ConditionFailed,
            Code::Aborted => Answer::GuardFailed,
            Code::OutOfRange => Answer::Failed,
            Code::FailedPrecondition => Answer::Unknown,
            _ => Answer::Refused(status.to_string()),
        },
    }
}

/// What a failed read or fetch came to.
pub fn read_failure(status: &Status) -> Answer {
    if is_transient(status) { Answer::Failed } else { Answer::Refused(status.to_string()) }
}
