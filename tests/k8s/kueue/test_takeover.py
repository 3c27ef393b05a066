"""From Kueue to Moorage and back, on a real control plane with kube-scheduler."""

import asyncio
import json
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from moorage.model.errors import MoorageError
from moorage.model.workload import WorkloadState as State
from moorage_k8s.install.install import install
from moorage_k8s.kueue.takeover import NotUnderstood, take_over
from moorage_k8s.kueue.uninstall import uninstall
from moorage_sandbox.control_plane import ControlPlane
from tests.k8s import kueue_state
from tests.k8s.kueue.test_uninstall import hold, labelled_as_held
from tests.k8s.kueue_state import CONTROLLER, KUEUE, NAMESPACE, kueue_in
from tests.k8s.proxy import proxy_for
from tests.k8s.proxy import refusal as refuse
from tests.support import k8s_objects
from tests.support.adapter_rights import DEPLOY, adapter_kubeconfig
from tests.support.claiming import control_plane_with
from tests.support.commands import ANY_PORTS, eventually, fetch, moorage, moorage_up, refusal, succeed
from tests.support.k8s_objects import GPU, apply, deployment, get, job, patch, pod
from tests.support.scene import Scene, node
from tests.support.system import eventually as soon

pytestmark = pytest.mark.slow


def stamp(seconds=0):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


@contextmanager
def busy_cluster(folder, mechanism="policies"):
    """Of six nodes, n1 to n3 are taken. Nothing that waits fits in the rest."""
    with (
        control_plane_with(mechanism, folder / "cluster", scheduler=True) as cluster,
        kueue_in(cluster, folder) as kueue,
    ):
        cluster.add_nodes([node(f"n{number}", f"b{(number - 1) // 3}") for number in range(1, 7)])
        kueue.submit(job("train", 2, 8, backoffLimit=5))
        kueue.start("train", "n1", "n2")
        kueue.submit_group("ring", 2, 4)
        kueue.start_group("ring", "n3", "n3")
        for name in ("requeued", "waits"):
            kueue.submit(job(name, 4, 8))
        kueue.requeue_after_timeout("requeued", stamp(600))
        kueue.submit(job("deactivated", 1, 8), active=False)
        # Kubernetes gives creation times in whole seconds, and this one must be the last in line.
        time.sleep(1)
        kueue.submit_group("gated", 4, 8)
        yield kueue


@pytest.fixture(scope="module")
def kueue(tmp_path_factory):
    """Each test leaves it as it found it."""
    with busy_cluster(tmp_path_factory.mktemp("kueue")) as made:
        yield made


def reader_kubeconfig(cluster):
    role = yaml.safe_load((DEPLOY / "shadow" / "rbac.yaml").read_text())
    assert {verb for rule in role["rules"] for verb in rule["verbs"]} == {"get", "list", "watch"}
    apply(cluster, role | {"metadata": {"name": "shadow"}})
    cluster.kubectl("create", "clusterrolebinding", "shadow", "--clusterrole=shadow", "--user=shadow")
    return cluster.user_kubeconfig("shadow")


def states(up):
    return {each["name"]: each["state"] for each in up.get("workloads")}


def shown(up, *args):
    return json.loads(succeed(*args, "-o", "json", "--server", up.grpc))


def follow_and_compare(kueue, up):
    waiting = dict.fromkeys(("requeued", "waits", "deactivated", "gated"), "PENDING")
    eventually(lambda: states(up) == {"train": "RUNNING", "ring": "RUNNING"} | waiting)
    assert "shadow mode" in refusal("cancel", "train", "--server", up.grpc, code=1)

    # Kueue leaves waiting what fits, then spreads it over two nodes where one would do, and evicts too much.
    kueue.submit(job("spread", 2, 4))
    eventually(lambda: shown(up, "shadow")["fitted"])
    assert {each["name"]: each["wait"] for each in up.get("workloads")}["spread"]["cause"] == "WOULD_START"
    kueue.start("spread", "n4", "n5")
    kueue.submit(job("small", 1, 8))
    kueue.start("small", "n6")
    eventually(lambda: states(up)["small"] == "RUNNING")
    kueue.preempt(["spread", "small"], by=kueue.submit(job("urgent", 1, 8), priority=100))
    kueue.start("urgent", "n6")
    eventually(lambda: states(up)["urgent"] == "RUNNING")
    report = shown(up, "shadow")
    assert (report["preemptions"], report["evicted_gpus"]) == (1, 16)
    assert report["needed_gpus"] in (4, 8)
    assert report["fitted_examples"][0]["workload"] == "default/spread"
    assert report["gang_examples"][0]["spreads"][-1] == {"level": "kubernetes.io/hostname", "spanned": 2, "needed": 1}
    assert [each["message"].split()[0] for each in report["ignored"]] == ["manageJobsWithoutQueueName"]
    assert "Kueue evicted 16 GPUs" in succeed("shadow", "--server", up.grpc)
    assert shown(up, "usage")["usage"][0]["queue"] == "LocalQueue/default/team"
    assert "Shadow mode" in fetch(up.http)[1]
    kueue.cluster.kubectl("delete", "job", "spread", "small", "urgent")
    for name in ("spread", "small", "urgent"):
        patch(kueue.cluster, "workload", f"job-{name}", {"metadata": {"finalizers": None}})
    eventually(lambda: list(states(up).values()).count("CANCELLED") == 3)


def schedule(kueue, up):
    cluster = kueue.cluster
    waiting = dict.fromkeys(("requeued", "waits", "deactivated", "gated"), "PENDING")
    eventually(lambda: states(up) == {"train": "RUNNING", "ring": "RUNNING"} | waiting)
    workloads = {each["name"]: each for each in up.get("workloads")}
    assert workloads["deactivated"]["wait"]["cause"] == "HELD"
    assert "24/1000" in succeed("get", "queues", "--server", up.grpc)
    standings = {name: shown(up, "explain", name)["standings"][0] for name in ("waits", "gated", "requeued")}
    assert [each["place"] for each in standings.values()] == [1, 2, 3]
    assert standings["waits"]["measures"][0]["value"] == pytest.approx(500, rel=0.01)

    # A pod of the adopted Job is replaced, in its rank, although its template still has Kueue's gate.
    lost = kueue.pods("job-name=train")[0]
    cluster.kubectl("delete", "pod", lost["metadata"]["name"])
    eventually(lambda: sum(name.startswith("train") for name, _ in kueue.running()) == 2)
    assert [each["spec"]["nodeName"] for each in kueue.pods("job-name=train")] == ["n1", "n2"]

    with pytest.raises(MoorageError, match="Only Moorage removes"):
        patch(cluster, "pod", "gated-0", {"spec": {"schedulingGates": None}})
    cluster.add_nodes([node(f"n{number}", "b2") for number in range(7, 13)])
    eventually(lambda: (states(up)["waits"], states(up)["gated"]) == ("RUNNING", "RUNNING"))
    apply(cluster, job("new", 1, 8))
    eventually(lambda: states(up).get("new") == "RUNNING")
    apply(cluster, pod("bare"), deployment("serve", 1))
    eventually(lambda: list(states(up).values()).count("PENDING") == 4)


def held_conditions(status):
    return {each["type"] for each in (status or {}).get("conditions", ()) if each["status"] == "True"} - {"PodsReady"}


def test_a_busy_cluster_goes_through_shadow_mode_takeover_and_uninstall_and_no_pod_stops(tmp_path, database_url):
    with busy_cluster(tmp_path) as kueue:
        cluster, admin = kueue.cluster, ("--kubeconfig", kueue.cluster.kubeconfig)
        history = {"admissionFairSharingStatus": {"consumedResources": {GPU: "500"}, "lastUpdate": stamp()}}
        patch(cluster, "localqueue", "team", {"status": {"fairSharing": history}}, "--subresource=status")
        running, before = kueue.running(), kueue.state()
        ledger, adapter = ("--database", database_url), ("--kubeconfig", adapter_kubeconfig(cluster))
        assert len(running) == 4
        assert f"{NAMESPACE}/{CONTROLLER}" in moorage("up", *ANY_PORTS, *ledger, *adapter).stderr

        with moorage_up(tmp_path, *ledger, "--shadow", "--kubeconfig", reader_kubeconfig(cluster)) as up:
            follow_and_compare(kueue, up)
            assert "scaled to 0 (dry run)" in succeed("install", "--from-kueue", "--dry-run", *admin)
            assert kueue.state() == before
            succeed("install", "--from-kueue", *admin)
        assert kueue.running() == running
        assert f"{KUEUE}/" not in json.dumps([marks["finalizers"] for marks, *_ in kueue.state().values()])
        for version in ("v1beta1", "v1beta2"):
            assert "all" in get(cluster, f"clusterqueues.{version}.{KUEUE}", "gpus")["spec"].values()
        apply(cluster, k8s_objects.cluster_queue("older", 0, cohort="all"))

        with moorage_up(tmp_path, *ledger, *adapter) as up:
            eventually(lambda: states(up).get("train") == "RUNNING")
            assert kueue.running() == running
            schedule(kueue, up)
        running = kueue.running()
        assert len(running) == 13
        assert "never scheduled" in moorage("up", *ANY_PORTS, *ledger, "--shadow", *admin).stderr

        served = kueue.pods("app=serve")
        assert "Pod default/bare waits for the scheduler moorage" in succeed("uninstall", *admin)
        after = kueue.state()
        assert kueue.running() == running
        for key in before.keys() - {
            ("Job", "train"),
            ("Workload", "job-train"),
            ("Job", "waits"),
            ("Workload", "job-waits"),
            ("Workload", "gated"),
        }:
            # A Workload's status also says why it waits.
            assert key[0] == "Pod" or after[key][:3] == before[key][:3], key
            assert key[0] != "Workload" or held_conditions(after[key][3]) == held_conditions(before[key][3])
        assert all(after[key][:3] == before[key][:3] for key in after if key[1].startswith("ring"))
        for name, gpus in (("job-train", "16"), ("job-waits", "32"), ("gated", "32"), ("job-new", "8")):
            (status,) = (
                each[3] for (kind, full), each in after.items() if kind == "Workload" and full.startswith(name)
            )
            assert [each["type"] for each in status["conditions"]] == ["QuotaReserved", "Admitted", "PodsReady"]
            assert status["admission"]["podSetAssignments"][0]["resourceUsage"] == {GPU: gpus}
        assert after["ClusterQueue", "older"][1]["cohortName"] == "all"
        (again,) = eventually(lambda: [each for each in kueue.pods("app=serve") if each not in served])
        assert again["spec"]["schedulerName"] == "default-scheduler"


def taking_over(kubeconfig):
    return take_over(kubeconfig, False, id)


async def killed(command, proxy, is_fatal):
    """Its write lands, and it dies before it hears so. Returns whether it did."""

    async def meddle(request):
        if request.method == "GET" or "dryRun" in request.query:
            return None
        if task.cancelling():
            return refuse(503)
        if is_fatal(request):
            (await proxy.forward(request)).close()
            task.cancel()
            return refuse(503)
        return None

    proxy.meddle, task = meddle, asyncio.create_task(command(proxy.kubeconfig))
    with suppress(asyncio.CancelledError):
        await task
    return task.cancelled()


def is_mirrored(workload):
    conditions = {each["type"]: each["status"] for each in workload.get("status", {}).get("conditions", ())}
    return conditions.get("PodsReady") == "True" or conditions.get("QuotaReserved") == "False"


def without_reasons(state):
    """Of a Workload's conditions, it keeps only which hold. The adapter adds why it waits, and that it is ready."""
    return {
        key: (*rest, (status or {}) | {"conditions": held_conditions(status)}) for key, (*rest, status) in state.items()
    }


async def test_a_takeover_that_is_killed_at_each_write_is_finished_by_running_it_again(kueue, tmp_path, database_url):
    running, before, seen = kueue.running(), kueue.state(), set()

    def is_new(request):
        # The policies are written in one loop, so the first of each kind stands for the rest.
        write = request.path.rpartition("/")[0] if "admissionpolic" in request.path else request.path
        return write not in seen and not seen.add(write)

    async with proxy_for(kueue.cluster.kubeconfig, tmp_path) as proxy:
        while await killed(taking_over, proxy, is_new):
            assert await asyncio.to_thread(kueue.running) == running
    assert len(seen) > 30
    async with Scene(kueue.cluster, database_url) as scene:
        await scene.runs("train", "ring")
        assert await scene.charged() == 24
        assert (await scene.status("gated")).state is State.PENDING
        # The adapter writes these a moment after it starts. Without the wait, it would write them only in some runs.
        await soon(lambda: all(map(is_mirrored, get(kueue.cluster, "workloads")["items"])))
    await uninstall(kueue.cluster.kubeconfig)
    after = kueue.state()
    assert (kueue.running(), without_reasons(after)) == (running, without_reasons(before))
    await uninstall(kueue.cluster.kubeconfig)
    assert (kueue.running(), kueue.state()) == (running, after)


@pytest.mark.parametrize("written", ["configmaps", "mutatingwebhook", "/deployments/", "/pods/"])
async def test_a_takeover_that_was_killed_can_be_undone(kueue, tmp_path, written):
    running, before = kueue.running(), kueue.state()
    async with proxy_for(kueue.cluster.kubeconfig, tmp_path) as proxy:
        assert await killed(taking_over, proxy, lambda request: written in request.path)
    await uninstall(kueue.cluster.kubeconfig)
    assert (kueue.running(), kueue.state()) == (running, before)


async def test_no_new_job_passes_both_schedulers_and_a_killed_uninstall_is_finished_by_the_next(kueue, tmp_path):
    running, before = kueue.running(), kueue.state()
    await taking_over(kueue.cluster.kubeconfig)
    async with proxy_for(kueue.cluster.kubeconfig, tmp_path) as proxy:
        assert await killed(uninstall, proxy, lambda request: "validatingwebhook" in request.path)
    assert get(kueue.cluster, "mutatingadmissionpolicies")["items"] == []
    order = [each.path for each in proxy.requests if each.method != "GET" and "/admissionregistration" in each.path]
    assert order[0].endswith("/mutatingwebhookconfigurations")
    with pytest.raises(MoorageError, match="failed calling webhook"):
        apply(kueue.cluster, job("early"))
    await uninstall(kueue.cluster.kubeconfig)
    assert (kueue.running(), kueue.state()) == (running, before)


async def test_a_group_that_has_lost_a_member_is_kept_from_kueue_which_would_evict_the_rest(kueue):
    kueue.submit_group("short", 2, 4)
    kueue.start_group("short", "n4", "n4")
    await taking_over(kueue.cluster.kubeconfig)
    kueue.cluster.kubectl("delete", "pod", "short-1")
    await uninstall(kueue.cluster.kubeconfig)
    left = get(kueue.cluster, "pod", "short-0")
    assert (left["status"]["phase"], left["metadata"].get("finalizers")) == ("Running", None)
    assert kueue_state.MANAGED not in left["metadata"]["labels"]
    assert ("Workload", "short") not in kueue.state()
    kueue.cluster.kubectl("delete", "pod", "short-0")


async def test_work_that_admission_holds_goes_back_deactivated_and_running_work_orders_no_nodes(tmp_path, database_url):
    with ControlPlane(tmp_path / "cluster", scheduler=True) as cluster, kueue_in(cluster, tmp_path) as kueue:
        cluster.add_nodes([node("n1")])
        kueue.submit(job("known", 2))
        for name in ("gated", "free"):
            kueue.submit_group(name, 2, 8)
        await taking_over(cluster.kubeconfig)
        apply(cluster, job("new", 2), job("waits", 2), job("runs", 1))
        async with Scene(cluster, database_url) as scene:
            await scene.runs("runs")
            await hold(scene, "known", "new", "gated")
            await scene.becomes(lambda: labelled_as_held(scene), {"known", "new", "gated-0", "gated-1"})
        checks = {"admissionChecks": [{"name": "flex"}, {"name": "elsewhere", "onFlavors": ["other"]}]}
        patch(cluster, "clusterqueue", "gpus", {"spec": {"admissionChecksStrategy": checks}})
        # The second run finds Kueue active.
        for _ in range(2):
            await uninstall(cluster.kubeconfig)
            workloads = {
                each["metadata"]["ownerReferences"][0]["name"]: each for each in get(cluster, "workloads")["items"]
            }
            active = {name: each["spec"].get("active", True) for name, each in workloads.items()}
            assert active == {"known": False, "new": False, "gated-0": False, "free-0": True, "runs": True}
            patch(cluster, "workload", "job-known", {"spec": {"active": True}})
        passed = workloads["runs"]["status"]["admissionChecks"]
        assert [(each["name"], each["state"]) for each in passed] == [("flex", "Ready")]


async def test_an_adapter_that_dies_while_it_adopts_leaves_the_rest_to_the_next(kueue, tmp_path, database_url):
    running, marked = kueue.running(), set()
    await take_over(kueue.cluster.kubeconfig, False, id)

    async def one_pod_of_each(request):
        owner = request.path.partition("/pods/")[2].partition("-")[0]
        if request.method == "PATCH" and owner:
            return refuse(503) if owner in marked else marked.add(owner)
        return None

    async with proxy_for(adapter_kubeconfig(kueue.cluster), tmp_path) as proxy:
        proxy.meddle = one_pod_of_each
        async with Scene(kueue.cluster, database_url, kubeconfig=proxy.kubeconfig) as scene:
            await soon(lambda: proxy.count("PATCH") > 4 and marked == {"train", "ring"})
            await scene.stop("adapter")
            proxy.meddle = None
            scene.start_adapter()
            for name in ("train", "ring"):
                assert [len(each.nodes) for each in (await scene.runs(name)).assignments] == [2]
            assert await scene.charged() == 24
            # An adapter that still runs stands by once it is shut out.
            await uninstall(kueue.cluster.kubeconfig)
    assert kueue.running() == running


async def objections(kueue):
    before = kueue.state()
    with pytest.raises(NotUnderstood) as refused:
        await take_over(kueue.cluster.kubeconfig, False, id)
    assert kueue.state() == before
    assert get(kueue.cluster, "mutatingadmissionpolicies")["items"] == []
    assert "moorage-takeover" not in kueue.cluster.kubectl("get", "configmaps", "-A")
    return refused.value.objections


async def test_a_release_that_is_not_known_stops_the_takeover(kueue):
    def use(image):
        kueue.cluster.kubectl("set", "image", "-n", NAMESPACE, f"deployment/{CONTROLLER}", f"manager={image}")
        eventually(
            lambda: (
                (now := get(kueue.cluster, "deployment", CONTROLLER, "-n", NAMESPACE))["status"]["observedGeneration"]
                == now["metadata"]["generation"]
            )
        )

    use("example.com:5000/kueue:v1.2.0")
    assert await objections(kueue) == [
        f"Deployment {NAMESPACE}/{CONTROLLER}: runs Kueue 1.2. The takeover knows 0.12 to 0.19."
    ]
    use("kueue:v0.19.2")


async def test_work_that_is_not_understood_stops_the_takeover_and_is_named(kueue):
    owner = {"apiVersion": "example.com/v1", "kind": "Sweep", "name": "tune", "uid": "1"}
    kueue.workload("sweep-tune", [owner], job()["spec"]["template"], 1)
    kueue.create(job("outsider", 1))
    gated, unreadable = job("gated", suspend=True), job("unreadable", suspend=True)
    gated["spec"]["template"]["spec"]["schedulingGates"] = [{"name": f"{KUEUE}/of-a-later-release"}]
    unreadable["metadata"]["labels"][f"{KUEUE}/max-exec-time-seconds"] = "soon"
    kueue.create(gated, unreadable)
    eventually(lambda: kueue.pods("job-name=outsider"))
    named = {line.partition(": ")[0] for line in await objections(kueue)}
    assert named == {
        "Workload default/sweep-tune",
        *(f"Job default/{each}" for each in ("outsider", "gated", "unreadable")),
    }
    done = moorage("install", "--from-kueue", "--kubeconfig", kueue.cluster.kubeconfig)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 5)
    patch(kueue.cluster, "workload", "sweep-tune", {"metadata": {"finalizers": None}})
    kueue.cluster.kubectl("delete", "workload/sweep-tune", "job/outsider", "job/gated", "job/unreadable")
    eventually(lambda: not kueue.pods("job-name=outsider"))


async def test_a_controller_is_active_while_it_holds_its_lease(kueue):
    cluster = kueue.cluster
    with pytest.raises(MoorageError, match="is not scaled to 0"):
        await install(cluster.kubeconfig)
    kueue.scale(0)
    spec = {"holderIdentity": "elsewhere", "leaseDurationSeconds": 600, "renewTime": stamp()[:-1] + ".000000Z"}
    meta = {"namespace": NAMESPACE, "name": f"c1f6bfd2.{KUEUE}"}
    kueue.create({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": meta, "spec": spec})
    eventually(lambda: not get(cluster, "deployment", CONTROLLER, "-n", NAMESPACE)["status"].get("replicas"))
    with pytest.raises(MoorageError, match="elsewhere holds the Lease"):
        await install(cluster.kubeconfig)
    cluster.kubectl("delete", "lease", "-n", NAMESPACE, meta["name"])
    kueue.scale(2)


async def test_with_no_kueue_uninstall_leaves_waiting_jobs_to_kube_scheduler(tmp_path):
    with ControlPlane(tmp_path, scheduler=True) as cluster:
        with pytest.raises(MoorageError, match="has no Kueue"):
            await take_over(cluster.kubeconfig, False, id)
        await install(cluster.kubeconfig)
        cluster.add_nodes([node("n1"), node("n2")])
        jobs = [job(name, 1) for name in ("waits", "held", "resumed")]
        jobs[1]["metadata"]["annotations"] = {"moorage.dev/hold": "true"}
        for each in jobs:
            each["spec"]["template"]["spec"]["tolerations"] = kueue_state.TOLERATIONS
        apply(cluster, *jobs)
        # The adapter had resumed this one, and died before it bound its pod.
        patch(cluster, "job", "resumed", {"spec": {"suspend": False}}, "--field-manager=moorage")
        eventually(lambda: get(cluster, "pods")["items"])

        def phases():
            return {
                each["metadata"]["labels"]["job-name"]: each["status"]["phase"]
                for each in get(cluster, "pods")["items"]
            }

        succeed("uninstall", "--keep-suspended", "--kubeconfig", cluster.kubeconfig)
        eventually(lambda: phases() == {"resumed": "Running"})
        assert "Job default/held: stays suspended" in succeed("uninstall", "--kubeconfig", cluster.kubeconfig)
        eventually(lambda: phases() == {"resumed": "Running", "waits": "Running"})
        assert not get(cluster, "job", "resumed")["status"].get("failed")


async def test_a_takeover_by_the_webhook_keeps_running_work_and_marks_the_flavors_that_an_autoscaler_grew(tmp_path):
    with busy_cluster(tmp_path, "webhook") as kueue:
        cluster, running = kueue.cluster, kueue.running()
        cluster.kubectl("create", "configmap", "-n", "kube-system", "cluster-autoscaler-status")
        growing = k8s_objects.cluster_queue("growing")
        growing["spec"]["resourceGroups"][0]["flavors"][0]["name"] = "plain"
        apply(cluster, k8s_objects.kueue("ResourceFlavor", "plain", {}), growing)
        await take_over(cluster.kubeconfig, False, print)
        apply(cluster, pod("new"))
        assert (kueue.running(), get(cluster, "pod", "new")["spec"]["schedulerName"]) == (running, "moorage")
        assert get(cluster, "resourceflavor", "plain")["metadata"]["annotations"]["moorage.dev/autoscaled"] == "true"
        await uninstall(cluster.kubeconfig, False)
        assert "moorage.dev/autoscaled" not in get(cluster, "resourceflavor", "plain")["metadata"]["annotations"]
