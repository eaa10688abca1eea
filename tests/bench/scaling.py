"""How work spreads over more nodes and keyspaces. They share this machine's cores, so it is told by each node's CPU time."""

import argparse
import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import workload
from common import DATA
from system import System, running
from wide import cpu_seconds

# Nodes, and keyspaces that share the load evenly.
BATCH_LAYOUTS = ((3, 1), (6, 1), (3, 3), (6, 2), (6, 6), (9, 3))
# In all, and low enough for every layout to keep up on two cores.
BATCHES_PER_SECOND = 60_000
PIPELINE_NODES = (3, 6, 9)


@contextlib.contextmanager
def metered(system: System) -> Iterator[list[float]]:
    """A list that, after the block, holds the CPU seconds that each node spent during it."""
    pids = system.pids()
    spent = [cpu_seconds(pid) for pid in pids]
    yield spent
    spent[:] = [cpu_seconds(pid) - before for pid, before in zip(pids, spent, strict=True)]


def row(work: str, nodes: int, keyspaces: int, spent: list[float], count: int) -> str:
    each = sorted((seconds / count * 1e6 for seconds in spent), reverse=True)
    return f"| {work} | {nodes} | {keyspaces} | {each[0]:.2f} | {each[-1]:.2f} | {sum(each):.2f} |"


def batches(binary: Path, nodes: int, keyspaces: int, seconds: int) -> str:
    names = [f"part-{number}" for number in range(keyspaces)]
    load = ["--per-second", str(BATCHES_PER_SECOND // keyspaces), "--clients", "1", "--seconds", str(seconds)]
    with running(binary, nodes) as system, ThreadPoolExecutor(keyspaces) as pool:
        for name in names:
            system.run("keyspaces", "create", name)
        system.run("nodes", "wait")
        with metered(system) as spent:
            results = list(pool.map(lambda name: system.run("bench", "batch", "--keyspace", name, *load)[0], names))
    committed = sum(float(result["per_second"]) * float(result["seconds"]) for result in results)
    return row("Batches", nodes, keyspaces, spent, round(committed))


def readings(binary: Path, nodes: int) -> str:
    folder, count = DATA / "pipeline", workload.METERS * workload.ROUNDS
    expected = workload.files(folder, workload.ROUNDS)
    with running(binary, nodes, folder / "meters.csv", f"partitions = {2 * nodes}") as system, metered(system) as spent:
        system.load(folder / "readings.csv", count, expected)
    return row("Readings", nodes, 1, spent, count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    binary = args.binary.resolve()
    print("CPU seconds for a million:")
    print("| Work | Nodes | Keyspaces | Busiest node | Idlest node | All nodes |\n|---|---|---|---|---|---|")
    for nodes, keyspaces in BATCH_LAYOUTS:
        print(batches(binary, nodes, keyspaces, args.seconds), flush=True)
    for nodes in PIPELINE_NODES:
        print(readings(binary, nodes), flush=True)


if __name__ == "__main__":
    main()
