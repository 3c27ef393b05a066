"""A replica: its limits, odd requests and changes to the fleet."""

import pytest

from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU, SUBBLOCK, PodSet
from moorage.model.placement import (
    FleetChange,
    GangRequest,
    ProposeRequest,
    RefusalCause,
)
from moorage.model.value import replace
from moorage_placement.core.replica import Replica
from tests.placement.builders import LOW, NOW, answers, ask, grid, node, nodes_of, pods, running

ONE_NODE = GangRequest((pods(),))


def test_odd_objects_each_get_their_own_error_and_stall_nothing():
    nodes = grid(5, 10, 10)
    beside = [running("orphan", "deleted")]
    for index, each in enumerate(nodes):
        beside += [
            running(f"{each.name}-{n}", each.name, 1, groups=("low",) * bool(n or index % 10))
            for n in range(8 - (index == 499))
        ]
    whole_subblock, small = pods(10, required=SUBBLOCK), pods(1, 1)
    gangs = whole_subblock, pods(0), pods(4, slices=[(SUBBLOCK, 0)]), small
    wide, no_pods, no_slice, fitting = answers(nodes, beside, *(GangRequest((each,), victims=LOW) for each in gangs))
    assert wide.refusal.cause == RefusalCause.FULL_NOW
    assert no_pods.refusal.message.startswith("pod_sets[0].count")
    assert no_slice.refusal.message.startswith("pod_sets[0].topology.slices[0].size")
    assert (nodes_of(fitting), fitting.plan.victims) == (["n499"], ())


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        (GangRequest((pods(cpu=10**13),)), "pod_sets[0].requests[cpu]"),
        (GangRequest((PodSet(count=1, requests={"memory": 5 * 10**18}),) * 2), "pod_sets[0].requests[memory]"),
        (GangRequest((pods(gpus=-8),)), f"pod_sets[0].requests[{GPU}]"),
        (GangRequest((pods(1_000_001),)), "pod_sets"),
        (GangRequest((pods(),) * 33), "pod_sets"),
        (GangRequest((pods(),), tuple(f"level{n}" for n in range(17))), "levels"),
        (GangRequest((pods(required="rack"),)), "pod_sets[0].topology"),
        (GangRequest((pods(),), time_limit_ms=60_001), "time_limit_ms"),
    ],
)
def test_a_request_past_a_limit_is_refused_by_name_and_the_next_one_runs(request_, field):
    refused, next_one = answers(grid(1, 1, 1), (), request_, GangRequest((pods(1, 8),)))
    assert (refused.refusal.cause, refused.refusal.message.split(": ")[0]) == (RefusalCause.INVALID, field)
    assert nodes_of(next_one) == ["n0"]


def test_the_largest_quantities_neither_wrap_nor_round():
    most = 2**50
    nodes = [node(f"n{n}", allocatable={"memory": most}) for n in range(3)]
    beside = [
        replace(running(f"job{n}", f"n{n}"), pod_sets=(PodSet(count=1, requests={"memory": n + 1}),)) for n in range(3)
    ]
    assert nodes_of(ask(nodes, PodSet(count=1, requests={"memory": most - 1, "unlisted": 0}), beside=beside)) == ["n0"]
    plan = ask(nodes, PodSet(count=2, requests={"memory": most - 1}), beside=beside, victims=LOW).plan
    assert (len(plan.victims), plan.optimal) == (1, True)


def test_a_refused_change_changes_nothing():
    replica = Replica()
    with pytest.raises(MoorageError):
        replica.apply(FleetChange(1, (node("good"), node("bad", gpus=-1))))
    assert replica.propose(ProposeRequest(FleetChange(1), (ONE_NODE,), NOW)).answers[0].plan is None


def test_nodes_that_come_and_go_leave_running_work_counted():
    replica = Replica()
    replica.apply(
        FleetChange(1, (node("kept"), node("free")), allocations=(running("a", "kept"), running("b", "back")))
    )
    for wave in range(3):
        names = tuple(f"spot{wave}-{n}" for n in range(600))
        replica.apply(FleetChange(2 + 2 * wave, tuple(map(node, names))))
        replica.apply(FleetChange(3 + 2 * wave, removed_nodes=names))
    first, second = replica.propose(ProposeRequest(FleetChange(8, (node("back"),)), (ONE_NODE,) * 2)).answers
    assert (nodes_of(first), second.plan) == (["free"], None)


def test_a_gang_of_130_000_large_pods_is_within_the_limits():
    giant = PodSet(count=130_000, requests={GPU: 8, "memory": 2944 << 30})
    assert ask(grid(1, 1, 1), giant).refusal.cause == RefusalCause.NEVER_FITS
