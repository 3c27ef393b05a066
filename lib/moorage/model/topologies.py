"""The node labels in which clouds and Topograph describe the network, for fleets that have no Topology object."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, pairwise, starmap
from typing import NamedTuple

from moorage.model.fleet import BLOCK, DEFAULT_LEVELS, HOST, HOSTNAME, SHORT_LEVELS, SUBBLOCK, Node, PodSet, level_name

# Nodes with equal values share NVLink.
CLIQUE = "nvidia.com/gpu.clique"


class LabelScheme(NamedTuple):
    name: str
    # Widest first. A fleet may have only some of them.
    levels: tuple[str, ...]
    # What `block` and `subblock` stand for.
    block: str
    subblock: str


def _scheme(name: str, prefix: str, levels: Iterable[str], block: str, subblock: str, *lowest: str) -> LabelScheme:
    return LabelScheme(name, (*(prefix + each for each in levels), *lowest), prefix + block, prefix + subblock)


_AWS_LAYERS = [f"network-node-layer-{number}" for number in range(1, 5)]
_GKE = LabelScheme("GKE", (BLOCK, SUBBLOCK, HOST), BLOCK, SUBBLOCK)
SCHEMES = (
    _GKE,
    _scheme("AWS", "topology.k8s.aws/", ("zone-id", *_AWS_LAYERS, "ultraserver-id"), *_AWS_LAYERS[1:3]),
    _scheme(
        "OCI",
        "oci.oraclecloud.com/rdma.",
        ("hpc_island_id", "network_block_id", "local_block_id"),
        "network_block_id",
        "local_block_id",
    ),
    _scheme(
        "Topograph",
        "fabric.topograph.run/tier-",
        "543210",
        "1",
        "0",
        "accelerator.topograph.run/domain",
    ),
    _scheme("Topograph", "network.topology.nvidia.com/", ("core", "spine", "leaf", "accelerator"), "spine", "leaf"),
    LabelScheme("NVLink", (CLIQUE,), CLIQUE, CLIQUE),
)
KNOWN_LEVELS = frozenset(level for each in SCHEMES for level in each.levels)


def _both(wider: str, narrower: str) -> str:
    return f"{wider} {narrower}"


@lru_cache(maxsize=256)
def _with_pairs(levels: frozenset[str]) -> tuple[str, ...]:
    pairs = (pair for each in SCHEMES for pair in combinations(filter(levels.__contains__, each.levels), 2))
    return *sorted(levels), *starmap(_both, pairs)


def counted_labels(node: Node) -> tuple[str, ...]:
    """The keys of `nodes_by_label` under which it counts: each known level that it has, and each pair of those."""
    return _with_pairs(KNOWN_LEVELS.intersection(node.labels))


def scheme_of(nodes_by_label: Mapping[str, int]) -> LabelScheme | None:
    """The one whose subblocks most nodes have. NVLink's counts only where no other describes the network."""

    def rank(scheme: LabelScheme) -> tuple[bool, int, int]:
        counts = [nodes_by_label.get(each, 0) for each in scheme.levels]
        in_subblocks = nodes_by_label.get(scheme.subblock, 0)
        return bool(in_subblocks and scheme.subblock != CLIQUE), in_subblocks, max(counts)

    best = max(SCHEMES, key=rank)
    return best if any(rank(best)) else None


def recognised_levels(nodes_by_label: Mapping[str, int]) -> tuple[str, ...]:
    """A level is left out if half the nodes of the one below lack it, as they could then serve no requirement."""
    if not (scheme := scheme_of(nodes_by_label)):
        return (HOSTNAME,)
    if scheme is _GKE:
        return DEFAULT_LEVELS
    present = [each for each in scheme.levels if nodes_by_label.get(each)]
    whole = (
        wider
        for wider, narrower in pairwise(present)
        if 2 * nodes_by_label.get(_both(wider, narrower), 0) > nodes_by_label[narrower]
    )
    return *whole, present[-1], HOSTNAME


def count_labels(nodes: Iterable[Node]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for key in (key for node in nodes for key in counted_labels(node)):
        counts[key] = counts.get(key, 0) + 1
    return counts


def levels_with(named: Collection[str], fleet_levels: tuple[str, ...]) -> tuple[str, ...]:
    """The fleet's levels, or if a gang names others that are known, a topology that has those."""
    wanted = set(named) - {HOSTNAME}
    if wanted.issubset(fleet_levels):
        return fleet_levels
    for scheme in SCHEMES:
        if wanted.issubset(scheme.levels):
            levels = (each for each in scheme.levels if each in wanted or each in fleet_levels or scheme is _GKE)
            return *levels, HOSTNAME
    return fleet_levels


def levels_for_exclusive(pod_sets: Sequence[PodSet], levels: tuple[str, ...]) -> tuple[str, ...]:
    """Any node label can be an exclusive level, such as that of a node pool, if the gang names no other level."""
    exclusive = dict.fromkeys(level for each in pod_sets for level in each.topology.exclusive if level != HOSTNAME)
    if exclusive.keys() <= set(levels):
        return levels
    named = dict.fromkeys(level for each in pod_sets for level in each.topology.named_levels() if level != HOSTNAME)
    return (*named, HOSTNAME) if named.keys() == exclusive.keys() else levels


def level_called(word: str, fleet_levels: Collection[str]) -> str:
    """The label key that a person means by `block`, `subblock` or the last part of a key. Any other word is a key."""
    short, scheme = word.lower(), scheme_of(dict.fromkeys(fleet_levels, 1)) or _GKE
    if own := next((each for each in fleet_levels if level_name(each).lower() == short), None):
        return own
    return (SHORT_LEVELS | {"block": scheme.block, "subblock": scheme.subblock, "host": HOSTNAME}).get(short, word)


def block_and_subblock(labels: Mapping[str, str]) -> tuple[str, str]:
    """Of a node, in whichever scheme it is labelled."""
    places = ((labels.get(each.block, ""), labels.get(each.subblock, "")) for each in SCHEMES)
    return next(filter(any, places), ("", ""))
