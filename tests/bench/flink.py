"""Flink: Rollup.java in one process. Its clock runs from the job's start, and leaves out the JVM's."""

import re
import subprocess
import tempfile
from pathlib import Path

from common import PEERS, Rate, check_total

LIBRARIES = PEERS.with_name("flink") / "pyflink/lib/*"


def pipeline(data: Path, readings: int, expected_wh: int) -> Rate:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(__file__).with_name("Rollup.java")
        subprocess.run(["javac", "-proc:none", "-cp", LIBRARIES, "-d", scratch, source], check=True)
        java = ["java", "-Xmx6g", "-XX:+UseParallelGC", "-cp", f"{LIBRARIES}:{scratch}"]
        report = subprocess.run([*java, "Rollup", data, scratch], check=True, text=True, capture_output=True).stdout
        written = "".join(path.read_text() for path in Path(scratch, "check").rglob("*") if path.is_file())
    check_total("Flink", max(map(int, re.findall(r",(\d+)\)", written))), expected_wh)
    return Rate(readings * 1000 / int(report.rpartition("flink job ms:")[2]))
