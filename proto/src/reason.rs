//! Errors with a stable reason, as a status with google.rpc details and as an `Outcome`.

use std::collections::HashMap;
use std::time::Duration;

use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1::{Outcome, Reason};

const DOMAIN: &str = "tallygrid";
const PREFIX: &str = "REASON_";

impl Reason {
    /// The reason that a status gives, or `Unspecified`.
    pub fn of(status: &Status) -> Self {
        let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN);
        info.map_or(Self::Unspecified, |info| Self::named(&info.reason))
    }

    fn named(name: &str) -> Self {
        Self::from_str_name(&[PREFIX, name].concat()).unwrap_or_default()
    }

    /// As it stands in an `ErrorInfo` and an `Outcome`.
    pub fn name(self) -> &'static str {
        if self == Self::Unspecified { "" } else { &self.as_str_name()[PREFIX.len()..] }
    }

    pub fn code(self) -> Code {
        use Reason::*;
        match self {
            Unspecified => Code::Unknown,
            GuardFailed | ConditionFailed => Code::Aborted,
            VersionTooOld => Code::OutOfRange,
            IdExpired => Code::FailedPrecondition,
            IdReused => Code::AlreadyExists,
            VersionAhead | IdMissing | Malformed | BadKey | ValueTooLarge | RequestTooLarge | AnswerTooLarge
            | TooManyNames => Code::InvalidArgument,
            MemoryFull | BacklogFull | Overloaded | TooManyReads | TooManyWatches => Code::ResourceExhausted,
        }
    }

    /// The pause after which the same request may succeed, if it may.
    pub fn retry_after(self) -> Option<Duration> {
        match self {
            Self::BacklogFull | Self::Overloaded | Self::TooManyReads => Some(Duration::from_millis(100)),
            Self::TooManyWatches => Some(Duration::from_secs(1)),
            _ => None,
        }
    }

    pub fn status(self, message: impl Into<String>) -> Status {
        let mut details = ErrorDetails::with_error_info(self.name(), DOMAIN, HashMap::new());
        if let Some(pause) = self.retry_after() {
            details.set_retry_info(Some(pause));
        }
        Status::with_error_details(self.code(), message, details)
    }

    pub fn outcome(self, message: String) -> Outcome {
        Outcome {
            code: self.code().into(),
            message,
            reason: self.name().into(),
            retry_after_ms: self.retry_after().map_or(0, |pause| pause.as_millis() as u32),
            ..Outcome::default()
        }
    }
}

impl From<Result<u64, Status>> for Outcome {
    fn from(result: Result<u64, Status>) -> Self {
        match result {
            Ok(version) => Self { version, ..Self::default() },
            Err(status) => Self { code: status.code().into(), ..Reason::of(&status).outcome(status.message().into()) },
        }
    }
}

impl From<Outcome> for Status {
    fn from(outcome: Outcome) -> Self {
        match Reason::named(&outcome.reason) {
            Reason::Unspecified => Self::new(outcome.code.into(), outcome.message),
            reason => reason.status(outcome.message),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::is_transient;

    #[test]
    fn a_reason_survives_an_outcome_and_says_whether_to_retry() {
        for reason in (1..100).filter_map(|number| Reason::try_from(number).ok()) {
            let status = Status::from(Outcome::from(Err(reason.status("why"))));
            assert_eq!((Reason::of(&status), status.code(), status.message()), (reason, reason.code(), "why"));
            assert_eq!(status.get_details_retry_info().is_some(), is_transient(&status), "{reason:?}");
        }
        assert_eq!(Reason::MemoryFull.status("").get_details_error_info().unwrap().reason, "MEMORY_FULL");
        assert_eq!(Status::from(Outcome::from(Err(Status::unavailable("")))).code(), Code::Unavailable);
    }
}
