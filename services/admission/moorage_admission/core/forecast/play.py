"""Plays the coarse model of the scheduler forward through one possible future."""

from collections.abc import Collection
from math import sqrt
from random import Random
from typing import NamedTuple

from moorage_admission.core.forecast import starts
from moorage_admission.core.forecast.arrivals import Arrivals
from moorage_admission.core.forecast.budget_pass import BudgetPass
from moorage_admission.core.forecast.future import Future
from moorage_admission.core.forecast.gang_turns import GangTurns
from moorage_admission.core.forecast.queue_pass import QueuePass
from moorage_admission.core.forecast.run_lengths import Draws
from moorage_admission.core.forecast.scenario import Job, Scenario
from moorage_admission.core.forecast.scores import PastUse, Scores

# Scores drift and protection ends with no event, so the passes run at least this often.
_TICK_MS = 1_200_000
# Far ahead, events that are closer together than this part of the time until then are taken in one step.
_BLUR = 0.02
# A job that has not started in three years is left to the rough estimate.
_HORIZON_MS = 1e11
# The multiples of these irrational steps cover the unit square more evenly than random points, however few are taken.
_STEPS = sqrt(2) - 1, (sqrt(5) - 1) / 2


class Played(NamedTuple):
    # By uid, in milliseconds from now.
    starts: dict[str, float]
    # How far it got. Whatever has not started by then is left out.
    until_ms: float
    effort: int


class Player:
    def __init__(self, scenario: Scenario, arrivals: Arrivals) -> None:
        self._scenario, self._arrivals, self._past = scenario, arrivals, PastUse(scenario.state)
        # Ends that come together let in a large gang that nothing reserves for. So only long lines are blurred then.
        self._blurs = scenario.has_long_line or all(
            each.quota_queue.has_budgets or each.quota_queue.reserves for each in scenario.lines
        )
        promised = scenario.promises
        self._promised = (
            [job for line in scenario.lines.values() for job in line if job.order.uid in promised] if promised else []
        )

    def play(self, number: int, uids: Collection[str], most_effort: float, added: Job | None = None) -> Played:
        """Until these have started, or the effort is spent. `added` joins the line at once."""
        for_lengths, for_arrivals = ((0.5 + number * step) % 1 for step in _STEPS)
        draws = Draws(self._scenario.lengths, Random(number), for_lengths)
        future = Future(
            self._scenario,
            Scores(self._past, self._scenario.budget_periods[0]),
            draws,
            self._arrivals.draw(for_arrivals),
        )
        for job in self._promised:
            assert job.kind
            closure = self._scenario.promises[job.order.uid]
            suited = (each for each in job.kind.choices if any(closure.slots & slots for slots in each.gang.domains))
            future.promise(job, next(suited, job.kind.choices[0]), closure)
        passes, awaited = (GangTurns(future), BudgetPass(future), QueuePass(future)), list(uids)
        if added:
            future.enqueue(added)
        else:
            # The scheduler has just tried all that waits.
            self._step(future)
        most_effort += future.effort
        while True:
            _keep_promises(future)
            for each in passes:
                each.run()
            while awaited and awaited[-1] in future.starts:
                awaited.pop()
            if not awaited or future.effort > most_effort or future.now_ms > _HORIZON_MS:
                break
            self._step(future)
        future.close()
        return Played(future.starts, future.now_ms, future.effort)

    def _step(self, future: Future) -> None:
        blur_ms = future.now_ms * _BLUR
        at_ms = min(future.next_event_ms(), future.now_ms + max(_TICK_MS, blur_ms))
        future.effort += 2
        future.advance(max(future.now_ms, at_ms), at_ms + (blur_ms / 2 if self._blurs else 0))


def _keep_promises(future: Future) -> None:
    for job, choice, closure in [each for each in future.promises if each.closure.start_ms <= future.now_ms]:
        elsewhere = ~closure.slots
        in_the_way = sorted(future.runs_on(closure.slots), key=lambda run: run.funded)
        if not (
            starts.start_in_free_room(future, job, (choice,), elsewhere, True)
            or starts.start_over(future, job, choice, in_the_way, elsewhere)
        ):
            # The model's nodes or quota differ from the real ones, and a promise is kept whatever they say.
            future.start(job, choice, [], True)
