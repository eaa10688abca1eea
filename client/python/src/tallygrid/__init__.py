"""A client for tallygrid. The stubs generated from its .proto files are in `tallygrid.v1`."""

from .client import Client
from .errors import Conflict, Error, OutcomeUnknown
from .grid import Batch, Snapshot
from .metering import Bill, Ingested, Metering, Reading, Refused, StoredReading, Total

__all__ = [
    "Batch",
    "Bill",
    "Client",
    "Conflict",
    "Error",
    "Ingested",
    "Metering",
    "OutcomeUnknown",
    "Reading",
    "Refused",
    "Snapshot",
    "StoredReading",
    "Total",
]
