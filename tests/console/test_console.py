"""The console, as a browser shows it."""

import csv
import http.server
import os
import re
import shutil
import subprocess
import tempfile
import threading
import unittest
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

import local_cluster
from common import free_ports
from local_cluster import Cluster, output

BINARY = os.environ["TALLYGRID_BINARY"]
PATIENCE_MS = 120_000

CITY = "<img src=x onerror=\"document.title='run'\">"
STREET = "a&level=b#c%2F/../'\"</script>"
METER = "<svg/onload=document.title='run'>"
LEVEL = "<b>street</b>"
QUANTITY = "<i>kWh</i>"
DICTIONARY = [("meter", LEVEL, "city"), (METER, STREET, CITY), ("m2", STREET, CITY), ("m3", "High St", "__proto__")]
READINGS = [
    ("meter", "time", "value"),
    (METER, "2024-03-01T00:00:00Z", "100"),
    (METER, "2024-03-01T12:00:00Z", "0"),
    (METER, "2024-03-02T00:00:00Z", "110.000001"),
    (METER, "2024-03-03T00:00:00Z", "130.000001"),
    ("m2", "2024-03-01T00:00:00Z", "5"),
    ("m2", "2024-03-03T00:00:00Z", "9"),
    ("m3", "2024-03-01T00:00:00Z", "1"),
    ("m3", "2024-03-02T00:00:00Z", "2"),
]

browser: Browser


def setUpModule() -> None:
    global browser
    playwright = unittest.enterModuleContext(sync_playwright())
    # Another site's name, pointed at this machine.
    rebinding = "--host-resolver-rules=MAP other.test 127.0.0.1"
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium-headless-shell"), args=[rebinding])
    unittest.addModuleCleanup(browser.close)
    expect.set_options(timeout=PATIENCE_MS)


def load(address: str, rows: Iterable[Sequence[str]], *command: str) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        csv.writer(file).writerows(rows)
        file.flush()
        output(BINARY, "--addr", address, *command, file.name, "--wait")


@contextmanager
def server(*arguments: str) -> Iterator[str]:
    """One process, and its address once it is ready."""
    address = f"127.0.0.1:{free_ports(1)}"
    with tempfile.TemporaryDirectory() as data:
        command = [BINARY, *arguments, "--listen", address, "--data", data, "--stop-with-stdin"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            security = [argument for argument in arguments if argument.startswith("--security=")]
            status = [BINARY, "status", "--addr", address, *security]
            while subprocess.run(status, capture_output=True, check=False).returncode:
                assert process.poll() is None, f"{command} has ended"
            yield address


class ConsoleTest(unittest.TestCase):
    def new_page(self, **options: Any) -> Page:
        page = browser.new_page(viewport={"width": 1600, "height": 900}, **options)
        page.set_default_timeout(PATIENCE_MS)
        self.addCleanup(page.close)
        return page

    def open(self, address: str) -> Page:
        """The test fails if the page throws, breaks its own policy, or asks anything of another server."""
        page, faults = self.new_page(), list[str]()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: None if "Failed to load resource" in line.text else faults.append(line.text))
        page.on("request", lambda sent: None if sent.url.startswith(f"http://{address}/") else faults.append(sent.url))
        self.addCleanup(self.assertEqual, faults, [])
        page.goto(f"http://{address}/")
        return page


class OnACluster(ConsoleTest):
    cluster: Cluster

    @classmethod
    def setUpClass(cls) -> None:
        cls.cluster = cls.enterClassContext(local_cluster.running())
        load(cls.cluster.addresses[0], DICTIONARY, "meters", "import")
        load(cls.cluster.addresses[0], READINGS, "ingest", "--quantity", QUANTITY)

    def test_drilling_down_to_a_meter_shows_exact_totals_and_names_as_text(self) -> None:
        page = self.open(self.cluster.addresses[0])
        parts, days = page.locator(".ranking a .name"), page.locator(".column")

        def shows(first_day: str, members: list[str]) -> None:
            expect(parts).to_have_text(members)
            expect(days.first).to_have_attribute("title", re.compile(re.escape(f"2024-03-01: {first_day} {QUANTITY}")))
            expect(page.locator("#exceptions tbody .name")).to_have_text([METER])
            expect(page.locator("main img, main script, #totals b, #totals svg, #exceptions svg")).to_have_count(0)

        shows("13.000001", [CITY, "__proto__"])
        parts.first.click()
        shows("12.000001", [STREET])
        expect(page.locator(".ranking h3")).to_contain_text(LEVEL)
        parts.first.click()
        shows("12.000001", [METER, "m2"])
        parts.first.click()
        shows("10.000001", [])
        page.reload()
        expect(page.locator(".crumbs a > .name")).to_have_text([CITY, STREET, METER])
        page.get_by_role("link", name="month").click()
        expect(page.locator(".ranking p")).to_have_text(["2024-0330.000001"])

        page.get_by_label("Go to a meter").fill("<p>nobody")
        page.keyboard.press("Enter")
        expect(page.locator("#totals .empty")).to_contain_text("`<p>nobody` has no readings")
        page.get_by_role("link", name="Back to all meters").click()
        shows("13.000001", [CITY, "__proto__"])

    def test_a_failover_can_be_watched(self) -> None:
        self.addCleanup(self.cluster.do, "heal")
        for fault in ["kill", "pause"]:
            page = self.open(self.cluster.addresses[1])
            expect(page.locator("#verdict")).to_have_text("All is well")
            expect(page.locator("#stages tbody tr").first).to_contain_text("ingest ×3")
            # Node 1 leads the sequencer whenever it can.
            expect(page.locator("[data-node='1'] .leader[data-group=sequencer]")).to_be_visible()

            self.cluster.do(fault, "1")
            expect(page.locator("[data-node='1']")).to_contain_text("silent")
            expect(page.locator("[data-node]:not([data-node='1']) .leader[data-group=sequencer]")).to_be_visible()
            expect(page.locator("#events")).to_contain_text("took over sequencer")
            expect(page.locator("#figure-groups")).to_have_text("14 / 14")
            expect(page.locator("#figure-servers")).to_have_text("2 / 3")
            expect(page.locator("#stages tbody tr").first).to_contain_text("ingest ×2")
            page.get_by_role("link", name="year").click()
            expect(page.locator(".column").first).to_have_attribute("title", re.compile("2024: 35.000001"))

            self.cluster.do("heal")
            expect(page.locator("#verdict")).to_have_text("All is well")
            page.close()

    def test_losing_the_quorum_and_then_the_server_is_told_and_outlasted(self) -> None:
        self.addCleanup(self.cluster.do, "heal")
        page = self.open(self.cluster.addresses[0])
        expect(page.locator("#verdict")).to_have_text("All is well")
        self.cluster.do("kill", "2")
        self.cluster.do("kill", "3")
        expect(page.locator("#verdict")).to_contain_text("14 groups without a leader")
        self.cluster.do("kill", "1")
        expect(page.locator("#verdict")).to_have_text("No contact")
        expect(page.locator("#lost a").first).to_have_attribute("href", f"http://{self.cluster.addresses[1]}/")
        self.cluster.do("heal")
        expect(page.locator("#verdict")).to_have_text("All is well")
        expect(page.locator("#lost")).to_be_hidden()

    def test_a_paused_stage_is_a_concern_and_its_lag_shows(self) -> None:
        address = self.cluster.addresses[0]
        page = self.open(address)
        output(BINARY, "--addr", address, "pause", "analysis")
        try:
            expect(page.locator("#verdict")).to_have_text("Stage analysis is paused")
            copy = "meter,time,value\nm3,2024-03-02T00:00:00Z,2\n"
            ingest = [BINARY, "--addr", address, "ingest", "-", "--quantity", QUANTITY]
            # A pull that was under way may still take one record.
            for _ in range(3):
                subprocess.run(ingest, input=copy, text=True, capture_output=True, check=True)
            expect(page.locator("#figure-lag")).to_have_text(re.compile("^[1-9]"))
        finally:
            output(BINARY, "--addr", address, "resume", "analysis")
        expect(page.locator("#figure-lag")).to_have_text("0")

    def test_a_page_of_another_origin_can_neither_read_nor_frame_it(self) -> None:
        site = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (site / "index.html").write_text("<h1>Another site</h1>")
        (site / "own.js").write_text("// readable")
        handler = partial(http.server.SimpleHTTPRequestHandler, directory=str(site))
        other = self.enterContext(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=other.serve_forever).start()
        self.addCleanup(other.shutdown)
        page, console = self.new_page(), f"http://{self.cluster.addresses[0]}"
        page.goto(f"http://127.0.0.1:{other.server_port}/")

        read = "([url, mode]) => fetch(url, {mode}).then((answer) => answer.text(), () => '')"
        can_embed = """([tag, src]) => new Promise((done) => document.body.append(
            Object.assign(document.createElement(tag), {src, onload: () => done(true), onerror: () => done(false)})))"""
        for mode in ["cors", "no-cors"]:
            self.assertTrue(page.evaluate(read, ["/own.js", mode]))
            self.assertFalse(page.evaluate(read, [f"{console}/console/totals.json", mode]), mode)
        self.assertTrue(page.evaluate(can_embed, ["script", "/own.js"]))
        self.assertFalse(page.evaluate(can_embed, ["script", f"{console}/console/main.js"]))
        for source in ["/", f"{console}/"]:
            page.evaluate(can_embed, ["iframe", source])
        self.assertEqual([frame.locator("h1").all_inner_texts().count("tallygrid") for frame in page.frames], [0, 0, 0])
        expect(page.frames[1].locator("h1")).to_have_text("Another site")

    def test_it_only_reads_and_refuses_a_bad_question_by_name(self) -> None:
        request, totals = self.new_page().request, f"http://{self.cluster.addresses[0]}/console/totals.json"
        self.assertFalse(request.post(totals).ok)
        self.assertIn("unknown field `levle`", request.get(f"{totals}?levle=city").text())
        self.assertIn("not a keyspace's name", request.get(f"{totals}?keyspace=A%0AB").text())
        self.assertEqual(request.get(f"{totals}?member={'x' * 5000}").status, 414)


class OnSeparateServers(ConsoleTest):
    def test_it_says_what_is_missing_and_finds_a_pipeline_that_starts_elsewhere(self) -> None:
        node = self.enterContext(server("node"))
        page = self.open(node)
        expect(page.locator("#verdict")).to_have_text("All is well")
        missing = ["No metering here", "No pipeline is running", "No basket servers", "No metering here"]
        expect(page.locator(".empty p")).to_have_text(missing)

        with server("service", "ingest", "--addr", node) as service:
            for shown in [page, self.open(service)]:
                expect(shown.locator("#totals .empty p")).to_have_text("No totals yet")
                expect(shown.locator("#stages tbody")).to_contain_text("ingest ×1")
                expect(shown.locator("#figure-nodes")).to_have_text("1 / 1")
                expect(shown.locator("#verdict")).to_have_text("Stage enrichment is not running (+3)")
        expect(page.locator("#verdict")).to_have_text("Stage ingest is not running (+4)")

    def test_zones_keyspaces_and_a_draining_node_show(self) -> None:
        first = self.enterContext(server("node", "--zone=west"))
        page = self.open(first)
        expect(page.locator("[data-node]")).to_contain_text(["west"])
        for zone in ["east", "north", "south"]:
            self.enterContext(server("node", f"--join={first}", f"--zone={zone}"))
        expect(page.locator("[data-node]")).to_contain_text(["west", "east", "north", "south"])
        output(BINARY, f"--addr={first}", "keyspaces", "create", "water", "--shards=2", "--partitions=1")
        page.get_by_role("link", name="water").click()
        expect(page.locator(".leader[data-group^='water/']")).to_have_count(4)
        output(BINARY, f"--addr={first}", "nodes", "drain", "4")
        expect(page.locator("[data-node='4']")).to_contain_text("drained")
        expect(page.locator("[data-node='4'] .replica:not(.none)")).to_have_count(0)

    def test_it_is_not_served_under_the_name_of_another_site(self) -> None:
        port = self.enterContext(server("node")).split(":")[1]
        for host, is_served in [("localhost", True), ("other.test", False)]:
            answer = self.new_page().goto(f"http://{host}:{port}/console/nodes.json")
            self.assertEqual(answer and answer.ok, is_served, host)

    def test_under_tls_it_takes_a_read_token_as_the_password(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        output(BINARY, "security", "init", f"--dir={folder}", "one")
        url = f"https://{self.enterContext(server('up', f'--security={folder}/nodes/one'))}/"
        self.assertEqual(self.new_page(ignore_https_errors=True).request.get(f"{url}console/nodes.json").status, 401)
        login = {"username": "wall", "password": (folder / "clients/read.token").read_text().strip()}
        page = self.new_page(ignore_https_errors=True, http_credentials=login)
        page.goto(url)
        expect(page.locator("#figure-servers")).to_have_text("1 / 1")
        expect(page.locator("#totals .empty p")).to_have_text("No totals yet")
        expect(page.locator("#verdict")).to_have_text("All is well")
