"""What goes into the grid, and what comes out."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from .v1.grid_pb2 import CommitRequest, Expiry

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)


class Batch:
    """Changes that apply together or not at all.

    If every guard and condition holds, the deletes apply, then the puts, the adds and the expiries.
    """

    def __init__(self) -> None:
        self.changes = CommitRequest()

    def put(self, key: str, value: bytes) -> Self:
        self.changes.puts.add(key=key, value=value)
        return self

    def add(self, key: str, delta: int) -> Self:
        """Adds a signed 64-bit number to a counter, which starts at zero."""
        self.changes.increments.add(key=key, delta=delta)
        return self

    def delete(self, key: str) -> Self:
        self.changes.deletes.append(key)
        return self

    def delete_counter(self, key: str) -> Self:
        self.changes.counter_deletes.append(key)
        return self

    def guard(self, key: str, unchanged_since: int) -> Self:
        """Holds if no batch has written the value since that version."""
        self.changes.guards.add(key=key, unchanged_since=unchanged_since)
        return self

    def guard_counter(self, key: str, unchanged_since: int) -> Self:
        self.changes.guards.add(key=key, unchanged_since=unchanged_since, counter=True)
        return self

    def if_equals(self, key: str, value: bytes) -> Self:
        self.changes.conditions.add(key=key, value_equals=value)
        return self

    def if_exists(self, key: str, exists: bool = True) -> Self:
        self.changes.conditions.add(key=key, value_exists=exists)
        return self

    def if_counter_exists(self, key: str, exists: bool = True) -> Self:
        self.changes.conditions.add(key=key, counter_exists=exists)
        return self

    def if_at_least(self, key: str, bound: int) -> Self:
        """Holds if the counter, before this batch, is at least `bound`. One that does not exist is 0."""
        self.changes.conditions.add(key=key, counter_at_least=bound)
        return self

    def if_at_most(self, key: str, bound: int) -> Self:
        self.changes.conditions.add(key=key, counter_at_most=bound)
        return self

    def expire(self, key: str, when: timedelta | datetime | None, *, keep_existing: bool = False) -> Self:
        """Has the value deleted this long after the commit, or at this time, or with None never."""
        self.changes.expiries.append(_expiry(key, when, counter=False, keep_existing=keep_existing))
        return self

    def expire_counter(self, key: str, when: timedelta | datetime | None, *, keep_existing: bool = False) -> Self:
        """With `keep_existing` and an add, this makes a window that opens at the first add."""
        self.changes.expiries.append(_expiry(key, when, counter=True, keep_existing=keep_existing))
        return self

    def return_counter(self, key: str) -> Self:
        """Asks `Client.commit_returning` for the counter's total just after this batch."""
        self.changes.return_counters.append(key)
        return self


def _expiry(key: str, when: timedelta | datetime | None, *, counter: bool, keep_existing: bool) -> Expiry:
    expiry = Expiry(key=key, counter=counter, keep_existing=keep_existing)
    if isinstance(when, timedelta):
        expiry.after_ms = max(when // MILLISECOND, 0)
    elif isinstance(when, datetime) and when.utcoffset() is not None:
        # On the wire, 0 is no deadline.
        expiry.at_unix_ms = max((when - EPOCH) // MILLISECOND, 1)
    elif when is not None:
        raise ValueError(f"a deadline is a timedelta, a datetime with a time zone, or None, not {when!r}")
    return expiry


def deadline(unix_ms: int) -> datetime:
    """One that Python cannot hold becomes the last that it can."""
    return EPOCH + min(unix_ms, (datetime.max.replace(tzinfo=UTC) - EPOCH) // MILLISECOND) * MILLISECOND


@dataclass(frozen=True, slots=True)
class Committed:
    """`totals` is None if a batch was sent again so late that the grid has forgotten them. It still applied once."""

    version: int
    totals: dict[str, int] | None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Keys as they stood at one version. A value that does not exist is left out, and such a counter is 0."""

    version: int
    values: dict[str, bytes]
    counters: dict[str, int]
    value_deadlines: dict[str, datetime]
    counter_deadlines: dict[str, datetime]
