"""Which brakes are on, what the cap has let through of late, and which evictions wait for it."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.config import ADMISSIONS, CAP, EVICTIONS, Brake
from moorage.model.workload import Wait, WaitCause
from moorage.store.catalog import Catalog
from moorage_admission.core.queue.backlog import EquivalenceClass

NOTE = "evicted"
MINUTE_MS = 60_000
ADMISSIONS_PAUSED = Wait(WaitCause.PAUSED, "Admissions are paused.")


class DeferredEviction(NamedTuple):
    """An eviction that is held back. It is filed under the run to be stopped, or the workload that would evict."""

    # The attempt to be stopped, or 0 for a plan.
    attempt: int
    milli_gpus: int
    # For a plan, where it was refused. Those behind it there were refused with it.
    equivalents: EquivalenceClass | None = None
    # Once the cap has room for it, that room is kept for it until then.
    called_until_ms: int = 0


class Brakes:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
        self.in_force: tuple[Brake, ...] = ()
        self._stored: dict[str, Brake] = {}
        self.admissions_paused = self.evictions_paused = False
        # Whether a pause or the cap applies to evictions.
        self.on_evictions = False
        self._resumed_at_ms = 0
        # The cap, like the note, is in GPUs.
        self.cap, spent = (
            msgspec.msgpack.decode(notes[NOTE], type=tuple[int, dict[int, float]]) if NOTE in notes else (0, {})
        )
        # Thousandths of a GPU, by the time at which they stop counting against the cap.
        self._spent = {until_ms: round(gpus * MILLI_PER_GPU) for until_ms, gpus in spent.items()}
        self.unsaved = False
        # Oldest first. It is not stored, as every eviction in it falls due again after a restart.
        self.line: OrderedDict[str, DeferredEviction] = OrderedDict()
        self._milli_gpus_in_line = 0

    def differ_from(self, catalog: Catalog) -> bool:
        return self._stored != catalog.brakes

    def configure(self, catalog: Catalog, now_ms: int, shadow: bool) -> None:
        """In shadow mode they are only stored, ready for its end."""
        stored = self._stored = dict(catalog.brakes)
        caps = (Brake(CAP, catalog.settings.max_evicted_gpus_per_minute), stored.get(CAP, Brake()))
        set_caps = [each for each in caps if each.max_evicted_gpus_per_minute]
        cap = min(set_caps, key=lambda each: each.max_evicted_gpus_per_minute, default=None)
        self.in_force = tuple(filter(None, (stored.get(ADMISSIONS), stored.get(EVICTIONS), cap)))
        if self.admissions_paused or self.evictions_paused:
            self._resumed_at_ms = now_ms
        self.admissions_paused = ADMISSIONS in stored and not shadow
        self.evictions_paused = EVICTIONS in stored and not shadow
        self._set_cap(cap.max_evicted_gpus_per_minute if cap and not shadow else 0, now_ms)
        self.on_evictions = self.evictions_paused or self.cap > 0
        if not self.on_evictions:
            self.line, self._milli_gpus_in_line = OrderedDict(), 0

    @property
    def _milli_cap(self) -> int:
        return self.cap * MILLI_PER_GPU

    def _set_cap(self, cap: int, now_ms: int) -> None:
        """The minutes that a large eviction was worth under one cap mean nothing under another."""
        if cap != self.cap:
            spent, self._spent = self._spent if cap else {}, {}
            for until_ms, milli_gpus in spent.items():
                self._count(min(until_ms, now_ms + MINUTE_MS), milli_gpus)
            self.cap, self.unsaved = cap, True

    def _count(self, until_ms: int, milli_gpus: int) -> None:
        # Whole seconds keep the note small.
        until_ms += -until_ms % 1000
        self._spent[until_ms] = self._spent.get(until_ms, 0) + milli_gpus

    def take_note(self) -> bytes | None:
        self.unsaved = False
        spent = {until_ms: milli_gpus / MILLI_PER_GPU for until_ms, milli_gpus in self._spent.items()}
        return msgspec.msgpack.encode((self.cap, spent)) if spent else None

    def was_just_paused(self, now_ms: int) -> bool:
        return self.admissions_paused or self.evictions_paused or now_ms < self._resumed_at_ms + MINUTE_MS

    def eases_at_ms(self, now_ms: int) -> int | None:
        return min((until_ms for until_ms in self._spent if until_ms > now_ms), default=None)

    def has_room(self, milli_gpus: int, ahead: int, now_ms: int) -> bool:
        """An eviction that is larger than the cap needs the whole of it."""
        taken = ahead + sum([each for until_ms, each in self._spent.items() if until_ms > now_ms])
        return taken + min(milli_gpus, self._milli_cap) <= self._milli_cap

    def lets_go(self, uid: str, attempt: int, milli_gpus: int, now_ms: int) -> bool:
        """Nothing passes an eviction that waits, or small ones would keep a large one waiting for ever."""
        if self.evictions_paused or not (self.cap and milli_gpus):
            return not self.evictions_paused
        eviction = self.line.get(uid)
        if eviction and eviction.attempt == attempt:
            return (
                eviction.called_until_ms > 0
                and milli_gpus <= eviction.milli_gpus
                and self.has_room(milli_gpus, 0, now_ms)
            )
        return self.has_room(milli_gpus, self._milli_gpus_in_line, now_ms)

    def let_go(self, uid: str, milli_gpus: int, now_ms: int) -> None:
        self.leave(uid)
        if self.cap and milli_gpus:
            self._spent = {until_ms: each for until_ms, each in self._spent.items() if until_ms > now_ms}
            self._count(
                now_ms + max(MINUTE_MS, MINUTE_MS * milli_gpus // self._milli_cap), min(milli_gpus, self._milli_cap)
            )
            self.unsaved = True

    def defer(self, uid: str, eviction: DeferredEviction) -> bool:
        """Says whether it is new in line."""
        before = self.line.get(uid)
        if before and before.attempt != eviction.attempt:
            self.leave(uid)
            before = None
        self.line[uid] = eviction
        self._milli_gpus_in_line += eviction.milli_gpus - (before.milli_gpus if before else 0)
        return before is None

    def call(self, uid: str, until_ms: int) -> None:
        """Keeps room under the cap for a deferred eviction whose turn has come."""
        self.line[uid] = self.line[uid]._replace(called_until_ms=until_ms)

    def leave(self, uid: str) -> None:
        if eviction := self.line.pop(uid, None):
            self._milli_gpus_in_line -= eviction.milli_gpus

    @property
    def obstacle(self) -> str:
        """What holds evictions back, as the end of a sentence."""
        effect = next(each.effect for each in self.in_force if each.name != ADMISSIONS)
        return effect[0].lower() + effect[1:]
