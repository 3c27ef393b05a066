"""Caps of one name and charge are one allowance for a whole batch."""

from collections import Counter

from moorage.model.placement import Allocation, GangRequest, Shrink
from moorage.model.value import replace


def _taken(held: Allocation, shrink: Shrink) -> Allocation:
    pods = len(set(shrink.ranks).difference(held.leaving_ranks))
    return replace(held, charges={name: amount * pods for name, amount in held.pod_charges.items()})


class BatchCaps:
    def __init__(self) -> None:
        self._used: Counter[tuple[str, str]] = Counter()

    def count(self, request: GangRequest, victims: list[Allocation], shrinks: list[tuple[Allocation, Shrink]]) -> None:
        # By group, and by whether it is a shrink.
        members: dict[tuple[str, bool], list[Allocation]] = {}
        for victim, is_a_shrink in (*((each, False) for each in victims), *((_taken(*each), True) for each in shrinks)):
            for group in () if victim.leaving or not request.caps else (victim.id, *victim.groups):
                members.setdefault((group, is_a_shrink), []).append(victim)
        # A victim counts once, even if the request has several caps of one name.
        taken = {
            (cap.name, cap.charge, victim.id): victim.charges.get(cap.charge, 0)
            for cap in request.caps
            if cap.name
            for group in cap.groups
            for victim in members.get((group, cap.on_shrinks), ())
        }
        for (name, charge, _), amount in taken.items():
            self._used[name, charge] += amount

    def narrowed(self, request: GangRequest) -> GangRequest:
        """The request, with what earlier plans have left of its caps."""
        if not (self._used and request.caps):
            return request
        caps = (replace(cap, at_most=max(0, cap.at_most - self._used[cap.name, cap.charge])) for cap in request.caps)
        return replace(request, caps=tuple(caps))
