"""Checks a plan against the fleet as it is now, with none of the solver's code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from moorage.model.exclusivity import exclusive_claims, is_exclusive, keeps_out
from moorage.model.fleet import Node, PodSet, Ranks, Taint, labels_needed_for
from moorage.model.matching import affinity_allows, ports_clash, unmatched_label, untolerated
from moorage.model.placement import Allocation, GangRequest, Plan
from moorage_admission.core.cluster.allocations import NOWHERE
from moorage_admission.core.cluster.fleet import Fleet, pods_by_node

_Placed = list[tuple[PodSet, list[Node]]]
# With None for a rank that is on no node.
_Ranked = Sequence[tuple[PodSet, Sequence[Node | None]]]


def violation_in(plan: Plan, gang: GangRequest, fleet: Fleet) -> str | None:
    """The first hard rule that the plan breaks."""
    if [len(ranks.nodes) for ranks in plan.ranks] != [pod_set.count for pod_set in gang.pod_sets]:
        return "it does not give every pod one node"
    try:
        placed = [
            (pod_set, [fleet.nodes[name] for name in ranks.nodes])
            for pod_set, ranks in zip(gang.pod_sets, plan.ranks, strict=True)
        ]
    except KeyError as error:
        return f"there is no node {error}"
    barred = fleet.closed.union(gang.held_nodes) if gang.held_nodes else fleet.closed
    if barred and any(name in barred for ranks in plan.ranks for name in ranks.nodes):
        return "it uses a node that is reserved or being drained"
    shared = _shared_domains(gang.pod_sets, plan, "", fleet)
    return next(chain(_violations(placed, placed, gang.levels, fleet), shared), None)


def violation_in_repair(plan: Plan, held: Allocation, held_nodes: Iterable[str], fleet: Fleet) -> str | None:
    """The first hard rule that the plan's nodes for the vacant ranks break, beside the ranks that stay."""
    if [len(ranks.nodes) for ranks in plan.ranks] != [pod_set.count for pod_set in held.pod_sets]:
        return "it does not give every pod one node"
    barred = fleet.closed.union(held_nodes)
    added: _Placed = []
    whole = []
    for pod_set, before, after in zip(held.pod_sets, held.ranks, plan.ranks, strict=True):
        pairs = list(zip(before.nodes, after.nodes, strict=True))
        names = [new for old, new in pairs if old == NOWHERE]
        if any(name in barred or name not in fleet.nodes for name in names):
            return "it uses a node that is gone, reserved or being drained"
        added.append((pod_set, [fleet.nodes[name] for name in names]))
        whole.append((pod_set, [fleet.nodes.get(new if old == NOWHERE else old) for old, new in pairs]))
    shared = _shared_domains(held.pod_sets, plan, held.id, fleet)
    return next(chain(_violations(added, whole, held.levels, fleet), shared), None)


def ports_taken_by_others(pod_set: PodSet, node: Node, fleet: Fleet) -> bool:
    """For a pod that the fleet counts on this node already."""
    others = Counter(fleet.ports.get(node.name, ())) - Counter(pod_set.host_ports)
    return any(ports_clash(port, other) for port in pod_set.host_ports for other in (*node.unmanaged_ports, *others))


def _violations(placed: _Placed, whole: _Ranked, levels: tuple[str, ...], fleet: Fleet) -> Iterator[str]:
    ports = together = False
    for (pod_set, nodes), (_, ranked) in zip(placed, whole, strict=True):
        yield from _unsuitable_nodes(pod_set, nodes)
        if pod_set.one_per:
            yield from _crowded_domains(pod_set, ranked)
        ports = ports or bool(pod_set.host_ports)
        together = together or bool(pod_set.topology.required or pod_set.topology.slices)
    yield from _overfilled_nodes(placed, fleet)
    if ports:
        yield from _clashing_ports(placed, fleet)
    if together:
        yield from _split_domains(whole, levels)


def _unsuitable_nodes(pod_set: PodSet, nodes: Iterable[Node]) -> Iterator[str]:
    tolerated: tuple[Taint, ...] = ()
    for node in nodes:
        if node.cordoned or node.not_ready:
            yield f"{node.name} takes no new pods"
        if unmatched_label(pod_set.node_selector, node.labels) or not affinity_allows(pod_set.node_affinity, node):
            yield f"the pods do not select {node.name}"
        if node.taints != tolerated and (taint := untolerated(node.taints, pod_set.tolerations)):
            yield f"the pods do not tolerate {taint.key} on {node.name}"
        else:
            tolerated = node.taints


def _crowded_domains(pod_set: PodSet, nodes: Sequence[Node | None]) -> Iterator[str]:
    for key in pod_set.one_per:
        values = [node.labels[key] for node in nodes if node and key in node.labels]
        if len(set(values)) < len(values):
            yield f"two pods share a value of {key}"


def _overfilled_nodes(placed: _Placed, fleet: Fleet) -> Iterator[str]:
    # Most gangs have one pod set, and need no sums.
    earlier: dict[tuple[str, str], int] = {}
    for pod_set, nodes in placed:
        footprint = pod_set.footprint().items()
        for name, pods in pods_by_node(Ranks(tuple([node.name for node in nodes]))).items():
            node = fleet.nodes[name]
            for resource, amount in footprint:
                asked = pods * amount
                if len(placed) > 1:
                    asked = earlier[name, resource] = asked + earlier.get((name, resource), 0)
                if asked > fleet.left(node, resource):
                    yield f"{name} has too little {resource} free"


def _clashing_ports(placed: _Placed, fleet: Fleet) -> Iterator[str]:
    taken: dict[str, list[str]] = {}
    for pod_set, nodes in placed:
        for node in nodes if pod_set.host_ports else ():
            held = taken.setdefault(node.name, [*node.unmanaged_ports, *fleet.ports.get(node.name, ())])
            if any(ports_clash(port, other) for port in pod_set.host_ports for other in held):
                yield f"a host port is taken on {node.name}"
            held += pod_set.host_ports


def _together(placed: _Ranked) -> Iterator[tuple[str, Sequence[Node | None]]]:
    """Each run of pods that must share a domain, with its level."""
    groups: dict[tuple[str, str | int], list[Node | None]] = {}
    for index, (pod_set, nodes) in enumerate(placed):
        topology = pod_set.topology
        if topology.required:
            groups.setdefault((topology.required, topology.group or index), []).extend(nodes)
        for piece in topology.slices:
            for first in range(0, len(nodes), piece.size):
                yield piece.level, nodes[first : first + piece.size]
    for (level, _), nodes in groups.items():
        yield level, nodes


def _split_domains(placed: _Ranked, levels: tuple[str, ...]) -> Iterator[str]:
    for level, nodes in _together(placed):
        for key in labels_needed_for(level, levels):
            values = {node.labels.get(key) for node in nodes if node}
            if len(values) > 1 or None in values:
                yield f"pods that must share a {level} do not"


def _shared_domains(pod_sets: Sequence[PodSet], plan: Plan, own_id: str, fleet: Fleet) -> Iterator[str]:
    if not is_exclusive(pod_sets):
        return
    gone = {own_id, *(each.id for each in plan.victims)}
    staying = (each for each in fleet.allocations.values() if each.id not in gone)
    others = (each for each in staying if keeps_out(each.pod_sets, pod_sets, fleet.accelerators))
    holders: dict[tuple[str, str], object] = {}
    for gang in (*others, Allocation(own_id, tuple(pod_sets), plan.ranks)):
        for claim in exclusive_claims(gang.pod_sets, gang.ranks):
            holder = gang.id, claim.holder
            for value in fleet.label_values(claim.level, claim.nodes):
                if holders.setdefault((claim.level, value), holder) != holder and gang.id == own_id:
                    yield f"other exclusive pods have {claim.level}={value}"
