"""Caps of one name and charge are one allowance for a whole batch."""

from collections import Counter
from collections.abc import Iterable

from moorage.model.placement import Allocation, GangRequest
from moorage.model.value import replace


class BatchCaps:
    def __init__(self) -> None:
        self._used: Counter[tuple[str, str]] = Counter()

    def count(self, request: GangRequest, victims: Iterable[Allocation]) -> None:
        members: dict[str, list[Allocation]] = {}
        for victim in victims if request.caps else ():
            for group in () if victim.leaving else (victim.id, *victim.groups):
                members.setdefault(group, []).append(victim)
        # A victim counts once, even if the request has several caps of one name.
        taken = {
            (cap.name, cap.charge, victim.id): victim.charges.get(cap.charge, 0)
            for cap in request.caps
            if cap.name
            for group in cap.groups
            for victim in members.get(group, ())
        }
        for (name, charge, _), amount in taken.items():
            self._used[name, charge] += amount

    def narrowed(self, request: GangRequest) -> GangRequest:
        """The request, with what earlier plans have left of its caps."""
        if not (self._used and request.caps):
            return request
        caps = (replace(cap, at_most=max(0, cap.at_most - self._used[cap.name, cap.charge])) for cap in request.caps)
        return replace(request, caps=tuple(caps))
