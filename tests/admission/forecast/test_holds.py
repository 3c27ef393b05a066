"""Under quota, jobs whose lengths are known are expected to start when the scheduler does start them."""

from pytest import approx

from moorage.model.config import Preemption, Reach
from tests.admission.forecast.test_estimate import HOUR_MS, Observed, plain
from tests.support.budget_builders import HOUR
from tests.support.builders import nodes, team


def expected_and_real_hours(node_count, quotas, *jobs):
    """Each job is a name that begins with its queue's, a size, and hours. They arrive 20 minutes apart."""
    reclaim = Preemption(reclaim=Reach.ANY)
    teams = (team(name, gpus, cohort="all", preemption=reclaim) for name, gpus in quotas.items())
    lab = Observed(nodes(node_count), *(each for objects in teams for each in objects))
    for name, size, hours in jobs:
        lab.learn(lambda uid, name=name, size=size: plain(uid, size, name[0], submitter=name), hours * HOUR)
    lab.now_ms += 30 * 24 * HOUR_MS
    for name, size, _ in jobs:
        lab.submit(plain(name, size, name[0], submitter=name))
        lab.wait(HOUR / 3)
    expected, from_ms, real = lab.hours(), lab.now_ms, {}
    left = {name: hours * HOUR_MS for name, _, hours in jobs}
    while left:
        for name in list(left):
            status = lab.status(name)
            if status.state.holds_nodes and status.executed_ms + lab.now_ms - status.admitted_at_ms >= left[name]:
                lab.finish(name)
                del left[name]
        for name in expected.keys() & left.keys():
            if lab.status(name).state.holds_nodes:
                real.setdefault(name, approx((lab.status(name).admitted_at_ms - from_ms) / HOUR_MS, abs=0.35))
        lab.wait(HOUR / 6)
    return {name: each.expected for name, each in expected.items()}, real


def test_a_reservation_lapses_when_no_blocker_leaves():
    jobs = ("a-long", "1x8", 14), ("a-gang", "2x8", 1), ("a-small", "1x8", 1)
    expected, real = expected_and_real_hours(2, {"a": 16}, *jobs)
    assert expected == real
    assert expected["a-small"] < 8 < expected["a-gang"]


def test_a_job_within_quota_does_not_pass_an_earlier_gang_of_its_queue_that_borrows():
    jobs = ("a-long", "2x8", 12), ("a-gang", "2x8", 2), ("a-small", "1x8", 2)
    expected, real = expected_and_real_hours(2, {"a": 8, "b": 8}, *jobs)
    assert expected == real
    assert expected["a-gang"] < expected["a-small"]


def test_the_next_gang_reserves_as_soon_as_the_first_has_started():
    jobs = ("a-first", "3x8", 2), ("a-gang", "2x8", 2), ("a-wide", "3x8", 2), ("a-small", "1x8", 2)
    expected, real = expected_and_real_hours(3, {"a": 24}, *jobs)
    assert expected == real
    assert expected["a-wide"] < expected["a-small"]


def test_an_owner_uses_the_idle_nodes_that_a_borrower_holds_before_it_evicts():
    borrowers = ("c-one", "1x8", 7), ("c-two", "1x8", 7)
    jobs = ("b-first", "1x8", 3), *borrowers, ("a-gang", "2x8", 2), ("b-next", "1x8", 1)
    expected, real = expected_and_real_hours(3, {"a": 0, "b": 8, "c": 0, "d": 16}, *jobs)
    assert expected == real
