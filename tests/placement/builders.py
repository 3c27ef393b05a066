"""Fleets and gangs with their defaults filled in."""

from moorage.model.fleet import BLOCK, GPU, HOST, HOSTNAME, SUBBLOCK, Node, PodSet, Ranks, Slice, TopologyRequest
from moorage.model.placement import Allocation, GangRequest, PlaceRequest, VictimRule
from moorage_placement.core.replica import place

NOW = 10_000_000
LOW = (VictimRule("low"),)


def node(name, block="b1", subblock="s1", gpus=8, cpu=1000, host=None, labels=None, allocatable=None, **fields):
    levels = {BLOCK: block, SUBBLOCK: subblock, HOST: host or name, HOSTNAME: name}
    labels = {key: value for key, value in levels.items() if value} | (labels or {})
    return Node(name, labels, allocatable={GPU: gpus, "cpu": cpu * 1000} | (allocatable or {}), **fields)


def grid(blocks, subblocks, hosts):
    """Nodes n0, n1, ... in the order of their domains."""
    places = [(b, s) for b in range(blocks) for s in range(subblocks) for _ in range(hosts)]
    return [node(f"n{index}", f"b{b}", f"s{s}") for index, (b, s) in enumerate(places)]


def with_free(*gpus):
    return [node(f"n{index}", unmanaged={GPU: 8 - free}) for index, free in enumerate(gpus)]


def pods(count=1, gpus=8, cpu=1, required="", preferred="", slices=(), group="", **fields):
    topology = TopologyRequest(required, preferred, tuple(Slice(*each) for each in slices), group)
    return PodSet(count=count, requests={GPU: gpus, "cpu": cpu * 1000}, topology=topology, **fields)


def running(name, on, gpus=8, cpu=1, groups=("low",), pod_fields=None, **fields):
    names = tuple(on.split())
    pod_set = pods(len(names), gpus, cpu, **(pod_fields or {}))
    return Allocation(name, (pod_set,), (Ranks(names),), groups=groups, **fields)


def answers(nodes, allocations, *requests):
    return place(PlaceRequest(tuple(nodes), tuple(allocations), requests, NOW)).answers


def ask(nodes, *pod_sets, beside=(), **fields):
    return answers(nodes, beside, GangRequest(pod_sets, **fields))[0]


def nodes_of(answer, pod_set=0):
    assert answer.plan, answer.refusal
    return list(answer.plan.ranks[pod_set].nodes)


def victims_of(answer):
    assert answer.plan, answer.refusal
    return [victim.id for victim in answer.plan.victims]
