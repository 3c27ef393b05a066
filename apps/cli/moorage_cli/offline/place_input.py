"""Turns the files of `moorage place` into a request to placement."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from moorage.manifests.files import Bundle, read_files
from moorage.manifests.node_tables import uniform_nodes
from moorage.model.accelerators import Accelerators
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Node, PodSet, TopologyRequest
from moorage.model.placement import Allocation, Answer, GangRequest, PlaceRequest, Plan, RefusalCause, VictimRule
from moorage.model.topologies import count_labels, levels_for_exclusive, levels_with, recognised_levels
from moorage.model.validation import about, check_levels_known, check_pod_sets, require
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_placement.core.replica import place


def _the_workload(bundle: Bundle) -> WorkloadSpec:
    names = ", ".join(spec.name for spec in bundle.workloads[:5])
    require(bundle.workloads, "-f", "has no workload. Give a Job, a JobSet or Pods.")
    require(len(bundle.workloads) == 1, "-f", f"has {len(bundle.workloads)} workloads ({names}). Give one.")
    spec = bundle.workloads[0]
    with about(spec.name):
        require(not spec.unsupported, ", ".join(spec.unsupported), "Moorage cannot honour this constraint. Remove it.")
    return spec


def _levels(bundle: Bundle, nodes: tuple[Node, ...], spec: WorkloadSpec) -> tuple[str, ...]:
    topologies = bundle.config.topologies
    require(len({each.levels for each in topologies}) < 2, "-f", "has several different Topologies. Give one.")
    named = [level for each in spec.pod_sets for level in each.topology.named_levels()]
    levels = topologies[0].levels if topologies else levels_with(named, recognised_levels(count_labels(nodes)))
    return levels_for_exclusive(spec.pod_sets, levels)


def _flavored(pod_set: PodSet, bundle: Bundle) -> PodSet:
    require(len(bundle.config.flavors) < 2, "-f", "has several ResourceFlavors. Give the one to place on.")
    for flavor in bundle.config.flavors:
        for key, value in flavor.node_labels.items():
            message = f"the pods and the flavor select different values of {key}."
            require(pod_set.node_selector.get(key, value) == value, "-f", message)
        selector = pod_set.node_selector | flavor.node_labels
        pod_set = replace(pod_set, node_selector=selector, tolerations=pod_set.tolerations + flavor.tolerations)
    return pod_set


def _as_running(held: Allocation, bundle: Bundle, levels: tuple[str, ...]) -> Allocation:
    """It keeps its topology request for a move, unless finished pods or another topology make that meaningless."""
    held = replace(held, levels=levels, saved_at_ms=max(0, bundle.running_pods[held.id].started_at_ms))
    try:
        check_pod_sets(held.pod_sets)
        check_levels_known(held.pod_sets, held.levels)
    except MoorageError:
        return replace(held, pod_sets=tuple(replace(each, topology=TopologyRequest()) for each in held.pod_sets))
    return held


def gpus_by_node(allocations: Iterable[Allocation], accelerators: Accelerators) -> Counter[str]:
    used: Counter[str] = Counter()
    for held in allocations:
        for pod_set, ranks in zip(held.pod_sets, held.ranks, strict=True):
            for name in ranks.nodes:
                used[name] += accelerators.devices(pod_set.requests)
    return used


def _accelerators(bundle: Bundle) -> Accelerators:
    return Accelerators(next((each.accelerators for each in bundle.config.settings), {}))


def _overfull(nodes: tuple[Node, ...], running: Sequence[Allocation], accelerators: Accelerators) -> Iterator[str]:
    used, sizes = (
        gpus_by_node(running, accelerators),
        {each.name: accelerators.devices(each.allocatable) for each in nodes},
    )
    over = [name for name, size in sizes.items() if used[name] > size]
    for name in over[:5]:
        yield f"Running workloads hold {used[name]:,} GPUs on {name}, which has {sizes[name]:,}."
    if len(over) > 5:
        yield f"In all, {len(over):,} nodes hold more GPUs than they have."


def _warnings(bundle: Bundle, nodes: tuple[Node, ...], spec: WorkloadSpec, known_class: bool) -> Iterator[str]:
    yield from map(str, bundle.warnings)
    names = {node.name for node in nodes}
    for held in bundle.running:
        if unlisted := sorted({name for ranks in held.ranks for name in ranks.nodes} - names):
            yield f"{held.id} runs on {', '.join(unlisted[:5])}, which --nodes does not list."
    yield from _overfull(nodes, bundle.running, _accelerators(bundle))
    if spec.priority_class and bundle.running and not known_class:
        yield f"{spec.priority_class} is not in the files, so the workload's priority is {spec.priority}."


class PlaceInput:
    def __init__(self, nodes: str, files: list[Path], running: list[Path], now_ms: int) -> None:
        is_count = nodes.isascii() and nodes.isdigit()
        bundle = read_files([*([] if is_count else [Path(nodes)]), *files], running, now_ms, preview=True)
        self.nodes = uniform_nodes(nodes, "--nodes") if is_count else bundle.nodes
        require(self.nodes, "--nodes", f"{nodes} has no nodes.")
        try:
            spec = _the_workload(bundle)
            levels = _levels(bundle, self.nodes, spec)
            with about(spec.name):
                check_levels_known(spec.pod_sets, levels)
        except MoorageError as error:
            raise (bundle.locate(error) if error.subject else error) from None
        classes = {each.name: each.value for each in bundle.config.priority_classes}
        self.name, self.now_ms, self.accelerators = spec.name, now_ms, _accelerators(bundle)
        self.priority = classes.get(spec.priority_class, spec.priority)
        # Names every running workload as a victim, with its priority as its tier.
        self.gang = GangRequest(
            tuple(_flavored(pod_set, bundle) for pod_set in spec.pod_sets),
            levels,
            victims=tuple(VictimRule(name, each.priority) for name, each in bundle.running_pods.items()),
        )
        self.running = tuple(_as_running(held, bundle, levels) for held in bundle.running)
        self.warnings = tuple(_warnings(bundle, self.nodes, spec, spec.priority_class in classes))
        # Each pod's rank in the whole workload, pod set after pod set.
        self.ranks = bundle.member_indexes.get(spec.name, range(spec.pods))

    def nodes_by_rank(self, plan: Plan) -> list[str]:
        names = (name for ranks in plan.ranks for name in ranks.nodes)
        return [name for _, name in sorted(zip(self.ranks, names, strict=True))]

    def ask(self, gang: GangRequest) -> Answer:
        [answer] = place(
            PlaceRequest(self.nodes, self.running, (gang,), self.now_ms, self.accelerators.configured)
        ).answers
        if answer.refusal and answer.refusal.cause is RefusalCause.INVALID:
            raise MoorageError(Reason.INVALID_FIELD, answer.refusal.message)
        return answer
