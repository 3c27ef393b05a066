"""A coarse model of reservations outside budgets. Each queue's first job keeps quota, and one per pool keeps nodes."""

from math import inf
from typing import NamedTuple

from moorage.store import quota
from moorage.store.queue_tree import OrderKey, QueueNode
from moorage_admission.core.forecast import starts
from moorage_admission.core.forecast.future import Future
from moorage_admission.core.forecast.room import set_of
from moorage_admission.core.forecast.scenario import Choice, Job, Run
from moorage_admission.core.planning.exclusions import other_borrower
from moorage_admission.core.state.deadlines import UNTIMED_RESERVATION_MS


class _Hold(NamedTuple):
    job: Job
    choice: Choice
    # One that lacks its own queue's quota keeps that alone, and leaves the pool to another.
    has_the_pool: bool = False
    # Empty while there are free nodes for it, and only quota is short.
    slots: int = 0
    # The runs on its slots.
    blockers: tuple[Run, ...] = ()
    lapses_ms: float = inf


def _lacks_own_quota(choice: Choice) -> bool:
    return any(each.queue is choice.quota_queue for each in quota.shortages(choice.quota_queue, choice.gang.demand))


def _has_used_its_quota(choice: Choice) -> bool:
    queue = choice.quota_queue
    return any(queue.usage.used.get(each, 0) >= queue.quota[each] for each in choice.gang.demand)


def _would_make_it_borrow(hold: _Hold, choice: Choice) -> bool:
    """Later work of its queue must leave the holder an owner, so that it can take lent nodes back."""
    queue, kept = hold.choice.quota_queue, hold.choice.gang.demand
    if not (queue.parent and queue.config.preemption.reclaim) or queue.share[0]:
        return False
    if any(amount > queue.quota[wanted] for wanted, amount in kept.items()):
        return False
    both = {wanted: amount + kept[wanted] for wanted, amount in choice.gang.demand.items() if wanted in kept}
    return any(other_borrower(queue, wanted) for wanted, _ in quota.above_own_quota(queue, both))


class Holds:
    def __init__(self, future: Future) -> None:
        self._future, scenario = future, future.scenario
        self._holds: dict[QueueNode, _Hold] = {}
        self._again_ms: dict[OrderKey, float] = dict(scenario.reserve_again_ms)
        for job, closure in scenario.untimed_reservations:
            if job.kind and not job.kind.quota_queue.has_budgets:
                choice, blockers = job.kind.choices[0], tuple(future.runs_on(closure.slots))
                hold = _Hold(job, choice, not _lacks_own_quota(choice), closure.slots, blockers, closure.end_ms)
                self._holds[job.kind.quota_queue] = hold

    def release(self, job: Job) -> bool:
        """Says whether it had reserved."""
        if job.kind and (hold := self._holds.get(job.kind.quota_queue)) and hold.job is job:
            del self._holds[job.kind.quota_queue]
            return True
        return False

    def _firsts(self) -> list[_Hold]:
        """Of each quota queue. One that has reserved stays first, unless a higher priority comes."""
        future, firsts = self._future, dict[QueueNode, Job]()
        for leaf in future.leaves.values():
            quota_queue = leaf.queue.quota_queue
            if quota_queue and quota_queue.reserves and not quota_queue.has_budgets and (job := leaf.first()):
                firsts[quota_queue] = min(job, firsts.get(quota_queue, job))
        found = []
        for quota_queue, job in firsts.items():
            assert job.kind
            hold = self._holds.get(quota_queue)
            due_ms = job.order.queued_at_ms - future.scenario.now_ms + job.kind.reserves_after_ms
            if hold and (hold.job.order.minus_priority <= job.order.minus_priority or due_ms > future.now_ms):
                found.append(hold)
            elif max(due_ms, self._again_ms.get(job.order, 0)) <= future.now_ms and not job.kind.booking:
                found.append(_Hold(job, job.kind.choices[0]))
        return found

    def _end_lapsed(self) -> None:
        """A reservation lapses if no blocker leaves, and its job then waits as long again before it makes another."""
        future = self._future
        for quota_queue, hold in list(self._holds.items()):
            if any(run not in future.runs for run in hold.blockers):
                self._holds[quota_queue] = hold._replace(lapses_ms=future.now_ms + UNTIMED_RESERVATION_MS)
            elif hold.has_the_pool and hold.lapses_ms <= future.now_ms:
                self._again_ms[hold.job.order] = hold.lapses_ms + UNTIMED_RESERVATION_MS
                del self._holds[quota_queue]

    def _slots_for(self, hold: _Hold) -> int:
        """At first the cheapest to empty. Those that come free then take the place of held ones that have not."""
        future, choice, slots = self._future, hold.choice, hold.slots
        barred = future.barred(hold.job, inf)
        if not slots or slots & barred:
            if future.room.find(choice.gang, barred) is not None:
                return 0
            victims = starts.victims_among(future, starts.cheapest_first(future.runs, choice), choice, barred)
            slots = set_of(slot for run in victims or () for slot, _ in run.place)
        return starts.untimed_reservation(future, choice, barred | ~(slots | future.room.with_free(choice.gang.amount)))

    def _with_the_pool(self, hold: _Hold) -> _Hold:
        future, slots = self._future, self._slots_for(hold)
        if hold.has_the_pool and slots == hold.slots and all(run in future.runs for run in hold.blockers):
            return hold
        lapses_ms = hold.lapses_ms if hold.has_the_pool else future.now_ms + UNTIMED_RESERVATION_MS
        return _Hold(hold.job, hold.choice, True, slots, tuple(future.runs_on(slots)), lapses_ms)

    def _weakness(self, hold: _Hold) -> tuple[bool, bool, int]:
        return self._future.borrows(hold.choice), hold.choice.quota_queue.share[0] > 0, hold.job.order.minus_priority

    def renew(self) -> None:
        """Call it before each pass."""
        self._end_lapsed()
        future, firsts, self._holds = self._future, self._firsts(), {}
        future.effort += 2 * len(firsts)
        # The slots of the pools in which another keeps nodes, and of those in which a stronger one keeps only quota.
        taken, contested = 0, 0
        for promise in future.promises:
            taken |= promise.job.kind.slots if promise.job.kind else 0
        for hold in sorted(firsts, key=lambda each: (self._weakness(each), not each.has_the_pool, each.job.order)):
            job, choice = hold.job, hold.choice
            assert job.kind
            if _lacks_own_quota(choice) or choice.gang.orders_nodes:
                self._holds[choice.quota_queue] = _Hold(job, choice)
            elif not taken & job.kind.slots and (hold.has_the_pool or not contested & job.kind.slots):
                kept = self._holds[choice.quota_queue] = self._with_the_pool(hold)
                contested |= job.kind.slots
                taken |= job.kind.slots if kept.slots else 0

    def _binds(self, hold: _Hold, job: Job, choice: Choice) -> bool:
        if hold.choice.queue is choice.queue:
            return job.order > hold.job.order
        is_as_large = choice.gang.gpus >= hold.choice.gang.gpus
        if is_as_large and (self._future.borrows(choice), job.order) < (
            self._future.borrows(hold.choice),
            hold.job.order,
        ):
            return False
        if hold.choice.quota_queue is choice.quota_queue:
            return True
        # Work that only borrows may use what an owner holds, since that can evict it.
        can_evict = hold.choice.quota_queue.config.preemption.reclaim and not self._future.borrows(hold.choice)
        return not (can_evict and _has_used_its_quota(choice))

    def may_pass(self, choice: Choice) -> bool:
        """An owner goes before a borrower that holds nodes, if it cannot start elsewhere."""
        own = choice.quota_queue
        for queue, hold in self._holds.items():
            if hold.slots and queue is not own and queue.path[-1] is own.path[-1] and self._future.borrows(hold.choice):
                return not self._future.borrows(choice)
        return False

    def kept_from(self, job: Job, choice: Choice) -> int:
        """The slots that it may not use. They are all of them if it would take quota that is kept."""
        slots, demand, own = 0, choice.gang.demand, self._holds.get(choice.quota_queue)
        defers = not own and bool(self._holds) and self._future.borrows(choice)
        for quota_queue, hold in self._holds.items():
            is_own = quota_queue is choice.quota_queue
            if (is_own or hold.has_the_pool) and self._binds(hold, job, choice):
                slots |= -1 if is_own and _would_make_it_borrow(hold, choice) else hold.slots
                if is_own or (defers and quota_queue.path[-1] is choice.quota_queue.path[-1]):
                    quota.use(quota_queue, hold.choice.gang.demand, +1, leaving=True)
                    slots |= -1 if any(quota.shortages(choice.quota_queue, demand)) else 0
                    quota.use(quota_queue, hold.choice.gang.demand, -1, leaving=True)
        return slots
