"""How much a queue may book: what those above it have set, or else what its quota or its budget is worth."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from math import ceil
from typing import NamedTuple

import msgspec

from moorage.model.accelerators import MILLI_PER_GPU, shown_gpus
from moorage.model.config import Booking, Sharing
from moorage.model.quantities import shown_duration
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import Demand, FlavorResource, QueueNode, parts_below
from moorage_admission.core.bookings.supply import Setting, gone_by
from moorage_admission.core.cluster.allocations import in_gpus, milli_gpus_by_flavor
from moorage_admission.core.state.bookings import NOTE_PREFIX
from moorage_admission.core.state.reservations import needed_until_ms
from moorage_admission.core.state.state import State

# The bookings that have ended within a budget window.
_PAST_NOTE = f"{NOTE_PREFIX}past"
_HOUR_MS = 3_600_000
# A booking counts as lasting a minimum runtime at least, unless that is more than this part of a budget window.
_MOST_OF_A_WINDOW = 0.05


class _Span(NamedTuple):
    """An amount that a queue has for a time."""

    queue: str
    start_at_ms: int
    end_at_ms: int
    amount: float


def _past(state: State) -> list[_Span]:
    note = state.notes.get(_PAST_NOTE)
    return msgspec.msgpack.decode(note, type=list[_Span]) if note else []


def weighted_gpus(state: State, setting: Setting, demand: Demand) -> float:
    return state.usage.windows.weighed(in_gpus(milli_gpus_by_flavor(demand, setting.catalog.accelerators)))


def _demand_of(setting: Setting, booking: Booking) -> Demand:
    """With the nodes that it is short of, as it may get them at any time."""
    present = [name for name in booking.nodes if name in setting.nodes]
    supply = setting.supply_on(booking, present)
    return {what: ceil(amount * booking.node_count / len(present)) for what, amount in supply.items()}


def _least_counted_ms(state: State, queue: QueueNode | None) -> int:
    """For a minimum runtime before its start, even the shortest booking keeps funded work off its nodes."""
    usual_ms = queue.quota_queue.run_terms.min_runtime_ms if queue and queue.quota_queue else 0
    return min(usual_ms, int(state.usage.windows.span_ms * _MOST_OF_A_WINDOW))


def _idle_before_start_ms(setting: Setting, own: QueueNode) -> dict[FlavorResource, int]:
    """How long before a booking its nodes are closed to some other queue that has quota for them."""
    longest_ms: dict[FlavorResource, int] = {}
    for other in setting.tree.values():
        if other.quota_queue is other and other is not own and not other.has_budgets:
            for what in other.nominal.keys() & own.nominal.keys():
                longest_ms[what] = max(longest_ms.get(what, 0), other.run_terms.min_runtime_ms)
    return longest_ms


def remember(state: State, booking: Booking, made_at_ms: int) -> None:
    """For one that has ended, or been cancelled or changed, so that no chain of bookings gets more than one could."""
    setting, forgotten_ms = Setting.of(state), state.now_ms - state.usage.windows.span_ms
    end_at_ms, least_ms = min(state.now_ms, booking.end_at_ms), _least_counted_ms(state, setting.queue_of(booking))
    start_at_ms = max(made_at_ms, min(booking.start_at_ms, max(booking.start_at_ms, end_at_ms) - least_ms))
    if start_at_ms < end_at_ms:
        span = _Span(booking.queue, start_at_ms, end_at_ms, weighted_gpus(state, setting, _demand_of(setting, booking)))
        kept = [each for each in (*_past(state), span) if each.end_at_ms > forgotten_ms]
        state.set_note(_PAST_NOTE, msgspec.msgpack.encode(kept))


def _changes(spans: Iterable[_Span]) -> list[tuple[int, float]]:
    """When their total rises or falls, and by how much."""
    return sorted(pair for each in spans for pair in ((each.start_at_ms, each.amount), (each.end_at_ms, -each.amount)))


def _peak(spans: Iterable[_Span], start_at_ms: int, end_at_ms: int) -> float:
    """The most that they have at one time in this period."""
    during = (each for each in spans if each.start_at_ms < end_at_ms and start_at_ms < each.end_at_ms)
    return max(accumulate(change for _, change in _changes(during)), default=0)


def _most_in_a_window(spans: list[_Span], new: _Span, window_ms: int) -> float:
    """The most amount-milliseconds in any window that meets the new span."""
    # The sum over a window changes at a rate that steps whenever either of its edges meets a change.
    changes = _changes((*spans, new))
    steps = sorted([*changes, *((at_ms + window_ms, -change) for at_ms, change in changes)])
    most = total = rate = 0.0
    for (at_ms, change), (until_ms, _) in pairwise(steps):
        rate += change
        total += rate * (until_ms - at_ms)
        if new.start_at_ms < until_ms < new.end_at_ms + window_ms:
            most = max(most, total)
    return most


def _is_granted(queues: Iterable[QueueNode]) -> bool:
    """Whether one of them has a limit in place of its own means."""
    return any(each.config.terms.max_booked_gpus is not None for each in queues)


def _budget_changes_ms(catalog: Catalog, queues: Iterable[QueueNode]) -> Iterator[int]:
    """When a budget starts or expires, of these queues or of their siblings."""
    for sibling in (child for each in queues if each.parent for child in each.parent.children):
        change = catalog.budget_change_of(sibling.config)
        while change and (at_ms := change.next_change_ms):
            yield at_ms
            change = change.at(at_ms)


class Limits:
    """For one booking, beside all the others."""

    def __init__(self, state: State, setting: Setting, booking: Booking) -> None:
        queue = setting.queue_of(booking)
        assert queue and queue.quota_queue
        self._state, self._setting, self._queue, self._quota_queue = state, setting, queue, queue.quota_queue
        self._below_quota = queue.path[: queue.path.index(queue.quota_queue)]
        self._length_ms, self._window_ms = booking.end_at_ms - booking.start_at_ms, int(state.usage.windows.span_ms)
        others = [each for each in setting.bookings.values() if each.name != booking.name]
        self._others = [(each, _demand_of(setting, each)) for each in others]
        self._milli_gpus = [self._span(each, setting.milli_gpus(demand)) for each, demand in self._others]
        self._least_ms = _least_counted_ms(state, queue)
        self._idle_before_ms = _idle_before_start_ms(setting, queue.quota_queue)
        weighted = (self._span(each, weighted_gpus(state, setting, demand)) for each, demand in self._others)
        self._weighted = [*map(self._as_counted, weighted), *_past(state)]
        self._firm = [list(self._firmly_held(as_claimed)) for as_claimed in (False, True)]
        self._budget_changes_ms = sorted(set(_budget_changes_ms(setting.catalog, self._below_quota)))
        self._fractions: dict[tuple[QueueNode, int], float] = {}
        fleet = sum(setting.catalog.accelerators.milli_gpus(each.allocatable) for each in setting.nodes.values())
        self._capacity = min(setting.milli_gpus(queue.quota_queue.nominal) or fleet, fleet)

    @staticmethod
    def _span(booking: Booking, amount: float) -> _Span:
        return _Span(booking.queue, booking.start_at_ms, booking.end_at_ms, amount)

    def _as_counted(self, span: _Span) -> _Span:
        return span._replace(start_at_ms=min(span.start_at_ms, span.end_at_ms - self._least_ms))

    def _firmly_held(self, as_claimed: bool) -> Iterator[tuple[FlavorResource, _Span]]:
        """The quota that protected runs and promises have, which a booking cannot take from them.

        A promise claims it once its victims are told to leave, and uses it once they are gone. The two counts are
        kept apart, or the quota that passes from one to the other would count twice.
        """
        state, name = self._state, self._quota_queue.name
        for uid, account in state.usage.accounts.items() if self._quota_queue.nominal else ():
            if account.protected and account.quota_queue.name == name and uid not in state.bookings.of_run:
                protected_until_ms = state.workloads[uid].status.protected_until_ms
                until_ms = protected_until_ms if as_claimed else gone_by(state, uid, state.now_ms)
                yield from ((what, _Span(name, 0, until_ms, amount)) for what, amount in account.firmly_held.items())
        for each in state.reservations.by_uid.values():
            if each.promised and each.entry.quota_queue.name == name:
                from_ms = each.terms.evict_at_ms if as_claimed else each.terms.promised_at_ms
                period = from_ms, needed_until_ms(each.entry, each.terms.promised_at_ms)
                yield from ((what, _Span(name, *period, amount)) for what, amount in each.option.demand.items())

    def _within(self, spans: Iterable[_Span], above: QueueNode) -> list[_Span]:
        tree, present_name = self._setting.tree, self._setting.catalog.present_name
        return [each for each in spans if (queue := tree.get(present_name(each.queue))) and above in queue.path]

    def _booked(self, what: FlavorResource, quota_queue: QueueNode) -> list[_Span]:
        """The bookings that use this queue's quota."""
        queues = ((self._setting.queue_of(each), each, demand) for each, demand in self._others)
        return [self._span(b, d.get(what, 0)) for queue, b, d in queues if queue and queue.quota_queue is quota_queue]

    def _above_a_set_limit(self, demand: Demand, start_at_ms: int, end_at_ms: int) -> Iterator[str]:
        for queue in self._queue.path:
            if (limit := queue.config.terms.max_booked_gpus) is not None:
                others = _peak(self._within(self._milli_gpus, queue), start_at_ms, end_at_ms)
                if (total := others + self._setting.milli_gpus(demand)) > limit * MILLI_PER_GPU:
                    yield f"{queue.name} would have {shown_gpus(total)} GPUs booked, and its maxBookedGpus is {limit:,}"

    def _unowned_or_own(self, what: FlavorResource, start_at_ms: int, end_at_ms: int) -> float:
        """What the queue could hold while every other queue in its cohort has all of its guaranteed quota."""
        own, root = self._quota_queue, self._quota_queue.path[-1]
        cohort = [each for each in self._setting.tree.values() if each.path[-1] is root and what in each.nominal]
        owners = [each for each in cohort if each not in own.path]
        taken = (max(each.nominal[what], _peak(self._booked(what, each), start_at_ms, end_at_ms)) for each in owners)
        return min(own.potential.get(what, 0), sum(each.nominal[what] for each in cohort) - sum(taken))

    def _above_quota(self, demand: Demand, start_at_ms: int, end_at_ms: int) -> Iterator[str]:
        own = self._quota_queue
        for what, amount in ((what, amount) for what, amount in demand.items() if what.flavor):
            limit: float = own.nominal[what]
            if _is_granted((*self._below_quota, own)):
                limit = max(limit, self._unowned_or_own(what, start_at_ms, end_at_ms))
            counts = [self._booked(what, own) + [span for held, span in firm if held == what] for firm in self._firm]
            has = f'{own.name} can book {limit:,.0f} {what.resource} of its quota in flavor "{what.flavor}"'
            if amount > limit:
                yield f"it needs {amount:,}, and {has}"
            elif (taken := max(_peak(spans, start_at_ms, end_at_ms) for spans in counts)) + amount > limit:
                yield f"it needs {amount:,}, {has}, and bookings, promises and protected runs have {taken:,.0f} then"
            elif before_ms := self._idle_before_ms.get(what):
                spans = (each._replace(start_at_ms=each.start_at_ms - before_ms) for each in self._booked(what, own))
                if (taken := _peak(spans, start_at_ms - before_ms, end_at_ms)) + amount > limit:
                    early = f"each counts from {shown_duration(before_ms)} before its start"
                    why = "since it keeps other queues' protected work off its nodes"
                    yield f"it needs {amount:,}, {has}, and other bookings have {taken:,.0f}: {early}, {why}"

    def _in_the_reserve(self, demand: Demand, start_at_ms: int, end_at_ms: int) -> Iterator[str]:
        own = self._quota_queue
        if own.has_budgets and (reserve := own.config.reserve_gpus):
            total = _peak(self._within(self._milli_gpus, own), start_at_ms, end_at_ms) + self._setting.milli_gpus(
                demand
            )
            if total > self._capacity - reserve * MILLI_PER_GPU:
                yield f"it would take some of the {reserve:,} GPUs that {own.name} keeps for the fast lane"

    def _fraction_at(self, queue: QueueNode, at_ms: int) -> float:
        if not (at_ms and queue.parent and queue is not self._quota_queue):
            return queue.fraction
        if (queue, at_ms) not in self._fractions:
            part = parts_below(queue.parent, self._setting.catalog, at_ms).get(queue, 1)
            self._fractions[queue, at_ms] = part * self._fraction_at(queue.parent, at_ms)
        return self._fractions[queue, at_ms]

    def _least_fraction(self, queue: QueueNode, start_at_ms: int, end_at_ms: int) -> float:
        """Of the budgets that it will have in this period, so that a temporary one buys no time beyond its own."""
        in_force_ms = max((each for each in self._budget_changes_ms if each <= start_at_ms), default=0)
        later_ms = (each for each in self._budget_changes_ms if start_at_ms < each < end_at_ms)
        return min(self._fraction_at(queue, at_ms) for at_ms in (in_force_ms, *later_ms))

    def _above_budget(self, demand: Demand, start_at_ms: int, end_at_ms: int) -> Iterator[str]:
        state, setting, own = self._state, self._setting, self._quota_queue
        new = self._as_counted(_Span(self._queue.name, start_at_ms, end_at_ms, weighted_gpus(state, setting, demand)))
        nominal = setting.milli_gpus(own.nominal)
        mean_weight = weighted_gpus(state, setting, own.nominal) * MILLI_PER_GPU / nominal if nominal else 1
        for queue in self._below_quota:
            if _is_granted((queue,)):
                continue
            if queue.parent and queue.parent.sharing is Sharing.BUDGET:
                fraction = self._least_fraction(queue, start_at_ms, end_at_ms)
                worth = fraction * self._capacity / MILLI_PER_GPU * mean_weight * self._window_ms
                booked = _most_in_a_window(self._within(self._weighted, queue), new, self._window_ms)
                if booked > worth * (1 + 1e-9):
                    hours = f"{booked / _HOUR_MS:,.1f} GPU-hours booked within {shown_duration(self._window_ms)}"
                    if end_at_ms - start_at_ms < self._least_ms:
                        hours += f", as each booking counts for {shown_duration(self._least_ms)} at least"
                    yield f"{queue.name} would have {hours}, and its budget is worth {worth / _HOUR_MS:,.1f}"

    def objection(self, demand: Demand, start_at_ms: int) -> str:
        """Empty if it is within every limit with this start."""
        checks = (self._above_a_set_limit, self._above_quota, self._in_the_reserve, self._above_budget)
        return next((why for check in checks for why in check(demand, start_at_ms, start_at_ms + self._length_ms)), "")

    def easings(self) -> list[int]:
        """The starts from which another no longer counts against it, or a budget changes. After the last, none does."""
        ends = {each.end_at_ms for each in (*self._milli_gpus, *(span for firm in self._firm for _, span in firm))}
        ends |= {each.end_at_ms + ms for ms in set(self._idle_before_ms.values()) for each in self._milli_gpus}
        if self._quota_queue.has_budgets:
            ends |= {each.end_at_ms + self._window_ms + self._least_ms for each in self._weighted}
        return sorted({*ends, *self._budget_changes_ms})
