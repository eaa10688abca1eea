"""Which node to talk to, and when to give up."""

import random
import re
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import grpc
from grpc import StatusCode

from .channels import Connector
from .errors import Error, Full

T = TypeVar("T")

TRANSIENT = frozenset(
    {
        StatusCode.UNAVAILABLE,
        StatusCode.DEADLINE_EXCEEDED,
        StatusCode.CANCELLED,
        StatusCode.RESOURCE_EXHAUSTED,
        StatusCode.UNKNOWN,
        StatusCode.INTERNAL,
    }
)
FIRST_PAUSE_SECONDS = 0.005
LONGEST_PAUSE_SECONDS = 0.1
DENIALS = frozenset({StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED})
# gRPC has no codes for these. Should its words change, such a call is only tried for longer and reported as less
# certain.
NEVER_SENT = re.compile(r"failed to connect to all addresses|errors resolving")
TLS_FAILURE = re.compile(r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Verification Check failed|Peer name")


class Nodes:
    def __init__(self, addresses: Iterable[str], connector: Connector, patience: float) -> None:
        self._addresses = [address.strip() for address in addresses]
        if not self._addresses:
            raise ValueError("a client needs at least one address")
        self._channels = [connector.open(address) for address in self._addresses]
        self._patience = patience
        self._current = 0

    def call(self, attempt: Callable[[grpc.Channel], T]) -> T:
        """Repeats a call, on one node after another, until it has a final answer or patience runs out."""
        pause, first_failure = FIRST_PAUSE_SECONDS, None
        may_have_acted, untrusted, tried = False, None, set()
        while True:
            at = self._current
            tried.add(at)
            try:
                return attempt(self._channels[at])
            except grpc.RpcError as failure:
                error = Error.of(failure)
            if error.code in DENIALS and may_have_acted:
                # Not a refusal, which would promise that the call has had no effect.
                raise Error(StatusCode.UNAVAILABLE, f"{error.message}, and an earlier attempt had no answer")
            if error.code not in TRANSIENT or isinstance(error, Full):
                raise error
            may_have_acted = may_have_acted or not NEVER_SENT.match(error.message)
            if TLS_FAILURE.search(error.message):
                untrusted = f"no TLS connection to {self._addresses[at]}: {error.message}"
            if untrusted and not may_have_acted and len(tried) == len(self._channels):
                raise Error(StatusCode.UNAUTHENTICATED, untrusted)
            # A backlog is as long on any other node, and another thread may have moved on already.
            if error.reason != "BACKLOG_FULL" and self._current == at:
                self._current = (at + 1) % len(self._channels)
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure >= self._patience:
                error.message = f"gave up after {self._patience:g} s, last on {self._addresses[at]}: {error.message}"
                raise error
            time.sleep(error.retry_after + random.uniform(pause / 2, pause))
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
