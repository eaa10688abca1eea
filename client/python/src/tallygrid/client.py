"""The connection to a cluster, and the calls of its grid."""

import os
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Self

import grpc
from grpc import StatusCode

from .channels import DEFAULT_KEYSPACE, Connector
from .errors import Error, Full, OutcomeUnknown
from .grid import Batch, Committed, Snapshot, deadline
from .metering import Metering
from .nodes import TRANSIENT, Nodes, T
from .v1 import grid_pb2 as api
from .v1.grid_pb2_grpc import GridServiceStub

DEFAULT_ADDRESS = "127.0.0.1:7400"
BATCH_BYTES = 8 << 20


class Client:
    """Talks to one node, and moves to the next when that one fails. Threads may share it; processes may not.

    `addresses` are host:port, as a list or separated by commas. A call that fails for a passing reason is sent again
    for `patience` seconds. With `ca`, the path of a cluster's ca.pem, the client speaks TLS and can show a `token`.
    """

    def __init__(
        self,
        addresses: str | Iterable[str] = DEFAULT_ADDRESS,
        *,
        patience: float = 30,
        ca: str | os.PathLike[str] | None = None,
        token: str | None = None,
        keyspace: str = DEFAULT_KEYSPACE,
    ) -> None:
        connector = Connector(None if ca is None else Path(ca), token, keyspace)
        self._nodes = Nodes(addresses.split(",") if isinstance(addresses, str) else addresses, connector, patience)
        self.keyspace = keyspace
        self._process = os.getpid()
        self._ids = threading.Lock()
        self._session: int | None = None
        self._sequence = 0
        self.metering = Metering(self._nodes)

    @classmethod
    def from_environment(cls, addresses: str | Iterable[str] | None = None, *, patience: float = 30) -> Self:
        """Connects as the command does, by TALLYGRID_ADDR, _CA, _TOKEN_FILE or _TOKEN, and _KEYSPACE."""

        def setting(name: str) -> str | None:
            return os.environ.get(f"TALLYGRID_{name}") or None

        token_file = setting("TOKEN_FILE")
        return cls(
            (setting("ADDR") or DEFAULT_ADDRESS) if addresses is None else addresses,
            patience=patience,
            ca=setting("CA"),
            token=Path(token_file).read_text("utf-8-sig") if token_file else setting("TOKEN"),
            keyspace=setting("KEYSPACE") or DEFAULT_KEYSPACE,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._nodes.close()

    def call(self, attempt: Callable[[grpc.Channel], T]) -> T:
        """Gives failover and retries to any call of a generated stub. Read a stream to its end inside `attempt`."""
        return self._nodes.call(attempt)

    def prepare(self, batch: Batch) -> api.CommitRequest:
        """Gives a batch its id. The result applies once, however often and by whichever client it is committed."""
        # A forked copy would give out the same ids, and its batches would be taken for repeats.
        if os.getpid() != self._process:
            raise RuntimeError("this client belongs to another process: make one after the fork")
        session = self._session or self._open_session()
        with self._ids:
            self._sequence += 1
            request = api.CommitRequest(session=session, sequence=self._sequence)
        request.MergeFrom(batch.changes)
        return request

    def commit(self, batch: Batch | api.CommitRequest) -> int:
        """Applies a batch, whole and once, and returns its version."""
        return self.commit_returning(batch).version

    def commit_returning(self, batch: Batch | api.CommitRequest) -> Committed:
        """As `commit`, with the totals that `Batch.return_counter` asked for."""
        request = self.prepare(batch) if isinstance(batch, Batch) else batch
        if (size := request.ByteSize()) > BATCH_BYTES:
            refusal = Error(StatusCode.INVALID_ARGUMENT, f"a batch of {size} bytes is over the limit of {BATCH_BYTES}")
            refusal.reason = "REQUEST_TOO_LARGE"
            raise refusal
        try:
            response: api.CommitResponse = self.call(lambda channel: GridServiceStub(channel).Commit(request))
        except Error as error:
            if error.code == StatusCode.FAILED_PRECONDITION:
                self._session = None
            elif error.code not in TRANSIENT or isinstance(error, Full):
                raise
            raise OutcomeUnknown(error, request) from None
        totals = dict(zip(request.return_counters, map(int, response.totals), strict=False))
        return Committed(response.version, totals if totals or not request.return_counters else None)

    def read(self, *, values: Sequence[str] = (), counters: Sequence[str] = ()) -> Snapshot:
        """Reads keys at one version, which includes every batch that was answered before the call."""
        if isinstance(values, str) or isinstance(counters, str):
            raise TypeError("read takes lists of keys, not one key")
        request = api.ReadRequest(values=values, counters=counters)
        return _snapshot([self.call(lambda channel: GridServiceStub(channel).Read(request))])

    def scan_values(self, prefix: str = "") -> Snapshot:
        return self._scan(api.ScanRequest(kind=api.KIND_VALUE, prefix=prefix))

    def scan_counters(self, prefix: str = "") -> Snapshot:
        return self._scan(api.ScanRequest(kind=api.KIND_COUNTER, prefix=prefix))

    def _open_session(self) -> int:
        # Threads that race here each open one. That is harmless, since no sequence number is used twice.
        session: int = self.call(lambda channel: GridServiceStub(channel).OpenSession(api.OpenSessionRequest())).session
        self._session = session
        return session

    def _scan(self, request: api.ScanRequest) -> Snapshot:
        return _snapshot(self.call(lambda channel: list(GridServiceStub(channel).Scan(request))))


def _snapshot(pages: Sequence[api.ReadResponse | api.ScanResponse]) -> Snapshot:
    values = [value for page in pages for value in page.values]
    counters = [counter for page in pages for counter in page.counters]
    return Snapshot(
        pages[0].version,
        {value.key: value.value for value in values if value.HasField("value")},
        {counter.key: int(counter.total) for counter in counters},
        {value.key: deadline(value.expires_unix_ms) for value in values if value.expires_unix_ms},
        {counter.key: deadline(counter.expires_unix_ms) for counter in counters if counter.expires_unix_ms},
    )
