"""Measures tallygrid alone: other inputs, other sizes, latency under load, memory, disk and idleness."""

import argparse
import contextlib
import os
import random
import re
import time
from collections.abc import Iterator
from pathlib import Path

import grpc
from tallygrid.v1 import grid_pb2
from tallygrid.v1.grid_pb2_grpc import GridServiceStub

from common import check_total
from shapes import Shape
from system import System, running

Figures = Iterator[tuple[str, str]]
IN_ORDER = Shape()
COUNTERS = 10_000_000
# Longer than an idle node waits before its last checkpoint and then its compaction.
SETTLING_SECONDS = 90


def memory(pid: int, figure: str) -> int:
    [kibibytes] = re.findall(rf"{figure}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) << 10


def cpu_seconds(pid: int) -> float:
    user, kernel = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(kernel)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def loaded(binary: Path, shape: Shape) -> Iterator[tuple[System, float]]:
    used = shape.write()
    with running(binary, 1, shape.folder / "meters.csv") as system:
        yield system, system.load(shape.folder / "readings.csv", shape.readings, used).per_second


def against_order(binary: Path, shapes: dict[str, Shape], reload: bool = False) -> Figures:
    def figure(system: System, rate: float) -> str:
        return f"{rate:,.0f}/s, {rate / base:.0%}; peak memory {memory(system.pids()[0], 'VmHWM') >> 20:,} MiB"

    with loaded(binary, IN_ORDER) as (system, base):
        yield "10 million readings in order", figure(system, base)
        if reload:
            again = system.load(IN_ORDER.folder / "readings.csv", IN_ORDER.readings, IN_ORDER.write())
            yield "The same file a second time", figure(system, again.per_second)
    for name, shape in shapes.items():
        with loaded(binary, shape) as (system, rate):
            yield name, figure(system, rate)


def orders(binary: Path) -> Figures:
    names = {"meter": "Sorted by meter", "newest": "Newest first", "untidy": "1% late and 0.1% faulty"}
    return against_order(binary, {name: Shape(order=order) for order, name in names.items()}, reload=True)


def sizes(binary: Path) -> Figures:
    shapes = {
        "Ten times the readings": Shape(rounds=1000),
        "Ten times the meters, 30 readings each": Shape(meters=1_000_000, rounds=30),
        "100 meters, 100,000 readings each": Shape(meters=100, rounds=100_000, step=900),
    }
    return against_order(binary, shapes)


def latency(binary: Path) -> Figures:
    """While readings arrive at half the rate of a full load."""
    with loaded(binary, IN_ORDER) as (_, full_rate):
        pass
    with running(binary, 1) as system:
        for row in system.run("bench", "readings", "--per-second", f"{full_rate / 2:.0f}", "--seconds", "30"):
            load = f"at {int(row['readings_per_second']):,} readings a second"
            yield f"{row['measure'].capitalize()}, {load}", f"p50 {row['p50_ms']} ms, p99 {row['p99_ms']} ms"


def counters(binary: Path) -> Figures:
    with running(binary, 1) as system:
        before = memory(system.pids()[0], "VmRSS")
        stub = GridServiceStub(grpc.insecure_channel(system.addresses[0]))
        session = stub.OpenSession(grid_pb2.OpenSessionRequest()).session
        for sequence in range(1, COUNTERS // 10_000 + 1):
            keys = [f"counter/{random.getrandbits(64):016x}" for _ in range(10_000)]
            increments = [grid_pb2.Increment(key=key, delta=1) for key in keys]
            stub.Commit(grid_pb2.CommitRequest(session=session, sequence=sequence, increments=increments))
        time.sleep(SETTLING_SECONDS / 2)
        yield (
            "RAM for each of 10 million counters",
            f"{(memory(system.pids()[0], 'VmRSS') - before) / COUNTERS:.0f} bytes",
        )
        system.stop()
        start = time.perf_counter()
        system.start()
        check_total("the restarted grid", {row["value"] for row in system.run("kv", "count", *keys[:100])}, {"1"})
        yield "From a restart until it serves them", f"{time.perf_counter() - start:.1f} s"
        yield "RAM for each after that restart", f"{(memory(system.pids()[0], 'VmRSS') - before) / COUNTERS:.0f} bytes"


def disk(binary: Path) -> Figures:
    with loaded(binary, IN_ORDER) as (system, _):
        start = time.perf_counter()
        bills = system.run("bill", "--from", "2024-01-01", "--to", "2024-02-01")
        yield f"A bill for {len(bills):,} meters over 10 million readings", f"{time.perf_counter() - start:.1f} s"
        time.sleep(SETTLING_SECONDS)
        for name, folder in [("in the baskets", system.folder / "baskets"), ("with the grid's files", system.folder)]:
            stored = sum(path.stat().st_blocks * 512 for path in folder.rglob("*"))
            yield f"Disk for each stored reading, {name}", f"{stored / IN_ORDER.readings:.1f} bytes"


def idle(binary: Path) -> Figures:
    start = time.perf_counter()
    with running(binary, 1):
        yield "`tallygrid up` until ready", f"{time.perf_counter() - start:.2f} s"
    with running(binary, 3) as system:
        pids = system.pids()
        time.sleep(5)
        before = sum(map(cpu_seconds, pids))
        time.sleep(20)
        yield "An idle cluster of three nodes", f"{(sum(map(cpu_seconds, pids)) - before) / 20:.1%} of a core"


def main() -> None:
    known = {measure.__name__: measure for measure in (orders, sizes, latency, counters, disk, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("names", nargs="*", help=f"what to measure, of {', '.join(known)}; all by default")
    args = parser.parse_args()
    if not known.keys() >= set(args.names):
        parser.error(f"the measures are: {' '.join(known)}")
    print("| Measure | Figure |\n|---|---|")
    for name in args.names or known:
        for measure, figure in known[name](args.binary.resolve()):
            print(f"| {measure} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
