"""Devices that come through DRA, with the real kube-scheduler and claim controller."""

import pytest

from moorage.model.topologies import CLIQUE
from moorage.model.workload import WaitCause
from moorage.model.workload import WorkloadState as State
from tests.support.claiming import MECHANISMS, control_plane_with
from tests.support.k8s_objects import GPU, apply, cluster_queue, job, native, pod
from tests.support.scene import BLOCK, named, node, prepare, scene_on, urgent, with_pod_spec
from tests.support.system import eventually

pytestmark = pytest.mark.slow

VERSION = "resource.k8s.io/v1"
DRIVER, DOMAINS = "gpu.nvidia.com", "compute-domain.nvidia.com"
CHANNEL = "compute-domain-default-channel.nvidia.com"


def selectors(expression):
    return {"selectors": [{"cel": {"expression": expression}}]}


def device_class(name, driver, kind, **spec):
    expression = f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'"
    return named(VERSION, "DeviceClass", name, spec=selectors(expression) | spec)


@pytest.fixture(scope="module", params=MECHANISMS)
def cluster(request, tmp_path_factory):
    options = {"scheduler": True, "feature_gates": ["DRAExtendedResource"]}
    with control_plane_with(request.param, tmp_path_factory.mktemp("control-plane"), **options) as cluster:
        gpus = device_class(DRIVER, DRIVER, "gpu", extendedResourceName=GPU)
        apply(cluster, gpus, device_class("mig.nvidia.com", DRIVER, "mig"), device_class(CHANNEL, DOMAINS, "channel"))
        yield prepare(cluster)


@pytest.fixture
async def scene(cluster, database_url):
    async with scene_on(cluster, database_url, "resourceslices,resourceclaimtemplates,resourceclaims,") as running:
        yield running


with_policies = pytest.mark.parametrize("cluster", ["policies"], indirect=True)


def devices_on(name, count=8, kind="gpu", driver=DRIVER, memory="80Gi"):
    device = {"attributes": {"type": {"string": kind}}, "capacity": {"memory": {"value": memory}}}
    pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
    devices = [device | {"name": f"{kind}-{number}"} for number in range(count)]
    spec = {"driver": driver, "nodeName": name, "pool": pool, "devices": devices}
    return named(VERSION, "ResourceSlice", f"{name}-{kind}", spec=spec)


async def add_dra_nodes(scene, blocks, labels=None, **devices):
    """`blocks` gives each node's block. No device plugin runs on them."""
    nodes = [node(name, block, labels and labels[name]) for name, block in blocks.items()]
    for each in nodes:
        del each["status"]["capacity"][GPU]
        each["status"]["allocatable"].pop(GPU, None)
    await scene.add_nodes(*nodes)
    await scene.apply(*(devices_on(name, **devices) for name in blocks))


def template(name, device_class=DRIVER, **exactly):
    request = {"name": "devices", "exactly": {"deviceClassName": device_class} | exactly}
    return named(VERSION, "ResourceClaimTemplate", name, spec={"spec": {"devices": {"requests": [request]}}})


def claiming(manifest, *templates):
    return with_pod_spec(manifest, resourceClaims=[{"name": e, "resourceClaimTemplateName": e} for e in templates])


def within(manifest, level):
    manifest["spec"]["template"]["metadata"]["annotations"]["kueue.x-k8s.io/podset-required-topology"] = level
    return manifest


async def allocated(scene):
    claims = (await scene.get("resourceclaims"))["items"]
    return sum(len(each["status"]["allocation"]["devices"]["results"]) for each in claims if each["status"])


@with_policies
async def test_claimed_gpus_count_against_quota_and_in_the_ledger(scene):
    await add_dra_nodes(scene, {"n1": "b0", "n2": "b0"})
    await scene.apply(cluster_queue(quota=8), template("four", count=4), claiming(job("first", gpus=0), "four"))
    try:
        await scene.runs("first")
        await scene.apply(claiming(job("second", pods=1, gpus=0), "four"))
        await scene.waits("second", WaitCause.OVER_QUOTA)
        assert (await scene.charged(), await allocated(scene)) == (8, 8)
        assert sorted((await scene.free_gpus()).values()) == [0, 8]
        assert {each.milli_gpus for each in await scene.intervals()} == {8_000}
    finally:
        await scene.apply(cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}))


@with_policies
async def test_a_gang_with_claims_gets_one_block_by_evicting_the_least(scene):
    await add_dra_nodes(scene, {"n1": "b0", "n2": "b0", "n3": "b1", "n4": "b1"})
    await scene.apply(template("one"), template("eight", count=8))
    for name, claim, block in (("large", "eight", "b0"), ("small", "one", "b1")):
        await scene.apply(with_pod_spec(claiming(job(name, pods=1, gpus=0), claim), nodeSelector={BLOCK: block}))
    await scene.runs("large", "small")
    await scene.apply(urgent(within(claiming(job("gang", gpus=0), "eight"), BLOCK)))
    await scene.runs("gang")
    assert await scene.nodes_of("job-name=gang") == ["n3", "n4"]
    assert [(await scene.status(name)).preemptions for name in ("large", "small")] == [0, 1]


async def test_a_plain_request_that_dra_serves_gets_its_devices_and_counts_once(scene):
    # No other test has this node, as Kubernetes 1.34 never frees such a claim once its pod is deleted by force.
    await add_dra_nodes(scene, {"own": "b0"})
    await scene.apply(job("plain", pods=2, gpus=3))
    await scene.becomes(scene.nodes_of, ["own", "own"])
    assert (await allocated(scene), await scene.charged(), await scene.free_gpus()) == (6, 6, {"own": 2})


@with_policies
async def test_selectors_choose_the_nodes_whose_devices_suit(scene):
    await add_dra_nodes(scene, {"n1": "b0", "n3": "b0"}, memory="40Gi")
    await add_dra_nodes(scene, {"n2": "b0"})
    large = selectors(f"device.capacity['{DRIVER}'].memory.compareTo(quantity('60Gi')) >= 0")
    await scene.apply(template("large", **large), claiming(job("train", gpus=0), "large"))
    await scene.runs("train")
    assert await scene.nodes_of() == ["n2", "n2"]


@with_policies
async def test_a_compute_domain_stays_inside_one_clique(scene):
    cliques = {"n1": "a", "n2": "b", "n3": "c", "n4": "b"}
    await add_dra_nodes(scene, dict.fromkeys(cliques, "b0"), {name: {CLIQUE: each} for name, each in cliques.items()})
    await scene.apply(*(devices_on(name, 1, "channel", DOMAINS) for name in cliques))
    await scene.apply(template("channel", CHANNEL), template("eight", count=8))
    await scene.apply(claiming(job("train", gpus=0), "channel", "eight"))
    await scene.runs("train")
    assert await scene.nodes_of() == ["n2", "n4"]


@with_policies
async def test_a_claim_that_cannot_be_counted_holds_its_work_by_name_until_it_can_be(scene):
    await add_dra_nodes(scene, {"n1": "b0"})
    await add_dra_nodes(scene, {"n2": "b0"}, kind="mig")
    await scene.apply(template("all", allocationMode="All"), template("slice", "mig.nvidia.com"))
    await scene.apply(*(claiming(job(name, pods=1, gpus=0), name) for name in ("all", "slice", "missing")))

    async def is_told(name):
        events = await scene.get("events", f"--field-selector=involvedObject.name={name}")
        return any(f'ResourceClaimTemplate "{name}"' in each["message"] for each in events["items"])

    for name in ("all", "slice", "missing"):
        await eventually(lambda name=name: is_told(name))
    assert (await scene.get("pods"))["items"] == []
    await scene.apply(template("missing"), native("Settings", "default", deviceClasses={"mig.nvidia.com": GPU}))
    await scene.runs("missing", "slice")
    assert await scene.charged() == 2


@with_policies
async def test_devices_that_a_pod_with_no_queue_holds_are_not_free(scene):
    await add_dra_nodes(scene, {"n1": "b0"})
    claims = [{"name": "six", "resourceClaimTemplateName": "six"}]
    other = pod("other", gpus=0, queue=None, resourceClaims=claims, tolerations=[{"operator": "Exists"}])
    await scene.apply(template("six", count=6), other)
    await scene.becomes(scene.free_gpus, {"n1": 2})
    await scene.apply(claiming(job("train", pods=1, gpus=0), "six"))
    await scene.waits("train", WaitCause.FULL_NOW)
    await scene.end_pods("")
    assert (await scene.reaches("train", State.RUNNING)).attempt == 1


@with_policies
async def test_a_pod_cannot_claim_gpus_without_a_queue(scene):
    await scene.kubectl("create", "namespace", "team")
    other = pod("other", gpus=0, queue=None, resourceClaims=[{"name": "one", "resourceClaimTemplateName": "one"}])
    other["metadata"]["namespace"] = "team"
    with pytest.raises(Exception, match="queue"):
        await scene.apply(other)


@with_policies
async def test_a_claim_that_is_replaced_by_a_larger_one_after_admission_does_not_pass_the_quota(scene):
    def claim(count, **devices):
        return named(
            VERSION,
            "ResourceClaim",
            "own",
            spec={"devices": template("", count=count)["spec"]["spec"]["devices"] | devices},
        )

    await add_dra_nodes(scene, {"n1": "b0"})
    train = with_pod_spec(job("train", pods=1, gpus=0), resourceClaims=[{"name": "own", "resourceClaimName": "own"}])
    await scene.apply(cluster_queue(quota=1), claim(1, constraints=[{"matchAttribute": f"{DRIVER}/none"}]), train)
    try:
        await scene.event((await eventually(lambda: scene.pods("train")))[0]["metadata"]["name"], "FailedScheduling")
        await scene.kubectl("delete", "resourceclaim", "own")
        await scene.apply(claim(8))
        await scene.reaches("train", State.PENDING)
        await scene.becomes(scene.bound, [])
    finally:
        await scene.apply(cluster_queue(preemption={"withinClusterQueue": "LowerPriority"}))
