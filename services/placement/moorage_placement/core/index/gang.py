"""A request's pod sets, in the terms of one tree."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from math import gcd

from moorage.model.fleet import GPU, PodSet
from moorage.model.matching import is_token_side
from moorage.model.value import Resources, fingerprint
from moorage_placement.core.index.allocations import PORT, ports_held
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.filters import Rules
from moorage_placement.core.index.topology import Tree

# Pods by position, for one crew and for each crew of a gang.
Seats = dict[int, int]
Seating = list[Seats]


@dataclass(frozen=True, slots=True, eq=False)
class Crew:
    """Identical pods. It is a whole pod set, except in a repair."""

    pod_set: PodSet
    count: int
    needs: Resources
    # A node must pass one of these.
    rules: tuple[Rules, ...]
    # For each depth: a domain takes a multiple of this many pods.
    units: tuple[int, ...]
    # The depth at which it lies in one domain, with the other crews of its group.
    required: int = 0
    group: str | int = ""
    one_per: tuple[str, ...] = ()
    # The index of its pod set. Crews of one pod set obey one_per together.
    origin: int = 0
    # The only positions that it may use.
    fence: Bools | None = None

    @property
    def sliced(self) -> bool:
        return max(self.units) > 1


@dataclass(frozen=True, slots=True, eq=False)
class Gang:
    crews: tuple[Crew, ...]
    # Whether it wants few domains. If not, it wants the fullest nodes.
    close: bool

    @property
    def resources(self) -> tuple[str, ...]:
        return tuple(sorted({resource for crew in self.crews for resource in crew.needs}))

    @property
    def required(self) -> int:
        """The depth at which the whole gang must lie in one domain."""
        first = self.crews[0]
        return first.required if all(crew.group == first.group for crew in self.crews) else 0

    def relaxed(self) -> Crew:
        """One crew that fits wherever the gang does, on no more nodes. Its costs are lower bounds for the gang's."""
        with_gpus = [crew for crew in self.crews if GPU in crew.needs]
        if len(with_gpus) < 2:
            return max(with_gpus or self.crews, key=lambda crew: crew.count)
        size = gcd(*(crew.needs[GPU] for crew in with_gpus))
        count = sum(crew.count * crew.needs[GPU] for crew in with_gpus) // size
        if count > 1 << 24:
            return max(with_gpus, key=lambda crew: crew.count * crew.needs[GPU])
        rules = tuple({fingerprint(each): each for crew in with_gpus for each in crew.rules}.values())
        flat = (1,) * len(with_gpus[0].units)
        return replace(with_gpus[0], count=count, needs={GPU: size}, rules=rules, units=flat, one_per=(), fence=None)


def _port_needs(own: Sequence[str], all_ports: Iterable[str]) -> Resources:
    """A port on every address also takes that port on each single address that some pod asks for."""
    needs = {}
    for port in all_ports:
        if is_token_side(port) and (whole := ports_held(own, PORT + port)):
            needs[PORT + port] = whole
        elif port in own or port.rpartition("/")[0] in own:
            needs[PORT + port] = 1
    return needs


def _crew(index: int, pod_set: PodSet, tree: Tree, all_ports: Iterable[str]) -> Crew:
    topology = pod_set.topology
    units = [1] * (tree.leaf + 1)
    for piece in reversed(topology.slices):
        units[tree.depth_of[piece.level]] = piece.size
    narrowest = topology.slices[-1].level if topology.slices else topology.required
    labels = tree.levels[: tree.levels.index(narrowest) + 1] if narrowest else ()
    return Crew(
        pod_set,
        pod_set.count,
        pod_set.footprint() | _port_needs(pod_set.host_ports, all_ports if pod_set.host_ports else ()),
        (Rules(labels, pod_set.node_selector, pod_set.node_affinity, pod_set.tolerations),),
        tuple(units),
        tree.depth_of[topology.required] if topology.required else 0,
        topology.group or index,
        pod_set.one_per,
        index,
    )


def gang_of(pod_sets: Sequence[PodSet], tree: Tree, other_ports: Iterable[str] = ()) -> Gang:
    ports = sorted({*other_ports, *(port for pod_set in pod_sets for port in pod_set.host_ports)})
    crews = tuple(_crew(index, pod_set, tree, ports) for index, pod_set in enumerate(pod_sets))
    return Gang(crews, any(pod_set.topology.named_levels() for pod_set in pod_sets))
