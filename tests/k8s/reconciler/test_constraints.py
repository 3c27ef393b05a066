"""What kube-scheduler would honour, Moorage honours. The pretend kubelets fail a pod that breaks a rule."""

from functools import partial

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage_sandbox.control_plane import ControlPlane
from tests.support.k8s_objects import GPU, deployment, job, kueue, labelled, native, pod, queues
from tests.support.scene import HOSTNAME, named, node, prepare, scene_on, urgent, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow

ZONE = "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
TOLERANT = [{"operator": "Exists"}]
DISK = {"accessModes": ["ReadWriteOnce"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane"), scheduler=True) as control_plane:
        yield prepare(control_plane)


@pytest.fixture
async def scene(cluster, database_url):
    async with scene_on(cluster, database_url, "limitranges,csinodes,") as running:
        yield running


def apart(labels, key=HOSTNAME, **scope):
    return {"podAntiAffinity": {REQUIRED: [{"topologyKey": key, "labelSelector": {"matchLabels": labels}} | scope]}}


def foreign(name, on, **spec):
    return pod(name, queue=None, nodeName=on, containers=[container()], tolerations=TOLERANT, **spec)


def noisy(manifest):
    template = manifest["spec"].get("template", manifest)
    template["metadata"].setdefault("labels", {})["app"] = "noisy"
    return manifest


def container(name="main", gpus=0, **requests):
    return {"name": name, "image": "trainer", "resources": {"requests": requests, "limits": {GPU: gpus}}}


def zoned(name, zone):
    return node(name, labels={ZONE: zone})


def volume(name, zone, storage_class):
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
    place = {"local": {"path": "/disk"}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}
    spec = DISK | place | {"capacity": {"storage": "1Gi"}, "storageClassName": storage_class}
    return named("v1", "PersistentVolume", name, spec=spec)


def claim(name, storage_class):
    spec = DISK | {"resources": {"requests": {"storage": "1Gi"}}, "storageClassName": storage_class}
    return named("v1", "PersistentVolumeClaim", name, spec=spec)


def using(name):
    return with_pod_spec(job(name, pods=1), volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}])


def waiting_class(name, provisioner, **fields):
    fields |= {"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer"}
    return named("storage.k8s.io/v1", "StorageClass", name, **fields)


async def test_cordons_taints_slots_and_anti_affinity_hold_a_gang_until_its_flavor_tolerates_the_taint(scene):
    taint = {"key": "burn-in", "effect": "NoSchedule"}
    full = node("n3", allocatable={"pods": "0"})
    await scene.add_nodes(node("n1", unschedulable=True), node("n2", taints=[taint]), full, "n4")
    await scene.apply(with_pod_spec(job("g", gpus=1), affinity=apart({"job-name": "g"})))
    waiting = await scene.until("g", lambda status: status.wait and status.wait.refusal)
    for count in ("1 node cordoned", "1 node tainted with burn-in", "1 node out of pod slots"):
        assert count in waiting.wait.message
    flavor, not_ready = queues()[0]["spec"], "node.kubernetes.io/not-ready"
    patient = {"key": not_ready, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 3_600}
    try:
        tolerations = [*flavor["tolerations"], taint | {"operator": "Exists"}]
        await scene.apply(kueue("ResourceFlavor", "gpu", flavor | {"tolerations": [*tolerations, patient]}))
        await scene.runs("g")
    finally:
        await scene.apply(queues()[0])
    assert await scene.nodes_of() == ["n2", "n4"]
    assert all("burn-in" in [each["key"] for each in one["spec"]["tolerations"]] for one in await scene.bound())
    # The first that matches decides, and the API server has given the pod one for 300 s.
    for one in await scene.bound():
        assert next(each for each in one["spec"]["tolerations"] if each["key"] == not_ready) == patient


async def test_selectors_and_affinity_pick_the_node(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "b"), zoned("n3", "c"))
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": ["a", "b"]}]}]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    await scene.apply(pod("selects", 1, nodeSelector={ZONE: "b"}), pod("avoids", 1, affinity=affinity))
    assert [(await scene.runs(name)).assignments[0].nodes for name in ("selects", "avoids")] == [("n2",), ("n3",)]


async def test_a_host_port_is_used_once_per_node_whoever_uses_it(scene):
    await scene.add_nodes("n1", "n2", "n3")
    ported = [container(gpus=1) | {"ports": [{"containerPort": 80, "hostPort": 8080}]}]
    alike = [container() | {"ports": ported[0]["ports"]}]
    await scene.apply(pod("foreign", queue=None, nodeName="n1", containers=alike, tolerations=TOLERANT))
    await scene.apply(with_pod_spec(job("g"), containers=ported))
    assert sorted((await scene.runs("g")).assignments[0].nodes) == ["n2", "n3"]
    await scene.apply(pod("late", containers=ported))
    await scene.until("late", lambda status: status.wait)
    await scene.kubectl("delete", "pod", "foreign", "--wait=false")
    assert (await scene.runs("late")).assignments[0].nodes == ("n1",)


async def test_replicas_that_repel_each_other_get_a_node_each(scene):
    await scene.add_nodes("n1", "n2")
    await scene.apply(with_pod_spec(deployment("serve", replicas=3, gpus=1), affinity=apart({"app": "serve"})))
    await scene.becomes(scene.nodes_of, ["n1", "n2"])
    (third,) = (each for each in (await scene.get("pods"))["items"] if "nodeName" not in each["spec"])
    await scene.until(third["metadata"]["name"], lambda status: status.wait)


async def test_a_running_pods_anti_affinity_closes_its_zone_to_other_namespaces_until_it_is_gone(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "a"), zoned("n3", "b"))
    shy = foreign("shy", "n1", affinity=apart({"app": "noisy"}, ZONE, namespaceSelector={}))
    shy["metadata"]["namespace"] = "kube-public"
    await scene.apply(shy)
    await scene.apply(noisy(job("first", pods=1)))
    assert (await scene.runs("first")).assignments[0].nodes == ("n3",)
    await scene.apply(noisy(pod("second")), pod("quiet"))
    await scene.runs("quiet")
    assert "anti-affinity" in (await scene.waits("second", WaitCause.FULL_NOW)).wait.message
    await scene.kubectl("delete", "pod", "shy", "-n", "kube-public", "--wait=false")
    await scene.runs("second")


async def test_a_pod_that_comes_between_admission_and_bind_moves_the_rank(scene):
    await scene.add_nodes("n1", "n2")
    await scene.apply(with_pod_spec(noisy(job("late", pods=1)), schedulingGates=[{"name": "example.com/data"}]))
    assert (await scene.reaches("late", State.ADMITTED)).assignments[0].nodes == ("n1",)
    await scene.apply(foreign("shy", "n1", affinity=apart({"app": "noisy"})))
    (gated,) = await eventually(lambda: scene.pods("late"))
    await scene.patch("pod", gated["metadata"]["name"], {"spec": {"schedulingGates": None}})
    await scene.reaches("late", State.RUNNING, attempt=1)
    assert await scene.nodes_of("app=noisy") == ["n2"]


async def test_two_queued_workloads_keep_apart_and_the_urgent_one_evicts_the_other(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "a"), zoned("n3", "b"))
    await scene.stop("adapter")
    await scene.apply(pod("shy", 1, affinity=apart({"app": "noisy"}, ZONE)), noisy(job("noisy", 1, 1)))
    scene.start_adapter()
    await scene.runs("shy", "noisy")
    assert (await scene.nodes_of())[1] == "n3"
    (taken,) = await scene.nodes_of("app=noisy")
    await scene.apply(urgent(pod("urgent", 1, affinity=apart({"app": "noisy"}), nodeSelector={HOSTNAME: taken})))
    await scene.runs("urgent")
    assert (await scene.status("noisy")).stop.cause is StopCause.PREEMPTED


async def test_a_bare_pod_that_loses_the_race_for_a_zone_waits_and_then_runs(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "a"))
    await scene.stop("adapter")
    await scene.apply(*(noisy(pod(name, affinity=apart({"app": "noisy"}, ZONE))) for name in "ab"))
    scene.start_adapter()
    (winner,) = (each["metadata"]["name"] for each in await eventually(scene.bound))
    loser = "b" if winner == "a" else "a"
    await scene.waits(loser, WaitCause.FULL_NOW)
    await scene.end_pods("")
    await scene.runs(loser)


async def test_a_servers_replicas_take_a_node_each_and_a_misspelt_label_is_reported(scene):
    await scene.add_nodes("n1", "n2")
    rule = {"labels": {"tier": "gold"}, "queues": ["team"]}
    await scene.apply(native("Route", "tiers", rules=[rule]), deployment("serve", gpus=1))
    await scene.becomes(scene.nodes_of, ["n1", "n2"])
    await scene.apply(labelled(job("slip", 1, 1), {"moorage.dev/min-runtme": "60", "moorage.dev/tier": "gold"}))
    message = (await scene.event("slip", "Ignored"))["message"]
    assert ('Did you mean "moorage.dev/min-runtime"?' in message, "tier" in message) == (True, False)


def csi_claim(name, access):
    common = {"accessModes": [access], "storageClassName": "csi"}
    source = {"csi": {"driver": "disks.example.com", "volumeHandle": name}, "capacity": {"storage": "1Gi"}}
    made = claim(name, "csi")
    made["spec"] |= common
    return named("v1", "PersistentVolume", name, spec=common | source), made


async def add_csi_claims(scene, names, access="ReadWriteOnce"):
    """A claim that comes before its volume is available waits 15 s for the controller's next pass."""
    volumes, claims = zip(*(csi_claim(name, access) for name in names), strict=True)
    for kind, items, phase in (("pv", volumes, "Available"), ("pvc", claims, "Bound")):
        await scene.apply(*items)
        await scene.kubectl("wait", kind, *names, f"--for=jsonpath={{.status.phase}}={phase}")


def mounting(*claims):
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]


async def test_a_node_attaches_no_more_volumes_than_its_driver_allows(scene):
    await scene.add_nodes("n1", "n2")
    drivers = [{"name": "disks.example.com", "nodeID": "id", "allocatable": {"count": 2}}]
    await scene.apply(*(named("storage.k8s.io/v1", "CSINode", n, spec={"drivers": drivers}) for n in ("n1", "n2")))
    await add_csi_claims(scene, "uvwxy")
    await scene.apply(*(foreign(name, "n1", volumes=mounting("u")) for name in ("reader", "writer")))
    await scene.apply(pod("two", 1, volumes=mounting("v", "w")), pod("one", 1, volumes=mounting("x")))
    assert [(await scene.runs(name)).assignments[0].nodes for name in ("two", "one")] == [("n2",), ("n1",)]
    await scene.apply(pod("more", 1, volumes=mounting("y")))
    assert "disks.example.com" in (await scene.waits("more", WaitCause.FULL_NOW)).wait.message
    await scene.kubectl("delete", "pod", "reader", "writer", "--wait=false")
    await scene.runs("more")


async def test_a_read_write_once_pod_claim_serves_one_pod_at_a_time(scene):
    await scene.add_nodes("n1", "n2")
    await add_csi_claims(scene, ["only"], "ReadWriteOncePod")
    await scene.apply(*(with_pod_spec(job(name, pods=1), volumes=mounting("only")) for name in "ab"))
    (winner,) = (each["metadata"]["labels"]["job-name"] for each in await eventually(scene.bound))
    loser = "b" if winner == "a" else "a"
    waiting = await scene.waits(loser, WaitCause.INCOMPLETE)
    assert ("ReadWriteOncePod" in waiting.wait.message, waiting.failures, len(await scene.bound())) == (True, 0, 1)
    await scene.runs(winner)
    await scene.end_pods("")
    await scene.runs(loser)


async def test_a_gated_pod_takes_no_quota_until_its_gate_is_removed(scene):
    await scene.add_nodes("n1")
    await scene.apply(pod("gated", schedulingGates=[{"name": "example.com/data"}]))
    assert "example.com/data" in (await scene.waits("gated", WaitCause.INCOMPLETE)).wait.message
    assert await scene.charged() == 0
    await scene.patch("pod", "gated", {"spec": {"schedulingGates": None}})
    await scene.runs("gated")


async def test_a_constraint_that_is_not_honoured_holds_the_job_with_its_field_named(scene):
    await scene.add_nodes("n1")
    spread = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
    await scene.apply(with_pod_spec(job("spread", pods=1), topologySpreadConstraints=[spread]))
    assert "topologySpreadConstraints" in (await scene.waits("spread", WaitCause.UNSUPPORTED)).wait.message


async def test_a_bound_volume_ties_its_job_to_its_zone(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "b"), zoned("n3", "c"))
    await scene.apply(using("tied"))
    assert '"tied" does not exist' in (await scene.waits("tied", WaitCause.INCOMPLETE)).wait.message
    await scene.apply(volume("in-b", "b", "at-once"), claim("tied", "at-once"))
    assert (await scene.runs("tied")).assignments[0].nodes == ("n2",)


async def test_a_claim_that_waits_for_its_consumer_gets_a_volume_where_the_pod_goes(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "b"), zoned("n3", "c"))
    await scene.apply(waiting_class("local", "kubernetes.io/no-provisioner"), volume("in-c", "c", "local"))
    await scene.apply(claim("static", "local"), using("static"))
    assert (await scene.runs("static")).assignments[0].nodes == ("n3",)
    assert (await scene.get("pvc", "static"))["spec"]["volumeName"] == "in-c"

    only_b = [{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]
    await scene.apply(waiting_class("cloud", "example.com/disks", allowedTopologies=only_b), claim("made", "cloud"))
    await scene.apply(using("made"))

    async def selected():
        return (await scene.get("pvc", "made"))["metadata"]["annotations"].get("volume.kubernetes.io/selected-node")

    await scene.becomes(selected, "n2")
    assert await scene.bound("job-name=made") == []
    # As its provisioner would.
    made = volume("made-in-b", "b", "cloud")
    made["spec"]["claimRef"] = {
        "namespace": "default",
        "name": "made",
        "uid": (await scene.get("pvc", "made"))["metadata"]["uid"],
    }
    await scene.apply(made)
    await scene.reaches("made", State.RUNNING, attempt=1)


async def test_foreign_pods_count_once_against_their_node_and_never_against_a_queue(scene):
    await scene.add_nodes(node("n1", allocatable={"cpu": "32"}))
    on_n1 = partial(pod, queue=None, nodeName="n1", tolerations=TOLERANT)
    await scene.apply(
        on_n1("daemon", containers=[container(cpu="2")]),
        on_n1("f", containers=[container(gpus=1, cpu="4")], schedulerName="other"),
        on_n1("done", containers=[container(cpu="8")], run_s=0.1),
    )

    async def free():
        left = (await scene.free()).get("n1", {})
        return left.get("cpu"), left.get(GPU)

    await scene.becomes(free, (26_000, 7))
    await scene.apply(pod("p", containers=[container(gpus=8, cpu="28")]))
    await scene.until("p", lambda status: status.wait)
    await scene.stop("adapter")
    await scene.stop("services")
    scene.start_services()
    scene.start_adapter()
    await scene.apply(pod("later", 16))
    await scene.waits("later", WaitCause.NEVER_FITS)
    assert (await free(), await scene.charged()) == ((26_000, 7), 0)

    resized = '{"spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": "6"}}}]}}'
    await scene.kubectl("patch", "pod", "f", "--subresource=resize", "-p", resized)
    await scene.becomes(free, (24_000, 7))
    await scene.kubectl("delete", "pod", "f", "--wait=false")
    await scene.runs("p")
    assert (await free())[0] == 2_000


async def test_a_pod_is_as_large_as_the_kubelet_finds_it(scene):
    await scene.add_nodes(node("n1", allocatable={"cpu": "7"}))
    await scene.apply(
        named("node.k8s.io/v1", "RuntimeClass", "vm", handler="vm", overhead={"podFixed": {"cpu": "250m"}})
    )
    sidecar, setup = container("sidecar", cpu="1") | {"restartPolicy": "Always"}, container("setup", cpu="6")
    common = {"containers": [container(gpus=8, cpu="4")], "runtimeClassName": "vm"}
    await scene.apply(with_pod_spec(job("large", pods=1), initContainers=[sidecar, setup], **common))
    assert "7250m" in (await scene.waits("large", WaitCause.NEVER_FITS)).wait.message.replace("7.25", "7250m")
    await scene.apply(with_pod_spec(job("fits", pods=1), initContainers=[setup, sidecar], **common))
    await scene.reaches("fits", State.RUNNING, attempt=1)
    assert ((await scene.free())["n1"]["cpu"], await scene.charged()) == (750, 8)


async def test_the_defaults_of_a_limit_range_are_counted_from_the_first_attempt(scene):
    await scene.add_nodes("n1", "n2")
    await scene.apply(
        named("v1", "LimitRange", "cpu", spec={"limits": [{"type": "Container", "defaultRequest": {"cpu": "200"}}]})
    )
    await scene.apply(job("defaulted", gpus=4))
    await scene.reaches("defaulted", State.RUNNING, attempt=1)
    assert await scene.nodes_of() == ["n1", "n2"]


async def test_a_pod_that_outgrows_its_template_grows_where_it_is_or_else_is_admitted_again(scene):
    await scene.add_nodes("n1", "n2")
    sidecar = '{"name": dyn("proxy"), "image": dyn("proxy"), "resources": dyn({"limits": {"cpu": "200"}})}'
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    injection = f'[JSONPatch{{op: "add", path: "/spec/containers/-", value: {sidecar}}}]'
    policy = {
        "matchConstraints": {"resourceRules": [rule], "objectSelector": {"matchLabels": {"job-name": "grown"}}},
        "reinvocationPolicy": "Never",
        "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": injection}}],
    }
    version = "admissionregistration.k8s.io/v1beta1"
    await scene.apply(
        named(version, "MutatingAdmissionPolicy", "mesh", spec=policy),
        named(version, "MutatingAdmissionPolicyBinding", "mesh", spec={"policyName": "mesh"}),
    )
    probe = "run", "probe", "--image=x", "--labels=job-name=grown", "--dry-run=server", "-o", "json"
    await eventually(lambda: "proxy" in scene.cluster.kubectl(*probe))
    await scene.apply(job("grown", gpus=4))
    status = await scene.reaches("grown", State.RUNNING, attempt=2)
    # By their GPUs alone, both pods would share a node.
    assert (status.stop.cause, await scene.nodes_of()) == (StopCause.CHANGED, ["n1", "n2"])
    await scene.kubectl("delete", "job", "grown", "--cascade=foreground")
    await scene.apply(job("grown", gpus=8))
    assert (await scene.reaches("grown", State.RUNNING, attempt=1)).stop is None


async def test_pods_with_resource_claims_are_pinned_and_left_to_kube_scheduler(scene):
    await scene.add_nodes("n1", "n2", "n3")
    version, driver = "resource.k8s.io/v1", "nic.example.com"
    for name in ("n1", "n2", "n3"):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": name, "pool": pool, "devices": [{"name": "nic"}]}
        await scene.apply(named(version, "ResourceSlice", name, spec=spec))
    asked = {"devices": {"requests": [{"name": "nic", "exactly": {"deviceClassName": "nic"}}]}}
    await scene.apply(
        named(version, "DeviceClass", "nic", spec={}),
        named(version, "ResourceClaimTemplate", "nic", spec={"spec": asked}),
    )
    await scene.apply(with_pod_spec(job("dra"), resourceClaims=[{"name": "nic", "resourceClaimTemplateName": "nic"}]))
    planned = (await scene.reaches("dra", State.RUNNING, attempt=1)).assignments[0].nodes
    pods = await scene.bound()
    assert tuple(each["spec"]["nodeName"] for each in pods) == planned
    assert {each["spec"]["schedulerName"] for each in pods} == {"default-scheduler"}
    assert all("allocation" in each["status"] for each in (await scene.get("resourceclaims"))["items"])
