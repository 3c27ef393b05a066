"""Maintenance."""

import pytest

from moorage.model.config import Drain, ObjectRef, ref_of
from moorage.model.fleet import SUBBLOCK, Taint
from moorage_admission.core.queries.views import node_view
from tests.support.budget_builders import HOUR, budgeted, funding, lab_of, seconds, work
from tests.support.builders import job, node, nodes, settings, team
from tests.support.lab import Lab


def test_work_leaves_a_drained_node_as_its_protection_ends():
    lab = lab_of(2, budgeted("a", 1), budgeted("n"), notice_s=60)
    lab.submit(work("a1", "1x4"), work("n1", "1x4"))
    lab.wait(HOUR)
    lab.apply(Drain("d", ("n1",), by="ops"))
    lab.wait(60)
    assert (lab.nodes_of("a1"), lab.nodes_of("n1")) == (["n1"], ["n2"])
    view = node_view(lab.state, "n1")
    assert (view.drain, seconds(view.empty_at_ms)) == ("drained by ops", 8 * HOUR)
    lab.restart()
    lab.wait(7 * HOUR - 61)
    assert (lab.state_of("a1"), lab.status("a1").stop.cause.name) == ("STOPPING", "MAINTENANCE")
    lab.wait(1)
    assert lab.nodes_of("a1") == ["n2"]


def test_no_new_protection_reaches_past_the_deadline():
    lab = lab_of(1)
    lab.apply(Drain("d", ("n1",), at_ms=lab.now_ms + 2 * HOUR * 1000))
    lab.submit(work("a1", "1x4"), work("b1", "1x4", min_runtime_ms=HOUR * 1000))
    assert [funding(lab, uid) for uid in ("a1", "b1")] == ["UNFUNDED", "FUNDED"]
    lab.wait(2 * HOUR)
    assert lab.admitted() == []


def test_at_the_deadline_even_protected_work_leaves_after_notice():
    lab = lab_of(1, notice_s=60)
    lab.submit(work("a1"))
    lab.apply(Drain("d", ("n1",), at_ms=lab.now_ms + HOUR * 1000))
    lab.wait(HOUR - 60)
    assert seconds(lab.status("a1").stop.leave_at_ms) == HOUR
    lab.wait(60)
    assert lab.state_of("a1") == "PENDING"


def test_a_domain_drains_by_its_labels_and_undraining_reverses_it():
    lab = Lab([node("n1"), node("n2"), node("n3", subblock="s2")], *team("a"))
    lab.submit(*(job(f"a{number}", source="") for number in range(3)))
    lab.apply(Drain("d", labels={SUBBLOCK: "s1"}))
    assert [lab.nodes_of(uid) for uid in lab.admitted()] == [["n3"]]
    lab.apply(removed_config=(ObjectRef("drains", "d"),))
    assert (len(lab.admitted()), node_view(lab.state, "n1").drain) == (3, "")


@pytest.mark.parametrize(
    ("sign", "leaves_s"),
    [
        ({"taints": (Taint("repair", "", "PreferNoSchedule"),)}, 0),
        ({"conditions": ("GpuFault",)}, 0),
        ({"labels": {"maintenance-at": "1000003600"}}, HOUR),
    ],
)
def test_a_configured_taint_condition_or_label_drains_a_node(sign, leaves_s):
    signs = settings(drain_taints=("repair",), drain_conditions=("GpuFault",), drain_time_labels=("maintenance-at",))
    lab = Lab(nodes(1), *team("a"), signs)
    lab.now_ms = 1_000_000_000_000
    lab.submit(job("a1", source=""))
    lab.apply(nodes=[node("n1", **sign)])
    if leaves_s:
        lab.wait(leaves_s - 1)
        assert lab.admitted() == ["a1"]
        lab.wait(1)
    assert lab.admitted() == []
    lab.apply(nodes=[node("n1")])
    assert lab.admitted() == ["a1"]


def test_a_drain_shortens_the_protection_that_is_shown_and_tells_the_owner_and_undoing_it_gives_that_back():
    lab = lab_of(1, notice_s=60)
    lab.run(work("a1"))
    full_ms, at_ms = lab.status("a1").protected_until_ms, lab.now_ms + 3_600_000
    lab.apply(drain := Drain("d", ("n1",), at_ms=at_ms))
    lab.restart()
    assert (lab.status("a1").protected_until_ms, lab.status("a1").drain_at_ms) == (at_ms - 60_000, at_ms)
    assert lab.events("a1").count("DRAIN_SET") == 1
    assert any("cuts its protection short" in each for each in lab.explain("a1").advice)
    lab.apply(removed_config=(ref_of(drain),))
    assert (lab.status("a1").protected_until_ms, lab.status("a1").drain_at_ms) == (full_ms, 0)


def test_work_that_waits_only_for_drained_nodes_is_not_told_that_it_never_fits():
    lab = lab_of(2)
    lab.apply(drain := Drain("d", ("n1",)))
    lab.submit(work("a-wide", "2x8"), work("a-too-wide", "3x8"))
    assert (lab.why("a-wide"), lab.why("a-too-wide")) == ("FULL_NOW", "NEVER_FITS")
    lab.apply(removed_config=(ref_of(drain),))
    assert lab.admitted() == ["a-wide"]
