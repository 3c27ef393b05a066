"""Whom the head of a budgeted queue may evict, and how many GPUs that could free."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from math import inf

from moorage.model.config import Sharing
from moorage.model.fleet import GPU
from moorage.model.placement import VictimRule
from moorage.store.queue_tree import Branch, Grip
from moorage_admission.core.accounting.accounts import LEAVING, grip_group
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.state import State

UNFUNDED_TIER, FUNDED_TIER = 1, 2
# How far above a head's score, start charge included, a score must be to count as clearly above it.
MARGIN = 1.05


class Barred:
    """What lies on the nodes that a start may not use, and so does it no good."""

    def __init__(self, state: State, nodes: tuple[str, ...]) -> None:
        fleet = state.fleet
        self.free = sum([fleet.usable_gpus(name) for name in nodes])
        self.gpus: dict[tuple[Branch, Grip], int] = {}
        on = set(nodes)
        for uid in {uid for name in nodes for uid in fleet.tenants.get(name, ())}:
            account, held = state.accounts.get(uid), fleet.allocations[uid]
            if account and account.grip:
                pairs = zip(held.pod_sets, held.ranks, strict=True)
                gpus = sum(each.requests.get(GPU, 0) * sum(map(on.__contains__, ranks.nodes)) for each, ranks in pairs)
                for branch in account.branch.path:
                    self.gpus[branch, account.grip] = self.gpus.get((branch, account.grip), 0) + gpus


class Rights:
    """Victim rules, and no fewer than the GPUs that they could free: now, and once all protection has ended."""

    def __init__(self, state: State, holder: Branch, barred: Barred) -> None:
        self._state, self._barred = state, barred
        self.rules: list[VictimRule] = []
        self.gpus_now = self.gpus_later = state.fleet.free_gpus - barred.free + holder.gripped.get(Grip.LEAVING, 0)

    def _count(self, branch: Branch, grip: Grip) -> int:
        gpus = branch.gripped.get(grip, 0) - self._barred.gpus.get((branch, grip), 0)
        self.gpus_later += gpus
        self.gpus_now += 0 if grip is Grip.PROTECTED else gpus
        return gpus

    def add_unfunded(self, branch: Branch, single: bool = False, direct: bool = False) -> None:
        if Grip.UNFUNDED in branch.gripped:
            self._count(branch, Grip.UNFUNDED)
            self.rules.append(VictimRule(grip_group(branch, False, single, direct), UNFUNDED_TIER))

    def add_funded(self, branch: Branch, single: bool = False) -> None:
        if Grip.UNPROTECTED in branch.gripped or Grip.PROTECTED in branch.gripped:
            self._count(branch, Grip.UNPROTECTED)
            self._count(branch, Grip.PROTECTED)
            self.rules.append(VictimRule(grip_group(branch, True, single), FUNDED_TIER))

    def add_one(self, uid: str) -> None:
        if (account := self._state.accounts.get(uid)) and not account.leaving:
            self.gpus_now += account.gpus
            self.gpus_later += account.gpus
            self.rules.append(VictimRule(uid, UNFUNDED_TIER if account.grip is Grip.UNFUNDED else FUNDED_TIER))

    def victims(self) -> tuple[VictimRule, ...]:
        return (VictimRule(LEAVING), *self.rules) if self.rules else ()


def _levels(line: Branch) -> Iterator[tuple[Branch, Branch]]:
    """Each queue on the line's path that has a budget, with its parent."""
    return ((child, parent) for child, parent in pairwise(line.path) if parent.sharing is Sharing.BUDGET)


def of_head(state: State, lane: Lane, option: Option, barred: Barred) -> Rights:
    line, rights = lane.branch, Rights(state, lane.holder, barred)
    older = bisect_right(line.unfunded, lane.bucket.tickets[0])
    if line.unfunded and not older:
        rights.add_unfunded(line, direct=True)
    for ticket in line.unfunded[older:] if older else ():
        rights.add_one(ticket.uid)
    start_charge = state.windows.weighed(option.gpus_by_flavor) * line.contract.min_runtime_ms / 2
    for mine, parent in _levels(line):
        score = mine.score[0]
        clearly_above = (score + start_charge / mine.fraction) * MARGIN if mine.fraction else inf
        if parent.unfunded:
            rights.add_unfunded(parent, direct=True)
        for rival in parent.children:
            if rival.gripped and rival.score[0] > score and rival.holder is lane.holder:
                rights.add_unfunded(rival)
                if rival.score[0] > clearly_above:
                    rights.add_funded(rival)
    return rights


def of_fast_lane(state: State, lane: Lane, barred: Barred) -> Rights:
    holder, rights = lane.holder, Rights(state, lane.holder, barred)
    rights.add_unfunded(holder, single=True)
    rights.add_funded(lane.branch, single=True)
    for mine, parent in _levels(lane.branch):
        for rival in parent.children:
            if rival.gripped and rival.score[0] > mine.score[0] and rival.holder is holder:
                rights.add_funded(rival, single=True)
    if holder.queue.reserve_gpus and Grip.UNFUNDED in holder.gripped:
        # The reserve is there for this lane, so a wide run that fills it must give way, if last.
        rights.rules.append(VictimRule(grip_group(holder, False, False), FUNDED_TIER + 1))
    return rights
