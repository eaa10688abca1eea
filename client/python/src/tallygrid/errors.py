"""How a call can fail."""

from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from .v1.grid_pb2 import CommitRequest


class Error(Exception):
    """A call was refused, or no node answered it in time. `code` tells which.

    `reason` is a stable name from reason.proto, such as "VALUE_TOO_LARGE", or empty. `retry_after` is the pause in
    seconds that the server asked for, or 0.
    """

    reason = ""
    retry_after = 0.0

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    @staticmethod
    def of(failure: grpc.RpcError) -> "Error":
        """What a stub's exception stands for."""
        info, retry = error_details_pb2.ErrorInfo(), error_details_pb2.RetryInfo()
        trailers: Any = failure.trailing_metadata() or ()
        for name, value in trailers:
            if name == "grpc-status-details-bin":
                for detail in status_pb2.Status.FromString(value).details:
                    _ = detail.Unpack(info) or detail.Unpack(retry)
        error = _KINDS.get(info.reason, Error)(failure.code(), failure.details() or "")
        error.reason, error.retry_after = info.reason, retry.retry_delay.ToTimedelta().total_seconds()
        return error

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Conflict(Error):
    """A guard failed, or a version is no longer kept. Nothing was applied: read again, and make a new batch."""


class ConditionFailed(Error):
    """A condition on a key's contents does not hold. Nothing was applied."""


class Full(Error):
    """A node is at its memory limit. Nothing was applied: make room, then a new batch."""


class OutcomeUnknown(Error):
    """A batch may or may not have been applied. Committing `request` finds out, and never applies it twice.

    If `code` is FAILED_PRECONDITION, its id has expired: the grid can no longer tell, and will never run it.
    """

    def __init__(self, cause: Error, request: CommitRequest) -> None:
        super().__init__(cause.code, cause.message)
        self.args = (cause, request)
        self.reason, self.retry_after, self.request = cause.reason, cause.retry_after, request


_KINDS = {
    "GUARD_FAILED": Conflict,
    "VERSION_TOO_OLD": Conflict,
    "CONDITION_FAILED": ConditionFailed,
    "MEMORY_FULL": Full,
}
