"""Starts work that simply fits while the cycle waits for a search in another pool, on a stream of its own.

It serves only pools that share no nodes and no quota with the search, and only in queue order. It parks nothing and
remembers no refusal, so whatever it cannot start is left to the cycle as it was.
"""

from moorage.model.placement import ProposeRequest, ProposeResponse
from moorage.model.workload import WaitCause
from moorage.store.queue_tree import QueueNode
from moorage_admission.core.cluster.replica_feed import CHANGES_PER_MESSAGE, ReplicaFeed
from moorage_admission.core.planning import planner
from moorage_admission.core.planning.apply import apply_start
from moorage_admission.core.planning.nominate import nominate
from moorage_admission.core.planning.nomination import Inadmissible, Nomination
from moorage_admission.core.planning.refusal_cache import RefusalCache
from moorage_admission.core.planning.unplaced_ranks import UnplacedRanks
from moorage_admission.core.policy.policies import policy_of
from moorage_admission.core.queue.backlog import QueueEntry
from moorage_admission.core.queue.reach import NodeReach, Pool, compete
from moorage_admission.core.state.reservations import place_in_order
from moorage_admission.core.state.state import State

# A pool with more equivalence classes waiting is not idle.
_MOST_CLASSES = 64
_MOST_POOLS = 256
# During a search its replica is kept within this many changes, so that a question need not wait for them.
_KEPT_BEHIND = 100


class IdlePools:
    def __init__(self, state: State, refusals: RefusalCache, unplaced_ranks: UnplacedRanks) -> None:
        self._state, self._refusals, self._unplaced_ranks = state, refusals, unplaced_ranks
        self.has_stream = False
        # Made only once it could be of use, as its replica costs placement as much memory as the cycle's.
        self._feed: ReplicaFeed | None = None
        self._in_flight: Nomination | None = None
        self._asked_in_tree = state.tree
        # Both are for the search that is under way.
        self._left_to_cycle: set[Pool] = set()
        self.has_started_work = False

    def set_stream(self, is_open: bool) -> None:
        if self._feed:
            self._feed.close()
        self.has_stream, self._feed, self._in_flight = is_open, None, None

    def end_search(self) -> None:
        self._left_to_cycle, self.has_started_work = set(), False

    def _first_in(self, pools: list[Pool]) -> Nomination | None:
        state = self._state
        if sum(len(state.backlog.by_pool[each]) for each in pools) > _MOST_CLASSES:
            return None
        entries = [each.entries[0] for pool in pools for each in state.backlog.by_pool[pool]]
        outcomes = {each: nominate(policy_of(state, each.quota_queue, self._refusals), each) for each in entries}
        firsts: dict[QueueNode, Nomination] = {}
        for entry in sorted(entries, key=lambda each: (each.queue.backfill_order, each.first)):
            if isinstance(outcome := outcomes[entry], Nomination):
                firsts.setdefault(entry.quota_queue, outcome)
        first = min(firsts.values(), key=lambda each: place_in_order(each.entry, each.order_key), default=None)
        if not first or first.evicts or planner.changes_what_follows(state, first):
            return None
        blocked = ((entry, why) for entry, why in outcomes.items() if isinstance(why, Inadmissible))
        return first if all(self._may_pass(first, *each) for each in blocked) else None

    def _may_pass(self, nomination: Nomination, blocked: QueueEntry, why: Inadmissible) -> bool:
        """Not if its reason may rest on a refusal that no longer holds, or if the cycle would have it reserve."""
        state, causes = self._state, {each.cause for each in why.waits} - {WaitCause.NEVER_FITS}
        if causes - {WaitCause.OVER_QUOTA} or len(blocked.equivalents.entries) > 1:
            return False
        if not causes or blocked.first.uid in state.reservations.by_uid:
            return True
        is_young = state.now_ms < blocked.first.queued_at_ms + blocked.queue.run_terms.reserve_after_ms
        return is_young and nomination.order_key.minus_priority <= blocked.first.minus_priority

    def _next(self, searched: frozenset[NodeReach]) -> Nomination | None:
        state, waiting = self._state, self._state.backlog.by_pool
        if (
            state.shadow
            or state.brakes.admissions_paused
            or self._unplaced_ranks.has_new()
            or len(waiting) > _MOST_POOLS
        ):
            return None
        apart = [each for each in waiting if not (each in self._left_to_cycle or compete(each.reaches, searched))]
        for pool in apart:
            rivals = [each for each in waiting if each.meets(pool)]
            found = self._first_in(rivals) if all(each in apart for each in rivals) else None
            if found and found.entry.equivalents.pool == pool:
                return found
        return None

    def propose(self, searched: frozenset[NodeReach]) -> list[ProposeRequest]:
        """`searched` are the nodes that the cycle's question is about, if that may take long."""
        state = self._state
        if self._in_flight or not (searched or (self._feed and self._feed.unsent >= CHANGES_PER_MESSAGE)):
            return []
        nomination = self._in_flight = self._next(searched) if searched else None
        if not (self._feed or nomination or len(state.catalog.flavors) > 1 or len(state.fleet.accelerator_nodes) > 1):
            return []
        is_new, self._feed, self._asked_in_tree = not self._feed, self._feed or ReplicaFeed(state.fleet), state.tree
        if not nomination:
            return self._feed.proposals((), state.now_ms) if is_new or self._feed.unsent >= _KEPT_BEHIND else []
        policy = policy_of(state, nomination.entry.quota_queue, self._refusals)
        gang = planner.request_for(policy, nomination, state.workloads[nomination.order_key.uid])
        return self._feed.proposals((gang,), state.now_ms)

    def settle(self, response: ProposeResponse) -> None:
        state, nomination, self._in_flight = self._state, self._in_flight, None
        if not (nomination and response.answers) or state.tree is not self._asked_in_tree:
            return
        entry, uid = nomination.entry, nomination.order_key.uid
        if state.backlog.class_of(uid) is not entry.equivalents or self._unplaced_ranks.has_new():
            return
        policy = policy_of(state, entry.quota_queue, self._refusals)
        decision = planner.decide(policy, nomination, state.workloads[uid], response.answers[0], state_moved=True)
        if isinstance(decision, planner.Start) and apply_start(state, decision).started:
            self.has_started_work = True
        else:
            self._left_to_cycle.add(entry.equivalents.pool)
