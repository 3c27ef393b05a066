"""Advice that says a workload would start. The planner tries each change, and only one that works is advised."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

from moorage.model.admission import ExplainResponse
from moorage.model.config import Preemption, Reach
from moorage.model.fleet import PodSet
from moorage.model.placement import Plan
from moorage.model.value import replace
from moorage.model.workload import Wait, Workload
from moorage_admission.core.accounting.accounts import order_key_for
from moorage_admission.core.planning import planner
from moorage_admission.core.planning.placement_request import Interrupted, WhatIf
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.policy.policies import policy_of
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.scheduler import Scheduler
from moorage_admission.core.state.state import State

_HIGHEST_PRIORITY = 2**31 - 1
# Work that arrives meanwhile waits for the question under way.
_TIME_LIMIT_MS = 250


@contextmanager
def _supposing(state: State, entry: QueueEntry, preemption: Preemption) -> Iterator[None]:
    """That its quota queue has this policy, and that the entry has its workload's reservation."""
    quota_queue, config = entry.quota_queue, entry.quota_queue.config
    reserved = state.reservations.by_uid.get(entry.first.uid)
    holder = reserved.entry if reserved else entry
    quota_queue.config = replace(config, preemption=preemption)
    if reserved and holder.queue is entry.queue:
        reserved.entry = entry
    try:
        yield
    finally:
        quota_queue.config = config
        if reserved:
            reserved.entry = holder


def _only_preferred(pod_set: PodSet) -> PodSet:
    topology = pod_set.topology
    return replace(pod_set, topology=replace(topology, required="", preferred=topology.preferred or topology.required))


class _Trials:
    """For one workload in one of its queues."""

    def __init__(self, state: State, workload: Workload, entry: QueueEntry, refusals: RefusalCache) -> None:
        self._state, self._workload, self._entry, self._refusals = state, workload, entry, refusals
        self._quota_queue, self._priority = entry.quota_queue, workload.status.priority
        self._preemption = entry.quota_queue.config.preemption

    def _plan(self, workload: Workload, priority: int, preemption: Preemption) -> WhatIf[Plan | None]:
        """How it would start now."""
        state, equivalents = self._state, self._state.classifier.classify_apart(workload)
        entries = [] if isinstance(equivalents, Wait) else equivalents.entries
        if not (entry := next((each for each in entries if each.queue is self._entry.queue), None)):
            return None
        entry.equivalents.members[0] = order_key_for(workload, priority)
        planning = planner.plan(policy_of(state, self._quota_queue, self._refusals), entry, workload, promising=False)
        while state.backlog.class_of(workload.spec.uid):
            # Other steps run between two questions, and must find the state as it is.
            try:
                with _supposing(state, entry, preemption):
                    request = next(planning)
            except StopIteration as end:
                return end.value.plan if isinstance(end.value, planner.Start) else None
            yield request._replace(gangs=tuple(replace(each, time_limit_ms=_TIME_LIMIT_MS) for each in request.gangs))
        raise Interrupted

    def _victims_queues(self, priority: int, preemption: Preemption) -> WhatIf[list[str]]:
        """Empty unless it would start by evicting."""
        plan = yield from self._plan(self._workload, priority, preemption)
        victims = plan.victims if plan else ()
        return sorted({self._state.usage.accounts[each.id].quota_queue.name for each in victims})

    def _higher_priority(self) -> WhatIf[list[str]]:
        """Bisects the priorities of what runs. The highest goes first, since its refusal settles the matter."""
        running = self._quota_queue.path[-1].usage.priorities
        levels = sorted(each for each in running if self._priority <= each < _HIGHEST_PRIORITY)
        advice, index = [], len(levels) - 1
        while levels:
            if queues := (yield from self._victims_queues(levels[index] + 1, self._preemption)):
                advice = [f"With a priority above {levels[index]}, it could evict work in {' and '.join(queues)}."]
                levels = levels[:index]
            else:
                levels = levels[index + 1 :]
            index = len(levels) // 2
        return advice

    def _wider_policy(self) -> WhatIf[list[str]]:
        name, now, advice = self._quota_queue.name, self._preemption, []
        could_reclaim = self._quota_queue.parent and now.reclaim is not Reach.ANY and not self._entry.steps_to_borrow()
        if could_reclaim and (yield from self._victims_queues(self._priority, replace(now, reclaim=Reach.ANY))):
            advice.append(f"Its quota is lent out. With reclaimWithinCohort: Any, {name} would take it back.")
        if not now.within and (yield from self._victims_queues(self._priority, replace(now, within=Reach.LOWER))):
            advice.append(f"Work of lower priority is running, but {name} allows no evictions within the queue.")
        return advice

    def _looser_topology(self) -> WhatIf[list[str]]:
        spec = self._workload.spec
        if not any(each.topology.required for each in spec.pod_sets):
            return []
        loosened = replace(self._workload, spec=replace(spec, pod_sets=tuple(map(_only_preferred, spec.pod_sets))))
        if not (yield from self._plan(loosened, self._priority, self._preemption)):
            return []
        return ["With a preferred topology level instead of a required one, it could span several domains."]

    def advice(self) -> WhatIf[list[str]]:
        if (yield from self._plan(self._workload, self._priority, self._preemption)):
            # It needs no change: only a brake holds it back, or it is about to be tried again.
            return []
        advice = yield from self._looser_topology()
        if not self._state.brakes.evictions_paused:
            advice += yield from self._wider_policy()
            advice += yield from self._higher_priority()
        return advice


def _with_tried_advice(state: State, explained: ExplainResponse) -> WhatIf[ExplainResponse]:
    uid, advice, refusals = explained.workload.spec.uid, list(explained.advice), RefusalCache()
    equivalents, workload = state.backlog.class_of(uid), state.workloads.get(uid)
    with suppress(Interrupted):
        for entry in equivalents.entries if equivalents else ():
            assert workload
            advice += yield from _Trials(state, workload, entry, refusals).advice()
    return replace(explained, advice=tuple(dict.fromkeys(advice)))


def try_advice(scheduler: Scheduler, explained: ExplainResponse) -> Future[ExplainResponse] | None:
    """The explanation with that advice added, some steps from now. None if there is nothing to try."""
    reservation = explained.workload.status.reservation
    if not explained.standings or scheduler.stalled or (reservation and reservation.promised_at_ms):
        return None
    return scheduler.spare_time.add(_with_tried_advice(scheduler.state, explained))
