"""A time limit that counts work instead of reading a clock, so that the same input gives the same answer."""

# Building, presolving and loading a model are mostly outside CP-SAT's own count of its work.
MS_PER_VARIABLE = 0.05
_POLISH_SHARE = 0.1


class OutOfTimeError(Exception):
    """The search ended with neither a plan nor a proof that there is none."""


class Budget:
    def __init__(self, limit_ms: float, parent: "Budget | None" = None) -> None:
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

    def for_polish(self) -> "Budget":
        """What may go into a neater shape once a plan is in hand. Other gangs are waiting meanwhile."""
        return Budget(self._limit_ms * _POLISH_SHARE, self)

    def part(self, share: float) -> "Budget":
        """A share of what is left."""
        return Budget(self.left_ms * share, self)
