"""Which bookings are accepted, on which nodes, and what a refusal says."""

from datetime import UTC, datetime

import pytest

from moorage.model.config import Booking, Budget, BudgetChange, Drain, Queue, ScheduledBudget, Terms
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import BLOCK, SUBBLOCK
from moorage.model.utc import shown_utc
from moorage.model.value import replace
from tests.support.booking_builders import at, booked_nodes, booking, cancel_booking, earliest_s, refusal_of
from tests.support.budget_builders import HOUR, budgeted, fleet, lab_of, work
from tests.support.builders import cohort, flavor, group, job, node, nodes, quota, team
from tests.support.lab import Lab

DAY = 24 * HOUR
A = "ClusterQueue/a"


def limited(queue, gpus):
    return replace(queue, terms=replace(queue.terms, max_booked_gpus=gpus))


def starts_exactly_at(lab, asked, start_s):
    """A second sooner is refused, and that start is accepted."""
    length_ms = asked.end_at_ms - asked.start_at_ms
    sooner = replace(asked, start_at_ms=at(start_s - 1), end_at_ms=at(start_s - 1) + length_ms)
    assert earliest_s(refusal_of(lab, sooner)) == start_s
    lab.apply(replace(asked, start_at_ms=at(start_s), end_at_ms=at(start_s) + length_ms))


@pytest.mark.parametrize(
    "text", ["1970-01-01T00:00:00", "2000-02-29T23:59:59", "2100-03-01T00:00:01", "2427-12-31T12:00:00"]
)
def test_times_are_written_as_the_standard_library_reads_them(text):
    assert shown_utc(int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp() * 1000)) == f"{text}Z"


def test_a_first_booking_needs_no_limit_to_be_set():
    for lab, queue in ((lab_of(4), "Queue/a"), (Lab(nodes(4)), A), (Lab(nodes(2), Queue("Queue/a")), "Queue/a")):
        lab.apply(booking(queue=queue))
        [entry] = lab.state.calendar.entries()
        assert (entry.kind.name, entry.owner, len(entry.nodes), entry.start_at_ms) == ("BOOKING", "paper", 2, at(HOUR))


def test_one_request_can_bring_the_nodes_the_queue_and_the_booking():
    assert len(booked_nodes(Lab(nodes(4), fleet(), budgeted("a", 1), booking()))) == 2


def test_a_refused_booking_leaves_the_rest_of_its_request_undone():
    lab = lab_of(4)
    refusal_of(lab, budgeted("c", 1), booking(name="fine"), booking(5))
    assert "Queue/c" not in lab.state.tree
    assert not lab.state.catalog.bookings


def test_applying_it_again_changes_nothing_and_nodes_from_a_client_are_ignored():
    lab = lab_of(4)
    lab.apply(booking(nodes=("n4", "elsewhere")))
    assert booked_nodes(lab) == {"n1", "n2"}
    lab.wait(1.5 * HOUR)
    history = len(lab.stored.history)
    lab.apply(booking(by="bo", nodes=("n3", "n4")))
    assert (booked_nodes(lab), len(lab.stored.history)) == ({"n1", "n2"}, history)


def test_it_can_be_changed_until_it_begins():
    lab = lab_of(4)
    lab.apply(booking(4))
    lab.apply(booking(3))
    lab.wait(HOUR)
    assert "has begun" in refusal_of(lab, booking(4)).message
    assert len(booked_nodes(lab)) == 3


def test_a_dry_run_books_nothing():
    lab = lab_of(4)
    lab.dry_run(booking())
    assert not lab.state.catalog.bookings


def test_a_booking_in_the_past_is_told_a_start_that_still_works_after_a_moment():
    lab = lab_of(4)
    error = refusal_of(lab, booking(start_s=-HOUR, for_s=2 * HOUR))
    assert "in the past" in error.message
    lab.wait(30)
    lab.apply(booking(start_s=earliest_s(error)))


def test_a_booking_from_a_moment_ago_begins_at_once():
    lab = lab_of(4)
    lab.apply(booking(start_s=-2))
    assert lab.open_intervals() == ["booking/paper"]


def test_it_waits_for_protection_notice_grace_and_a_disruption_budget():
    lab = lab_of(2, notice_s=60)
    lab.run(work("b1", source="runner", grace_ms=30_000), work("b2", source="runner", disruption_budgets={"pdb": 1}))
    starts_exactly_at(lab, booking(1), 8 * HOUR + 90)
    cancel_booking(lab)
    starts_exactly_at(lab, booking(2), 9 * HOUR + 60)


def test_it_comes_after_a_promised_run():
    lab = lab_of(2)
    lab.submit(work("b1", "2x8"))
    lab.wait(4 * HOUR)
    lab.submit(work("a1", "2x8"))
    assert lab.status("a1").reservation.promised_at_ms == at(8 * HOUR)
    assert earliest_s(refusal_of(lab, booking(1, start_s=9 * HOUR))) == 16 * HOUR


def test_it_fits_between_windows_and_other_bookings_with_time_to_leave():
    lab = lab_of(2, notice_s=60)
    lab.apply(booking(name="first"), Drain("work", ("n1",), at_ms=at(3 * HOUR), until_ms=at(5 * HOUR)))
    starts_exactly_at(lab, booking(for_s=HOUR / 2, name="short"), 2 * HOUR + 90)
    assert earliest_s(refusal_of(lab, booking())) == 5 * HOUR


def test_a_drain_with_no_end_leaves_no_start():
    lab = lab_of(2)
    lab.apply(Drain("broken", ("n1",)))
    assert "no start would work" in refusal_of(lab, booking()).message


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        (booking(5), "can use 4 at most"),
        (booking(queue="Queue/nobody"), "Queue/nobody does not exist"),
        (booking(required_level="no-such-level"), "no node has the level"),
        (booking(node_labels={"pool": "none"}), "no node has pool=none"),
        (booking(4, for_s=7 * DAY), "its budget is worth 2,688.0"),
    ],
)
def test_what_could_never_be_booked_is_told_why(asked, said):
    assert said in refusal_of(lab_of(4), asked).message


def test_its_nodes_have_one_shape_unless_its_labels_allow_more():
    mixed = [node("big", labels={"mine": "yes"}), node("small", 4, labels={"mine": "yes"}), Queue("Queue/a")]
    lab = Lab(mixed[:2], mixed[2])
    assert "of one shape" in refusal_of(lab, booking()).message
    lab.apply(booking(node_labels={"mine": "yes"}))
    assert booked_nodes(lab) == {"big", "small"}


def test_its_nodes_lie_close_together_and_in_one_domain_if_it_asks():
    spread = [node("a1", block="a"), *nodes(2, "b", block="b"), node("b3", block="b", subblock="s2")]
    lab = Lab(spread, Queue("Queue/a"))
    lab.apply(booking())
    assert booked_nodes(lab) == {"b1", "b2"}
    assert "no start would work" in refusal_of(lab, booking(3, required_level=SUBBLOCK)).message
    lab.apply(booking(3, required_level="block"))
    assert (booked_nodes(lab), lab.state.catalog.bookings["paper"].required_level) == ({"b1", "b2", "b3"}, BLOCK)


def test_it_takes_nodes_of_a_flavor_in_which_its_queue_has_quota():
    pools = [*nodes(2, "x", labels={"pool": "x"}), *nodes(2, "y", labels={"pool": "y"})]
    lab = Lab(pools, flavor("x"), flavor("y"), *team("a", groups=[group(x=8, y=16)]))
    lab.apply(booking(queue=A))
    assert booked_nodes(lab) == {"y1", "y2"}


def test_the_limit_of_every_queue_above_holds_at_one_time():
    lab = lab_of(8)
    lab.apply(limited(fleet(), 24), booking(name="first", queue="Queue/b"))
    assert "Queue/lab would have 32 GPUs booked" in refusal_of(lab, booking()).message
    assert "no start would work" in refusal_of(lab, booking(4)).message
    starts_exactly_at(lab, booking(), 2 * HOUR)


def test_a_queue_books_no_more_than_its_nominal_quota_and_its_protected_runs_count():
    lab = Lab(
        nodes(6), *team("a", 16, cohort="c", terms=Terms(min_runtime_ms=2 * HOUR * 1000)), *team("b", 32, cohort="c")
    )
    assert "no start would work" in refusal_of(lab, booking(3, queue=A)).message
    lab.run(job("a1"))
    starts_exactly_at(lab, booking(queue=A), 2 * HOUR)


def test_a_set_limit_reaches_the_cohorts_own_quota_but_never_another_queues():
    queue, local = team("a", 8, cohort="c")
    lab = Lab(nodes(4), cohort("c", 8), limited(queue, 32), local, *team("b", 16, cohort="c"))
    assert "can book 16 nvidia.com/gpu" in refusal_of(lab, booking(3, queue=A)).message
    lab.apply(booking(2, queue=A))


def test_a_set_limit_lets_a_queue_with_no_budget_book():
    course = Queue("Queue/a", "Queue/lab", budget=Budget())
    lab = lab_of(4, course, budgeted("b", 1))
    assert "budget is worth 0" in refusal_of(lab, booking()).message
    lab.apply(limited(course, 16), booking())


def test_it_leaves_the_fast_lanes_reserve():
    assert "fast lane" in refusal_of(lab_of(2, reserve_gpus=1), booking()).message


def test_a_chain_of_bookings_gets_no_more_than_the_budget_is_worth():
    lab = lab_of(2, budgeted("a", percent=10), budgeted("b", percent=90))
    worth_s = 0.1 * lab.state.usage.windows.span_ms / 1000
    lab.apply(booking(start_s=0, for_s=worth_s))
    lab.wait(worth_s + 60)
    lab.restart()
    error = refusal_of(lab, booking(start_s=worth_s + 120, for_s=worth_s / 2))
    assert "its budget is worth" in error.message
    assert earliest_s(error) == 10 * worth_s


def test_many_brief_bookings_count_for_the_time_that_they_keep_funded_work_away():
    lab = lab_of(2, budgeted("a", percent=10), budgeted("b", percent=90))
    lab.apply(*(booking(start_s=n * 8 * HOUR, for_s=1, name=f"brief{n}") for n in (1, 2)))
    assert "each booking counts for 8h" in refusal_of(lab, booking(start_s=DAY, for_s=1)).message


@pytest.mark.parametrize("cancels", [True, False])
def test_putting_a_booking_off_just_before_its_start_uses_up_the_limit_but_a_quick_correction_does_not(cancels):
    lab = lab_of(2, budgeted("a", percent=10), budgeted("b", percent=90))
    for start_s in (1 * HOUR, 2 * HOUR, 3 * HOUR, 7 * HOUR, 13 * HOUR):
        lab.apply(booking(start_s=start_s))
        lab.wait(6 * HOUR if start_s > 3 * HOUR else 1)
        if cancels:
            cancel_booking(lab)
    assert "its budget is worth" in refusal_of(lab, booking(start_s=19 * HOUR, name="next")).message


def test_a_queue_has_a_bounded_number_of_bookings():
    lab = Lab(nodes(1), Queue("Queue/a"))
    lab.apply(*(booking(1, start_s=n * 2 * HOUR, name=f"b{n}") for n in range(1, 101)))
    assert "has 100 bookings already" in refusal_of(lab, booking(1, start_s=DAY * 30)).message


def test_a_cluster_cannot_make_a_booking_and_shadow_mode_takes_none():
    lab = lab_of(2)
    [problem] = lab.sync(booking(), nodes=tuple(nodes(2)), complete=True).problems
    assert "only Apply can make" in problem.message
    lab = lab_of(2)
    lab.sync(nodes=tuple(nodes(2)), complete=True, shadow=True)
    assert "shadow mode" in refusal_of(lab, Booking("paper", "Queue/a", 1, "", {}, at(60), at(120))).message


@pytest.mark.parametrize(
    ("asked", "field"), [({"required_level": "rack"}, "required_level"), ({"node_labels": {"a": "b"}}, "node_labels")]
)
def test_a_level_or_a_label_that_no_node_has_is_blamed(asked, field):
    error = refusal_of(lab_of(4), booking(**asked))
    assert (error.field, error.message.startswith("no node has")) == (field, True)


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_request_that_may_only_create_does_not_replace_a_booking(dry_run):
    lab = lab_of(4)
    lab.apply(booking(1), create_only=True)
    with pytest.raises(MoorageError) as raised:
        lab.apply(booking(2, queue="Queue/b"), create_only=True, dry_run=dry_run)
    assert (raised.value.reason, raised.value.field) == (Reason.ALREADY_EXISTS, "name")
    assert lab.state.catalog.bookings["paper"].queue == "Queue/a"


def test_quota_that_passes_from_a_run_to_a_promise_counts_once():
    lab = lab_of(4, notice_s=60, resource_groups=quota(32))
    lab.submit(work("b1", "2x8"))
    lab.submit(work("a1", "3x8"))
    promised_at_ms = lab.status("a1").reservation.promised_at_ms
    assert "have 24 then" in refusal_of(lab, booking(2, 600, 12 * HOUR)).message
    lab.apply(booking(1, 600, 12 * HOUR))
    lab.wait(9 * HOUR)
    assert 0 < lab.status("a1").admitted_at_ms <= promised_at_ms


def test_a_temporary_budget_buys_no_time_after_it_expires():
    lab = lab_of(4, budgeted("a", 1), budgeted("b", 9))
    lab.apply(BudgetChange("Queue/a", Budget(weight=9), expires_at_ms=at(3 * DAY)))
    for start_s in (2 * DAY, 30 * DAY):
        assert "its budget is worth 537.6" in refusal_of(lab, booking(2, start_s, 2 * DAY)).message
    lab.apply(booking(2, HOUR, 2 * DAY))


@pytest.mark.parametrize(("changed", "weight"), [("Queue/a", 9), ("Queue/b", 1)])
def test_a_scheduled_budget_can_be_booked_from_its_start(changed, weight):
    lab = lab_of(4, budgeted("a", 1), budgeted("b", 9))
    later = ScheduledBudget(at(3 * DAY), Budget(weight=weight))
    lab.apply(BudgetChange(changed, scheduled=(later,), only_scheduled=True))
    assert earliest_s(refusal_of(lab, booking(2, HOUR, 2 * DAY))) == 3 * DAY
    lab.apply(booking(2, 3 * DAY, 2 * DAY))
