"""What the estimator tells waiting work."""

import pickle

import pytest
from pytest import approx

from moorage.model.config import Budget, BudgetChange, Drain, Preemption, Reach, ScheduledBudget
from moorage.model.fleet import SUBBLOCK
from moorage.model.forecasts import current_forecast
from moorage.model.workload import ForecastBasis, Funding, WaitCause
from moorage_admission.core.forecast import estimate as estimating
from moorage_admission.core.forecast.estimate import estimate
from moorage_admission.core.forecast.outlook import outlook_of
from moorage_admission.core.forecast.run_history import MOST_GROUPS, Likeness, PastWait, PastWaits, RunHistory
from moorage_admission.core.forecast.summary import Precedent, Precedents, expected_and_likely_ms
from tests.support.booking_builders import at, booking, using
from tests.support.budget_builders import HOUR, budgeted, fleet, work
from tests.support.builders import flavor, group, job, node, nodes, team
from tests.support.lab import Lab

HOUR_MS = 1_000 * HOUR


class Observed(Lab):
    def __init__(self, *args):
        self.history = RunHistory()
        super().__init__(*args, audit=False)
        step = self.scheduler.step

        def observed_step(events, now_ms):
            outcome = step(events, now_ms)
            self.history.observe(outcome.journal, now_ms)
            return outcome

        self.scheduler.step = observed_step

    def learn(self, spec_of, lasts_s, count=20):
        """So many run one after another, and then a quiet week passes."""
        for _ in range(count):
            self.submit(spec := spec_of(f"a-past-{self.now_ms}"))
            self.wait(lasts_s)
            self.finish(spec.uid)
        self.now_ms += 8 * 24 * HOUR_MS
        self.step()
        return self

    def outlook(self):
        return outlook_of(self.state, self.history)

    def hours(self, *hypothetical):
        """Until each expected start."""
        found = estimate(self.outlook().with_hypothetical(hypothetical))
        return {uid: approx((each.expected_at_ms - self.now_ms) / HOUR_MS, abs=0.1) for uid, each in found.items()}


def plain(name, size="1x8", queue="a", **fields):
    return job(name, size, queue, source="", **fields)


def hourly(node_count=1, *config):
    return Observed(nodes(node_count), *config).learn(plain, HOUR)


def budgets(node_count=1):
    return Observed(nodes(node_count), fleet(), budgeted("a", 1), budgeted("b", 1))


def test_a_line_moves_at_the_pace_of_earlier_runs():
    lab = hourly()
    lab.submit(plain("running"))
    lab.wait(HOUR / 2)
    lab.submit(*(plain(f"w{number}") for number in range(10)))
    assert lab.hours() == {f"w{number}": number + 0.5 for number in range(10)}
    assert {each.basis for each in estimate(lab.outlook()).values()} == {ForecastBasis.HISTORY}


def test_the_same_outlook_gives_the_same_forecasts_in_any_process():
    lab = hourly().learn(plain, 3 * HOUR)
    lab.submit(*(plain(f"w{number}") for number in range(4)))
    assert estimate(pickle.loads(pickle.dumps(lab.outlook()))) == estimate(lab.outlook())


def test_with_little_history_it_says_so_and_goes_by_protection():
    lab = budgets()
    lab.submit(work("a1"), work("a2"), work("a3"))
    assert lab.hours() == {"a2": 8, "a3": 16}
    assert estimate(lab.outlook())["a2"].basis is ForecastBasis.LITTLE_HISTORY


def test_no_time_is_after_a_promise():
    lab = budgets().learn(work, 20 * HOUR, 10)
    lab.submit(work("a1"))
    lab.wait(7 * HOUR)
    lab.submit(work("b1"))
    told = estimate(lab.outlook())["b1"]
    assert told.expected_at_ms == told.likely_by_ms == lab.status("b1").reservation.promised_at_ms


def test_a_queue_that_has_used_less_of_its_budget_passes_a_long_line():
    lab = budgets().learn(work, HOUR)
    lab.submit(*(work(f"a{number}") for number in range(8)))
    assert lab.hours(work("b-new"))["b-new"] == 1
    assert lab.hours(work("a-new"))["a-new"] == 8


def with_a_long_line(*changes):
    """Of 40 one-hour jobs in `a`. `b` has no budget, so its job comes last unless it gets one."""
    lab = Observed(nodes(1), fleet(), budgeted("a", 1), budgeted("b")).learn(work, HOUR)
    lab.submit(*(work(f"a{number}") for number in range(40)))
    lab.apply(*(change(lab.now_ms) for change in changes))
    return lab


def budget_for_b_in(hours):
    def change(now_ms):
        scheduled = ScheduledBudget(now_ms + round(hours * HOUR_MS), Budget(percent=99))
        return BudgetChange("Queue/b", scheduled=(scheduled,), only_scheduled=True)

    return change


def test_a_scheduled_budget_is_foreseen():
    lab = with_a_long_line(budget_for_b_in(4.5))
    lab.submit(work("b1"))
    assert lab.hours()["b1"] == 5
    for uid in ("a0", "a1", "a2", "a3", "a4"):
        assert lab.admitted() == [uid]
        lab.wait(HOUR)
        lab.finish(uid)
    assert lab.admitted() == ["b1"]


def test_the_end_of_a_temporary_budget_is_foreseen():
    lab = with_a_long_line(lambda now_ms: BudgetChange("Queue/b", Budget(percent=99), now_ms + round(2.5 * HOUR_MS)))
    lab.submit(*(work(f"b{number}") for number in range(3)))
    hours = {uid: (each.expected_at_ms - lab.now_ms) / HOUR_MS for uid, each in estimate(lab.outlook()).items()}
    assert [hours[uid] for uid in ("b0", "b1", "b2")] == approx([1, 2, 42], rel=0.05)


def test_the_rough_times_of_a_long_line_heed_a_scheduled_budget(monkeypatch):
    monkeypatch.setattr(estimating, "_EFFORT", 0)
    lab = with_a_long_line(budget_for_b_in(20))
    lab.submit(*(work(f"b{number}") for number in range(11)))
    hours = {uid: (each.expected_at_ms - lab.now_ms) / HOUR_MS for uid, each in estimate(lab.outlook()).items()}
    assert [hours[uid] for uid in ("a10", "b10", "a39")] == approx([10, 30, 50], abs=1.5)


def test_hypothetical_workloads_delay_nobody():
    lab = hourly(2)
    lab.submit(plain("running"))
    asked = plain("one"), plain("again"), plain("two", "2x8"), plain("three", "3x8"), plain("lost", queue="none")
    assert lab.hours(*asked) == {"one": 0, "again": 0, "two": 1}


def test_held_work_and_work_that_never_fits_get_no_time_and_delay_nobody():
    lab = hourly()
    lab.submit(plain("running"), plain("held", held=True), plain("wide", "2x8"), plain("next"))
    assert lab.hours() == {"next": 1}


def test_a_time_limit_ends_a_run():
    lab = hourly()
    lab.submit(plain("running", max_exec_ms=900_000), plain("next"))
    assert lab.hours() == {"next": 0.25}


def test_priority_goes_first_and_evicts_where_it_may():
    lab = hourly()
    lab.submit(plain("running"), plain("low"))
    lab.submit(plain("high", priority=1))
    assert lab.hours() == {"high": 1, "low": 2}
    lab = hourly(1, *team("a", preemption=Preemption(within=Reach.LOWER)))
    lab.submit(plain("running"))
    assert lab.hours(plain("high", priority=1), plain("low")) == {"high": 0, "low": 1}


def test_quota_limits_a_queue_that_has_free_nodes():
    lab = hourly(4, *team("a", 8), *team("b", 8))
    lab.submit(plain("running"), plain("w1"), plain("w2"))
    assert lab.hours(plain("other", queue="b")) == {"w1": 1, "w2": 2, "other": 0}


def test_an_owner_takes_back_what_it_has_lent():
    owner = team("b", 8, cohort="all", preemption=Preemption(reclaim=Reach.ANY))
    lab = hourly(2, *team("a", 8, cohort="all"), *owner)
    lab.submit(plain("own"), plain("borrowed"))
    assert lab.hours(plain("owner", queue="b")) == {"owner": 0}


def test_only_the_nodes_that_suit_it_count():
    pools = [node("n1", labels={"pool": "new"}), node("n2", labels={"pool": "old"}, subblock="s2")]
    lab = Observed(pools, flavor("new"), flavor("old"), *team("a", groups=[group(new=16, old=16)])).learn(plain, HOUR)
    lab.submit(plain("running", select={"pool": "new"}), plain("new", select={"pool": "new"}))
    assert lab.hours(plain("any"), plain("split", "2x8", required=SUBBLOCK)) == {"new": 1, "any": 0}


def test_it_sees_past_the_end_of_a_window():
    lab = hourly()
    lab.apply(Drain("work", ("n1",), until_ms=lab.now_ms + 5 * HOUR_MS))
    lab.submit(plain("w1"), plain("w2"))
    assert lab.hours() == {"w1": 5, "w2": 6}
    lab.apply(nodes=[node("n1", not_ready=True)])
    assert lab.hours() == {"w1": 5, "w2": 6}


def test_a_booking_starts_its_own_work_and_keeps_funded_work_off():
    lab = budgets()
    lab.apply(booking(1, start_s=2 * HOUR, for_s=3 * HOUR))
    lab.submit(using(work("a1")), using(work("a2")))
    assert estimate(lab.outlook())["a1"].expected_at_ms == at(2 * HOUR)
    assert lab.hours()["a2"] == 5


def test_the_time_until_a_booking_begins_gets_no_margin():
    lab = Observed(nodes(2), *team("a"))
    lab.apply(booking(1, start_s=96 * HOUR, queue="ClusterQueue/a"))
    lab.submit(using(job("w")))
    told = estimate(lab.outlook())["w"]
    assert at(96 * HOUR) == told.expected_at_ms <= told.likely_by_ms <= at(96 * HOUR + 300)


def test_the_time_until_a_window_ends_gets_no_margin():
    lab = hourly()
    lab.apply(Drain("work", ("n1",), until_ms=(ends_at_ms := lab.now_ms + 96 * HOUR_MS)))
    lab.submit(plain("w1"), plain("w2"))
    likely = {uid: (each.likely_by_ms - ends_at_ms) / HOUR_MS for uid, each in estimate(lab.outlook()).items()}
    assert likely == {"w1": approx(0, abs=0.1), "w2": approx(2, abs=0.1)}


def test_a_start_may_be_expected_before_a_window_with_no_protection_but_no_time_falls_inside_it():
    lab = budgets()
    lab.submit(work("a1"))
    lab.apply(Drain("work", ("n1",), at_ms=at(12 * HOUR), until_ms=at(60 * HOUR)))
    told = estimate(lab.outlook().with_hypothetical([work("b1")]))["b1"]
    assert told.expected_at_ms == approx(at(8 * HOUR), abs=HOUR_MS / 2)
    assert told.likely_by_ms == at(60 * HOUR)
    lab.submit(work("b1"))
    lab.wait(8 * HOUR)
    lab.finish("a1")
    assert lab.status("b1").funding is Funding.UNFUNDED


def test_work_that_waits_for_a_booking_is_shown_its_forecast_until_a_person_holds_it():
    lab = budgets()
    lab.apply(booking(1, start_s=2 * HOUR))
    lab.submit(using(work("a1")))
    told = estimate(lab.outlook())["a1"]
    assert current_forecast(told, lab.status("a1"), lab.now_ms).expected_at_ms == at(2 * HOUR)
    lab.hold("a1")
    assert current_forecast(told, lab.status("a1"), lab.now_ms) is None


def test_promises_that_follow_each_other_on_the_same_nodes_are_each_forecast_in_turn():
    lab = budgets(2).learn(work, 100 * HOUR, 10)
    lab.submit(work("a1", "2x8"))
    lab.submit(work("b1", "2x8"), work("b2", "2x8"), work("a2", "2x8"))
    lab.wait(HOUR)
    promised = {uid: lab.status(uid).reservation.promised_at_ms for uid in ("b1", "b2", "a2")}
    found = estimate(lab.outlook())
    assert len(set(promised.values())) == 3
    assert sorted(found, key=lambda uid: found[uid].expected_at_ms) == sorted(promised, key=promised.get)
    assert all(found[uid].likely_by_ms <= at_ms for uid, at_ms in promised.items())


def test_a_gang_that_will_get_a_promise_in_turn_is_not_expected_to_wait_out_its_queues_long_runs():
    lab = budgets(2).learn(work, 100 * HOUR, 10)
    lab.submit(work("a1"), work("a2"))
    gang = work("a-gang", "2x8")
    expected = lab.hours(gang)["a-gang"]
    lab.submit(gang)
    assert (lab.status("a-gang").reservation.promised_at_ms - lab.now_ms) / HOUR_MS == expected


def test_a_backoff_is_waited_out():
    lab = hourly()
    lab.run(job("broken"))
    lab.see("BROKEN", "broken")
    lab.obey()
    assert lab.status("broken").wait.cause is WaitCause.BACKING_OFF
    assert estimate(lab.outlook())["broken"].expected_at_ms == lab.status("broken").retry_at_ms


def test_a_claim_waits_for_its_victims_notice():
    lab = Observed(nodes(1), fleet(notice_s=HOUR / 2, min_runtime_s=60), budgeted("a", 1), budgeted("b", 1))
    lab.submit(work("a1"))
    lab.wait(600)
    lab.submit(work("b1"))
    assert lab.hours() == {"b1": 0.5}


@pytest.mark.parametrize("effort", [0, 400])
def test_a_line_too_long_to_play_out_still_gets_times(monkeypatch, effort):
    monkeypatch.setattr(estimating, "_EFFORT", effort)
    lab = hourly(2)
    lab.submit(*(plain(f"w{number}") for number in range(202)))
    found = estimate(lab.outlook())
    assert len(found) == 200
    assert (found["w201"].expected_at_ms - lab.now_ms) / HOUR_MS == approx(100, rel=0.05)


def test_a_flood_of_short_jobs_does_not_change_what_is_expected_of_others():
    lab = hourly()
    for number in range(MOST_GROUPS + 10):
        lab.submit(plain(f"short-{number}", submitter="selfish", priority=number))
        lab.wait(1)
        lab.finish(f"short-{number}")
    lab.now_ms += 8 * 24 * HOUR_MS
    lab.submit(plain("running"), plain("w1"), plain("w2"))
    assert lab.hours() == {"w1": 1, "w2": 2}
    assert len(lab.history.past_runs()) <= MOST_GROUPS


def test_the_ledgers_intervals_refill_the_history():
    lab = hourly()
    lab.submit(plain("running"), plain("next"))
    lab.history = RunHistory()
    lab.history.refill(lab.stored.intervals.values(), {"running", "next"})
    assert lab.hours() == {"next": 1}


def test_steady_recent_waits_decide_where_the_plays_disagree_and_not_where_they_agree():
    steady, unsteady = Precedent(2 * HOUR_MS, 0.05), Precedent(2 * HOUR_MS, 50)
    plays = [hours * HOUR_MS for hours in (1, 4, 16, 64, 256)]
    assert expected_and_likely_ms(plays, steady)[0] == approx(2 * HOUR_MS, rel=0.05)
    assert expected_and_likely_ms(plays, unsteady)[0] == approx(16 * HOUR_MS, rel=0.05)
    agreeing = [hours * HOUR_MS for hours in (15, 15.5, 16, 16.5, 17)]
    assert expected_and_likely_ms(agreeing, steady)[0] == approx(16 * HOUR_MS, rel=0.05)


def test_short_recent_waits_say_little_of_a_line_that_every_play_finds_long():
    plays = [hours * HOUR_MS for hours in (25, 35, 50, 70, 100)]
    expected_ms, likely_ms = expected_and_likely_ms(plays, Precedent(60_000, 0.05))
    assert expected_ms > 10 * HOUR_MS and likely_ms > 100 * HOUR_MS


def test_similar_jobs_that_have_already_waited_longer_than_usual_put_off_the_likely_time():
    small, large = Likeness("a", "ana", 1_000), Likeness("a", "ana", 64_000)
    past, plays = [PastWaits("a", (PastWait(small, HOUR_MS),) * 8)], [hours * HOUR_MS for hours in (1, 2, 4, 8, 16)]
    calm, slowed, unlike = (
        expected_and_likely_ms(plays, Precedents(past, [PastWait(likeness, hours * HOUR_MS)] * 20).of(small))
        for likeness, hours in ((small, 0), (small, 30), (large, 30))
    )
    assert unlike == calm
    assert slowed[0] == calm[0] and slowed[1] > 2 * calm[1]


def test_the_calibration_moves_only_the_likely_time_and_never_before_the_expected_one():
    lab = hourly()
    lab.submit(plain("running"), plain("next"))
    short, usual, long = (estimate(lab.outlook()._replace(stretch=each))["next"] for each in (-1.5, 0, 1))
    assert long.expected_at_ms == short.expected_at_ms == short.likely_by_ms < usual.likely_by_ms < long.likely_by_ms


def test_plays_that_end_before_a_start_do_not_pass_for_plays_that_agree(monkeypatch):
    lab = hourly().learn(plain, 10 * HOUR)
    lab.submit(*(plain(f"w{number}") for number in range(12)))
    monkeypatch.setattr(estimating, "_EFFORT", 600)
    told = estimate(lab.outlook())["w11"]
    assert (told.likely_by_ms - lab.now_ms) / (told.expected_at_ms - lab.now_ms) > 1.95


def test_only_time_spent_in_line_counts_as_a_wait():
    lab = Observed(nodes(1))
    lab.submit(plain("first"), plain("second"), plain("held"))
    lab.hold("held")
    for uid in ("first", "second"):
        lab.wait(HOUR)
        lab.finish(uid)
    lab.release("held")
    assert lab.status("held").attempt == 1
    assert [each.wait_ms for _, waits in lab.history.past_waits() for each in waits] == [HOUR_MS]
