"""Other languages and tools, on one cluster that is healed after each fault."""

import json
import pickle
import re
import subprocess
import sys
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import grpc
from grpc import StatusCode
from tallygrid import Batch, Client, ConditionFailed, Conflict, Error, OutcomeUnknown, Reading
from tallygrid.nodes import TRANSIENT
from tallygrid.v1 import grid_pb2, metering_pb2
from tallygrid.v1.grid_pb2_grpc import GridServiceStub
from tallygrid.v1.metering_pb2_grpc import MeteringServiceStub

from common import ROOT
from local_cluster import TOURS, Cluster, output, running

SERVICE_CONFIG = (ROOT / "proto/service_config.json").read_text()
cluster: Cluster


def setUpModule() -> None:
    global cluster
    cluster = unittest.enterModuleContext(running())


class OnCluster(unittest.TestCase):
    def setUp(self) -> None:
        self.client = self.enterContext(Client(cluster.addresses))
        self.key = self.id()
        self.addCleanup(cluster.do, "heal")

    def count(self) -> int:
        return self.client.read(counters=[self.key]).counters[self.key]


class Examples(OnCluster):
    def check_tour(self, language: str) -> None:
        printed = output(*TOURS[language], ",".join(cluster.addresses), *cluster.command, "kill", "leader")
        self.assertEqual(
            re.sub(r" \(\d+ a second\)", "", printed).splitlines(),
            [
                "sent twice: -5 5 rent, at one version",
                "batches counted: 100",
                "readings stored: 25025",
                "total for 2024-03: 2402.4",
            ],
        )

    def test_the_python_tour_outlives_the_leader(self) -> None:
        self.check_tour("Python")

    def test_the_go_tour_outlives_the_leader(self) -> None:
        self.check_tour("Go")

    def test_go_retries_past_a_node_that_turns_it_away(self) -> None:
        cluster.do("cut-clients", "1")
        self.assertIn("batches counted: 1 ", output(*TOURS["Go"], "--batches=1", ",".join(cluster.addresses)))

    def test_a_bare_stub_commits_once_on_every_node(self) -> None:
        for address in cluster.addresses:
            printed = output(sys.executable, str(ROOT / "client/examples/commit_once.py"), address)
            self.assertIn("counted once: 5", printed)


class ServiceConfig(OnCluster):
    def test_it_retries_every_service_on_the_codes_that_the_proto_names(self) -> None:
        protos = {path.stem: path.read_text() for path in ROOT.glob("proto/tallygrid/v1/*.proto")}
        named = set(re.findall(r"[A-Z_]{7,}", protos["grid"].split("may not have been applied:")[1].split("Send")[0]))
        services = set(re.findall(r"^service (\w+)", "".join(protos.values()), re.MULTILINE)) - {"FaultService"}
        retried = json.loads(SERVICE_CONFIG)["methodConfig"][0]
        self.assertEqual(set(retried["retryPolicy"]["retryableStatusCodes"]), named)
        self.assertEqual({code.name for code in TRANSIENT}, named)
        self.assertEqual({name["service"].removeprefix("tallygrid.v1.") for name in retried["name"]}, services)

    def test_a_stub_retries_commits_but_not_acts(self) -> None:
        cluster.do("cut-clients", "1")
        options = [("grpc.service_config", SERVICE_CONFIG), ("grpc.default_authority", "tallygrid")]
        channel = self.enterContext(grpc.insecure_channel("ipv4:" + ",".join(cluster.addresses), options))

        def act() -> StatusCode:
            with self.assertRaises(grpc.RpcError) as raised:
                MeteringServiceStub(channel).VoidLoad(metering_pb2.VoidLoadRequest())
            return raised.exception.code()

        # Once the cut node shows, it is known to be among those that the channel takes in turn.
        deadline = time.monotonic() + 30
        while act() != StatusCode.UNAVAILABLE:
            self.assertLess(time.monotonic(), deadline, "an act was retried")
        for _ in range(6):
            GridServiceStub(channel).Commit(self.client.prepare(Batch().add(self.key, 1)))
        self.assertEqual(self.count(), 6)


class Grpcurl(OnCluster):
    def test_reflection_gives_the_calls_and_their_comments(self) -> None:
        address = cluster.addresses[0]
        self.client.commit(Batch().add(self.key, 7))
        self.assertIn("tallygrid.v1.MeteringService", output("grpcurl", "-plaintext", address, "list").split())
        described = output("grpcurl", "-plaintext", address, "describe", "tallygrid.v1.GridService.Commit")
        self.assertIn("Applies one batch, whole and once.", described)
        request = json.dumps({"counters": [self.key]})
        answer = output("grpcurl", "-plaintext", "-d", request, address, "tallygrid.v1.GridService/Read")
        self.assertEqual(json.loads(answer)["counters"][0]["total"], "7")

    def test_health_follows_the_quorum(self) -> None:
        call = ["grpcurl", "-plaintext", "-max-time", "120", cluster.addresses[0]]
        watch = self.enterContext(
            subprocess.Popen([*call, "grpc.health.v1.Health/Watch"], stdout=subprocess.PIPE, text=True)
        )
        self.addCleanup(watch.kill)
        assert watch.stdout
        statuses = (line.split('"')[3] for line in watch.stdout if "status" in line)
        self.assertIn("SERVING", statuses)
        cluster.do("partition", "1/2,3")
        self.assertIn("NOT_SERVING", statuses)
        self.assertEqual(json.loads(output(*call, "grpc.health.v1.Health/Check")), {"status": "NOT_SERVING"})
        cluster.do("heal")
        self.assertIn("SERVING", statuses)
        with self.assertRaisesRegex(RuntimeError, "NotFound"):
            output(
                "grpcurl", "-plaintext", "-d", '{"service": "x"}', cluster.addresses[0], "grpc.health.v1.Health/Check"
            )


class PythonGrid(OnCluster):
    def test_a_lost_reply_is_counted_once(self) -> None:
        self.client.commit(Batch().add(self.key, 1))
        cluster.do("drop-replies", "1")
        self.client.commit(Batch().add(self.key, 1))
        self.assertEqual(self.count(), 2)

    def test_an_unknown_outcome_is_settled_by_another_client(self) -> None:
        request = self.client.prepare(Batch().add(self.key, 1))
        cluster.do("drop-replies", "1")
        with Client(cluster.addresses[0], patience=0) as hasty, self.assertRaises(OutcomeUnknown) as raised:
            hasty.commit(request)
        self.client.commit(pickle.loads(pickle.dumps(raised.exception)).request)
        self.assertEqual(self.count(), 1)

    def test_a_frozen_node_is_left_with_a_full_socket_or_before_any_answer(self) -> None:
        large = Batch().add(self.key, 1)
        for part in range(7):
            large.put(f"{self.key}/{part}", bytes(1 << 20))
        self.client.commit(Batch().add(self.key, 1))
        cluster.do("pause", "1")
        self.client.commit(large)
        self.enterContext(Client(cluster.addresses)).commit(Batch().add(self.key, 1))
        self.assertEqual(self.count(), 3)

    def test_an_expired_id_is_unknown_and_ends_its_session(self) -> None:
        request = self.client.prepare(Batch().add(self.key, 1))
        session = request.session
        request.session ^= 1  # The grid cannot tell a session that it never gave from one that it has forgotten.
        with self.assertRaises(OutcomeUnknown) as raised:
            self.client.commit(request)
        self.assertEqual((raised.exception.code, self.count()), (StatusCode.FAILED_PRECONDITION, 0))
        self.assertNotEqual(self.client.prepare(Batch()).session, session)

    def test_guarded_updates_from_many_threads_lose_nothing(self) -> None:
        def append(_: int) -> None:
            while True:
                found = self.client.read(values=[self.key])
                longer = found.values.get(self.key, b"") + b"x"
                try:
                    self.client.commit(Batch().guard(self.key, found.version).put(self.key, longer))
                except Conflict:
                    continue
                return

        with ThreadPoolExecutor(4) as threads:
            list(threads.map(append, range(20)))
        self.assertEqual(self.client.read(values=[self.key]).values, {self.key: b"x" * 20})

    def test_a_failed_guard_applies_nothing(self) -> None:
        version = self.client.commit(Batch().add(self.key, 1))
        with self.assertRaises(Conflict):
            self.client.commit(Batch().guard_counter(self.key, version - 1).add(self.key, 1))
        self.assertEqual(self.count(), 1)

    def test_conditions_test_contents_and_totals_come_back_once(self) -> None:
        key = self.key
        first = Batch().if_exists(key, False).if_counter_exists(key, False).put(key, b"a").add(key, 3)
        request = self.client.prepare(first.return_counter(key))
        committed = self.client.commit_returning(request)
        self.client.commit(Batch().if_equals(key, b"a").if_at_least(key, 3).if_at_most(key, 3).add(key, -1))
        self.assertEqual((committed.totals, self.client.commit_returning(request)), ({key: 3}, committed))
        for batch in first, Batch().if_equals(key, b"b"), Batch().if_at_least(key, 3), Batch().if_at_most(key, 1):
            with self.assertRaises(ConditionFailed) as raised:
                self.client.commit(batch.add(key, 10))
            self.assertEqual(pickle.loads(pickle.dumps(raised.exception)).reason, "CONDITION_FAILED")
        self.assertEqual(self.count(), 2)

    def test_deadlines_are_set_kept_removed_and_met(self) -> None:
        key, far = self.key, datetime(2200, 1, 1, microsecond=7000, tzinfo=UTC)
        self.client.commit(Batch().put(key, b"").add(key, 1).expire(key, far).expire_counter(key, far))
        self.client.commit(Batch().expire(key, None).expire_counter(key, timedelta(0), keep_existing=True))
        found = self.client.read(values=[key], counters=[key])
        self.assertEqual((found.value_deadlines, found.counter_deadlines), ({}, {key: far}))
        self.client.commit(Batch().expire(key, timedelta(0)).expire_counter(key, datetime(1970, 1, 1, tzinfo=UTC)))
        deadline = time.monotonic() + 60
        while self.client.scan_values(key).values or self.count():
            self.assertLess(time.monotonic(), deadline, "the keys have not expired")
            time.sleep(0.05)
        self.assertRaisesRegex(ValueError, "time zone", Batch().expire, key, far.replace(tzinfo=None))

    def test_totals_pass_64_bits_and_empty_values_exist(self) -> None:
        largest = 2**63 - 1
        self.client.commit(Batch().add(self.key, largest).add(self.key, largest).add(self.key, 2).put(self.key, b""))
        self.assertEqual(self.client.scan_counters(self.key).counters, {self.key: 2**64})
        self.assertEqual(self.client.scan_values(self.key).values, {self.key: b""})
        self.client.commit(Batch().delete(self.key).delete_counter(self.key))
        found = self.client.read(values=[self.key], counters=[self.key])
        self.assertEqual((found.values, found.counters), ({}, {self.key: 0}))

    def test_an_answer_may_pass_the_default_limit_of_grpc(self) -> None:
        self.client.commit(Batch().put(self.key, bytes(1 << 20)))
        self.assertEqual(len(self.client.read(values=[self.key] * 5).values[self.key]), 1 << 20)

    def test_bad_input_is_refused_and_not_called_unknown(self) -> None:
        for key, size, reason in (
            ("", 0, "BAD_KEY"),
            ("k", 2 << 20, "VALUE_TOO_LARGE"),
            ("k", 80 << 20, "REQUEST_TOO_LARGE"),
        ):
            with self.assertRaises(Error) as raised:
                self.client.commit(Batch().put(key, bytes(size)))
            self.assertEqual(raised.exception.reason, reason)
            self.assertEqual((type(raised.exception), raised.exception.code), (Error, StatusCode.INVALID_ARGUMENT))
        self.assertRaisesRegex(ValueError, "host:port", Client, "http://127.0.0.1:7400")
        self.assertRaises(TypeError, self.client.read, values=self.key)

    def test_any_call_of_a_stub_fails_over(self) -> None:
        cluster.do("cut-clients", "1")
        request = grid_pb2.OpenSessionRequest()
        self.assertGreater(self.client.call(lambda channel: GridServiceStub(channel).OpenSession(request)).session, 0)


class PythonMetering(OnCluster):
    def test_decimals_and_times_come_back_exactly(self) -> None:
        metering = self.client.metering
        start = datetime(2024, 3, 5, 5, 30, tzinfo=timezone(timedelta(hours=5, minutes=30)))
        sent = [(start, Decimal("1E+12")), (start + timedelta(days=1), Decimal("1000000000000.000001"))]
        load = metering.begin_load("exact")
        metering.ingest((Reading(self.key, *reading) for reading in sent), load=load)
        metering.catch_up(timeout=120)
        self.assertEqual([(row.time, row.value) for row in metering.readings(self.key)], sent)
        self.assertEqual([row.load for row in metering.readings(self.key, start=date(2024, 3, 6))], [load])
        [bill] = metering.bill(date(2024, 3, 5), date(2024, 3, 6), meter=self.key)
        self.assertEqual((bill.total, bill.covered, bill.problem), (Decimal("0.000001"), timedelta(days=1), ""))

    def test_refused_readings_are_numbered_across_calls(self) -> None:
        noon = datetime(2024, 3, 5, 12, tzinfo=UTC)
        readings = [Reading(self.key, noon, None)] * 20_000 + [
            Reading(self.key, noon, Decimal("NaN")),
            Reading(self.key, noon, 1, "interval", seconds=900),
            Reading(self.key, noon.replace(tzinfo=None), 1),
        ]
        result = self.client.metering.ingest(readings)
        self.assertEqual((result.stored, result.empty), (1, 20_000))
        self.assertEqual([row.index for row in result.refused], [20_000, 20_002])
