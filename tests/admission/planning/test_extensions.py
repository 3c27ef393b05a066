"""Lengthening a run's protection."""

import pytest

from moorage.model.admission import ExtendRequest, WorkloadRef
from moorage.model.config import Drain, Queue, Terms
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from tests.support.booking_builders import at, booked_nodes, booking, using
from tests.support.budget_builders import HOUR, budgeted, lab_of, seconds, work
from tests.support.builders import job, node, nodes, quota, team
from tests.support.lab import Lab


def running(node_count=1):
    """Protected for 8 h, under a cap of 24 h."""
    terms = Terms(min_runtime_ms=8 * HOUR * 1000, max_min_runtime_ms=24 * HOUR * 1000, notice_ms=0)
    lab = Lab(nodes(node_count), Queue("Queue/lab", terms=terms), budgeted("a", 1), budgeted("b", 1))
    lab.submit(work("a1"))
    return lab


def extend(lab, hours, uid="a1"):
    response = lab.send(ExtendRequest(workload=WorkloadRef(uid), by_ms=round(hours * HOUR * 1000)))
    return seconds(response.protected_until_ms) / HOUR


def refusal(lab, hours, uid="a1"):
    before = lab.status(uid).protected_until_ms
    with pytest.raises(MoorageError) as raised:
        extend(lab, hours, uid)
    assert lab.status(uid).protected_until_ms == before
    return raised.value.message


def test_an_extended_run_is_safe_until_its_new_end_even_after_a_restart():
    lab = running()
    assert extend(lab, 4) == 12
    lab.restart()
    lab.wait(5 * HOUR)
    lab.submit(work("b1"))
    lab.wait(7 * HOUR - 1)
    assert lab.admitted() == ["a1"]
    lab.wait(1)
    assert lab.admitted() == ["b1"]


def test_the_cap_is_on_all_extensions_together():
    lab = running()
    extend(lab, 10)
    lab.wait(17 * HOUR)
    assert "Ask for 6h at most" in refusal(lab, 7)
    assert extend(lab, 6) == 24
    lab.wait(8 * HOUR)
    assert "It cannot be extended" in refusal(lab, 1)


def test_the_default_cap_leaves_no_room_and_the_refusal_says_how_to_raise_it():
    lab = lab_of(1)
    lab.submit(work("a1"))
    assert "an admin must raise maxMinRuntime in the manifest of Queue/a" in refusal(lab, 1)
    lab.apply(replace(budgeted("a", 1), terms=Terms(max_min_runtime_ms=9 * HOUR * 1000)))
    assert extend(lab, 1) == 9


def test_a_promise_is_not_put_off():
    lab = running()
    lab.wait(5 * HOUR)
    lab.submit(work("b1"))
    assert "the promise to default/b1" in refusal(lab, 1)


@pytest.mark.parametrize(
    "claim",
    [
        Drain("firmware", ("n1",), at_ms=at(10 * HOUR), until_ms=at(11 * HOUR)),
        booking(1, start_s=10 * HOUR, queue="Queue/b"),
    ],
)
def test_it_can_be_extended_up_to_a_window_or_a_booking(claim):
    lab = running()
    lab.apply(claim)
    assert "Ask for 2h at most" in refusal(lab, 3)
    assert extend(lab, 2) == 10


def test_only_a_funded_run_has_protection_to_lengthen():
    lab = running(2)
    lab.submit(work("a2", "2x8"), work("a3"))
    assert "is not running" in refusal(lab, 1, "a2")
    assert "runs unfunded" in refusal(lab, 1, "a3")


def test_no_run_is_extended_while_its_queue_borrows():
    fields = {"cohort": "c", "terms": Terms(min_runtime_ms=HOUR * 1000, max_min_runtime_ms=9 * HOUR * 1000)}
    lab = Lab(nodes(2), *team("a", 8, **fields), *team("b", 8, **fields))
    lab.run(job("a1"))
    assert extend(lab, 1) == 2
    lab.run(job("a2"))
    assert "borrows" in refusal(lab, 1)


def test_it_cannot_keep_quota_that_a_booking_of_other_nodes_needs():
    terms = Terms(min_runtime_ms=HOUR * 1000, max_min_runtime_ms=9 * HOUR * 1000, notice_ms=0)
    lab = Lab(nodes(2), *team("a", 8, terms=terms))
    lab.run(job("a1", source=""))
    lab.apply(booking(1, start_s=3 * HOUR, queue="ClusterQueue/a"))
    assert booked_nodes(lab).isdisjoint(lab.nodes_of("a1"))
    assert "the booking paper needs its quota. Ask for 2h at most" in refusal(lab, 4)
    assert extend(lab, 2) == 3
    lab.submit(using(job("booked")))
    lab.wait(3 * HOUR)
    assert lab.admitted() == ["booked"]


def two_runs_and_quota_for_one_beside_a_booking(**second):
    terms = Terms(min_runtime_ms=HOUR * 1000, max_min_runtime_ms=9 * HOUR * 1000, notice_ms=0)
    lab = Lab(nodes(3), *team("a", 16, terms=terms))
    lab.run(job("a1", source=""), job("a2", **second))
    lab.apply(booking(1, start_s=3 * HOUR, queue="ClusterQueue/a"))
    return lab


def test_a_run_that_can_be_gone_before_a_booking_leaves_its_quota_to_an_extension():
    lab = two_runs_and_quota_for_one_beside_a_booking(source="")
    assert extend(lab, 2, "a2") == 3
    assert extend(lab, 4) == 5
    assert "the booking paper needs its quota" in refusal(lab, 1, "a2")
    lab.submit(using(job("booked")))
    lab.wait(3 * HOUR)
    assert sorted(lab.admitted()) == ["a1", "booked"]


def test_a_run_that_would_still_be_leaving_when_a_booking_starts_does_not():
    lab = two_runs_and_quota_for_one_beside_a_booking(grace_ms=HOUR * 1000)
    assert extend(lab, 1.5, "a2") == 2.5
    assert "the booking paper needs its quota" in refusal(lab, 4)


def test_it_makes_way_for_the_promise_that_evicts_first_even_if_another_starts_first():
    terms = Terms(min_runtime_ms=8 * HOUR * 1000, max_min_runtime_ms=24 * HOUR * 1000, notice_ms=0)
    x1, x2, y1, y2 = (node(name, labels={"row": name[0], "seat": name[1]}) for name in ("x1", "x2", "y1", "y2"))
    lab = Lab([x1, x2, y1, y2], Queue("Queue/lab", terms=terms), budgeted("a", 1), budgeted("b", 9), budgeted("c", 9))
    lab.submit(work("a1", "2x8", select={"seat": "1"}))
    lab.wait(HOUR)
    lab.run(work("a-slow", select={"row": "y"}, source="runner", grace_ms=HOUR * 1000))
    lab.wait(HOUR / 2)
    lab.submit(work("a-quick"))
    lab.wait(4 * HOUR)
    lab.submit(work("b1", "2x8", select={"row": "x"}), work("c1", "2x8", select={"row": "y"}))
    lab.wait(2 * HOUR)
    promises = [lab.status(uid).reservation for uid in ("b1", "c1")]
    assert [(each.evict_at_ms, each.promised_at_ms) for each in promises] == [
        (at(9.5 * HOUR), at(9.5 * HOUR)),
        (at(9 * HOUR), at(10 * HOUR)),
    ]
    assert "the promise to default/c1. Ask for 1h at most" in refusal(lab, 1.5)


def test_it_can_be_extended_until_a_promise_of_other_nodes_needs_its_quota():
    terms = Terms(min_runtime_ms=8 * HOUR * 1000, max_min_runtime_ms=24 * HOUR * 1000, notice_ms=0)
    fleet = [node(name, labels={"row": name[0]}) for name in ("x1", "y1", "y2")]
    top = Queue("Queue/lab", resource_groups=quota(16), terms=terms)
    lab = Lab(fleet, top, budgeted("a", 1), budgeted("b", 9))
    lab.submit(work("a1", select={"row": "x"}))
    lab.wait(HOUR)
    lab.submit(work("a2", select={"row": "y"}))
    lab.wait(4 * HOUR)
    lab.submit(work("b1", "2x8", select={"row": "y"}))
    lab.wait(2 * HOUR)
    assert "the promise to default/b1" in (message := refusal(lab, 2)) and "Ask for 1h at most" in message
    assert extend(lab, 1) == 9
    lab.wait(2 * HOUR)
    assert lab.admitted() == ["b1"]
