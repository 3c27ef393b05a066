"""The plain quotas and budget pools of a cohort keep each other's promises, also where quota is scarce."""

import random

import pytest

from moorage.model.config import Preemption, Queue
from tests.support.booking_builders import booking
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, work
from tests.support.builders import RECLAIM, cohort, nodes, quota
from tests.support.lab import Lab


def lab_with(pool_gpus, plain_gpus, pool_policy=RECLAIM, plain_policy=RECLAIM, audit=True):
    """Two nodes more than the quota covers."""
    pool = fleet(parent="Cohort/c", resource_groups=quota(pool_gpus), preemption=pool_policy)
    plain = Queue("Queue/q", "Cohort/c", quota(plain_gpus), preemption=plain_policy)
    teams = budgeted("a", 1), budgeted("b", 1), budgeted("n")
    return Lab(nodes((pool_gpus + plain_gpus) // 8 + 2), cohort("c"), pool, plain, *teams, audit=audit)


def promised_at_ms(lab, uid):
    reservation = lab.status(uid).reservation
    return reservation.promised_at_ms if reservation else 0


def starts_by(lab, uid, at_ms):
    lab.wait((at_ms - lab.now_ms) / 1000)
    return uid in lab.admitted()


def test_a_pool_protects_no_borrowed_quota_past_a_promise_that_needs_it():
    lab = lab_with(8, 24)
    lab.run(work("a1", "2x8"))
    lab.submit(work("q1", "3x8"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "q1")
    lab.submit(work("b1"), work("b2"))
    assert [funding(lab, "b1"), funding(lab, "b2")] == ["FUNDED", "UNFUNDED"]
    assert starts_by(lab, "q1", at_ms)


def test_a_funded_start_borrows_nothing_that_a_promise_could_not_take_back():
    lab = lab_with(8, 16, plain_policy=Preemption())
    lab.run(work("n1"), work("q1", max_exec_ms=3 * HOUR * 1000))
    lab.submit(work("q2", "2x8"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "q2")
    lab.submit(work("a1"))
    assert lab.admitted() == ["a1", "q1"]
    assert starts_by(lab, "q2", at_ms)


def test_later_work_of_its_own_queue_does_not_make_a_promised_gang_a_borrower():
    lab = lab_with(16, 16)
    lab.run(work("a1", "3x8"), work("n1"))
    lab.submit(work("q1", "2x8"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "q1")
    lab.submit(work("q2"))
    assert lab.state_of("q2") == "PENDING"
    assert starts_by(lab, "q1", at_ms)
    assert "q1" not in lab.evictions()


def test_a_funded_start_that_evicts_does_not_also_take_the_idle_quota_of_a_promise():
    lab = lab_with(8, 24, plain_policy=Preemption())
    lab.run(work("n1", "2x8"), work("q1", max_exec_ms=3 * HOUR * 1000))
    lab.submit(work("q2", "2x8"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "q2")
    lab.submit(work("a1", "3x8"))
    assert starts_by(lab, "q2", at_ms)


def test_a_funded_start_does_not_take_the_place_of_a_run_whose_time_limit_a_promise_counts_on():
    lab = lab_with(8, 16, plain_policy=Preemption())
    lab.run(work("n1", "3x8", max_exec_ms=3 * HOUR * 1000))
    lab.submit(work("q1"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "q1")
    lab.submit(work("a1", "3x8"))
    assert starts_by(lab, "q1", at_ms)


def test_a_pool_is_promised_no_quota_that_it_lent_and_cannot_take_back():
    lab = lab_with(24, 16, pool_policy=Preemption())
    lab.run(work("q1", "3x8"))
    lab.submit(work("a1", "3x8"))
    lab.wait(7 * HOUR)
    assert not promised_at_ms(lab, "a1")


@pytest.mark.parametrize(
    ("new_lab", "backfill"),
    [(lambda: lab_with(0, 32, plain_policy=Preemption()), "n1"), (lambda: plain_quotas(0, q=32, b=0), "b1")],
    ids=["in a pool", "under a plain quota"],
)
def test_backfill_is_tried_again_when_the_reservation_that_it_waited_for_becomes_a_promise(new_lab, backfill):
    lab = new_lab()
    lab.run(work("q1", max_exec_ms=10 * HOUR * 1000), work("q2"))
    lab.submit(work("q3", "4x8"))
    lab.wait(HOUR)
    lab.submit(work(backfill, max_exec_ms=HOUR * 1000))
    assert lab.state_of(backfill) == "PENDING"
    lab.finish("q2")
    lab.wait(HOUR / 2)
    assert promised_at_ms(lab, "q3") and backfill in lab.admitted()


def test_funded_starts_borrow_nothing_while_the_pools_booked_gpus_are_idle():
    lab = lab_with(16, 16)
    lab.apply(booking(2, HOUR, 5 * HOUR))
    lab.wait(HOUR + 60)
    lab.submit(work("b1"), work("b2"))
    lab.submit(work("q1", "2x8"))
    assert lab.admitted() == ["q1"]


def plain_quotas(spare_nodes, **gpus):
    queues = (Queue(f"Queue/{name}", "Cohort/c", quota(each)) for name, each in gpus.items())
    return Lab(nodes(sum(gpus.values()) // 8 + spare_nodes), cohort("c"), *queues)


def test_two_queues_are_not_promised_the_quota_of_one_run():
    lab = plain_quotas(2, a=8, b=8, q=0)
    lab.run(work("q1", max_exec_ms=3 * HOUR * 1000), work("q2"))
    lab.submit(work("a1"), work("b1"))
    lab.wait(HOUR)
    [promised] = [uid for uid in ("a1", "b1") if promised_at_ms(lab, uid)]
    assert starts_by(lab, promised, promised_at_ms(lab, promised))


def test_an_owner_takes_no_idle_quota_that_a_promise_could_not_get_back():
    lab = plain_quotas(2, a=16, b=8, q=0)
    lab.run(work("q1", max_exec_ms=3 * HOUR * 1000), work("q2"))
    lab.submit(work("a1", "2x8"))
    lab.wait(HOUR)
    at_ms = promised_at_ms(lab, "a1")
    lab.submit(work("b1"))
    assert lab.why("b1") == "BEHIND"
    assert starts_by(lab, "a1", at_ms)


def test_an_owner_starts_beside_a_promise_whose_blockers_free_all_that_it_needs():
    lab = plain_quotas(2, a=16, b=8)
    lab.run(work("a1", "2x8", max_exec_ms=3 * HOUR * 1000))
    lab.submit(work("a2", "2x8"))
    lab.wait(HOUR)
    lab.submit(work("b1"))
    assert promised_at_ms(lab, "a2") and "b1" in lab.admitted()


def random_history(seed):
    draw = random.Random(seed)
    policies = (draw.choice([RECLAIM, Preemption()]) for _ in range(2))
    lab = lab_with(draw.choice([8, 16, 24]), draw.choice([16, 24]), *policies, audit=False)
    for number in range(40):
        if draw.random() < 0.7:
            size, limit_ms = draw.choice(["1x4", "1x8", "2x8", "3x8"]), draw.choice([0, 0, 10 * HOUR * 1000])
            lab.submit(work(f"{draw.choice('aabbqqn')}{number}", size, max_exec_ms=limit_ms))
        elif lab.admitted():
            lab.finish(draw.choice(lab.admitted()))
        lab.wait(draw.choice([0, 1, 2]) * HOUR)
        lab.obey()
    return lab.stored.history


def test_every_promise_is_kept_while_both_sides_submit_and_finish_at_random():
    history = [(seed, each) for seed in range(4, 12) for each in random_history(seed)]
    assert sum(each.event == "PROMISED" for _, each in history) > 10
    assert [(seed, each.uid) for seed, each in history if each.message == "Its promise could not be kept."] == []
