"""Moorage on real nodes as its users run it, and a record of every pod."""

import json
import subprocess
from contextlib import contextmanager

from moorage.client import Client
from moorage_sandbox.programs import program
from tests.nodes.pods import PODS, template
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.commands import ROOT, moorage_up, succeed
from tests.support.waiting import eventually

TRAINING = ROOT / "examples" / "training"


@contextmanager
def moorage_on(cluster, folder):
    """Gives its gRPC address and a client. The queue is the training example's."""
    succeed("install", "--kubeconfig", cluster.kubeconfig)
    cluster.kubectl("apply", "-f", TRAINING / "queues.yaml")
    with (
        moorage_up(folder, "--data", folder, "--kubeconfig", adapter_kubeconfig(cluster)) as up,
        Client(up.grpc) as client,
    ):
        yield up.grpc, client


def job(name, *, urgent=False, **pod):
    labels = {"kueue.x-k8s.io/queue-name": "training"} | ({"kueue.x-k8s.io/priority-class": "urgent"} if urgent else {})
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {"backoffLimit": 0, "template": template(**pod)},
    }


def wait_until(client, names, state):
    def reached():
        states = {each.spec.name: each.status.state.name for each in client.workloads()}
        assert "FAILED" not in [states.get(name) for name in names], states
        return all(states.get(name) == state for name in names)

    eventually(reached, 300, every_s=1)


class PodRecord:
    """Every version of every pod since the record began, as a failed pod can be deleted before a test looks."""

    def __init__(self, path):
        self._path = path

    def versions(self):
        *whole_lines, _ = self._path.read_text().split("\n")
        return [json.loads(line)["object"] for line in whole_lines]

    def latest(self):
        return list({pod["metadata"]["uid"]: pod for pod in self.versions()}.values())

    def rejections(self):
        return {
            pod["metadata"]["name"]: (pod["spec"]["nodeName"], pod["status"]["message"])
            for pod in self.versions()
            if pod["status"].get("message", "").startswith("Pod was rejected")
        }


@contextmanager
def recording_pods(cluster, path):
    revision = json.loads(cluster.read(PODS))["metadata"]["resourceVersion"]
    watch = f"{PODS}?watch=1&resourceVersion={revision}"
    command = [program("kubectl"), f"--kubeconfig={cluster.kubeconfig}", "get", "--raw", watch]
    with path.open("w") as file, subprocess.Popen(command, stdout=file) as kubectl:
        try:
            yield PodRecord(path)
            assert kubectl.poll() is None, "the watch ended early, so the record is not whole"
        finally:
            kubectl.kill()
