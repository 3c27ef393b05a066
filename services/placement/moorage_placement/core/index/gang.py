"""A request's pod sets, in the terms of one tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import gcd

from moorage.model.accelerators import Accelerators
from moorage.model.fleet import PodSet, labels_needed_for
from moorage.model.matching import is_token_side
from moorage.model.value import Resources, fingerprint
from moorage_placement.core.index.allocations import PORT, ports_held
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.filters import NodeRules
from moorage_placement.core.index.topology import Tree

# The number of pods at each position, for one pod set and for each pod set of a gang.
PodCounts = dict[int, int]
Assignment = list[PodCounts]


@dataclass(frozen=True, slots=True, eq=False)
class PodSetInfo:
    """Identical pods: a whole pod set of the request, or in a repair some of its lost ranks."""

    spec: PodSet
    count: int
    needs: Resources
    # A node must pass one of these.
    rules: tuple[NodeRules, ...]
    # For each depth: a domain takes a multiple of this many pods.
    units: tuple[int, ...]
    # The depth at which it lies in one domain, with the other pod sets of its group.
    required: int = 0
    group: str | int = ""
    one_per: tuple[str, ...] = ()
    # The index of `spec` in the request. Parts of one pod set obey one_per together.
    spec_index: int = 0
    # The only positions that it may use.
    mask: Bools | None = None
    # The accelerators that one pod asks for, and how many units of them in all.
    accelerators: tuple[str, ...] = ()
    devices: int = 0
    # The depths at which a domain takes only one of its slices.
    one_slice_at: tuple[int, ...] = ()

    @property
    def sliced(self) -> bool:
        return max(self.units) > 1

    def within(self, mask: Bools) -> "PodSetInfo":
        return replace(self, mask=mask if self.mask is None else mask & self.mask)


@dataclass(frozen=True, slots=True, eq=False)
class Gang:
    pod_sets: tuple[PodSetInfo, ...]
    # Whether it wants few domains. If not, it wants the fullest nodes.
    wants_topology: bool

    @property
    def resources(self) -> tuple[str, ...]:
        return tuple(sorted({resource for pod_set in self.pod_sets for resource in pod_set.needs}))

    @property
    def devices(self) -> int:
        return sum([pod_set.count * pod_set.devices for pod_set in self.pod_sets])

    @property
    def required(self) -> int:
        """The depth at which the whole gang must lie in one domain."""
        first = self.pod_sets[0]
        return first.required if all(pod_set.group == first.group for pod_set in self.pod_sets) else 0

    def relaxed(self) -> PodSetInfo:
        """One pod set that fits wherever the gang does, on no more nodes. Its costs are lower bounds for the gang's."""
        with_gpus = [pod_set for pod_set in self.pod_sets if pod_set.devices]
        if len(with_gpus) < 2:
            return max(with_gpus or self.pod_sets, key=lambda pod_set: pod_set.count)
        resource, *others = {resource for pod_set in with_gpus for resource in pod_set.accelerators}
        size = gcd(*(pod_set.devices for pod_set in with_gpus))
        count = self.devices // size
        if others or count > 1 << 24:
            return max(with_gpus, key=lambda pod_set: pod_set.count * pod_set.devices)
        rules = tuple({fingerprint(each): each for pod_set in with_gpus for each in pod_set.rules}.values())
        flat = (1,) * len(with_gpus[0].units)
        return replace(
            with_gpus[0],
            count=count,
            needs={resource: size},
            devices=size,
            rules=rules,
            units=flat,
            one_per=(),
            one_slice_at=(),
            mask=None,
        )


def _port_needs(own: Sequence[str], all_ports: Iterable[str]) -> Resources:
    """A port on every address also takes that port on each single address that some pod asks for."""
    needs = {}
    for port in all_ports:
        if is_token_side(port) and (whole := ports_held(own, PORT + port)):
            needs[PORT + port] = whole
        elif port in own or port.rpartition("/")[0] in own:
            needs[PORT + port] = 1
    return needs


def _pod_set_info(
    index: int, spec: PodSet, tree: Tree, accelerators: Accelerators, all_ports: Iterable[str]
) -> PodSetInfo:
    topology = spec.topology
    units = [1] * (tree.leaf + 1)
    for piece in reversed(topology.slices):
        units[tree.depth_of[piece.level]] = piece.size
    narrowest = topology.slices[-1].level if topology.slices else topology.required
    labels = labels_needed_for(narrowest, tree.levels) if narrowest else ()
    apart = [each for each in topology.slices if each.level in topology.exclusive]
    return PodSetInfo(
        spec,
        spec.count,
        spec.footprint() | _port_needs(spec.host_ports, all_ports if spec.host_ports else ()),
        (NodeRules(labels, spec.node_selector, spec.node_affinity, spec.tolerations),),
        tuple(units),
        tree.depth_of[topology.required] if topology.required else 0,
        topology.group or index,
        (*spec.one_per, *(each.level for each in apart if each.size == 1)),
        index,
        accelerators=accelerators.among(spec.footprint()),
        devices=accelerators.devices(spec.requests),
        one_slice_at=tuple([tree.depth_of[each.level] for each in apart if each.size > 1]),
    )


def gang_of(specs: Sequence[PodSet], tree: Tree, accelerators: Accelerators, other_ports: Iterable[str] = ()) -> Gang:
    ports = sorted({*other_ports, *(port for spec in specs for port in spec.host_ports)})
    pod_sets = tuple(_pod_set_info(index, spec, tree, accelerators, ports) for index, spec in enumerate(specs))
    return Gang(pod_sets, any(spec.topology.named_levels() for spec in specs))
