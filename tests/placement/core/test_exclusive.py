"""Exclusive topology: a slice, or a gang, has a domain that no other exclusive pods share."""

from itertools import combinations
from random import Random

from moorage.model.fleet import BLOCK, SUBBLOCK
from moorage.model.placement import GangRequest, RefusalCause, Repair
from moorage.model.value import replace
from tests.placement.brute_force import Cluster
from tests.placement.builders import LOW, answers, ask, grid, node, nodes_of, pods, running, victims_of


def exclusive(count=1, size=0, level=BLOCK, **fields):
    """With a size, each slice of that many pods has its own domain."""
    made = pods(count, **({"slices": [(level, size)]} if size else {"required": level}), **fields)
    return replace(made, topology=replace(made.topology, exclusive=(level,)))


def running_exclusively(name, on, **fields):
    held = running(name, on, **fields)
    return replace(held, pod_sets=(exclusive(len(on.split())),))


def test_slices_that_would_fit_in_one_block_take_one_each():
    placed = nodes_of(ask(grid(2, 1, 4), exclusive(4, size=2)))
    assert sorted(int(name[1:]) // 4 for name in placed) == [0, 0, 1, 1]


def test_more_slices_than_blocks_never_fit():
    assert ask(grid(2, 1, 4), exclusive(6, size=2)).refusal.cause is RefusalCause.NEVER_FITS


def test_two_pod_sets_of_one_gang_take_different_blocks():
    answer = ask(grid(2, 1, 4), exclusive(name="a"), exclusive(name="b"))
    assert {int(nodes_of(answer, each)[0][1:]) // 4 for each in (0, 1)} == {0, 1}


def test_only_other_exclusive_work_closes_a_block():
    fleet = grid(1, 1, 4)
    assert ask(fleet, exclusive(2), beside=[running("plain", "n0")]).plan
    assert ask(fleet, pods(2), beside=[running_exclusively("other", "n0")]).plan
    refusal = ask(fleet, exclusive(2), beside=[running_exclusively("other", "n0")]).refusal
    assert (refusal.cause, "Other exclusive work" in refusal.message) == (RefusalCause.FULL_NOW, True)


def test_it_takes_a_block_only_if_the_exclusive_work_there_is_evicted():
    beside = [running_exclusively("other", "n0 n1", restart_cost_ms=9_000_000), running("cheap", "n2 n3")]
    assert victims_of(ask(grid(1, 1, 4), exclusive(2), beside=beside, victims=LOW)) == ["other"]


def test_it_evicts_exclusive_work_that_is_in_its_block_and_on_none_of_its_nodes():
    answer = ask(grid(1, 1, 4), exclusive(2), beside=[running_exclusively("other", "n0")], victims=LOW)
    assert victims_of(answer) == ["other"]


def test_a_repair_stays_in_its_slices_own_block():
    fleet = grid(2, 1, 3)
    gang = replace(running("job", "n0 n1 n3 n4"), pod_sets=(exclusive(4, size=2),))
    [answer] = answers(fleet, [gang], GangRequest(repair=Repair("job", ("n4",))))
    assert nodes_of(answer) == ["n0", "n1", "n3", "n5"]


def test_a_slice_that_lost_all_its_nodes_does_not_join_another():
    gang = replace(running("job", "n0 n2"), pod_sets=(exclusive(2, size=1),))
    [answer] = answers([*grid(1, 1, 2), node("n2", "b1")], [gang], GangRequest(repair=Repair("job", ("n2",))))
    assert answer.refusal


def holders(pod_sets, assignment):
    for pod_set, nodes in zip(pod_sets, assignment, strict=True):
        size = pod_set.topology.slices[0].size if pod_set.topology.slices else len(nodes)
        for first in range(0, len(nodes), size) if pod_set.topology.exclusive else ():
            yield {each.labels[BLOCK] for each in nodes[first : first + size]}


def are_apart(cluster, pod_sets, assignment):
    others = (holders(each.pod_sets, cluster.assignment(each.ranks)) for each in cluster.allocations.values())
    blocks = [*holders(pod_sets, assignment), *(each for of_one in others for each in of_one)]
    return not any(one & other for one, other in combinations(blocks, 2))


def test_one_pod_set_is_placed_whenever_trying_everything_places_it():
    placed = refused = 0
    for rng in map(Random, range(300)):
        fleet = [node(f"n{n}", f"b{rng.randrange(4)}", labels={SUBBLOCK: "s"}) for n in range(rng.randint(2, 7))]
        makers = [running_exclusively, running, running][: rng.randint(0, 2)]
        beside = [make(f"job{n}", f"n{n}") for n, make in enumerate(makers)]
        size = rng.choice([0, 1, 2])
        pod_sets = (exclusive((size or 1) * rng.randint(1, 2), size, gpus=rng.choice([4, 8])),)
        cluster, answer = Cluster(fleet, beside), ask(fleet, *pod_sets, beside=beside)
        assert bool(answer.plan) == any(are_apart(cluster, pod_sets, each) for each in cluster.assignments(pod_sets))
        if answer.plan:
            assignment = cluster.assignment(answer.plan.ranks)
            assert cluster.allows(pod_sets, assignment)
            assert are_apart(cluster, pod_sets, assignment)
        placed, refused = placed + bool(answer.plan), refused + (not answer.plan)
    assert min(placed, refused) > 30
