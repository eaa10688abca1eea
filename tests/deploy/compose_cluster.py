"""A copy of deploy/compose, running under a name of its own on stand-in images."""

import json
import shutil
import ssl
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import images
from common import ROOT
from images import BINARY
from local_cluster import output
from waiting import until

NODES = ["node-1", "node-2", "node-3"]
SERVICES = ["ingest", "enrichment", "analysis", "router", "writer-1", "writer-2"]


@dataclass(frozen=True)
class Compose:
    project: str
    folder: Path

    def do(self, *arguments: str) -> str:
        has_plugin = subprocess.run(["docker", "compose", "version"], capture_output=True, check=False).returncode == 0
        tool = ["docker", "compose"] if has_plugin else ["docker-compose"]
        files = [f"--file={self.folder}/compose.yaml", f"--env-file={self.folder}/.env"]
        return output(*tool, *files, f"--project-name={self.project}", "--profile=monitoring", *arguments)

    def container(self, service: str) -> str:
        labels = [f"project={self.project}", f"service={service}"]
        filters = [f"--filter=label=com.docker.compose.{label}" for label in labels]
        return output("docker", "ps", "--all", "--quiet", *filters).strip()

    def inside(self, service: str, *command: str) -> str:
        return output("docker", "exec", self.container(service), *command)

    def address(self, service: str, port: int = 7400) -> str:
        return output("docker", "port", self.container(service), str(port)).strip()

    def client(self, level: str) -> list[str]:
        """The command line of a user on the host."""
        secrets = self.folder / "secrets"
        access = [f"--ca={secrets}/ca.pem", f"--token-file={secrets}/clients/{level}.token"]
        return [BINARY, f"--addr={self.address('ingest')}", *access, "--format=csv"]

    def console(self, panel: str) -> Any:
        token = (self.folder / "secrets/clients/read.token").read_text().strip()
        url = f"https://{self.address('ingest')}/console/{panel}.json"
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        trust = ssl.create_default_context(cafile=self.folder / "secrets/ca.pem")
        with urllib.request.urlopen(request, context=trust, timeout=60) as answer:
            return json.load(answer)["data"]

    def wait_ready(self) -> None:
        for service in NODES + SERVICES:
            until(f"{service} to be ready", partial(self.inside, service, "tallygrid", "status"))


@contextmanager
def running() -> Iterator[Compose]:
    project = images.build()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        shutil.copytree(ROOT / "deploy", work / "deploy", ignore=shutil.ignore_patterns("secrets*"))
        compose = Compose(project, work / "deploy/compose")
        settings = [f"TALLYGRID_IMAGE={project}\n"]
        settings += [f"{server.upper()}_IMAGE={project}-{server}\n" for server in ["postgres", "prometheus"]]
        # An empty port is any free one.
        settings += [f"{service}_PORT=\n" for service in ["NODE_1", "NODE_2", "NODE_3", "INGEST", "PROMETHEUS"]]
        (compose.folder / ".env").write_text("".join(settings))
        stack.callback(compose.do, "down", "--volumes", "--timeout=0")
        try:
            compose.do("up", "--detach")
            compose.wait_ready()
            yield compose
        except BaseException:
            print(compose.do("logs", "--no-color", "--tail=30"))
            raise
