"""What goes into the grid, and what comes out."""

from dataclasses import dataclass
from typing import Self

from .v1.grid_pb2 import CommitRequest


class Batch:
    """Changes that apply together or not at all: if every guard holds, the deletes, then the puts, then the adds."""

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


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Keys as they stood at one version. A value that does not exist is left out, and such a counter is 0."""

    version: int
    values: dict[str, bytes]
    counters: dict[str, int]
