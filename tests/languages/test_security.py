"""Other languages and tools, on a server that demands TLS and tokens and runs its pipeline in a keyspace."""

import json
import os
import subprocess
import tempfile
import time
import unittest
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from unittest import mock

from grpc import StatusCode
from tallygrid import Batch, Client, Error, Full, OutcomeUnknown
from tallygrid.v1.grid_pb2 import CommitStreamRequest
from tallygrid.v1.grid_pb2_grpc import GridServiceStub

from common import free_ports
from local_cluster import TOURS, output

# A client that used any of this would outlast the test.
ENDLESS = 3600


def eventually(attempt: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while True:
        try:
            attempt()
        except (RuntimeError, Error):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)
        else:
            return


class Protected(unittest.TestCase):
    folder: Path
    address: str
    plain_address: str

    @classmethod
    def setUpClass(cls) -> None:
        binary = os.environ["TALLYGRID_BINARY"]
        cls.folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        port = free_ports(2)
        cls.address, cls.plain_address = f"localhost:{port}", f"127.0.0.1:{port + 1}"
        for authority in cls.folder, cls.folder / "other":
            output(binary, "security", "init", "a", "--dir", str(authority))
        (cls.folder / "small.toml").write_text(f"memory_bytes = {16 << 20}")
        as_node = f"--security={cls.folder}/nodes/a"
        for arguments in (
            ["up", as_node, "--keyspace=water", f"--listen=127.0.0.1:{port}", "--data=protected"],
            ["node", "--config=small.toml", f"--listen={cls.plain_address}", "--data=plain"],
        ):
            command = [binary, *arguments, "--stop-with-stdin", "--log=error,openraft=off"]
            cls.enterClassContext(subprocess.Popen(command, cwd=cls.folder, stdin=subprocess.PIPE))
        eventually(lambda: output(binary, "keyspaces", "create", "water", as_node, "--addr", cls.address))
        eventually(lambda: output(binary, "status", as_node, "--addr", cls.address))

    def token(self, name: str) -> str:
        return (self.folder / f"clients/{name}.token").read_text()

    def client(self, token: str, keyspace: str = "default") -> Client:
        ca = self.folder / "ca.pem"
        return self.enterContext(Client(self.address, ca=ca, token=token, keyspace=keyspace, patience=ENDLESS))

    def test_both_tours_take_their_settings_from_the_environment(self) -> None:
        settings = {"CA": "ca.pem", "TOKEN_FILE": "clients/write.token", "KEYSPACE": "water"}
        self.enterContext(chdir(self.folder))
        self.enterContext(mock.patch.dict(os.environ, {f"TALLYGRID_{name}": to for name, to in settings.items()}))
        for language, tour in TOURS.items():
            self.assertIn("total for 2024-03: 4.8", output(*tour, "--batches=1", "--meters=2", self.address))
            prefix, token = f"{language.lower()}-", self.token("read")
            self.assertEqual(len(self.client(token, "water").scan_counters(prefix).counters), 3)
            self.assertEqual(self.client(token).scan_counters(prefix).counters, {})

    def test_grpcurl_needs_a_token_and_names_a_keyspace(self) -> None:
        client = self.client(self.token("write"), "water")
        message = CommitStreamRequest(batches=[client.prepare(Batch().add("visits", 7))])
        client.call(lambda channel: list(GridServiceStub(channel).CommitStream(iter([message]))))
        grpcurl = ["grpcurl", "-cacert", str(self.folder / "ca.pem")]
        self.assertRaisesRegex(RuntimeError, "needs a token", output, *grpcurl, self.address, "list")
        self.enterContext(mock.patch.dict(os.environ, TALLYGRID_TOKEN=self.token("read").strip()))
        headers = [
            "-expand-headers",
            "-H",
            "authorization: Bearer ${TALLYGRID_TOKEN}",
            "-H",
            "tallygrid-keyspace: water",
        ]
        read = ["-d", '{"counters": ["visits"]}', self.address, "tallygrid.v1.GridService/Read"]
        self.assertEqual(json.loads(output(*grpcurl, *headers, *read))["counters"][0]["total"], "7")
        self.assertIn('"SERVING"', output(*grpcurl, *headers, self.address, "grpc.health.v1.Health/Check"))

    def test_each_mistake_fails_at_once_and_definitely(self) -> None:
        ca, other = self.folder / "ca.pem", self.folder / "other/ca.pem"
        for client, code, cause in (
            (Client(self.address, patience=ENDLESS), StatusCode.UNAUTHENTICATED, "speaks only TLS"),
            (Client(self.address, ca=ca, patience=ENDLESS), StatusCode.UNAUTHENTICATED, "needs a token"),
            (Client(self.address, ca=other), StatusCode.UNAUTHENTICATED, "CERTIFICATE_VERIFY_FAILED"),
            (Client(self.plain_address, ca=ca), StatusCode.UNAUTHENTICATED, "no TLS connection"),
            (self.client("wrong"), StatusCode.UNAUTHENTICATED, "unknown here"),
            (self.client(self.token("read")), StatusCode.PERMISSION_DENIED, "level write"),
        ):
            with client, self.assertRaisesRegex(Error, cause) as raised:
                client.commit(Batch().add("refused", 1))
            self.assertEqual((type(raised.exception), raised.exception.code), (Error, code))
        self.assertRaisesRegex(ValueError, "without TLS", Client, token="secret")
        self.assertRaisesRegex(ValueError, "keyspace", Client, keyspace="Water")

    def test_a_denial_after_an_unanswered_attempt_leaves_the_outcome_unknown(self) -> None:
        request = self.client(self.token("write")).prepare(Batch().add("unanswered", 1))
        lost = Error(StatusCode.UNAVAILABLE, "Socket closed")
        denied = Error(StatusCode.UNAUTHENTICATED, "revoked")
        with mock.patch.object(Error, "of", side_effect=[lost, denied]), self.assertRaises(OutcomeUnknown):
            self.client("wrong").commit(request)

    def test_a_full_grid_refuses_at_once_and_definitely(self) -> None:
        client = self.enterContext(Client(self.plain_address, patience=ENDLESS))
        deadline = time.monotonic() + 60
        with self.assertRaises(Full) as raised:
            while time.monotonic() < deadline:
                client.commit(Batch().put(f"large/{time.monotonic_ns()}", bytes(1 << 20)))
        self.assertEqual((raised.exception.reason, raised.exception.retry_after), ("MEMORY_FULL", 0))
