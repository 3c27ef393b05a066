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
        self.slots: Ints = np.lexsort(codes[::-1])
        self.position_of: Ints = np.argsort(self.slots)

        # For each depth, the first position of each domain, and then the number of nodes.
        self.first: list[Ints] = [np.array([0, size])]
        self.depth_of: dict[str, int] = {}
        begins = np.arange(size) == 0
        for key, code in zip([*self._values, HOSTNAME], codes, strict=True):
            ordered = code[self.slots]
            # A node that lacks a label is a domain of its own from there down.
            begins = begins | (ordered != np.roll(ordered, 1)) | (ordered == size)
            first = np.append(np.flatnonzero(begins), size)
            # Levels with the same domains, such as hosts that have one node each, share a depth.
            if len(self.first) == 1 or len(first) > len(self.first[-1]):
                self.first.append(first)
            self.depth_of[key] = len(self.first) - 1
        self.leaf = len(self.first) - 1

        self.above: list[Ints] = [np.arange(len(first) - 1).repeat(np.diff(first)) for first in self.first]
        pairs = range(self.leaf)
        self.parent: list[Ints] = [np.zeros(1, np.int64), *(self.above[d][self.first[d + 1][:-1]] for d in pairs)]
        self.first_child: list[Ints] = [self.first[d + 1].searchsorted(self.first[d]) for d in pairs]

    def __len__(self) -> int:
        return len(self.slots)

    def still_places(self, slot: int) -> bool:
        """Whether a node that changed is where the tree has it. One that left may stay, since it takes no pods."""
        node = self._nodes[slot]
        if slot >= len(self.slots):
            return False
        return not node.name or all(node.labels.get(key) == values[slot] for key, values in self._values.items())

    def inside(self, depth: int, domains: Ints) -> Ints:
        """The positions in some domains."""
        first = self.first[depth]
        return spans(first[domains], first[domains + 1] - first[domains])

    def node(self, position: int) -> Node:
        return self._nodes[int(self.slots[position])]

    def path(self, position: int, level: str) -> tuple[str, ...]:
        labels = self.node(position).labels
        return tuple(labels.get(key, "") for key in self.levels[: self.levels.index(level) + 1])
