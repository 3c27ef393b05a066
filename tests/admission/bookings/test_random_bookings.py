"""Bookings among random work. The lab recounts every total whenever it settles."""

import random
from contextlib import suppress

import pytest

from moorage.model.config import Drain, Preemption, Reach, Terms
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from tests.support.booking_builders import booking, cancel_booking, using
from tests.support.budget_builders import budgeted, fleet, seconds
from tests.support.builders import elastic, job, node, nodes, quota, team
from tests.support.lab import Lab

TERMS = Terms(min_runtime_ms=1_200_000, notice_ms=60_000)
EVICTS = Preemption(Reach.LOWER, Reach.ANY)
SHARES = [budgeted("a", 1), budgeted("b", 1)]
TREES = {
    "budgets": ("Queue/", [fleet(60, 1200), *SHARES]),
    "budgets in a small quota": ("Queue/", [fleet(60, 1200, resource_groups=quota(40)), *SHARES]),
    "a cohort": (
        "LocalQueue/default/",
        [*team("a", 24, cohort="c", preemption=EVICTS, terms=TERMS), *team("b", 24, cohort="c", preemption=EVICTS)],
    ),
    "a protected cohort": (
        "LocalQueue/default/",
        [each for name in "ab" for each in team(name, 24, cohort="c", preemption=EVICTS, terms=TERMS)],
    ),
    "quotas apart": ("LocalQueue/default/", [*team("a", 24, terms=TERMS), *team("b", 24, preemption=EVICTS)]),
}


class History:
    def __init__(self, seed, tree):
        self.dice, (self.prefix, self.queues) = random.Random(seed), TREES[tree]
        self.lab = Lab(nodes(6), *self.queues)
        # By name, each booking that has not been cancelled. A gang of that name fills it.
        self.accepted = {}

    def submit(self, name):
        dice, size = self.dice, self.dice.choice(["1x1", "1x4", "1x8", "2x8", "3x8"])
        spec = job(name, size, self.prefix + dice.choice("ab"), source="", priority=dice.randrange(2))
        self.lab.submit(elastic(spec, 1) if size[0] != "1" and dice.random() < 0.3 else spec)

    def finish(self, _):
        if running := self.lab.admitted():
            self.lab.finish(self.dice.choice(running))

    def book(self, name):
        dice, start_s = self.dice, seconds(self.lab.now_ms) + self.dice.choice([0, 300, 1500, 4000])
        asked = booking(dice.randint(1, 3), start_s, dice.choice([600, 2400]), self.prefix + dice.choice("ab"), name)
        with suppress(MoorageError):
            self.lab.apply(asked)
            self.accepted[name] = asked
            self.lab.submit(using(job(name, f"{asked.node_count}x8", asked.queue, source=""), name))

    def cancel(self, _):
        if standing := sorted(self.lab.state.catalog.bookings):
            cancel_booking(self.lab, name := self.dice.choice(standing))
            del self.accepted[name]

    def edit(self, _):
        self.lab.apply(replace(self.queues[0], weight=self.dice.choice([1, 2])))

    def restart(self, _):
        self.lab.restart()

    def break_or_mend(self, _):
        self.lab.apply(nodes=[node(f"n{self.dice.randint(1, 6)}", not_ready=self.dice.random() < 0.4)])

    def drain(self, name):
        at_ms = self.lab.now_ms + self.dice.choice([1, 900_000])
        self.lab.apply(Drain(name, (f"n{self.dice.randint(1, 6)}",), at_ms=at_ms, until_ms=at_ms + 900_000))

    def play(self, *more):
        """Yields the workloads' statuses from before each event and the wait that follows it."""
        events = [*[self.submit] * 4, *[self.finish] * 3, *[self.book] * 2, self.edit, self.restart, *more]
        for number in range(50):
            before = {uid: each.status for uid, each in self.lab.state.workloads.items()}
            self.dice.choice(events)(f"w{number}")
            self.lab.wait(self.dice.choice([0, 40, 400]))
            yield before


@pytest.mark.parametrize("seed", [1])
@pytest.mark.parametrize("tree", TREES)
def test_every_accepted_booking_is_kept_and_no_protection_is_broken(tree, seed):
    history = History(seed, tree)
    lab = history.lab
    for before in history.play():
        for uid, was in before.items():
            if (stop := lab.status(uid).stop) and stop != was.stop and was.state.name in ("ADMITTED", "RUNNING"):
                assert stop.at_ms >= was.protected_until_ms
    lab.wait(4000)
    starts = {each.uid: each.at_ms for each in reversed(lab.stored.history) if each.event == "ADMITTED"}
    assert history.accepted
    assert {name: starts.get(name) for name in history.accepted} == {
        name: each.start_at_ms for name, each in history.accepted.items()
    }


@pytest.mark.parametrize("seed", [2])
@pytest.mark.parametrize("tree", TREES)
def test_through_lost_nodes_and_cancellations_totals_stay_true_and_nothing_is_left_behind(tree, seed):
    history = History(seed, tree)
    lab = history.lab
    for _ in history.play(history.cancel, history.break_or_mend, history.drain):
        assert all(lab.status(uid).wait for uid in lab.named("PENDING"))
    lab.wait(7000)
    assert not lab.state.catalog.bookings
    assert not [uid for uid in lab.open_intervals() if uid.startswith("booking/")]
