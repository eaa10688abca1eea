"""The image that deploy/Dockerfile makes of the binary under test, and stand-ins for the public ones."""

import atexit
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from common import ROOT
from local_cluster import output

BINARY = os.environ["TALLYGRID_BINARY"]


@cache
def build() -> str:
    """The image's name, which is this run's own. The stand-ins add `-postgres` and `-prometheus` to it."""
    name = f"tallygrid-test-{os.getpid()}"
    atexit.register(remove, name)
    with tempfile.TemporaryDirectory() as dist, ThreadPoolExecutor() as pool:
        release = pool.submit(output, str(ROOT / "scripts/release"), "--binary", BINARY, "--out", dist)
        output(str(ROOT / "tests/deploy/stand-ins"), name)
        release.result()
        options = ["--force-rm", f"--tag={name}", f"--build-arg=BASE={name}-base", f"--file={ROOT}/deploy/Dockerfile"]
        output("docker", "build", *options, dist)
    return name


def remove(name: str) -> None:
    """Every image made here inherits a label from the base, the build's unnamed first stage too."""
    subprocess.run(
        ["docker", "image", "prune", "--all", "--force", f"--filter=label=stand-in={name}"],
        stdout=subprocess.DEVNULL,
        check=True,
    )
