"""The allocations that a request may evict, and what each would free where."""

from collections.abc import Collection, Iterable
from copy import copy
from itertools import compress
from operator import attrgetter
from typing import Self

import numpy as np

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.placement import GangRequest, VictimRule
from moorage_placement.core.index.allocations import COST_TERMS, AllocationInfo
from moorage_placement.core.index.arrays import Bools, Ints, spans
from moorage_placement.core.index.fleet import Fleet
from moorage_placement.core.index.view import View
from moorage_placement.core.preemption.parts import parts_of

_MOST_LOST = 1 << 40
_MOST_DEVICES = 64


def _named(fleet: Fleet, rules: Iterable[VictimRule]) -> dict[str, int]:
    tiers: dict[str, int] = {}
    for rule in sorted(rules, key=attrgetter("tier"), reverse=True):
        tiers.update(dict.fromkeys(fleet.groups.get(rule.group, ()), rule.tier))
        if rule.group in fleet.allocations:
            tiers[rule.group] = rule.tier
    return tiers


def allowed(fleet: Fleet, request: GangRequest) -> dict[str, int]:
    """The tier of each allocation that the request may evict whole, evictable yet or not."""
    tiers = _named(fleet, (each for each in request.victims if not each.shrink_only))
    if request.repair:
        tiers.pop(request.repair.allocation, None)
    # Nothing would keep a moved gang out of the domains of others.
    for name in fleet.exclusive if request.defragment else ():
        tiers.pop(name, None)
    return tiers


def _with_parts(
    fleet: Fleet, request: GangRequest, tiers: dict[str, int], ended: Collection[str]
) -> list[tuple[AllocationInfo, int]]:
    """Each candidate with its tier. A gang that grows takes none of its own pods."""
    splits = fleet.shrinkable and not request.defragment
    of_extras = _named(fleet, request.victims) if splits else {}
    if request.repair and request.repair.new_ranks:
        of_extras.pop(request.repair.allocation, None)
    found = []
    for name in sorted(tiers.keys() | (of_extras.keys() & fleet.shrinkable)):
        if not splits or name not in fleet.shrinkable or name in ended:
            found.append((fleet.allocations[name], tiers[name]))
            continue
        minimum, *extras = parts_of(fleet, fleet.allocations[name])
        found += [(minimum, tiers[name])] if name in tiers else []
        found += [(each, of_extras[name]) for each in extras]
    return found


class Candidates:
    """Those evictable at a time, and those that have ended by then. A victim is an index into these lists.

    They are sorted by id, so that the order of the input changes nothing.
    """

    def __init__(self, fleet: Fleet, request: GangRequest, at_ms: int, ended: Collection[str] = ()) -> None:
        lowest = min((rule.tier for rule in request.victims), default=0)
        by_id = allowed(fleet, request) | dict.fromkeys(ended, lowest)
        if fleet.shrinkable:
            pairs = _with_parts(fleet, request, by_id, ended)
            named, tiers = [each for each, _ in pairs], [tier for _, tier in pairs]
        else:
            ids = sorted(by_id)
            named, tiers = list(map(fleet.allocations.__getitem__, ids)), list(map(by_id.__getitem__, ids))
        terms = np.frombuffer(b"".join([each.cost_terms for each in named]), np.int64)
        columns = terms.reshape(-1, COST_TERMS).T
        devices, milli_gpus, restart_ms, saved_at_ms, cap_ms, evictable_at_ms, is_leaving, *id_range = columns
        gone = np.array([each.spec.id in ended for each in named], bool) if ended else False
        chosen, leaving = (evictable_at_ms <= at_ms) | gone, (is_leaving > 0) | gone
        lost_ms = restart_ms + np.minimum(np.maximum(at_ms - saved_at_ms, 0), cap_ms) * (saved_at_ms > 0)
        self.allocations = list(compress(named, chosen.tolist()))
        self.tiers: Ints = np.array(tiers, np.int64)[chosen]
        is_extra = np.array([bool(each.extra_ranks) for each in named], bool) if fleet.shrinkable else np.False_
        lost_gpu_seconds = -(-milli_gpus * -(-lost_ms // 1000) // MILLI_PER_GPU)
        self.lost_gpu_seconds: Ints = np.minimum(lost_gpu_seconds * ~(leaving | is_extra), _MOST_LOST)[chosen]
        # What a victim weighs if it loses no work: 1, and for a slice that would otherwise stay, its devices too.
        self._least_weights: Ints = (1 + np.clip(devices, 1, _MOST_DEVICES) * (is_extra & ~leaving))[chosen]
        # Leaving victims go whatever the plan says, so no cap counts them, none is moved and their tier is lowest.
        self.leaving: Bools = leaving[chosen]
        self.tiers[self.leaving] = lowest
        self.devices: Ints = devices[chosen]
        # The lowest and the highest node id of each.
        self.id_range: list[Ints] = [each[chosen] for each in id_range]

    def weights(self) -> Ints:
        """Lost work, scaled so that all the victims that lose none weigh less together than one that loses some."""
        lost, least = self.lost_gpu_seconds, self._least_weights
        weights: Ints = np.where(lost > 0, lost * (1 + int(least[lost == 0].sum())), least)
        return weights

    def rows(self, resources: tuple[str, ...]) -> tuple[Ints, Ints]:
        """The rows of all their allocations, and the victim that each belongs to."""
        width = len(resources) + 1
        rows = [allocation.rows(resources) for allocation in self.allocations]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows)) // (8 * width)
        return np.frombuffer(b"".join(rows), np.int64).reshape(-1, width), np.arange(len(rows)).repeat(lengths)

    def only(self, victims: list[int]) -> Self:
        some = copy(self)
        some.allocations = [self.allocations[each] for each in victims]
        some._least_weights = self._least_weights[victims]
        some.tiers, some.lost_gpu_seconds = self.tiers[victims], self.lost_gpu_seconds[victims]
        some.leaving, some.devices = self.leaving[victims], self.devices[victims]
        some.id_range = [each[victims] for each in self.id_range]
        return some

    def __len__(self) -> int:
        return len(self.allocations)


class Occupancy:
    """One row per candidate and node, in the order of positions."""

    def __init__(self, view: View, resources: tuple[str, ...], victims: Candidates) -> None:
        self.resources = resources
        table, owner = victims.rows(resources)
        position = view.tree.position_of[table[:, 0]]
        order = position.argsort(kind="stable")
        self.position: Ints = position[order]
        self.victim: Ints = owner[order]
        self.use: Ints = table[order, 1:]
        self._first: Ints = self.position.searchsorted(np.arange(len(view.tree) + 1))

    def rows_at(self, at: Ints, among: Bools) -> Ints:
        rows = spans(self._first[at], self._first[at + 1] - self._first[at])
        return rows.compress(among[self.victim[rows]])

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
