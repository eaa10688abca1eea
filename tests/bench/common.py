"""What the drivers of all systems share."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "target" / "bench"
# PostgreSQL refuses to run as root, and the user that it runs as instead cannot reach root's home.
CACHE = Path("/var/cache" if os.getuid() == 0 else os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PEERS = CACHE / "tallygrid" / "peers"


@dataclass(frozen=True)
class Rate:
    per_second: float
    p50_ms: float = 0.0


def check_total(system: str, got: object, expected: object) -> None:
    if got != expected:
        raise SystemExit(f"{system} ended with the total {got}, not {expected}")


def free_ports(count: int) -> int:
    """The first of some consecutive loopback ports that are free, below those that the system hands out."""
    for first in range(17_000, 30_000, count):
        try:
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return first
    raise SystemExit("no free ports")


def quantile(values: list[float], share: float) -> float:
    return sorted(values)[int(len(values) * share)]
