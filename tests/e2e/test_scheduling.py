"""Kueue's manifests, through kubectl, a real API server and `moorage up`."""

import json
from itertools import groupby

import pytest

from moorage.client import Client
from moorage.model.fleet import BLOCK, DEFAULT_LEVELS, GPU, HOST, HOSTNAME, SUBBLOCK
from moorage.model.workload import WaitCause
from moorage_sandbox.nodes import gke_nodes
from tests.support.adapter_rights import adapter_kubeconfig
from tests.support.commands import GKE, eventually, moorage_up, succeed
from tests.support.job_manifests import (
    UNTIL_DELETED,
    create,
    items,
    job,
    nodes_by_rank,
    planned_nodes,
    pods_of,
    reaches,
    wait_of,
)
from tests.support.scene import allow_unqueued

pytestmark = pytest.mark.slow

BLOCKS = 3
# The pods that fill one domain, and the GPUs of each.
FILLS = {BLOCK: (8, 8), SUBBLOCK: (4, 8), HOST: (2, 8), HOSTNAME: (2, 4)}
GPU_QUOTAS = {"queues.yaml": 800, "queues-gpu-only.yaml": 10_000_000}
every_level = pytest.mark.parametrize("level", DEFAULT_LEVELS, ids=["block", "subblock", "host", "hostname"])


@pytest.fixture(scope="module")
def cluster(control_plane):
    succeed("install", "--kubeconfig", control_plane.kubeconfig)
    allow_unqueued(control_plane)
    control_plane.add_nodes(gke_nodes(BLOCKS, 2, 2, nodes_per_host=2))
    control_plane.kubectl("apply", "-f", GKE / "topology.yaml", "-f", GKE / "queues.yaml")
    return control_plane


@pytest.fixture(scope="module")
def up(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    with moorage_up(folder, "--data", folder, "--kubeconfig", adapter_kubeconfig(cluster)) as running:
        yield running


@pytest.fixture(scope="module")
def labels(cluster):
    return {node["metadata"]["name"]: node["metadata"]["labels"] for node in items(cluster, "nodes")}


@pytest.fixture
def client(cluster, up):
    """Each test leaves the fleet empty."""
    with Client(up.grpc) as connected:
        yield connected
        cluster.kubectl("delete", "--raw", "/apis/batch/v1/namespaces/default/jobs")
        cluster.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods")
        eventually(lambda: all(each.status.state.finished for each in connected.workloads()))
        eventually(lambda: all(each.free[GPU] == 8 for each in connected.nodes()))


@pytest.fixture(params=GPU_QUOTAS)
def either_quota_form(request, cluster, client):
    def gpu_quotas():
        groups = [group for status in client.queues() for group in status.queue.resource_groups]
        return [quota.nominal for group in groups for quota in group.flavors[0].quotas if quota.resource == GPU]

    cluster.kubectl("apply", "-f", GKE / request.param)
    eventually(lambda: gpu_quotas() == [GPU_QUOTAS[request.param]])


def stretches(nodes, labels, level):
    """The domains that the ranks pass through, in order."""
    path = DEFAULT_LEVELS[: DEFAULT_LEVELS.index(level) + 1]
    return [domain for domain, _ in groupby(tuple(labels[node][key] for key in path) for node in nodes)]


def domains_after_running(cluster, client, labels, name, level):
    """How many domains a finished Job's pods were in, given that they followed the plan and the topology."""
    reaches(client, name, "SUCCEEDED")
    nodes = nodes_by_rank(cluster, name)
    assert nodes == planned_nodes(client, name)
    for each in DEFAULT_LEVELS:
        visited = stretches(nodes, labels, each)
        assert len(visited) == len(set(visited)), f"ranks return to a {each} that they had left"
    return len(stretches(nodes, labels, level))


def occupy(cluster, client, gpus_by_node):
    """Takes GPUs with pods that Moorage does not manage."""

    def pod(node, gpus):
        container = {"name": "main", "image": "busybox", "resources": {"limits": {GPU: gpus}}}
        annotations = {"sandbox.moorage.dev/run-seconds": str(UNTIL_DELETED)}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"on-{node}", "annotations": annotations},
            "spec": {"nodeName": node, "containers": [container], "tolerations": [{"operator": "Exists"}]},
        }

    create(cluster, *(pod(node, gpus) for node, gpus in gpus_by_node.items()))
    expected = {node: 8 - gpus for node, gpus in gpus_by_node.items()}
    eventually(lambda: expected.items() <= {(each.node.name, each.free.get(GPU, 0)) for each in client.nodes()})


@every_level
@pytest.mark.usefixtures("either_quota_form")
def test_a_required_level_holds_the_gang_in_one_domain_or_waits(cluster, client, labels, level):
    pods, gpus = FILLS[level]
    fits, too_large = create(cluster, job(pods, gpus, required=level), job(pods + 1, gpus, required=level))

    assert domains_after_running(cluster, client, labels, fits, level) == 1
    wait = wait_of(client, too_large)
    assert (wait.cause, wait.refusal.largest_gang) == (WaitCause.NEVER_FITS, pods)
    assert pods_of(cluster, too_large) == []


@every_level
@pytest.mark.usefixtures("either_quota_form")
def test_a_preferred_level_spreads_only_as_far_as_it_must(cluster, client, labels, level):
    pods, gpus = FILLS[level]
    fits, too_large = create(cluster, job(pods, gpus, preferred=level), job(pods + 1, gpus, preferred=level))

    assert domains_after_running(cluster, client, labels, fits, level) == 1
    assert domains_after_running(cluster, client, labels, too_large, level) == 2


def test_on_a_busy_fleet_required_waits_where_preferred_spreads(cluster, client, labels):
    one_per_subblock = {stretches([node], labels, SUBBLOCK)[0]: node for node in labels}
    occupy(cluster, client, dict.fromkeys(one_per_subblock.values(), 1))
    required, preferred = create(cluster, job(4, required=SUBBLOCK), job(4, preferred=SUBBLOCK))

    assert domains_after_running(cluster, client, labels, preferred, SUBBLOCK) == 2
    assert wait_of(client, required).cause is WaitCause.FULL_NOW

    freed = list(one_per_subblock.values())[-1]
    cluster.kubectl("delete", "pod", f"on-{freed}")
    assert domains_after_running(cluster, client, labels, required, SUBBLOCK) == 1
    assert freed in nodes_by_rank(cluster, required)


def test_scattered_gpus_do_not_admit_a_whole_node_pod(cluster, client, labels):
    free = dict(zip(labels, (1, 1, 4, 2), strict=False))
    occupy(cluster, client, {node: 8 - free.get(node, 0) for node in labels})
    whole_node, half_node = create(cluster, job(1, gpus=8), job(1, gpus=4))

    reaches(client, half_node, "SUCCEEDED")
    assert [free[node] for node in nodes_by_rank(cluster, half_node)] == [4]
    assert wait_of(client, whole_node).cause is WaitCause.FULL_NOW
    assert pods_of(cluster, whole_node) == []


def test_a_gang_of_four_with_room_for_three_binds_nothing(cluster, client, labels, up):
    taken = list(labels)[3:]
    occupy(cluster, client, dict.fromkeys(taken, 8))
    [gang] = create(cluster, job(4, preferred=BLOCK))

    assert wait_of(client, gang).refusal.largest_gang == 3
    assert json.loads(cluster.kubectl("get", "job", gang, "-ojson"))["spec"]["suspend"]
    assert pods_of(cluster, gang) == []
    assert [each["wait"]["cause"] for each in up.get("workloads", gang)] == ["FULL_NOW"]

    cluster.kubectl("delete", "pod", f"on-{taken[0]}")
    reaches(client, gang, "SUCCEEDED")
    assert sorted(nodes_by_rank(cluster, gang)) == sorted(list(labels)[:4])
