"""Queues that are moved, renamed or deleted change no past time, and keep their score and their running work."""

import pytest

from moorage.model.errors import MoorageError
from moorage.model.value import replace
from tests.support.budget_builders import HOUR, budgeted, fleet, lab_of, work
from tests.support.builders import nodes, queue_refs
from tests.support.lab import Lab


@pytest.fixture
def lab():
    lab = lab_of(2, budgeted("x", 1), budgeted("y", 1), budgeted("p", 1, parent="x"))
    lab.run(work("p1"))
    lab.wait(HOUR)
    return lab


def used_hours(lab, queue):
    return round(lab.queue(f"Queue/{queue}").budget.used_gpu_ms / 3.6e6, 3)


def paths(lab):
    held = [each for each in lab.stored.intervals.values() if each.funding.name == "FUNDED"]
    return [[name.removeprefix("Queue/") for name in (each.queue, *each.ancestors)] for each in held]


def test_a_moved_queue_takes_its_score_along_and_leaves_its_past_where_it_was(lab):
    lab.apply(budgeted("p", 1, parent="y"))
    assert paths(lab) == [["p", "x", "lab"], ["p", "y", "lab"]]
    assert (used_hours(lab, "p"), lab.status("p1").attempt) == (8, 1)


@pytest.mark.parametrize("relabelled_first", [False, True])
def test_a_renamed_queue_keeps_its_score_and_its_work_whenever_that_is_relabelled(lab, relabelled_first):
    protected_until_ms = lab.status("p1").protected_until_ms
    lab.apply(replace(budgeted("q", 1, parent="x"), former_names=("p",)))
    if relabelled_first:
        lab.submit(work("p1", queue="q"))
    lab.apply(removed_config=queue_refs("Queue/p"))
    lab.submit(work("p1", queue="q"), work("p2"))
    lab.restart()
    lab.wait(HOUR)
    assert [(lab.status(uid).queue, lab.status(uid).attempt) for uid in ("p1", "p2")] == [("Queue/q", 1)] * 2
    assert (lab.status("p1").protected_until_ms, used_hours(lab, "q")) == (protected_until_ms, 24)


def test_a_deleted_queues_use_stays_in_its_parents_score_until_it_leaves_the_window(lab):
    lab.finish("p1")
    lab.apply(removed_config=queue_refs("Queue/p"))
    lab.restart()
    assert used_hours(lab, "x") == 8
    lab.wait(8 * 24 * HOUR)
    lab.restart()
    assert (used_hours(lab, "x"), [key for key in lab.state.notes if key.startswith("deleted/")]) == (0, [])


def test_a_run_whose_queue_is_gone_can_be_relabelled_to_another_of_the_same_quota(lab):
    lab.apply(budgeted("q", 1, parent="x"), removed_config=queue_refs("Queue/p"))
    lab.submit(work("p1", queue="q"))
    assert (lab.status("p1").queue, lab.status("p1").attempt) == ("Queue/q", 1)


def test_relabelling_to_any_other_queue_still_stops_it(lab):
    lab.submit(work("p1", queue="y"))
    assert (lab.status("p1").queue, lab.status("p1").attempt) == ("Queue/y", 2)


def test_a_queue_with_a_percentage_can_be_renamed_although_both_stand_for_a_moment():
    lab = Lab(nodes(1), fleet(), budgeted("a", percent=70), budgeted("b", percent=30))
    lab.apply(replace(budgeted("c", percent=30), former_names=("b",)))
    assert [lab.queue(f"Queue/{each}").budget.share for each in "abc"] == pytest.approx([0.7, 0.3, 0])
    with pytest.raises(MoorageError, match="add up to 110%"):
        lab.apply(replace(budgeted("c", percent=40), former_names=("b",)))
    lab.apply(removed_config=queue_refs("Queue/b"))
    assert lab.queue("Queue/c").budget.share == pytest.approx(0.3)


def test_a_score_outlasts_a_second_rename_and_the_end_of_the_former_names(lab):
    lab.finish("p1")
    for old, new in ("pq", "qr"):
        lab.apply(replace(budgeted(new, 1, parent="x"), former_names=(old,)), removed_config=queue_refs(f"Queue/{old}"))
    assert used_hours(lab, "r") == 8
    lab.apply(budgeted("r", 1, parent="x"))
    lab.restart()
    assert used_hours(lab, "r") == 8
