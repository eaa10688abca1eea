"""Loads files of other shapes than the benchmark's, checks their totals, and prints each rate beside the rate in order."""

import argparse
import heapq
import random
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import workload
from common import DATA
from system import System, running

Reading = tuple[int, int, int]  # meter, Unix time, register in Wh


def fleet(meters: int, rounds: int, step: int = workload.STEP) -> Iterator[Reading]:
    rng = random.Random(3)
    registers, order = [rng.randrange(10_000_000) for _ in range(meters)], list(range(meters))
    for turn in range(rounds):
        rng.shuffle(order)
        for meter in order:
            registers[meter] += rng.randrange(1, 2000)
            yield meter, workload.START - (rounds - turn) * step, registers[meter]


def late_and_faulty(rounds: int) -> Iterator[Reading]:
    """1% come up to ten rounds late, and 0.1% are a zero or a spike, which change no total in mid-history."""
    rng = random.Random(4)
    late: list[tuple[int, Reading]] = []
    for at, (meter, stamp, value) in enumerate(fleet(workload.METERS, rounds)):
        faulty = 2 <= at // workload.METERS < rounds - 2 and rng.random() < 0.001
        reading = meter, stamp, rng.choice([0, value + 900_000_000]) if faulty else value
        if rng.random() < 0.01:
            heapq.heappush(late, (at + rng.randrange(1, 11) * workload.METERS, reading))
        else:
            yield reading
        while late and late[0][0] <= at:
            yield heapq.heappop(late)[1]
    yield from (reading for _, reading in late)


def write(folder: Path, meters: int, readings: Callable[[], Iterable[Reading]]) -> tuple[int, int]:
    """Makes meters.csv and readings.csv unless they exist. Returns the number of readings, and what c0 used in Wh."""
    answer = folder / "answer.txt"
    if not answer.exists():
        folder.mkdir(parents=True, exist_ok=True)
        ids, count = workload.meter_ids(meters), 0
        workload.write_dictionary(folder / "meters.csv", ids)
        stamps: dict[int, str] = {}
        ends: dict[int, tuple[Reading, Reading]] = {}
        with (folder / "readings.csv").open("w") as out:
            out.write("meter,time,value\n")
            for reading in readings():
                meter, stamp, value = reading
                if stamp not in stamps:
                    stamps[stamp] = workload.stamp(stamp)
                out.write(f"{ids[meter]},{stamps[stamp]},{value // 1000}.{value % 1000:03}\n")
                count += 1
                if meter % 10 == 0:
                    first, last = ends.get(meter, (reading, reading))
                    ends[meter] = min(first, reading), max(last, reading)
        answer.write_text(f"{count} {sum(last[2] - first[2] for first, last in ends.values())}")
    count, used = map(int, answer.read_text().split())
    return count, used


def peak_megabytes(system: System) -> int:
    status = Path(f"/proc/{system.pids()[0]}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=workload.ROUNDS, help="of 100,000 readings each")
    parser.add_argument("names", nargs="*", help="the shapes to load besides in-order; by default all but ten-times")
    args = parser.parse_args()
    meters, rounds = workload.METERS, args.rounds
    shapes: dict[str, tuple[int, Callable[[], Iterable[Reading]]]] = {
        "in-order": (meters, lambda: fleet(meters, rounds)),
        "by-meter": (meters, lambda: sorted(fleet(meters, rounds))),
        "newest-first": (meters, lambda: reversed(list(fleet(meters, rounds)))),
        "late-and-faulty": (meters, lambda: late_and_faulty(rounds)),
        "million-meters": (10 * meters, lambda: fleet(10 * meters, rounds // 10)),
        "hundred-meters": (100, lambda: fleet(100, rounds * meters // 100, step=900)),
        "ten-times": (meters, lambda: fleet(meters, 10 * rounds)),
    }
    if not shapes.keys() >= set(args.names):
        parser.error(f"the shapes are: {' '.join(shapes)}")

    print("| File | Readings a second | Share of the rate in order | Peak memory |\n|---|---|---|---|")
    rates: list[float] = []
    for name in dict.fromkeys(["in-order", *(args.names or list(shapes)[:-1])]):
        folder = DATA / f"shapes-{rounds}" / name
        count, used = write(folder, *shapes[name])
        with running(args.binary.resolve(), 1, folder / "meters.csv") as system:
            for label in [name, "loaded again"] if name == "in-order" else [name]:
                rates.append(system.load(folder / "readings.csv", count, used).per_second)
                figures = f"{rates[-1]:,.0f} | {rates[-1] / rates[0]:.0%} | {peak_megabytes(system):,} MB"
                print(f"| {label} | {figures} |", flush=True)
                if label == "in-order":
                    started = time.perf_counter()
                    bills = system.run("bill", "--from", "2023-01-01", "--to", "2024-01-01")
                    bill = f"A bill for {len(bills):,} meters took {time.perf_counter() - started:.1f} s."
    print(f"\n{bill}")


if __name__ == "__main__":
    main()
