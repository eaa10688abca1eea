"""Offers one node up to ten times the load that it can serve, and reports its useful rate and its memory."""

import argparse
import os
from pathlib import Path

from system import running
from wide import memory

LEAST_SHARE_OF_PEAK = 0.7
# Up to 32 streams are slowed for a second before they are refused. Further ones are refused at once.
STREAMS = (16, 256)


def offer(binary: Path, seconds: int, *args: str) -> tuple[dict[str, str], int]:
    """The generator's row and the node's peak memory. Each has its own half of the cores, so neither starves the other."""
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    try:
        os.sched_setaffinity(0, cores[half:])
        with running(binary, 1) as system:
            os.sched_setaffinity(0, cores[:half] or cores)
            [row] = system.run("bench", "batch", "--seconds", str(seconds), *args)
            return row, memory(system.pids()[0], "VmHWM")
    finally:
        os.sched_setaffinity(0, cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True)
    parser.add_argument("--seconds", type=int, default=10)
    args = parser.parse_args()
    binary, seconds = args.binary.resolve(), args.seconds

    closed, used = offer(binary, seconds, "--depth", "64")
    peak = float(closed["per_second"])
    print("| Offered | Streams | Seconds | Useful a second | Of peak | Refused | Unsent | p99 | Peak memory |")
    print("|---|---|---|---|---|---|---|---|---|")
    print(
        f"| Closed loop | 1 | {seconds} | {peak:,.0f} | 100% | | | {float(closed['p99_ms']):,.0f} ms | {used >> 20} MiB |"
    )
    worst = 1.0
    # The last run is longer, to show that memory does not grow with time.
    runs = [(times, streams, seconds) for streams in STREAMS for times in (1, 10)] + [(10, STREAMS[-1], 3 * seconds)]
    for times, streams, duration in runs:
        rate = round(peak * times)
        row, used = offer(binary, duration, "--per-second", str(rate), "--clients", str(streams))
        useful, refused, unsent = float(row["per_second"]), int(row["refused"]), int(row["unsent"])
        if times > 1:
            worst = min(worst, useful / peak)
        print(
            f"| {times} x peak | {streams} | {duration} | {useful:,.0f} | {useful / peak:.0%} "
            f"| {refused / rate / duration:.1%} | {unsent / rate / duration:.1%} "
            f"| {float(row['p99_ms']):,.0f} ms | {used >> 20} MiB |",
            flush=True,
        )
    if worst < LEAST_SHARE_OF_PEAK:
        raise SystemExit(f"under overload the useful rate fell to {worst:.0%} of the peak")


if __name__ == "__main__":
    main()
