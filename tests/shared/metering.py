"""Loads the real meter files and checks every total, through the command line alone.

usage: metering.py BINARY SHARED [CHECK...]

SHARED/metering holds the files, the reference statement of the rules, and the runner of the small cases.
"""

import contextlib
import csv
import datetime as dt
import functools
import io
import lzma
import random
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

Totals = dict[tuple[str, str], Decimal]  # by member and period

BINARY, METERING = str(Path(sys.argv[1]).resolve()), Path(sys.argv[2]) / "metering"
DATA = METERING / "data"
MADRID = ZoneInfo("Europe/Madrid")
DAIAD_FLAGS = ["--meter-column", "user key", "--time-column", "datetime", "--value-column", "meter reading"]
INTERVALS = ["--kind", "interval", "--interval", "auto", "--stamp", "start", "--wait"]
PERIODS = {"day": "%F", "week": "%G-W%V", "month": "%Y-%m", "year": "%Y"}
COMMAND_SECONDS = 300


class Cluster:
    def __init__(self, folder: Path, nodes: int) -> None:
        self.folder, self.data = folder, str(folder / "cluster")
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(nodes)]

    def command(self, *args: str | Path) -> list[str]:
        return [BINARY, *map(str, args), "--addr", ",".join(self.addresses), "--format", "csv"]

    def run(self, *args: str | Path) -> list[dict[str, str]]:
        done = subprocess.run(self.command(*args), capture_output=True, text=True, check=False, timeout=COMMAND_SECONDS)
        assert done.returncode == 0, f"{args}: exit {done.returncode}: {done.stderr}"
        return list(csv.DictReader(io.StringIO(done.stdout)))

    def control(self, *args: str | Path) -> None:
        self.run("cluster", *args, "--data", self.data)

    def up(self) -> None:
        config = self.folder / "config.toml"
        self.control("up", "--nodes", str(len(self.addresses)), "--listen", self.addresses[0], "--config", config)

    def rollup(self, level: str, window: str, by: str = "member") -> Totals:
        return {(row[by], row["period"]): Decimal(row["total"]) for row in self.run("rollup", level, window)}

    def write(self, name: str, content: bytes) -> Path:
        (self.folder / name).write_bytes(content)
        return self.folder / name


def free_ports(count: int) -> range:
    """Consecutive ports, below those that the system hands out by itself."""
    while True:
        first = random.randrange(10_000, 20_000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return range(first, first + count)


@contextlib.contextmanager
def cluster(nodes: int, zone: str) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as folder:
        grid = Cluster(Path(folder), nodes)
        grid.write("config.toml", f'timezone = "{zone}"'.encode())
        grid.up()
        try:
            yield grid
        finally:
            grid.control("down")


def expect(what: str, got: Totals, want: Totals) -> None:
    wrong = {key: (got.get(key), want.get(key)) for key in sorted({*got, *want}) if got.get(key) != want.get(key)}
    assert want and not wrong, f"{what}: {len(wrong)} of {len(want)} differ; got, want: {list(wrong.items())[:5]}"


def summed(totals: Totals) -> Totals:
    """Each member's sum over all periods."""
    sums: Totals = defaultdict(Decimal)
    for (member, _), total in totals.items():
        sums[member, ""] += total
    return sums


@functools.cache
def daiad_file() -> bytes:
    return lzma.decompress((DATA / "daiad_swm_trialA.csv.xz").read_bytes())


@functools.cache
def daiad_readings() -> dict[str, list[tuple[int, int]]]:
    """Each meter's Unix times and millionths. In the repeated hour, a time that does not advance is the second one."""

    @functools.cache
    def hour_starts(text: str) -> list[int]:
        hour = dt.datetime.strptime(text, "%d/%m/%Y %H")
        return [int(hour.replace(tzinfo=MADRID, fold=fold).timestamp()) for fold in (0, 1)]

    meters: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for line in daiad_file().decode().splitlines()[1:]:
        meter, clock, value, _ = line.split(";")
        (first, second), seconds = hour_starts(clock[:13]), int(clock[14:16]) * 60 + int(clock[17:])
        rows = meters[meter]
        start = second if rows and first + seconds <= rows[-1][0] else first
        rows.append((start + seconds, int(Decimal(value) * 10**6)))
    return meters


@functools.cache
def daiad_reference() -> dict[tuple[str, str], Totals]:
    """The right totals, by level and window."""
    reference = runpy.run_path(str(METERING / "reference.py"))
    places = {row["meter"]: row for row in csv.DictReader((DATA / "daiad_meters.csv").read_text().splitlines())}
    totals: dict[tuple[str, str], Totals] = defaultdict(lambda: defaultdict(Decimal))
    for meter, readings in daiad_readings().items():
        days: Counter[dt.date] = reference["days"](reference["steps"](readings), MADRID)
        for window, pattern in PERIODS.items():
            for day, millionths in days.items():
                period, amount = day.strftime(pattern), Decimal(millionths).scaleb(-6)
                for level, member in [*places[meter].items(), ("all", "all")]:
                    totals[level, window][member, period] += amount
    assert summed(totals["all", "day"]) == {("all", ""): 7_719_091}
    assert totals["all", "day"]["all", "2016-03-27"] == Decimal("15079.256087")
    assert totals["all", "day"]["all", "2016-10-30"] == Decimal("19716.998377")
    return totals


def expect_daiad(grid: Cluster, when: str) -> None:
    for (level, window), want in daiad_reference().items():
        if level != "meter" or window == "day":
            expect(f"{level} {window} {when}", grid.rollup(level, window), want)


@contextlib.contextmanager
def alicante() -> Iterator[Cluster]:
    with cluster(3, "Europe/Madrid") as grid:
        grid.run("meters", "import", DATA / "daiad_meters.csv")
        yield grid


def daiad_twice_and_after_a_crash() -> None:
    with alicante() as grid:
        file = grid.write("daiad.csv", daiad_file())
        for when in ("after loading", "after loading again"):
            [counts] = grid.run("ingest", file, "--wait", *DAIAD_FLAGS)
            assert (counts["loaded"], counts["empty"], counts["refused"]) == ("674019", "0", "0"), counts
            expect_daiad(grid, when)
        for node in "123":
            grid.control("kill", node)
        grid.up()
        expect_daiad(grid, "after killing and restarting every process")
        grid.run("verify")
        bills = grid.run("bill", "--from", "2016-10-01", "--to", "2016-11-01")
        october = {key: total for key, total in daiad_reference()["meter", "month"].items() if key[1] == "2016-10"}
        expect("bills", {(row["meter"], "2016-10"): Decimal(row["total"]) for row in bills if row["total"]}, october)


def daiad_in_shuffled_pieces() -> None:
    pieces = 5
    rows = [
        f"{meter},{dt.datetime.fromtimestamp(second, MADRID).isoformat()},{millionths}e-6\n"
        for meter, readings in daiad_readings().items()
        for second, millionths in readings
    ]
    random.Random(1).shuffle(rows)
    with alicante() as grid:
        for piece in range(pieces):
            file = grid.write("piece.csv", "".join(["meter,time,value\n", *rows[piece::pieces]]).encode())
            grid.run("ingest", file, *["--wait"] * (piece % 2 == 0))
        expect_daiad(grid, "after shuffled pieces")


def daiad_with_the_leader_killed() -> None:
    with alicante() as grid:
        command, half = grid.command("ingest", "-", "--wait", *DAIAD_FLAGS), len(daiad_file()) // 2
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as load:
            assert load.stdin
            load.stdin.write(daiad_file()[:half])
            load.stdin.flush()
            while not grid.rollup("all", "year"):
                assert load.poll() is None, "the load ended early"
            grid.control("kill", "leader")
            load.communicate(daiad_file()[half:], timeout=COMMAND_SECONDS)
        assert load.returncode == 0
        expect_daiad(grid, "with the leader killed")


def cambridge() -> None:
    with cluster(1, "UTC") as grid:
        file = grid.write("cambridge.csv", lzma.decompress((DATA / "cambridge_101_buildings_2019.csv.xz").read_bytes()))
        columns = ["--meter-column", "building", "--time-column", "datetime", "--value-column", "3"]
        as_registers = subprocess.run(
            grid.command("ingest", file, *columns), capture_output=True, text=True, check=False
        )
        assert as_registers.returncode == 1 and "--kind interval" in as_registers.stderr
        grid.run("ingest", file, *columns, *INTERVALS)
        expect("the year", grid.rollup("all", "year"), {("all", "2019"): Decimal("86980590.2")})


def fluvius() -> None:
    with cluster(1, "Europe/Brussels") as grid:
        columns = ["--meter-column", "Meter", "--meter-column", "Register", "--value-column", "Volume"]
        times = ["--time-column", "From (date)", "--time-column", "From (time)"]
        [counts] = grid.run("ingest", DATA / "fluvius_en_quarter_hour.csv", *columns, *times, *INTERVALS)
        assert (counts["loaded"], counts["empty"]) == ("13638", "2"), counts
        days = grid.rollup("all", "day", by="quantity")
        registers = ["Offtake Night", "Offtake Day", "Injection Day", "Injection Night"]
        right = zip(registers, ["738.829", "723.492", "81.319", "43.611"], strict=True)
        expect("registers", summed(days), {(f"{register} kWh", ""): Decimal(total) for register, total in right})
        assert days["Offtake Night kWh", "2023-10-29"] == Decimal("24.7")
        assert not grid.run("exceptions"), "the two passes of the repeated hour overlap"


def dsmr() -> None:
    with cluster(1, "Europe/Amsterdam") as grid:
        file = DATA / "dsmr_reader_hour.csv"
        names = next(csv.reader(file.read_text().splitlines()))[1:]
        grid.run("ingest", file, "--time-column", "1", *(f"--value-column={name}" for name in names), *INTERVALS)
        right = zip(names, ["1828.818", "1914.313", "651.104", "1477.279", "621.827"], strict=True)
        got = summed(grid.rollup("all", "month", by="quantity"))
        expect("columns", got, {(name, ""): Decimal(total) for name, total in right})


def cases() -> None:
    subprocess.run([sys.executable, METERING / "check.py", BINARY, METERING / "cases.toml"], check=True)


CHECKS: list[Callable[[], None]] = [
    daiad_twice_and_after_a_crash,
    daiad_in_shuffled_pieces,
    daiad_with_the_leader_killed,
    cambridge,
    fluvius,
    dsmr,
    cases,
]

if __name__ == "__main__":
    by_name = {check.__name__: check for check in CHECKS}
    for name in sys.argv[3:] or by_name:
        started = time.monotonic()
        by_name[name]()
        print(f"{name}: ok in {time.monotonic() - started:.1f} s", flush=True)
