"""The Helm chart with the built image, on a cluster that has no MutatingAdmissionPolicy."""

import base64
import json
import re
import subprocess
from contextlib import contextmanager

import pytest

from moorage_sandbox.programs import program
from moorage_sandbox.real.cluster import RealCluster
from tests.nodes import images
from tests.nodes.scheduling import TRAINING, job, recording_pods
from tests.support.commands import moorage, succeed
from tests.support.helm import CHART, NAMESPACE, helm
from tests.support.job_manifests import create, items, pods_of
from tests.support.waiting import eventually

PATIENCE_S = 300
PARTS = ("adapter", "admission", "console", "ledger", "placement", "webhook", "postgres", "hooks")


def values(cpu="10m"):
    """The defaults, but for requests that fit any machine."""
    repository, tag = images.MOORAGE_IMAGE.split(":")
    small = {"requests": {"cpu": cpu, "memory": "64Mi"}}
    return {"image": {"repository": repository, "tag": tag}, "resources": dict.fromkeys(PARTS, small)}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    built = [images.build_moorage(folder), images.build_postgres(folder)]
    options = {"nodes": 2, "gpus_per_node": 4, "images": built, "scheduler": True, "mutating_policies": False}
    with RealCluster(tmp_path_factory.mktemp("cluster"), **options) as cluster:
        for archive in folder.glob("*.tar"):
            archive.unlink()
        cluster.add_shared_volume("database", "ReadWriteOnce")
        cluster.add_shared_volume("checkpoints")
        yield cluster


def run_helm(cluster, *args, values=None):
    done = helm(*args, "--wait", f"--timeout={PATIENCE_S}s", kubeconfig=cluster.kubeconfig, values=values)
    assert done.returncode == 0, done.stderr + cluster.kubectl("get", "pods,events", "-n", NAMESPACE)


def own_pods(cluster, component=""):
    selector = f"app.kubernetes.io/component={component}" if component else "app.kubernetes.io/name=moorage"
    return items(cluster, "pods", "-n", NAMESPACE, "-l", selector)


def secret(cluster, name, key):
    found = json.loads(cluster.read(f"/api/v1/namespaces/{NAMESPACE}/secrets/{name}"))
    return base64.b64decode(found["data"][key]).decode()


@contextmanager
def as_the_notes_say(cluster, folder):
    """Gives the environment in which the moorage command reaches admission."""
    (folder / "ca.crt").write_text(secret(cluster, "moorage-tls", "ca.crt"))
    forward = ["port-forward", "-n", NAMESPACE, "--address=127.0.0.1", "service/moorage-admission", ":7400"]
    command = [program("kubectl"), f"--kubeconfig={cluster.kubeconfig}", *forward]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as kubectl:
        try:
            yield {
                "MOORAGE_SERVER": re.search(r"127.0.0.1:\d+", kubectl.stdout.readline())[0],
                "MOORAGE_CA": str(folder / "ca.crt"),
                "MOORAGE_TOKEN": secret(cluster, "moorage-admin", "token"),
            }
        finally:
            kubectl.kill()


def states(cluster, folder):
    with as_the_notes_say(cluster, folder) as env:
        assert moorage("get", "workloads", **env | {"MOORAGE_TOKEN": ""}).returncode
        listed = json.loads(succeed("get", "workloads", "-o", "json", **env))["workloads"]
    return {each["name"]: each["state"] for each in listed}


def wait_for_pod(cluster, name, phase):
    eventually(lambda: [each["status"]["phase"] for each in pods_of(cluster, name)] == [phase], PATIENCE_S, every_s=1)


def leaders(cluster):
    lease = json.loads(cluster.read(f"/apis/coordination.k8s.io/v1/namespaces/{NAMESPACE}/leases/moorage-adapter"))
    names = [each["metadata"]["name"] for each in own_pods(cluster, "admission")]
    leading = [each for each in names if " leads, with " in cluster.kubectl("logs", "-n", NAMESPACE, each)]
    return [lease["spec"]["holderIdentity"].partition("_")[0], *leading]


@pytest.mark.timeout(1800)
def test_a_job_keeps_its_pod_through_an_upgrade_the_loss_of_the_leaders_and_an_uninstall(cluster, tmp_path):
    run_helm(cluster, "install", "moorage", CHART, "--create-namespace", values=values())
    cluster.kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
    assert "claimed by the webhook" in succeed("doctor", "--kubeconfig", cluster.kubeconfig)
    [ledger, *_] = own_pods(cluster, "ledger")
    packages = cluster.kubectl(
        "exec", "-n", NAMESPACE, ledger["metadata"]["name"], "--", "sh", "-c", "ls /opt/*/lib/*/*"
    )
    assert "moorage_ledger" in packages
    assert not re.search("sandbox|rattler", packages)

    cluster.kubectl("apply", "-f", TRAINING / "queues.yaml")
    with recording_pods(cluster, tmp_path / "pods.json") as record:
        create(cluster, job("steady", gpus=1))
        wait_for_pod(cluster, "steady", "Running")
        cluster.kubectl("apply", "-k", TRAINING)
        cluster.kubectl("wait", "job/train", "--for=condition=Complete", f"--timeout={PATIENCE_S}s")
        assert {each["spec"]["schedulerName"] for each in pods_of(cluster, "train")} == {"moorage"}

        token, before = secret(cluster, "moorage-admin", "token"), {e["metadata"]["uid"] for e in own_pods(cluster)}
        run_helm(cluster, "upgrade", "moorage", CHART, values=values(cpu="11m"))
        eventually(lambda: before.isdisjoint(e["metadata"]["uid"] for e in own_pods(cluster)), PATIENCE_S, every_s=1)
        assert secret(cluster, "moorage-admin", "token") == token

        eventually(lambda: len(leaders(cluster)) == 2 and "" not in leaders(cluster), PATIENCE_S, every_s=1)
        cluster.kubectl("delete", "pod", "-n", NAMESPACE, *leaders(cluster), "--grace-period=0", "--force")
        create(cluster, job("afterwards", gpus=1, run_s=1))
        wait_for_pod(cluster, "afterwards", "Succeeded")
        assert states(cluster, tmp_path)["steady"] == "RUNNING"

        run_helm(cluster, "uninstall", "moorage")
        assert not items(cluster, "mutatingwebhookconfigurations,validatingadmissionpolicies")
        create(cluster, job("without", gpus=1, run_s=1))
        wait_for_pod(cluster, "without", "Succeeded")

        run_helm(cluster, "install", "moorage", CHART, values=values())
        assert states(cluster, tmp_path).items() >= {"steady": "RUNNING", "train": "SUCCEEDED"}.items()
        [steady] = [each for each in record.latest() if each["metadata"]["name"].startswith("steady")]
    assert (steady["status"]["phase"], steady["metadata"].get("deletionTimestamp")) == ("Running", None)
