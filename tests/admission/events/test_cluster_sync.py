import pytest

from moorage.model.admission import SyncRequest
from moorage.model.config import Config
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU
from moorage_admission.core.scheduler import Link
from tests.support.builders import job, node, team
from tests.support.lab import Lab


def sync(lab, *config, **fields):
    return lab.send(SyncRequest("kubernetes", Config.of(config), **fields))


def test_after_a_restart_nothing_is_decided_until_the_view_is_complete():
    lab = Lab([])
    sync(lab, nodes=(node("n1", unmanaged={GPU: 1}),), workloads=(job("one"),), complete=True)
    lab.restart()
    assert (lab.state.fleet.nodes["n1"].unmanaged, lab.why("one")) == ({}, "STALLED")
    sync(lab, nodes=(node("n1"),), workloads=(job("one"),))
    assert lab.admitted() == []
    sync(lab, complete=True)
    assert lab.admitted() == ["one"]


def test_what_left_the_cluster_between_two_streams_is_removed():
    lab = Lab([])
    sync(lab, *team("b"), nodes=(node("n1"), node("n2")), workloads=(job("gone"), job("kept")), complete=True)
    lab.send(Link.ADAPTER_RESET)
    sync(lab, nodes=(node("n2"),), workloads=(job("kept"),), complete=True)
    assert (lab.named("CANCELLED"), lab.admitted(), list(lab.state.fleet.nodes)) == (["gone"], ["kept"], ["n2"])
    assert list(lab.state.tree) == ["ClusterQueue/a", "LocalQueue/default/a"]
    assert [each.uid for each in lab.stored.intervals.values() if each.estimated] == ["gone"]


def test_one_bad_object_is_reported_and_stalls_nothing():
    lab = Lab([])
    workloads = (job("empty", "0x8"), job("typo", required="rack"), job("good"))
    response = sync(lab, *team("b", -1), nodes=(node("n1"), node("n2", gpus=-8)), workloads=workloads, complete=True)
    assert [problem.subject for problem in response.problems] == ["ClusterQueue/b", "n2", "empty"]
    assert (lab.admitted(), lab.why("typo")) == (["good"], "MISCONFIGURED")


def test_what_the_cluster_owns_cannot_be_changed_behind_its_back():
    lab = Lab([])
    sync(lab, *team("b", 8), complete=True)
    for change in lambda: lab.apply(*team("b", 80)), lambda: lab.apply(nodes=[node("n1")]):
        with pytest.raises(MoorageError) as refused:
            change()
        assert refused.value.reason == "OWNED_BY_SOURCE"
