"""Starts and promotes funded work: the fast lane first, then each queue's first workload, lowest score first."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from moorage.model.placement import Answer, GangRequest, Need, Refusal, RefusalCause, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Funding, Wait
from moorage.store.queue_tree import Branch, Grip
from moorage_admission.core.accounting import quota
from moorage_admission.core.accounting.accounts import FUNDED_CHARGE, charge_key, movable_group
from moorage_admission.core.checks.victim_check import flaw_in_start
from moorage_admission.core.cluster.disruption_budgets import budgets_in_the_way
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.exclusions import barred_nodes, spares_promised_quota
from moorage_admission.core.planning.nominate import Refusals, can_ever_start, wait_for
from moorage_admission.core.planning.placement_request import Errand
from moorage_admission.core.policy.budget import budget_scores, victim_rules
from moorage_admission.core.policy.budget.victim_rules import FUNDED_TIER, UNFUNDED_TIER, Barred, Rights
from moorage_admission.core.queue.backlog import Lane
from moorage_admission.core.queue.flavors import Option
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import evictions, lifecycle, migration, starting

# Scores drift with time alone, so the order is looked at this many times in a minimum runtime.
_LOOKS_PER_SLICE = 24
_SHORTEST_LOOK_MS, _LONGEST_LOOK_MS = 250, 1_200_000
# How far down a queue to look past runs that may not be promoted where they stand.
_PROMOTION_DEPTH = 64


# A request, and the most GPUs that it could get.
_Start = tuple[Option, GangRequest, int]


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


class Slicer:
    """Serves one queue whose quota is shared by budget."""

    def __init__(self, state: State, holder: Branch, refusals: Refusals) -> None:
        self._state, self._holder, self._refusals = state, holder, refusals
        self._lines = [line for line in holder.lines() if line.funded]
        shortest_ms = min((line.contract.min_runtime_ms or _LONGEST_LOOK_MS for line in self._lines), default=0)
        self._look_ms = min(max(shortest_ms // _LOOKS_PER_SLICE, _SHORTEST_LOOK_MS), _LONGEST_LOOK_MS)
        self._version: Hashable = None
        self._pass: Iterator[Errand] = iter(())
        self._refused: dict[Hashable, _Refused] = {}
        self._barred: dict[tuple[str, ...], Barred] = {}
        self._barred_at = -1

    @property
    def _look(self) -> int:
        return self._state.now_ms // self._look_ms

    @property
    def _idle(self) -> bool:
        return self._holder not in self._state.backlog.everyone.lines and Grip.UNFUNDED not in self._holder.gripped

    def wake_at_ms(self) -> int | None:
        return None if self._idle else (self._look + 1) * self._look_ms

    def next_errand(self) -> Errand | None:
        state = self._state
        budget_scores.record_owed(state, self._holder)
        while not self._idle:
            # After a refusal the pass goes on where it was. After any change it starts again.
            if self._version != (version := (state.revision, state.changes, self._look)):
                self._version, self._pass = version, self._errands()
            errand = next(self._pass, None)
            if errand or state.revision == version[0]:
                return errand
        return None

    def _errands(self) -> Iterator[Errand]:
        """What to ask placement, in order. It ends early once it has promoted a run."""
        state, holder = self._state, self._holder
        budget_scores.rescore(state, holder)
        promised = [each for each in state.reservations.by_uid.values() if each.lane.holder is holder and each.promised]
        for reserved in promised:
            yield from iter(partial(self._start, reserved.lane, (reserved.option,)), None)
        for fast in sorted(state.backlog.fast.get(holder, ()), key=Lane.head):
            yield from iter(partial(self._start_fast, fast), None)
        waiting, first_in_pool = state.backlog.everyone.lines.get(holder, {}), dict[bytes, Lane]()
        for line in sorted((each for each in self._lines if each.unfunded or each in waiting), key=self._turn):
            lanes = (head[2] for head in waiting[line][1]) if line in waiting else ()
            lane = next((each for each in lanes if self._can_be_funded(each)), None)
            if self._promote(line, lane):
                return
            if lane and not any(each.lane is lane for each in promised):
                first = [first_in_pool.setdefault(option.pool, lane) is lane for option in lane.options]
                yield from iter(partial(self._start, lane, lane.options), None)
                if not lane.bucket.on_trial:
                    yield from iter(partial(self._move_others, lane), None)
                    yield from iter(partial(self._hold, lane, first), None)

    def _turn(self, line: Branch) -> tuple[object, ...]:
        """Equal scores go by age, as priority counts only inside a queue."""
        waiting = self._state.backlog.everyone.lines.get(self._holder, {}).get(line)
        return line.inner, min([*line.unfunded[:1], *([waiting[1][0][0]] if waiting else ())])[1:]

    def _room_for_funded(self) -> int:
        holder = self._holder
        return budget_scores.capacity(self._state, holder) - holder.queue.reserve_gpus - holder.funded_gpus

    def _can_be_funded(self, lane: Lane) -> bool:
        reserve = self._holder.queue.reserve_gpus
        most = budget_scores.capacity(self._state, self._holder) - reserve
        return any(
            can_ever_start(lane, each, self._refusals) and not (reserve and each.fleet_gpus > most)
            for each in lane.options
        )

    def _promote(self, line: Branch, head: Lane | None) -> bool:
        state = self._state
        for ticket in line.unfunded[:_PROMOTION_DEPTH]:
            if head and head.bucket.tickets[0] < ticket:
                break
            workload, account = state.workloads[ticket.uid], state.accounts[ticket.uid]
            if self._holder.queue.reserve_gpus and account.gpus > self._room_for_funded():
                continue
            protection_ms = line.contract.protection_ms(workload.spec)
            barred = barred_nodes(state, line, protection_ms, Funding.FUNDED)
            nodes = {name for each in workload.status.assignments for name in each.nodes}
            if (
                nodes.isdisjoint(barred)
                and state.fleet.closed.isdisjoint(nodes)
                and spares_promised_quota(state, line, account.held, protection_ms)
            ):
                lifecycle.fund(state, workload, Funding.FUNDED, protection_ms)
                return True
        return False

    def _barred_from(self, lane: Lane, funding: Funding) -> tuple[tuple[str, ...], Barred]:
        state = self._state
        nodes = barred_nodes(state, lane.branch, lane.protection_ms, funding, lane)
        if self._barred_at != state.changes:
            self._barred, self._barred_at = {}, state.changes
        if nodes not in self._barred:
            self._barred[nodes] = Barred(state, nodes)
        return nodes, self._barred[nodes]

    def _needs(self, option: Option, spare_reserve: bool = True) -> tuple[Need, ...]:
        holder = self._holder
        everyone = VictimSet((holder.name,))
        needs = [Need(charge_key(each.slot), each.excess, everyone) for each in quota.shortages(holder, option.demand)]
        spare_reserve = spare_reserve and not option.order
        if holder.queue.reserve_gpus and spare_reserve and (excess := option.gpus - self._room_for_funded()) > 0:
            needs.append(Need(FUNDED_CHARGE, excess, everyone))
        return tuple(needs)

    def _ask(self, lane: Lane, option: Option, request: GangRequest, gpus: int, funding: Funding) -> Errand | None:
        """Nothing if the same request failed, and nothing has happened since that makes it worth another try."""
        state = self._state
        if option.order:
            request = replace(request, held_nodes=())
        key = (
            lane.branch,
            option.shape,
            funding,
            request.forecast,
            request.defragment,
            bool(request.victims),
            len(request.held_nodes),
        )
        now = _Refused(
            gpus, state.fleet.free_gpus, self._look, state.changes, request.victims, state.disruptions.loosenings
        )
        then = self._refused.get(key)
        if gpus < option.fleet_gpus or (then and not now.is_better_than(then, option.fleet_gpus)):
            if then and then.held and key not in lane.refused:
                self._blame_brakes(lane, key, then.held)
            return None
        uid = lane.bucket.tickets[0].uid
        if request.victims and not request.defragment:
            request = state.namespace_quotas.freeing_room(state.workloads[uid], request)
        return Errand(request, partial(self._settle, lane, uid, option, request, funding, key, now))

    def _settle(
        self,
        lane: Lane,
        uid: str,
        option: Option,
        request: GangRequest,
        funding: Funding,
        key: Hashable,
        asked: _Refused,
        answer: Answer,
        state_moved: bool,
    ) -> None:
        state = self._state
        if state.backlog.bucket_of(uid) is not lane.bucket:
            return
        workload, plan, refusal = state.workloads[uid], answer.plan, answer.refusal
        if plan:
            request = replace(request, held_nodes=self._barred_from(lane, funding)[0])
            if flaw_in_start(state, plan, request, self._holder, option.demand) is None:
                if starting.is_turned_back(state, workload, option, plan):
                    return
                if held := evictions.hold_plan(state, uid, plan):
                    self._refused[key] = asked._replace(held=held)
                    self._blame_brakes(lane, key, held)
                    return
                self._refused.pop(key, None)
                lane.refused.clear()
                migration.announce(state, plan)
                why = "through the fast lane" if funding is Funding.FAST else "which has used less of its budget"
                starting.take(state, workload, lane, option, plan, why, funding)
                return
        if state_moved:
            return
        if len(self._refused) > 10_000:
            self._refused.clear()
        self._refused[key] = asked
        self._blame_budgets(lane, key, refusal)
        if option.order:
            return
        if refusal and refusal.cause in (RefusalCause.NEVER_FITS, RefusalCause.INVALID):
            self._refusals.add(option, refusal, state.now_ms)
            self._version = None
        elif refusal and refusal.forecast:
            reserving.promise(state, workload, lane, option, refusal.forecast)

    def _blame_brakes(self, lane: Lane, key: Hashable, held: Wait) -> None:
        lane.refused[key] = held
        self._state.backlog.wake(lane)

    def _blame_budgets(self, lane: Lane, key: Hashable, refusal: Refusal | None) -> None:
        """A lane gets its reason when it is parked, so it is woken whenever a disruption budget changes that."""
        before = lane.refused.pop(key, None)
        if refusal and budgets_in_the_way(refusal):
            lane.refused[key] = wait_for(refusal)
        if lane.refused.get(key) != before:
            self._state.backlog.wake(lane)

    def _start_fast(self, lane: Lane) -> Errand | None:
        errands = (self._ask(lane, *each, Funding.FAST) for each in self._fast_starts(lane))
        return next(filter(None, errands), None)

    def _fast_starts(self, lane: Lane) -> Iterator[_Start]:
        if not budget_scores.fast_lane_is_open(self._state, lane.branch):
            return
        nodes, barred = self._barred_from(lane, Funding.FAST)
        rights = victim_rules.of_fast_lane(self._state, lane, barred)
        for option, victims in self._tries(lane, lane.options):
            if spares_promised_quota(self._state, lane.branch, option.demand, lane.protection_ms, lane):
                request = replace(option.gang, held_nodes=nodes, needs=self._needs(option, spare_reserve=False))
                yield option, replace(request, victims=rights.victims() if victims else ()), rights.gpus_now

    def requests_of_newcomer(self, lane: Lane, promising: bool) -> list[GangRequest]:
        """What would be asked for a lane that is in no line yet, if it joined one now."""
        budget_scores.rescore(self._state, self._holder)
        starts = list(self._fast_starts(lane)) if lane.fast else []
        heads = self._state.backlog.everyone.lines.get(self._holder, {}).get(lane.branch, ((), ()))[1]
        first = next((head[0] for head in heads if self._can_be_funded(head[2])), None)
        if lane.branch.funded and self._can_be_funded(lane) and not (first and first < lane.bucket.tickets[0]):
            starts += self._starts(lane, lane.options, promising)
        return [request for option, request, gpus in starts if gpus >= option.gpus and not option.order]

    def _tries(self, lane: Lane, options: tuple[Option, ...]) -> Iterator[tuple[Option, bool]]:
        """Every flavor without victims, before any with them."""
        possible = [option for option in options if can_ever_start(lane, option, self._refusals)]
        may_evict = lane.bucket.preempts and not lane.bucket.on_trial
        for option in possible if len(possible) > 1 or not may_evict else ():
            if option.fleet_gpus <= self._state.fleet.free_gpus and not any(
                quota.shortages(self._holder, option.demand)
            ):
                yield option, False
        for option in possible if may_evict else ():
            yield option, True

    def _add_reserved(self, rights: Rights, lane: Lane) -> None:
        """It may evict what runs unfunded on its reserved nodes, and everything there once a promise is due."""
        state = self._state
        reserved = state.reservations.by_uid.get(lane.bucket.tickets[0].uid)
        if not reserved:
            return
        due = reserved.is_due(state.now_ms)
        for uid in sorted(reserved.in_the_way(state.fleet)):
            if uid in state.accounts and (due or state.accounts[uid].grip is Grip.UNFUNDED):
                rights.add_one(uid)
        if due and any(quota.shortages(self._holder, reserved.option.demand)):
            rights.add_unfunded(self._holder)

    def _start(self, lane: Lane, options: tuple[Option, ...]) -> Errand | None:
        return next(
            filter(None, (self._ask(lane, *each, Funding.FUNDED) for each in self._starts(lane, options))), None
        )

    def _starts(self, lane: Lane, options: tuple[Option, ...], promising: bool = True) -> Iterator[_Start]:
        state = self._state
        nodes, barred = self._barred_from(lane, Funding.FUNDED)
        tries = list(self._tries(lane, options))
        # A promise in one flavor would keep it from starting now in the next.
        at_once = [(option, victims, False) for option, victims in tries if len(tries) > 1 or not victims]
        for option, victims, may_wait in (
            *at_once,
            *((option, True, promising) for option, victims in tries if victims),
        ):
            if not spares_promised_quota(state, lane.branch, option.demand, lane.protection_ms, lane):
                continue
            rights = (
                victim_rules.of_head(state, lane, option, barred) if victims else Rights(state, self._holder, barred)
            )
            if victims:
                self._add_reserved(rights, lane)
            forecast = (
                may_wait and bool(rights.rules) and not option.order and reserving.may_promise(state, lane, option)
            )
            gpus = rights.gpus_later if forecast else rights.gpus_now
            if gpus >= option.fleet_gpus:
                own = state.reservations.by_uid.get(lane.bucket.tickets[0].uid)
                needs = self._needs(option, spare_reserve=not (own and own.is_due(state.now_ms)))
                request = replace(
                    option.gang, victims=rights.victims(), needs=needs, held_nodes=nodes, forecast=forecast
                )
                yield option, request, gpus

    def _move_others(self, lane: Lane) -> Errand | None:
        """Where there are GPUs enough but in the wrong places, any run that is not protected may be moved."""
        state, holder = self._state, self._holder
        if not lane.bucket.preempts or (Grip.UNFUNDED not in holder.gripped and Grip.UNPROTECTED not in holder.gripped):
            return None
        for option in lane.options:
            if 1 < option.fleet_gpus <= state.fleet.free_gpus and can_ever_start(lane, option, self._refusals):
                nodes, barred = self._barred_from(lane, Funding.FUNDED)
                if self._needs(option) or not spares_promised_quota(
                    state, lane.branch, option.demand, lane.protection_ms, lane
                ):
                    continue
                rules = (
                    VictimRule(movable_group(holder, False), UNFUNDED_TIER),
                    VictimRule(movable_group(holder, True), FUNDED_TIER),
                )
                request = replace(
                    option.gang, victims=rules, held_nodes=nodes, defragment=True, time_limit_ms=migration.TIME_LIMIT_MS
                )
                if errand := self._ask(lane, option, request, state.fleet.free_gpus - barred.free, Funding.FUNDED):
                    return errand
        return None

    def _hold(self, lane: Lane, first: list[bool]) -> Errand | None:
        """With no promise to be had, the first in line keeps funded work off the emptiest nodes."""
        for option, is_first in zip(lane.options, first, strict=True):
            wanted = is_first and option.fleet_gpus > 1 and can_ever_start(lane, option, self._refusals)
            if wanted and reserving.may_hold(self._state, lane, option):
                return reserving.hold_errand(self._state, lane, option)
        return None
