"""Batches of evictions and of funded starts decide what one question at a time decides, in fewer round trips."""

from random import Random

import pytest

from moorage.model.admission import Observation, ObservationKind, ReportRequest, SubmitRequest
from moorage.model.config import Route, RouteRule
from moorage.model.placement import ProposeResponse
from moorage_admission.core.policy import queue_order
from moorage_admission.core.policy.budget import starts
from moorage_admission.core.state.verify import verify
from moorage_placement.core.preemption import capacity_only
from tests.support.budget_builders import budgeted, fleet, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, job, jobs, nodes, team
from tests.support.lab import Lab


def round_trips_for(lab, specs):
    lab.step(SubmitRequest(workloads=tuple(specs)))
    trips = 0
    while lab.answers:
        lab.step(lab.answers.pop())
        trips += 1
    verify(lab.state)
    return trips


def decisions(lab):
    history = ((each.uid, each.event, each.related) for each in lab.stored.history)
    return list(history), {uid: each.status.assignments for uid, each in lab.state.workloads.items()}


def full_fleet(rng, config, sizes=("1x8",)):
    lab = Lab(nodes(40), *config)
    for number in range(60):
        lab.submit(job(f"low{number}", rng.choice(sizes), priority=rng.randrange(2)))
        lab.obey()
        lab.wait(rng.randrange(1, 30))
    return lab


CONFIGS = {
    "by priority": (team("a", 320, preemption=WITHIN), "a"),
    "by reclaim": ([*team("a", 160, cohort="c"), *team("b", 160, cohort="c", preemption=RECLAIM)], "b"),
}


@pytest.mark.parametrize("sizes", [("1x8",), ("1x8", "1x8", "1x8", "1x4", "2x8")])
@pytest.mark.parametrize("many_nodes", [1, 1_000], ids=["by capacity", "by the full search"])
@pytest.mark.parametrize("rights", CONFIGS)
def test_a_burst_of_lone_pods_evicts_the_same_in_batches(monkeypatch, rights, many_nodes, sizes):
    def burst():
        lab = full_fleet(Random(1), CONFIGS[rights][0], sizes)
        return round_trips_for(lab, jobs(30, CONFIGS[rights][1], prefix="pod", priority=HIGH)), decisions(lab)

    monkeypatch.setattr(capacity_only, "MANY_NODES", many_nodes)
    trips, decided = burst()
    monkeypatch.setattr(queue_order, "_SWAP_GROWTH", 0)
    trips_alone, decided_alone = burst()
    assert decided == decided_alone
    assert trips <= trips_alone / (2 if len(sizes) == 1 else 1)


def test_answers_in_parts_evict_nobody_for_a_pod_that_has_gone_meanwhile():
    lab = full_fleet(Random(1), team("a", 320, preemption=WITHIN))
    lab.step(SubmitRequest(workloads=tuple(jobs(20, prefix="pod", priority=HIGH))))
    while len(lab.answers[-1].answers) < 8:
        lab.step(lab.answers.pop())
    answers = lab.answers.pop().answers
    lab.step(ProposeResponse(answers=answers[:3], more=True))
    assert not lab.answers
    lab.step(ReportRequest(observations=(Observation("pod7", kind=ObservationKind.DELETED),)))
    lab.step(ProposeResponse(answers=answers[3:]))
    lab.settle()
    assert len(lab.named("CLAIMED")) == len(lab.named("STOPPING")) == 19


def test_a_claim_waits_for_its_own_victim_alone_even_after_a_restart():
    lab = Lab(nodes(3), *team("a", 24, preemption=WITHIN))
    lab.run(*jobs(3))
    lab.submit(job("first", priority=HIGH))
    lab.restart()
    lab.submit(job("second", priority=HIGH))
    [victim] = lab.status("second").wait.workloads
    lab.see("STOPPED", victim)
    assert (lab.state_of("first"), lab.state_of("second")) == ("CLAIMED", "ADMITTED")


def test_work_that_takes_a_claims_quota_waits_for_the_run_that_still_uses_it():
    lab = Lab([*nodes(1, labels={"rack": "1"}), *nodes(1, "m", labels={"rack": "2"})], *team("a", 8, preemption=WITHIN))
    lab.run(job("low", select={"rack": "1"}))
    lab.submit(job("middle", priority=1, select={"rack": "1"}))
    lab.submit(job("high", priority=HIGH, select={"rack": "2"}))
    assert (lab.state_of("high"), lab.status("high").wait.workloads) == ("CLAIMED", ("low",))


def test_a_victims_quota_stays_taken_once_its_claim_is_cancelled():
    lab = Lab(nodes(2), *team("a", 8, preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    lab.cancel("high")
    lab.submit(job("next"))
    assert lab.state_of("next") != "ADMITTED"


@pytest.mark.parametrize("seed", range(4))
def test_funded_starts_are_the_same_in_batches(monkeypatch, seed):
    def filled():
        rng = Random(seed)
        departments = [budgeted(f"d{n}", rng.randint(1, 4)) for n in range(3)]
        leaves = [budgeted(f"q{n}", rng.randint(1, 4), parent=f"d{n % 3}") for n in range(120 if seed % 2 else 9)]
        lab = Lab(nodes(60), fleet(reserve_gpus=8 * (seed // 2)), *departments, *leaves)
        sizes = ("1x1", "1x1", "1x2", "1x8", "2x4")
        specs = [work(f"w{n}", rng.choice(sizes), f"q{rng.randrange(len(leaves))}") for n in range(200)]
        return round_trips_for(lab, specs), decisions(lab)

    trips, decided = filled()
    monkeypatch.setattr(starts, "MAX_BATCH", 1)
    trips_alone, decided_alone = filled()
    assert decided == decided_alone
    assert trips < trips_alone - 100


def test_a_batch_evicts_no_more_once_room_has_come_free():
    lab = Lab(nodes(40), *team("a", preemption=WITHIN))
    lab.run(job("large", "20x8", priority=HIGH), *jobs(20))
    lab.step(SubmitRequest(workloads=tuple(jobs(20, prefix="pod", priority=HIGH))))
    while len(lab.answers[-1].answers) < 8:
        lab.step(lab.answers.pop())
    lab.step(ReportRequest(observations=(Observation("large", kind=ObservationKind.SUCCEEDED),)))
    lab.settle()
    assert len(lab.victims()) == 2


def test_work_that_takes_a_claims_node_and_has_quota_does_not_wait_for_the_claims_victim_elsewhere():
    lab = Lab([*nodes(1, labels={"rack": "1"}), *nodes(1, "m", labels={"rack": "2"})], *team("a", preemption=WITHIN))
    lab.run(job("low", select={"rack": "1"}))
    lab.submit(job("middle", "2x8", priority=1))
    lab.submit(job("high", priority=HIGH, select={"rack": "2"}))
    assert lab.state_of("high") == "ADMITTED"


def test_a_reclaimed_run_still_frees_its_own_queues_quota_for_work_there():
    borrower = team("b", 0, cohort="c", limits={"borrowing_limit": 16}, preemption=WITHIN)
    fleet = [*nodes(1, labels={"rack": "1"}), *nodes(2, "m", labels={"rack": "2"})]
    lab = Lab(fleet, *team("a", 24, cohort="c", preemption=RECLAIM), *borrower)
    lab.run(job("v", queue="b", select={"rack": "1"}), job("w", queue="b", select={"rack": "2"}))
    lab.submit(job("owner", select={"rack": "1"}))
    lab.submit(job("high", queue="b", priority=HIGH))
    assert (lab.victims(), lab.state_of("high")) == (["v"], "CLAIMED")


def test_a_route_over_two_budgets_with_equal_scores_starts_each_workload_once():
    route = Route("r", rules=(RouteRule(queues=("Queue/a", "Queue/b")),))
    lab = Lab(nodes(6), fleet(), budgeted("a", 1), budgeted("b", 1), route)
    lab.submit(*jobs(6, "", prefix="w", route="r"))
    assert (len(lab.admitted()), lab.free_gpus()) == (6, 0)
