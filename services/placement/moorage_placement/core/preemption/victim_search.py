"""The least lost work that makes room, among the victims of one tier and those below it."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from moorage_placement.core.fit.joint import possible_domains
from moorage_placement.core.fit.packing import Packer
from moorage_placement.core.fit.sequential import breaks_one_per, sequential_fit
from moorage_placement.core.fit.topology_cost import cost_of
from moorage_placement.core.index.arrays import Ints
from moorage_placement.core.index.gang import Assignment
from moorage_placement.core.index.work_limit import OutOfTimeError, WorkLimit
from moorage_placement.core.preemption.greedy import Greedy, cheap_clearings
from moorage_placement.core.preemption.knapsack import cheapest_items, independent_items
from moorage_placement.core.preemption.lower_bounds import LowerBounds
from moorage_placement.core.preemption.problem import FreedFleet, PreemptionPlan, Problem

if TYPE_CHECKING:
    from moorage_placement.core.preemption.victim_model import Solution

_GREEDY_DOMAINS = 6
_NODES_PER_MODEL = 48
_MOST_KNAPSACK_CELLS = 50_000_000
# CP-SAT seldom improves much on its start in a model of more nodes than these.
_NODES_WORTH_WARM_START = 96
_NODES_WORTH_NARROWING = 384
# A plan that weighs this many times its lower bound is worth those heuristics.
_FAR = 1.25
_MOST_GREEDY_NODES, _FEWEST_PLACES_AROUND = 4_096, 64
# With less time than this, neither narrowing nor a model of the whole domain gets far.
_MS_TO_NARROW, _MS_PER_NODE_TO_PROVE = 400, 1.5


def cheapest_in(problem: Problem, freed: FreedFleet, first_found: bool = False) -> PreemptionPlan | None:
    """None is a proof that these victims make no room."""
    return _Search(problem, freed, problem.gang.required, problem.work).run(first_found)


class _Search:
    """Greedy answers and a lower bound per domain first, then CP-SAT on the domains that could still win."""

    def __init__(self, problem: Problem, freed: FreedFleet, depth: int, work: WorkLimit) -> None:
        among, members, after, rooms, domains = self._freed = freed
        self._problem, self._among, self._after, self._depth = problem, among, after, depth
        self._view, self._gang, self._work = problem.view, problem.gang, work
        self._relaxed = self._gang.relaxed()
        self._single = len(self._gang.pod_sets) == 1
        # By position, for the relaxed pod set.
        self._rooms = rooms[-1][-1]
        at = self._view.tree.positions_in(depth, domains)
        at = at[self._rooms[at] > 0]
        self._bounds = LowerBounds(problem, self._relaxed, at, self._rooms[at], depth, among)
        bounds = self._bounds.by_domain(domains)
        order = bounds.argsort(kind="stable")
        self._ranked: list[tuple[int, int]] = list(zip(bounds[order].tolist(), domains[order].tolist(), strict=True))
        self._need_bound = problem.constraints.lower_bound(members, problem.weights)
        self._best: PreemptionPlan | None = None

    def _offer(self, plan: PreemptionPlan | None) -> None:
        best = self._best
        if not plan or (best and plan.weight > best.weight):
            return
        view, gang = self._view, self._gang
        tied = best if best and plan.weight == best.weight else None
        if not tied or cost_of(view, gang, plan.assignment) < cost_of(view, gang, tied.assignment):
            self._best = plan

    def _cannot_improve(self, bound: int) -> bool:
        return self._best is not None and self._best.weight <= max(bound, self._need_bound)

    def _far_above(self, bound: int) -> bool:
        return self._best is None or self._best.weight > _FAR * max(bound, self._need_bound)

    def _assign(self, places: Ints) -> Assignment | None:
        at, rooms = np.unique(places, return_counts=True)
        if not self._single:
            return self._assign_sequential(at)
        pod_set = self._gang.pod_sets[0]
        packed = Packer(self._view, pod_set, at, rooms, self._work).greedy()
        return [packed.counts] if packed and not breaks_one_per(self._view, pod_set, packed.counts) else None

    def _assign_sequential(self, at: Ints) -> Assignment | None:
        return sequential_fit(self._view, self._gang, at, {r: left[at] for r, left in self._after.items()}, self._work)

    def _assignments(self, domain: int) -> Iterator[Assignment | None]:
        """Tries the cheapest places, then twice as many each time, and at last the whole domain."""
        count = self._relaxed.count
        while len(places := self._bounds.cheapest(domain, count)) > count // 2:
            yield self._assign(places)
            count *= 2
        yield self._assign_sequential(self._view.tree.positions_in(self._depth, np.array([domain])))

    def _try_greedily(self, domain: int) -> None:
        tied = self._bounds.within(domain, 0)
        first = next(filter(None, self._assignments(domain)), None)
        for assignment in (first, self._assign(tied) if len(tied) > self._relaxed.count else None):
            if assignment:
                self._offer(self._problem.plan_for(assignment, self._among))

    def _solve(self, at: Ints | None, work: WorkLimit) -> "Solution":
        """Runs CP-SAT on some nodes, or with None on the needs alone."""
        # Importing the solver takes over a second, and the bounds often meet without it.
        from moorage_placement.core.fit.assignment_model import GangScope
        from moorage_placement.core.preemption.victim_model import ModelInput, solve

        problem, table, tree = self._problem, self._problem.table, self._view.tree
        below = self._best.weight if self._best else None
        among = self._among & (np.array(problem.weights, float) <= (below or np.inf))
        scopes, occupants, victims = [], {}, set()
        if at is not None:
            rows = problem.table.rows_at(at, among)
            occupants = {int(tree.node_ids[position]): pairs for position, pairs in table.on_nodes(rows).items()}
            victims = set(table.victim[rows].tolist())
            left = {resource: amounts[at] for resource, amounts in problem.left_without(among).items()}
            scopes = [GangScope(self._view, self._gang, at, left)]
        if problem.constraints.needs:
            victims.update(problem.constraints.useful(set(among.nonzero()[0].tolist()) - victims, problem.weights))
        inputs = ModelInput(scopes, table.resources, occupants, victims, problem.weights, problem.constraints, below)
        return solve(inputs, work)

    def _solve_needs(self) -> bool:
        """Raises the lower bound to the cheapest way to meet the needs. False if there is no way."""
        solution = self._solve(None, self._work)
        if solution.victims is not None:
            weight = sum(self._problem.weights[victim] for victim in solution.victims)
            self._need_bound = max(self._need_bound, weight if solution.proved else solution.bound)
            if assignment := self._problem.assign_without(solution.victims):
                self._offer(PreemptionPlan(solution.victims, assignment, weight))
        elif solution.proved and self._best:
            self._need_bound = self._best.weight
        return solution.victims is not None or not solution.proved or self._best is not None

    def _promising_nodes(self, bound: int, domain: int) -> Ints:
        if self._single and self._best:
            return np.unique(self._bounds.within(domain, self._best.weight - bound))
        return self._view.tree.positions_in(self._depth, np.array([domain]))

    def _try_knapsack(self, at: Ints) -> Ints:
        """Solves the nodes whose victims are independent. Returns those that CP-SAT must still look at."""
        problem, pod_set = self._problem, self._gang.pod_sets[0]
        if not self._single or pod_set.sliced or pod_set.one_per or len(at) * pod_set.count > _MOST_KNAPSACK_CELLS:
            return at
        at = at[self._rooms[at] > 0]
        self._work.spend(0.3 + len(at) * 0.005)
        items, coupled = independent_items(problem, at, self._among)
        chosen = cheapest_items(items, pod_set.count)
        if chosen:
            positions = np.array(sorted(position for item in chosen for position in item.positions))
            if assignment := self._assign(positions.repeat(np.minimum(self._rooms[positions], pod_set.count))):
                self._offer(problem.plan_for(assignment, self._among))
        if not len(coupled) and (not chosen or self._cannot_improve(sum(item.weight for item in chosen))):
            return coupled
        if problem.constraints.needs or problem.constraints.caps:
            return at
        return np.union1d(coupled, [each for item in items for each in item.positions]).astype(np.int64)

    def _batches(self) -> Iterator[tuple[int, Ints]]:
        """Small domains share a model, since each model has a fixed cost."""
        batch: list[tuple[int, Ints]] = []
        size, limit = 0, _NODES_PER_MODEL
        for bound, domain in self._ranked:
            if self._cannot_improve(bound):
                break
            at = self._try_knapsack(self._promising_nodes(bound, domain))
            if len(at) and not self._cannot_improve(bound):
                batch.append((bound, at))
                size += len(at)
            if size >= limit:
                yield batch[0][0], np.sort(np.concatenate([at for _, at in batch]))
                batch, size, limit = [], 0, limit + _NODES_PER_MODEL
        if batch:
            yield batch[0][0], np.sort(np.concatenate([at for _, at in batch]))

    def _greedy_for(self, at: Ints, work: WorkLimit) -> Greedy:
        table, count = self._problem.table, self._relaxed.count
        on_nodes = table.on_nodes(table.rows_at(at, self._among))
        rooms = dict(zip(at.tolist(), np.minimum(self._rooms[at], count).tolist(), strict=True))
        victims = {position: [victim for victim, _ in on_nodes.get(position, ())] for position in rooms}
        return Greedy(rooms, victims, self._problem.weights, work)

    def _warm_start(self, first_found: bool) -> None:
        """Greedy plans by marginal cost, and CP-SAT on the nodes around the best of them.

        The lower bounds' prices mislead where wide victims share nodes, and CP-SAT is quick only on few nodes.
        """
        count, work, domains, nodes = self._relaxed.count, self._work.part(0.3), [], 0
        for bound, domain in self._ranked:
            if self._cannot_improve(bound) or work.left_ms <= 0 or nodes > _MOST_GREEDY_NODES:
                break
            at = self._view.tree.positions_in(self._depth, np.array([domain]))
            domains.append(self._greedy_for(at[self._rooms[at] > 0], work))
            nodes += len(at)
        searched: set[int] = set()
        for weight, cleared, greedy in cheap_clearings(domains, count, work):
            if self._best and weight > _FAR * self._best.weight:
                return
            if searched.issuperset(cleared):
                continue
            if assignment := self._assign(np.array(greedy.places(cleared))):
                self._offer(self._problem.plan_for(assignment, self._among))
            if self._best and (first_found or self._work.left_ms <= 0):
                return
            while cleared and self._work.left_ms > 0:
                searched.update(around := greedy.grown(cleared, max(2 * count, _FEWEST_PLACES_AROUND)))
                solution = self._solve(np.array(sorted(around)), self._work.part(0.8))
                self._offer_solution(solution)
                # A better plan has other nodes around it.
                cleared = [node for counts in next(iter(solution.assignments), None) or () for node in counts]

    def _offer_solution(self, solution: "Solution") -> None:
        if solution.victims is not None and solution.assignments[0]:
            self._offer(self._problem.plan(solution.victims, solution.assignments[0]))

    def _narrow(self) -> None:
        """A plan within one domain of the next level is a plan too, and those models are small enough to solve."""
        for depth in range(self._depth + 1, self._view.tree.leaf):
            domains = possible_domains(self._view, self._gang, depth, self._freed.rooms)
            if len(domains) > 1 and self._problem.charge(4):
                inner = _Search(self._problem, self._freed._replace(domains=domains), depth, self._work.part(0.75))
                inner._offer(self._best)
                with suppress(OutOfTimeError):
                    self._offer(inner.run(first_found=False))
            if len(domains) != 1:
                return

    def run(self, first_found: bool) -> PreemptionPlan | None:
        for bound, domain in islice(self._ranked, _GREEDY_DOMAINS):
            if self._best and (first_found or bound > self._best.weight):
                break
            self._try_greedily(domain)
        if self._best and (first_found or self._cannot_improve(self._ranked[0][0])):
            return self._best
        if self._problem.constraints.needs and not self._solve_needs():
            return None
        is_warm = False
        for bound, at in self._batches():
            if len(at) > _NODES_WORTH_WARM_START and self._far_above(bound) and not is_warm:
                is_warm, self._work = True, self._work.for_improving() if self._best else self._work
                self._warm_start(first_found)
                if self._best and first_found:
                    break
            is_one_large_domain = len(at) > _NODES_WORTH_NARROWING and len(self._ranked) == 1
            if (
                is_one_large_domain
                and self._far_above(bound)
                and not first_found
                and self._work.left_ms > _MS_TO_NARROW
            ):
                self._narrow()
            if is_warm and self._best and self._work.left_ms < len(at) * _MS_PER_NODE_TO_PROVE:
                return self._unproved(bound)
            self._offer_solution(solution := self._solve(at, self._work))
            if not solution.proved:
                return self._unproved(bound, solution.bound if len(self._ranked) == 1 else 0)
            if self._best and first_found:
                break
        return self._best

    def _unproved(self, *bounds: int) -> PreemptionPlan:
        if not self._best:
            raise OutOfTimeError
        self._best.gap = max(0.0, 1 - max(*bounds, self._need_bound) / max(self._best.weight, 1))
        return self._best
