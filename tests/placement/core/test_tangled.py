"""Fleets where every node is shared and every job spans nodes."""

from random import Random

from benchmarks import fleets
from moorage.model.placement import FleetChange, GangRequest, ProposeRequest, VictimRule
from moorage_placement.core.replica import Replica


def lost_work(seed, limit_ms):
    change = FleetChange(1, fleets.nodes(160), allocations=tuple(fleets.overlapping_jobs(160, Random(seed))))
    request = GangRequest((fleets.pod_set(24, 8),), time_limit_ms=limit_ms, victims=(VictimRule("batch"),))
    plan = Replica().propose(ProposeRequest(change, (request,), fleets.NOW_MS)).answers[0].plan
    assert plan.optimal or not limit_ms
    return sum(victim.lost_gpu_seconds for victim in plan.victims)


def test_the_default_limit_loses_about_as_little_work_as_the_proved_best():
    quick, best = (sum(lost_work(seed, limit_ms) for seed in range(4)) for limit_ms in (0, 60_000))
    assert best <= quick <= 1.05 * best


def test_a_search_that_is_cut_short_gives_the_same_plan_each_time():
    assert lost_work(0, 0) == lost_work(0, 0)
