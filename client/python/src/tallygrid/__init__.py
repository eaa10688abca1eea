"""A client for tallygrid. The stubs generated from its .proto files are in `tallygrid.v1`."""

from .client import Client
from .errors import ConditionFailed, Conflict, Error, Full, OutcomeUnknown
from .grid import Batch, Committed, Snapshot
from .metering import Bill, Ingested, Metering, Reading, Refused, StoredReading, Total

__all__ = [
    "Batch",
    "Bill",
    "Client",
    "Committed",
    "ConditionFailed",
    "Conflict",
    "Error",
    "Full",
    "Ingested",
    "Metering",
    "OutcomeUnknown",
    "Reading",
    "Refused",
    "Snapshot",
    "StoredReading",
    "Total",
]
