"""Pauses, and the cap on evictions."""

from random import Random

import pytest

from moorage.model.access import Caller, Role
from moorage.model.admission import ApplyRequest, SubmitRequest
from moorage.model.config import NEVER, Brake, Config, Drain, Fungibility, StopPolicy, Terms, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Ranks
from moorage.store.authorization import Signed
from tests.admission import test_random_troubles as troubles
from tests.support.budget_builders import HOUR, budgeted, funding, lab_of, work
from tests.support.builders import HIGH, WITHIN, flavor, group, job, jobs, node, nodes, settings, team
from tests.support.effort import TIMES
from tests.support.lab import Lab

ADMISSIONS, EVICTIONS = Brake("admissions"), Brake("evictions")
DRAINED = team("a", stop_policy=StopPolicy.DRAIN)


def cap(gpus):
    return Brake("cap", gpus)


def resume(lab, *brakes):
    lab.apply(removed_config=tuple(map(ref_of, brakes or (ADMISSIONS, EVICTIONS))))


def busy(count, *config, **terms):
    """Each node has a run of low priority."""
    lab = Lab(nodes(count), *team("a", preemption=WITHIN, terms=Terms(**terms)), *config)
    lab.run(*jobs(count))
    return lab


def stopping(lab):
    return len(lab.named("STOPPING"))


def test_nothing_starts_or_is_evicted_for_waiting_work_while_admissions_are_paused():
    lab = busy(2)
    lab.apply(ADMISSIONS)
    lab.finish("a1")
    lab.submit(job("fits"), job("urgent", "2x8", priority=HIGH))
    lab.restart()
    lab.wait(HOUR)
    assert (lab.named("RUNNING"), lab.why("fits"), lab.why("urgent")) == (["a2"], "PAUSED", "PAUSED")
    assert (lab.status("urgent").reservation, lab.wake_at_ms > lab.now_ms + HOUR * 1000) == (None, True)
    assert "moorage resume" in lab.explain("fits").advice[0]
    resume(lab)
    lab.obey()
    assert (lab.admitted(), lab.why("fits")) == (["urgent"], "FULL_NOW")


@pytest.mark.parametrize("brake", [ADMISSIONS, EVICTIONS])
def test_a_plan_that_a_pause_overtakes_is_not_carried_out(brake):
    lab = busy(1)
    lab.step(SubmitRequest(workloads=(job("urgent", priority=HIGH),)))
    while not lab.asked[-1].victims:
        lab.step(lab.answers.pop())
    lab.apply(brake)
    assert (lab.admitted(), lab.why("urgent")) == (["a1"], "PAUSED")


def test_a_claim_keeps_its_nodes_and_starts_after_the_pause():
    lab = busy(1)
    lab.submit(job("urgent", priority=HIGH))
    lab.apply(ADMISSIONS)
    lab.obey()
    lab.restart()
    assert (lab.state_of("urgent"), lab.why("urgent"), lab.open_intervals()) == ("CLAIMED", "PAUSED", [])
    resume(lab)
    assert lab.admitted() == ["urgent"]


def test_a_provisioned_order_outlasts_a_pause():
    lab = Lab([], flavor("flex", provisioning_class="queued"), *team("a", groups=[group(flex=16)]))
    lab.submit(job("ordered"))
    lab.apply(ADMISSIONS, nodes=nodes(1, labels={"pool": "flex"}))
    lab.submit(job("later"))
    lab.see("PROVISIONED", "ordered", request=lab.status("ordered").provisioning.name)
    lab.wait(HOUR)
    assert (lab.named("CLAIMED"), lab.why("ordered")) == (["ordered"], "PAUSED")
    resume(lab)
    assert (lab.admitted(), lab.why("later")) == (["ordered"], "PROVISIONING")


def test_repairs_and_adoption_go_on_under_every_brake():
    lab = busy(1)
    lab.apply(ADMISSIONS, EVICTIONS, nodes=[node("spare"), node("other")])
    lab.submit(job("stray"))
    lab.see("FOUND", "stray", attempt=1, found=(Ranks(("other",)),))
    lab.apply(removed_nodes=("n1",))
    lab.see("RANKS_LOST", "a1", ranks=(0,))
    assert [lab.nodes_of(uid) for uid in lab.admitted()] == [["spare"], ["other"]]


def test_with_evictions_paused_only_work_that_needs_no_victims_starts():
    lab = busy(2, EVICTIONS)
    lab.submit(job("urgent", priority=HIGH))
    lab.wait(HOUR)
    assert (stopping(lab), lab.why("urgent")) == (0, "PAUSED")
    lab.finish("a1")
    assert lab.admitted() == ["a2", "urgent"]
    lab.submit(job("next", priority=HIGH))
    resume(lab)
    assert lab.victims() == ["a2"]


def test_work_that_may_not_evict_in_one_flavor_takes_the_next():
    fleet = [node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"})]
    eager = {"preemption": WITHIN, "fungibility": Fungibility(stop_at_preemption=True)}
    lab = Lab(fleet, flavor("x"), flavor("y"), *team("a", groups=[group(x=8, y=8)], **eager), EVICTIONS)
    lab.run(job("low"))
    lab.submit(job("high", priority=HIGH))
    assert (lab.nodes_of("high"), stopping(lab)) == (["y1"], 0)


def idle_for_a_minute(lab):
    lab.wait(60)
    lab.see("UTILISATION", *lab.admitted(), busy=0.0, period_ms=60_000)


CAUSES = {
    "DRAINED": DRAINED,
    "MAINTENANCE": [Drain("d", ("n1", "n2", "n3"))],
    "NOT_READY": [settings(start_timeout_ms=1)],
    "IDLE": team("a", terms=Terms(idle_after_ms=1, idle_grace_ms=0)),
    "TIME_LIMIT": [],
}


def about_to_be_stopped(cause, brake):
    lab = Lab(nodes(3), *team("a"), brake)
    lab.submit(*jobs(3, max_exec_ms=120_000 * (cause == "TIME_LIMIT")))
    lab.wait(60)
    if cause == "IDLE":
        lab.apply(*CAUSES[cause])
    idle_for_a_minute(lab)
    lab.apply(*CAUSES[cause])
    lab.see("UTILISATION", *lab.admitted(), busy=0.0, period_ms=1)
    return lab


@pytest.mark.parametrize("cause", CAUSES)
def test_a_stop_that_falls_due_in_a_pause_happens_after_it(cause):
    lab = about_to_be_stopped(cause, EVICTIONS)
    for _ in range(3):
        idle_for_a_minute(lab)
    assert (stopping(lab), lab.wake_at_ms is None or lab.wake_at_ms > lab.now_ms + 60_000) == (0, True)
    assert [each.cause for each in lab.stored.history if (each.uid, each.event) == ("a1", "DEFERRED")] == [cause]
    assert "evictions are paused" in lab.explain("a1").advice[0]
    lab.restart()
    resume(lab)
    lab.wait(30)
    assert stopping(lab) == (0 if cause == "IDLE" else 3)
    idle_for_a_minute(lab)
    idle_for_a_minute(lab)
    assert [lab.status(uid).stop.cause.name for uid in lab.named("STOPPING")] == [cause] * 3


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cap_spreads_stops_over_the_minutes(cause):
    lab = about_to_be_stopped(cause, settings(max_evicted_gpus_per_minute=8) if cause == "DRAINED" else cap(8))
    if cause == "IDLE":
        idle_for_a_minute(lab)
    seen = [stopping(lab)]
    for _ in range(2):
        idle_for_a_minute(lab)
        seen.append(stopping(lab))
    assert seen == [1, 2, 3]


@pytest.mark.parametrize("brake", [EVICTIONS, cap(8)])
def test_a_mistake_that_is_undone_in_time_evicts_no_more(brake):
    lab = busy(3, brake)
    lab.apply(*DRAINED)
    lost = lab.named("STOPPING")
    lab.apply(*team("a"))
    resume(lab)
    lab.wait(600)
    assert (lab.named("STOPPING"), len(lost) < 2, dict(lab.state.brakes.line)) == (lost, True, {})


def test_what_the_owner_asks_for_and_what_is_broken_still_stops():
    lab = busy(4, EVICTIONS, cap(1))
    lab.cancel("a1")
    lab.hold("a2")
    lab.submit(job("a3", "1x4"))
    lab.see("BROKEN", "a4")
    assert stopping(lab) == 4


def test_a_pause_calls_off_the_evictions_that_are_still_in_their_notice():
    lab = busy(3, notice_ms=60_000)
    lab.apply(Drain("early", tuple(lab.nodes_of("a1"))))
    lab.wait(56)
    lab.submit(job("urgent", "2x8", priority=HIGH))
    assert stopping(lab) == 3
    lab.apply(EVICTIONS)
    assert (lab.named("RUNNING"), lab.why("urgent"), lab.evictions()) == (["a2", "a3"], "PAUSED", {})
    resume(lab)
    assert lab.victims() == ["a2", "a3"]


def test_protection_ends_on_time_while_a_stop_is_held_back():
    lab = Lab(nodes(1), *team("a", terms=Terms(min_runtime_ms=600_000)), EVICTIONS)
    lab.run(job("a1", max_exec_ms=60_000))
    lab.wait(601)
    assert (lab.state_of("a1"), lab.status("a1").protected_until_ms) == ("RUNNING", 0)


@pytest.mark.parametrize("brake", [ADMISSIONS, EVICTIONS])
def test_a_promise_is_kept_after_a_pause(brake):
    lab = lab_of(2)
    lab.submit(work("a1"), work("a2"))
    lab.wait(5 * HOUR)
    lab.submit(work("b1", "2x8"))
    promise = lab.status("b1").reservation
    lab.apply(brake)
    lab.wait(4 * HOUR)
    assert (lab.admitted(), lab.why("b1"), lab.status("b1").reservation) == (["a1", "a2"], "PAUSED", promise)
    resume(lab)
    assert lab.admitted() == ["b1"]


def test_nothing_is_moved_while_evictions_are_paused():
    lab = lab_of(2, min_runtime_s=600)
    lab.audit = False
    lab.run(*(work(f"a{number}", "1x4", source="runner") for number in range(4)))
    lab.finish(*{lab.nodes_of(uid)[0]: uid for uid in lab.admitted()}.values())
    lab.wait(700)
    lab.apply(EVICTIONS)
    lab.submit(work("a-wide"))
    assert (stopping(lab), lab.state.migrations.moving, lab.why("a-wide")) == (0, set(), "PAUSED")
    resume(lab)
    lab.apply(ADMISSIONS)
    [mover] = lab.named("STOPPING")
    lab.obey()
    assert (len(lab.admitted()), lab.why(mover)) == (1, "PAUSED")
    resume(lab)
    assert len(lab.admitted()) == 3


def test_the_minute_slides_and_outlasts_a_restart():
    lab = busy(4, cap(16))
    lab.submit(job("urgent", priority=HIGH))
    lab.wait(30)
    lab.apply(*DRAINED)
    lab.restart()
    seen = []
    for seconds in (29, 1, 29, 1):
        lab.wait(seconds)
        seen.append(stopping(lab))
    assert seen == [2, 3, 3, 4]


def test_preemptors_take_turns_under_the_cap():
    lab = busy(3, cap(8))
    lab.submit(*jobs(3, prefix="urgent", priority=HIGH))
    assert (stopping(lab), lab.why("urgent2")) == (1, "PAUSED")
    lab.cancel("urgent2")
    lab.wait(59)
    assert stopping(lab) == 1
    lab.wait(1)
    assert lab.named("CLAIMED") == ["urgent1", "urgent3"]


def test_funded_starts_take_turns_under_the_cap():
    lab = lab_of(2, budgeted("a", 1), budgeted("n"))
    lab.submit(work("n1"), work("n2"))
    lab.apply(cap(8))
    lab.submit(work("a1"), work("a2"))
    assert lab.why("a2") == "PAUSED"
    lab.wait(60)
    assert [funding(lab, uid) for uid in ("a1", "a2")] == ["FUNDED"] * 2


def test_a_plan_above_the_cap_goes_alone_is_not_passed_and_uses_up_its_minutes():
    lab = busy(6, cap(16), settings(reserve_after_ms=NEVER))
    lab.submit(job("first", priority=HIGH))
    lab.wait(30)
    lab.submit(job("large", "4x8", priority=HIGH))
    lab.submit(job("small", "1x4", priority=HIGH))
    assert lab.named("CLAIMED") == ["first"]
    lab.wait(30)
    assert lab.named("CLAIMED") == ["first", "large"]
    lab.wait(119)
    assert lab.why("small") == "PAUSED"
    lab.wait(1)
    assert lab.state_of("small") == "CLAIMED"


def test_the_lower_cap_applies_and_a_new_cap_forgives_the_minutes_of_the_old():
    lab = busy(3, settings(max_evicted_gpus_per_minute=8), cap(1))
    lab.apply(*DRAINED)
    lab.wait(120)
    assert (stopping(lab), lab.state.brakes.in_force) == (1, (cap(1),))
    resume(lab, cap(1))
    lab.wait(60)
    assert stopping(lab) == 2


def test_a_dry_run_respects_the_brakes_and_can_try_their_removal():
    lab = busy(3, EVICTIONS, cap(16))
    assert lab.dry_run(*DRAINED) == ()
    lab.apply(*DRAINED)
    assert len(lab.dry_run(removed_config=(ref_of(EVICTIONS),))) == 2
    lab.apply(ADMISSIONS, *team("a"), nodes=[node("free")])
    [effect] = lab.dry_run(workloads=(job("new"),))
    assert (effect.starts, effect.wait.cause.name) == (False, "PAUSED")


def test_only_an_admin_works_the_brakes_and_the_history_says_who():
    lab = Lab(nodes(1), *team("a", managers=("may",)))
    on, off = (
        ApplyRequest(config=Config.of([Brake("evictions", by="x")])),
        ApplyRequest(removed_config=(ref_of(EVICTIONS),)),
    )
    for request in (on, off):
        with pytest.raises(MoorageError) as refused:
            lab.send(Signed(Caller("may", Role.MANAGER), request))
        assert refused.value.reason == Reason.FORBIDDEN
        lab.send(Signed(Caller("ada", Role.ADMIN), request))
    assert ["ada" in each.message for each in lab.stored.history if each.subject == "brakes/evictions"] == [True] * 2


def test_an_adapter_leaves_the_brakes_alone():
    lab = Lab([], *team("a"), ADMISSIONS)
    lab.sync(settings(), nodes=tuple(nodes(1)), workloads=(job("a1"),), complete=True)
    assert lab.why("a1") == "PAUSED"
    resume(lab)
    assert lab.admitted() == ["a1"]


@pytest.mark.parametrize("brake", [Brake("everything"), Brake("cap"), Brake("cap", -1), Brake("evictions", 8)])
def test_a_brake_that_means_nothing_is_refused(brake):
    with pytest.raises(MoorageError):
        Lab([], brake)


class Watched(Lab):
    """Checks each step against the brakes that were on before and after it."""

    CAP = 8
    OWN_ACCORD = ("PREEMPTED", "MOVED", "DRAINED", "MAINTENANCE", "IDLE", "NOT_READY", "TIME_LIMIT")

    def __init__(self, *args):
        self.evicted = []
        super().__init__(*args)

    def step(self, *events):
        known = len(self.stored.history)
        on = set(self.state.catalog.brakes)
        replies = super().step(*events)
        on &= set(self.state.catalog.brakes)
        news = self.stored.history[known:]
        assert "admissions" not in on or not any(each.event in ("ADMITTED", "CLAIMED") for each in news)
        stopped = [each.uid for each in news if each.event == "STOPPING" and each.cause in self.OWN_ACCORD]
        assert "evictions" not in on or not stopped
        if gpus := sum(each.gpus for uid in stopped for each in self.status(uid).usage):
            recent = sum(each for at_ms, each in self.evicted if at_ms > self.now_ms - 60_000)
            assert recent + gpus <= self.CAP or not recent
            self.evicted.append((self.now_ms, gpus))
        return replies


@pytest.mark.parametrize("seed", range(6 * TIMES))
def test_the_brakes_hold_through_random_troubles_and_nothing_is_stranded(seed):
    dice, has_budgets = Random(seed), seed % 3 == 2
    lab = Watched([], *troubles.some_config(dice, has_budgets), cap(Watched.CAP))
    lab.sync(nodes=tuple(troubles.host(number) for number in range(8)), complete=True)
    for number in range(120):
        lab.now_ms += 5_000
        lab.step(troubles.some_event(dice, lab, number, has_budgets))
        if dice.random() < 0.25:
            item = dice.choice([ADMISSIONS, EVICTIONS, Drain("d", ("n0", "n1", "n2"))])
            change = {"config": Config.of([item])} if dice.random() < 0.4 else {"removed_config": (ref_of(item),)}
            lab.step(ApplyRequest(**change))
        while lab.answers and dice.random() < 0.85:
            lab.step(lab.answers.pop())
        if number % 40 == 20:
            lab.settle()
            troubles.restart(lab)
    lab.apply(Drain("d", ("n0", "n1", "n2"), at_ms=1))
    resume(lab)
    lab.wait(1_200)
    assert not lab.state.brakes.line
    assert all(lab.why(uid) != "PAUSED" for uid in lab.named("PENDING", "CLAIMED"))
    assert {"n0", "n1", "n2"}.isdisjoint(name for uid in lab.admitted() for name in lab.nodes_of(uid))
