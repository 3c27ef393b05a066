"""What a benchmark reports."""

import gc
from collections.abc import Iterator, Mapping, Sequence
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
    # As the `moorage` command does.
    gc.set_threshold(50_000)
    missed = False
    for figure in resolve_name(benchmark)(traces):
        print(figure, flush=True)
        missed |= figure.missed
    return missed


def growth(name: str, by_size: Mapping[int, float]) -> Iterator[Figure]:
    """How a time or an amount of memory grows with the fleet, which the work grows with."""
    least, *_, before, most = sorted(by_size)
    yield Figure(f"{name}: growth from {least:,} to {most:,} nodes", by_size[most] / by_size[least], "x", most / least)
    yield Figure(f"  from {before:,}", by_size[most] / by_size[before], "x", most / before)
