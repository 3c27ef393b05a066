"""How many pods each disruption budget still lets an eviction take.

A budget can forbid an eviction only for work within its queue's own quota. Any other stop it merely delays.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from moorage.model.placement import Cap, Refusal
from moorage.model.validation import MAX_TEXT
from moorage.model.value import count

# Placement takes only so many bounds. The check of its plan still holds a victim to any budget beyond these.
_MOST_CAPS = 5_000
_CAP_NAME = "the disruption budget "

# Pods by the name of a budget.
Covered = tuple[tuple[str, int], ...]


class Guarantee(NamedTuple):
    """The quota that guarantees a run for as long as its queue borrows nothing."""

    quota_queue: str
    # Only runs that are scattered lose their guarantee through their queue's scattering.
    scattered: bool


def budget_key(name: str) -> str:
    """Names the charge of a budget's allocations."""
    return f"disruption:{name}"


def budget_group(name: str, guarantee: Guarantee | None) -> str:
    holder = f"{guarantee.scattered:d}{guarantee.quota_queue}" if guarantee else ""
    return f"{budget_key(name)}\t{holder}"[:MAX_TEXT]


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
        # By budget, and then by guarantee: the pods for which it could forbid an eviction.
        self._staying: dict[str, dict[Guarantee, int]] = {}
        self._leaving: dict[str, int] = {}
        # The budgets that cover more of those pods than may go.
        self._binding: dict[str, None] = {}
        # The attempts whose eviction was refused a moment ago.
        self.spared: dict[str, None] = {}

    def count(
        self, uid: str, covered: Covered, leaving: bool, guarantee: Guarantee | None, spared: bool, sign: int
    ) -> None:
        for name, pods in covered:
            if leaving:
                count(self._leaving, name, sign * pods)
            elif guarantee:
                count(self._staying.setdefault(name, {}), guarantee, sign * pods)
                if not self._staying[name]:
                    del self._staying[name]
            self._update(name)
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
        self._update(name)
        return (pods or 0) != before

    def note_loosening(self) -> None:
        self.loosenings += 1

    def covers(self, name: str) -> bool:
        return name in self._staying

    def _left(self, name: str) -> int:
        return max(0, self.allowed.get(name, 0) - self._leaving.get(name, 0))

    def _update(self, name: str) -> None:
        if sum(self._staying.get(name, {}).values()) > self._left(name):
            self._binding[name] = None
        else:
            self._binding.pop(name, None)

    def caps(self, is_within_quota: Callable[[Guarantee], bool]) -> tuple[Cap, ...]:
        caps = []
        for name in islice(self._binding, _MOST_CAPS):
            if groups := tuple([budget_group(name, each) for each in self._staying[name] if is_within_quota(each)]):
                caps.append(Cap(budget_key(name), self._left(name), groups, name=_CAP_NAME + name))
        return tuple(caps)

    def broken_by(self, victims: Iterable[Covered]) -> str | None:
        taken: Counter[str] = Counter()
        for covered in victims:
            taken.update(dict(covered))
        return next((_CAP_NAME + name for name, pods in taken.items() if pods > self._left(name)), None)
