"""Promises that stand side by side, one after another, and past maintenance windows."""

import pytest

from moorage.model.admission import SubmitRequest
from moorage.model.config import Drain
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.planning.reserving import MOST_PROMISES
from moorage_admission.core.policy.budget.victim_rules import ExcludedCapacity
from moorage_admission.core.queue.backlog import QueueEntry
from tests.support.booking_builders import at, booking
from tests.support.budget_builders import HOUR, budgeted, funding, lab_of, seconds, work
from tests.support.builders import WITHIN, job, jobs, nodes, quota, settings, team
from tests.support.lab import Lab


def promised_h(lab, uid):
    reservation = lab.status(uid).reservation
    return seconds(reservation.promised_at_ms) / HOUR if reservation and reservation.promised_at_ms else None


def promised_nodes(lab, uid):
    return set(lab.status(uid).reservation.nodes)


def first_starts_h(lab):
    admitted = (each for each in reversed(lab.stored.history) if each.event == "ADMITTED")
    return {each.uid: seconds(each.at_ms) / HOUR for each in admitted}


def full_of_a(node_count, teams="abc"):
    """At 5 h, with every node protected until 8 h."""
    lab = lab_of(node_count, *(budgeted(name, 1) for name in teams))
    lab.submit(*(work(f"a{number}") for number in range(node_count)))
    lab.wait(5 * HOUR)
    return lab


def test_gangs_of_two_queues_are_promised_different_nodes_for_the_same_time():
    lab = full_of_a(4)
    lab.submit(work("b1", "2x8"), work("c1", "2x8"))
    lab.wait(2.5 * HOUR)
    assert [promised_h(lab, uid) for uid in ("b1", "c1")] == [8, 8]
    assert promised_nodes(lab, "b1").isdisjoint(promised_nodes(lab, "c1"))
    lab.wait(0.5 * HOUR)
    assert lab.admitted() == ["b1", "c1"]


def test_a_node_with_two_promises_has_its_free_gpus_excluded_once():
    lab = lab_of(2, budgeted("a", 1))
    lab.run(work("a1", "1x2"))
    assert ExcludedCapacity(lab.state, lab.nodes_of("a1") * 2).free_milli_gpus == 6_000


def test_gangs_that_need_the_same_nodes_are_promised_them_one_after_another_and_a_restart_changes_nothing():
    lab = full_of_a(2)
    lab.submit(work("b1", "2x8"), work("c1", "2x8"))
    lab.wait(HOUR)
    promises = {uid: promised_h(lab, uid) for uid in ("b1", "c1")}
    assert promises["b1"] + 8 <= promises["c1"]
    lab.restart()
    assert {uid: promised_h(lab, uid) for uid in promises} == promises
    lab.wait(promises["c1"] * HOUR)
    assert all(first_starts_h(lab)[uid] <= hours for uid, hours in promises.items())


def test_a_promise_moves_forward_when_the_run_before_it_ends_early():
    lab = full_of_a(2)
    lab.submit(work("b1", "2x8"), work("c1", "2x8"))
    lab.wait(HOUR)
    before = promised_h(lab, "c1")
    lab.cancel("b1")
    lab.wait(HOUR)
    assert promised_h(lab, "c1") < before


def test_a_queue_that_has_used_more_is_promised_its_turn_and_no_sooner():
    lab = lab_of(2)
    lab.submit(work("a1", "2x8"))
    lab.wait(24 * HOUR)
    lab.submit(*(work(f"b{number}") for number in range(4)))
    lab.cancel("a1")
    lab.submit(work("a2", "2x8"))
    lab.wait(HOUR)
    turn_h = promised_h(lab, "a2")
    assert turn_h >= 48
    lab.wait(turn_h * HOUR)
    assert 40 <= first_starts_h(lab)["a2"] <= turn_h


def test_a_distant_promise_leaves_its_nodes_to_funded_work():
    lab = lab_of(2)
    lab.submit(work("a1", "2x8"))
    lab.wait(24 * HOUR)
    lab.submit(*(work(f"b{number}") for number in range(4)))
    lab.cancel("a1")
    lab.submit(work("a2", "2x8"))
    lab.wait(HOUR)
    lab.finish("b0")
    assert promised_h(lab, "a2") and funding(lab, "b2") == "FUNDED"


def test_one_queue_cannot_fill_the_calendar():
    lab = full_of_a(2)
    lab.submit(*(work(f"b{number}", "2x8") for number in range(2 * MOST_PROMISES)))
    lab.wait(HOUR)
    assert 2 <= len(lab.state.reservations.holding_nodes) <= 5
    lab.submit(work("c1", "2x8"))
    lab.wait(HOUR)
    assert promised_h(lab, "c1")


def test_time_limits_give_promises_side_by_side_under_quota():
    lab = Lab(nodes(4), *team("a", 32), *team("b", 32), *team("c", 32), settings(reserve_after_ms=0))
    lab.run(*jobs(4, max_exec_ms=HOUR * 1000))
    lab.submit(job("b1", "2x8", "b"), job("c1", "2x8", "c"))
    assert 1 <= promised_h(lab, "b1") == promised_h(lab, "c1") < 1.1
    assert promised_nodes(lab, "b1").isdisjoint(promised_nodes(lab, "c1"))


def test_a_gang_that_would_meet_a_window_is_promised_the_time_after_it():
    lab = full_of_a(2)
    lab.apply(Drain("firmware", ("n1",), at_ms=at(10 * HOUR), until_ms=at(12 * HOUR)))
    lab.submit(work("b1", "2x8"))
    lab.wait(HOUR)
    assert promised_h(lab, "b1") == 12
    lab.wait(6 * HOUR)
    assert funding(lab, "b1") == "FUNDED"


def test_a_gang_that_needs_a_node_in_maintenance_is_promised_the_end_of_the_window():
    lab = lab_of(2)
    lab.apply(Drain("firmware", ("n1",), until_ms=at(3 * HOUR)))
    lab.submit(work("b1", "2x8"))
    lab.wait(HOUR)
    assert promised_h(lab, "b1") == 3
    lab.submit(work("a1"))
    lab.wait(2 * HOUR)
    assert lab.admitted() == ["b1"]


def test_under_quota_too_a_gang_is_promised_the_end_of_a_window():
    lab = Lab(nodes(2), *team("a"))
    lab.apply(Drain("firmware", ("n1",), until_ms=at(3 * HOUR)))
    lab.submit(job("big", "2x8"))
    lab.wait(HOUR)
    promise_h = promised_h(lab, "big")
    assert 3 <= promise_h < 3.1
    lab.submit(job("endless"))
    lab.wait((promise_h - 1) * HOUR)
    assert lab.admitted() == ["big"]


def test_a_promise_comes_after_a_booking_that_would_cut_its_run_short():
    lab = full_of_a(2)
    lab.apply(booking(1, start_s=10 * HOUR, for_s=2 * HOUR, queue="Queue/c"))
    lab.submit(work("b1", "2x8"))
    lab.wait(HOUR)
    assert promised_h(lab, "b1") == 12


def test_a_promise_for_after_a_booking_does_not_start_on_its_nodes_before_it():
    lab = full_of_a(1)
    lab.apply(booking(1, start_s=10 * HOUR, for_s=2 * HOUR, queue="Queue/c"))
    lab.submit(work("b1"))
    lab.wait(4 * HOUR)
    assert promised_h(lab, "b1") == 12
    assert "ADMITTED" not in lab.events("b1")


@pytest.mark.parametrize("urgent", ["1x4", "1x8", "2x8"])
@pytest.mark.parametrize("limited", [1, 2])
def test_under_quota_a_higher_priority_takes_none_of_the_quota_that_a_promise_counts_on(limited, urgent):
    lab = Lab(nodes(5), settings(reserve_after_ms=0), *team("a", 24, preemption=WITHIN))
    lab.run(*jobs(limited, max_exec_ms=2 * HOUR * 1000), job("endless"))
    lab.submit(job("gang", "2x8"))
    lab.wait(700)
    promised_at_ms = lab.status("gang").reservation.promised_at_ms
    lab.submit(job("urgent", urgent, priority=9))
    lab.obey()
    lab.wait(2 * HOUR - 700 + 20)
    lab.obey()
    assert at(first_starts_h(lab)["gang"] * HOUR) <= promised_at_ms


def test_an_arrival_looks_at_no_more_gangs_behind_a_long_line_than_behind_a_short_one(monkeypatch):
    def gangs_looked_at(waiting):
        lab, looked_at, head = full_of_a(2), set(), QueueEntry.head
        lab.submit(*(work(f"b{number}", "2x8", cpu=number) for number in range(waiting)))
        with monkeypatch.context() as patch:
            patch.setattr(QueueEntry, "head", lambda entry: looked_at.add(entry) or head(entry))
            lab.step(SubmitRequest(workloads=(work("c1", "2x8"),)))
        return len(looked_at)

    assert 0 < gangs_looked_at(200) <= gangs_looked_at(40)


def test_an_arrival_reads_no_run_to_learn_whether_the_promises_keep_their_quota(monkeypatch):
    lab = lab_of(4, *(budgeted(name, 1) for name in "abc"), resource_groups=quota(32))
    lab.submit(*(work(f"a{number}", "1x1") for number in range(32)))
    lab.wait(5 * HOUR)
    lab.submit(work("b1", "2x8"), work("c1", "2x8"))
    lab.wait(2.5 * HOUR)
    assert [promised_h(lab, uid) for uid in ("b1", "c1")] == [8, 8]
    read, field = [], Account.protected
    with monkeypatch.context() as patch:
        patch.setattr(Account, "protected", property(lambda account: read.append(account) or field.__get__(account)))
        lab.step(SubmitRequest(workloads=(work("b2", "1x1"),)))
    assert read == []
    lab.settle()
    lab.wait(0.5 * HOUR)
    assert lab.admitted() == ["b1", "c1"]
