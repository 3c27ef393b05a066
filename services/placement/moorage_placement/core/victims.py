"""The allocations that a request may evict, and what each would free where."""

from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from moorage.model.placement import GangRequest
from moorage_placement.core.arrays import Ints, spans
from moorage_placement.core.fleet import Fleet
from moorage_placement.core.ground import Ground
from moorage_placement.core.tenants import Tenant


class Candidate(NamedTuple):
    id: str
    tenant: Tenant
    tier: int
    lost_gpu_seconds: int
    # It goes whatever the plan says, so no cap counts it and it needs no new place.
    leaving: bool


def allowed(fleet: Fleet, request: GangRequest) -> dict[str, int]:
    """The tier of each allocation that the request names, evictable yet or not."""
    tiers: dict[str, int] = {}
    for rule in sorted(request.victims, key=attrgetter("tier"), reverse=True):
        tiers.update(dict.fromkeys(fleet.groups.get(rule.group, ()), rule.tier))
        if rule.group in fleet.tenants:
            tiers[rule.group] = rule.tier
    if request.repair:
        tiers.pop(request.repair.allocation, None)
    return tiers


def candidates(fleet: Fleet, tiers: dict[str, int], at_ms: int, ended: Iterable[str] = ()) -> list[Candidate]:
    """Those evictable at a time, and those that have ended by then, in an order that the input's does not affect."""
    lowest = min(tiers.values(), default=0)
    found = {name: Candidate(name, fleet.tenants[name], lowest, 0, True) for name in ended}
    for name, tier in tiers.items():
        tenant = fleet.tenants[name]
        held = tenant.allocation
        if held.evictable_at_ms <= at_ms and name not in found:
            found[name] = Candidate(name, tenant, tier, tenant.lost_gpu_seconds(at_ms), held.leaving)
    return [found[name] for name in sorted(found)]


class Occupancy:
    """One row per candidate and node, in the order of positions. A victim is an index into the candidates."""

    def __init__(self, ground: Ground, resources: tuple[str, ...], victims: Sequence[Candidate]) -> None:
        self.resources = resources
        width = len(resources) + 1
        rows = [victim.tenant.rows(resources) for victim in victims]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        table = np.fromiter(chain.from_iterable(rows), np.int64, int(lengths.sum())).reshape(-1, width)
        position = ground.tree.position_of[table[:, 0]]
        order = position.argsort(kind="stable")
        self.position: Ints = position[order]
        self.victim: Ints = np.arange(len(rows)).repeat(lengths // width)[order]
        self.use: Ints = table[order, 1:]
        self._first: Ints = self.position.searchsorted(np.arange(len(ground.tree) + 1))

    def rows_at(self, at: Ints) -> Ints:
        return spans(self._first[at], self._first[at + 1] - self._first[at])

    def freed(self, rows: Ints) -> Ints:
        """By position and resource."""
        freed = np.zeros((len(self.resources), len(self._first) - 1), np.int64)
        for column, total in enumerate(freed):
            np.add.at(total, self.position[rows], self.use[rows, column])
        return freed.T

    def on_nodes(self, rows: Ints) -> dict[int, list[tuple[int, list[int]]]]:
        """By position: pairs of a victim and its use of each resource."""
        found: dict[int, list[tuple[int, list[int]]]] = {}
        columns = (self.position[rows].tolist(), self.victim[rows].tolist(), self.use[rows].tolist())
        for position, victim, use in zip(*columns, strict=True):
            found.setdefault(position, []).append((victim, use))
        return found
