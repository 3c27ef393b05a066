"""The shortcuts that only a large fleet takes give answers as good as the full search's."""

from random import Random

import pytest

from benchmarks import fleets
from moorage.model.fleet import BLOCK, SUBBLOCK, TopologyRequest
from moorage.model.placement import FleetChange, GangRequest, ProposeRequest, VictimRule
from moorage.model.value import replace
from moorage_placement.core import solver
from moorage_placement.core.fit import pruning
from moorage_placement.core.index import free_gpus
from moorage_placement.core.preemption import capacity_only
from moorage_placement.core.replica import Replica

NODES = fleets.nodes(2_560)
WHOLE_NODES = [fleets.Job(pods, 8, 3_600) for pods in (1, 2, 3, 5, 16)]
TOPOLOGIES = [None, TopologyRequest(BLOCK), TopologyRequest(preferred=SUBBLOCK)]


def plans(allocations, gangs):
    replica = Replica()
    change = FleetChange(1, NODES, allocations=tuple(allocations))
    return [each.plan for each in replica.propose(ProposeRequest(change, tuple(gangs), fleets.NOW_MS)).answers]


@pytest.mark.parametrize("busy", [0, 0.02, 0.5])
def test_gangs_get_the_same_nodes_with_and_without_pruning(busy, monkeypatch):
    rng = Random(1)
    running = [
        each for each in fleets.fill(len(NODES), fleets.job_mixes(None)["made-up jobs"], rng) if rng.random() < busy
    ]
    shapes = (fleets.pod_set(rng.randint(17, 110), rng.choice([2, 8]), each) for each in TOPOLOGIES * 3)
    gangs = [GangRequest((each,), time_limit_ms=60_000) for each in shapes]
    quick = plans(running, gangs)
    monkeypatch.setattr(pruning, "MANY_NODES", 10**9)
    monkeypatch.setattr(free_gpus, "_ONE_BY_ONE", 10**9)
    assert all(quick) and quick == plans(running, gangs)


def test_the_capacity_only_shortcut_finds_victims_as_cheap_as_the_full_search_does(monkeypatch):
    rng = Random(2)
    running = [replace(each, groups=(rng.choice("ab"),)) for each in fleets.fill(len(NODES), WHOLE_NODES, rng)]
    rules = (VictimRule("a", 1), VictimRule("b", 2))
    gangs = [GangRequest((fleets.pod_set(pods, 8),), victims=rules) for pods in (1, 7, 90, 1_800)]

    def harms():
        found = [plans(running, [gang])[0] for gang in gangs]
        assert all(each.optimal for each in found)
        return [(max(v.tier for v in each.victims), sum(v.lost_gpu_seconds for v in each.victims)) for each in found]

    with monkeypatch.context() as patch:
        patch.delattr(solver, "cheapest")
        by_shortcut = harms()
    monkeypatch.setattr(capacity_only, "MANY_NODES", 10**9)
    assert by_shortcut == harms()
    assert [tier for tier, _ in by_shortcut] == [1, 1, 1, 2]


def test_the_capacity_only_shortcut_passes_over_a_leaving_victim_whose_nodes_are_claimed(monkeypatch):
    leaving, *running = fleets.fill(len(NODES), [fleets.Job(1, 8, 3_600)], Random(3))
    claim = replace(leaving, id="claim", groups=())
    monkeypatch.delattr(solver, "cheapest")
    gang = GangRequest((fleets.pod_set(1, 8),), victims=(VictimRule("batch"),))
    (plan,) = plans([replace(leaving, leaving=True), claim, *running], [gang])
    (victim,) = plan.victims
    newest_ms = max(each.saved_at_ms for each in running)
    assert (plan.optimal, victim.lost_gpu_seconds) == (True, 8 * (300 + (fleets.NOW_MS - newest_ms) // 1000))
