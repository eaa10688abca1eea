"""The Compose cluster, with containers cut off and killed during a load."""

import csv
import json
import re
import subprocess
import threading
import unittest
import urllib.parse
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import IO, Any

import compose_cluster
from common import ROOT
from compose_cluster import NODES, SERVICES, Compose
from images import BINARY
from local_cluster import output
from waiting import until

METERS = 200
CITIES = 4
START = datetime(2024, 1, 1, tzinfo=UTC)
SECONDS_FOR_AN_HOUR = 0.1


class Feed:
    """Hourly readings for as long as they are wanted, with their own sums."""

    def __init__(self) -> None:
        self.hours = 0
        self.thousandths = Counter[tuple[str, str]]()
        self.stop = threading.Event()

    def write(self, pipe: IO[str]) -> None:
        registers = [0] * METERS
        with pipe:
            pipe.write("meter,time,value\n")
            while not self.stop.wait(SECONDS_FOR_AN_HOUR):
                time = START + timedelta(hours=self.hours)
                for meter in range(METERS):
                    if self.hours:
                        step = 100 + (meter * 31 + self.hours * 17) % 400
                        registers[meter] += step
                        self.thousandths[f"city-{meter % CITIES}", str((time - timedelta(hours=1)).date())] += step
                    pipe.write(f"m{meter},{time.isoformat()},{Decimal(1000_000 + registers[meter]) / 1000}\n")
                pipe.flush()
                self.hours += 1


class ComposeCluster(unittest.TestCase):
    compose: Compose

    def test_totals_are_exact_after_faults_and_monitoring_finds_its_figures(self) -> None:
        with compose_cluster.running() as self.compose:
            self.check_it_is_locked_down()
            feed = self.load_during_faults()
            self.check_totals_and_baskets(feed)
            self.check_monitoring()
            self.assertIn("analysis", self.compose.inside("router", "tallygrid", "stats"))
            self.assertIn("writer-2", self.compose.inside("router", "tallygrid", "baskets", "servers"))
            self.compose.inside("node-1", "tallygrid", "backup", "monday.backup")

    def check_it_is_locked_down(self) -> None:
        self.assertEqual(self.compose.inside("node-1", "id", "-u").strip(), "65532")
        address, ca = f"--addr={self.compose.address('ingest')}", f"--ca={self.compose.folder}/secrets/ca.pem"
        for access in [[], [ca]]:
            self.assertRaises(RuntimeError, output, BINARY, address, *access, "rollup", "all", "day")
        output(*self.compose.client("read"), "rollup", "all", "day")

    def load_during_faults(self) -> Feed:
        compose, feed = self.compose, Feed()
        dictionary = compose.folder / "meters.csv"
        dictionary.write_text("meter,city\n" + "".join(f"m{meter},city-{meter % CITIES}\n" for meter in range(METERS)))
        output(*compose.client("admin"), "meters", "import", str(dictionary), "--wait")
        command = [*compose.client("write"), "ingest", "-", "--wait"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as loader, ThreadPoolExecutor() as pool:
            assert loader.stdin
            feeding = pool.submit(feed.write, loader.stdin)
            try:
                self.cause_faults(feed)
            except BaseException:
                loader.kill()
                raise
            finally:
                feed.stop.set()
            feeding.result()
        self.assertEqual(loader.returncode, 0)
        return feed

    def cause_faults(self, feed: Feed) -> None:
        compose, network = self.compose, f"{self.compose.project}_default"

        def totals_go_on(when: str) -> None:
            """Waits for the totals to reach a day that had not been read from the meters before."""
            day = str((START + timedelta(hours=feed.hours + 24)).date())
            until(f"totals {when}", lambda: any(period >= day for _, period in self.totals()))

        totals_go_on("at first")
        cut_off = until("a leader", self.leader)
        output("docker", "network", "disconnect", network, compose.container(cut_off))
        totals_go_on(f"with {cut_off} cut off")
        until("the console to show a new leader", lambda: self.leader() not in [None, cut_off])
        output("docker", "network", "connect", f"--alias={cut_off}", network, compose.container(cut_off))
        until(f"{cut_off} to be back", lambda: compose.inside(cut_off, "tallygrid", "status"))

        node, analysis, database = map(compose.container, [until("a leader", self.leader), "analysis", "postgres-1"])
        output("docker", "kill", node, analysis, database)
        output("docker", "start", analysis)
        totals_go_on("with the leader and a database dead")
        output("docker", "start", node, database)
        compose.wait_ready()

    def leader(self) -> str | None:
        groups = (self.compose.console("nodes") or {}).get("groups", [])
        leaders = [group["leader"] for group in groups if group["name"] == "sequencer" and group["leader"]]
        return f"node-{leaders[0]}" if leaders else None

    def totals(self) -> dict[tuple[str, str], Decimal]:
        rows = csv.DictReader(output(*self.compose.client("read"), "rollup", "city", "day").splitlines())
        return {(row["member"], row["period"]): Decimal(row["total"]) for row in rows}

    def check_totals_and_baskets(self, feed: Feed) -> None:
        self.assertEqual(self.totals(), {cell: Decimal(used) / 1000 for cell, used in feed.thousandths.items()})
        output(*self.compose.client("admin"), "verify")
        until("all readings in both databases", lambda: self.stored(1) == self.stored(2) == METERS * feed.hours)
        print(f"{METERS * feed.hours} readings, {len(feed.thousandths)} exact totals")

    def stored(self, database: int) -> int:
        def ask(query: str) -> str:
            return self.compose.inside(f"postgres-{database}", "psql", "--username=baskets", "-At", "-c", query)

        baskets = ask("SELECT tablename FROM pg_tables WHERE tablename LIKE '2024-%'").split()
        readings = " UNION ".join(f'SELECT meter, time FROM "{basket}"' for basket in baskets)
        return int(ask(f"SELECT count(*) FROM ({readings}) AS readings"))

    def check_monitoring(self) -> None:
        prometheus = f"http://{self.compose.address('prometheus', 9090)}/api/v1"

        def ask(path: str, **parameters: str) -> Any:
            with urllib.request.urlopen(f"{prometheus}/{path}?{urllib.parse.urlencode(parameters)}") as answer:
                return json.load(answer)["data"]

        def result(query: str) -> Any:
            return ask("query", query=query.replace("$__rate_interval", "1m"))["result"]

        dashboard = json.loads((ROOT / "deploy/monitoring/dashboard.json").read_text())
        queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
        rules = [rule["query"] for group in ask("rules")["groups"] for rule in group["rules"]]
        self.assertEqual(len(rules), (ROOT / "deploy/monitoring/alerts.yml").read_text().count("- alert:"))
        # An alert has no result while all is well, but each series that it selects must exist.
        queries += sorted({series for rule in rules for series in re.findall(r"\b(?:tallygrid_\w+|up\{.*?\})", rule)})
        for query in [f"sum(up) == {len(NODES + SERVICES)}", *queries]:
            until(query, partial(result, query))
