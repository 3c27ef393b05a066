"""What kube-scheduler would honour, Moorage honours. The pretend kubelets fail a pod that breaks a rule."""

from functools import partial

import pytest

from moorage.model.workload import StopCause, WaitCause
from moorage.model.workload import WorkloadState as State
from moorage_sandbox.control_plane import ControlPlane
from tests.k8s.objects import GPU, deployment, job, kueue, pod, queues
from tests.k8s.scene import HOSTNAME, named, node, prepare, scene_on, with_pod_spec
from tests.k8s.system import eventually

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
    async with scene_on(cluster, database_url, "limitranges,") as running:
        yield running


def apart(labels):
    return {"podAntiAffinity": {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": labels}}]}}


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
    flavor = queues()[0]["spec"]
    try:
        tolerations = [*flavor["tolerations"], taint | {"operator": "Exists"}]
        await scene.apply(kueue("ResourceFlavor", "gpu", flavor | {"tolerations": tolerations}))
        await scene.runs("g")
    finally:
        await scene.apply(queues()[0])
    assert await scene.nodes_of() == ["n2", "n4"]
    assert all("burn-in" in [each["key"] for each in one["spec"]["tolerations"]] for one in await scene.bound())


async def test_selectors_and_affinity_pick_the_node(scene):
    await scene.add_nodes(zoned("n1", "a"), zoned("n2", "b"), zoned("n3", "c"))
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": ["a", "b"]}]}]
    affinity = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}
    await scene.apply(pod("selects", 1, nodeSelector={ZONE: "b"}), pod("avoids", 1, affinity=affinity))
    assert [(await scene.runs(name)).assignments[0].nodes for name in ("selects", "avoids")] == [("n2",), ("n3",)]


async def test_a_host_port_is_used_once_per_node_whoever_uses_it(scene):
    await scene.add_nodes("n1", "n2", "n3")
    ported = [container(gpus=1) | {"ports": [{"containerPort": 80, "hostPort": 8080}]}]
    foreign = [container() | {"ports": ported[0]["ports"]}]
    await scene.apply(pod("foreign", queue=None, nodeName="n1", containers=foreign, tolerations=TOLERANT))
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
    foreign = partial(pod, queue=None, nodeName="n1", tolerations=TOLERANT)
    await scene.apply(
        foreign("daemon", containers=[container(cpu="2")]),
        foreign("f", containers=[container(gpus=1, cpu="4")], schedulerName="other"),
        foreign("done", containers=[container(cpu="8")], run_s=0.1),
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


async def test_a_pod_that_outgrows_its_template_is_admitted_again_at_its_real_size(scene):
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
