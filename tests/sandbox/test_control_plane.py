"""The control plane and its pretend kubelets, on the real Kubernetes programs."""

import json
import ssl
import urllib.request
from datetime import datetime

import psutil
import pytest

from moorage.model.errors import MoorageError
from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.nodes import gke_nodes
from tests.support.waiting import eventually, is_gone, owner

pytestmark = pytest.mark.slow
FLEET = gke_nodes(2, 3, 5)
UNUSED_NODES = (node["metadata"]["name"] for node in FLEET)


@pytest.fixture(scope="module")
def cluster(control_plane):
    control_plane.add_nodes(FLEET)
    return control_plane


@pytest.fixture
def node():
    return next(UNUSED_NODES)


def template(node, gpus=8, **script):
    container = {"name": "main", "image": "trainer", "resources": {"limits": {"nvidia.com/gpu": gpus}}}
    annotations = {f"sandbox.moorage.dev/{key.replace('_', '-')}": str(value) for key, value in script.items()}
    return {
        "metadata": {"annotations": annotations},
        "spec": {"nodeName": node, "restartPolicy": "Never", "containers": [container]},
    }


def start(cluster, name, node, finalizers=(), grace_s=30, spec=None, **options):
    pod = {"apiVersion": "v1", "kind": "Pod", **template(node, **options)}
    pod["metadata"] |= {"name": name, "finalizers": finalizers}
    pod["spec"] |= {"terminationGracePeriodSeconds": grace_s, **(spec or {})}
    cluster.kubectl("create", "--validate=false", "-f", "-", stdin=json.dumps(pod))


def status_in(cluster, name, phase):
    def reached():
        status = json.loads(cluster.kubectl("get", "pod", name, "-o", "json"))["status"]
        return status["phase"] == phase and status

    return eventually(reached)


def exit_of(status):
    return status["containerStatuses"][0]["state"]["terminated"]


def seconds_run(status):
    started, finished = (datetime.fromisoformat(exit_of(status)[key]) for key in ("startedAt", "finishedAt"))
    return (finished - started).total_seconds()


def test_a_job_runs_to_completion_and_its_pods_go_with_it(cluster, node):
    spec = {"completions": 2, "parallelism": 2, "template": template(node, gpus=4, run_seconds=0.2)}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train"}, "spec": spec}
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(job))
    cluster.kubectl("wait", "job/train", "--for=condition=Complete", "--timeout=90s")
    assert len(cluster.kubectl("get", "pods", "-l", "job-name=train", "-o", "name").split()) == 2
    cluster.kubectl("delete", "job", "train")
    eventually(lambda: not cluster.kubectl("get", "pods", "-l", "job-name=train", "-o", "name"))


def test_a_pod_that_does_not_fit_fails_until_the_node_is_free(cluster, node):
    start(cluster, "first", node)
    cluster.kubectl("wait", "pod/first", "--for=condition=Ready", "--timeout=90s")
    start(cluster, "second", node, gpus=1)
    assert status_in(cluster, "second", "Failed")["reason"] == "UnexpectedAdmissionError"
    cluster.kubectl("annotate", "pod", "first", "sandbox.moorage.dev/run-seconds=0")
    assert exit_of(status_in(cluster, "first", "Succeeded"))["exitCode"] == 0
    start(cluster, "third", node)
    status_in(cluster, "third", "Running")


def test_a_pod_ends_as_its_annotations_say(cluster, node):
    start(cluster, "crash", node, run_seconds=1, exit_code=3)
    status = status_in(cluster, "crash", "Failed")
    assert exit_of(status)["exitCode"] == 3
    assert seconds_run(status) >= 1


def test_a_node_can_reject_every_pod(cluster, node):
    cluster.kubectl("annotate", "node", node, "sandbox.moorage.dev/reject=UnexpectedAdmissionError")
    start(cluster, "refused", node)
    status = status_in(cluster, "refused", "Failed")
    assert status["reason"] == "UnexpectedAdmissionError"
    assert status["message"].startswith("Pod was rejected: ")
    assert "containerStatuses" not in status


def test_a_node_can_fail_every_pod(cluster, node):
    cluster.kubectl("annotate", "node", node, "sandbox.moorage.dev/exit-code=7")
    start(cluster, "doomed", node)
    assert exit_of(status_in(cluster, "doomed", "Failed"))["exitCode"] == 7


def test_a_pod_waits_to_start_as_its_annotations_say(cluster, node):
    def wait_for_reason(reason):
        path = "{.status.containerStatuses[0].state.waiting.reason}"
        cluster.kubectl("wait", "pod/slow", f"--for=jsonpath={path}={reason}", "--timeout=90s")

    start(cluster, "slow", node, start_seconds=600)
    wait_for_reason("ContainerCreating")
    assert "startTime" in status_in(cluster, "slow", "Pending")
    cluster.kubectl("annotate", "pod", "slow", "sandbox.moorage.dev/start-error=ImagePullBackOff")
    wait_for_reason("ImagePullBackOff")
    cluster.kubectl("annotate", "pod", "slow", "sandbox.moorage.dev/start-error-", "sandbox.moorage.dev/start-seconds-")
    assert list(status_in(cluster, "slow", "Running")["containerStatuses"][0]["state"]) == ["running"]


def test_a_mistyped_annotation_fails_its_pod_with_the_cause(cluster, node):
    start(cluster, "typo", node, run_seconds="5s")
    assert "run-seconds is '5s'" in status_in(cluster, "typo", "Failed")["message"]


def test_a_deleted_pod_exits_with_143_and_keeps_the_conditions_of_others(cluster, node):
    start(cluster, "victim", node, finalizers=["example.com/keep"])
    status_in(cluster, "victim", "Running")
    mark = {"status": {"conditions": [{"type": "example.com/Marked", "status": "True"}]}}
    cluster.kubectl("patch", "pod", "victim", "--subresource=status", "-p", json.dumps(mark))
    cluster.kubectl("delete", "pod", "victim", "--wait=false")
    status = status_in(cluster, "victim", "Failed")
    assert exit_of(status)["exitCode"] == 143
    conditions = {condition["type"]: condition["status"] for condition in status["conditions"]}
    assert (conditions["example.com/Marked"], conditions["Ready"]) == ("True", "False")


def test_a_stopping_pod_holds_its_gpus_until_its_grace_period_ends(cluster, node):
    start(cluster, "stubborn", node, finalizers=["example.com/keep"], grace_s=600, stop_seconds=900)
    status_in(cluster, "stubborn", "Running")
    cluster.kubectl("delete", "pod", "stubborn", "--wait=false")
    start(cluster, "hasty", node)
    assert status_in(cluster, "hasty", "Failed")["reason"] == "UnexpectedAdmissionError"
    cluster.kubectl("delete", "pod", "stubborn", "--wait=false", "--grace-period=1")
    assert exit_of(status_in(cluster, "stubborn", "Failed"))["exitCode"] == 137


def test_a_host_port_is_held_until_its_pod_ends(cluster, node):
    spec = {"containers": [{"name": "main", "image": "web", "ports": [{"containerPort": 80, "hostPort": 80}]}]}
    start(cluster, "web", node, spec=spec)
    status_in(cluster, "web", "Running")
    start(cluster, "rival", node, spec=spec)
    assert status_in(cluster, "rival", "Failed")["reason"] == "NodePorts"
    cluster.kubectl("delete", "pod", "web")
    start(cluster, "heir", node, spec=spec)
    status_in(cluster, "heir", "Running")


def test_the_pods_of_a_node_that_is_not_ready_stay_as_they_are(cluster, node):
    def set_ready(value):
        change = {"status": {"conditions": [{"type": "Ready", "status": value}]}}
        cluster.kubectl("patch", "node", node, "--subresource=status", "-p", json.dumps(change))

    start(cluster, "cut-off", node)
    status_in(cluster, "cut-off", "Running")
    set_ready("Unknown")
    cluster.kubectl("delete", "pod", "cut-off", "--wait=false")
    start(cluster, "witness", next(UNUSED_NODES))
    status_in(cluster, "witness", "Running")
    status_in(cluster, "cut-off", "Running")
    set_ready("True")
    cluster.kubectl("wait", "pod/cut-off", "--for=delete", "--timeout=90s")


def test_a_second_user_has_only_the_rights_given(cluster):
    as_ada = f"--kubeconfig={cluster.user_kubeconfig('ada')}"
    with pytest.raises(MoorageError, match='User "ada" cannot list'):
        cluster.kubectl(as_ada, "get", "configmaps")
    cluster.kubectl("create", "role", "reader", "--verb=list", "--resource=configmaps")
    cluster.kubectl("create", "rolebinding", "ada", "--role=reader", "--user=ada")
    assert cluster.kubectl(as_ada, "auth", "can-i", "list", "configmaps") == "yes\n"


def test_mutating_admission_policies_are_served(cluster):
    assert "mutatingadmissionpolicies" in cluster.kubectl("api-resources", "-o", "name")


def test_a_refused_node_is_an_error(cluster):
    with pytest.raises(MoorageError, match="already exists"):
        cluster.add_nodes(FLEET[:1])


def test_a_directory_has_one_owner(cluster):
    with pytest.raises(MoorageError, match="in use"), ControlPlane(cluster.kubeconfig.parent):
        pass


def test_servers_listen_on_loopback_and_etcd_wants_a_certificate(cluster):
    directory = cluster.kubeconfig.parent
    ours = [child for child in psutil.Process().children() if not is_gone(child)]
    servers = {child.name(): child for child in ours if child.cwd() == str(directory)}
    listening = {
        name: [link.laddr for link in server.net_connections() if link.status == psutil.CONN_LISTEN]
        for name, server in servers.items()
    }
    assert {address.ip for addresses in listening.values() for address in addresses} == {"127.0.0.1"}
    assert len(listening["etcd"]) == 2
    for address in listening["etcd"]:
        url = f"https://127.0.0.1:{address.port}/version"
        trust = ssl.create_default_context(cafile=directory / "etcd.crt")
        with pytest.raises(OSError):
            urllib.request.build_opener(
                urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
            ).open(url)


def test_kubelets_carry_on_after_the_api_server_restarts(cluster, node):
    start(cluster, "before", node)
    status_in(cluster, "before", "Running")
    cluster.restart_api_server()
    start(cluster, "after", node)
    assert status_in(cluster, "after", "Failed")["reason"] == "UnexpectedAdmissionError"
    cluster.kubectl("delete", "pod", "before", "--timeout=90s")
    assert not cluster.kubectl("get", "pod", "before", "--ignore-not-found")


def test_nothing_outlives_a_killed_owner_and_the_directory_opens_again(tmp_path):
    script = """
import sys
from moorage_sandbox.control_plane import ControlPlane
with ControlPlane(sys.argv[1]) as cluster:
    print(cluster.kubectl("create", "namespace", "kept"), flush=True)
    sys.stdin.read()
"""
    with owner(script, tmp_path / "a cluster") as (process, _):
        children = psutil.Process(process.pid).children(recursive=True)
        assert {"etcd", "kube-apiserver"} < {child.name() for child in children}
        process.kill()
    eventually(lambda: all(map(is_gone, children)))
    before = set(psutil.Process().children())
    with ControlPlane(tmp_path / "a cluster") as cluster:
        assert cluster.kubectl("get", "namespace", "kept", "-o", "name") == "namespace/kept\n"
    assert set(psutil.Process().children()) <= before
