"""A gang that loses a node keeps its other ranks where they are, or else goes back in line."""

import pytest

from moorage.model.admission import ApplyRequest, Observation, ObservationKind, ReportRequest, SubmitRequest
from moorage.model.fleet import BLOCK, Taint
from moorage.model.value import replace
from tests.support.builders import HIGH, WITHIN, job, node, nodes, team
from tests.support.lab import Lab

EVICTING = (Taint("broken", "", "NoExecute"),)


def lost(uid, *ranks, **fields):
    return ReportRequest(observations=(Observation(uid, kind=ObservationKind.RANKS_LOST, ranks=ranks, **fields),))


def gang_on_two_nodes(*spares, config=(), **fields):
    """Returns the lab, and the nodes of the ranks 0 and 1."""
    lab = Lab(nodes(2), *config)
    lab.run(job("gang", "2x8", **fields))
    lab.apply(nodes=spares)
    return lab, *lab.nodes_of("gang")


def test_a_short_not_ready_spell_moves_nothing_and_the_node_takes_nothing_new():
    lab = Lab(nodes(2))
    lab.run(job("gang", "2x4"), job("filler", "1x4"))
    before = lab.nodes_of("gang")
    lab.apply(nodes=[node("n1", not_ready=True), node("n2", not_ready=True), node("spare")])
    lab.submit(job("small", "1x1"))
    lab.wait(90)
    lab.apply(nodes=nodes(2))
    assert (lab.state_of("gang"), lab.nodes_of("gang"), lab.nodes_of("small")) == ("RUNNING", before, ["spare"])


def test_a_lost_rank_takes_the_spare_before_work_that_arrives_with_the_loss():
    lab, kept, broken = gang_on_two_nodes(node("spare"))
    lab.step(
        ApplyRequest(nodes=(node(broken, taints=EVICTING),)),
        SubmitRequest(workloads=(job("new", priority=HIGH),)),
        lost("gang", 1),
    )
    lab.settle()
    status = lab.status("gang")
    assert (lab.nodes_of("gang"), lab.admitted()) == ([kept, "spare"], ["gang"])
    assert (status.state.name, status.attempt, status.repairs, status.loss) == ("RUNNING", 1, 1, None)
    [entry] = (each for each in lab.stored.history if each.event == "REPAIRED")
    assert entry.ranks[0].nodes == (kept, "spare")


def test_a_plan_that_was_made_before_the_loss_does_not_take_the_spare():
    lab, kept, broken = gang_on_two_nodes(node("spare"))
    lab.step(SubmitRequest(workloads=(job("new"),)))
    lab.step(ApplyRequest(removed_nodes=(broken,)), lost("gang", 1), lab.answers.pop())
    lab.settle()
    assert (lab.nodes_of("gang"), lab.admitted()) == ([kept, "spare"], ["gang"])


@pytest.mark.parametrize("spare_in_block", [True, False])
def test_only_the_lost_rank_moves_and_only_within_its_block(spare_in_block):
    lab = Lab([each for number in range(3) for each in nodes(4, f"s{number}-", subblock=f"s{number}")])
    lab.run(job("gang", "12x8", required=BLOCK))
    before = lab.nodes_of("gang")
    lab.apply(nodes=[node("far", block="b0"), *[node("near", subblock="s9")] * spare_in_block])
    lab.apply(removed_nodes=(before[5],))
    lab.send(lost("gang", 5))
    if spare_in_block:
        assert lab.nodes_of("gang") == [*before[:5], "near", *before[6:]]
    else:
        assert (lab.state_of("gang"), lab.status("gang").stop.cause.name) == ("STOPPING", "NODE_LOST")


def test_a_repair_evicts_nobody_and_the_gang_requeues_with_no_backoff():
    lab, _, broken = gang_on_two_nodes(node("n3"), config=team("a", preemption=WITHIN), priority=HIGH)
    lab.run(job("low"))
    lab.apply(removed_nodes=(broken,))
    lab.send(lost("gang", 1))
    assert (lab.named("STOPPING"), lab.evictions()) == (["gang"], {})
    assert broken in lab.status("gang").stop.message
    lab.apply(nodes=[node("n4")])
    lab.see("STOPPED", "gang")
    status = lab.status("gang")
    assert (status.state.name, status.attempt, status.failures) == ("ADMITTED", 2, 0)


def test_what_runs_only_once_fails_when_it_cannot_be_repaired():
    lab, _, broken = gang_on_two_nodes(once=True)
    lab.apply(removed_nodes=(broken,))
    lab.send(lost("gang", 1))
    lab.see("STOPPED", "gang")
    assert lab.state_of("gang") == "FAILED"


@pytest.fixture
def waiting():
    """For 299 s, across a restart, rank 1 has been vacant and its node not ready."""
    lab, kept, broken = gang_on_two_nodes()
    lab.apply(nodes=[node(broken, not_ready=True)])
    lab.send(lost("gang", 1))
    lab.wait(100)
    lab.restart()
    asked = lab.placements
    lab.wait(199)
    assert (lab.state_of("gang"), lab.nodes_of("gang"), lab.placements) == ("RUNNING", [kept, ""], asked)
    return lab, kept, broken


def test_a_vacant_rank_keeps_its_quota_and_is_charged(waiting):
    lab, _, _ = waiting
    assert (lab.used("a"), lab.gpu_seconds("gang"), lab.status("gang").assignments[0].vacant) == (16, 16 * 299, (1,))
    assert "lost a node" in lab.explain("gang").advice[0]


def test_a_node_that_stays_not_ready_for_five_minutes_stops_the_gang(waiting):
    lab, _, _ = waiting
    lab.wait(1)
    assert lab.status("gang").stop.cause.name == "NODE_LOST"


def test_a_node_that_is_deleted_is_not_waited_for(waiting):
    lab, _, broken = waiting
    lab.apply(removed_nodes=(broken,))
    assert lab.state_of("gang") == "STOPPING"


@pytest.mark.parametrize("recovers", [True, False])
def test_the_node_itself_or_a_new_one_ends_the_wait(waiting, recovers):
    lab, kept, broken = waiting
    name = broken if recovers else "new"
    lab.apply(nodes=[node(name)])
    lab.wait(600)
    assert (lab.state_of("gang"), lab.nodes_of("gang")) == ("RUNNING", [kept, name])


def test_a_vacant_rank_that_finishes_needs_no_node(waiting):
    lab, _, _ = waiting
    lab.see("RANKS_FINISHED", "gang", ranks=(1,))
    lab.wait(600)
    assert (lab.state_of("gang"), lab.used("a"), lab.status("gang").loss) == ("RUNNING", 8, None)


def test_a_loss_on_a_sound_node_or_from_an_old_attempt_changes_nothing():
    lab, first, second = gang_on_two_nodes(node("spare"))
    lab.send(lost("gang", 0, 1))
    lab.apply(removed_nodes=(second,))
    lab.send(lost("gang", 1, attempt=7))
    assert (lab.nodes_of("gang"), lab.events("gang")[-1]) == ([first, second], "RUNNING")


def test_ranks_that_are_lost_one_after_the_other_are_each_repaired():
    lab, first, second = gang_on_two_nodes(node("x1"), node("x2"))
    lab.apply(removed_nodes=(first, second))
    lab.send(lost("gang", 0))
    assert lab.nodes_of("gang")[1] == second
    lab.send(lost("gang", 1))
    assert (sorted(lab.nodes_of("gang")), lab.status("gang").repairs) == (["x1", "x2"], 2)


@pytest.mark.parametrize(("ranks", "fields", "at_fault"), [((2,), {}, "ranks"), ((0,), {"pod_set": 1}, "pod_set")])
def test_a_rank_that_the_gang_does_not_have_is_refused(ranks, fields, at_fault):
    lab, _, _ = gang_on_two_nodes()
    assert [each.field for each in lab.send(lost("gang", *ranks, **fields)).problems] == [at_fault]


def test_new_anti_affinity_restarts_nothing_and_moves_only_a_rank_that_it_closes_out():
    lab = Lab(nodes(3))
    spec = job("gang", "2x8")
    lab.run(spec)
    selected = replace(spec.pod_sets[0], host_ports=("Token/affinity-1/b",))
    lab.submit(replace(spec, pod_sets=(selected,)))
    lab.apply(nodes=[node("n2", unmanaged_ports=("Token/affinity-1/a",))])
    lab.see("RANKS_LOST", "gang", ranks=(0, 1))
    status = lab.status("gang")
    assert (status.state.name, status.attempt, status.assignments[0].nodes) == ("RUNNING", 1, ("n1", "n3"))
