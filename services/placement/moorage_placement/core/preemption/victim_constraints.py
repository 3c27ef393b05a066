"""The caller's needs and caps, over one list of candidates."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from moorage.model.placement import Cap, GangRequest, VictimSet
from moorage_placement.core.preemption.candidates import Candidates

# A charge of 1 on every allocation, for placement's own needs. No caller's charge can have this name.
ONE_EACH = "\0"


class NeedPool(NamedTuple):
    """Victims that count towards a need, up to a limit."""

    charges: dict[int, int]
    parts: list["NeedPool"]
    limit: int

    def freed(self, victims: Collection[int]) -> int:
        few, many = (victims, self.charges) if len(victims) < len(self.charges) else (self.charges, victims)
        own = sum(self.charges[victim] for victim in few if victim in many)
        return min(self.limit, own + sum(part.freed(victims) for part in self.parts))

    def all_charges(self) -> Iterator[tuple[int, int]]:
        yield from self.charges.items()
        for part in self.parts:
            yield from part.all_charges()


class CapConstraint(NamedTuple):
    spec: Cap
    charges: dict[int, int]

    def holds(self, victims: Collection[int]) -> bool:
        few, many = (victims, self.charges) if len(victims) < len(self.charges) else (self.charges, victims)
        taken = [self.charges[victim] for victim in few if victim in many]
        return self.allows(sum(taken), max(taken, default=0))

    def allows(self, total: int, largest: int) -> bool:
        return total <= self.spec.at_most or (self.spec.last_may_cross and total - largest < self.spec.at_most)

    @property
    def name(self) -> str:
        return self.spec.name or self.spec.charge


class NeedCounter:
    """What each need still lacks, kept up to date as victims are taken and spared."""

    def __init__(self, needs: Sequence[NeedPool]) -> None:
        # The pools by number, the needs themselves first.
        self._pools = list(needs)
        self._parents: list[int | None] = [None] * len(needs)
        self._counts_in: dict[int, list[tuple[int, int]]] = {}
        for number, pool in enumerate(self._pools):
            self._pools += pool.parts
            self._parents += [number] * len(pool.parts)
            for victim, amount in pool.charges.items():
                self._counts_in.setdefault(victim, []).append((number, amount))
        self._needs = len(needs)
        self.start(())

    def start(self, victims: Iterable[int]) -> None:
        self._totals = [0] * len(self._pools)
        self.lacking = sum(need.limit for need in self._pools[: self._needs])
        for victim in victims:
            self.count(victim, +1)

    def freed(self, number: int) -> int:
        return min(self._totals[number], self._pools[number].limit)

    def count(self, victim: int, sign: int) -> None:
        for own, amount in self._counts_in.get(victim, ()):
            number: int | None = own
            change = sign * amount
            while change and number is not None:
                before = self.freed(number)
                self._totals[number] += change
                change, number = self.freed(number) - before, self._parents[number]
            self.lacking -= change


class _CapCounter:
    """What the caps still allow, as victims are taken."""

    def __init__(self, caps: Sequence[CapConstraint]) -> None:
        self._caps = caps
        # For each cap: the total taken, and the largest single charge.
        self._taken = [(0, 0)] * len(caps)
        self._caps_of: dict[int, list[tuple[int, int]]] = {}
        for number, cap in enumerate(caps):
            for victim, amount in cap.charges.items():
                self._caps_of.setdefault(victim, []).append((number, amount))

    def take(self, victim: int) -> bool:
        """Takes nothing if a cap would break."""
        taken = self._taken
        after = {n: (taken[n][0] + amount, max(taken[n][1], amount)) for n, amount in self._caps_of.get(victim, ())}
        if not all(self._caps[number].allows(*figures) for number, figures in after.items()):
            return False
        for number, figures in after.items():
            taken[number] = figures
        return True


class VictimConstraints:
    def __init__(self, request: GangRequest, victims: Candidates) -> None:
        self._victims = victims
        self._members: dict[str, list[int]] = {}
        for index, allocation in enumerate(victims.allocations if request.needs or request.caps else ()):
            for group in (allocation.spec.id, *allocation.spec.groups):
                self._members.setdefault(group, []).append(index)
        # A need is met when its pool frees its limit.
        self.needs = [
            NeedPool({}, [self._pool(need.among, need.charge, need.at_least)], need.at_least)
            for need in request.needs
            if need.at_least
        ]
        caps = (CapConstraint(cap, self._capped(cap)) for cap in request.caps)
        # A cap that holds even if every candidate goes is dropped.
        self.caps = [cap for cap in caps if not cap.holds(cap.charges)]

    def _capped(self, cap: Cap) -> dict[int, int]:
        """A gang's minimum stands for all of it."""
        victims, charges = self._victims, {}
        for victim in (index for group in cap.groups for index in self._members.get(group, ())):
            part = victims.allocations[victim]
            counted = part if part.extra_ranks else part.whole or part
            amount = counted.spec.charges.get(cap.charge)
            if amount and bool(part.extra_ranks) == cap.on_shrinks and not victims.leaving[victim]:
                charges[victim] = amount
        return charges

    def _charges(self, groups: Iterable[str], charge: str) -> dict[int, int]:
        members = (index for group in groups for index in self._members.get(group, ()))
        if charge == ONE_EACH:
            return dict.fromkeys(members, 1)
        return {v: amount for v in members if (amount := self._victims.allocations[v].spec.charges.get(charge))}

    def _pool(self, among: VictimSet, charge: str, most: int) -> NeedPool:
        limit = min(among.counts_up_to or most, most)
        charges = {victim: min(amount, limit) for victim, amount in self._charges(among.groups, charge).items()}
        return NeedPool(charges, [self._pool(subset, charge, limit) for subset in among.subsets], limit)

    def needs_met(self, victims: Collection[int]) -> bool:
        return all(need.freed(victims) == need.limit for need in self.needs)

    def caps_hold(self, victims: Collection[int]) -> bool:
        return all(cap.holds(victims) for cap in self.caps)

    def forbidden(self) -> set[int]:
        """Victims that break a cap all by themselves."""
        return {victim for cap in self.caps for victim in cap.charges if not cap.holds((victim,))}

    def _pools(self) -> Iterator[NeedPool]:
        pending = self.needs.copy()
        while pending:
            pending += (pool := pending.pop()).parts
            yield pool

    def useful(self, among: Collection[int], weights: Sequence[int]) -> list[int]:
        """Those that can help with a need. Of victims that count alike, only as many of the cheapest as could."""
        signatures: dict[int, list[tuple[int, int]]] = {}
        most: dict[int, int] = {}
        for number, pool in enumerate(self._pools()):
            for victim, amount in pool.charges.items():
                if victim in among:
                    signatures.setdefault(victim, []).append((number, amount))
                    most[victim] = max(most.get(victim, 0), -(-pool.limit // amount))
        for number, cap in enumerate(self.caps, 1):
            for victim in signatures.keys() & cap.charges.keys():
                signatures[victim].append((-number, cap.charges[victim]))
        alike: dict[tuple[tuple[int, int], ...], list[int]] = {}
        for victim in sorted(signatures, key=lambda victim: (weights[victim], victim)):
            alike.setdefault(tuple(signatures[victim]), []).append(victim)
        return sorted(victim for same in alike.values() for victim in same[: most[same[0]]])

    def lower_bound(self, among: Collection[int], weights: Sequence[int]) -> int:
        """A weight that no set which meets the needs can beat: the least, if victims could be taken in part."""
        bound = 0
        for need in self.needs:
            wanted, weight = need.limit, 0
            for victim, amount in self._by_value(need, among, weights):
                weight += -(-weights[victim] * min(amount, wanted) // amount)
                wanted -= amount
                if wanted <= 0:
                    break
            bound = max(bound, weight)
        return bound

    @staticmethod
    def _by_value(need: NeedPool, among: Collection[int], weights: Sequence[int]) -> list[tuple[int, int]]:
        amounts: dict[int, int] = {}
        for victim, amount in need.all_charges():
            if victim in among:
                amounts[victim] = amounts.get(victim, 0) + amount
        return sorted(amounts.items(), key=lambda pair: (weights[pair[0]] / pair[1], pair[0]))

    @cached_property
    def _counter(self) -> NeedCounter:
        return NeedCounter(self.needs)

    def counter(self, victims: Iterable[int]) -> NeedCounter:
        """Starts the count again, from these victims."""
        self._counter.start(victims)
        return self._counter

    def top_up(self, chosen: set[int], among: Collection[int], weights: Sequence[int]) -> None:
        """Adds the victims of best value until the needs are met, as far as the caps allow."""
        counter, cap_counter = self.counter(chosen), _CapCounter(self.caps)
        if not all(map(cap_counter.take, chosen)):
            return
        for number, need in enumerate(self.needs):
            for victim, _ in self._by_value(need, among, weights) if counter.freed(number) < need.limit else ():
                if victim in chosen:
                    continue
                before = counter.freed(number)
                counter.count(victim, +1)
                if counter.freed(number) > before and cap_counter.take(victim):
                    chosen.add(victim)
                else:
                    counter.count(victim, -1)
                if counter.freed(number) == need.limit:
                    break
