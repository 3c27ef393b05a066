"""Notes how far the stored times reach, and finds out after a restart that they came from a clock that was ahead.

A clock that is behind looks much the same from here. The two are told apart by the last gap in the stored times: if
the present lies in it, nothing was ever recorded for the present, so it is the times after the gap that are wrong.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from moorage.model.ledger import ClockCorrection
from moorage.model.value import Value, replace
from moorage.model.workload import Workload
from moorage.store.store import MOST_SKEW_MS, Store
from moorage.store.transitions import changed

V = TypeVar("V", bound=Value)

_LATEST_NOTE, _GAP_NOTE = "clock", "clock-gap"
_TIME_SUFFIXES = ("at_ms", "until_ms", "since_ms")


def _latest_ms(notes: Mapping[str, bytes]) -> int:
    return int(notes.get(_LATEST_NOTE, b"0"))


def note_time(store: Store) -> None:
    if store.now_ms > (latest_ms := _latest_ms(store.notes)) + MOST_SKEW_MS:
        store.set_note(_GAP_NOTE, b"%d %d" % (latest_ms, store.now_ms))
    store.set_note(_LATEST_NOTE, b"%d" % store.now_ms)


def resume(store: Store) -> ClockCorrection | None:
    """A leader whose clock is a little behind starts from the latest stored time, so that no two runs overlap."""
    latest_ms, correction = _latest_ms(store.notes), None
    gap_start_ms, gap_end_ms = map(int, store.notes.get(_GAP_NOTE, b"0 0").split())
    if gap_start_ms <= store.now_ms < gap_end_ms - MOST_SKEW_MS:
        correction = ClockCorrection(gap_end_ms, min(latest_ms - store.now_ms, gap_end_ms - max(1, gap_start_ms)))
        latest_ms = correction.of(latest_ms)
        store.set_note(_LATEST_NOTE, b"%d" % latest_ms)
        store.set_note(_GAP_NOTE, None)
    if store.now_ms < latest_ms <= store.now_ms + MOST_SKEW_MS:
        store.now_ms = latest_ms
    return correction


def corrected(value: V, correction: ClockCorrection) -> V:
    """With every time in it corrected, however deep."""

    def field(name: str, content: Any) -> Any:
        if isinstance(content, Value):
            return corrected(content, correction)
        if isinstance(content, tuple) and content and isinstance(content[0], Value):
            return tuple(corrected(each, correction) for each in content)
        if not name.endswith(_TIME_SUFFIXES):
            return content
        if isinstance(content, dict):
            return {key: correction.of(at_ms) for key, at_ms in content.items()}
        return correction.of(content)

    return replace(value, **{name: field(name, getattr(value, name)) for name in value.__struct_fields__})


def corrected_workload(workload: Workload, correction: ClockCorrection) -> Workload:
    """A protection or a promise that was given before the clock went wrong is right, however late it ends."""
    status, after = workload.status, corrected(workload, correction)
    if max([status.admitted_at_ms, *(each.start_at_ms for each in status.usage)]) < correction.since_ms:
        after = changed(after, protected_until_ms=status.protected_until_ms)
    if status.reservation and status.reservation.progress_at_ms < correction.since_ms:
        after = changed(after, reservation=status.reservation)
    return after
