"""What a workload that cannot start does to those behind it."""

import pytest

from moorage.model.fleet import GPU
from moorage.model.placement import ExclusionRule
from tests.support.builders import HIGH, WITHIN, flavor, group, job, jobs, local, node, nodes, team
from tests.support.lab import Lab


def long_line(**fields):
    fleet = [node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"})]
    lab = Lab(fleet, flavor("x"), flavor("y"), *team("a", groups=[group(x=99_999, y=99_999)], **fields))
    lab.run(job("running", select={"pool": "x"}))
    lab.asked.clear()
    line = job("never", "1x16"), *jobs(2_000, select={"pool": "x"}), job("small", "1x1", select={"pool": "y"})
    lab.apply(workloads=line)
    return lab


def test_work_that_cannot_run_holds_up_nothing_and_one_shape_is_asked_about_once():
    lab = long_line()
    assert (lab.admitted(), lab.used("a"), lab.free_gpus()) == (["running", "small"], 9, 7)
    assert [each.pod_sets[0].requests[GPU] for each in lab.asked].count(8) == 1
    wait = lab.status("never").wait
    assert (wait.cause.name, lab.why("a2000")) == ("NEVER_FITS", "FULL_NOW")
    assert ExclusionRule.TOO_SMALL in [each.rule for each in wait.refusal.excluded]


def test_in_strict_order_the_last_in_line_waits_and_names_its_blocker():
    lab = long_line(strict_fifo=True)
    wait = lab.status("small").wait
    assert (lab.admitted(), wait.cause.name, wait.workloads) == (["running"], "BEHIND", ("never",))
    lab.cancel("never")
    assert lab.status("small").wait.workloads == ("a1",)


@pytest.fixture(params=["quota", "nodes"])
def blocked(request):
    """One of two nodes' worth is free. The head needs both."""
    nominal, count = (16, 9) if request.param == "quota" else (99, 2)
    lab = Lab(nodes(count), *team("a", nominal, strict_fifo=True), local("other"), *team("b"))
    lab.run(job("running"))
    lab.submit(job("head", "2x8"), job("small", "1x1"))
    assert (lab.admitted(), lab.why("small")) == (["running"], "BEHIND")
    return lab


def test_a_strict_queue_starts_its_work_in_order(blocked):
    assert blocked.order_of_starts() == ["head", "small"]


def test_strict_order_spans_the_local_queues_of_one_cluster_queue_and_no_others(blocked):
    blocked.submit(job("sibling", "1x1", "other"), job("stranger", "1x1", "b"))
    assert blocked.admitted() == ["running", "stranger"]


def test_higher_priority_passes_a_strict_head(blocked):
    blocked.submit(job("urgent", "1x1", priority=HIGH))
    assert blocked.admitted() == ["running", "urgent"]


def test_strict_order_survives_a_restart(blocked):
    blocked.restart()
    assert (blocked.admitted(), blocked.status("small").wait.workloads) == (["running"], ("head",))


@pytest.mark.parametrize(
    "unblock",
    [
        lambda lab: lab.cancel("head"),
        lambda lab: lab.hold("head"),
        lambda lab: lab.submit(job("head", "2x8", priority=-1)),
        lambda lab: lab.apply(*team("a", 16)),
    ],
    ids=["cancelled", "held", "demoted", "no longer strict"],
)
def test_the_line_moves_when_its_head_is_out_of_the_way(blocked, unblock):
    unblock(blocked)
    assert blocked.admitted() == ["running", "small"]


def test_work_that_arrives_together_stops_at_the_first_that_cannot_start():
    lab = Lab(nodes(2), *team("a", strict_fifo=True))
    lab.submit(job("first", "1x4"), job("second", "2x8"), job("third", "1x4"))
    assert lab.admitted() == ["first"]


def test_a_strict_head_may_evict():
    lab = Lab(nodes(1), *team("a", strict_fifo=True, preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    assert lab.admitted() == ["high"]
