"""A cluster that has no MutatingAdmissionPolicy. test_install.py covers what the webhook does to each kind."""

import json
from base64 import b64decode, b64encode

import pytest

from moorage.model.errors import MoorageError
from moorage.rpc.certificates import Certificate
from moorage_k8s.client.api import connect
from moorage_k8s.install import editing, webhook_registration
from moorage_k8s.install.install import install
from moorage_sandbox.control_plane import ControlPlane
from tests.support.commands import eventually, moorage, moorage_up, refusal, succeed
from tests.support.k8s_objects import apply, deployment, get, job, kueue, pod, queues
from tests.support.scene import node

pytestmark = pytest.mark.slow


def within(namespace, manifest):
    manifest["metadata"]["namespace"] = namespace
    return manifest


def test_install_fails_with_no_webhook_and_one_that_is_down_refuses_only_queued_and_accelerator_work(tmp_path):
    with ControlPlane(tmp_path / "cluster", mutating_policies=False) as cluster:
        admin = "--kubeconfig", cluster.kubeconfig
        assert "--webhook HOST:PORT" in refusal("install", *admin, code=1)
        assert not get(cluster, "crds")["items"]

        cluster.kubectl("create", "namespace", "moorage-system")
        cluster.add_nodes([node("n1")])
        with moorage_up(tmp_path, "--data", tmp_path, *admin, "--webhook=127.0.0.1:0") as up:
            cluster.kubectl("create", "namespace", "lab")
            apply(cluster, *queues(), within("lab", kueue("LocalQueue", "default", {"clusterQueue": "gpus"})))
            apply(cluster, job("train", pods=1))
            eventually(lambda: [each["state"] for each in up.get("workloads")] == ["RUNNING"])
            assert "claimed by the webhook" in succeed("doctor", *admin)

        for refused in (job("queued"), pod("queued"), within("lab", pod("accelerated", queue=None))):
            with pytest.raises(MoorageError, match="failed calling webhook"):
                apply(cluster, refused)
        plain = [make("plain", gpus=0, queue=None) for make in (pod, job, deployment)]
        apply(cluster, *plain)
        apply(cluster, *(within("lab", each) for each in plain), within("kube-system", pod("own", queue=None)))
        findings = json.loads(moorage("doctor", *admin, "-o", "json").stdout)
        assert {each["check"] for each in findings if each["result"] == "problem"} == {"claiming", "adapter"}

        succeed("uninstall", *admin)
        apply(cluster, job("queued"))
        assert [each["status"]["phase"] for each in get(cluster, "pods", "-l", "job-name=train")["items"]] == [
            "Running"
        ]


async def test_install_changes_nothing_if_the_webhook_does_not_answer_and_a_new_authority_is_trusted(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(editing, "_PATIENCE_S", 1)
    first, second = (Certificate("CA").pem.encode() for _ in range(2))
    address = {"service": {"namespace": "default", "name": "absent"}, "caBundle": b64encode(first).decode()}
    with ControlPlane(tmp_path, mutating_policies=False, kubelets=False) as cluster:
        apply(cluster, webhook_registration.manifest(address, []))
        with pytest.raises(MoorageError, match="no answer from Moorage's webhook"):
            await install(cluster.kubeconfig)
        assert not get(cluster, "crds,validatingadmissionpolicies")["items"]

        async with connect(cluster.kubeconfig) as api:
            for authority in (second, first, second):
                await webhook_registration.trust(api, authority)
        [registration] = get(cluster, "mutatingwebhookconfigurations")["items"]
        assert b64decode(registration["webhooks"][0]["clientConfig"]["caBundle"]) == first + b"\n" + second
