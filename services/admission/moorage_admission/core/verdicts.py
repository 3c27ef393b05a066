"""Decides whether a bucket's first workload is worth asking placement about, or what it must wait for."""

from moorage.model.placement import Refusal, RefusalCause
from moorage.model.quantities import shown
from moorage.model.value import Value
from moorage.model.workload import Shortfall, Wait, WaitCause
from moorage_admission.core.backlog import Bucket, Obstacle, Signal
from moorage_admission.core.flavors import Option
from moorage_admission.core.tree import Branch, Slot

# A gang that used up the solver's time would stall every cycle if it were tried at each change.
SOLVER_RETRY_MS = 30_000

_CAUSES = {
    RefusalCause.NEVER_FITS: WaitCause.NEVER_FITS,
    RefusalCause.FULL_NOW: WaitCause.FULL_NOW,
    RefusalCause.OUT_OF_TIME: WaitCause.SOLVER_OUT_OF_TIME,
    RefusalCause.INVALID: WaitCause.MISCONFIGURED,
}
# Of several flavors' reasons, the one that is nearest to a start is shown.
_HOPE = (WaitCause.FULL_NOW, WaitCause.SOLVER_OUT_OF_TIME, WaitCause.OVER_QUOTA, WaitCause.NEVER_FITS)


class Blocked(Value, frozen=True):
    wait: Wait
    obstacles: tuple[Obstacle, ...]


class Refusals:
    """Placement's refusals by shape. Each stands until something changes that could help."""

    def __init__(self) -> None:
        self._by_signal: dict[Signal, dict[bytes, Blocked]] = {signal: {} for signal in Signal}

    def add(self, option: Option, refusal: Refusal, now_ms: int) -> None:
        match refusal.cause:
            case RefusalCause.FULL_NOW:
                signal, level = Signal.ROOM, option.gpus
            case RefusalCause.OUT_OF_TIME:
                signal, level = Signal.CLOCK, now_ms + SOLVER_RETRY_MS
            case _:
                signal, level = Signal.NODES, 0
        wait = Wait(_CAUSES[refusal.cause], refusal.message, refusal)
        self._by_signal[signal][option.shape] = Blocked(wait, (Obstacle(signal, level, option.shape),))

    def get(self, option: Option) -> Blocked | None:
        return next((known[option.shape] for known in self._by_signal.values() if option.shape in known), None)

    def expire(self, signal: Signal, level: int) -> None:
        known = self._by_signal[signal]
        if signal is Signal.CLOCK:
            self._by_signal[signal] = {shape: each for shape, each in known.items() if each.obstacles[0].level > level}
        else:
            known.clear()


def _over_quota(holder: Branch, slot: Slot, needed: int) -> Blocked:
    available = max(0, holder.available(slot))
    message = (
        f'It needs {shown(needed, slot.resource)} {slot.resource} of flavor "{slot.flavor}", and {holder.name} '
        f"has {shown(available, slot.resource)} of its {shown(holder.nominal[slot], slot.resource)} left."
    )
    shortfall = Shortfall(holder.name, slot.flavor, slot.resource, needed, available)
    return Blocked(Wait(WaitCause.OVER_QUOTA, message, shortfall=shortfall), (Obstacle((holder, slot), needed),))


def verdict(bucket: Bucket, refusals: Refusals) -> Option | Blocked:
    blocks = []
    for option in bucket.options:
        if slot := bucket.holder.short_of(option.demand):
            blocks.append(_over_quota(bucket.holder, slot, option.demand[slot]))
        elif refused := refusals.get(option):
            blocks.append(refused)
        else:
            return option
    waits = (block.wait for block in blocks)
    wait = min(waits, key=lambda each: _HOPE.index(each.cause) if each.cause in _HOPE else len(_HOPE))
    return Blocked(wait, tuple(obstacle for block in blocks for obstacle in block.obstacles))
