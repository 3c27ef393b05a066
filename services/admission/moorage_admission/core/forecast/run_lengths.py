"""Draws the length of a workload from those of similar ones, given for how long it has run."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate, repeat
from math import inf
from random import Random
from typing import NamedTuple

from moorage_admission.core.forecast.run_history import RUNS_PER_GROUP, Likeness, PastRuns

_HOUR_MS = 3_600_000
# A run counts a quarter as much as one that arrived so many runs of its group later.
_RECENT_RUNS = 16
# A wider group is asked instead of a narrow one as if it had this weight in it. The latest run has the weight 1.
_WIDER_WEIGHT = 1.0
# Within a wider group, no submitter or queue has more weight than this.
_MOST_WEIGHT = 64.0
# A sweep's jobs tend to be alike. After so many draws for one, half of its draws repeat an earlier one.
_FRESH_DRAWS = 4
# Few people submit days of the whole fleet's work at once, so the jobs of a large burst tend to be short ones.
# Nobody knows how much is plausible, so each future takes its own time of the whole fleet, from this range.
_LEAST_PLAUSIBLE_MS, _MOST_PLAUSIBLE_MS = 2 * _HOUR_MS, 48 * _HOUR_MS
# A length that would make its burst implausible may be drawn again, so often.
_MOST_TRIES = 8
# With no history at all.
_USUAL_LENGTH_MS = _HOUR_MS

_Owner = Callable[[Likeness], Hashable]
# From narrow to wide: what a group's members share, and whose weight in it is limited.
_GROUPINGS: tuple[tuple[_Owner, _Owner], ...] = (
    (lambda each: each, lambda each: None),
    (lambda each: (each.queue, each.submitter, each.min_runtime_ms), lambda each: each),
    (lambda each: (each.queue, each.min_runtime_ms), lambda each: each.submitter),
    (lambda each: each.min_runtime_ms, lambda each: each.queue),
)


class Sweep(NamedTuple):
    """Similar workloads that arrived in the same hour."""

    likeness: Likeness
    hour: int

    @classmethod
    def of(cls, likeness: Likeness, arrived_at_ms: int) -> "Sweep":
        return cls(likeness, arrived_at_ms // _HOUR_MS)


class Observed(NamedTuple):
    arrived_at_ms: int
    length_ms: int
    # If not, it is known only to be at least so long.
    finished: bool


class _Distribution:
    def __init__(self, weighted: list[tuple[Observed, float]], smooth: bool = False) -> None:
        """With `smooth`, a run stands for any length between the next shorter one's and its own."""
        self._smooth = smooth
        weighted.sort(key=lambda each: each[0].length_ms)
        self._lengths_ms = [run.length_ms for run, _ in weighted]
        self._finished = [run.finished for run, _ in weighted]
        self._weight_before = list(accumulate((weight for _, weight in weighted), initial=0.0))

    def draw(self, longer_than_ms: float, rng: Random) -> tuple[float, bool]:
        """A length, and whether it is final. If not, a wider group must give one above it.

        Drawing an unfinished run means drawing again from those that are longer, as in Kaplan and Meier's estimator.
        """
        weight_before = self._weight_before
        while True:
            too_short = weight_before[bisect_right(self._lengths_ms, longer_than_ms)]
            point = too_short + rng.random() * (weight_before[-1] - too_short + _WIDER_WEIGHT)
            if point >= weight_before[-1]:
                return longer_than_ms, False
            index = bisect_right(weight_before, point) - 1
            length_ms = self._lengths_ms[index]
            if self._finished[index]:
                shorter_ms = max(longer_than_ms, self._lengths_ms[index - 1]) if self._smooth and index else length_ms
                return shorter_ms + rng.random() * (length_ms - shorter_ms), True
            longer_than_ms = length_ms


class RunLengths:
    def __init__(
        self,
        past: Iterable[PastRuns],
        unfinished: Iterable[tuple[Likeness, Observed]],
        sweeps: Counter[Sweep],
        fleet_gpus: float,
    ) -> None:
        """`sweeps` counts the waiting workloads."""
        self._observed: dict[Likeness, list[Observed]] = {}
        for each in past:
            self._observed[each.likeness] = list(map(Observed, each.arrived_at_ms, each.lengths_ms, repeat(True)))
        for likeness, observed in unfinished:
            self._observed.setdefault(likeness, []).append(observed)
        self._members: dict[tuple[int, Hashable], list[Likeness]] = {}
        for likeness, runs in self._observed.items():
            runs.sort(reverse=True)
            for level, (shared, _) in enumerate(_GROUPINGS):
                self._members.setdefault((level, shared(likeness)), []).append(likeness)
        self._fleet_gpus, self._submitted_gpus = fleet_gpus, Counter[tuple[str, str, int]]()
        for (likeness, hour), count in sweeps.items():
            self._submitted_gpus[likeness.queue, likeness.submitter, hour] += count * likeness.milli_gpus // 1000
        self._groups: dict[tuple[int, Hashable], _Distribution] = {}
        self._sources: dict[Sweep, _Sources] = {}

    def _group(self, level: int, likeness: Likeness) -> _Distribution:
        shared, owner_of = _GROUPINGS[level]
        if (key := (level, shared(likeness))) not in self._groups:
            by_owner: dict[Hashable, list[tuple[Observed, float]]] = {}
            for member in self._members.get(key, ()):
                weights = (1 / (1 + rank / _RECENT_RUNS) ** 2 for rank in range(RUNS_PER_GROUP))
                by_owner.setdefault(owner_of(member), []).extend(zip(self._observed[member], weights, strict=False))
            weighted: list[tuple[Observed, float]] = []
            for own in by_owner.values():
                scale = min(1.0, _MOST_WEIGHT / sum(weight for _, weight in own))
                weighted += ((run, weight * scale) for run, weight in own)
            self._groups[key] = _Distribution(weighted, smooth=level > 0)
        return self._groups[key]

    def _sources_of(self, sweep: Sweep) -> "_Sources":
        if sweep not in self._sources:
            likeness, hour = sweep
            runs = self._observed.get(likeness, [])
            first, last = (
                bisect_left(runs, -at * _HOUR_MS, key=lambda run: -run.arrived_at_ms) for at in (hour + 2, hour - 1)
            )
            own = [(run, 1.0) for run in runs[first:last]]
            groups = [self._group(level, likeness) for level in range(len(_GROUPINGS))]
            gpus = sum(self._submitted_gpus[likeness.queue, likeness.submitter, hour + each] for each in (-1, 0, 1))
            self._sources[sweep] = _Sources(_Distribution(own), groups, max(1, gpus) / max(1, self._fleet_gpus))
        return self._sources[sweep]

    def draw(self, sweep: Sweep, longer_than_ms: float, rng: Random, plausible_ms: float) -> float:
        own, groups, fleets = self._sources_of(sweep)
        longer_than_ms, is_final = own.draw(longer_than_ms, rng)
        if is_final:
            return longer_than_ms
        shortest_ms = inf
        for _ in range(_MOST_TRIES):
            shortest_ms = min(shortest_ms, _draw_from(groups, longer_than_ms, rng))
            if rng.random() * shortest_ms * fleets <= plausible_ms:
                break
        return shortest_ms


class _Sources(NamedTuple):
    own: _Distribution
    groups: list[_Distribution]
    # The GPUs that the waiting jobs of its submitter's burst ask for, as a multiple of the fleet's.
    fleets: float


def _draw_from(groups: list[_Distribution], longer_than_ms: float, rng: Random) -> float:
    for group in groups:
        longer_than_ms, is_final = group.draw(longer_than_ms, rng)
        if is_final:
            return longer_than_ms
    # Past all that is known, a run is as likely as not to last as long again.
    return longer_than_ms + max(longer_than_ms, _USUAL_LENGTH_MS) * rng.lognormvariate(0, 1)


class Draws:
    """The lengths of one possible future."""

    def __init__(self, lengths: RunLengths, rng: Random, part: float = 0.5) -> None:
        """`part`, from 0 to 1, says how much work in one burst is plausible in this future."""
        self._lengths, self._rng = lengths, rng
        self._plausible_ms = _LEAST_PLAUSIBLE_MS * (_MOST_PLAUSIBLE_MS / _LEAST_PLAUSIBLE_MS) ** part
        self._drawn: dict[Sweep, list[float]] = {}

    def length_ms(self, sweep: Sweep, longer_than_ms: float = 0) -> float:
        return self._lengths.draw(sweep, longer_than_ms, self._rng, self._plausible_ms)

    def left_ms(self, sweep: Sweep, executed_ms: float) -> float:
        if executed_ms:
            return self.length_ms(sweep, executed_ms) - executed_ms
        drawn = self._drawn.setdefault(sweep, [])
        index = int(self._rng.random() * (len(drawn) + _FRESH_DRAWS))
        drawn.append(drawn[index] if index < len(drawn) else self.length_ms(sweep))
        return drawn[-1]
