"""What `moorage install` puts in force, on a real API server with no adapter running."""

import asyncio
import json
import time

import pytest

from moorage.model.errors import MoorageError
from moorage_k8s import install as installer
from moorage_k8s.install import install, uninstall
from tests.cli.running import eventually
from tests.k8s.objects import QUEUE_NAME, apply, get, job, kueue, patch

pytestmark = pytest.mark.slow

SUBMITTER = "moorage.dev/submitter"
AS_ANA = ("--as=ana",)
FAIL_ON_ANY_EXIT = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}


@pytest.fixture(scope="module")
def cluster(control_plane):
    control_plane.kubectl("create", "role", "jobs", "--verb=*", "--resource=jobs,cronjobs")
    control_plane.kubectl("create", "rolebinding", "jobs", "--role=jobs", "--user=ana", "--user=bo")
    asyncio.run(install(control_plane.kubeconfig, False))
    return control_plane


def resume_as_adapter(cluster, name):
    change = {"metadata": {"annotations": {"moorage.dev/attempt": "1"}}, "spec": {"suspend": False}}
    patch(cluster, "job", name, change, "--field-manager=moorage")


async def test_installing_twice_changes_nothing(cluster):
    lines = await install(cluster.kubeconfig, False)
    assert {line.rpartition(": ")[2] for line in lines} == {"already there", "unchanged"}


def test_every_version_of_a_kind_shows_what_was_written(cluster):
    spec = {"levels": [{"nodeLabel": "rack"}], "later": "kept"}
    apply(cluster, kueue("Topology", "racks", spec, "v1alpha1"))
    assert get(cluster, "topologies.v1beta2.kueue.x-k8s.io", "racks")["spec"] == spec


def test_a_queued_job_is_suspended_and_names_its_true_submitter(cluster):
    manifest = job("claimed")
    manifest["metadata"]["annotations"] = {SUBMITTER: "bo", "moorage.dev/attempt": "1"}
    apply(cluster, manifest, flags=AS_ANA)
    patch(cluster, "job", "claimed", {"metadata": {"annotations": {SUBMITTER: "bo"}}}, "--as=bo")
    claimed = get(cluster, "job", "claimed")
    assert claimed["spec"]["suspend"]
    assert claimed["metadata"]["annotations"][SUBMITTER] == "ana"
    assert "moorage.dev/attempt" not in claimed["metadata"]["annotations"]
    assert claimed["spec"]["template"]["spec"]["schedulerName"] == "default-scheduler"


def test_a_queue_label_on_the_pod_template_counts_too(cluster):
    manifest = job("by-template", queue=None)
    manifest["spec"]["template"]["metadata"] = {"labels": {QUEUE_NAME: "team"}}
    cluster.kubectl("create", "-f", "-", stdin=json.dumps(manifest))
    assert get(cluster, "job", "by-template")["spec"]["suspend"]


def test_other_jobs_are_left_alone(cluster):
    apply(cluster, job("plain", queue=None), job("elsewhere", managedBy="example.com/hub"))
    assert not any(get(cluster, "job", name)["spec"]["suspend"] for name in ("plain", "elsewhere"))


def test_an_unlabelled_job_gets_the_default_queue_of_its_own_namespace(cluster):
    def created(namespace, **fields):
        manifest = job("bare", **{"queue": None} | fields)
        manifest["metadata"]["namespace"] = namespace
        return json.loads(
            cluster.kubectl("create", "--dry-run=server", "-o=json", "-f", "-", stdin=json.dumps(manifest))
        )

    cluster.kubectl("create", "namespace", "vision")
    for namespace in ("kube-system", "vision"):
        local = kueue("LocalQueue", "default", {"clusterQueue": "gpus"})
        apply(cluster, local | {"metadata": {"name": "default", "namespace": namespace}})
    eventually(lambda: created("vision")["spec"]["suspend"])
    claimed = created("vision", podFailurePolicy=FAIL_ON_ANY_EXIT)
    assert claimed["metadata"]["labels"][QUEUE_NAME] == "default"
    assert SUBMITTER in claimed["metadata"]["annotations"]
    assert claimed["spec"]["template"]["metadata"]["labels"]["moorage.dev/managed"] == "true"
    assert [rule["action"] for rule in claimed["spec"]["podFailurePolicy"]["rules"]] == ["Ignore", "FailJob"]
    assert created("vision", queue="team")["metadata"]["labels"][QUEUE_NAME] == "team"
    assert not any(created(namespace)["spec"]["suspend"] for namespace in ("default", "kube-system"))


def test_only_the_adapter_resumes_a_job_and_its_pods_are_moorages(cluster):
    apply(cluster, job("eager"), flags=AS_ANA)
    for flags in ((), AS_ANA, (*AS_ANA, "--field-manager=moorage")):
        patch(cluster, "job", "eager", {"spec": {"suspend": False}}, *flags)
        assert get(cluster, "job", "eager")["spec"]["suspend"]
    resume_as_adapter(cluster, "eager")
    cluster.kubectl("wait", "job/eager", "--for=jsonpath={.status.active}=2")
    pods = get(cluster, "pods", "-l", "job-name=eager")["items"]
    assert [pod["spec"]["schedulerName"] for pod in pods] == ["moorage", "moorage"]


@pytest.mark.parametrize("written", [{}, {"suspend": True}, {"suspend": False}])
def test_a_second_apply_neither_starts_nor_stops_a_job(cluster, written):
    name = f"twice-{written.get('suspend')}".lower()
    manifest = job(name, podFailurePolicy=FAIL_ON_ANY_EXIT, **written)
    apply(cluster, manifest)
    apply(cluster, manifest)
    assert get(cluster, "job", name)["spec"]["suspend"]
    resume_as_adapter(cluster, name)
    running = get(cluster, "job", name)
    apply(cluster, manifest)
    assert get(cluster, "job", name)["spec"] == running["spec"]
    assert not running["spec"]["suspend"]
    assert [rule["action"] for rule in running["spec"]["podFailurePolicy"]["rules"]] == ["Ignore", "FailJob"]


def test_a_cronjob_hands_its_queue_and_submitter_to_its_jobs(cluster):
    template = {"metadata": {"annotations": {SUBMITTER: "bo"}}, "spec": job()["spec"]}
    handed_down = {QUEUE_NAME: "team", "moorage.dev/spend": "low", "kueue.x-k8s.io/max-exec-time-seconds": "60"}
    cron = {
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": "nightly", "labels": handed_down | {"app": "report"}},
        "spec": {"schedule": "* * * * *", "jobTemplate": template},
    }
    apply(cluster, cron, flags=AS_ANA)
    # A run is then overdue, which spares the test a wait for the next whole minute.
    overdue = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - 120))
    patch(cluster, "cronjob", "nightly", {"status": {"lastScheduleTime": overdue}}, "--subresource=status")
    cluster.kubectl("wait", "cronjob/nightly", "--for=jsonpath={.status.active[0].kind}=Job", "--timeout=70s")
    made = get(cluster, "job", get(cluster, "cronjob", "nightly")["status"]["active"][0]["name"])
    assert made["spec"]["suspend"]
    assert made["metadata"]["labels"] == handed_down
    assert made["metadata"]["annotations"][SUBMITTER] == "ana"


async def test_uninstall_frees_new_jobs_and_keeps_the_queues(cluster, monkeypatch):
    apply(cluster, kueue("LocalQueue", "kept", {"clusterQueue": "gpus"}))
    await uninstall(cluster.kubeconfig, True)
    assert len(get(cluster, "mutatingadmissionpolicies")["items"]) == 4
    await uninstall(cluster.kubeconfig, False)
    apply(cluster, job("free"))
    assert not get(cluster, "job", "free")["spec"]["suspend"]
    assert get(cluster, "localqueue", "kept")["spec"] == {"clusterQueue": "gpus"}

    assert (await install(cluster.kubeconfig, True))[-1].endswith("created (dry run)")
    # This server serves the policies in v1beta1 only.
    with monkeypatch.context() as older:
        older.setattr(installer, "_POLICY_VERSIONS", ("v1", "v1alpha1"))
        assert "does not serve MutatingAdmissionPolicy" in (await install(cluster.kubeconfig, False))[-1]
    assert get(cluster, "mutatingadmissionpolicies")["items"] == []

    await install(cluster.kubeconfig, False)
    apply(cluster, job("free"))
    assert not get(cluster, "job", "free")["spec"]["suspend"]


async def test_a_user_without_rights_gets_one_message(cluster):
    with pytest.raises(MoorageError, match="forbidden"):
        await install(cluster.user_kubeconfig(), False)


@pytest.mark.parametrize("text", [None, "", "clusters: [", "just words"])
async def test_a_kubeconfig_that_cannot_be_used_is_named(tmp_path, text):
    path = tmp_path / "kubeconfig"
    if text is not None:
        path.write_text(text)
    with pytest.raises(MoorageError) as refused:
        await install(path, False)
    assert refused.value.subject == str(path)
