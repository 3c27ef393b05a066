"""Sums up the differences that shadow mode finds, and keeps them in the ledger."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import msgspec

from moorage.model.accelerators import MILLI_PER_GPU, bounded, whole_gpus
from moorage.model.shadow import (
    MAX_IGNORED,
    ComparedGang,
    ComparedPreemption,
    ForeseenStop,
    GetShadowReportResponse,
    IgnoredSettings,
    MissedStart,
    Spread,
)
from moorage.model.value import replace
from moorage_admission.core.state.state import State

T = TypeVar("T")

# The second is apart because it is large and seldom changes.
_NOTE, _IGNORED_NOTE = "shadow/findings", "shadow/ignored"
_EXAMPLES = 20


def _largest(examples: Iterable[T], size: Callable[[T], Any]) -> tuple[T, ...]:
    return tuple(sorted(examples, key=size, reverse=True)[:_EXAMPLES])


def _stored(state: State, note: str, kind: type[T]) -> T:
    return msgspec.msgpack.decode(state.notes[note], type=kind) if note in state.notes else kind()


class Findings:
    def __init__(self, state: State) -> None:
        self._state = state
        self._sums = _stored(state, _NOTE, GetShadowReportResponse)

    def report(self) -> GetShadowReportResponse:
        return replace(self._sums, ignored=_stored(self._state, _IGNORED_NOTE, IgnoredSettings).settings)

    def set(self, **fields: Any) -> None:
        self._sums = replace(self._sums, **fields)
        self._state.set_note(_NOTE, msgspec.msgpack.encode(self._sums))

    def _add(self, **amounts: int) -> None:
        """A count of whole GPUs follows its thousandths."""
        sums = {name: getattr(self._sums, name) + more for name, more in amounts.items()}
        whole = {name.replace("milli_", ""): whole_gpus(total) for name, total in sums.items() if "milli_" in name}
        self._sums = replace(self._sums, **sums, **whole)

    def set_ignored(self, ignored: IgnoredSettings) -> None:
        self._state.set_note(_IGNORED_NOTE, msgspec.msgpack.encode(IgnoredSettings(ignored.settings[:MAX_IGNORED])))

    def set_stops(self, stops: list[ForeseenStop]) -> None:
        stopped = bounded(sum(each.milli_gpus for each in stops))
        self.set(
            stops=len(stops),
            stopped_gpus=whole_gpus(stopped),
            stopped_milli_gpus=stopped,
            stop_examples=_largest(stops, lambda each: each.milli_gpus),
        )

    def add_preemption(self, new: ComparedPreemption) -> None:
        if new.refusal:
            self._add(refused_preemptions=1, refused_milli_gpus=new.evicted_milli_gpus)
        else:
            self._add(preemptions=1, evicted_milli_gpus=new.evicted_milli_gpus, needed_milli_gpus=new.needed_milli_gpus)
        differing = (
            each for each in (new, *self._sums.preemption_examples) if each.evicted_milli_gpus != each.needed_milli_gpus
        )
        self.set(
            preemption_examples=_largest(differing, lambda each: abs(each.evicted_milli_gpus - each.needed_milli_gpus))
        )

    def add_missed(self, missed: list[tuple[MissedStart, int]]) -> None:
        """Each with how much of its time has been counted before."""
        for each, counted_ms in missed:
            first = not counted_ms
            gpu_ms = each.milli_gpus * (each.for_ms - counted_ms) // MILLI_PER_GPU
            self._add(fitted=first, fitted_milli_gpus=first * each.milli_gpus, fitted_gpu_ms=gpu_ms)
        every = (*self._sums.fitted_examples, *(each for each, _ in missed))
        latest = {(each.workload, each.since_ms): each for each in every}
        self.set(fitted_examples=_largest(latest.values(), lambda each: each.milli_gpus * each.for_ms))

    def add_gang(self, new: ComparedGang) -> None:
        """The widest level at which the two differ says which is tighter."""
        excess = next((each.spanned - each.needed for each in new.spreads if each.spanned != each.needed), 0)
        self._add(gangs=1, tighter=excess > 0, wider=excess < 0)
        sums = {each.level: each for each in self._sums.spreads}
        for each in new.spreads:
            old = sums.get(each.level, Spread())
            sums[each.level] = Spread(each.level, old.spanned + each.spanned, old.needed + each.needed)
        differing = (*[new] * bool(excess), *self._sums.gang_examples)
        examples = _largest(differing, lambda gang: [abs(each.spanned - each.needed) for each in gang.spreads])
        self.set(spreads=tuple(sums.values()), gang_examples=examples)
