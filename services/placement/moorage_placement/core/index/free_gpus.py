"""The free GPUs of every node and domain, kept up to date as nodes change.

In packing, a GPU is one unit of any accelerator, be that a TPU or a MIG slice. Only the cost of victims weighs them.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from moorage_placement.core.index.arrays import Bools, Ints
from moorage_placement.core.index.domain_capacity import DomainCapacity
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.topology import Tree

MOST_PER_NODE = 1 << 20
# Nodes with this many free GPUs or more are counted together.
MANY = 127
# Up to this many changed nodes, a Python loop is quicker than numpy.
_ONE_BY_ONE = 64


@lru_cache(maxsize=4_096)
def _ideal(amounts: tuple[int, ...], size: int, count: int) -> tuple[int, int]:
    best = [(0, 0)]
    for pods in range(1, count + 1):
        ways = ((best[max(0, pods - gpus // size)], gpus) for gpus in amounts)
        best.append(min((nodes + 1, free + gpus) for (nodes, free), gpus in ways))
    return best[count]


class FreeGpus:
    """Counts only nodes that are open to pods."""

    def __init__(self, fleet: Fleet, tree: Tree, empty: bool) -> None:
        self._fleet, self._tree, self._empty = fleet, tree, empty
        self._start()

    def _columns(self) -> tuple[Callable[[str], Ints], Bools]:
        fleet = self._fleet
        return (fleet.capacity, fleet.ready) if self._empty else (fleet.left, fleet.open)

    def _on_nodes(self, node_ids: Ints) -> Ints:
        column, usable = self._columns()
        on_nodes: Ints = np.minimum(self._fleet.devices(node_ids, column), MOST_PER_NODE) * usable[node_ids]
        return on_nodes

    def _start(self) -> None:
        self._cursor = self._fleet.touched.end
        self.by_depth = DomainCapacity(self._tree, self._on_nodes(self._tree.node_ids)).room
        clipped, tree = self.by_depth[-1].clip(0, MANY), self._tree
        # By a number of free GPUs: how many nodes have it in all, and under each parent of nodes.
        self._nodes: dict[int, int] = {n: c for n, c in enumerate(np.bincount(clipped).tolist()) if c}
        parents = len(tree.parent[-2])
        self.nodes_under: dict[int, Ints] = defaultdict(lambda: np.zeros(parents, np.int64))
        for amount in self._nodes:
            self.nodes_under[amount] = np.bincount(tree.parent[-1][clipped == amount], minlength=parents)
        self._cells = [(free.data, domains.data) for free, domains in zip(self.by_depth, tree.domain_of, strict=True)]

    def catch_up(self) -> None:
        log = self._fleet.touched
        if self._cursor == log.end:
            return
        changed = log.since(self._cursor)
        if changed is None or len(changed) > max(_ONE_BY_ONE, len(self._tree) // 4):
            self._start()
            return
        self._cursor = log.end
        if len(changed) > _ONE_BY_ONE:
            self._update_together(np.fromiter(changed, np.int64, len(changed)))
            return
        column, is_usable = self._columns()
        columns = [column(resource).data for resource in self._fleet.device_resources]
        usable, position_of, nodes = is_usable.data, self._tree.position_of.data, self._nodes
        exact, parent = self._cells[-1][0], self._cells[-2][1]
        for node_id in changed:
            position, gpus = position_of[node_id], 0
            for left in columns if usable[node_id] else ():
                if left[node_id] > 0:
                    gpus = min(gpus + left[node_id], MOST_PER_NODE)
            if change := gpus - exact[position]:
                for amount, sign in ((min(exact[position], MANY), -1), (min(gpus, MANY), +1)):
                    nodes[amount] = nodes.get(amount, 0) + sign
                    self.nodes_under[amount].data[parent[position]] += sign
                for free, domain_of in self._cells:
                    free[domain_of[position]] += change

    def _update_together(self, node_ids: Ints) -> None:
        tree = self._tree
        at = tree.position_of[node_ids]
        before, after = self.by_depth[-1][at], self._on_nodes(node_ids)
        for free, domain_of in zip(self.by_depth, tree.domain_of, strict=True):
            np.add.at(free, domain_of[at], after - before)
        for gpus, sign in ((before.clip(0, MANY), -1), (after.clip(0, MANY), +1)):
            for amount in np.unique(gpus).tolist():
                parents = tree.parent[-1][at[gpus == amount]]
                self._nodes[amount] = self._nodes.get(amount, 0) + sign * len(parents)
                np.add.at(self.nodes_under[amount], parents, sign)

    def amounts(self, least: int) -> list[int]:
        """The numbers of free GPUs that some node has, from `least` up."""
        return sorted([gpus for gpus, nodes in self._nodes.items() if nodes and (gpus >= least or gpus == MANY)])

    def ideal(self, size: int, count: int) -> tuple[int, int] | None:
        """The fewest nodes that could take some pods, and the least that those could have free, if that is known."""
        amounts = self.amounts(size)
        return _ideal(tuple(amounts), size, count) if size and amounts and amounts[-1] < MANY and count <= 64 else None
