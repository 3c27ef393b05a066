"""Under budgets, whatever fits starts unfunded. This says how a funded start could be made, which may evict.

Towards other quota queues the rules of quota hold as ever, so any of its work may take back what was lent.
"""

from collections.abc import Iterable, Iterator

from moorage.model.accelerators import MILLI_PER_GPU, bounded
from moorage.model.placement import GangRequest, Need, Plan, VictimRule, VictimSet
from moorage.model.value import replace
from moorage.model.workload import Funding
from moorage.store import quota
from moorage.store.queue_tree import Preemptibility, QueueNode
from moorage_admission.core.accounting.accounts import (
    ANYONE,
    FUNDED_CHARGE,
    charge_key,
    movable_group,
    no_accelerated_victims,
)
from moorage_admission.core.cluster.allocations import milli_gpus_by_flavor
from moorage_admission.core.planning import reserving
from moorage_admission.core.planning.exclusions import (
    excluded_nodes,
    short_beside_bookings,
    short_beside_promises,
)
from moorage_admission.core.planning.nominate import behind
from moorage_admission.core.planning.nomination import Nomination
from moorage_admission.core.planning.openings import asking_when
from moorage_admission.core.planning.promised_quota import promises_in_cohort, spares_promised_quota
from moorage_admission.core.planning.refusal_cache import RefusalCache, can_ever_start
from moorage_admission.core.policy.budget import budget_scores, victim_rules
from moorage_admission.core.policy.budget.heads import Head, heads_among
from moorage_admission.core.policy.budget.scattering_charge import could_be_charged
from moorage_admission.core.policy.budget.victim_rules import (
    FUNDED_TIER,
    LAST_RESORT_TIER,
    UNFUNDED_TIER,
    ExcludedCapacity,
    VictimRules,
)
from moorage_admission.core.policy.quota.preemption import reclaim_beside_own_victims
from moorage_admission.core.policy.quota.quota_policy import QuotaPolicy
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.flavors import FlavorOption
from moorage_admission.core.queue.reach import compete
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import migration


def _nomination(
    entry: QueueEntry,
    option: FlavorOption,
    request: GangRequest,
    funding: Funding,
    most_milli_gpus: int,
    reclaims: bool = False,
) -> Nomination:
    if option.order:
        request = replace(request, held_nodes=(), victims=request.victims if option.may_evict else ())
    if request.victims and not option.milli_gpus:
        request = replace(request, caps=(*request.caps, no_accelerated_victims((ANYONE,))))
    kind = funding, request.forecast, request.defragment, bool(request.victims), len(request.held_nodes), reclaims
    why = "through the fast lane" if funding is Funding.FAST else "which has used less of its budget"
    return Nomination(
        entry,
        entry.first,
        option,
        request,
        funding,
        (entry.queue, option.shape, kind),
        why,
        within_own_quota=reclaims,
        most_milli_gpus=most_milli_gpus,
    )


class BudgetPolicy(QuotaPolicy):
    def __init__(self, state: State, refusals: RefusalCache, quota_queue: QueueNode) -> None:
        super().__init__(state, refusals)
        self._quota_queue = quota_queue
        # By the excluded nodes, as of one count of the fleet's changes.
        self._excluded: dict[tuple[str, ...], ExcludedCapacity] = {}
        self._excluded_at = -1

    def further_nominations(self, entry: QueueEntry, promising: bool) -> Iterator[Nomination]:
        budget_scores.rescore(self.state, self._quota_queue)
        nominations = list(self.fast_starts(entry)) if entry.fast else []
        ahead = [
            option for head in self.heads_of(entry.queue) if head.entry.first < entry.first for option in head.options
        ]
        free = tuple(each for each in entry.options if not any(compete(each.reaches, other.reaches) for other in ahead))
        if entry.queue.funded and self._can_be_funded(entry):
            nominations += self.funded_starts(entry, free, promising)
        return (
            each
            for each in nominations
            if each.evicts and each.most_milli_gpus >= each.option.milli_gpus and not each.option.order
        )

    def renew(self, nomination: Nomination, plan: Plan, state_moved: bool) -> Nomination:
        entry, funding = nomination.entry, nomination.funding
        if funding is Funding.UNFUNDED:
            return super().renew(nomination, plan, state_moved)
        nodes, excluded = self._excluded_for(entry, funding)
        victims = nomination.request.victims
        if state_moved and plan.victims and not nomination.request.defragment:
            budget_scores.rescore(self.state, self._quota_queue)
            if funding is Funding.FAST:
                victims = victim_rules.of_fast_lane(self.state, entry, excluded).victims()
            else:
                rules = self._rules_of_head(entry, nomination.option, excluded)
                lent = self._add_borrowers(rules, entry, nomination.option) if nomination.within_own_quota else None
                victims = rules.victims()
                nomination = (
                    nomination._replace(request=replace(nomination.request, caps=lent.caps)) if lent else nomination
                )
        return nomination._replace(request=replace(nomination.request, held_nodes=nodes, victims=victims))

    def pays_for_scattering(self, entry: QueueEntry, option: FlavorOption) -> bool:
        return could_be_charged(self.state, entry, option) or super().pays_for_scattering(entry, option)

    def room_for_funded(self) -> int:
        """The thousandths of a GPU that more funded work may take without touching the reserve for the fast lane."""
        quota_queue = self._quota_queue
        capacity = budget_scores.milli_capacity(self.state, quota_queue)
        # Nodes that are being drained are no part of the capacity, so neither is what still runs on them.
        on_closed = self._capacity_on(tuple(sorted(self.state.fleet.closed))).milli_gpus
        funded = Preemptibility.PROTECTED, Preemptibility.UNPROTECTED
        staying = quota_queue.usage.real_milli_gpus(*funded) - sum(
            on_closed.get((quota_queue, each), 0) for each in funded
        )
        return capacity - quota_queue.config.reserve_gpus * MILLI_PER_GPU - staying

    def heads_of(self, leaf: QueueNode) -> list[Head]:
        return heads_among(self.state.backlog.entries_in(leaf), self._can_be_funded, self.state.fleet)

    def fast_starts(self, entry: QueueEntry) -> Iterator[Nomination]:
        if not budget_scores.fast_lane_is_open(self.state, entry.queue):
            return
        nodes, excluded = self._excluded_for(entry, Funding.FAST)
        rules = victim_rules.of_fast_lane(self.state, entry, excluded)
        for option, evicts in self._tries(entry, entry.options):
            if self._spares_promises(entry, option):
                needs, victims = self._needs(entry, option, spare_reserve=False), rules.victims() if evicts else ()
                request = replace(option.gang, held_nodes=nodes, needs=needs, victims=victims)
                yield _nomination(entry, option, request, Funding.FAST, rules.milli_gpus_now)

    def plain_funded_start(self, leaf: QueueNode, assumed_milli_gpus: int) -> Nomination | None:
        """For the leaf's head, if it has quota and GPUs enough with no victims, after the starts that are assumed."""
        state, quota_queue = self.state, self._quota_queue
        if not (entry := next(filter(self._can_be_funded, state.backlog.entries_in(leaf)), None)):
            return None
        free = state.fleet.free_milli_gpus - assumed_milli_gpus
        for option in self._possible(entry, entry.options):
            if option.fleet_milli_gpus <= free and not any(quota.shortages(quota_queue, option.demand)):
                if quota_queue.config.reserve_gpus and option.milli_gpus + assumed_milli_gpus > self.room_for_funded():
                    return None
                if promises_in_cohort(state, quota_queue) or short_beside_bookings(state, entry, option.demand):
                    return None
                nodes = excluded_nodes(state, leaf, entry.protection_ms, Funding.FUNDED, entry)
                request = replace(option.gang, held_nodes=nodes) if nodes else option.gang
                return _nomination(entry, option, request, Funding.FUNDED, free)
        return None

    def funded_starts(
        self, entry: QueueEntry, options: tuple[FlavorOption, ...], promising: bool = True
    ) -> Iterator[Nomination]:
        """Every flavor is tried for a start now before any for a promise, which would keep it from the others."""
        state = self.state
        nodes, excluded = self._excluded_for(entry, Funding.FUNDED)
        tries = list(self._tries(entry, options))
        now = [(option, evicts, False) for option, evicts in tries if len(tries) > 1 or not evicts]
        now_or_later = [(option, True, promising) for option, evicts in tries if evicts]
        for option, evicts, may_wait in now + now_or_later:
            if not self._spares_promises(entry, option):
                continue
            rules = (
                self._rules_of_head(entry, option, excluded)
                if evicts
                else VictimRules(state, self._quota_queue, excluded)
            )
            yield from self._funded_start(entry, option, rules, nodes, may_wait, None)
            if evicts and (lent := self._add_borrowers(rules, entry, option)):
                yield from self._funded_start(entry, option, rules, nodes, may_wait, lent)

    def _funded_start(
        self,
        entry: QueueEntry,
        option: FlavorOption,
        rules: VictimRules,
        held_nodes: tuple[str, ...],
        may_wait: bool,
        lent: GangRequest | None,
    ) -> Iterator[Nomination]:
        """One, if its victims could free enough. `lent` has the bounds of a reclaim, if it makes one too."""
        state = self.state
        forecast = may_wait and bool(rules.rules) and not option.order and reserving.may_promise(state, entry, option)
        milli_gpus = rules.milli_gpus_later if forecast else rules.milli_gpus_now
        if forecast and held_nodes and (state.drains.has_ends or state.bookings.by_name):
            # The nodes that it may not use now may be open again after a window or a booking.
            milli_gpus = max(milli_gpus, self._rules_of_head(entry, option, self._capacity_on(())).milli_gpus_later)
        if is_due := state.reservations.is_due(entry.first.uid, state.now_ms):
            # No estimate keeps a promise that is due from being put to placement.
            milli_gpus = max(milli_gpus, option.fleet_milli_gpus)
        if milli_gpus >= option.fleet_milli_gpus:
            needs = self._needs(entry, option, spare_reserve=not is_due)
            request = replace(option.gang, victims=rules.victims(), needs=needs, held_nodes=held_nodes)
            request = self._asking_when(entry, request) if forecast else request
            if lent:
                request = replace(request, needs=tuple(dict.fromkeys(needs + lent.needs)), caps=lent.caps)
            yield _nomination(entry, option, request, Funding.FUNDED, milli_gpus, reclaims=bool(lent))

    def _asking_when(self, entry: QueueEntry, request: GangRequest) -> GangRequest:
        state, own = self.state, reserving.promise_of(self.state, entry)
        latest_ms = reserving.latest_worth_promising_ms(own, state.now_ms) if own else 0
        return replace(asking_when(state, entry, request), latest_at_ms=latest_ms)

    def promise_after_windows(self, entry: QueueEntry, option: FlavorOption) -> Nomination:
        """For a gang that cannot start until drained nodes open again."""
        victims = victim_rules.of_head(self.state, entry, option, self._capacity_on(())).victims()
        request = self._asking_when(entry, replace(option.gang, victims=victims))
        return _nomination(entry, option, replace(request, earliest_at_ms=self.state.now_ms + 1), Funding.FUNDED, 0)

    def promise_in_turn(
        self, entry: QueueEntry, option: FlavorOption, period: tuple[int, int], unsatisfied: Iterable[QueueNode]
    ) -> Nomination:
        """Asks for the first moment in the period that begins with its turn."""
        victims = victim_rules.in_turn(self.state, entry, unsatisfied, self._capacity_on(())).victims()
        request = asking_when(self.state, entry, replace(option.gang, victims=victims), in_turn=True)
        request = replace(request, earliest_at_ms=period[0], latest_at_ms=period[1])
        return _nomination(entry, option, request, Funding.FUNDED, option.milli_gpus)

    def _add_borrowers(self, rules: VictimRules, entry: QueueEntry, option: FlavorOption) -> GangRequest | None:
        """For a gang that needs both what was lent and what other budgets hold."""
        if not (strategy := reclaim_beside_own_victims(self.state, entry, option)):
            return None
        for each in strategy.victims:
            rules.add_group(each.group, sum(milli_gpus_by_flavor(each.held, self.state.catalog.accelerators).values()))
        return strategy.request()

    def starts_that_move_others(self, entry: QueueEntry) -> Iterator[Nomination]:
        """Where there are GPUs enough but in the wrong places, any run that is not protected may be moved."""
        state, quota_queue = self.state, self._quota_queue
        running = quota_queue.usage.milli_gpus_by_preemptibility
        movable = Preemptibility.UNFUNDED in running or Preemptibility.UNPROTECTED in running
        if not (entry.equivalents.preempts and movable):
            return
        for option in self._possible(entry, entry.options):
            has_gpus = option.needs_several_devices and option.fleet_milli_gpus <= state.fleet.free_milli_gpus
            if has_gpus and not self._needs(entry, option) and self._spares_promises(entry, option):
                nodes, excluded = self._excluded_for(entry, Funding.FUNDED)
                rules = (
                    VictimRule(movable_group(quota_queue, False), UNFUNDED_TIER),
                    VictimRule(movable_group(quota_queue, True), FUNDED_TIER),
                )
                request = replace(
                    option.gang, victims=rules, held_nodes=nodes, defragment=True, time_limit_ms=migration.TIME_LIMIT_MS
                )
                yield _nomination(
                    entry, option, request, Funding.FUNDED, state.fleet.free_milli_gpus - excluded.free_milli_gpus
                )

    def _can_be_funded(self, entry: QueueEntry) -> bool:
        reserve = self._quota_queue.config.reserve_gpus * MILLI_PER_GPU
        most = budget_scores.milli_capacity(self.state, self._quota_queue) - reserve
        return any(
            can_ever_start(entry, each, self.refusals) and not (reserve and each.fleet_milli_gpus > most)
            for each in entry.options
        )

    def _possible(self, entry: QueueEntry, options: tuple[FlavorOption, ...]) -> list[FlavorOption]:
        if behind(self.state, self._quota_queue, entry.first):
            return []
        return [option for option in options if can_ever_start(entry, option, self.refusals)]

    def _tries(self, entry: QueueEntry, options: tuple[FlavorOption, ...]) -> Iterator[tuple[FlavorOption, bool]]:
        """Each option, with whether it may evict. Every flavor goes without victims before any goes with them."""
        possible = self._possible(entry, options)
        may_evict = entry.equivalents.preempts and not entry.equivalents.on_trial
        for option in possible if len(possible) > 1 or not may_evict else ():
            has_quota = not any(quota.shortages(self._quota_queue, option.demand))
            if has_quota and option.fleet_milli_gpus <= self.state.fleet.free_milli_gpus:
                yield option, False
        for option in possible if may_evict else ():
            yield option, True

    def _spares_promises(self, entry: QueueEntry, option: FlavorOption) -> bool:
        return spares_promised_quota(self.state, entry.queue, option.demand, entry.protection_ms, entry)

    def _excluded_for(self, entry: QueueEntry, funding: Funding) -> tuple[tuple[str, ...], ExcludedCapacity]:
        state = self.state
        nodes = excluded_nodes(state, entry.queue, entry.protection_ms, funding, entry)
        return nodes, self._capacity_on(nodes)

    def _capacity_on(self, nodes: tuple[str, ...]) -> ExcludedCapacity:
        state = self.state
        if self._excluded_at != state.fleet.changes:
            self._excluded, self._excluded_at = {}, state.fleet.changes
        if nodes not in self._excluded:
            self._excluded[nodes] = ExcludedCapacity(state, nodes)
        return self._excluded[nodes]

    def _needs(self, entry: QueueEntry, option: FlavorOption, spare_reserve: bool = True) -> tuple[Need, ...]:
        """What victims must free besides nodes: quota, and funded GPUs if the fast lane's reserve would be touched."""
        quota_queue = self._quota_queue
        anyone = VictimSet((quota_queue.name,))
        shortages = [*quota.shortages(quota_queue, option.demand), *short_beside_promises(self.state, entry, option)[0]]
        if not self.state.reservations.is_due(entry.first.uid, self.state.now_ms):
            shortages += short_beside_bookings(self.state, entry, option.demand)
        needs = [
            Need(charge_key(each.flavor_resource), each.excess, VictimSet((each.queue.name,))) for each in shortages
        ]
        spare_reserve = spare_reserve and not option.order
        if (
            quota_queue.config.reserve_gpus
            and spare_reserve
            and (excess := option.milli_gpus - self.room_for_funded()) > 0
        ):
            needs.append(Need(FUNDED_CHARGE, bounded(excess), anyone))
        return tuple(needs)

    def _rules_of_head(self, entry: QueueEntry, option: FlavorOption, excluded: ExcludedCapacity) -> VictimRules:
        """It may also evict what runs unfunded on its reserved nodes, and everything there once a promise is due."""
        state, accounts = self.state, self.state.usage.accounts
        rules = victim_rules.of_head(state, entry, option, excluded)
        if reserved := state.reservations.by_uid.get(entry.first.uid):
            due = reserved.is_due(state.now_ms)
            for uid in sorted(reserved.in_the_way(state.fleet)):
                if uid in accounts and (due or accounts[uid].preemptibility is Preemptibility.UNFUNDED):
                    rules.add_one(uid)
            if due and any(quota.shortages(self._quota_queue, reserved.option.demand)):
                rules.add_unfunded(self._quota_queue)
                rules.add_funded(self._quota_queue, tier=LAST_RESORT_TIER)
        return rules
