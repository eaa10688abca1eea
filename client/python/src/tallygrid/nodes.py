"""Which node to talk to, and when to give up."""

import random
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import grpc
from grpc import StatusCode

from .errors import Error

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
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # A query may rightly take minutes, so pings, not deadlines, find the node that is frozen or cut off.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    # Despite its name, the first is how long connecting may take.
    ("grpc.min_reconnect_backoff_ms", 2000),
    ("grpc.max_reconnect_backoff_ms", 2000),
]


class Nodes:
    def __init__(self, addresses: Iterable[str], patience: float) -> None:
        self._addresses = [address.strip() for address in addresses]
        if not self._addresses:
            raise ValueError("a client needs at least one address")
        for address in self._addresses:
            host, _, port = address.rpartition(":")
            if not host or not port.isdecimal() or "/" in host:
                raise ValueError(f"{address!r} is not an address of the form host:port")
        self._channels = [grpc.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS) for address in self._addresses]
        self._patience = patience
        self._current = 0

    def call(self, attempt: Callable[[grpc.Channel], T]) -> T:
        """Repeats a call, on one node after another, until it has a final answer or patience runs out."""
        pause, first_failure = FIRST_PAUSE_SECONDS, None
        while True:
            at = self._current
            try:
                return attempt(self._channels[at])
            except grpc.RpcError as failure:
                code, message = failure.code(), failure.details() or ""
            if code not in TRANSIENT:
                raise Error(code, message)
            # A full grid is as full on any other node, and another thread may have moved on already.
            if code != StatusCode.RESOURCE_EXHAUSTED and self._current == at:
                self._current = (at + 1) % len(self._channels)
            first_failure = first_failure or time.monotonic()
            if time.monotonic() - first_failure >= self._patience:
                raise Error(code, f"gave up after {self._patience:g} s, last on {self._addresses[at]}: {message}")
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(pause * 2, LONGEST_PAUSE_SECONDS)

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
