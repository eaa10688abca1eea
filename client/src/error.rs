use tallygrid_proto::transport::is_transient;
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

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(Status::invalid_argument(message))
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match status.code() {
            Code::Aborted => Self::GuardFailed(status.message().into()),
            Code::OutOfRange => Self::TooOld(status.message().into()),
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
            Error::GuardFailed(message) => Self::aborted(message),
            Error::TooOld(message) => Self::out_of_range(message),
            Error::Refused(status) => status,
        }
    }
}
