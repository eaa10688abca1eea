"""Generates tallygrid.v1 from the .proto files whenever the package is built."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.config import BuilderConfig
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class GenerateStubs(BuildHookInterface[BuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        source, protos = Path(self.root) / "src", Path(self.root).parents[1] / "proto"
        stubs = source / "tallygrid" / "v1"
        shutil.rmtree(stubs, ignore_errors=True)
        outputs = [f"--{kind}_out={source}" for kind in ("python", "pyi", "grpc_python")]
        files = sorted(protos.glob("tallygrid/v1/*.proto"))
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", f"-I{protos}", *outputs, *files], check=True)
        (stubs / "__init__.py").touch()
