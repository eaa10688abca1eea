"""How a call can fail."""

from grpc import StatusCode

from .v1.grid_pb2 import CommitRequest


class Error(Exception):
    """A call was refused, or no node answered it in time. `code` tells which."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class Conflict(Error):
    """A guard failed, or is too old to check. Nothing was applied: read again, and make a new batch."""


class OutcomeUnknown(Error):
    """A batch may or may not have been applied. Committing `request` finds out, and never applies it twice.

    If `code` is FAILED_PRECONDITION, its id has expired: the grid can no longer tell, and will never run it.
    """

    def __init__(self, code: StatusCode, message: str, request: CommitRequest) -> None:
        super().__init__(code, message)
        self.args += (request,)
        self.request = request
