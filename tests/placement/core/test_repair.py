"""Replacing the pods of lost nodes."""

from moorage.model.fleet import BLOCK, SUBBLOCK, Ranks
from moorage.model.placement import ExclusionRule, GangRequest, RefusalCause, Repair
from moorage.model.value import replace
from tests.placement.builders import LOW, answers, grid, node, nodes_of, running, victims_of

TWELVE = [f"n{n}" for n in range(12)]
GANG = running("gang", " ".join(TWELVE), pod_fields={"required": BLOCK})


def repair(nodes, allocations, *lost, **fields):
    return answers(nodes, allocations, GangRequest(repair=Repair("gang", lost), **fields))[0]


def test_only_the_lost_rank_moves_and_it_stays_in_the_block():
    nodes = [*grid(1, 3, 4), node("far", "b9"), node("near", "b0", "s7")]
    assert nodes_of(repair(nodes, [GANG], "n5")) == [*TWELVE[:5], "near", *TWELVE[6:]]


def test_with_no_spare_in_the_block_there_is_no_repair():
    refusal = repair([*grid(1, 3, 4), node("far", "b9")], [GANG], "n5").refusal
    assert refusal.cause == RefusalCause.FULL_NOW
    assert (ExclusionRule.OUTSIDE_DOMAIN, 1) in [(each.rule, each.nodes) for each in refusal.excluded]


def test_any_number_of_nodes_that_left_the_fleet_are_replaced():
    nodes = [each for each in grid(1, 4, 4) if each.name not in ("n0", "n5", "n11")]
    ranks = nodes_of(repair(nodes, [GANG]))
    assert [(rank, name) for rank, name in enumerate(ranks) if name != f"n{rank}"] == [
        (0, "n12"),
        (5, "n13"),
        (11, "n14"),
    ]


def test_a_spare_in_a_subblock_that_the_gang_uses_comes_first():
    nodes = [*grid(1, 3, 4), node("apart", "b0", "s7"), node("beside", "b0", "s1"), node("beside2", "b0", "s1")]
    assert nodes_of(repair(nodes, [GANG], "n5"))[5] == "beside"


def test_a_repair_may_evict_but_never_the_gang_itself():
    nodes = [*grid(1, 3, 4), node("spare", "b0")]
    assert victims_of(repair(nodes, [GANG, running("filler", "spare")], "n5", victims=LOW)) == ["filler"]
    assert repair(nodes[:-1], [GANG], "n5", victims=LOW).plan is None


def test_finished_ranks_stay_empty_and_the_rest_of_their_slice_stays_together():
    sliced = running("gang", "n0 n1 n2 n3 n4 n5", pod_fields={"slices": [(SUBBLOCK, 3)]})
    allocation = replace(sliced, ranks=(Ranks(("n0", "", "n2", "n3", "n4", "n5")),))
    nodes = [*grid(1, 2, 3), node("x1", "b0", "s8"), node("x2", "b0", "s8")]
    assert nodes_of(repair(nodes, [allocation], "n0", "n2")) == ["x1", "", "x2", "n3", "n4", "n5"]


def test_an_unknown_allocation_is_refused_by_name():
    refusal = repair(grid(1, 1, 1), []).refusal
    assert (refusal.cause, refusal.message.split(":")[0]) == (RefusalCause.INVALID, "repair.allocation")
