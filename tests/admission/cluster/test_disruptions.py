"""Disruption budgets bound every choice of victims, and an eviction that one refuses is taken back."""

import pytest

from moorage.model.admission import DisruptionBudget, SyncRequest
from moorage.model.config import Drain, Terms
from moorage_admission.core.scheduler import Link
from tests.support.budget_builders import HOUR, budgeted, fleet, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, job, jobs, node, nodes, team
from tests.support.lab import Lab

WEB = "default/web"


def allow(lab, pods, **fields):
    return lab.sync(disruption_budgets=(DisruptionBudget(WEB, pods),), **fields)


def replicas_under_a_budget(allowed, count=2, **queue):
    lab = Lab([], *team("a", preemption=WITHIN, **queue))
    allow(lab, allowed, nodes=tuple(nodes(count)), complete=True)
    lab.run(*(job(f"web{number}", disruption_budgets={WEB: 1}) for number in range(count)))
    return lab


def test_a_gang_that_needs_more_victims_than_allowed_evicts_none_and_names_the_budget():
    lab = replicas_under_a_budget(1)
    lab.submit(job("big", "2x8", priority=HIGH))
    assert lab.victims() == []
    assert WEB in lab.status("big").wait.message
    assert WEB in lab.explain("big").advice[0]
    lab.submit(job("small", priority=HIGH))
    assert len(lab.victims()) == 1


def test_a_budget_is_named_when_the_victims_are_wanted_for_their_quota():
    lab = replicas_under_a_budget(0, nominal=16)
    lab.sync(nodes=(node("spare"),))
    lab.submit(job("urgent", priority=HIGH))
    assert lab.victims() == []
    assert WEB in lab.status("urgent").wait.message


def test_pods_that_are_leaving_count_against_the_budget():
    lab = replicas_under_a_budget(1)
    lab.submit(job("first", priority=HIGH), job("second", priority=HIGH))
    assert (len(lab.victims()), lab.state_of("second")) == (1, "PENDING")


def test_a_looser_budget_wakes_those_that_it_kept_waiting():
    lab = replicas_under_a_budget(1)
    lab.submit(job("big", "2x8", priority=HIGH))
    allow(lab, 2)
    assert lab.victims() == ["web0", "web1"]


def test_work_outside_the_budget_is_taken_instead_even_at_a_higher_priority():
    lab = replicas_under_a_budget(0)
    lab.sync(nodes=(node("n3"),))
    lab.run(job("batch", priority=1))
    lab.submit(job("urgent", priority=HIGH))
    assert lab.victims() == ["batch"]


def test_a_budget_that_tightens_while_placement_thinks_voids_the_plan():
    lab = replicas_under_a_budget(1)
    lab.step(SyncRequest("kubernetes", workloads=(job("urgent", priority=HIGH),)))
    while not lab.answers[0].answers[0].plan:
        lab.step(lab.answers.pop())
    allow(lab, 0)
    assert (lab.victims(), lab.state_of("urgent")) == ([], "PENDING")


@pytest.mark.parametrize("how", ["restart", "new stream", "removal", "bad value"])
def test_a_budget_that_is_not_known_allows_nothing(how):
    lab = replicas_under_a_budget(2)
    if how == "restart":
        lab.restart()
    elif how == "new stream":
        lab.send(Link.ADAPTER_RESET)
    elif how == "removal":
        lab.sync(removed_disruption_budgets=(WEB,))
    else:
        assert [each.subject for each in allow(lab, -1).problems] == [WEB]
    lab.sync(nodes=tuple(nodes(2)), workloads=(job("urgent", priority=HIGH),), complete=True)
    assert lab.victims() == []
    allow(lab, 1)
    assert len(lab.victims()) == 1


def test_a_dry_run_keeps_to_the_budgets():
    lab = replicas_under_a_budget(1)
    stops = [
        sum(bool(each.stop) for each in lab.dry_run(workloads=(job("urgent", size, priority=HIGH, source=""),)))
        for size in ("1x8", "2x8")
    ]
    assert stops == [1, 0]


def test_once_protection_is_over_a_budget_only_delays_a_stop_and_its_owner_is_told():
    lab = Lab([], fleet(min_runtime_s=HOUR), budgeted("a", 1), budgeted("b", 1))
    allow(lab, 0, nodes=tuple(nodes(1)), complete=True)
    lab.run(work("a1", source="runner", disruption_budgets={WEB: 1}))
    lab.submit(work("b1"))
    lab.wait(1.1 * HOUR)
    stop = lab.status("a1").stop
    assert (lab.victims(), stop.force_at_ms - stop.at_ms) == (["a1"], HOUR * 1000)
    lab.see("SPARED", "a1")
    assert (lab.victims(), lab.state_of("b1"), lab.events("a1")[-1]) == (["a1"], "CLAIMED", "DELAYED")


def test_a_budget_shields_no_borrowed_quota_and_all_of_a_queues_own():
    lab = Lab([], *team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 8, cohort="c", preemption=WITHIN))
    allow(lab, 0, nodes=tuple(nodes(2)), complete=True)
    lab.run(*jobs(2, "b", disruption_budgets={WEB: 1}))
    lab.submit(job("owner"))
    [victim] = lab.victims()
    assert lab.status(victim).stop.force_at_ms == lab.now_ms + HOUR * 1000
    lab.obey()
    lab.submit(job("urgent", queue="b", priority=HIGH))
    assert (lab.victims(), WEB in lab.status("urgent").wait.message) == ([], True)


def test_one_shielded_pod_of_a_team_with_no_budget_keeps_no_gang_from_the_fleet():
    lab = Lab([], fleet(), budgeted("a", 1), budgeted("n"))
    allow(lab, 0, nodes=tuple(nodes(8)), complete=True)
    lab.run(work("n1", "1x1", source="runner", disruption_budgets={WEB: 1}))
    lab.submit(work("a-all", "8x8"))
    lab.see("SPARED", "n1")
    lab.wait(HOUR)
    assert (lab.status("n1").stop.force_at_ms, lab.status("n1").stop.stuck) == (lab.now_ms, False)
    lab.see("STOPPED", "n1")
    assert lab.admitted() == ["a-all"]


@pytest.fixture
def spared():
    lab = replicas_under_a_budget(1, count=1)
    lab.submit(job("urgent", priority=HIGH))
    lab.see("SPARED", "web0")
    return lab


def test_a_spared_victim_runs_on_as_if_it_had_never_been_chosen(spared):
    status = spared.status("web0")
    assert (status.state.name, status.attempt, status.stop, status.preemptions) == ("RUNNING", 1, None, 0)
    assert (spared.state_of("urgent"), spared.used("a"), spared.events("web0")[-1]) == ("PENDING", 8, "SPARED")


def test_a_spared_victim_is_left_alone_for_a_minute(spared):
    asked = spared.placements
    spared.wait(59)
    assert (spared.victims(), spared.placements) == ([], asked)
    spared.wait(1)
    assert spared.victims() == ["web0"]


def test_a_spared_victim_is_chosen_again_as_soon_as_its_budget_allows_more(spared):
    allow(spared, 0)
    spared.wait(5)
    assert spared.victims() == []
    allow(spared, 1)
    assert spared.victims() == ["web0"]


def test_the_preemptor_takes_another_victim_at_once():
    lab = replicas_under_a_budget(1)
    lab.submit(job("urgent", priority=HIGH))
    [first] = lab.victims()
    lab.see("SPARED", first)
    assert lab.victims() == sorted({"web0", "web1"} - {first})


def test_fellow_victims_that_still_have_notice_run_on_too():
    lab = replicas_under_a_budget(2, terms=Terms(notice_ms=60_000))
    lab.submit(job("big", "2x8", priority=HIGH))
    lab.see("SPARED", "web0")
    assert (lab.named("RUNNING"), lab.evictions()) == (["web0", "web1"], {})


def test_a_victim_that_was_held_meanwhile_still_stops():
    lab = replicas_under_a_budget(1, count=1)
    lab.submit(job("urgent", priority=HIGH))
    lab.hold("web0")
    lab.see("SPARED", "web0")
    assert (lab.state_of("web0"), lab.status("web0").stop.cause.name) == ("STOPPING", "HELD")


def test_any_other_stop_stays_in_force_and_is_not_stuck_while_a_budget_refuses_it():
    lab = replicas_under_a_budget(0, count=1)
    lab.hold("web0")
    for _ in range(3):
        lab.wait(600)
        lab.see("SPARED", "web0")
    assert (lab.state_of("web0"), "STUCK" in lab.events("web0"), lab.used("a")) == ("STOPPING", False, 8)
    lab.wait(900)
    assert lab.status("web0").stop.stuck


def test_a_gang_that_never_starts_cannot_keep_its_nodes_behind_a_budget():
    lab = Lab([], *team("a"))
    allow(lab, 0, nodes=tuple(nodes(1)), complete=True)
    lab.submit(job("web", disruption_budgets={WEB: 1}))
    lab.wait(HOUR)
    stop = lab.status("web").stop
    assert (stop.cause.name, stop.force_at_ms - stop.at_ms) == ("NOT_READY", HOUR * 1000)


def test_a_run_whose_stop_is_vetoed_gives_its_queue_no_right_to_reclaim_more():
    lab = Lab([], *team("a", 8, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"), *team("i", 8, cohort="c"))
    allow(lab, 0, nodes=tuple(nodes(2)), complete=True)
    lab.run(job("web", disruption_budgets={WEB: 1}), job("b1", queue="b"))
    lab.apply(Drain("node", tuple(lab.nodes_of("web"))))
    lab.see("SPARED", "web")
    lab.submit(job("a2"))
    assert lab.status("b1").stop is None
