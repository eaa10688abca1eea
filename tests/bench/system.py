"""tallygrid with its default settings, driven through its command line."""

import contextlib
import csv
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from common import Rate, check_total, free_ports


class System:
    """`tallygrid up` for one node, and `tallygrid cluster up` for more."""

    def __init__(self, binary: Path, folder: Path, nodes: int) -> None:
        port = free_ports(nodes)
        self.binary, self.folder, self.nodes = binary, folder, nodes
        self.addresses = [f"127.0.0.1:{port + node}" for node in range(nodes)]
        self.server: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Returns once it is ready."""
        flags = [
            "--data",
            str(self.folder),
            "--listen",
            self.addresses[0],
            "--config",
            str(self.folder / "settings.toml"),
        ]
        if self.nodes > 1:
            self.run("cluster", "up", "--nodes", str(self.nodes), *flags)
            return
        self.server = subprocess.Popen(self.command("up", "--log", "error", *flags), stdout=subprocess.DEVNULL)
        while subprocess.run(self.command("status"), capture_output=True, check=False).returncode:
            if self.server.poll() is not None:
                raise SystemExit("tallygrid did not start")
            time.sleep(0.01)

    def stop(self) -> None:
        if self.server:
            self.server.kill()
            self.server.wait()
        else:
            self.run("cluster", "down", "--data", str(self.folder))

    def command(self, *args: str) -> list[str]:
        return [str(self.binary), *args, "--addr", ",".join(self.addresses), "--format", "csv"]

    def run(self, *args: str) -> list[dict[str, str]]:
        done = subprocess.run(self.command(*args), capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"tallygrid {' '.join(args)}: {done.stderr}")
        return list(csv.DictReader(done.stdout.splitlines()))

    def pids(self) -> list[int]:
        if self.server:
            return [self.server.pid]
        return [int(node["pid"]) for node in self.run("cluster", "status", "--data", str(self.folder))]

    def terms(self) -> int:
        """The sum of the Raft terms on the first node, which every election raises."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.addresses[0]}/metrics") as page:
            return sum(int(term) for term in re.findall(rb"^tallygrid_node_term\S* (\d+)", page.read(), re.MULTILINE))

    def bench(self, *args: str) -> Rate:
        """With the same keys as the peers. `bench batch` checks its totals itself."""
        [row] = self.run("bench", *args, "--prefix", "")
        return Rate(float(row["per_second"]), float(row["p50_ms"]))

    def load(self, file: Path, readings: int, expected_wh: int) -> Rate:
        """The clock stops when totals and baskets hold every reading."""
        os.sync()  # a file that was just made would otherwise go to the disk during the load
        start = time.perf_counter()
        self.run("ingest", str(file), "--wait")
        took = time.perf_counter() - start
        years = self.run("rollup", "city", "year", "--member", "c0")
        check_total("tallygrid", sum(Decimal(year["total"]) for year in years) * 1000, expected_wh)
        return Rate(readings / took)


@contextlib.contextmanager
def running(binary: Path, nodes: int, dictionary: Path | None = None, settings: str = "") -> Iterator[System]:
    with tempfile.TemporaryDirectory() as folder:
        system = System(binary, Path(folder), nodes)
        (system.folder / "settings.toml").write_text(settings)
        try:
            system.start()
            if dictionary:
                system.run("meters", "import", str(dictionary), "--wait")
            yield system
        finally:
            system.stop()
