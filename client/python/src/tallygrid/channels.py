"""Connections, and what they say with every call."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

DEFAULT_KEYSPACE = "default"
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


class Connector:
    """Opens channels with one authority, token and keyspace."""

    def __init__(self, ca: Path | None, token: str | None, keyspace: str) -> None:
        if not re.fullmatch(r"[a-z0-9_-]{1,63}", keyspace):
            raise ValueError(f"{keyspace!r} is not a keyspace's name, which has 1 to 63 of a-z, 0-9, - and _")
        self._metadata = [] if keyspace == DEFAULT_KEYSPACE else [("tallygrid-keyspace", keyspace)]
        self._credentials = None
        if ca is not None:
            authorities = ca.read_bytes()
            if b"-----BEGIN CERTIFICATE-----" not in authorities:
                raise ValueError(f"{ca} holds no certificate in PEM form")
            self._credentials = grpc.ssl_channel_credentials(authorities)
        if token is not None:
            if ca is None:
                raise ValueError("a token is never sent without TLS: give `ca`")
            if not re.fullmatch(r"[!-~]+", token.strip()):
                raise ValueError("a token is one word of printable ASCII")
            self._metadata.append(("authorization", f"Bearer {token.strip()}"))

    def open(self, address: str) -> grpc.Channel:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or "/" in host:
            raise ValueError(f"{address!r} is not an address of the form host:port")
        if self._credentials is None:
            channel = grpc.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS)
        else:
            channel = grpc.secure_channel(f"dns:///{address}", self._credentials, CHANNEL_OPTIONS)
        return grpc.intercept_channel(channel, _AddMetadata(self._metadata)) if self._metadata else channel


class _AddMetadata(
    grpc.UnaryUnaryClientInterceptor, grpc.UnaryStreamClientInterceptor, grpc.StreamStreamClientInterceptor
):
    """gRPC's call credentials would do, but they need TLS and start a thread for each call."""

    def __init__(self, metadata: list[tuple[str, str]]) -> None:
        self._metadata = metadata

    def _add(self, continuation: Callable[..., Any], client_call_details: Any, request: Any) -> Any:
        metadata = [*(client_call_details.metadata or ()), *self._metadata]
        return continuation(client_call_details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _add
    intercept_stream_stream = _add  # type: ignore[assignment]  # its last parameter has another name
