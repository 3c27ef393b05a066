"""What a benchmark reports."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    unit: str = ""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def missed(self) -> bool:
        too_high = self.at_most is not None and self.value > self.at_most
        return too_high or (self.at_least is not None and self.value < self.at_least)

    def __str__(self) -> str:
        limits = (("at most", self.at_most), ("at least", self.at_least))
        target = "".join(f"  {words} {limit:g}" for words, limit in limits if limit is not None)
        digits = 0 if self.value >= 1000 or self.value == int(self.value) else 1 if self.value >= 10 else 2
        return f"  {self.name:<62}{self.value:>12,.{digits}f} {self.unit:<6}{target}{'  MISSED' * self.missed}".rstrip()


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def run(benchmark: str, traces: Path | None) -> bool:
    """Prints the figures of "module:function" as they come, and says whether any missed its target."""
    missed = False
    for figure in resolve_name(benchmark)(traces):
        print(figure, flush=True)
        missed |= figure.missed
    return missed


def growth(name: str, small: int, large: int, at_small: float, at_large: float) -> Figure:
    return Figure(f"growth from {small:,} to {large:,} nodes: {name}", at_large / at_small, "x", large / small)
