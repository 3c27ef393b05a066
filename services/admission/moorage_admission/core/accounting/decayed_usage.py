"""Each queue's recent usage: a moving average of the resources that it has held.

The average is linear in what is held, so it is exact for an end that is reported late, and needs no sampling.
"""

from collections.abc import Mapping
from math import expm1, inf, log

import msgspec

from moorage.model.accelerators import DEFAULT_ACCELERATORS, MILLI_PER_GPU, Accelerators
from moorage.model.admission import PastUsage
from moorage.model.config import UsageSettings
from moorage.model.ledger import ClockCorrection
from moorage.model.value import Resources
from moorage.store.queue_tree import QueueNode

NOTE_PREFIX = "usage/"
DEFAULT_USAGE = UsageSettings(half_life_ms=7 * 86_400_000)
_DEFAULT_SAMPLING_MS = 300_000


class _Meter(msgspec.Struct, array_like=True):
    at_ms: int = 0
    average: dict[str, float] = {}
    held: Resources = {}


class DecayedUsage:
    def __init__(self, notes: Mapping[str, bytes]) -> None:
        self.configure(None, DEFAULT_ACCELERATORS)
        self._unstored: set[str] = set()
        self._decayed_usage = {
            key.removeprefix(NOTE_PREFIX): msgspec.msgpack.decode(value, type=_Meter)
            for key, value in notes.items()
            if key.startswith(NOTE_PREFIX)
        }
        # Admissions that are only assumed, by queue.
        self.assumed: dict[str, float] = {}

    def configure(self, settings: UsageSettings | None, accelerators: Accelerators) -> None:
        self._settings, self._accelerators = settings, accelerators
        self._half_life_ms = (settings or DEFAULT_USAGE).half_life_ms
        self._sampling_ms = (settings or DEFAULT_USAGE).sampling_ms or _DEFAULT_SAMPLING_MS
        self._entry_gain = self._gain(self._sampling_ms)

    @property
    def refresh_ms(self) -> int:
        """How old a score may get before it is worked out again."""
        return min(self._sampling_ms, self._half_life_ms // 100 or self._sampling_ms)

    def _gain(self, ms: int) -> float:
        """How far the average moves towards what is held in this time."""
        return -expm1(-ms / self._half_life_ms * log(2)) if self._half_life_ms else 1.0

    def _average(self, meter: _Meter, now_ms: int) -> dict[str, float]:
        gain = self._gain(max(0, now_ms - meter.at_ms))
        return {resource: old + (meter.held.get(resource, 0) - old) * gain for resource, old in meter.average.items()}

    def add(self, queue: str, resources: Resources, sign: int, since_ms: int, now_ms: int, entry: bool = False) -> None:
        """From some time on, the queue has held this much more or less."""
        meter = self._decayed_usage.get(queue) or self._decayed_usage.setdefault(queue, _Meter())
        if meter.at_ms != now_ms or not self._half_life_ms:
            meter.average, meter.at_ms = self._average(meter, now_ms), now_ms
        late = since_ms != now_ms or not self._half_life_ms
        gain = (sign * self._gain(now_ms - since_ms) if late else 0) + entry * self._entry_gain
        average, held = meter.average, meter.held
        for resource, amount in resources.items():
            if gain or resource not in average:
                average[resource] = max(0.0, average.get(resource, 0.0) + amount * gain)
            held[resource] = held.get(resource, 0) + sign * amount
        self._unstored.add(queue)

    def raise_to(self, past: PastUsage, now_ms: int) -> None:
        """Takes over another scheduler's average, where that is the higher. Doing so again changes nothing."""
        meter = self._decayed_usage.setdefault(past.queue, _Meter())
        left = 1 - self._gain(max(0, now_ms - past.at_ms))
        own = self._average(meter, now_ms)
        if higher := {each: amount * left for each, amount in past.average.items() if amount * left > own.get(each, 0)}:
            meter.average, meter.at_ms = own | higher, now_ms
            self._unstored.add(past.queue)

    def correct_clock(self, correction: ClockCorrection) -> None:
        for queue, meter in self._decayed_usage.items():
            meter.at_ms = correction.of(meter.at_ms)
            self._unstored.add(queue)

    def take_notes(self) -> dict[str, bytes]:
        """The meters that have changed, to be stored."""
        changed, self._unstored = sorted(self._unstored), set()
        return {NOTE_PREFIX + queue: msgspec.msgpack.encode(self._decayed_usage[queue]) for queue in changed}

    def _weighed(self, resources: Mapping[str, float]) -> float:
        if self._settings is None:
            worth = self._accelerators.worth
            return sum([amount * (worth(each) / MILLI_PER_GPU) for each, amount in resources.items() if worth(each)])
        weights = self._settings.resource_weights
        return sum(weights.get(r, 1) * (amount / 1000 if r == "cpu" else amount) for r, amount in resources.items())

    def entry_penalty(self, resources: Resources) -> float:
        return self._weighed(resources) * self._entry_gain

    def score(self, queue: QueueNode, now_ms: int) -> float:
        if not queue.weight:
            return inf
        names = (name for line in queue.subtree() for name in line.names)
        decayed_usage = (self._decayed_usage[name] for name in names if name in self._decayed_usage)
        assumed = sum(self.assumed.get(line.name, 0) for line in queue.subtree())
        return (assumed + sum(self._weighed(self._average(meter, now_ms)) for meter in decayed_usage)) / queue.weight
