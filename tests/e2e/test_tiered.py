"""Each lane of examples/tiered, through `moorage up`. With no adapter, work holds its nodes until it is ended."""

import pytest

from moorage.client import Client
from moorage.model.fleet import GPU, PodSet
from moorage.model.workload import StopCause, WaitCause, WorkloadSpec
from moorage.model.workload import WorkloadState as State
from tests.support.commands import ROOT, eventually, moorage_up, succeed

pytestmark = pytest.mark.slow

TIERED = ROOT / "examples" / "tiered"
SAFE = {"preemptible": "false"}


class Lab:
    def __init__(self, client, address):
        self.client = client
        self.address = address

    def submit(self, pods=1, team="vision", **labels):
        """Pods of 8 GPUs. Returns once admission has started the workload or said why it waits."""
        spec = WorkloadSpec(
            name=f"job-{len(self.client.workloads())}",
            namespace=team,
            route="gpu",
            labels={f"moorage.dev/{key}": value for key, value in labels.items()},
            pod_sets=(PodSet(count=pods, requests={GPU: 8}),),
        )
        [uid] = self.client.apply(workloads=[spec]).uids
        eventually(lambda: self.place(uid) or self.waits(uid) or self.waits(uid, WaitCause.NEVER_FITS))
        return uid

    def status(self, uid):
        return self.client.workload(uid).status

    def waits(self, uid, cause=WaitCause.OVER_QUOTA):
        status = self.status(uid)
        return status.state is State.PENDING and status.wait and status.wait.cause is cause

    def place(self, uid):
        """Its queue and the kind of machine that it is on, or None if it is not running."""
        status = self.status(uid)
        if status.state is not State.ADMITTED:
            return None
        [pool] = {node.rpartition("-")[0] for node in status.assignments[0].nodes}
        assert status.assignments[0].flavors[GPU] == pool
        return status.queue, pool

    def evicted(self, uids):
        return [uid for uid in uids if self.status(uid).preemptions]


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    with moorage_up(folder, "--data", folder) as running:
        succeed("apply", "-f", TIERED / "queues", "-f", TIERED / "nodes.csv", "--server", running.grpc)
        yield running


@pytest.fixture
def lab(up):
    with Client(up.grpc) as client:
        yield Lab(client, up.grpc)
        for workload in client.workloads():
            if not workload.status.state.finished:
                client.cancel(workload.spec.uid)


def test_each_example_workload_starts_in_its_lane(lab):
    succeed("apply", "-f", TIERED / "workloads", "--server", lab.address)
    eventually(lambda: len(lab.client.workloads(states=[State.ADMITTED])) == 7)
    assert {each.spec.name: each.status.queue for each in lab.client.workloads(states=[State.ADMITTED])} == {
        "debug": "Queue/preemptible-high",
        "transcribe": "LocalQueue/speech/guaranteed",
        "transcribe-staging": "Queue/preemptible-normal",
        "finetune": "LocalQueue/vision/guaranteed",
        "pretrain": "Queue/shared-multi",
        "sweep": "Queue/preemptible-low",
        "ablation": "Queue/best-effort",
    }


def test_a_teams_guarantee_is_its_own_and_is_never_evicted(lab):
    ours = [lab.submit(priority="low", **SAFE) for _ in range(2)]
    rivals = [lab.submit(team="speech", priority="high", **SAFE) for _ in range(5)]
    rivals += [lab.submit(priority="high") for _ in range(9)]
    assert lab.waits(rivals[4])
    assert lab.waits(rivals[-1])
    assert [lab.place(uid) for uid in ours] == [("LocalQueue/vision/guaranteed", "reserved")] * 2
    assert lab.place(rivals[0]) == ("LocalQueue/speech/guaranteed", "reserved")
    assert lab.evicted(ours) == []


def test_single_node_work_overflows_into_its_shared_pool(lab):
    jobs = [lab.submit(**SAFE) for _ in range(5)]
    assert [lab.place(uid) for uid in jobs[2:]] == [("Queue/shared-single", "reserved")] * 2 + [None]
    lab.client.cancel(jobs[2])
    assert eventually(lambda: lab.place(jobs[4])) == ("Queue/shared-single", "reserved")


def test_multi_node_work_overflows_into_its_shared_pool(lab):
    own, shared, late = lab.submit(2, **SAFE), lab.submit(4, **SAFE), lab.submit(2, **SAFE)
    assert lab.place(own) == ("LocalQueue/vision/guaranteed", "reserved")
    assert lab.place(shared) == ("Queue/shared-multi", "reserved")
    assert lab.waits(late)


def test_a_namespace_with_no_guarantee_uses_the_shared_pools(lab):
    assert lab.place(lab.submit(team="visitors", **SAFE)) == ("Queue/shared-single", "reserved")


def test_preemptible_work_borrows_idle_guaranteed_gpus_and_gives_them_back(lab):
    guests = [lab.submit(priority="high") for _ in range(14)]
    assert [lab.place(uid)[1] for uid in guests] == ["reserved"] * 10 + ["spot"] * 4
    owner = lab.submit(2, team="speech", spend="high", **SAFE)
    assert eventually(lambda: lab.place(owner)) == ("LocalQueue/speech/guaranteed", "reserved")
    victims = lab.evicted(guests)
    assert [(lab.status(uid).stop.cause, lab.status(uid).stop.by) for uid in victims] == [
        (StopCause.PREEMPTED, owner)
    ] * 2
    lab.client.cancel(owner)
    eventually(lambda: all(lab.place(uid) for uid in victims))


def test_the_preemptible_pool_is_split_by_priority(lab):
    normal = [lab.submit() for _ in range(13)]
    low = lab.submit(priority="low")
    assert (lab.place(low)[0], lab.place(normal[0])[0]) == ("Queue/preemptible-low", "Queue/preemptible-normal")
    high = lab.submit(priority="high")
    assert eventually(lambda: lab.place(high))[0] == "Queue/preemptible-high"
    assert lab.evicted([low, *normal]) == [low]
    assert lab.waits(lab.submit())


def test_best_effort_takes_what_is_idle_and_gives_way_whole_to_anyone(lab):
    wide, narrow = lab.submit(10, priority="high"), lab.submit(4, priority="high")
    assert [lab.place(uid) for uid in (wide, narrow)] == [("Queue/best-effort", pool) for pool in ("reserved", "spot")]
    assert lab.waits(lab.submit(11, priority="high"), WaitCause.NEVER_FITS)
    least = lab.submit(priority="low")
    assert eventually(lambda: lab.place(least)) == ("Queue/preemptible-low", "spot")
    assert lab.evicted([wide, narrow]) == [narrow]
    owner = lab.submit(**SAFE)
    assert eventually(lambda: lab.place(owner)) == ("LocalQueue/vision/guaranteed", "reserved")
    assert (lab.place(wide), lab.status(wide).stop.by) == (None, owner)


def test_on_demand_is_for_high_spend_when_all_else_is_full(lab):
    first = [lab.submit(spend="high", **SAFE) for _ in range(4)]
    assert [lab.place(uid)[1] for uid in first] == ["reserved"] * 4
    thrifty, lavish = lab.submit(spend="low", **SAFE), lab.submit(spend="high", **SAFE)
    assert lab.place(lavish) == ("Queue/on-demand", "flex-start")
    assert lab.waits(thrifty)
