"""The manifests, given to a real API server and its controllers. There is no kubelet: Docker runs the pods."""

import base64
import json
import os
import subprocess
import tempfile
import unittest
from functools import partial
from pathlib import Path
from typing import Any

import images
from common import ROOT, free_ports
from images import BINARY
from local_cluster import output
from waiting import until

TOOLS = Path(os.environ["KUBERNETES_TOOLS"])
MANIFESTS = ROOT / "deploy/kubernetes"


class Manifests(unittest.TestCase):
    def start(self, *command: str | Path) -> None:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.addCleanup(process.wait)
        self.addCleanup(process.kill)

    def kubectl(self, *arguments: str) -> str:
        return output(str(TOOLS / "kubectl"), f"--kubeconfig={self.work}/config", "--namespace=tallygrid", *arguments)

    def setUp(self) -> None:
        self.work = work = Path(self.enterContext(tempfile.TemporaryDirectory()))
        port, token = free_ports(3), os.urandom(16).hex()
        etcd, peers = f"http://127.0.0.1:{port + 1}", f"http://127.0.0.1:{port + 2}"
        output("openssl", "genrsa", "-out", f"{work}/accounts.key", "2048")
        (work / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{work}/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (work / "config").write_text(json.dumps(config))
        self.start(
            TOOLS / "etcd",
            f"--data-dir={work}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self.start(
            TOOLS / "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--cert-dir={work}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--token-auth-file={work}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={work}/accounts.key",
            f"--service-account-signing-key-file={work}/accounts.key",
        )
        until("the API server", lambda: self.kubectl("get", "--raw=/readyz"))
        self.start(
            TOOLS / "kube-controller-manager",
            f"--kubeconfig={work}/config",
            "--controllers=statefulset,serviceaccount,disruption",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def test_the_pods_found_a_cluster_grow_it_and_outlast_a_lost_quorum(self) -> None:
        self.kubectl("apply", "--validate=strict", "--warnings-as-errors", f"--kustomize={MANIFESTS}")
        hosts = "pods,*.nodes.tallygrid.svc,tallygrid.tallygrid.svc"
        output(BINARY, "security", "init", f"--dir={self.work}/security", hosts)
        self.kubectl(
            "create", "secret", "generic", "tallygrid-security", f"--from-file={self.work}/security/nodes/pods"
        )
        until("the budget to cover three pods", lambda: self.get("pdb", "tallygrid")["status"]["expectedPods"] == 3)
        network = f"{images.build()}-pods"
        output("docker", "network", "create", "--internal", network)
        self.addCleanup(output, "docker", "network", "rm", network)

        pods = [self.run_pod(number, network) for number in [1, 2, 3]]
        probes = self.get("pod", "tallygrid-1")["spec"]["containers"][0]
        is_ready = partial(inside, command=probes["readinessProbe"]["exec"]["command"])
        for pod in pods:
            until("a founder to be ready", partial(is_ready, pod))
        inside(pods[0], ["tallygrid", "kv", "add", "apples=3"])

        output("docker", "stop", *pods[1:])
        self.assertRaises(RuntimeError, is_ready, pods[0])
        port = next(port for port in probes["ports"] if port["name"] == probes["livenessProbe"]["tcpSocket"]["port"])
        inside(pods[0], ["bash", "-c", f": </dev/tcp/localhost/{port['containerPort']}"])
        output("docker", "start", *pods[1:])

        self.kubectl("scale", "statefulset/tallygrid", "--replicas=4")
        newcomer = self.run_pod(4, network)
        until("the fourth pod to be ready", partial(is_ready, newcomer))
        self.assertEqual(json.loads(inside(newcomer, ["tallygrid", "status", "--format=json"]))[0]["nodes"], 4)
        self.assertIn("apples,3", inside(newcomer, ["tallygrid", "kv", "count", "apples", "--format=csv"]))

    def get(self, kind: str, name: str) -> Any:
        return json.loads(until(f"the {kind} {name}", lambda: self.kubectl("get", kind, name, "--output=json")))

    def run_pod(self, number: int, network: str) -> str:
        """Starts a pod's container with the command, name, user, variables and files that a kubelet would give it."""
        pod = self.get("pod", f"tallygrid-{number}")
        metadata, spec, container = pod["metadata"], pod["spec"], pod["spec"]["containers"][0]
        user = spec["securityContext"]
        options = [
            f"--network={network}",
            f"--network-alias={spec['hostname']}.{spec['subdomain']}.{metadata['namespace']}.svc",
            f"--user={user['runAsUser']}:{user['runAsGroup']}",
            f"--read-only={container['securityContext']['readOnlyRootFilesystem']}",
        ]
        fields = {f"metadata.labels['{label}']": value for label, value in metadata["labels"].items()}
        fields["metadata.namespace"] = metadata["namespace"]
        for variable in container["env"]:
            value = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            options.append(f"--env={variable['name']}={value}")
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            folder = self.work / f"{metadata['name']}-{mount['name']}"
            self.fill(folder, volumes[mount["name"]], user["fsGroup"])
            options.append(f"--volume={folder}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}")
        started = output("docker", "run", "--detach", *options, "--entrypoint=", images.build(), *container["command"])
        self.addCleanup(output, "docker", "rm", "--force", started.strip())
        return started.strip()

    def fill(self, folder: Path, volume: Any, group: int) -> None:
        files, source = {}, volume.get("secret") or volume.get("configMap")
        if "secret" in volume:
            files = {
                name: base64.b64decode(text) for name, text in self.get("secret", source["secretName"])["data"].items()
            }
        elif source:
            files = {name: text.encode() for name, text in self.get("configmap", source["name"])["data"].items()}
        folder.mkdir()
        folder.chmod(0o2770)
        os.chown(folder, 0, group)
        for name, content in files.items():
            (folder / name).write_bytes(content)
            (folder / name).chmod(source["defaultMode"])


def inside(container: str, command: list[str]) -> str:
    return output("docker", "exec", container, *command)
