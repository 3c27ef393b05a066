"""Attempts that run although the ledger does not have them."""

import pytest

from moorage.model.admission import Observation, ReportRequest
from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import Ranks, Requirement, Selector
from tests.support.budget_builders import funding, lab_of, work
from tests.support.builders import flavor, group, job, node, nodes, team
from tests.support.lab import Lab


def found(uid, attempt, *names):
    return Observation(uid, attempt, Seen.FOUND, found=(Ranks(names),))


def restored(lab, *specs, news=()):
    """The adapter's first view after a restore."""
    fleet = tuple(lab.state.fleet.nodes.values())
    lab.down_for(100)
    lab.sync(nodes=fleet, workloads=specs, observations=tuple(news))
    lab.now_ms += 1_000
    assert lab.sync(complete=True).problems == ()


def mirrored(fleet, *config, running=()):
    lab = Lab([], *config)
    lab.sync(nodes=tuple(fleet), workloads=running, complete=True)
    return lab


def own(name, size="1x8", **fields):
    return job(name, size, source="kubernetes", **fields)


def test_new_work_keeps_its_nodes_and_is_charged_from_when_what_was_there_stops_being():
    lab = mirrored(nodes(1), running=(own("gone"),))
    restored(lab, own("new"), news=[found("new", 3, "n1")])
    assert (lab.state_of("gone"), lab.state_of("new"), lab.status("new").attempt) == ("CANCELLED", "ADMITTED", 3)
    assert (lab.gpu_seconds("gone"), lab.gpu_seconds("new"), lab.used("a")) == (8 * 101, 0, 8)


def test_an_attempt_that_cannot_be_where_the_ledger_has_it_goes_back_in_line():
    lab = mirrored(nodes(1), running=(own("evicted"),))
    restored(lab, own("evicted"), own("urgent"), news=[found("urgent", 1, "n1")])
    status = lab.status("evicted")
    assert (status.state.name, status.stop.cause.name, status.failures) == ("PENDING", "OUTDATED", 0)
    assert lab.open_intervals() == ["urgent"]


def test_a_neighbour_that_still_fits_stays():
    lab = mirrored(nodes(1), running=(own("old", "1x4"),))
    restored(lab, own("old", "1x4"), own("new", "1x4"), news=[found("new", 1, "n1")])
    assert lab.admitted() == ["new", "old"]


def test_two_that_have_changed_places_both_run_on():
    lab = mirrored(nodes(2), running=(own("a"), own("b")))
    lab.see("STARTED", "a", "b")
    [was_a], [was_b] = lab.nodes_of("a"), lab.nodes_of("b")
    restored(lab, own("a"), own("b"), news=[found("a", 2, was_b), found("b", 2, was_a)])
    assert (lab.nodes_of("a"), lab.nodes_of("b"), lab.admitted()) == ([was_b], [was_a], ["a", "b"])


def test_a_rank_that_was_repaired_since_is_followed_in_the_same_attempt():
    lab = mirrored(nodes(3), running=(own("w", "2x8"),))
    lab.see("STARTED", "w")
    first, _ = before = lab.nodes_of("w")
    [spare] = {"n1", "n2", "n3"} - set(before)
    restored(lab, own("w", "2x8"), news=[found("w", 1, first, spare)])
    assert (lab.nodes_of("w"), lab.state_of("w"), lab.gpu_seconds("w")) == ([first, spare], "RUNNING", 16 * 101)


def test_a_rank_with_no_pod_gets_a_node_unless_it_has_finished():
    lab = mirrored(nodes(2))
    finished = Observation("w", 1, Seen.RANKS_FINISHED, ranks=(0,))
    restored(lab, own("w", "3x8"), news=[found("w", 1, "", "n2", ""), finished])
    assert (lab.nodes_of("w"), lab.used("a")) == (["", "n2", "n1"], 16)


def test_it_takes_the_flavor_of_its_nodes_even_past_its_quota():
    fleet = [node("n1", labels={"pool": "x"}), node("n2", labels={"pool": "y"})]
    lab = mirrored(fleet, flavor("x"), flavor("y"), *team("a", groups=[group(x=8, y=0)]))
    restored(lab, own("w"), news=[found("w", 1, "n2")])
    assert [each.flavor for each in lab.status("w").usage if each.gpus] == ["y"]


@pytest.mark.parametrize("queue", ["missing", "closed"])
def test_with_no_queue_to_take_it_it_runs_on_and_spends_nobodys_quota(queue):
    others = Selector((Requirement("team", "In", ("other",)),))
    lab = mirrored(nodes(1), *team("a"), *team("closed", namespace_selector=others))
    restored(lab, own("w", queue=queue, required="rack"), own("next"), news=[found("w", 1, "n1")])
    assert (lab.admitted(), lab.why("next"), lab.used("closed")) == (["w"], "FULL_NOW", 0)
    assert "closed" not in lab.status("w").usage[0].queue


def test_under_budgets_it_is_funded_and_protected():
    lab = lab_of(1)
    lab.submit(work("a1", source="runner"))
    lab.send(ReportRequest(observations=(found("a1", 2, "n1"),)))
    assert (funding(lab, "a1"), lab.status("a1").protected_until_ms) == ("FUNDED", lab.now_ms + 8 * 3_600_000)


@pytest.mark.parametrize("news", [found("w", 0, "n1"), found("w", 2), found("w", 2, "n1", "n1"), found("w", 2, "\0")])
def test_a_report_that_does_not_fit_the_workload_changes_nothing(news):
    lab = Lab(nodes(1))
    lab.run(job("w"))
    before = lab.status("w")
    [problem] = lab.send(ReportRequest(observations=(news,))).problems
    assert (problem.reason, lab.status("w")) == ("INVALID_FIELD", before)
