"""Reservations outside budgets."""

import pytest

from moorage.model.admission import SyncRequest
from moorage.model.config import NEVER, PriorityClass, Terms
from moorage.model.fleet import HOSTNAME
from tests.support.budget_builders import HOUR, budgeted, fleet, seconds, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, cohort, job, jobs, local, node, nodes, quota, settings, team
from tests.support.lab import Lab


def stream_of_small_jobs(reserve_after_ms, nominal=1_000):
    """Sixteen small jobs end by t=100, a gang for both nodes comes at t=5, and another small job every 5 s."""
    lab = Lab(nodes(2), *team("a", nominal), settings(reserve_after_ms=reserve_after_ms))
    lab.run(*jobs(16, size="1x1"))
    ends = {f"a{number}": 100 - 6 * (16 - number) for number in range(1, 17)}
    for now in range(1, 400):
        lab.wait(1)
        if now == 5:
            lab.submit(job("big", "2x8"))
        if now % 5 == 0:
            lab.submit(job(f"small{now}", "1x1"))
        for uid in lab.admitted():
            if now >= ends.setdefault(uid, seconds(lab.status(uid).admitted_at_ms) + 100) and uid != "big":
                lab.finish(uid)
    return lab, {entry.uid: seconds(entry.at_ms) for entry in lab.stored.history if entry.event == "ADMITTED"}


def test_a_big_gang_does_not_starve_behind_small_jobs():
    for nominal in (1_000, 16):
        lab, starts = stream_of_small_jobs(60_000, nominal)
        assert starts.pop("big") <= 165
        assert (max(starts.values()) <= 65, lab.evictions()) == (True, {})


def test_with_reserve_after_never_it_does_starve():
    assert "big" not in stream_of_small_jobs(NEVER)[1]


def waiting_gang(*config, **fields):
    lab = Lab(nodes(2), *(config or team("a")))
    lab.run(job("long", **fields))
    lab.submit(job("big", "2x8", priority=5))
    return lab


def test_lower_priority_is_kept_off_at_once_and_equal_priority_later():
    lab = waiting_gang()
    lab.submit(job("low", "1x1"), job("equal", "1x1", priority=5))
    assert (lab.admitted(), lab.status("low").wait.workloads) == (["equal", "long"], ("big",))
    lab.wait(600)
    lab.submit(job("later", "1x1", priority=5))
    assert lab.why("later") == "BEHIND"


def test_work_that_it_may_evict_uses_the_held_nodes():
    lab = waiting_gang(*team("a", preemption=WITHIN), priority=5)
    lab.wait(600)
    lab.submit(job("low"))
    assert lab.admitted() == ["long", "low"]
    lab.finish("long")
    assert lab.victims() == ["low"]


def test_known_time_limits_give_a_promise_and_room_for_what_ends_before_it():
    lab = waiting_gang(max_exec_ms=HOUR * 1000, grace_ms=30_000, priority=0)
    lab.submit(job("too-long", "1x1", max_exec_ms=2 * HOUR * 1000), job("short", "1x1", max_exec_ms=600_000))
    assert seconds(lab.status("big").reservation.promised_at_ms) == HOUR + 30
    assert lab.admitted() == ["long", "short"]
    lab.wait(HOUR)
    lab.obey()
    assert lab.admitted() == ["big"]


def test_a_hold_lapses_after_eight_hours_without_progress():
    lab = waiting_gang()
    lab.submit(job("low", "1x1"))
    lab.restart()
    lab.wait(8 * HOUR - 1)
    assert lab.admitted() == ["long"]
    lab.wait(1)
    assert lab.admitted() == ["long", "low"]


def test_cancelling_the_holder_frees_what_it_held():
    lab = waiting_gang()
    lab.submit(job("low", "1x1"))
    lab.cancel("big")
    assert lab.admitted() == ["long", "low"]


def test_what_can_never_fit_reserves_nothing():
    lab = Lab(nodes(2), *team("a", 64))
    lab.submit(job("too-wide", "1x16", priority=5), job("over-quota", "9x8", priority=5))
    lab.wait(HOUR)
    lab.submit(job("small"))
    assert lab.admitted() == ["small"]


def test_a_hold_takes_a_node_that_comes_free_in_place_of_one_that_has_not():
    lab = Lab(nodes(4), *team("a"))
    lab.run(*jobs(4))
    lab.submit(job("big", "2x8", priority=5), *jobs(2, prefix="low"))
    held = lab.status("big").reservation.nodes
    lab.finish(*[uid for uid in lab.admitted() if lab.nodes_of(uid)[0] not in held][:1])
    lab.finish(*[uid for uid in lab.admitted() if lab.nodes_of(uid)[0] not in held][:1])
    assert "big" in lab.admitted()


def test_a_queue_short_of_its_own_quota_holds_no_nodes_against_others():
    lab = Lab(nodes(3), *team("a", 16), *team("b", 16))
    lab.run(job("long"))
    lab.submit(job("big", "2x8"))
    lab.wait(HOUR)
    lab.submit(job("small", "1x1"), job("other", "2x8", "b"))
    assert (lab.admitted(), lab.why("small")) == (["long", "other"], "BEHIND")


def test_an_owner_takes_its_quota_back_from_a_borrowers_reservation():
    lab = Lab(
        nodes(2), *team("a", 8, cohort="c"), *team("b", 8, cohort="c", preemption=RECLAIM), *team("e", 0, cohort="c")
    )
    lab.run(job("long"))
    lab.submit(job("big", "2x8"))
    lab.wait(HOUR)
    lab.submit(job("borrower", "1x1", "e"))
    lab.submit(job("owner", "1x8", "b"))
    assert lab.admitted() == ["long", "owner"]


def test_an_owner_evicts_no_borrower_while_another_borrowers_reservation_keeps_a_node_idle():
    teams = *team("a", 8, cohort="c"), *team("b", 16, cohort="c", preemption=RECLAIM), *team("e", 0, cohort="c")
    lab = Lab(nodes(3), *teams)
    lab.run(job("long"), job("borrower", "1x8", "e"))
    lab.submit(job("big", "2x8"))
    lab.wait(HOUR)
    assert len(lab.status("big").reservation.nodes) == 2
    lab.submit(job("owner", "1x8", "b"))
    assert (lab.admitted(), lab.evictions()) == (["borrower", "long", "owner"], {})


def test_the_end_of_a_minimum_runtime_wakes_a_preemptor():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN, terms=Terms(min_runtime_ms=100_000, reserve_after_ms=NEVER)))
    lab.run(job("low"))
    lab.submit(job("high", priority=5))
    lab.wait(99)
    assert lab.victims() == []
    lab.wait(1)
    assert lab.victims() == ["low"]


def test_a_promised_claim_is_not_taken_by_a_higher_priority():
    slow = local("slow", terms=Terms(min_runtime_ms=600_000, notice_ms=60_000))
    lab = Lab(nodes(1), *team("a", preemption=WITHIN, terms=Terms(reserve_after_ms=0)), slow)
    lab.run(job("old", queue="slow"))
    lab.submit(job("mid", priority=5))
    lab.wait(610)
    lab.submit(job("top", priority=9))
    assert (lab.state_of("mid"), lab.state_of("top")) == ("CLAIMED", "PENDING")


def test_a_held_node_that_leaves_just_before_a_restart_ends_the_hold():
    lab = Lab(nodes(3), *team("a"))
    lab.run(*jobs(3))
    lab.submit(job("big", "2x8"))
    lab.wait(700)
    lost = lab.status("big").reservation.nodes[0]
    lab.step(SyncRequest("k8s", removed_nodes=(lost,)))
    lab.restart()
    lab.send(SyncRequest("k8s", nodes=tuple(lab.state.fleet.nodes.values()), complete=True))
    assert lost not in lab.status("big").reservation.nodes
    lab.finish("a1", "a2", "a3")
    assert lab.admitted() == ["big"]


@pytest.mark.parametrize(
    "impossible", [job("big", "1x16"), job("big", "2x8", required=HOSTNAME), job("big", "2x8", select={"a": "b"})]
)
def test_a_gang_that_lacks_quota_and_could_never_fit_says_so_and_reserves_nothing(impossible):
    lab = Lab(nodes(2), *team("a", 16))
    lab.run(job("one", "1x1"))
    lab.submit(impossible)
    assert lab.why("big") == "NEVER_FITS"
    lab.wait(3_600)
    lab.submit(job("small", "1x1"))
    assert (lab.admitted(), lab.status("big").reservation) == (["one", "small"], None)


def test_a_team_is_owed_nothing_for_work_that_never_fits():
    lab = Lab(nodes(2), fleet(resource_groups=quota(16)), budgeted("a", 1), budgeted("b", 1))
    lab.run(work("b1", "1x1"))
    lab.submit(work("a1", "1x16"), work("a2", "1x16"))
    lab.wait(3_600)
    assert lab.queue("Queue/a").budget.owed_gpu_ms == 0


@pytest.mark.parametrize("event", ["restart", "unrelated change"])
def test_a_reservation_keeps_its_quota_from_borrowers_whatever_is_reloaded(event):
    lab = Lab(
        nodes(4), cohort("c", 24), *team("a", 0, cohort="c"), *team("b", 0, cohort="c"), settings(fair_sharing=True)
    )
    lab.run(job("a1"), job("a2"))
    lab.submit(job("a-big", "2x8"))
    lab.wait(700)
    lab.submit(job("b1", queue="b"))
    assert lab.why("b1") == "BEHIND"
    lab.restart() if event == "restart" else lab.apply(PriorityClass("PriorityClass/other", 5))
    assert lab.admitted() == ["a1", "a2"]


def test_work_behind_a_reservation_is_woken_whenever_a_restart_would_start_it():
    lab = Lab(nodes(2), cohort("c", 16), *team("a", 0, cohort="c", preemption=WITHIN), *team("b", 0, cohort="c"))
    lab.run(job("b1", queue="b"), job("b2", queue="b"))
    lab.submit(job("a-big", "2x8", priority=HIGH), job("a-small", "1x1"))
    lab.wait(700)
    lab.finish("b1")
    lab.wait(4 * 3_600)
    admitted = lab.admitted()
    lab.restart()
    assert lab.admitted() == admitted


def test_a_reserved_node_that_shrinks_is_given_up():
    lab = Lab(nodes(2), *team("a", 64))
    lab.run(job("first"), job("second"))
    lab.submit(job("next"))
    lab.wait(700)
    [reserved] = lab.status("next").reservation.nodes
    lab.apply(nodes=[node(reserved, 4)])
    assert lab.status("next").reservation is None or reserved not in lab.status("next").reservation.nodes
    assert "UNRESERVED" in lab.events("next")


def test_a_promise_does_not_wait_for_the_slow_victim_of_another_claim():
    owners = [each for name in "ab" for each in team(name, 8, cohort="lab", preemption=RECLAIM)]
    lab = Lab(nodes(2), *owners, *team("s", 0, cohort="lab", terms=Terms(min_runtime_ms=3_600_000)))
    lab.run(job("slow", queue="s", select={HOSTNAME: "n2"}, grace_ms=1_200_000))
    lab.wait(300)
    lab.run(job("quick", queue="s"))
    lab.submit(job("a1", select={HOSTNAME: "n1"}))
    lab.wait(700)
    promised_at_ms = lab.status("a1").reservation.promised_at_ms
    lab.submit(job("b1", queue="b", select={HOSTNAME: "n2"}))
    lab.wait(2_900)
    assert lab.victims() == ["quick", "slow"]
    lab.see("STOPPED", "quick")
    assert (lab.state_of("a1"), lab.now_ms <= promised_at_ms) == ("ADMITTED", True)


def test_a_blocker_that_has_left_is_no_longer_in_the_way_of_a_promise():
    lab = Lab(nodes(3))
    lab.run(*(job(name, max_exec_ms=3_600_000) for name in ("early", "late")))
    lab.run(job("elsewhere"))
    lab.submit(job("gang", "2x8"))
    lab.wait(700)
    lab.hold("early")
    lab.see("STOPPED", "early")
    assert lab.status("gang").reservation.blockers == ("late",)


def test_a_queues_later_work_does_not_borrow_away_its_first_workloads_right_to_reclaim():
    reclaiming = {"cohort": "lab", "preemption": RECLAIM}
    lab = Lab(nodes(3), *team("a", 12, **reclaiming), *team("b", 4, **reclaiming), *team("idle", 100, cohort="lab"))
    lab.run(job("borrowed", "2x7", queue="b"), job("old", "1x6"))
    lab.submit(job("large", "1x8"))
    lab.wait(601)
    lab.submit(job("small", "1x1"))
    assert (lab.state_of("small"), lab.victims()) == ("PENDING", [])
    lab.finish("old")
    lab.obey()
    assert {"large", "small"} <= set(lab.admitted())


def test_later_work_borrows_once_there_is_nothing_to_reclaim():
    lab = Lab(
        nodes(4),
        *team("a", 12, cohort="lab", preemption=RECLAIM),
        *team("b", 100, cohort="lab"),
        *team("c", 0, cohort="lab"),
    )
    lab.run(job("borrowed", queue="c"), job("old"))
    lab.submit(job("picky", select={HOSTNAME: lab.nodes_of("old")[0]}))
    lab.wait(601)
    lab.submit(job("later"))
    assert lab.state_of("later") == "PENDING"
    lab.finish("borrowed")
    assert lab.state_of("later") == "ADMITTED"


def test_work_pinned_to_a_busy_node_does_not_take_the_reservation_of_its_pool():
    lab = Lab(nodes(3), *team("a"), *team("b"))
    lab.run(*(job(f"long{number}", select={HOSTNAME: f"n{number}"}) for number in (1, 2, 3)))
    lab.submit(job("pinned", "1x1", "b", select={HOSTNAME: "n1"}, priority=HIGH))
    lab.wait(600)
    lab.submit(job("big", "2x8"))
    lab.wait(600)
    assert [sorted(lab.status(uid).reservation.nodes) for uid in ("pinned", "big")] == [["n1"], ["n2", "n3"]]


def test_priority_does_not_take_the_reservation_for_a_queue_above_its_quota():
    lab = Lab(nodes(4), *team("a", 24, cohort="lab"), *team("b", 8, cohort="lab"))
    lab.run(*jobs(2), *jobs(2, "b"))
    lab.submit(job("big", "2x8"), job("urgent", queue="b", priority=HIGH))
    lab.wait(600)
    assert list(lab.state.reservations.holding_nodes) == ["big"]


def test_a_gang_that_can_be_promised_nothing_reserves_without_waiting_for_another_event():
    lab = Lab(nodes(3), *team("a"))
    lab.run(job("timed", max_exec_ms=36_000_000), job("long"))
    lab.submit(job("big", "3x8"))
    lab.wait(HOUR)
    reservation = lab.status("big").reservation
    assert (len(reservation.nodes), reservation.promised_at_ms) == (3, 0)
