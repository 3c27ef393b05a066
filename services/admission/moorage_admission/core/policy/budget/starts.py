"""Starts and promotes funded work: the fast lane first, then each queue's first workload, lowest score first."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from moorage.model.placement import Answer, GangRequest, Need, Refusal, RefusalCause, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Funding, Wait
from moorage.store.queue_tree import Preemptibility, QueueNode
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.accounts import FUNDED_CHARGE, charge_key, movable_group
from moorage_admission.core.checks.victim_check import violation_in_start
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.exclusions import excluded_nodes, spares_promised_quota
from moorage_admission.core.planning.nominate import RefusalCache, can_ever_start, wait_for
from moorage_admission.core.planning.placement_request import PlacementRequest
from moorage_admission.core.policy.budget import budget_scores, victim_rules
from moorage_admission.core.policy.budget.victim_rules import FUNDED_TIER, UNFUNDED_TIER, ExcludedCapacity, VictimRules
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle, migration, starting

# Scores drift with time alone, so the order is looked at this many times in a minimum runtime.
_LOOKS_PER_SLICE = 24
_SHORTEST_LOOK_MS, _LONGEST_LOOK_MS = 250, 1_200_000
# How far down a queue to look past runs that may not be promoted where they stand.
_PROMOTION_DEPTH = 64


# A request, and the most GPUs that it could get.
_Start = tuple[FlavorOption, GangRequest, int]


class _Refused(NamedTuple):
    """The circumstances in which a request got no plan."""

    gpus: int
    free_gpus: int
    look: int
    changes: int
    victims: tuple[VictimRule, ...]
    loosenings: int
    # Set if there was a plan, and a brake held it back.
    held: Wait | None = None

    def is_better_than(self, then: "_Refused", gpus_asked: int) -> bool:
        if (self.changes, self.victims) == (then.changes, then.victims):
            return False
        if (self.look, self.loosenings) != (then.look, then.loosenings):
            return True
        return self.gpus > then.gpus or then.free_gpus < self.free_gpus >= gpus_asked


class BudgetStarts:
    """Serves one queue whose quota is shared by budget."""

    def __init__(self, state: State, quota_queue: QueueNode, refusals: RefusalCache) -> None:
        self._state, self._quota_queue, self._refusals = state, quota_queue, refusals
        self._leaves = [leaf for leaf in quota_queue.subtree() if leaf.funded]
        shortest_ms = min((leaf.run_terms.min_runtime_ms or _LONGEST_LOOK_MS for leaf in self._leaves), default=0)
        self._look_ms = min(max(shortest_ms // _LOOKS_PER_SLICE, _SHORTEST_LOOK_MS), _LONGEST_LOOK_MS)
        self._version: Hashable = None
        self._pass: Iterator[PlacementRequest] = iter(())
        self._refused: dict[Hashable, _Refused] = {}
        self._barred: dict[tuple[str, ...], ExcludedCapacity] = {}
        self._barred_at = -1

    @property
    def _look(self) -> int:
        return self._state.now_ms // self._look_ms

    @property
    def _idle(self) -> bool:
        return (
            self._quota_queue not in self._state.backlog.everyone.lines
            and Preemptibility.UNFUNDED not in self._quota_queue.usage.gpus_by_preemptibility
        )

    def wake_at_ms(self) -> int | None:
        return None if self._idle else (self._look + 1) * self._look_ms

    def next_request(self) -> PlacementRequest | None:
        state = self._state
        budget_scores.record_owed(state, self._quota_queue)
        while not self._idle:
            # After a refusal the pass goes on where it was. After any change it starts again.
            if self._version != (version := (state.revision, state.fleet.changes, self._look)):
                self._version, self._pass = version, self._requests()
            asked = next(self._pass, None)
            if asked or state.revision == version[0]:
                return asked
        return None

    def _requests(self) -> Iterator[PlacementRequest]:
        """What to ask placement, in order. It ends early once it has promoted a run."""
        state, quota_queue = self._state, self._quota_queue
        budget_scores.rescore(state, quota_queue)
        promised = [
            each
            for each in state.reservations.by_uid.values()
            if each.entry.quota_queue is quota_queue and each.promised
        ]
        for reserved in promised:
            yield from iter(partial(self._start, reserved.entry, (reserved.option,)), None)
        for fast in sorted(state.backlog.fast.get(quota_queue, ()), key=QueueEntry.head):
            yield from iter(partial(self._start_fast, fast), None)
        waiting, first_in_pool = state.backlog.everyone.lines.get(quota_queue, {}), dict[bytes, QueueEntry]()
        for leaf in sorted((each for each in self._leaves if each.usage.unfunded or each in waiting), key=self._turn):
            entries = (head[2] for head in waiting[leaf][1]) if leaf in waiting else ()
            entry = next((each for each in entries if self._can_be_funded(each)), None)
            if self._promote(leaf, entry):
                return
            if entry and not any(each.entry is entry for each in promised):
                first = [first_in_pool.setdefault(option.pool, entry) is entry for option in entry.options]
                yield from iter(partial(self._start, entry, entry.options), None)
                if not entry.equivalents.on_trial:
                    yield from iter(partial(self._move_others, entry), None)
                    yield from iter(partial(self._hold, entry, first), None)

    def _turn(self, leaf: QueueNode) -> tuple[object, ...]:
        """Equal scores go by age, as priority counts only inside a queue."""
        waiting = self._state.backlog.everyone.lines.get(self._quota_queue, {}).get(leaf)
        return leaf.local_order, min([*leaf.usage.unfunded[:1], *([waiting[1][0][0]] if waiting else ())])[1:]

    def _room_for_funded(self) -> int:
        quota_queue = self._quota_queue
        return (
            budget_scores.capacity(self._state, quota_queue)
            - quota_queue.config.reserve_gpus
            - quota_queue.usage.funded_gpus
        )

    def _can_be_funded(self, entry: QueueEntry) -> bool:
        reserve = self._quota_queue.config.reserve_gpus
        most = budget_scores.capacity(self._state, self._quota_queue) - reserve
        return any(
            can_ever_start(entry, each, self._refusals) and not (reserve and each.fleet_gpus > most)
            for each in entry.options
        )

    def _promote(self, leaf: QueueNode, head: QueueEntry | None) -> bool:
        state = self._state
        for order_key in leaf.usage.unfunded[:_PROMOTION_DEPTH]:
            if head and head.first < order_key:
                break
            workload, account = state.workloads[order_key.uid], state.usage.accounts[order_key.uid]
            if self._quota_queue.config.reserve_gpus and account.gpus > self._room_for_funded():
                continue
            protection_ms = leaf.run_terms.protection_ms(workload.spec)
            barred = excluded_nodes(state, leaf, protection_ms, Funding.FUNDED)
            nodes = {name for each in workload.status.assignments for name in each.nodes}
            if (
                nodes.isdisjoint(barred)
                and state.fleet.closed.isdisjoint(nodes)
                and spares_promised_quota(state, leaf, account.held, protection_ms)
            ):
                lifecycle.fund(state, workload, Funding.FUNDED, protection_ms)
                return True
        return False

    def _excluded_for(self, entry: QueueEntry, funding: Funding) -> tuple[tuple[str, ...], ExcludedCapacity]:
        state = self._state
        nodes = excluded_nodes(state, entry.queue, entry.protection_ms, funding, entry)
        if self._barred_at != state.fleet.changes:
            self._barred, self._barred_at = {}, state.fleet.changes
        if nodes not in self._barred:
            self._barred[nodes] = ExcludedCapacity(state, nodes)
        return nodes, self._barred[nodes]

    def _needs(self, option: FlavorOption, spare_reserve: bool = True) -> tuple[Need, ...]:
        quota_queue = self._quota_queue
        everyone = VictimSet((quota_queue.name,))
        needs = [
            Need(charge_key(each.flavor_resource), each.excess, everyone)
            for each in quota.shortages(quota_queue, option.demand)
        ]
        spare_reserve = spare_reserve and not option.order
        if quota_queue.config.reserve_gpus and spare_reserve and (excess := option.gpus - self._room_for_funded()) > 0:
            needs.append(Need(FUNDED_CHARGE, excess, everyone))
        return tuple(needs)

    def _ask(
        self, entry: QueueEntry, option: FlavorOption, request: GangRequest, gpus: int, funding: Funding
    ) -> PlacementRequest | None:
        """Nothing if the same request failed, and nothing has happened since that makes it worth another try."""
        state = self._state
        if option.order:
            request = replace(request, held_nodes=())
        key = (
            entry.queue,
            option.shape,
            funding,
            request.forecast,
            request.defragment,
            bool(request.victims),
            len(request.held_nodes),
        )
        now = _Refused(
            gpus,
            state.fleet.free_gpus,
            self._look,
            state.fleet.changes,
            request.victims,
            state.disruption_budgets.loosenings,
        )
        then = self._refused.get(key)
        if gpus < option.fleet_gpus or (then and not now.is_better_than(then, option.fleet_gpus)):
            if then and then.held and key not in entry.refused:
                self._blame_brakes(entry, key, then.held)
            return None
        uid = entry.first.uid
        if request.victims and not request.defragment:
            request = state.namespace_quotas.freeing_room(state.workloads[uid], request)
        return PlacementRequest(request, partial(self._settle, entry, uid, option, request, funding, key, now))

    def _settle(
        self,
        entry: QueueEntry,
        uid: str,
        option: FlavorOption,
        request: GangRequest,
        funding: Funding,
        key: Hashable,
        asked: _Refused,
        answer: Answer,
        state_moved: bool,
    ) -> None:
        state = self._state
        if state.backlog.class_of(uid) is not entry.equivalents:
            return
        workload, plan, refusal = state.workloads[uid], answer.plan, answer.refusal
        if plan:
            request = replace(request, held_nodes=self._excluded_for(entry, funding)[0])
            if violation_in_start(state, plan, request, self._quota_queue, option.demand) is None:
                if starting.is_turned_back(state, workload, option, plan):
                    return
                if held := evictions.defer_plan(state, uid, plan):
                    self._refused[key] = asked._replace(held=held)
                    self._blame_brakes(entry, key, held)
                    return
                self._refused.pop(key, None)
                entry.refused.clear()
                migration.announce(state, plan)
                why = "through the fast lane" if funding is Funding.FAST else "which has used less of its budget"
                starting.take(state, workload, entry, option, plan, why, funding)
                return
        if state_moved:
            return
        if len(self._refused) > 10_000:
            self._refused.clear()
        self._refused[key] = asked
        self._blame_budgets(entry, key, refusal)
        if option.order:
            return
        if refusal and refusal.cause in (RefusalCause.NEVER_FITS, RefusalCause.INVALID):
            self._refusals.add(option, refusal, state.now_ms)
            self._version = None
        elif refusal and refusal.forecast:
            reserving.promise(state, workload, entry, option, refusal.forecast)

    def _blame_brakes(self, entry: QueueEntry, key: Hashable, held: Wait) -> None:
        entry.refused[key] = held
        self._state.backlog.wake(entry)

    def _blame_budgets(self, entry: QueueEntry, key: Hashable, refusal: Refusal | None) -> None:
        """A lane gets its reason when it is parked, so it is woken whenever a disruption budget changes that."""
        before = entry.refused.pop(key, None)
        if refusal and budgets_in_the_way(refusal):
            entry.refused[key] = wait_for(refusal)
        if entry.refused.get(key) != before:
            self._state.backlog.wake(entry)

    def _start_fast(self, entry: QueueEntry) -> PlacementRequest | None:
        errands = (self._ask(entry, *each, Funding.FAST) for each in self._fast_starts(entry))
        return next(filter(None, errands), None)

    def _fast_starts(self, entry: QueueEntry) -> Iterator[_Start]:
        if not budget_scores.fast_lane_is_open(self._state, entry.queue):
            return
        nodes, barred = self._excluded_for(entry, Funding.FAST)
        rights = victim_rules.of_fast_lane(self._state, entry, barred)
        for option, victims in self._tries(entry, entry.options):
            if spares_promised_quota(self._state, entry.queue, option.demand, entry.protection_ms, entry):
                request = replace(option.gang, held_nodes=nodes, needs=self._needs(option, spare_reserve=False))
                yield option, replace(request, victims=rights.victims() if victims else ()), rights.gpus_now

    def requests_for_newcomer(self, entry: QueueEntry, promising: bool) -> list[GangRequest]:
        """What would be asked for a lane that is in no line yet, if it joined one now."""
        budget_scores.rescore(self._state, self._quota_queue)
        starts = list(self._fast_starts(entry)) if entry.fast else []
        heads = self._state.backlog.everyone.lines.get(self._quota_queue, {}).get(entry.queue, ((), ()))[1]
        first = next((head[0] for head in heads if self._can_be_funded(head[2])), None)
        if entry.queue.funded and self._can_be_funded(entry) and not (first and first < entry.first):
            starts += self._starts(entry, entry.options, promising)
        return [request for option, request, gpus in starts if gpus >= option.gpus and not option.order]

    def _tries(self, entry: QueueEntry, options: tuple[FlavorOption, ...]) -> Iterator[tuple[FlavorOption, bool]]:
        """Every flavor without victims, before any with them."""
        possible = [option for option in options if can_ever_start(entry, option, self._refusals)]
        may_evict = entry.equivalents.preempts and not entry.equivalents.on_trial
        for option in possible if len(possible) > 1 or not may_evict else ():
            if option.fleet_gpus <= self._state.fleet.free_gpus and not any(
                quota.shortages(self._quota_queue, option.demand)
            ):
                yield option, False
        for option in possible if may_evict else ():
            yield option, True

    def _add_reserved(self, rights: VictimRules, entry: QueueEntry) -> None:
        """It may evict what runs unfunded on its reserved nodes, and everything there once a promise is due."""
        state = self._state
        reserved = state.reservations.by_uid.get(entry.first.uid)
        if not reserved:
            return
        due = reserved.is_due(state.now_ms)
        for uid in sorted(reserved.in_the_way(state.fleet)):
            if uid in state.usage.accounts and (
                due or state.usage.accounts[uid].preemptibility is Preemptibility.UNFUNDED
            ):
                rights.add_one(uid)
        if due and any(quota.shortages(self._quota_queue, reserved.option.demand)):
            rights.add_unfunded(self._quota_queue)

    def _start(self, entry: QueueEntry, options: tuple[FlavorOption, ...]) -> PlacementRequest | None:
        return next(
            filter(None, (self._ask(entry, *each, Funding.FUNDED) for each in self._starts(entry, options))), None
        )

    def _starts(self, entry: QueueEntry, options: tuple[FlavorOption, ...], promising: bool = True) -> Iterator[_Start]:
        state = self._state
        nodes, barred = self._excluded_for(entry, Funding.FUNDED)
        tries = list(self._tries(entry, options))
        # A promise in one flavor would keep it from starting now in the next.
        at_once = [(option, victims, False) for option, victims in tries if len(tries) > 1 or not victims]
        for option, victims, may_wait in (
            *at_once,
            *((option, True, promising) for option, victims in tries if victims),
        ):
            if not spares_promised_quota(state, entry.queue, option.demand, entry.protection_ms, entry):
                continue
            rights = (
                victim_rules.of_head(state, entry, option, barred)
                if victims
                else VictimRules(state, self._quota_queue, barred)
            )
            if victims:
                self._add_reserved(rights, entry)
            forecast = (
                may_wait and bool(rights.rules) and not option.order and reserving.may_promise(state, entry, option)
            )
            gpus = rights.gpus_later if forecast else rights.gpus_now
            if gpus >= option.fleet_gpus:
                own = state.reservations.by_uid.get(entry.first.uid)
                needs = self._needs(option, spare_reserve=not (own and own.is_due(state.now_ms)))
                request = replace(
                    option.gang, victims=rights.victims(), needs=needs, held_nodes=nodes, forecast=forecast
                )
                yield option, request, gpus

    def _move_others(self, entry: QueueEntry) -> PlacementRequest | None:
        """Where there are GPUs enough but in the wrong places, any run that is not protected may be moved."""
        state, quota_queue = self._state, self._quota_queue
        if not entry.equivalents.preempts or (
            Preemptibility.UNFUNDED not in quota_queue.usage.gpus_by_preemptibility
            and Preemptibility.UNPROTECTED not in quota_queue.usage.gpus_by_preemptibility
        ):
            return None
        for option in entry.options:
            if 1 < option.fleet_gpus <= state.fleet.free_gpus and can_ever_start(entry, option, self._refusals):
                nodes, barred = self._excluded_for(entry, Funding.FUNDED)
                if self._needs(option) or not spares_promised_quota(
                    state, entry.queue, option.demand, entry.protection_ms, entry
                ):
                    continue
                rules = (
                    VictimRule(movable_group(quota_queue, False), UNFUNDED_TIER),
                    VictimRule(movable_group(quota_queue, True), FUNDED_TIER),
                )
                request = replace(
                    option.gang, victims=rules, held_nodes=nodes, defragment=True, time_limit_ms=migration.TIME_LIMIT_MS
                )
                if asked := self._ask(entry, option, request, state.fleet.free_gpus - barred.free, Funding.FUNDED):
                    return asked
        return None

    def _hold(self, entry: QueueEntry, first: list[bool]) -> PlacementRequest | None:
        """With no promise to be had, the first in line keeps funded work off the emptiest nodes."""
        for option, is_first in zip(entry.options, first, strict=True):
            wanted = is_first and option.fleet_gpus > 1 and can_ever_start(entry, option, self._refusals)
            if wanted and reserving.may_reserve_untimed(self._state, entry, option):
                return reserving.untimed_reservation_request(self._state, entry, option)
        return None
