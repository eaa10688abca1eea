"""Files of register readings in other shapes and sizes than the shared workload's."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import workload
from common import DATA

Numbers = NDArray[np.int64]
# Registers stay at ten digits of Wh, so that every row is as long as every other.
DIGITS = 10
ROWS_AT_ONCE = 1_000_000


@dataclass(frozen=True)
class Shape:
    meters: int = workload.METERS
    rounds: int = workload.ROUNDS
    order: str = "time"  # or "meter", "newest", "untidy"
    step: int = workload.STEP

    @property
    def readings(self) -> int:
        return self.meters * self.rounds

    @property
    def folder(self) -> Path:
        return DATA / f"{self.meters}x{self.rounds}-{self.order}"

    def write(self) -> int:
        """Makes meters.csv and readings.csv unless they exist. Returns what city c0 used, in Wh."""
        random = np.random.default_rng(3)
        ids = [str(uuid.UUID(bytes=random.bytes(16))) for _ in range(self.meters)]
        values = random.integers(1, 2000, (self.rounds, self.meters)).cumsum(axis=0) + 10 ** (DIGITS - 1)
        used = int((values[-1, ::10] - values[0, ::10]).sum())
        if not (self.folder / "meters.csv").exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            if self.order == "untidy":
                # A zero or a spike, which the rules set aside; so each meter still used its last less its first.
                inner = values[5:-5]
                faulty = random.random(inner.shape) < 0.001
                inner[faulty] = random.choice([0, 9 * 10 ** (DIGITS - 1)], faulty.sum())
            stamps = [workload.stamp(workload.START + turn * self.step) for turn in range(self.rounds)]
            id_bytes, stamp_bytes = characters(ids), characters(stamps)
            with (self.folder / "readings.csv").open("wb") as out:
                out.write(b"meter,time,value\n")
                for turns, meters in self.rows(random):
                    out.write(lines(id_bytes[meters], stamp_bytes[turns], values[turns, meters]))
            workload.write_dictionary(self.folder / "meters.csv", ids)
        return used

    def rows(self, random: np.random.Generator) -> Iterator[tuple[Numbers, Numbers]]:
        """The round and the meter of each row, in the file's order."""
        table = np.arange(self.readings).reshape(self.rounds, self.meters)
        cells = (table.T if self.order == "meter" else random.permuted(table, axis=1)).ravel()
        if self.order == "newest":
            cells = cells[::-1]
        if self.order == "untidy":
            delay = (random.random(len(cells)) < 0.01) * random.integers(self.meters, 24 * self.meters, len(cells))
            cells = cells[np.argsort(np.arange(len(cells)) + delay, kind="stable")]
        for at in range(0, self.readings, ROWS_AT_ONCE):
            yield np.divmod(cells[at : at + ROWS_AT_ONCE], self.meters)


def characters(texts: list[str]) -> NDArray[np.uint8]:
    return np.frombuffer("".join(texts).encode(), np.uint8).reshape(len(texts), -1)


def lines(ids: NDArray[np.uint8], stamps: NDArray[np.uint8], values: Numbers) -> bytes:
    digits = (values[:, None] // 10 ** np.arange(DIGITS - 1, -1, -1) % 10 + ord("0")).astype(np.uint8)
    comma, point, end = (np.full((len(values), 1), ord(mark), np.uint8) for mark in ",.\n")
    return np.hstack([ids, comma, stamps, comma, digits[:, :-3], point, digits[:, -3:], end]).tobytes()
