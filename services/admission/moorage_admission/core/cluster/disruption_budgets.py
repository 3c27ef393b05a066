"""How many pods each disruption budget still lets an eviction take."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from moorage.model.placement import Cap, Refusal

# Placement takes only so many bounds. The check of its plan still holds a victim to any budget beyond these.
_MOST_CAPS = 5_000
_CAP_NAME = "the disruption budget "

# Pods by the name of a budget.
Covered = tuple[tuple[str, int], ...]


def budget_key(name: str) -> str:
    """Names both the group of a budget's allocations and their charge."""
    return f"disruption:{name}"


def budgets_in_the_way(refusal: Refusal | None) -> list[str]:
    return [each.removeprefix(_CAP_NAME) for each in refusal.caps if each.startswith(_CAP_NAME)] if refusal else []


class DisruptionBudgets:
    def __init__(self) -> None:
        # As the adapter last said. A budget that is not here allows nothing. Only `allow` changes it.
        self.allowed: dict[str, int] = {}
        # Rises whenever an eviction that was barred may have become possible.
        self.loosenings = 0
        self.forget_attempts()

    def forget_attempts(self) -> None:
        self._staying: Counter[str] = Counter()
        self._leaving: Counter[str] = Counter()
        # For the budgets that cover more pods than may go.
        self._caps: dict[str, Cap] = {}
        # The attempts whose eviction was refused a moment ago.
        self.spared: dict[str, None] = {}

    def count(self, uid: str, covered: Covered, leaving: bool, spared: bool, sign: int) -> None:
        pods = self._leaving if leaving else self._staying
        for name, count in covered:
            pods[name] += sign * count
            if not pods[name]:
                del pods[name]
            self._set_cap(name)
        if sign < 0:
            self.spared.pop(uid, None)
            self.loosenings += 1
        elif spared:
            self.spared[uid] = None

    def allow(self, name: str, pods: int | None) -> bool:
        """None removes the budget. Says whether anything changed."""
        before = self.allowed.pop(name, 0)
        if pods is not None:
            self.allowed[name] = pods
        self.loosenings += (pods or 0) > before
        self._set_cap(name)
        return (pods or 0) != before

    def note_loosening(self) -> None:
        self.loosenings += 1

    def covers(self, name: str) -> bool:
        return name in self._staying

    def _left(self, name: str) -> int:
        return max(0, self.allowed.get(name, 0) - self._leaving[name])

    def _set_cap(self, name: str) -> None:
        if self._staying[name] > (left := self._left(name)):
            self._caps[name] = Cap(budget_key(name), left, (budget_key(name),), name=_CAP_NAME + name)
        else:
            self._caps.pop(name, None)

    def caps(self) -> tuple[Cap, ...]:
        return tuple(islice(self._caps.values(), _MOST_CAPS))

    def broken_by(self, victims: Iterable[Covered]) -> str | None:
        taken: Counter[str] = Counter()
        for covered in victims:
            taken.update(dict(covered))
        return next((_CAP_NAME + name for name, pods in taken.items() if pods > self._left(name)), None)
