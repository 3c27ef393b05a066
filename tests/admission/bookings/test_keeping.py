"""A booking from before its start until after its end."""

import pytest

from moorage.model.admission import NodeHealth
from moorage.model.config import EVICTIONS, Brake, Drain, ObjectRef, Queue, Terms
from moorage.model.fleet import HOSTNAME
from moorage.model.value import replace
from moorage_admission.core.policy.budget import budget_scores
from moorage_admission.core.state import node_changes
from tests.support.booking_builders import (
    at,
    booked_nodes,
    booking,
    cancel_booking,
    earliest_s,
    refusal_of,
    runs_on,
    using,
)
from tests.support.budget_builders import HOUR, budgeted, funding, gpu_hours, lab_of, work
from tests.support.builders import RECLAIM, elastic, job, jobs, node, nodes, queue_refs, resized, team
from tests.support.lab import Lab

A = "ClusterQueue/a"


def funded_gpu_hours(lab, queue="Queue/a"):
    return budget_scores.used(lab.state, lab.state.tree[queue]) / 3.6e6


def booking_events(lab):
    return [each.event for each in lab.stored.history if each.subject == "bookings/paper"]


def begun(node_count=4, **terms):
    """Queue/a has n1 and n2 for an hour from now."""
    lab = lab_of(node_count, **terms)
    lab.apply(booking(start_s=0))
    return lab


def test_before_its_start_work_is_funded_on_its_nodes_only_if_it_can_be_gone_in_time():
    lab = lab_of(2)
    lab.apply(booking())
    lab.submit(work("a-short", min_runtime_ms=600_000), work("b-long"))
    assert [funding(lab, uid) for uid in lab.admitted()] == ["FUNDED", "UNFUNDED"]


def test_each_run_is_told_just_in_time_for_the_nodes_to_be_empty_at_the_start():
    lab = lab_of(2, notice_s=60)
    lab.apply(booking(start_s=2 * HOUR))
    lab.run(work("b1", source="runner", grace_ms=30_000), work("b2", source="runner", disruption_budgets={"pdb": 1}))
    lab.wait(2 * HOUR - 1)
    quick, slow = lab.status("b1").stop, lab.status("b2").stop
    assert (quick.at_ms, quick.leave_at_ms, quick.force_at_ms) == (at(7110), at(7170), at(7170))
    assert (slow.at_ms, slow.force_at_ms) == (at(HOUR - 60), at(2 * HOUR))
    assert 'the booking "paper" of Queue/a' in quick.message
    lab.see("STOPPED", "b1", "b2")
    assert runs_on(lab, booked_nodes(lab)) == []


@pytest.mark.parametrize("restarts", [False, True])
def test_labelled_work_starts_on_time_on_a_full_fleet_and_is_protected_until_the_end(restarts):
    lab = lab_of(4, notice_s=60)
    lab.apply(booking())
    lab.submit(*(work(f"b{n}") for n in range(6)), work("a-older", "4x8"), using(work("a-paper", "2x8")))
    assert lab.why("a-paper") == "HELD"
    assert "which starts at 1970-01-12T14:46:40Z" in lab.status("a-paper").wait.message
    for seconds in (HOUR - 90, 60, 30, 60):
        lab.wait(seconds)
        if restarts:
            lab.restart()
    status = lab.status("a-paper")
    assert (status.admitted_at_ms, status.protected_until_ms) == (at(HOUR), at(2 * HOUR))
    assert set(lab.nodes_of("a-paper")) == booked_nodes(lab)


def test_idle_nodes_run_unfunded_work_which_makes_way():
    lab = begun(2, notice_s=60)
    lab.submit(work("b1"), work("b2"))
    lab.wait(HOUR / 2)
    assert [funding(lab, uid) for uid in lab.admitted()] == ["UNFUNDED", "UNFUNDED"]
    lab.submit(using(work("a1")))
    lab.wait(60)
    assert "a1" in lab.admitted()
    assert lab.status("a1").protected_until_ms == at(HOUR)
    assert sum(lab.evictions().values()) == 1


def test_work_that_is_slow_to_leave_is_kept_off_idle_nodes():
    lab = begun(2)
    lab.submit(work("b1", source="runner", grace_ms=1_800_000))
    assert lab.admitted() == []
    lab.wait(HOUR)
    assert lab.admitted() == ["b1"]


def test_a_disruption_budget_made_later_holds_up_no_booking():
    lab = Lab(nodes(1))
    lab.apply(booking(1, start_s=0, queue=A))
    lab.run(job("guest"))
    lab.submit(job("guest", disruption_budgets={"pdb": 1}), using(job("own")))
    assert lab.status("guest").stop.force_at_ms == lab.now_ms


def test_labelled_work_waits_with_its_reason():
    lab = begun()
    unsuited = using(work("a-wide", "1x16"))
    lab.submit(using(work("a-typo"), "papr"), using(work("b-other")), using(work("a-large", "3x8")), unsuited)
    lab.submit(using(work("a1", "2x8")), using(work("a-next")))
    said = {"a-typo": "does not exist", "b-other": "belongs to Queue/a", "a-large": "needs 24 GPUs"}
    for uid, words in (said | {"a-wide": "does not fit", "a-next": "waits for room"}).items():
        assert words in lab.status(uid).wait.message
        assert "label" in lab.explain(uid).advice[0]
    lab.finish("a1")
    assert lab.admitted() == ["a-next"]


def test_work_of_a_queue_below_may_use_it():
    lab = lab_of(4, budgeted("a", 1), budgeted("x", 1, parent="a"), budgeted("b", 1))
    lab.apply(booking(start_s=0))
    lab.submit(using(work("x1")))
    assert lab.admitted() == ["x1"]


def test_it_is_charged_once_whether_it_is_used_or_not():
    lab = lab_of(4)
    lab.apply(booking(for_s=2 * HOUR))
    lab.wait(1.5 * HOUR)
    lab.submit(using(work("a1", "1x4")), using(work("a2", cpu=750_000, size="1x2")))
    lab.wait(HOUR / 2)
    lab.restart()
    lab.finish("a1", "a2")
    lab.wait(2 * HOUR)
    stranded_hours = 2
    assert gpu_hours(lab)["a"] + stranded_hours == pytest.approx(32)
    assert funded_gpu_hours(lab) == pytest.approx(32)
    assert lab.open_intervals() == []
    assert booking_events(lab) == ["BOOKED", "BEGUN", "ENDED"]


def test_a_dry_run_knows_its_runs_and_shows_who_would_make_way():
    lab = begun(2)
    lab.submit(using(work("a1")), work("b1"))
    assert lab.dry_run() == ()
    effects = lab.dry_run(workloads=(using(work("a2")),))
    assert {each.uid: (each.starts, bool(each.stop)) for each in effects} == {"a2": (True, False), "b1": (False, True)}


def test_a_booking_that_ends_during_an_outage_is_charged_to_its_end():
    lab = begun()
    lab.down_for(3 * HOUR)
    assert gpu_hours(lab)["a"] == pytest.approx(16) == funded_gpu_hours(lab)
    assert not lab.state.catalog.bookings


@pytest.mark.parametrize("ending", [cancel_booking, lambda lab: lab.wait(HOUR)])
def test_afterwards_its_work_is_ordinary_and_keeps_no_head_start(ending):
    lab = begun(2)
    lab.submit(using(work("a1", "2x8")), using(work("a2")), work("b1"))
    lab.wait(600)
    ending(lab)
    lab.restart()
    assert "b1" in lab.admitted()
    lab.finish("b1")
    assert lab.admitted() in (["a1"], ["a2"])
    lab.submit(using(work("a-late")))
    assert lab.why("a-late") == "MISCONFIGURED"


def test_stopping_others_costs_its_budget_even_if_it_is_then_cancelled():
    lab = lab_of(2, notice_s=60)
    lab.apply(booking())
    lab.submit(work("b1", "2x8"))
    lab.wait(HOUR - 1)
    cancel_booking(lab)
    assert funded_gpu_hours(lab) == pytest.approx(16 * lab.state.tree["Queue/b"].run_terms.restart_cost_ms / 3.6e6)


def test_taking_the_label_off_or_putting_it_on_gains_a_run_nothing():
    lab = begun()
    lab.submit(using(work("a-in")), work("a-out", min_runtime_ms=0))
    lab.submit(work("a-in"), using(work("a-out", min_runtime_ms=0)))
    assert lab.status("a-out").protected_until_ms == 0
    lab.wait(HOUR / 2)
    assert gpu_hours(lab)["a"] == pytest.approx(12)


def test_runs_shrink_off_its_nodes_and_its_own_grow_only_on_them():
    lab = lab_of(4, notice_s=60)
    lab.submit(elastic(work("b1", "4x8"), 1))
    lab.apply(booking())
    lab.submit(using(elastic(work("a1", "4x8"), 1)))
    lab.wait(HOUR + 600)
    assert set(filter(None, lab.nodes_of("a1"))) == booked_nodes(lab)
    assert (lab.evictions(), lab.status("b1").size) == ({}, 2)


def test_a_run_that_its_owner_enlarges_gets_its_new_pods_in_the_booking_alone():
    lab = begun()
    spec = using(work("a1", source="runner", resizable=True))
    lab.run(spec)
    lab.submit(resized(spec, 2))
    lab.submit(resized(spec, 3))
    assert set(filter(None, lab.nodes_of("a1"))) == booked_nodes(lab)


def test_a_rank_that_loses_its_node_moves_to_the_bookings_new_one():
    lab = begun()
    lab.run(using(work("a1", "2x8", source="runner")))
    lab.apply(removed_nodes=("n1",))
    lab.see("RANKS_LOST", "a1", ranks=(lab.nodes_of("a1").index("n1"),))
    assert (set(lab.nodes_of("a1")), lab.status("a1").attempt) == (booked_nodes(lab), 1)


def test_under_quota_the_booking_and_other_work_together_stay_within_the_quota():
    lab = Lab(nodes(6), *team("a", 24))
    lab.run(*jobs(3))
    lab.apply(booking(queue=A))
    lab.submit(using(job("own", "2x8")))
    lab.wait(HOUR - 1)
    lab.obey()
    assert lab.admitted() == ["a1"]
    lab.wait(1)
    assert (lab.admitted(), lab.used("a")) == (["a1", "own"], 24)
    lab.finish("own")
    assert lab.admitted() == ["a1"]
    cancel_booking(lab)
    assert lab.admitted() == ["a1", "a2", "a3"]


def test_a_run_is_not_protected_against_its_own_queues_booking():
    lab = Lab(nodes(6), *team("a", 24, terms=Terms(min_runtime_ms=8 * HOUR * 1000)))
    lab.apply(booking(queue=A))
    lab.run(*jobs(2))
    assert [lab.status(uid).protected_until_ms for uid in ("a1", "a2")] == [at(8 * HOUR), at(HOUR)]


def before_a_short_booking(**cohort):
    """Each queue has two nodes' quota and two hours of protection. ClusterQueue/a has booked two from an hour ahead."""
    terms = Terms(min_runtime_ms=2 * HOUR * 1000)
    lab = Lab(nodes(4), *team("a", 16, terms=terms, **cohort), *team("b", 16, terms=terms, **cohort))
    lab.apply(booking(for_s=600, queue=A))
    lab.run(job("b1", queue="b"))
    return lab


@pytest.mark.parametrize("cohort", [{}, {"cohort": "c"}])
def test_nodes_that_stand_idle_for_it_count_against_its_queues_quota(cohort):
    lab = before_a_short_booking(**cohort)
    lab.submit(job("a1"), job("b2", queue="b"))
    assert lab.admitted() == ["b1", "b2"]


@pytest.mark.parametrize("change", [lambda lab: lab.cancel("b2"), cancel_booking])
def test_its_queue_has_that_quota_back_once_nobody_is_kept_waiting(change):
    lab = before_a_short_booking()
    lab.submit(job("a1"), job("b2", "2x8", queue="b"))
    assert lab.admitted() == ["b1"]
    assert "stand idle for its next booking" in lab.status("a1").wait.message
    change(lab)
    assert "a1" in lab.admitted()


def test_a_queues_bookings_count_together_while_the_later_one_closes_its_nodes_to_others():
    lab = before_a_short_booking()
    refusal = refusal_of(lab, booking(start_s=3 * HOUR, queue=A, name="next"))
    assert "each counts from 2h before its start" in refusal.message
    assert earliest_s(refusal) == 3 * HOUR + 600
    lab.apply(booking(start_s=3 * HOUR + 600, queue=A, name="next"))


def test_a_booking_takes_nothing_from_another_queues_guaranteed_quota():
    lab = Lab(nodes(4), *team("a", 16, cohort="c"), *team("b", 16, cohort="c"))
    lab.run(job("a1"), job("b1", queue="b"), job("a2"), job("b2", queue="b"))
    lab.apply(booking(queue=A), Drain("later", tuple(lab.nodes_of("a1")), at_ms=at(1.9 * HOUR)))
    lab.submit(using(job("own", "2x8")))
    lab.wait(HOUR)
    lab.obey()
    assert lab.admitted() == ["b1", "b2", "own"]


def test_a_cohort_borrows_idle_booked_nodes():
    lab = Lab(nodes(4), *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 16, cohort="c"))
    lab.apply(booking(start_s=0, queue=A))
    lab.run(*jobs(4, "b"))
    lab.submit(using(job("own", "2x8")))
    lab.obey()
    assert (lab.used("a"), lab.used("b")) == (16, 16)


def test_afterwards_its_work_keeps_no_more_than_the_quota():
    lab = Lab(nodes(4), *team("a", 16))
    lab.apply(booking(start_s=0, queue=A))
    lab.run(*map(using, jobs(2)))
    lab.apply(*team("a", 8))
    assert lab.victims() == []
    lab.wait(HOUR)
    lab.obey()
    assert lab.used("a") == 8


def test_it_follows_its_queue_through_a_rename():
    lab = begun()
    lab.submit(using(work("a1")))
    lab.wait(HOUR / 2)
    lab.apply(replace(budgeted("z", 1), former_names=("a",)), removed_config=queue_refs("Queue/a"))
    lab.submit(using(work("z1")))
    lab.apply(booking(start_s=0))
    assert (lab.state.catalog.bookings["paper"].queue, lab.admitted()) == ("Queue/z", ["a1", "z1"])
    lab.wait(HOUR / 2)
    assert funded_gpu_hours(lab, "Queue/z") == pytest.approx(16)


def quarantine_n1(lab):
    node_changes.set_health(
        lab.state, "n1", NodeHealth(quarantined_until_ms=at(9 * HOUR), quarantine="Pods failed there.")
    )
    lab.apply()


LOSSES = {
    "fails": lambda lab: lab.apply(nodes=[node("n1", not_ready=True)]),
    "is removed": lambda lab: lab.apply(removed_nodes=("n1",)),
    "is quarantined": quarantine_n1,
    "is drained": lambda lab: lab.apply(Drain("repair", ("n1",))),
    "gets a window": lambda lab: lab.apply(Drain("repair", ("n1",), at_ms=at(1.8 * HOUR), until_ms=at(3 * HOUR))),
}


@pytest.mark.parametrize("after_s", [0, 1.5 * HOUR])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_node_that_is_lost_is_replaced(loss, after_s):
    lab = lab_of(3)
    lab.apply(booking())
    lab.wait(after_s)
    LOSSES[loss](lab)
    lab.submit(using(work("a1", "2x8")))
    lab.wait(1.5 * HOUR - after_s)
    assert set(lab.nodes_of("a1")) == booked_nodes(lab) == {"n2", "n3"}
    assert "REPLACED" in booking_events(lab)


def test_with_no_node_to_be_had_it_pays_for_fewer_and_takes_the_first_that_comes_free():
    lab = begun(3, min_runtime_s=1800)
    lab.submit(work("b1"))
    LOSSES["fails"](lab)
    lab.submit(using(work("a1", "2x8")))
    assert (booked_nodes(lab), lab.admitted()) == ({"n2"}, ["b1"])
    lab.wait(1860)
    assert lab.admitted() == ["a1"]
    assert lab.gpu_seconds("booking/paper") == 8 * (lab.status("a1").admitted_at_ms - at(0)) / 1000


def test_it_moves_to_another_domain_if_its_own_has_no_replacement():
    lab = Lab([*nodes(2, block="x"), *nodes(2, "m", block="y")], Queue("Queue/a"))
    lab.apply(booking(required_level="block"))
    lab.apply(removed_nodes=("m1",))
    assert booked_nodes(lab) == {"n1", "n2"}


@pytest.mark.parametrize("window_s", [(HOUR - 60, HOUR + 600), (HOUR + 60, HOUR + 660)])
def test_a_short_window_takes_a_node_from_it_and_from_its_bill_only_for_that_long(window_s):
    lab, (from_s, until_s) = lab_of(2), window_s
    lab.apply(booking(for_s=8 * HOUR))
    lab.apply(Drain("firmware", ("n1",), at_ms=at(from_s), until_ms=at(until_s)))
    lab.wait(HOUR + 120)
    lab.restart()
    assert earliest_s(refusal_of(lab, booking(1, HOUR + 900, queue="Queue/b", name="other"))) > 9 * HOUR
    lab.submit(work("b1"), work("b2"), using(work("a1", "2x8")))
    lab.wait(HOUR)
    assert (lab.admitted(), lab.status("a1").admitted_at_ms) == (["a1"], at(until_s))
    assert lab.gpu_seconds("booking/paper") == 16 * (until_s - HOUR) - 8 * (until_s - max(from_s, HOUR))


@pytest.mark.parametrize("fields", [{"gpus": 1}, {"labels": {"nvidia.com/gpu.product": "L4"}}])
@pytest.mark.parametrize("loss", ["fails", "is removed"])
def test_it_never_moves_to_nodes_of_another_kind(loss, fields):
    lab = Lab([node("n1")], Queue("Queue/a"))
    lab.apply(booking(1))
    lab.apply(nodes=[node("other", **fields)])
    LOSSES[loss](lab)
    lab.restart()
    assert booked_nodes(lab) == set()
    lab.apply(nodes=[node("n2")])
    assert booked_nodes(lab) == {"n2"}


def test_a_brake_holds_back_its_evictions_until_it_is_lifted():
    lab = lab_of(2, notice_s=60)
    lab.apply(booking(), Brake(EVICTIONS))
    lab.submit(work("b1", "2x8"), using(work("a1")))
    lab.wait(HOUR + 120)
    assert (lab.admitted(), lab.why("a1")) == (["b1"], "PAUSED")
    lab.apply(removed_config=(ObjectRef("brakes", EVICTIONS),))
    lab.wait(60)
    assert lab.admitted() == ["a1"]


def test_a_queue_borrows_only_once_its_booked_gpus_are_in_use_and_never_past_the_cohort():
    fields = {"cohort": "c", "terms": Terms(min_runtime_ms=HOUR * 1000)}
    lab = Lab(nodes(4), *team("a", 16, **fields), *team("b", 16, **fields))
    lab.apply(booking(start_s=0, queue=A))
    lab.run(job("b1", queue="b"))
    lab.submit(*jobs(2, "a"))
    assert lab.admitted() == ["b1"]
    assert "has booked are idle" in lab.status("a1").wait.message
    lab.submit(using(job("own", "2x8")))
    assert (lab.admitted(), lab.why("a2")) == (["a1", "b1", "own"], "OVER_QUOTA")


def test_a_disruption_budget_does_not_keep_a_queue_above_its_quota_beside_its_booking():
    lab = Lab(nodes(2), *team("a", 8))
    lab.apply(booking(1, start_s=3 * HOUR, queue=A))
    elsewhere = next(name for name in lab.state.fleet.nodes if name not in booked_nodes(lab))
    lab.run(job("shielded", select={HOSTNAME: elsewhere}, source="runner", disruption_budgets={"pdb": 1}))
    lab.wait(3 * HOUR)
    assert 0 < lab.status("shielded").stop.force_at_ms <= lab.now_ms


def test_no_start_is_promised_that_would_have_to_borrow_beside_its_queues_booking():
    lab = Lab(nodes(3), *team("a", 8, cohort="c"), *team("b", 16, cohort="c"))
    lab.apply(booking(1, start_s=2 * HOUR, for_s=4 * HOUR, queue=A))
    lab.run(job("b1", "3x8", "b", max_exec_ms=150 * 60_000))
    lab.submit(job("a1"))
    lab.wait(HOUR)
    assert not lab.status("a1").reservation.promised_at_ms
