"""Soft constraints choose among the fits, and never cost a start, a victim or a domain."""

from collections import Counter
from random import Random

import pytest

from moorage.model.fleet import BLOCK, HOSTNAME, SUBBLOCK, Preference, Requirement, Selector, Taint, Toleration
from moorage.model.placement import GangRequest, RefusalCause, Repair
from moorage.model.value import replace
from tests.placement.brute_force import Cluster
from tests.placement.builders import LOW, answers, ask, grid, node, nodes_of, pods, running, victims_of, with_free
from tests.placement.random_cases import some_nodes, some_pod_sets

SOFT = (Taint("old", "", "PreferNoSchedule"),)
REPLICAS = (Preference(2, spread_key=HOSTNAME, spread_group="server"),)


def likes(key, *values, weight=10):
    return Preference(weight, Selector((Requirement(key, "In", values),)))


def test_the_heavier_preference_wins():
    preferences = likes(HOSTNAME, "n1"), likes(HOSTNAME, "n2", weight=20)
    answer = ask(grid(1, 1, 4), pods(preferences=preferences))
    assert (nodes_of(answer), answer.plan.optimal) == (["n2"], True)
    assert nodes_of(ask(grid(1, 1, 4), pods(2, preferences=preferences))) == ["n1", "n2"]


def test_a_soft_taint_is_avoided_unless_it_is_tolerated_or_nothing_else_is_left():
    fleet = [node("n0", taints=SOFT), node("n1", taints=SOFT), node("n2"), node("n3")]
    assert nodes_of(ask(fleet, pods())) == ["n2"]
    assert nodes_of(ask(fleet, pods(2, required=BLOCK))) == ["n2", "n3"]
    assert nodes_of(ask(fleet, pods(3))) == ["n0", "n2", "n3"]
    assert nodes_of(ask(fleet, pods(tolerations=(Toleration("old", "Exists"),)))) == ["n0"]


def test_replicas_take_a_node_each_and_then_share_evenly():
    replica = GangRequest((pods(gpus=1, preferences=REPLICAS),))
    placed = [nodes_of(each)[0] for each in answers(grid(1, 1, 2), (), *[replica] * 4)]
    assert (sorted(placed[:2]), Counter(placed)) == (["n0", "n1"], {"n0": 2, "n1": 2})
    assert nodes_of(ask(grid(1, 1, 3), pods(3, gpus=1, preferences=REPLICAS))) == ["n0", "n1", "n2"]


def test_a_replica_goes_to_the_fullest_node_that_has_none():
    first = running("first", "n1", gpus=1, pod_fields={"preferences": REPLICAS})
    answer = ask(with_free(8, 2, 4), pods(gpus=1, preferences=REPLICAS), beside=[first])
    assert (nodes_of(answer), answer.plan.optimal, answer.plan.gap) == (["n2"], False, 0.75)


@pytest.mark.parametrize(("weight", "chosen"), [(5, "n0"), (-5, "n1")])
def test_a_token_repels_or_attracts(weight, chosen):
    fleet = [node("n0"), node("n1", unmanaged_ports=("Token/db/b",))]
    assert nodes_of(ask(fleet, pods(preferences=(Preference(weight, token="Token/db/a"),)))) == [chosen]


def test_a_preference_widens_no_span_and_evicts_nobody():
    apart = (likes(HOSTNAME, "n1", "n2"),)
    assert ask(grid(1, 2, 2), pods(2, preferred=SUBBLOCK, preferences=apart)).plan.domains[1] == 1
    answer = ask(grid(1, 1, 2), pods(preferences=apart), beside=[running("low", "n1")], victims=LOW)
    assert (nodes_of(answer), victims_of(answer)) == (["n0"], [])


def test_preferences_choose_among_the_nodes_that_victims_free_and_for_a_repair():
    preferences = (likes(HOSTNAME, "n2"),)
    answer = ask(grid(1, 1, 3), pods(preferences=preferences), beside=[running("low", "n0 n1 n2")], victims=LOW)
    assert nodes_of(answer) == ["n2"]
    gang = running("gang", "n0", pod_fields={"preferences": preferences})
    assert nodes_of(ask(grid(1, 1, 4), beside=[gang], repair=Repair("gang", ("n0",)))) == ["n2"]


def test_one_side_of_a_token_shares_a_node_and_evicts_the_other_side():
    other = running("other", "n0", gpus=1, pod_fields={"host_ports": ("Token/t/b",)})
    same_side = pods(2, gpus=1, host_ports=("Token/t/a",))
    assert nodes_of(ask(grid(1, 1, 2), same_side, beside=[other])) == ["n1", "n1"]
    refusal = ask(grid(1, 1, 1), same_side, beside=[other]).refusal
    assert (refusal.cause, "pod anti-affinity" in refusal.message) == (RefusalCause.FULL_NOW, True)
    assert victims_of(ask(grid(1, 1, 1), same_side, beside=[other], victims=LOW)) == ["other"]


@pytest.mark.parametrize(
    "pod_sets",
    [
        [pods(preferences=(Preference(1),))],
        [pods(preferences=(Preference(1_001, spread_key=HOSTNAME),))],
        [pods(host_ports=("Token/t/a",)), pods(host_ports=("Token/t/b",))],
    ],
)
def test_a_malformed_preference_or_a_gang_on_both_sides_of_a_token_is_invalid(pod_sets):
    assert ask(grid(1, 1, 2), *pod_sets).refusal.cause is RefusalCause.INVALID


@pytest.mark.parametrize("seed", range(4))
def test_preferences_break_no_rule_and_optimal_keeps_its_meaning(seed):
    rng, moved = Random(seed), 0
    for _ in range(60):
        fleet = some_nodes(rng, 5)
        plain = some_pod_sets(rng, rng.choice([1, 1, 2]), 3)
        preferences = likes("pool", "b"), Preference(rng.randint(1, 20), spread_key=rng.choice(["zone", HOSTNAME]))
        before, after = ask(fleet, *plain).plan, ask(fleet, *(replace(p, preferences=preferences) for p in plain)).plan
        assert bool(before) == bool(after)
        if not before:
            continue
        cluster, moved = Cluster(fleet), moved + (before.ranks != after.ranks)
        assert cluster.allows(plain, cluster.assignment(after.ranks))
        if any(each.topology.named_levels() for each in plain):
            assert after.domains == before.domains
        if after.optimal:
            best, got = (cluster.topology_cost(plain, cluster.assignment(each.ranks)) for each in (before, after))
            assert got == best
    assert moved
