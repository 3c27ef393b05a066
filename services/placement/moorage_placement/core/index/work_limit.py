"""A time limit that counts work instead of reading a clock, so that the same input gives the same answer."""

# Building, presolving and loading a model are mostly outside CP-SAT's own count of its work.
MS_PER_VARIABLE = 0.05
# The share of the limit that may go into a lower topology cost once a plan is in hand. Other gangs are waiting.
_TIE_BREAK_SHARE = 0.1


class OutOfTimeError(Exception):
    """The search ended with neither a plan nor a proof that there is none."""


class WorkLimit:
    def __init__(self, limit_ms: float, parent: "WorkLimit | None" = None, improving_ms: float | None = None) -> None:
        """`improving_ms` bounds a hard search for cheaper victims once a plan is in hand."""
        self._improving_ms = improving_ms
        self._limit_ms = limit_ms
        self._left_ms = limit_ms
        self._parent = parent

    @property
    def left_ms(self) -> float:
        return min(self._left_ms, self._parent.left_ms) if self._parent else self._left_ms

    def spend(self, ms: float) -> bool:
        """Charges for some work, and says whether there was time for it."""
        self._left_ms -= ms
        return (self._parent is None or self._parent.spend(ms)) and self._left_ms >= 0

    def for_tie_breaks(self) -> "WorkLimit":
        return WorkLimit(self._limit_ms * _TIE_BREAK_SHARE, self)

    def for_improving(self) -> "WorkLimit":
        return self if self._improving_ms is None else WorkLimit(self._improving_ms, self)

    def part(self, share: float) -> "WorkLimit":
        """A share of what is left."""
        return WorkLimit(self.left_ms * share, self)
