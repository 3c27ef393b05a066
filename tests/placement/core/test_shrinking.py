"""Shrinks and growth on small random fleets, against trying everything."""

from collections import Counter
from itertools import combinations, product
from random import Random

import pytest

from moorage.model.fleet import GPU, SUBBLOCK, Ranks
from moorage.model.placement import GangRequest, Repair, VictimRule
from moorage.model.value import replace
from tests.placement.brute_force import Cluster, lost_work
from tests.placement.builders import NOW, answers, node, pods, running
from tests.placement.random_cases import some_allocations, some_nodes, some_pod_sets
from tests.support.effort import TIMES

WHOLE = "whole"


def made_elastic(allocation, least):
    return replace(allocation, pod_sets=(replace(allocation.pod_sets[0], min_count=least),))


def choices_for(allocation, may_evict):
    least, count = allocation.pod_sets[0].min_count or allocation.pod_sets[0].count, allocation.pod_sets[0].count
    shrinks = [ranks for size in range(count + 1) for ranks in combinations(range(least, count), size)]
    return [*shrinks, WHOLE] if may_evict and allocation.evictable_at_ms <= NOW else shrinks


def after(nodes, allocations, choices):
    def left(allocation, ranks):
        names = tuple(name for rank, name in enumerate(allocation.ranks[0].nodes) if rank not in ranks)
        return replace(allocation, ranks=(Ranks(names),))

    return Cluster(nodes, [left(*pair) for pair in zip(allocations, choices, strict=True) if pair[1] != WHOLE])


def harm(allocations, choices):
    """Lost work. Then, if none is lost: each pod or gang that goes counts 1, and a pod its devices too."""
    pairs = list(zip(allocations, choices, strict=True))
    lost = sum(lost_work(each, NOW) for each, choice in pairs if choice == WHOLE)
    pods_taken = (len(choice) * (1 + each.pod_sets[0].requests[GPU]) for each, choice in pairs if choice != WHOLE)
    return lost, 0 if lost else sum(pods_taken)


@pytest.mark.parametrize("batch", range(2 * TIMES))
@pytest.mark.parametrize(("sets", "most_pods"), [(1, 4), (2, 2)])
def test_no_work_is_lost_that_a_shrink_could_save_and_the_fewest_gpus_are_taken(sets, most_pods, batch):
    seen = Counter()
    for seed in range(batch * 150, (batch + 1) * 150):
        rng = Random(seed)
        nodes = some_nodes(rng, rng.randint(2, 4), busy=0.15)
        found = (each for each in some_allocations(rng, nodes, 20) if each.charges["gpu"] and not each.leaving)
        allocations = [made_elastic(each, rng.choice([0, 1, 1, each.pod_sets[0].count])) for each in found][:5]
        rules = (VictimRule("a"), VictimRule("b", shrink_only=True), VictimRule("c"))
        request = GangRequest(some_pod_sets(rng, sets, most_pods), victims=rules, time_limit_ms=60_000)
        options = [
            [()] if "protected" in each.groups else choices_for(each, "b" not in each.groups) for each in allocations
        ]
        by_harm = sorted(product(*options), key=lambda choices: harm(allocations, choices))
        best = next((each for each in by_harm if after(nodes, allocations, each).fits(request.pod_sets)), None)
        [answer] = answers(nodes, allocations, request)
        assert bool(answer.plan) == (best is not None), seed
        if plan := answer.plan:
            chosen = {each.id: each.ranks for each in plan.shrinks} | {each.id: WHOLE for each in plan.victims}
            choices = tuple(chosen.get(each.id, ()) for each in allocations)
            cluster = after(nodes, allocations, choices)
            assert choices in by_harm and cluster.allows(request.pod_sets, cluster.assignment(plan.ranks)), seed
            assert (harm(allocations, choices), plan.optimal) == (harm(allocations, best), True), seed
            seen.update(shrinks=bool(plan.shrinks), victims=bool(plan.victims))
    assert min(seen["shrinks"], seen["victims"]) >= 3


@pytest.mark.parametrize("seed", range(40))
def test_a_gang_grows_by_the_most_whole_slices_that_its_domain_has_room_for(seed):
    rng = Random(seed)
    taken = [rng.choice([0, 0, 2, 4, 8]) for _ in range(5)]
    others = [node(f"n{n}", subblock=rng.choice(["s1", "s2"]), unmanaged={GPU: gpus}) for n, gpus in enumerate(taken)]
    nodes = [node("home"), *others]
    pod_set = pods(8, 4, required=SUBBLOCK, slices=[(SUBBLOCK, 2)], min_count=2)
    held = replace(running("gang", "home home"), pod_sets=(pod_set,), ranks=(Ranks(("home",) * 2 + ("",) * 6),))
    cluster = Cluster([each for each in others if each.labels[SUBBLOCK] == "s1"])
    most = max((count for count in (2, 4, 6) if cluster.fits([pods(count, 4)])), default=0)
    [answer] = answers(nodes, [held], GangRequest(repair=Repair("gang", new_ranks=tuple(range(2, 8)))))
    names = answer.plan.ranks[0].nodes if answer.plan else held.ranks[0].nodes
    assert (names[:2], names[2 + most :]) == (("home", "home"), ("",) * (6 - most))
    assert cluster.has_room([pods(most, 4)], cluster.assignment([Ranks(names[2 : 2 + most])]))
