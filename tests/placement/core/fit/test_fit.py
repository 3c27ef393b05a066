"""Gangs on what is free."""

from itertools import pairwise
from random import Random

import pytest

from moorage.model.fleet import BLOCK, GPU, HOSTNAME, SUBBLOCK, Requirement, Selector, Taint, Toleration
from moorage.model.placement import Exclusion, GangRequest, RefusalCause
from moorage.model.placement import ExclusionRule as Rule
from moorage.model.value import replace
from tests.placement.builders import LOW, answers, ask, grid, node, nodes_of, pods, running, with_free


def test_scattered_gpus_do_not_make_a_node():
    refusal = ask(with_free(1, 1, 4, 2), pods(1, 8)).refusal
    assert (refusal.cause, refusal.largest_gang) == (RefusalCause.FULL_NOW, 0)
    assert refusal.excluded == (Exclusion(Rule.EXHAUSTED, GPU, 4),)


def test_a_gang_of_four_with_room_for_three_is_refused():
    refusal = ask(with_free(8, 8, 8, 7), pods(4, 8)).refusal
    assert (refusal.cause, refusal.asked, refusal.largest_gang) == (RefusalCause.FULL_NOW, 4, 3)


def test_a_preferred_level_widens_instead_of_waiting():
    assert ask(grid(2, 2, 2), pods(5, preferred=SUBBLOCK)).plan.domains == (2, 3, 5, 5)


def test_pods_with_no_topology_go_to_the_fullest_nodes():
    assert nodes_of(ask(with_free(8, 3, 1, 2), pods(4, 1))) == ["n1", "n2", "n3", "n3"]


def test_many_pods_with_no_topology_go_to_the_fullest_of_many_nodes():
    free = Random(1).choices(range(1, 9), k=400)
    used = {free[int(name[1:])] for name in nodes_of(ask(with_free(*free), pods(free.count(1) + 10, 1)))}
    assert used == {1, 2}


def test_ranks_follow_the_topology_and_not_the_names():
    nodes = [node(f"n{index}", subblock=f"s{(2, 10, 1)[index % 3]}") for index in range(12)]
    Random(1).shuffle(nodes)
    subblock_of = {each.name: each.labels[SUBBLOCK] for each in nodes}
    ranks = nodes_of(ask(nodes, pods(12, required=BLOCK)))
    assert [subblock_of[name] for name in ranks] == ["s1"] * 4 + ["s2"] * 4 + ["s10"] * 4


def test_each_slice_lies_in_one_domain():
    nodes = [node(f"n{index}", subblock=f"s{index // 3}") for index in range(9)]
    assert nodes_of(ask(nodes, pods(6, required=BLOCK, slices=[(SUBBLOCK, 2)]))) == ["n0", "n1", "n3", "n4", "n6", "n7"]
    assert ask(nodes, pods(8, slices=[(SUBBLOCK, 2)])).refusal.largest_gang == 6


def test_leader_and_workers_fit_where_one_set_at_a_time_fails():
    nodes = [node("wide", gpus=8, cpu=64), node("narrow", gpus=8, cpu=8), node("tiny", gpus=8, cpu=8)]
    workers = pods(2, 8, cpu=8, required=SUBBLOCK, group="g", name="workers")
    leader = pods(1, 0, cpu=60, required=SUBBLOCK, group="g", name="leader")
    answer = ask(nodes, leader, workers)
    assert (nodes_of(answer, 0), nodes_of(answer, 1), answer.plan.optimal) == (["wide"], ["tiny", "narrow"], True)


def test_a_group_skips_a_domain_that_takes_only_its_workers():
    nodes = [*(node(f"a{n}", "b1") for n in range(2)), *(node(f"b{n}", "b2") for n in range(4))]
    answer = ask(nodes, pods(1, 4, required=BLOCK, group="g"), pods(2, 8, required=BLOCK, group="g"))
    assert {name[0] for name in nodes_of(answer, 0) + nodes_of(answer, 1)} == {"b"}


def test_a_leader_with_a_gpu_stands_next_to_the_first_worker():
    nodes = grid(1, 3, 2)
    answer = ask(nodes, pods(1, cpu=2, required=BLOCK, group="g"), pods(5, required=BLOCK, group="g"))
    subblocks = [int(name[1:]) // 2 for name in nodes_of(answer, 0) + nodes_of(answer, 1)]
    assert sum(one != other for one, other in pairwise(subblocks)) == 2


def test_a_domain_is_its_whole_path():
    nodes = [node("b1", "b1"), node("h2", "b1"), node("h3", "b2"), node("h4", "b2")]
    nodes += [node(f"bare{n}", "b1", None) for n in range(3)]
    refusal = ask(nodes, pods(3, required=SUBBLOCK)).refusal
    assert (refusal.largest_gang, refusal.excluded) == (2, (Exclusion(Rule.MISSING_LABEL, SUBBLOCK, 3),))
    both = answers(nodes, (), *[GangRequest((pods(2, required=SUBBLOCK),))] * 2)
    assert sorted(nodes_of(both[0]) + nodes_of(both[1])) == ["b1", "h2", "h3", "h4"]


def test_each_excluded_node_is_counted_under_one_rule():
    taint = Taint("repair", "", "NoSchedule")
    nodes = [
        node("n1", cordoned=True),
        node("n2", taints=(taint,)),
        node("n3", allocatable={"pods": 1}, unmanaged={"pods": 1}),
        node("n4"),
        node("n5", not_ready=True),
        node("n6", unmanaged_ports=("TCP/80/10.0.0.1",)),
        node("n7", gpus=0),
        node("n8"),
        node("n9"),
    ]
    not_n8 = (Selector((Requirement("metadata.name", "NotIn", ("n8",)),)),)
    gang = pods(2, 1, one_per=(HOSTNAME,), host_ports=("TCP/80",), node_affinity=not_n8)
    assert [(each.rule, each.detail, each.nodes) for each in ask(nodes, gang, held_nodes=("n9",)).refusal.excluded] == [
        (Rule.NOT_READY, "", 1),
        (Rule.CORDONED, "", 1),
        (Rule.NODE_AFFINITY, "", 1),
        (Rule.TAINT, "repair", 1),
        (Rule.TOO_SMALL, GPU, 1),
        (Rule.EXHAUSTED, "pods", 1),
        (Rule.HOST_PORT, "TCP/80", 1),
        (Rule.HELD, "", 1),
    ]
    tolerant = replace(gang, tolerations=(Toleration("repair", "Exists"),))
    assert nodes_of(ask(nodes, tolerant, held_nodes=("n9",))) == ["n2", "n4"]


def test_a_cpu_hungry_pod_does_not_strand_gpus():
    nodes = [node("tight", cpu=96, unmanaged={GPU: 4, "cpu": 64_000}), node("empty", cpu=96)]
    assert nodes_of(ask(nodes, pods(1, 1, cpu=32))) == ["empty"]
    assert nodes_of(ask(nodes, pods(1, 1, cpu=8))) == ["tight"]
    assert nodes_of(ask(nodes[:1], pods(1, 1, cpu=32))) == ["tight"]


def test_a_memory_hungry_pod_does_not_strand_gpus():
    nodes = [
        node(name, allocatable={"memory": 800}, unmanaged={GPU: 4, "memory": used})
        for name, used in (("a", 600), ("b", 100))
    ]
    assert nodes_of(ask(nodes, replace(pods(), requests={GPU: 1, "memory": 190}))) == ["b"]


def test_a_node_that_lost_a_gpu_has_none_free_and_harms_nothing_else():
    nodes = [node("n1", gpus=7), node("n2")]
    beside = [running("job", "n1")]
    answer = ask(nodes, pods(1, 1), beside=beside, victims=LOW)
    assert (nodes_of(answer), answer.plan.victims) == (["n2"], ())
    assert ask(nodes, pods(9, 1), beside=beside).refusal.largest_gang == 8
    assert nodes_of(ask(nodes[:1], pods(1, 0), beside=beside)) == ["n1"]


@pytest.mark.parametrize("count", [37, 300, 700])
def test_a_large_gang_on_a_ragged_fleet_is_proved(count):
    rng = Random(count)
    nodes = [replace(each, unmanaged={GPU: rng.choice([0, 0, 4, 8])}) for each in grid(6, 16, 16)]
    plan = ask(nodes, pods(count, preferred=BLOCK), time_limit_ms=20_000).plan
    assert (len(set(plan.ranks[0].nodes)), plan.optimal) == (count, True)


def test_out_of_time_for_the_topology_cost_gives_a_plan_with_its_gap():
    rng = Random(1)
    nodes = [replace(each, unmanaged={GPU: rng.randrange(8)}) for each in grid(6, 16, 16)]
    plan = ask(nodes, pods(700, 2, preferred=BLOCK), time_limit_ms=1).plan
    assert (len(plan.ranks[0].nodes), plan.optimal) == (700, False)
    assert 0 < plan.gap < 1


def test_pods_that_repel_each_other_do_so_on_tainted_nodes_too():
    tainted = [node(name, taints=(Taint("gpu", "", "NoSchedule"),)) for name in ("n0", "n1")]
    gang = pods(2, 1, one_per=(HOSTNAME,), tolerations=(Toleration("gpu", "Exists"),))
    assert ask(tainted[:1], gang).refusal.largest_gang == 1
    assert nodes_of(ask(tainted, gang)) == ["n0", "n1"]
