use tallygrid_proto::transport::is_transient;
use tallygrid_proto::v1::Reason;
use tonic::{Code, Status};

/// Why a call failed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// No address ever answered, so nothing was sent.
    #[error("no tallygrid server answers at {0}")]
    NoServer(String),
    /// The client's patience ran out, on a call that changed nothing.
    #[error("gave up waiting: {0}")]
    Unavailable(String),
    /// A write may or may not have been applied.
    #[error("the outcome is unknown: {0}")]
    Unknown(String),
    /// A guarded key has changed. Read again.
    #[error("{0}")]
    GuardFailed(String),
    /// A condition on a key's contents does not hold.
    #[error("{0}")]
    ConditionFailed(String),
    /// A node is at its memory limit, and the batch was not applied. Commit it again once there is room.
    #[error("{0}")]
    Full(String),
    /// A node had as many reads, scans or watches as it takes, for as long as the client's patience lasted. It is
    /// safe to try again.
    #[error("{0}")]
    Overloaded(String),
    /// The version or offset is no longer kept. Read again.
    #[error("{0}")]
    TooOld(String),
    /// The request was refused as it stands.
    #[error("{}", .0.message())]
    Refused(Status),
}

impl Error {
    /// Whether a write that ended like this may have been applied.
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown(_))
    }

    /// Why the request was refused, where the grid has a stable name for that.
    pub fn reason(&self) -> Reason {
        Reason::of(&self.clone().into())
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(Status::invalid_argument(message))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match (status.code(), Reason::of(&status)) {
            (_, Reason::ConditionFailed) => Self::ConditionFailed(status.message().into()),
            (_, Reason::MemoryFull) => Self::Full(status.message().into()),
            (_, Reason::TooManyReads | Reason::TooManyWatches) => Self::Overloaded(status.message().into()),
            (Code::Aborted, _) => Self::GuardFailed(status.message().into()),
            (Code::OutOfRange, _) => Self::TooOld(status.message().into()),
            _ if is_transient(&status) => Self::Unavailable(status.message().into()),
            _ => Self::Refused(status),
        }
    }
}

/// For services that answer their own callers through a client.
impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::NoServer(_) | Error::Unavailable(_) | Error::Unknown(_) => Self::unavailable(error.to_string()),
            Error::GuardFailed(message) => Reason::GuardFailed.status(message),
            Error::ConditionFailed(message) => Reason::ConditionFailed.status(message),
            Error::Full(message) => Reason::MemoryFull.status(message),
            Error::Overloaded(message) => Reason::Overloaded.status(message),
            Error::TooOld(message) => Reason::VersionTooOld.status(message),
            Error::Refused(status) => status,
        }
    }
}
