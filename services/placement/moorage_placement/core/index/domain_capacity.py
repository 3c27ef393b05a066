"""How many pods of one kind each domain takes, kept up to date as nodes change."""

from collections.abc import Callable

import numpy as np

from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.topology import Tree

# Given a depth, some of its domains and the total room of their children, returns the room of those domains.
Trim = Callable[[int, Ints, Ints], Ints]


class DomainCapacity:
    def __init__(self, tree: Tree, on_nodes: Ints, trim: Trim | None = None) -> None:
        self._tree = tree
        self._trim = trim
        self.room: list[Ints] = [on_nodes] * (tree.leaf + 1)
        self._untrimmed = self.room.copy()
        for depth in reversed(range(tree.leaf)):
            total = self._untrimmed[depth] = np.add.reduceat(self.room[depth + 1], tree.first_child[depth][:-1])
            self.room[depth] = trim(depth, np.arange(len(total)), total).copy() if trim else total

    def update(self, positions: Ints, on_nodes: Ints) -> None:
        """No position may come twice."""
        tree, domains = self._tree, positions
        change = on_nodes - self.room[-1][positions]
        self.room[-1][positions] = on_nodes
        for depth in reversed(range(tree.leaf)):
            domains = tree.parent[depth + 1][domains]
            np.add.at(self._untrimmed[depth], domains, change)
            if self._trim:
                domains = np.unique(domains)
                room = self._trim(depth, domains, self._untrimmed[depth][domains])
                change = room - self.room[depth][domains]
                self.room[depth][domains] = room
