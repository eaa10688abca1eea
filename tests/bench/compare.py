"""Runs tallygrid and its peers in turn on the same work, checks every total, and prints medians and ratios."""

import argparse
import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import flink
import postgres
import valkey
import workload
from common import DATA, Rate
from system import System, running

# PostgreSQL slows as its index grows, so this smaller load flatters it.
POSTGRES_ROUNDS = 20


@dataclass(frozen=True)
class Comparison:
    name: str
    work: str
    ours: Callable[[], Rate]
    peer: str
    theirs: Callable[[], Rate]
    by_latency: bool = False


def comparisons(binary: Path, seconds: int, elections: list[int]) -> list[Comparison]:
    """Each run of tallygrid adds the number of its elections to `elections`."""

    @contextlib.contextmanager
    def watched(nodes: int, dictionary: Path | None = None) -> Iterator[System]:
        with running(binary, nodes, dictionary) as system:
            before = system.terms()
            yield system
            elections.append(system.terms() - before)

    def bench(flags: str, duration: int = seconds) -> Callable[[], Rate]:
        def run() -> Rate:
            with watched(3) as system:
                if flags.startswith("read"):
                    system.bench("batch", "--seconds", "1")
                return system.bench(*flags.split(), "--seconds", str(duration))

        return run

    def pipeline(nodes: int) -> Rate:
        expected = workload.files(full, workload.ROUNDS)
        with watched(nodes, full / "meters.csv") as system:
            return system.load(full / "readings.csv", readings, expected)

    def on_flink() -> Rate:
        return flink.pipeline(full, readings, workload.files(full, workload.ROUNDS))

    def on_postgres() -> Rate:
        return postgres.pipeline(small, workload.files(small, POSTGRES_ROUNDS))

    def on_valkey(connections: int, depth: int) -> Callable[[], Rate]:
        return lambda: valkey.batch(connections, depth, brief)

    def reads(name: str, work: str, keys: int, flags: str = "") -> Comparison:
        return Comparison(
            name, work, bench(f"read --keys {keys} {flags}", brief), "Valkey", lambda: valkey.read(keys, 64)
        )

    full, small = DATA / "pipeline", DATA / "pipeline-small"
    readings, brief = workload.METERS * workload.ROUNDS, min(seconds, 10)
    return [
        Comparison("pipelined", "batch, pipelined", bench("batch --depth 64"), "Valkey", on_valkey(4, 512)),
        Comparison("callers", "batch, 64 callers of the Rust client", bench("batch"), "Valkey", on_valkey(64, 1)),
        Comparison("unary", "batch, 64 unary stubs", bench("batch --unary"), "Valkey", on_valkey(64, 1)),
        Comparison("latency", "batch, 1 client", bench("batch --clients 1", brief), "Valkey", on_valkey(1, 1), True),
        reads("read-1", "read of 1 key, 64 callers of the Rust client", 1),
        reads("read-12", "read of 12 keys, 64 callers of the Rust client", 12),
        reads("read-1-unary", "read of 1 key, 64 unary stubs", 1, "--unary"),
        reads("read-12-unary", "read of 12 keys, 64 unary stubs", 12, "--unary"),
        Comparison("pipeline-1", "pipeline, `tallygrid up`", lambda: pipeline(1), "Flink", on_flink),
        Comparison("pipeline-3", "pipeline, 3 nodes", lambda: pipeline(3), "PostgreSQL", on_postgres),
    ]


def row(comparison: Comparison, runs: int) -> str:
    results = [(comparison.ours(), comparison.theirs()) for _ in range(runs)]
    sides = zip(*results, strict=True)
    if comparison.by_latency:
        ours, theirs = (statistics.median(rate.p50_ms for rate in side) for side in sides)
        figures = f"{ours:.3f} ms | {comparison.peer} {theirs:.3f} ms | {theirs / ours:.2f}"
    else:
        ours, theirs = (statistics.median(rate.per_second for rate in side) for side in sides)
        figures = f"{ours:,.0f}/s | {comparison.peer} {theirs:,.0f}/s | {ours / theirs:.2f}"
    return f"| {comparison.work} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=3, help="of each system on each work")
    parser.add_argument("--seconds", type=int, default=60, help="for which tallygrid must hold each rate of batches")
    parser.add_argument("names", nargs="*", help="the comparisons to run; all by default")
    args = parser.parse_args()
    elections: list[int] = []
    known = {each.name: each for each in comparisons(args.binary.resolve(), args.seconds, elections)}
    if not known.keys() >= set(args.names):
        parser.error(f"the comparisons are: {' '.join(known)}")
    print("| Work | tallygrid | Peer | Times as fast |\n|---|---|---|---|")
    for name in args.names or known:
        print(row(known[name], args.runs), flush=True)
    print(f"Elections under load: {sum(elections)}")


if __name__ == "__main__":
    main()
