"""What `moorage install` puts in force, on a real API server with no adapter: by policies, and by the webhook."""

import asyncio
import json
import subprocess
import time

import pytest

from moorage.model.errors import MoorageError
from moorage_k8s.install.install import install, register_webhook
from moorage_k8s.kueue.uninstall import uninstall
from moorage_sandbox.programs import program
from tests.k8s.jobset_controller import define_jobsets
from tests.support.claiming import MECHANISMS, control_plane_with
from tests.support.commands import eventually
from tests.support.k8s_objects import (
    GPU,
    QUEUE_NAME,
    apply,
    create,
    deployment,
    get,
    job,
    jobset,
    kueue,
    labelled,
    patch,
    pod,
)

pytestmark = pytest.mark.slow

SUBMITTER = "moorage.dev/submitter"
MANAGED = "moorage.dev/managed"
GATE = {"name": "moorage.dev/admission"}
CLAIMS = [{"name": "gpu", "resourceClaimName": "gpu"}]
AS_ADAPTER = ("--field-manager=moorage",)
AS_ANA = ("--as=ana",)
FAIL_ON_ANY_EXIT = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}}]}


@pytest.fixture(scope="module", params=MECHANISMS)
def control_plane(request, tmp_path_factory):
    with control_plane_with(request.param, tmp_path_factory.mktemp("control-plane")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def cluster(control_plane):
    kinds = ["jobs", "cronjobs", "jobsets", "pods", "deployments", "statefulsets", "replicasets"]
    rules = [{"apiGroups": ["*"], "resources": kinds, "verbs": ["*"]}]
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "work"}}
    apply(control_plane, role | {"rules": rules})
    control_plane.kubectl("create", "clusterrolebinding", "work", "--clusterrole=work", "--user=ana", "--user=bo")
    control_plane.kubectl("create", "namespace", "speech")
    apply(control_plane, deployment("older", 0))
    asyncio.run(install(control_plane.kubeconfig, False))
    apply(control_plane, inside("speech", kueue("LocalQueue", "default", {"clusterQueue": "gpus"})))
    define_jobsets(control_plane)
    eventually(
        lambda: MANAGED in admitted(control_plane, inside("speech", pod(queue=None)))["metadata"].get("labels", ())
    )
    return control_plane


def inside(namespace, manifest, **metadata):
    manifest["metadata"] |= {"namespace": namespace, **metadata}
    return manifest


def admitted(cluster, manifest, *flags):
    """What the API server would store."""
    return create(cluster, manifest, "--dry-run=server", "--validate=false", *flags)


def owner(kind):
    return [{"apiVersion": "apps/v1", "kind": kind, "name": "owner", "uid": "1", "controller": True}]


def resume_as_adapter(cluster, name, kind="job"):
    change = {"metadata": {"annotations": {"moorage.dev/attempt": "1"}}, "spec": {"suspend": False}}
    patch(cluster, kind, name, change, *AS_ADAPTER)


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
    assert [rule["action"] for rule in claimed["spec"]["podFailurePolicy"]["rules"]] == ["Ignore", "FailJob", "Ignore"]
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
    assert [rule["action"] for rule in running["spec"]["podFailurePolicy"]["rules"]] == ["Ignore", "FailJob", "Ignore"]


SERVER_SIDE = ("--server-side", "--force-conflicts")


@pytest.mark.parametrize("make", [job, jobset])
def test_a_server_side_apply_of_an_unchanged_file_does_not_stop_its_job(cluster, make):
    manifest, kind = make("gitops", suspend=True), make.__name__
    apply(cluster, manifest, flags=SERVER_SIDE)
    resume_as_adapter(cluster, "gitops", kind)
    running = get(cluster, kind, "gitops")["spec"]
    for manager in ("kubectl", "kustomize-controller"):
        apply(cluster, manifest, flags=(*SERVER_SIDE, f"--field-manager={manager}"))
        assert get(cluster, kind, "gitops")["spec"] == running
    patch(cluster, kind, "gitops", {"spec": {"suspend": True}}, "--field-manager=helm")
    assert get(cluster, kind, "gitops")["spec"] == running
    patch(cluster, kind, "gitops", {"spec": {"suspend": True}})
    assert get(cluster, kind, "gitops")["spec"]["suspend"]


def test_a_server_side_apply_that_adds_suspend_to_the_file_does_stop_its_job(cluster):
    apply(cluster, job("edited"), flags=SERVER_SIDE)
    resume_as_adapter(cluster, "edited")
    apply(cluster, job("edited", suspend=True), flags=SERVER_SIDE)
    assert get(cluster, "job", "edited")["spec"]["suspend"]


def ignored_conditions(spec):
    rules = spec.get("podFailurePolicy", {}).get("rules", ())
    return [each["type"].rpartition("/")[2] for rule in rules for each in rule.get("onPodConditions", ())]


@pytest.mark.parametrize(
    ("written", "ignored"),
    [
        ({}, ["Preempted", "NodeFault", "DisruptionTarget", "Unreachable"]),
        (
            {"podReplacementPolicy": "TerminatingOrFailed"},
            ["Preempted", "NodeFault", "DisruptionTarget", "Unreachable"],
        ),
        ({"podReplacementPolicy": "Failed"}, ["Preempted", "NodeFault", "NodeFault", "DisruptionTarget"]),
        ({"podFailurePolicy": {"rules": FAIL_ON_ANY_EXIT["rules"] * 19}}, ["Preempted", "NodeFault"]),
        ({"podFailurePolicy": {"rules": FAIL_ON_ANY_EXIT["rules"] * 20}}, []),
    ],
)
def test_a_jobs_retries_are_kept_from_its_nodes_faults_however_often_it_is_applied(cluster, written, ignored):
    cluster.kubectl("delete", "jobs,jobsets", "retried", "--ignore-not-found")
    manifests = job("retried", **written), jobset("retried", {"workers": (1, job(**written))})
    for flags in ((), (), SERVER_SIDE):
        apply(cluster, *manifests, flags=flags)
        [replicated] = get(cluster, "jobset", "retried")["spec"]["replicatedJobs"]
        specs = get(cluster, "job", "retried")["spec"], replicated["template"]["spec"]
        assert list(map(ignored_conditions, specs)) == [ignored, ignored]


def test_a_job_that_restarts_its_pods_in_place_gets_no_failure_policy(cluster):
    manifest = job("in-place")
    manifest["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    assert "podFailurePolicy" not in admitted(cluster, manifest)["spec"]


def test_an_edit_of_a_jobs_own_failure_rules_is_still_refused(cluster):
    apply(cluster, job("fixed"))
    with pytest.raises(MoorageError, match="immutable"):
        apply(cluster, job("fixed", podFailurePolicy=FAIL_ON_ANY_EXIT))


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


@pytest.mark.parametrize("make", [job, jobset])
def test_a_queue_label_cannot_be_taken_off_to_run_unscheduled(cluster, make):
    manifest = make("escape")
    apply(cluster, manifest)
    change = {"metadata": {"labels": None}, "spec": {"suspend": False}}
    patch(cluster, manifest["kind"], "escape", change, *AS_ANA)
    kept = get(cluster, manifest["kind"], "escape")
    assert (kept["spec"]["suspend"], kept["metadata"]["labels"][QUEUE_NAME]) == (True, "team")
    patch(cluster, manifest["kind"], "escape", {"metadata": {"labels": {QUEUE_NAME: None, "moorage.dev/queue": "b"}}})
    assert QUEUE_NAME not in get(cluster, manifest["kind"], "escape")["metadata"]["labels"]


def test_a_jobset_is_managed_as_a_job_is_and_a_second_apply_changes_nothing(cluster):
    leader = job(pods=1)
    del leader["spec"]["template"]["metadata"]
    manifest = jobset("set", {"leader": (1, leader), "workers": (2, job(podFailurePolicy=FAIL_ON_ANY_EXIT))})
    apply(cluster, inside("default", manifest, annotations={SUBMITTER: "bo"}), flags=AS_ANA)
    patch(cluster, "jobset", "set", {"spec": {"suspend": False}})
    assert get(cluster, "jobset", "set")["spec"]["suspend"]
    resume_as_adapter(cluster, "set", "jobset")
    running = get(cluster, "jobset", "set")
    apply(cluster, manifest, flags=["--as=bo"])
    again = get(cluster, "jobset", "set")
    assert again["spec"] == running["spec"]
    assert not again["spec"]["suspend"]
    assert {SUBMITTER: "ana", "moorage.dev/attempt": "1"}.items() <= again["metadata"]["annotations"].items()
    jobs = [each["template"]["spec"] for each in again["spec"]["replicatedJobs"]]
    assert [each["template"]["metadata"]["labels"] for each in jobs] == [{MANAGED: "true"}] * 2
    assert [rule["action"] for rule in jobs[1]["podFailurePolicy"]["rules"]] == ["Ignore", "FailJob", "Ignore"]


def test_which_jobsets_are_managed(cluster):
    by_template = job()
    by_template["spec"]["template"]["metadata"]["labels"] = {QUEUE_NAME: "team"}
    assert admitted(cluster, jobset("a", {"workers": (1, by_template)}, queue=None))["spec"]["suspend"]
    by_default = admitted(cluster, inside("speech", jobset(queue=None)))
    assert (by_default["spec"]["suspend"], by_default["metadata"]["labels"]) == (True, {QUEUE_NAME: "default"})
    for manifest in (jobset(queue=None), jobset(managedBy="example.com/hub")):
        assert "suspend" not in admitted(cluster, manifest)["spec"]


def test_a_queued_pod_is_managed_whatever_it_says_of_itself(cluster):
    said = {SUBMITTER: "bo", "moorage.dev/rank": "0", "moorage.dev/attempt": "1"}
    claimed = admitted(
        cluster, inside("default", pod(), annotations=said, ownerReferences=owner("ReplicaSet")), *AS_ANA
    )
    assert claimed["metadata"]["annotations"] == {SUBMITTER: "ana"}
    assert (claimed["metadata"]["labels"][MANAGED], claimed["spec"]["schedulerName"]) == ("pod", "moorage")


@pytest.mark.parametrize("labels", [{QUEUE_NAME: "team"}, {MANAGED: "true"}, {}])
def test_a_pod_with_resource_claims_is_gated_and_one_that_names_its_node_is_refused(cluster, labels):
    def made(**spec):
        return admitted(cluster, inside("speech", pod(**spec), labels=labels))["spec"]

    gated = made(resourceClaims=CLAIMS, schedulerName="moorage")
    assert (gated["schedulerName"], gated["schedulingGates"]) == ("default-scheduler", [GATE])
    own = {"name": "example.com/data"}
    assert made(resourceClaims=CLAIMS, schedulingGates=[own])["schedulingGates"] == [own, GATE]
    with pytest.raises(MoorageError, match=r"cannot set spec\.nodeName"):
        made(nodeName="n0", resourceClaims=CLAIMS)


def test_only_the_adapter_changes_what_moorage_wrote_on_a_pod(cluster):
    apply(cluster, pod("guarded", resourceClaims=CLAIMS), flags=AS_ANA)
    pin, ungate = {"metadata": {"annotations": {"moorage.dev/node": "n0"}}}, {"spec": {"schedulingGates": None}}
    for change, words in (
        ({"metadata": {"labels": {MANAGED: None}}}, "fixed when a pod is created"),
        ({"metadata": {"annotations": {SUBMITTER: "bo"}}}, "fixed when a pod is created"),
        (pin, "Only Moorage sets"),
        (ungate, "Only Moorage removes"),
    ):
        with pytest.raises(MoorageError, match=words):
            patch(cluster, "pod", "guarded", change, *AS_ANA, *AS_ADAPTER)
    patch(cluster, "pod", "guarded", {"metadata": {"annotations": {"note": "mine"}}}, *AS_ANA)
    patch(cluster, "pod", "guarded", pin | ungate, *AS_ADAPTER)
    assert "schedulingGates" not in get(cluster, "pod", "guarded")["spec"]


def test_which_unlabelled_pods_take_the_default_queue(cluster):
    def queue(gpus, flags=(), spec=None, **metadata):
        manifest = inside("speech", pod(gpus=gpus, queue=None, **spec or {}), **metadata)
        made = admitted(cluster, manifest, *flags)
        found = made["metadata"].get("labels", {}).get(QUEUE_NAME)
        assert (made["spec"]["schedulerName"] == "moorage") == bool(found)
        return found

    setup = {"name": "setup", "image": "setup", "resources": {"limits": {"amd.com/gpu": 1}}}
    assert queue(1) == queue(0, spec={"initContainers": [setup]}) == queue(1, labels={MANAGED: "no"}) == "default"
    for gang in ("kueue.x-k8s.io/pod-group-name", "scheduling.x-k8s.io/pod-group"):
        assert queue(0, labels={gang: "ring"}) == "default"
    assert queue(1, AS_ANA, ownerReferences=owner("DaemonSet")) == "default"
    assert queue(0) is queue(1, ownerReferences=owner("DaemonSet")) is None


def test_the_clusters_own_pods_are_left_alone(cluster):
    mirror = inside("default", pod(nodeName="n0"), annotations={"kubernetes.io/config.mirror": "1"})
    for manifest in (
        inside("kube-system", pod()),
        inside("default", pod(), ownerReferences=owner("DaemonSet")),
        mirror,
    ):
        assert MANAGED not in admitted(cluster, manifest)["metadata"]["labels"]


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_a_servers_pods_get_its_labels_and_submitter_and_a_second_apply_rolls_nothing(cluster, kind):
    name, extra = kind.lower(), {"moorage.dev/group": "rl", "kueue.x-k8s.io/priority-class": "high"}
    manifest = labelled(deployment(name, 1, kind=kind), extra | {"tier": "web"})
    apply(cluster, manifest, flags=AS_ANA)
    (made,) = eventually(lambda: get(cluster, "pods", "-l", f"app={name}")["items"])
    assert (extra | {QUEUE_NAME: "team", MANAGED: "pod"}).items() <= made["metadata"]["labels"].items()
    assert "tier" not in made["metadata"]["labels"]
    assert made["metadata"]["annotations"][SUBMITTER] == "ana"

    template = get(cluster, kind, name)["spec"]["template"]
    for verb in (["apply"], ["apply", "--server-side"], ["replace", "--save-config"]):
        cluster.kubectl(*verb, "--as=bo", "-f", "-", stdin=json.dumps(manifest))
        assert get(cluster, kind, name)["spec"]["template"] == template

    manifest["metadata"]["labels"] = {QUEUE_NAME: "other"}
    manifest["spec"]["template"]["metadata"]["labels"]["moorage.dev/group"] = "rl"
    apply(cluster, manifest)
    labels = get(cluster, kind, name)["spec"]["template"]["metadata"]["labels"]
    assert labels == {"app": name, QUEUE_NAME: "other", "moorage.dev/group": "rl"}


def test_a_deployment_from_before_the_install_is_not_rolled_by_the_same_file(cluster):
    apply(cluster, deployment("older", 1))
    assert get(cluster, "deployment", "older")["spec"]["template"]["metadata"]["labels"] == {"app": "older"}


@pytest.mark.parametrize("kind", ["Deployment", "ReplicaSet"])
def test_a_template_cannot_name_another_submitter(cluster, kind):
    manifest = deployment(gpus=0, queue=None, kind=kind)
    manifest["spec"]["template"]["metadata"]["annotations"] = {SUBMITTER: "bo"}
    assert admitted(cluster, manifest, *AS_ANA)["spec"]["template"]["metadata"]["annotations"] == {SUBMITTER: "ana"}


def test_a_queue_label_on_another_kind_gets_a_warning(cluster):
    def warning(manifest):
        command = [program("kubectl"), f"--kubeconfig={cluster.kubeconfig}", "create", "--dry-run=server", "-f", "-"]
        command.append(f"--cache-dir={cluster.kubeconfig.parent / 'kubectl-cache'}")
        return subprocess.run(command, input=json.dumps(manifest), capture_output=True, text=True, check=True).stderr

    def config(**metadata):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings", **metadata}}

    route = {"moorage.dev/route": "auto"}
    assert "Moorage does not queue a ConfigMap" in warning(config(labels=route))
    quiet = (config(), config(labels=route, ownerReferences=owner("Other")), deployment(kind="ReplicaSet"), jobset())
    assert [warning(manifest) for manifest in quiet] == [""] * 4


def asking_for(resource, namespace="default", name="solo"):
    made = inside(namespace, pod(name, queue=None))
    made["spec"]["containers"][0]["resources"] = {"limits": {resource: "1"}}
    return made


@pytest.mark.parametrize("resource", [GPU, "amd.com/gpu", "nvidia.com/mig-1g.10gb", "google.com/tpu"])
def test_an_accelerator_pod_with_no_queue_gets_the_default_one_or_is_refused(cluster, resource):
    with pytest.raises(MoorageError, match=f"needs a queue.*{QUEUE_NAME}.*namespace default"):
        admitted(cluster, asking_for(resource))
    assert admitted(cluster, asking_for(resource, "speech"))["metadata"]["labels"][QUEUE_NAME] == "default"
    for manifest in (
        pod(),
        pod(gpus=0, queue=None),
        asking_for(resource, "kube-system"),
        asking_for("example.com/nic"),
    ):
        admitted(cluster, manifest)


async def test_installing_exempts_the_namespaces_that_run_such_pods_and_lists_them_and_does_so_once(cluster):
    # Other tests have left pods in the default namespace.
    exempted = "moorage.dev/allow-unqueued=true,kubernetes.io/metadata.name!=default"

    def exempt():
        return cluster.kubectl("get", "namespaces", "-l", exempted, "-o=name").split()

    await asyncio.to_thread(uninstall_but_keep_the_webhooks_address, cluster)
    for name, resource in (("legacy", "amd.com/gpu"), ("web", "example.com/nic")):
        cluster.kubectl("create", "namespace", name)
        apply(cluster, asking_for(resource, name))
    assert "Namespace legacy" not in " ".join(await install(cluster.kubeconfig, True, refuse_unqueued=True))
    assert any(line.startswith("Namespace legacy: runs accelerator pods") for line in await install(cluster.kubeconfig))
    assert exempt() == ["namespace/legacy"]
    admitted(cluster, asking_for(GPU, "legacy", "another"))
    cluster.kubectl("label", "namespace", "legacy", "default", "moorage.dev/allow-unqueued-")
    await install(cluster.kubeconfig)
    assert exempt() == []


def test_a_namespaces_editor_cannot_give_its_local_queue_a_budget_or_terms(cluster):
    cluster.kubectl("create", "role", "queues", "--verb=*", "--resource=localqueues")
    cluster.kubectl("create", "rolebinding", "queues", "--role=queues", "--user=ana")
    own = kueue("LocalQueue", "own", {"clusterQueue": "gpus"})
    eventually(lambda: "localqueues" in cluster.kubectl("auth", "can-i", "--list", *AS_ANA))
    cluster.kubectl("create", "--validate=false", "-f", "-", *AS_ANA, stdin=json.dumps(own))
    cluster.kubectl("annotate", "localqueue", "own", "moorage.dev/budget=10%")
    cluster.kubectl("annotate", "localqueue", "own", "note=mine", *AS_ANA)
    for edit in (
        *(
            ("annotate", "--overwrite", f"moorage.dev/{each}")
            for each in ("budget=90%", "budget-", "min-runtime=30d", "managers=ana")
        ),
        ("patch", "--type=merge", '-p={"spec": {"fairSharing": {"weight": "100"}}}'),
        ("patch", "--type=merge", '-p={"spec": {"clusterQueue": "richer"}}'),
        ("delete",),
    ):
        with pytest.raises(MoorageError, match="those who may edit ClusterQueues"):
            cluster.kubectl(edit[0], "localqueue", "own", *edit[1:], *AS_ANA)
    cluster.kubectl("delete", "localqueue", "own")


def test_the_adapter_can_keep_a_node_from_scale_down_and_change_nothing_else_of_it(cluster):
    as_adapter = "--as=system:serviceaccount:moorage-system:moorage-adapter", "--as-group=system:masters"
    cluster.add_nodes([{"metadata": {"name": "kept"}}])
    cluster.kubectl("annotate", "node", "kept", "karpenter.sh/do-not-disrupt=true", *as_adapter)
    for change in (
        ("label", "node", "kept", "a=b"),
        ("annotate", "node", "kept", "a=b"),
        ("taint", "node", "kept", "a=b:NoSchedule"),
    ):
        with pytest.raises(MoorageError, match="may change only"):
            cluster.kubectl(*change, *as_adapter)


def policy_names(cluster):
    sorts = ("mutating", "validating") if cluster.mechanism == "policies" else ("validating",)
    kinds = [f"{sort}admissionpolic{end}" for sort in sorts for end in ("ies", "ybindings")]
    return set(cluster.kubectl("get", ",".join([*kinds, "mutatingwebhookconfigurations"]), "-o=name").split())


def uninstall_but_keep_the_webhooks_address(cluster):
    """As `moorage up --webhook` does when it next starts."""
    registered = get(cluster, "mutatingwebhookconfigurations")["items"]
    asyncio.run(uninstall(cluster.kubeconfig, tell=lambda _: None))
    assert not policy_names(cluster)
    for each in registered:
        address = each["webhooks"][0]["clientConfig"]
        asyncio.run(register_webhook(cluster.kubeconfig, address, lambda _: None, shadow=True))


async def test_installing_removes_the_policies_of_an_earlier_version(cluster):
    wanted = policy_names(cluster)
    for kind in ("validatingadmissionpolicy", "validatingadmissionpolicybinding"):
        earlier = get(cluster, kind, "node-name.moorage.dev")
        earlier["metadata"] = {"name": "pods.moorage.dev", "labels": earlier["metadata"]["labels"]}
        apply(cluster, earlier)
    await install(cluster.kubeconfig)
    assert policy_names(cluster) == wanted


@pytest.mark.parametrize(("writer", "outcome"), [("moorage", "updated"), ("kueue", "already there")])
async def test_installing_updates_only_the_definitions_that_are_still_moorages(cluster, writer, outcome):
    name = "clusterqueues.kueue.x-k8s.io"
    spec = get(cluster, "crd", name)["spec"]
    for version in spec["versions"]:
        del version["additionalPrinterColumns"]
    earlier = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "spec": spec}
    earlier["metadata"] = {"name": name, "labels": {"app.kubernetes.io/managed-by": "moorage"}}
    apply(cluster, earlier, flags=["--server-side", "--force-conflicts", f"--field-manager={writer}"])
    assert f"CustomResourceDefinition {name}: {outcome}" in await install(cluster.kubeconfig)
    assert (get(cluster, "crd", name)["spec"] == spec) == (writer == "kueue")


async def test_uninstall_frees_new_jobs_and_keeps_the_queues(cluster):
    apply(cluster, kueue("LocalQueue", "kept", {"clusterQueue": "gpus"}))
    await uninstall(cluster.kubeconfig, True)
    assert policy_names(cluster)
    await asyncio.to_thread(uninstall_but_keep_the_webhooks_address, cluster)
    apply(cluster, job("free"))
    assert not get(cluster, "job", "free")["spec"]["suspend"]
    assert get(cluster, "localqueue", "kept")["spec"] == {"clusterQueue": "gpus"}

    assert any(line.endswith("created (dry run)") for line in await install(cluster.kubeconfig, True))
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
