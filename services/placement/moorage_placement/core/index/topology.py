"""The domains of one topology.

Nodes are sorted by their path of labels, and a node's place in that order is its position. So a domain is a range
of positions, and its children are a range of domains. Depth 0 is the whole fleet and the last depth is the nodes.
"""

from collections.abc import Sequence

import numpy as np

from moorage.model.fleet import HOSTNAME, Node
from moorage_placement.core.index.arrays import Ints, spans


def _codes(values: Sequence[str | None]) -> Ints:
    """Numbers that sort "s2" before "s10", and a missing value after both."""
    ordered = sorted(sorted(value for value in set(values) if value is not None), key=len)
    code_of: dict[str | None, int] = {value: code for code, value in enumerate(ordered)}
    code_of[None] = len(values)
    return np.fromiter(map(code_of.__getitem__, values), np.int64, len(values))


class Tree:
    def __init__(self, levels: tuple[str, ...], nodes: Sequence[Node], names: Sequence[str]) -> None:
        self.levels = levels
        self._nodes = nodes
        size = len(nodes)
        self._values = {key: [node.labels.get(key) for node in nodes] for key in levels if key != HOSTNAME}
        codes = [*map(_codes, self._values.values()), _codes(names)]
        self.node_ids: Ints = np.lexsort(codes[::-1])
        self.position_of: Ints = np.argsort(self.node_ids)

        # For each depth, the first position of each domain, and then the number of nodes.
        self.starts: list[Ints] = [np.array([0, size])]
        self.depth_of: dict[str, int] = {}
        begins = np.arange(size) == 0
        for key, code in zip([*self._values, HOSTNAME], codes, strict=True):
            ordered = code[self.node_ids]
            # A node that lacks a label is a domain of its own from there down.
            begins = begins | (ordered != np.roll(ordered, 1)) | (ordered == size)
            first = np.append(np.flatnonzero(begins), size)
            # Levels with the same domains, such as hosts that have one node each, share a depth.
            if len(self.starts) == 1 or len(first) > len(self.starts[-1]):
                self.starts.append(first)
            self.depth_of[key] = len(self.starts) - 1
        self.leaf = len(self.starts) - 1

        # For each depth, the domain of each position.
        self.domain_of: list[Ints] = [np.arange(len(first) - 1).repeat(np.diff(first)) for first in self.starts]
        pairs = range(self.leaf)
        self.parent: list[Ints] = [np.zeros(1, np.int64), *(self.domain_of[d][self.starts[d + 1][:-1]] for d in pairs)]
        self.first_child: list[Ints] = [self.starts[d + 1].searchsorted(self.starts[d]) for d in pairs]

    def __len__(self) -> int:
        return len(self.node_ids)

    def is_current(self, node_id: int) -> bool:
        """Whether a changed node still has its position. One that left may keep it, since it takes no pods."""
        node = self._nodes[node_id]
        if node_id >= len(self.node_ids):
            return False
        return not node.name or all(node.labels.get(key) == values[node_id] for key, values in self._values.items())

    def positions_in(self, depth: int, domains: Ints) -> Ints:
        """The positions in some domains."""
        first = self.starts[depth]
        return spans(first[domains], first[domains + 1] - first[domains])

    def node(self, position: int) -> Node:
        return self._nodes[int(self.node_ids[position])]

    def path(self, position: int, level: str) -> tuple[str, ...]:
        labels = self.node(position).labels
        return tuple(labels.get(key, "") for key in self.levels[: self.levels.index(level) + 1])
