"""Three real nodes, driven through the command line."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from common import ROOT, free_ports

TOURS = {"Python": [sys.executable, str(ROOT / "client/examples/tour.py")], "Go": [str(ROOT / "scripts/go-example")]}
COMMAND_SECONDS = 300


def output(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_SECONDS, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@dataclass(frozen=True)
class Cluster:
    command: list[str]
    addresses: list[str]

    def do(self, *action: str) -> None:
        output(*self.command, *action)


@contextmanager
def running() -> Iterator[Cluster]:
    binary = os.environ["TALLYGRID_BINARY"]
    # On an address of its own, no other program takes the port of a node while that is dead.
    host, port = f"127.1.{os.getpid() >> 8 & 255}.{os.getpid() & 255}", free_ports(3)
    with tempfile.TemporaryDirectory() as data:
        cluster = Cluster([binary, "cluster", "--data", data], [f"{host}:{port + node}" for node in range(3)])
        cluster.do("up", "--listen", cluster.addresses[0])
        try:
            yield cluster
        finally:
            cluster.do("down")
