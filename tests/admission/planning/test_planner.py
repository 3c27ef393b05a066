"""Rules that hold alike under quota and budgets, and alike for the cycle and for those who only ask."""

import pytest

from moorage.model.admission import ApplyRequest, SubmitRequest
from moorage.model.config import Terms
from moorage.model.federation import Prospect
from moorage.model.placement import ProposeRequest
from moorage_admission.core.cluster.replica_feed import ReplicaFeed
from moorage_admission.core.federation.offers import Offers
from moorage_admission.core.state.verify import verify
from moorage_placement.core.replica import Replica
from tests.support.budget_builders import HOUR, budgeted, fleet, lab_of, work
from tests.support.builders import HIGH, WITHIN, job, node, nodes, quota, team
from tests.support.lab import Lab


def offer_for(lab, spec):
    """Asks as a hub does, and checks that asking has changed nothing."""
    lab.step()
    lab.settle()
    state, revision = lab.state, lab.state.revision
    offers = Offers(state, lab.scheduler.refusals, [(state.newcomer(state.completed(spec)[0]), True)])
    lab.replica = Replica()
    for change in ReplicaFeed(state.fleet).take_changes():
        lab.replica.propose(ProposeRequest(change))
    while request := offers.next_request():
        request.on_answers(lab.replica.propose(ProposeRequest(None, request.gangs, lab.now_ms)).answers, False)
    [offer] = offers.offers
    assert state.revision == revision
    verify(state)
    return offer


def under_quota():
    lab = Lab(nodes(1), *team("a", terms=Terms(reserve_after_ms=0)))
    lab.run(job("blocker", max_exec_ms=600_000, grace_ms=200_000))
    return lab, job("next")


def under_budgets():
    lab = lab_of(1)
    lab.run(work("a1", source="runner", grace_ms=200_000))
    lab.wait(5 * HOUR)
    return lab, work("b1")


@pytest.mark.parametrize("blocked", [under_quota, under_budgets])
def test_an_offer_promises_the_time_that_the_workload_is_then_given(blocked):
    lab, spec = blocked()
    offer = offer_for(lab, spec)
    lab.submit(spec)
    assert offer.prospect is Prospect.PROMISES
    assert offer.promised_at_ms == lab.status(spec.uid).reservation.promised_at_ms


def test_an_offer_to_evict_evicts_nobody():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("low"))
    assert offer_for(lab, job("high", priority=HIGH)).prospect is Prospect.EVICTS
    assert lab.state_of("low") == "RUNNING"


@pytest.mark.parametrize(("strict", "started"), [(False, ["a-running", "b-small"]), (True, ["a-running"])])
def test_strict_order_holds_for_funded_starts(strict, started):
    lab = Lab(
        nodes(2),
        fleet(strict_fifo=strict, resource_groups=quota(16)),
        budgeted("a", 1),
        budgeted("b", 1),
        budgeted("c", 1),
    )
    lab.submit(work("a-running"))
    lab.submit(work("c-never", "3x8"), work("b-small"))
    assert lab.admitted() == started


@pytest.mark.parametrize(("answer_takes_hours", "victims"), [(0, {"a1": 1}), (5, {})])
def test_a_funded_start_evicts_only_whom_the_scores_allow_when_its_plan_arrives(answer_takes_hours, victims):
    lab = lab_of(3)
    lab.submit(work("a1"))
    lab.wait(9 * HOUR)
    lab.submit(work("b1", "2x8"))
    lab.step(SubmitRequest(workloads=(work("b2"),)))
    [response] = lab.answers
    assert [each.id for each in response.answers[0].plan.victims] == ["a1"]
    lab.now_ms += answer_takes_hours * HOUR * 1000
    lab.step(ApplyRequest(nodes=(node("no-gpus", 0),)), lab.answers.pop())
    assert lab.evictions() == victims
