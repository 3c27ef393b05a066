"""Reasons that depend on other work or on the nodes. The planner gives them when it parks a queue entry."""

from collections.abc import Mapping, Sequence

from moorage.model.placement import Refusal, RefusalCause
from moorage.model.quantities import shown
from moorage.model.workload import Shortfall, Wait, WaitCause, Workload
from moorage.store import quota
from moorage.store.queue_tree import FlavorResource, QueueNode
from moorage.store.store import title

_CAUSES = {
    RefusalCause.NEVER_FITS: WaitCause.NEVER_FITS,
    RefusalCause.FULL_NOW: WaitCause.FULL_NOW,
    RefusalCause.OUT_OF_TIME: WaitCause.SOLVER_OUT_OF_TIME,
    RefusalCause.INVALID: WaitCause.MISCONFIGURED,
}
_NEARNESS = (
    WaitCause.PAUSED,
    WaitCause.FULL_NOW,
    WaitCause.SOLVER_OUT_OF_TIME,
    WaitCause.BEHIND,
    WaitCause.OVER_QUOTA,
    WaitCause.NEVER_FITS,
)


def over_quota(quota_queue: QueueNode, wanted: FlavorResource, needed: int) -> Wait:
    flavor, resource = wanted
    available = quota.available(quota_queue, wanted)
    nominal, most = quota_queue.nominal[wanted], quota_queue.potential[wanted]
    has = f"has {shown(available, resource)} of its {shown(nominal, resource)} left"
    if most > nominal or available < nominal - quota_queue.usage.used.get(wanted, 0):
        has = (
            f"can get {shown(available, resource)} now, within its quota of {shown(nominal, resource)} or by borrowing"
        )
    if needed > most:
        has = f"can never hold more than {shown(most, resource)}"
    message = f'It needs {shown(needed, resource)} {resource} of flavor "{flavor}", and {quota_queue.name} {has}.'
    return Wait(
        WaitCause.OVER_QUOTA, message, shortfall=Shortfall(quota_queue.name, flavor, resource, needed, available)
    )


def beside_idle_booking(quota_queue: QueueNode) -> Wait:
    message = f"It would borrow quota, and {quota_queue.name} borrows nothing while GPUs that it has booked are idle."
    return Wait(WaitCause.OVER_QUOTA, message)


def before_booking(quota_queue: QueueNode) -> Wait:
    message = f"It would take {quota_queue.name} above its quota, with the GPUs that stand idle for its next booking."
    return Wait(WaitCause.OVER_QUOTA, message)


def behind_first(first: Workload, quota_queue: QueueNode) -> Wait:
    message = f"It is behind {title(first)}, and {quota_queue.name} keeps strict order."
    return Wait(WaitCause.BEHIND, message, workloads=(first.spec.uid,))


def behind_reservation(reserving: Workload, what: str) -> Wait:
    message = f"It is behind {title(reserving)}, for which {what} reserved."
    return Wait(WaitCause.BEHIND, message, workloads=(reserving.spec.uid,))


def wait_for(refusal: Refusal) -> Wait:
    return Wait(_CAUSES[refusal.cause], refusal.message, refusal)


def nearest_to_start(tree: Mapping[str, QueueNode], waits: Sequence[Wait]) -> Wait:
    """Of several reasons, the one that is nearest to a start."""

    def distance(wait: Wait) -> tuple[int, bool]:
        short = wait.shortfall
        never = short and short.needed > tree[short.queue].potential[FlavorResource(short.flavor, short.resource)]
        return _NEARNESS.index(wait.cause) if wait.cause in _NEARNESS else len(_NEARNESS), bool(never)

    return min(waits, key=distance) if len(waits) > 1 else waits[0]
