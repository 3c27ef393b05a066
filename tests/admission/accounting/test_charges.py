"""Work is charged once, and its charge ends with it however it ends."""

import pytest

from moorage.model.admission import Observation, ObservationKind, ReportRequest, SubmitRequest, SyncRequest
from moorage.model.fleet import GPU, Node, PodSet
from moorage.model.value import replace
from moorage_admission.core.scheduler import Link
from tests.support.builders import HIGH, WITHIN, job, nodes, settings, team
from tests.support.lab import Lab

W, X = job("w", "2x8", submitter="ada"), job("x", "2x8", submitter="ada")


def relist(lab, fleet, *workloads):
    lab.send(Link.ADAPTER_RESET)
    assert lab.send(SyncRequest("runner", nodes=tuple(fleet), workloads=workloads, complete=True)).problems == ()


def deleted_while_it_is_placed(lab):
    lab.step(SubmitRequest(workloads=(W, X)))
    lab.send(ReportRequest(observations=(Observation("w", kind=ObservationKind.DELETED),)))


def deleted_before_its_pods_are_bound(lab):
    lab.submit(W, X)
    lab.see("DELETED", "w")


def evicted_while_its_pods_are_recreated(lab):
    lab.run(W)
    lab.submit(X)
    lab.see("SHORT", "w")
    lab.submit(replace(X, priority=HIGH))
    lab.see("STARTED", "w", attempt=1)
    lab.see("STOPPED", "w", attempt=1)


def never_given_pods(lab):
    lab.submit(W, X)
    lab.wait(300)
    lab.obey()


def deleted_in_an_outage(lab):
    relist(lab, nodes(2), W, X)
    lab.see("STARTED", "w")
    lab.down_for(100)
    relist(lab, nodes(2), X)


@pytest.mark.parametrize(
    "ending",
    [
        deleted_while_it_is_placed,
        deleted_before_its_pods_are_bound,
        evicted_while_its_pods_are_recreated,
        never_given_pods,
        deleted_in_an_outage,
    ],
)
def test_a_charge_does_not_outlive_the_work(ending):
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=WITHIN), settings(start_timeout_ms=300_000))
    ending(lab)
    assert (lab.admitted(), sorted(lab.nodes_of("x"))) == (["x"], ["n1", "n2"])
    assert (lab.used("a"), lab.open_intervals()) == (16, ["x"])
    lab.cancel("w")
    lab.finish("x")
    assert (lab.used("a", "LocalQueue/default"), lab.used("a"), lab.used("c", "Cohort")) == (0, 0, 0)
    assert (lab.open_intervals(), lab.free_gpus()) == ([], 16)


def test_a_workload_counts_once_however_often_it_is_seen():
    fleet = [Node(each.name, each.labels, allocatable=each.allocatable | {"memory": 2**40}) for each in nodes(2)]
    w = replace(job("w"), pod_sets=(PodSet("main", 2, {GPU: 4, "cpu": 4_000, "memory": 2**30}),))
    lab = Lab(fleet, *team("a", 16))
    for sighting in [
        lambda: lab.send(SubmitRequest("r1", (w,))),
        lambda: lab.send(SubmitRequest("r1", (w,))),
        lambda: lab.submit(w),
        lambda: lab.see("STARTED", "w", attempt=1),
        lambda: lab.see("STARTED", "w", attempt=1),
        lambda: relist(lab, fleet, w),
        lambda: lab.see("STARTED", "w", attempt=1),
    ]:
        sighting()
        lab.wait(1)
        assert (list(lab.state.workloads), lab.used("a"), lab.free_gpus()) == (["w"], 8, 8)
    relist(lab, fleet, w, job("x"))
    assert (lab.admitted(), len(set(lab.nodes_of("w"))), lab.gpu_seconds("w")) == (["w", "x"], 1, 56)


def test_quota_that_finished_pods_give_back_can_be_borrowed():
    lab = Lab(nodes(4), *team("a", 16, cohort="c"), *team("b", 0, cohort="c"))
    lab.run(job("gang", "2x8"))
    lab.submit(job("borrower", queue="b"))
    lab.see("RANKS_FINISHED", "gang", ranks=(0,))
    assert (lab.admitted(), lab.used("a"), lab.used("c", "Cohort")) == (["borrower", "gang"], 8, 16)
