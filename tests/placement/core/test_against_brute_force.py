"""On small random fleets, every answer is the one that trying everything gives."""

from collections import Counter
from itertools import pairwise, product
from random import Random

import pytest

from moorage.model.fleet import DEFAULT_LEVELS, Ranks
from moorage.model.placement import (
    Allocation,
    FleetChange,
    GangRequest,
    ProposeRequest,
    RefusalCause,
    Repair,
)
from moorage.model.value import replace
from moorage_placement.core.fit import pruning
from moorage_placement.core.preemption import capacity_only, victim_search
from moorage_placement.core.replica import Replica
from tests.placement import brute_force
from tests.placement.brute_force import Cluster, harm, least_harm, meets_constraints, path, victim_sets
from tests.placement.builders import NOW, answers, ask
from tests.placement.random_cases import some_allocations, some_nodes, some_pod_sets, with_victims
from tests.support.effort import TIMES

BATCHES = range(2 * TIMES)


def cases(batch, count):
    for seed in range(batch * count, (batch + 1) * count):
        print("seed", seed)
        yield Random(seed)


def check_refusal(cluster, pod_sets, answer):
    vacated = [replace(node, unmanaged={}, unmanaged_ports=()) for node in cluster.nodes]
    empty = Cluster(vacated)
    whole = Cluster([replace(node, cordoned=False, not_ready=False) for node in vacated])
    assert answer.refusal.cause == (RefusalCause.FULL_NOW if whole.fits(pod_sets) else RefusalCause.NEVER_FITS)
    assert answer.refusal.awaits_nodes == bool(whole.fits(pod_sets) and not empty.fits(pod_sets))


def check_ranks(assignment, plan):
    for nodes, level in product(assignment, DEFAULT_LEVELS):
        paths = [path(node, level) for node in nodes]
        assert sum(one != other for one, other in pairwise(paths)) == len(set(paths)) - 1
    pods = [node for nodes in assignment for node in nodes]
    assert list(plan.domains) == [len({path(node, level) for node in pods}) for level in DEFAULT_LEVELS]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("sets", "most_pods", "most_nodes"), [(1, 6, 8), (2, 3, 6), (3, 2, 5)])
def test_without_victims_the_topology_cost_is_the_lowest(sets, most_pods, most_nodes, batch):
    placed = 0
    for rng in cases(batch, 100):
        nodes = some_nodes(rng, rng.randint(2, most_nodes))
        pod_sets = some_pod_sets(rng, sets, most_pods)
        if sum(each.count for each in pod_sets) == 1:
            # For a lone pod, stranded GPUs count first. That has tests of its own.
            nodes = [replace(node, allocatable=node.allocatable | {"cpu": 10**6}) for node in nodes]
        cluster = Cluster(nodes)
        answer = ask(nodes, *pod_sets, time_limit_ms=60_000)
        best = min((cluster.topology_cost(pod_sets, each) for each in cluster.assignments(pod_sets)), default=None)
        if best is None:
            check_refusal(cluster, pod_sets, answer)
            continue
        placed += 1
        assignment = cluster.assignment(answer.plan.ranks)
        assert cluster.allows(pod_sets, assignment)
        assert (cluster.topology_cost(pod_sets, assignment), answer.plan.optimal) == (best, True)
        check_ranks(assignment, answer.plan)
    assert placed > 15


def check_victims(cluster, request, plan, now_ms, best):
    victims = [cluster.allocations[victim.id] for victim in plan.victims]
    names = {allocation.id for allocation in victims}
    assert cluster.without(names).allows(request.pod_sets, cluster.assignment(plan.ranks))
    assert meets_constraints(request, victims)
    assert all(allocation.evictable_at_ms <= now_ms for allocation in victims)
    assert (harm(request, victims, now_ms), plan.optimal) == (best, True)
    assert sum(victim.lost_gpu_seconds for victim in plan.victims) == best[2]
    for spared in victims:
        rest = [allocation for allocation in victims if allocation is not spared]
        assert not (meets_constraints(request, rest) and cluster.without(names - {spared.id}).fits(request.pod_sets))


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("sets", "most_pods"), [(1, 4), (2, 2)])
def test_victims_are_the_cheapest_and_forecasts_the_earliest(sets, most_pods, batch):
    seen = Counter()
    for rng in cases(batch, 150):
        nodes = some_nodes(rng, rng.randint(2, 5), busy=0.15)
        allocations = some_allocations(rng, nodes, 20)
        request = replace(with_victims(rng, some_pod_sets(rng, sets, most_pods)), forecast=True)
        cluster = Cluster(nodes, allocations)
        [answer] = answers(nodes, allocations, request)
        if best := least_harm(cluster, request, NOW):
            seen["victims"] += best[0]
            check_victims(cluster, request, answer.plan, NOW, best)
            continue
        check_refusal(cluster, request.pod_sets, answer)
        moments = sorted({allocation.evictable_at_ms for allocation in allocations} - {0})
        earliest = next((at_ms for at_ms in moments if least_harm(cluster, request, at_ms)), None)
        forecast = answer.refusal.forecast
        assert (forecast and forecast.at_ms) == earliest
        if earliest:
            seen["forecasts"] += 1
            check_victims(cluster, request, forecast.plan, earliest, least_harm(cluster, request, earliest))
    assert seen["victims"] > 15
    assert seen["forecasts"] > 0


@pytest.mark.parametrize(("sets", "most_pods"), [(1, 4), (2, 2)])
def test_the_warm_starts_for_large_fleets_change_no_optimum(monkeypatch, sets, most_pods):
    for threshold in ("_NODES_WORTH_WARM_START", "_NODES_WORTH_NARROWING", "_FAR"):
        monkeypatch.setattr(victim_search, threshold, 0)
    test_victims_are_the_cheapest_and_forecasts_the_earliest(sets, most_pods, batch=1)


@pytest.mark.parametrize("batch", BATCHES)
def test_the_shortcuts_for_large_fleets_change_no_optimum(monkeypatch, batch):
    for module in (capacity_only, pruning):
        monkeypatch.setattr(module, "MANY_NODES", 0)
    test_without_victims_the_topology_cost_is_the_lowest(1, 6, 8, batch)
    test_victims_are_the_cheapest_and_forecasts_the_earliest(1, 4, batch)


def as_allocation(name, pod_sets, assignment):
    return Allocation(name, pod_sets, tuple(Ranks(tuple(node.name for node in nodes)) for nodes in assignment))


def all_fit(cluster, gangs):
    if not gangs:
        return True
    name = f"moved{len(gangs)}"
    placements = (as_allocation(name, gangs[0], assignment) for assignment in cluster.assignments(gangs[0]))
    return any(all_fit(cluster.without((), [each]), gangs[1:]) for each in placements)


@pytest.mark.parametrize("batch", BATCHES)
def test_defragmentation_is_the_cheapest_that_places_everyone(batch):
    moved = 0
    for rng in cases(batch, 150):
        nodes = some_nodes(rng, rng.randint(2, 4), busy=0.1)
        allocations = some_allocations(rng, nodes, 7)[:4]
        request = replace(with_victims(rng, some_pod_sets(rng, 1, 2), with_needs=False), defragment=True)
        request = replace(
            request, pod_sets=(replace(request.pod_sets[0], requests={"nvidia.com/gpu": rng.choice([4, 8])}),)
        )
        cluster = Cluster(nodes, allocations)
        [answer] = answers(nodes, allocations, request)
        workable = (
            victims
            for victims in victim_sets(cluster, request, NOW)
            if all_fit(
                cluster.without({allocation.id for allocation in victims}),
                [request.pod_sets, *(allocation.pod_sets for allocation in victims if not allocation.leaving)],
            )
        )
        best = next(workable, None)
        if best is None:
            check_refusal(cluster, request.pod_sets, answer)
            continue
        victims = [cluster.allocations[victim.id] for victim in answer.plan.victims]
        assert (harm(request, victims, NOW), answer.plan.optimal) == (harm(request, best, NOW), True)
        after = cluster.without({allocation.id for allocation in victims})
        moves = [
            (allocation.pod_sets, v.moved_to)
            for allocation, v in zip(victims, answer.plan.victims, strict=True)
            if not allocation.leaving
        ]
        for number, (pod_sets, ranks) in enumerate([(request.pod_sets, answer.plan.ranks), *moves]):
            assert after.allows(pod_sets, after.assignment(ranks))
            after = after.without((), [Allocation(f"new{number}", pod_sets, ranks)])
        moved += bool(moves)
    assert moved > 3


@pytest.mark.parametrize("batch", BATCHES)
def test_a_repair_is_found_if_one_exists(batch):
    seen = Counter()
    for rng in cases(batch, 300):
        nodes = some_nodes(rng, 7, busy=0.3)
        pod_sets = some_pod_sets(rng, *rng.choice([(1, 4), (1, 4), (2, 2)]))
        assignments = list(Cluster(nodes).assignments(pod_sets))
        if not assignments:
            continue
        allocation = as_allocation("job", pod_sets, rng.choice(assignments))
        names = [name for ranks in allocation.ranks for name in ranks.nodes]
        lost = set(rng.sample(names, min(len(names), rng.randint(1, 2))))
        cluster = Cluster([node for node in nodes if node.name not in lost])
        choices = [
            product(*([cluster.by_name[n]] if n not in lost else cluster.nodes for n in r.nodes))
            for r in allocation.ranks
        ]
        possible = any(cluster.allows(pod_sets, assignment) for assignment in product(*choices))
        listed = tuple(sorted(lost)) if rng.random() < 0.5 else ()
        [answer] = answers(nodes if listed else cluster.nodes, [allocation], GangRequest(repair=Repair("job", listed)))
        assert bool(answer.plan) == possible
        seen[possible] += 1
        if possible:
            assert cluster.allows(pod_sets, cluster.assignment(answer.plan.ranks))
            after = [name for ranks in answer.plan.ranks for name in ranks.nodes]
            assert all(new == old for new, old in zip(after, names, strict=True) if old not in lost)
    assert min(seen[True], seen[False]) > 10


@pytest.mark.parametrize("batch", BATCHES)
def test_a_replica_that_followed_changes_answers_like_a_new_one(batch):
    rng = Random(batch)
    replica, nodes, allocations = Replica(), {}, {}
    shapes = [some_pod_sets(rng, rng.choice([1, 1, 2]), 4) for _ in range(8)]
    for version in range(1, 200):
        changed = rng.sample(some_nodes(rng, 12), rng.choice([0, 0, 0, 1, 3]))
        removed = [name for name in nodes if rng.random() < 0.02]
        nodes = {name: node for name, node in nodes.items() if name not in removed} | {n.name: n for n in changed}
        ended = [name for name in allocations if rng.random() < 0.15]
        started = some_allocations(rng, some_nodes(rng, 12), 1)
        started = [replace(allocation, id=f"job{rng.randint(0, 9)}") for allocation in started]
        allocations = {name: allocation for name, allocation in allocations.items() if name not in ended}
        allocations |= {allocation.id: allocation for allocation in started}
        change = FleetChange(version, tuple(changed), tuple(removed), tuple(started), tuple(ended))
        requests = tuple(with_victims(rng, rng.choice(shapes)) for _ in range(rng.randint(1, 3)))
        followed = replica.propose(ProposeRequest(change, requests, NOW)).answers
        fresh = answers(nodes.values(), allocations.values(), *requests)
        cluster, request = Cluster(list(nodes.values()), list(allocations.values())), requests[0]
        assert [bool(answer.plan) for answer in followed[:1]] == [bool(answer.plan) for answer in fresh[:1]]
        if plans := [answer.plan for answer in (followed[0], fresh[0]) if answer.plan]:
            harms = [brute_force.harm(request, [allocations[v.id] for v in plan.victims], NOW) for plan in plans]
            costs = [cluster.topology_cost(request.pod_sets, cluster.assignment(plan.ranks)) for plan in plans]
            assert harms[0] == harms[1]
            assert harms[0][0] or costs[0] == costs[1]
        elif nodes:
            assert followed[0].refusal.cause == fresh[0].refusal.cause
            assert set(followed[0].refusal.excluded) == set(fresh[0].refusal.excluded)
