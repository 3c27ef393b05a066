"""Lengthens a run's protection, where that takes nothing from anyone in the calendar."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from moorage.model.calendar import CalendarKind
from moorage.model.errors import MoorageError, Reason
from moorage.model.quantities import shown_duration
from moorage.model.validation import check_duration, require
from moorage.model.workload import Funding, Workload, WorkloadState
from moorage.store import history, quota
from moorage.store.store import title
from moorage.store.transitions import changed
from moorage_admission.core.accounting.accounts import Account
from moorage_admission.core.cluster.allocations import nodes_of_minimum, stranded_milli_gpus
from moorage_admission.core.planning.promised_quota import promises_short_of_quota
from moorage_admission.core.state.booked_work import takes_booked_quota
from moorage_admission.core.state.state import State


class _Limit(NamedTuple):
    latest_ms: int
    why: str
    reason: Reason = Reason.CONFLICT
    remedy: str = ""


def _limits(state: State, workload: Workload, account: Account, until_ms: int) -> Iterator[_Limit]:
    """The cap is on all of a run's protection, or one extension after another would make it last for ever."""
    status, terms = workload.status, account.queue.run_terms
    began_ms, cap = max(status.admitted_at_ms, status.promoted_at_ms), shown_duration(terms.max_min_runtime_ms)
    why = f"{account.queue.name} protects a run for {cap} in all"
    remedy = f" For more, an admin must raise maxMinRuntime in the manifest of {account.queue.name}, and apply it."
    yield _Limit(began_ms + terms.max_min_runtime_ms, why, Reason.INVALID_FIELD, remedy)
    leaving_ms = terms.leaving_ms(workload.spec)
    for claim in state.calendar.claims_on(nodes_of_minimum(workload), state.now_ms, until_ms + leaving_ms):
        if claim.kind is CalendarKind.WINDOW:
            yield _Limit(claim.start_at_ms - terms.notice_for(workload.spec), f"one of its nodes is {claim.owner}")
        elif claim.kind is CalendarKind.BOOKING:
            yield _Limit(claim.start_at_ms - leaving_ms, f"the booking {claim.owner} needs its nodes")
        elif claim.kind is CalendarKind.HOLD:
            yield _Limit(0, f"its nodes are reserved for {title(state.workloads[claim.owner])}")
    for promise in state.reservations.promises_over(workload):
        whose = title(state.workloads[promise.order_key.uid])
        yield _Limit(promise.latest_protection_ms(leaving_ms), f"it must make way for the promise to {whose}")
    for name, booking in state.bookings.by_name.items():
        told_at_ms = booking.config.start_at_ms - leaving_ms
        if told_at_ms < until_ms and takes_booked_quota(state, workload, booking):
            yield _Limit(told_at_ms, f"the booking {name} needs its quota")
    from_ms = max(status.protected_until_ms, state.now_ms)
    for promise in promises_short_of_quota(state, account.quota_queue, account.firmly_held, from_ms, until_ms):
        whose = title(state.workloads[promise.order_key.uid])
        yield _Limit(promise.terms.evict_at_ms, f"the promise to {whose} needs its quota")


def _extensible_account(state: State, workload: Workload) -> Account:
    status, name = workload.status, title(workload)
    account = state.usage.accounts.get(workload.spec.uid)
    runs = status.state in (WorkloadState.ADMITTED, WorkloadState.RUNNING)
    require(account and runs, "workload", f"{name} is not running, so it has no protection to lengthen.")
    assert account
    how = "through the fast lane" if status.funding is Funding.FAST else "unfunded"
    is_own = status.funding in (Funding.UNSPECIFIED, Funding.FUNDED)
    require(is_own, "workload", f"{name} runs {how}. Only a funded run's protection can be lengthened.")
    is_booked = workload.spec.uid in state.bookings.of_run
    require(not is_booked, "workload", f"{name} runs in a booking, and is protected until that ends.")
    makes_way = not status.milli_gpus and stranded_milli_gpus(status)
    require(not makes_way, "workload", f"{name} has no accelerator and is on a node with some, so it makes way.")
    return account


def _borrows(account: Account) -> bool:
    quota_queue = account.quota_queue
    asked = dict.fromkeys(account.firmly_held.keys() & quota_queue.quota.keys(), 0)
    return bool(quota_queue.parent) and any(quota.above_own_quota_firmly(quota_queue, asked))


def extend(state: State, workload: Workload, by_ms: int, by: str) -> int:
    """Returns the new end of its protection."""
    check_duration(by_ms, "by_ms")
    require(by_ms, "by_ms", "must be more than 0.")
    account, from_ms = _extensible_account(state, workload), max(workload.status.protected_until_ms, state.now_ms)
    until_ms = from_ms + by_ms
    limit = min(_limits(state, workload, account, until_ms), key=attrgetter("latest_ms"))
    if limit.latest_ms < until_ms:
        most_ms = (limit.latest_ms - from_ms) // 1000 * 1000
        advice = f"Ask for {shown_duration(most_ms)} at most." if most_ms > 0 else "It cannot be extended."
        raise MoorageError(limit.reason, f"is too long: {limit.why}. {advice}{limit.remedy}", field="by_ms")
    if _borrows(account):
        message = f"cannot be extended while {account.quota_queue.name} borrows quota that others may want back."
        raise MoorageError(Reason.CONFLICT, message, field="workload")
    state.log(workload, "EXTENDED", message=history.done(f"extended by {shown_duration(by_ms)}", by))
    state.put(changed(workload, protected_until_ms=until_ms))
    return until_ms
