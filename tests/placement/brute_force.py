"""Placement by trying everything. It shares no code with the solver."""

from collections import Counter
from itertools import combinations, combinations_with_replacement, product

from moorage.model.fleet import DEFAULT_LEVELS, GPU, HOSTNAME
from moorage.model.matching import ports_clash, unmatched_label, untolerated


def path(node, level):
    """A node that lacks a label is a domain of its own."""
    values = tuple(node.labels.get(key) for key in DEFAULT_LEVELS[: DEFAULT_LEVELS.index(level) + 1])
    return node.name if None in values else values


def in_one_domain(nodes, level):
    paths = {path(node, level) for node in nodes}
    return len(paths) == 1 and (level == HOSTNAME or isinstance(next(iter(paths)), tuple))


def set_allows(pod_set, nodes):
    for node in nodes:
        if node.cordoned or unmatched_label(pod_set.node_selector, node.labels) or untolerated(node.taints, ()):
            return False
    for key in pod_set.one_per:
        values = [node.labels[key] for node in nodes if key in node.labels]
        if len(set(values)) < len(values):
            return False
    return all(
        in_one_domain(nodes[first : first + piece.size], piece.level)
        for piece in pod_set.topology.slices
        for first in range(0, len(nodes), piece.size)
    ) and (not pod_set.topology.required or in_one_domain(nodes, pod_set.topology.required))


def groups_hold(pod_sets, assignment):
    together = {}
    for pod_set, nodes in zip(pod_sets, assignment, strict=True):
        if pod_set.topology.group and pod_set.topology.required:
            together.setdefault((pod_set.topology.group, pod_set.topology.required), []).extend(nodes)
    return all(in_one_domain(nodes, level) for (_, level), nodes in together.items())


class Cluster:
    def __init__(self, nodes, allocations=()):
        self.nodes = sorted(nodes, key=lambda node: [str(path(node, level)) for level in DEFAULT_LEVELS])
        self.by_name = {node.name: node for node in nodes}
        self.allocations = {each.id: each for each in allocations}
        self.used = Counter({(node.name, r): amount for node in nodes for r, amount in node.unmanaged.items()})
        self.ports = {node.name: list(node.unmanaged_ports) for node in nodes}
        for allocation in allocations:
            for pod_set, ranks in zip(allocation.pod_sets, allocation.ranks, strict=True):
                for name in ranks.nodes:
                    self.used.update({(name, resource): amount for resource, amount in pod_set.footprint().items()})
                    self.ports.setdefault(name, []).extend(pod_set.host_ports)

    def without(self, victims, plus=()):
        return Cluster(self.nodes, [*(each for name, each in self.allocations.items() if name not in victims), *plus])

    def assignment(self, ranks):
        return [[self.by_name[name] for name in each.nodes] for each in ranks]

    def has_room(self, pod_sets, assignment):
        asked, ports = Counter(), {}
        for pod_set, nodes in zip(pod_sets, assignment, strict=True):
            for node in nodes:
                asked.update({(node.name, resource): amount for resource, amount in pod_set.footprint().items()})
                allocation = ports.setdefault(node.name, self.ports[node.name].copy())
                if any(ports_clash(port, other) for port in pod_set.host_ports for other in allocation):
                    return False
                allocation += pod_set.host_ports
        return all(n + self.used[name, r] <= self.by_name[name].capacity(r) for (name, r), n in asked.items())

    def allows(self, pod_sets, assignment):
        whole = [len(nodes) for nodes in assignment] == [pod_set.count for pod_set in pod_sets]
        rules = all(map(set_allows, pod_sets, assignment)) and groups_hold(pod_sets, assignment)
        return whole and rules and self.has_room(pod_sets, assignment)

    def assignments(self, pod_sets):
        """Pods in the order of their nodes keep slices whole if any order does."""
        options = [
            [
                nodes
                for nodes in combinations_with_replacement(self.nodes, pod_set.count)
                if set_allows(pod_set, nodes) and self.has_room([pod_set], [nodes])
            ]
            for pod_set in pod_sets
        ]
        return (each for each in product(*options) if groups_hold(pod_sets, each) and self.has_room(pod_sets, each))

    def fits(self, pod_sets):
        return next(self.assignments(pod_sets), None) is not None

    def free(self, node):
        return 0 if node.cordoned else max(0, node.capacity(GPU) - self.used[node.name, GPU])

    def topology_cost(self, pod_sets, assignment):
        """The objectives that count where there are no victims, in order."""
        pods = [node for nodes in assignment for node in nodes]
        if not any(pod_set.topology.named_levels() for pod_set in pod_sets):
            return [sum(map(self.free, pods))]
        used = {level: {path(node, level) for node in pods} for level in DEFAULT_LEVELS}
        free = [sum(self.free(n) for n in self.nodes if path(n, level) in used[level]) for level in DEFAULT_LEVELS]
        return [*map(len, used.values()), *reversed(free)]


def lost_work(allocation, now_ms):
    gpus = sum(pod_set.count * pod_set.requests.get(GPU, 0) for pod_set in allocation.pod_sets)
    unsaved_ms = (
        min(now_ms - allocation.saved_at_ms, allocation.unsaved_cap_ms or 3_600_000) if allocation.saved_at_ms else 0
    )
    return 0 if allocation.leaving else gpus * ((allocation.restart_cost_ms or 300_000) + unsaved_ms) // 1000


def _charges(victims, groups, charge):
    return [
        allocation.charges.get(charge, 0) for allocation in victims if {allocation.id, *allocation.groups} & set(groups)
    ]


def _freed(victims, among, charge):
    total = sum(_charges(victims, among.groups, charge)) + sum(_freed(victims, s, charge) for s in among.subsets)
    return min(total, among.counts_up_to or total)


def meets_constraints(request, victims):
    for cap in request.caps:
        taken = sorted(
            _charges([allocation for allocation in victims if not allocation.leaving], cap.groups, cap.charge)
        )
        if sum(taken) > cap.at_most and not (cap.last_may_cross and sum(taken[:-1]) < cap.at_most):
            return False
    return all(_freed(victims, need.among, need.charge) >= need.at_least for need in request.needs)


def tier_of(request, allocation):
    own = min(
        (rule.tier for rule in request.victims if rule.group in (allocation.id, *allocation.groups)), default=None
    )
    return min(rule.tier for rule in request.victims) if allocation.leaving and own is not None else own


def harm(request, victims, now_ms):
    """The objectives that count where there are victims, in order."""
    tiers = [tier_of(request, allocation) for allocation in victims]
    return bool(victims), max(tiers, default=0), sum(lost_work(allocation, now_ms) for allocation in victims)


def victim_sets(cluster, request, now_ms):
    """Every set within the needs and caps, least harm first."""
    named = [allocation for allocation in cluster.allocations.values() if tier_of(request, allocation) is not None]
    allowed = [allocation for allocation in named if allocation.evictable_at_ms <= now_ms]
    sets = [some for size in range(len(allowed) + 1) for some in combinations(allowed, size)]
    return sorted(
        (some for some in sets if meets_constraints(request, some)), key=lambda some: harm(request, some, now_ms)
    )


def least_harm(cluster, request, now_ms):
    for victims in victim_sets(cluster, request, now_ms):
        if cluster.without({allocation.id for allocation in victims}).fits(request.pod_sets):
            return harm(request, victims, now_ms)
    return None
