"""Large requests, and those whose victims overlap, get good answers, for work in proportion to their size."""

from random import Random

import pytest

from moorage.model.fleet import BLOCK
from moorage.model.placement import Cap, Need, RefusalCause, VictimRule, VictimSet
from moorage_placement.core.preemption import victim_model
from moorage_placement.core.preemption.problem import Problem
from moorage_placement.core.preemption.victim_constraints import CapConstraint, NeedPool
from tests.placement.builders import LOW, NOW, ask, grid, pods, running, victims_of


@pytest.fixture
def calls_to(monkeypatch):
    def watch(owner, name):
        calls, real = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
        return calls

    return watch


def one_gpu_jobs(nodes):
    return [
        running(f"j{n:04}", f"n{n // 8}", 1, saved_at_ms=NOW - 1000 * n, charges={"q": 1}) for n in range(nodes * 8)
    ]


def wide_jobs(nodes, **fields):
    """Each has four pods of 2 GPUs, on nodes near each other."""
    rng = Random(1)
    pod_nodes = [f"n{n}" for n in sorted(list(range(nodes)) * 4, key=lambda n: n + rng.gauss(0, 8))]
    return [
        running(
            f"w{n}", " ".join(pod_nodes[n * 4 : n * 4 + 4]), 2, saved_at_ms=NOW - 1000 * rng.randint(0, 3600), **fields
        )
        for n in range(nodes)
    ]


def test_a_large_need_is_not_summed_again_for_each_victim(calls_to):
    jobs, sums, checks = one_gpu_jobs(128), calls_to(NeedPool, "freed"), calls_to(CapConstraint, "holds")
    constraints = {"needs": (Need("q", 600, VictimSet(("low",))),), "caps": (Cap("q", 700, ("low",)),)}
    answer = ask(grid(1, 8, 16), pods(2), beside=jobs, victims=LOW, **constraints)
    assert victims_of(answer) == [job.id for job in jobs[:600]]
    assert len(sums) < 50
    assert sum(len(victims) > 1 for _, victims in checks) < 50


def test_the_first_tier_that_works_is_found_by_bisection(calls_to):
    jobs, tiers_tried = one_gpu_jobs(128), calls_to(Problem, "fleet_without")
    rules = tuple(VictimRule(job.id, tier) for tier, job in enumerate(jobs))
    answer = ask(grid(1, 8, 16), pods(64), beside=jobs, victims=rules)
    assert (victims_of(answer), answer.plan.optimal) == ([job.id for job in jobs[:512]], True)
    assert len(tiers_tried) <= 12


def test_tiers_that_fail_use_up_the_time_limit(calls_to):
    jobs, tiers_tried = [running(f"j{n}", f"n{n}", 5) for n in range(512)], calls_to(Problem, "fleet_without")
    rules = tuple(VictimRule(job.id, tier) for tier, job in enumerate(jobs))
    answer = ask(grid(2, 16, 16), pods(), beside=jobs, victims=rules, defragment=True, time_limit_ms=20)
    assert answer.refusal.cause == RefusalCause.OUT_OF_TIME
    assert len(tiers_tried) < 20


@pytest.mark.parametrize("limit_ms", [100, 60_000])
def test_defragmentation_looks_past_any_number_of_jobs_that_cannot_move(calls_to, limit_ms):
    jobs, solves = [running(f"j{n}", f"n{n}", 5) for n in range(255)], calls_to(victim_model, "solve")
    jobs += [running(name, "n255", 2, saved_at_ms=1) for name in "ab"]
    answer = ask(grid(1, 16, 16), pods(), beside=jobs, victims=LOW, defragment=True, time_limit_ms=limit_ms)
    assert victims_of(answer) == ["a", "b"]
    assert all(len(inputs.scopes) == 1 for inputs, _ in solves)


def test_a_preferred_level_costs_about_what_a_required_one_does():
    def lost(**level):
        plan = ask(grid(3, 16, 16), pods(32, **level), beside=wide_jobs(768), victims=LOW, time_limit_ms=300).plan
        return sum(victim.lost_gpu_seconds for victim in plan.victims)

    assert lost(preferred=BLOCK) <= 1.1 * lost(required=BLOCK)


def test_a_forecast_that_runs_out_of_time_says_so():
    def refusal(jobs):
        fields = {"victims": LOW, "caps": (Cap("q", 65, ("low",)),), "forecast": True, "time_limit_ms": 5}
        return ask(grid(1, 16, 16), pods(64), beside=jobs, **fields).refusal

    unsure = refusal(wide_jobs(256, evictable_at_ms=NOW + 5, charges={"q": 1}))
    assert (unsure.cause, unsure.forecast) == (RefusalCause.FULL_NOW, None)
    assert "The forecast ran out of time" in unsure.message
    assert "forecast" not in refusal(wide_jobs(256, groups=())).message
