"""An edit of queues, a drain or a brake files again only the workloads that it concerns, and misses none."""

import pytest

from moorage.model.config import ADMISSIONS, Brake, Drain, Queue, Route, RouteRule, StopPolicy, Terms, ref_of
from tests.support.builders import job, jobs, local, nodes, quota, team
from tests.support.lab import START_MS, Lab


@pytest.fixture
def lab():
    lab = Lab(nodes(8), *team("a", 8, cohort="c"), *team("b", 8, cohort="c"))
    lab.submit(*jobs(4, "a"), *jobs(4, "b"))
    return lab


@pytest.mark.parametrize(
    ("edit", "queues"),
    [
        (team("b", 9, cohort="c"), ""),
        (team("new", 0, cohort="c"), ""),
        ([Drain("n8", nodes=("n8",), at_ms=START_MS + 10**9)], ""),
        ([Brake(ADMISSIONS)], ""),
        (team("b", 8, cohort="c", terms=Terms(notice_ms=5)), "b"),
    ],
    ids=["quota", "new queue", "drain", "pause", "terms"],
)
def test_other_workloads_are_left_as_they_are(lab, edit, queues):
    for item in edit:
        lab.state.set_config(ref_of(item), item)
    assert "".join({uid[0] for uid in lab.state.settle_config()}) == queues


def test_quota_that_a_sibling_gains_is_lent_at_once(lab):
    lab.apply(*team("idle", 16, cohort="c"))
    assert len(lab.admitted()) == 4


def test_a_lending_limit_moves_use_between_a_queue_and_its_cohort(lab):
    lab.apply(*team("b", 32, cohort="c", limits={"lending_limit": 0}))
    assert (lab.used("a"), lab.used("b")) == (8, 32)
    lab.finish("b1", "b2")
    assert lab.used("a") == 8
    lab.apply(*team("b", 32, cohort="c", limits={"lending_limit": 16}))
    assert lab.used("a") == 24


def test_a_raised_borrowing_limit_of_a_cohort_wakes_the_queues_in_it():
    def middle(limit):
        return Queue("Cohort/c", "Cohort/top", team("x", 0, limits={"borrowing_limit": limit})[0].resource_groups)

    lab = Lab(nodes(4), middle(0), *team("a", 8, cohort="c"), *team("lender", 24, cohort="top"))
    lab.submit(*jobs(4))
    lab.apply(middle(16))
    assert lab.used("a") == 24


def test_a_new_queue_takes_the_work_that_named_it_also_through_a_route_or_in_place_of_a_native_one(lab):
    lab.apply(
        Route("r", rules=(RouteRule(queues=("missing", "late")),)), Queue("Queue/late", stop_policy=StopPolicy.HOLD)
    )
    lab.submit(job("bare", queue="late"), job("routed", queue="", route="r"))
    lab.apply(*team("late", 16))
    assert lab.used("late") == 16


def test_more_private_quota_in_a_cohort_wakes_the_queues_in_it():
    def middle(gpus):
        return Queue("Cohort/c", "Cohort/top", quota(gpus, lending_limit=0))

    lab = Lab(nodes(2), middle(8), *team("a", 0, cohort="c"))
    lab.submit(job("large", "2x8"))
    lab.apply(middle(16))
    assert lab.admitted() == ["large"]


def test_work_behind_a_reservation_starts_once_an_edit_ends_that():
    lab = Lab(nodes(4), *team("a", 16), local("other"))
    lab.run(job("first"))
    lab.submit(job("large", "2x8", "other"))
    lab.wait(700)
    lab.submit(job("small"))
    assert lab.why("small") == "BEHIND"
    lab.apply(local("other", stop_policy=StopPolicy.HOLD))
    assert lab.state_of("small") == "ADMITTED"
