"""`moorage doctor`, on a cluster that is put right step by step."""

import json

import pytest

from moorage_sandbox.control_plane import ControlPlane
from tests.support.adapter_rights import DEPLOY, adapter_kubeconfig
from tests.support.commands import eventually, moorage, moorage_up, succeed
from tests.support.k8s_objects import apply, pod, queues
from tests.support.scene import BLOCK, node

pytestmark = pytest.mark.slow


def complaints(kubeconfig, *flags):
    """By check, what is not in order."""
    done = moorage("doctor", "--kubeconfig", kubeconfig, "-o", "json", *flags)
    findings = [each for each in json.loads(done.stdout) if each["result"] != "ok"]
    assert done.returncode == any(each["result"] == "problem" for each in findings)
    assert all(each["advice"] for each in findings)
    return {each["check"]: f"{each['result']}: {each['found']}" for each in findings}


def test_each_finding_goes_once_its_advice_is_followed(control_plane, database_url, tmp_path):
    cluster, admin, database = control_plane, control_plane.kubeconfig, ("--database", database_url)
    odd = node("n2", allocatable={"example.com/npu": "4"})
    del odd["metadata"]["labels"][BLOCK]
    cluster.add_nodes([node("n1"), odd])
    cluster.kubectl("create", "configmap", "-n", "kube-system", "cluster-autoscaler-status")
    apply(cluster, pod("theirs", gpus=0, queue=None, schedulerName="volcano"))
    found = complaints(admin, *database)
    assert found.keys() == {"claiming", "topology", "accelerators", "autoscaler", "rivals"}
    for check, word in {"topology": "n2", "accelerators": "example.com/npu", "rivals": "volcano"}.items():
        assert word in found[check]

    succeed("install", "--kubeconfig", admin)
    flavor, *others = queues()
    flavor["metadata"]["annotations"] = {"moorage.dev/autoscaled": "true"}
    apply(cluster, flavor, *others)
    cluster.kubectl("delete", "node/n2", "pod/theirs")
    assert "no Lease" in complaints(admin, *database)["adapter"]
    cluster.kubectl("create", "namespace", "moorage-system")
    assert complaints(admin, *database) == {"adapter": "problem: No adapter leads, so no queued work starts."}
    with moorage_up(tmp_path, *database, "--kubeconfig", adapter_kubeconfig(cluster)):
        eventually(lambda: complaints(admin, *database) == {})

    cluster.kubectl("apply", "-f", DEPLOY / "services.yaml")
    assert "rights" not in (found := complaints(admin))
    assert "moorage-ledger is ready" in found["database"]
    cluster.kubectl("delete", "clusterrolebinding", "moorage-adapter")
    assert complaints(admin)["rights"].startswith("problem: The adapter may not")
    assert "could not be checked" in complaints(cluster.user_kubeconfig())["topology"]


def test_a_cluster_and_a_database_that_do_not_answer_are_named_and_no_password_is(tmp_path):
    with ControlPlane(tmp_path, kubelets=False) as cluster:
        pass
    found = complaints(cluster.kubeconfig, f"--database=postgresql://me:s3cret@127.0.0.1:{cluster.endpoint.port}/db")
    assert found.keys() == {"API server", "database"}
    assert "s3cret" not in str(found)
