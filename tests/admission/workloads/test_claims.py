"""From an eviction until the preemptor starts, the freed nodes and quota are its own."""

import pytest

from moorage.model.admission import SubmitRequest
from moorage.model.fleet import HOSTNAME
from tests.support.builders import HIGH, RECLAIM, WITHIN, job, node, nodes, settings, team
from tests.support.lab import Lab


@pytest.fixture
def half_freed():
    """At 40 s, the victim on n1 has left and the one on n2 has not."""
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"))
    lab.run(job("v1", queue="b", select={HOSTNAME: "n1"}), job("v2", queue="b"))
    lab.submit(job("p", "2x8"))
    lab.wait(10)
    lab.see("STOPPED", "v1")
    lab.wait(5)
    lab.submit(job("s", "1x1", "b"))
    lab.wait(15)
    assert lab.admitted() == []
    lab.restart()
    lab.wait(10)
    return lab


def test_freed_nodes_wait_for_the_preemptor_across_a_restart(half_freed):
    lab = half_freed
    lab.wait(20)
    wait = lab.status("p").wait
    assert (lab.admitted(), lab.state_of("p")) == ([], "CLAIMED")
    assert (wait.cause.name, "v2" in wait.workloads) == ("VICTIMS_LEAVING", True)
    lab.see("STOPPED", "v2")
    assert (lab.admitted(), sorted(lab.nodes_of("p")), lab.evictions()) == (["p"], ["n1", "n2"], {"v1": 1, "v2": 1})
    assert (lab.status("v1").attempt, lab.status("s").attempt) == (1, 0)


def test_the_preemptor_is_charged_from_its_start_and_victims_until_they_are_gone(half_freed):
    lab = half_freed
    lab.wait(20)
    lab.see("STOPPED", "v2")
    lab.wait(1)
    assert [lab.gpu_seconds(uid) for uid in ("v1", "v2", "p")] == [80, 480, 16]


@pytest.mark.parametrize(
    "give_up", [Lab.cancel, Lab.hold, lambda lab, uid: lab.see("DELETED", uid)], ids=["cancelled", "held", "deleted"]
)
def test_a_claim_that_is_given_up_frees_its_nodes_at_once(half_freed, give_up):
    lab = half_freed
    give_up(lab, "p")
    assert (lab.admitted(), lab.nodes_of("v1"), lab.state_of("v2")) == (["v1"], ["n1"], "STOPPING")
    assert (lab.used("a"), lab.gpu_seconds("p")) == (0, 0)


def test_claimed_nodes_are_closed_to_queues_of_other_trees(half_freed):
    half_freed.apply(*team("stranger"), workloads=(job("x", "1x1", "stranger", priority=99),))
    assert half_freed.admitted() == []


def test_claimed_quota_is_closed_to_borrowers_that_have_other_nodes(half_freed):
    half_freed.apply(nodes=[node("n3")])
    assert (half_freed.used("b"), half_freed.state_of("s")) == (8, "PENDING")


@pytest.mark.parametrize("end", ["SUCCEEDED", "FAILED", "DELETED"])
def test_a_victim_that_ends_by_itself_makes_way_too(half_freed, end):
    half_freed.see(end, "v2")
    assert (half_freed.admitted(), half_freed.status("v2").state.finished) == (["p"], True)


def test_a_preemptor_is_not_started_on_a_claimed_node_that_has_gone(half_freed):
    lab = half_freed
    lab.apply(nodes=[node("n3")], removed_nodes=("n1",))
    lab.see("STOPPED", "v2")
    assert (lab.admitted(), sorted(lab.nodes_of("p"))) == (["p"], ["n2", "n3"])


def test_a_preemptor_is_not_started_on_a_claimed_node_that_was_cordoned(half_freed):
    lab = half_freed
    lab.apply(nodes=[node("n1", cordoned=True)])
    lab.see("STOPPED", "v2")
    assert lab.state_of("p") == "PENDING"


def test_a_victim_that_never_leaves_keeps_its_node_and_its_quota_until_that_node_is_out_of_reach():
    lab = Lab(nodes(1), *team("a", 8, preemption=WITHIN), settings(stop_timeout_ms=100_000))
    lab.run(job("victim"))
    lab.submit(job("high", priority=HIGH))
    lab.wait(99)
    assert not lab.status("victim").stop.stuck
    lab.wait(101)
    lab.apply(nodes=[node("n2")])
    assert (lab.status("victim").stop.stuck, lab.why("high"), lab.used("a")) == (True, "OVER_QUOTA", 8)
    lab.apply(nodes=[node("n1", not_ready=True)])
    lab.wait(300)
    assert lab.open_intervals() == ["high"]
    assert (lab.status("victim").stop.stuck, lab.admitted(), lab.nodes_of("high")) == (True, ["high"], ["n2"])
    lab.restart()
    assert (lab.used("a"), lab.free_gpus(), lab.evictions()) == (8, 0, {"victim": 1})


def test_a_gang_is_evicted_whole_and_its_attempts_never_mix():
    lab = Lab(nodes(3), *team("a", preemption=WITHIN))
    lab.run(job("low", "3x8"))
    lab.submit(job("high", priority=HIGH))
    lab.see("STARTED", "low", attempt=1)
    assert (lab.victims(), lab.admitted(), lab.free_gpus()) == (["low"], [], 0)
    lab.obey()
    lab.see("STARTED", "low", attempt=1)
    assert (lab.admitted(), lab.used("a"), lab.evictions()) == (["high"], 8, {"low": 1})
    lab.finish("high")
    for late in "STARTED", "STOPPED":
        assert lab.problems_of(late, "low", attempt=1) == ["STALE_ATTEMPT"]
    assert (lab.state_of("low"), lab.status("low").attempt, len(lab.nodes_of("low"))) == ("ADMITTED", 2, 3)


def test_work_that_is_already_leaving_spares_another_victim():
    lab = Lab(nodes(2), *team("a", preemption=WITHIN))
    lab.run(job("leaving", priority=5), job("lowest"))
    lab.cancel("leaving")
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    assert (lab.admitted(), lab.evictions(), lab.state_of("leaving")) == (["high", "lowest"], {}, "CANCELLED")


def test_a_higher_preemptor_gets_the_nodes_that_a_lower_one_claimed():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("middle", priority=5))
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    assert (lab.admitted(), lab.evictions()["low"]) == (["high"], 1)


def test_a_victim_with_no_pods_to_wait_for_makes_way_at_once():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.submit(job("low", source=""))
    lab.submit(job("high", priority=HIGH, source=""))
    assert (lab.admitted(), lab.evictions(), lab.state_of("low")) == (["high"], {"low": 1}, "PENDING")


@pytest.mark.parametrize("meanwhile", [job("low", priority=99), job("high", held=True)], ids=["promoted", "held"])
def test_a_plan_whose_right_to_evict_has_passed_evicts_nobody(meanwhile):
    lab = Lab(nodes(1), *team("a", 8, preemption=WITHIN))
    lab.run(job("low"))
    lab.step(SubmitRequest(workloads=(job("high", priority=HIGH),)))
    lab.submit(meanwhile)
    assert (lab.admitted(), lab.evictions()) == (["low"], {})
