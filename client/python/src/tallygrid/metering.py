"""Meter readings in; totals and bills out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Literal

from .nodes import Nodes
from .v1 import metering_pb2 as api
from .v1.metering_pb2_grpc import MeteringServiceStub

READINGS_PER_CALL = 20_000
KINDS = {"register": api.READING_KIND_REGISTER, "interval": api.READING_KIND_INTERVAL, "power": api.READING_KIND_POWER}


@dataclass(frozen=True, slots=True)
class Reading:
    """A register's value at `time`, or the amount ("interval") or mean power ("power") in the `seconds` up to it.

    A time without a zone is in the server's configured one. A value of None is a missing reading.
    """

    meter: str
    time: datetime
    value: Decimal | int | None
    kind: Literal["register", "interval", "power"] = "register"
    seconds: int = 0
    quantity: str = ""


@dataclass(frozen=True, slots=True)
class Refused:
    """A row that was left out while the rest was stored. `index` is its place among those given, from 0."""

    index: int
    cause: str


@dataclass(frozen=True, slots=True)
class Ingested:
    stored: int
    empty: int
    refused: list[Refused]


@dataclass(frozen=True, slots=True)
class Total:
    member: str
    period: str
    quantity: str
    total: Decimal
    covered: timedelta


@dataclass(frozen=True, slots=True)
class Bill:
    """`total` is None if the meter cannot be billed. `problem` says why, or why the period is not wholly covered."""

    meter: str
    quantity: str
    total: Decimal | None
    covered: timedelta
    exceptions: int
    problem: str


@dataclass(frozen=True, slots=True)
class StoredReading:
    time: datetime
    value: Decimal | None
    quantity: str
    kind: str
    status: str
    load: int


class Metering:
    """The calls of MeteringService. A range includes `start` and not `end`; None is no bound."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes = nodes

    def import_meters(self, meters: Mapping[str, Mapping[str, str]]) -> list[Refused]:
        """Adds to the dictionary, as in {"m1": {"district": "North"}}. Every meter must have the same columns."""
        first = next(iter(meters.values()), {})
        request = api.ImportMetersRequest(columns=list(first))
        for meter, cells in meters.items():
            if cells.keys() != first.keys():
                raise ValueError(f"the meter {meter!r} has the columns {list(cells)}, not {list(first)}")
            request.rows.add(meter=meter, cells=[cells[column] for column in first])
        response = self._nodes.call(lambda channel: MeteringServiceStub(channel).ImportMeters(request))
        return [Refused(row.index, row.cause) for row in response.refused]

    def begin_load(self, description: str) -> int:
        """Names a set of readings, so that it can be voided as a whole."""
        request = api.BeginLoadRequest(description=description)
        load: int = self._nodes.call(lambda channel: MeteringServiceStub(channel).BeginLoad(request)).load
        return load

    def ingest(self, readings: Iterable[Reading], *, load: int = 0) -> Ingested:
        """Stores any number of readings, in order. After an error, send them all again: a copy changes nothing."""
        remaining, sent, stored, empty = iter(readings), 0, 0, 0
        refused: list[Refused] = []
        while chunk := list(islice(remaining, READINGS_PER_CALL)):
            response = self._store(chunk, load)
            refused += (Refused(sent + row.index, row.cause) for row in response.refused)
            sent, stored, empty = sent + len(chunk), stored + response.stored, empty + response.empty
        return Ingested(stored, empty, refused)

    def catch_up(self, timeout: float | None = None) -> None:
        """Waits until queries show all that was stored before the call, or raises TimeoutError."""
        request = api.CatchUpRequest(wait_ms=0 if timeout is None else max(1, round(timeout * 1000)))
        if behind := self._nodes.call(lambda channel: MeteringServiceStub(channel).CatchUp(request)).behind:
            raise TimeoutError(behind)

    def rollup(
        self, level: str, window: str, *, member: str = "", start: date | None = None, end: date | None = None
    ) -> list[Total]:
        """Totals by member, period and quantity. `level` is one of the dictionary's, "all" or "meter"."""
        request = api.RollupRequest(level=level, window=window, member=member)
        _set_range(request, start, end)
        pages = self._nodes.call(lambda channel: list(MeteringServiceStub(channel).Rollup(request)))
        return [
            Total(row.member, row.period, row.quantity, Decimal(row.total), timedelta(seconds=row.covered_seconds))
            for page in pages
            for row in page.totals
        ]

    def bill(self, start: date, end: date, *, meter: str = "") -> list[Bill]:
        """The consumption of each meter, or of one, in no set order."""
        request = api.BillRequest(meter=meter)
        _set_range(request, start, end)
        pages = self._nodes.call(lambda channel: list(MeteringServiceStub(channel).Bill(request)))
        return [
            Bill(
                row.meter,
                row.quantity,
                _decimal(row.total),
                timedelta(seconds=row.covered_seconds),
                row.exceptions,
                row.problem,
            )
            for page in pages
            for row in page.bills
        ]

    def readings(self, meter: str, *, start: date | None = None, end: date | None = None) -> list[StoredReading]:
        """Every stored version of a meter's readings, and the acts on it, in order of time."""
        request = api.ListReadingsRequest(meter=meter)
        _set_range(request, start, end)
        pages = self._nodes.call(lambda channel: list(MeteringServiceStub(channel).ListReadings(request)))
        return [
            StoredReading(
                datetime.fromisoformat(row.time), _decimal(row.value), row.quantity, row.kind, row.status, row.load
            )
            for page in pages
            for row in page.readings
        ]

    def _store(self, readings: list[Reading], load: int) -> api.IngestResponse:
        request = api.IngestRequest(load=load)
        for reading in readings:
            request.readings.add(
                meter=reading.meter,
                time=reading.time.isoformat(),
                value="" if reading.value is None else str(reading.value),
                kind=KINDS[reading.kind],
                seconds=reading.seconds,
                quantity=reading.quantity,
            )
        response: api.IngestResponse = self._nodes.call(lambda channel: MeteringServiceStub(channel).Ingest(request))
        return response


def _set_range(
    request: api.RollupRequest | api.BillRequest | api.ListReadingsRequest, start: date | None, end: date | None
) -> None:
    # `from` is a keyword in Python.
    setattr(request, "from", start.isoformat() if start else "")
    request.to = end.isoformat() if end else ""


def _decimal(text: str) -> Decimal | None:
    return Decimal(text) if text else None
