"""The free GPUs of every node and domain, kept up to date as nodes change."""

from collections import defaultdict
from functools import lru_cache

import numpy as np

from moorage.model.fleet import GPU
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.domain_capacity import Rollup
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.topology import Tree

MOST_PER_NODE = 1 << 20
# Nodes with this many free GPUs or more are counted together.
MANY = 127
_ONE_BY_ONE = 64


@lru_cache(maxsize=4_096)
def _ideal(amounts: tuple[int, ...], size: int, count: int) -> tuple[int, int]:
    best = [(0, 0)]
    for pods in range(1, count + 1):
        ways = ((best[max(0, pods - gpus // size)], gpus) for gpus in amounts)
        best.append(min((nodes + 1, free + gpus) for (nodes, free), gpus in ways))
    return best[count]


class FreeGpus:
    """Counts only nodes that take pods."""

    def __init__(self, fleet: Fleet, tree: Tree, empty: bool) -> None:
        self._fleet, self._tree, self._empty = fleet, tree, empty
        self._start()

    def _columns(self) -> tuple[Ints, memoryview]:
        fleet = self._fleet
        return (fleet.capacity(GPU), fleet.ready.data) if self._empty else (fleet.left(GPU), fleet.open.data)

    def _start(self) -> None:
        self._mark = self._fleet.touched.end
        gpus, usable = self._columns()
        slots = self._tree.slots
        self.by_depth = Rollup(self._tree, gpus[slots].clip(0, MOST_PER_NODE) * np.asarray(usable)[slots]).room
        short, tree = self.by_depth[-1].clip(0, MANY), self._tree
        # By a number of free GPUs: how many nodes have it in all, and under each parent of nodes.
        self._nodes: dict[int, int] = {n: c for n, c in enumerate(np.bincount(short).tolist()) if c}
        parents = len(tree.parent[-2])
        self.under: dict[int, Ints] = defaultdict(lambda: np.zeros(parents, np.int64))
        self.under.update(
            {gpus: np.bincount(tree.parent[-1][short == gpus], minlength=parents) for gpus in self._nodes}
        )
        self._cells = [(free.data, above.data) for free, above in zip(self.by_depth, self._tree.above, strict=True)]

    def catch_up(self) -> None:
        log = self._fleet.touched
        if self._mark == log.end:
            return
        changed = log.since(self._mark)
        if changed is None or len(changed) > max(_ONE_BY_ONE, len(self._tree) // 4):
            self._start()
            return
        self._mark = log.end
        if len(changed) > _ONE_BY_ONE:
            self._update_together(np.fromiter(changed, np.int64, len(changed)))
            return
        column, usable = self._columns()
        left, position_of, nodes = column.data, self._tree.position_of.data, self._nodes
        exact, parent = self._cells[-1][0], self._cells[-2][1]
        for slot in changed:
            position = position_of[slot]
            gpus = min(left[slot], MOST_PER_NODE) if usable[slot] and left[slot] > 0 else 0
            if change := gpus - exact[position]:
                for amount, sign in ((min(exact[position], MANY), -1), (min(gpus, MANY), +1)):
                    nodes[amount] = nodes.get(amount, 0) + sign
                    self.under[amount].data[parent[position]] += sign
                for free, above in self._cells:
                    free[above[position]] += change

    def _update_together(self, slots: Ints) -> None:
        (column, usable), tree = self._columns(), self._tree
        at = tree.position_of[slots]
        before, after = self.by_depth[-1][at], column[slots].clip(0, MOST_PER_NODE) * np.asarray(usable)[slots]
        for free, above in zip(self.by_depth, tree.above, strict=True):
            np.add.at(free, above[at], after - before)
        for gpus, sign in ((before.clip(0, MANY), -1), (after.clip(0, MANY), +1)):
            for amount in np.unique(gpus).tolist():
                parents = tree.parent[-1][at[gpus == amount]]
                self._nodes[amount] = self._nodes.get(amount, 0) + sign * len(parents)
                np.add.at(self.under[amount], parents, sign)

    def amounts(self, least: int) -> list[int]:
        """The numbers of free GPUs that some node has, from `least` up."""
        return sorted([gpus for gpus, nodes in self._nodes.items() if nodes and (gpus >= least or gpus == MANY)])

    def ideal(self, size: int, count: int) -> tuple[int, int] | None:
        """The fewest nodes that could take some pods, and the least that those could have free, if that is known."""
        amounts = self.amounts(size)
        return _ideal(tuple(amounts), size, count) if size and amounts and amounts[-1] < MANY and count <= 64 else None
