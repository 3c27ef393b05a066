"""Admission fair sharing: the queue that has used least of late goes first, and evicts nobody."""

import math

import pytest

from moorage.model.config import Queue, Sharing, StopPolicy, UsageSettings
from moorage.model.fleet import GPU
from tests.support.builders import HIGH, WITHIN, job, jobs, local, nodes, queue_refs, settings, team
from tests.support.lab import Lab

HOUR_S = 3_600
WEEK_S = 168 * HOUR_S


def shared(count=1, half_life_s=WEEK_S, weights=None, **fields):
    """The local queues a and b, on the quota of one ClusterQueue."""
    usage = UsageSettings(half_life_s * 1000, resource_weights=weights or {})
    return Lab(nodes(count), *team("a", 8 * count, sharing=Sharing.USAGE, **fields), local("b"), settings(usage=usage))


def use(lab, queue, seconds, size="1x8", **fields):
    uid = f"used{len(lab.stored.workloads)}"
    lab.run(job(uid, size, queue, **fields))
    lab.wait(seconds)
    lab.finish(uid)


def score(lab, queue):
    """As told to a workload that can never start."""
    uid = f"probe{len(lab.stored.workloads)}"
    lab.submit(job(uid, "1x999", queue))
    [standing] = lab.explain(uid).standings
    lab.cancel(uid)
    [value] = [each.value for each in standing.measures if each.kind == "USAGE"]
    return value


def winner(lab):
    """Whose job starts, when a asks first and with the higher priority."""
    lab.submit(job("a", queue="a", priority=HIGH), job("b", queue="b"))
    [uid] = lab.admitted()
    return uid


def test_usage_is_compared_before_priority_and_age():
    lab = shared()
    use(lab, "a", HOUR_S)
    assert winner(lab) == "b"


def test_priority_decides_between_equal_users():
    assert winner(shared()) == "a"


@pytest.mark.parametrize("without", [settings(), team("a", 8)[0]], ids=["settings", "queue"])
def test_usage_order_needs_both_the_settings_and_the_queue(without):
    lab = shared()
    lab.apply(without)
    use(lab, "a", HOUR_S)
    assert winner(lab) == "a"


def test_an_admission_is_charged_at_once_and_holding_for_a_half_life_gives_half():
    lab = shared()
    lab.run(job("one"))
    assert score(lab, "a") == pytest.approx(0.00275, rel=1e-3)
    lab.wait(WEEK_S)
    assert score(lab, "a") == pytest.approx(4, rel=1e-3)
    lab.finish("one")
    lab.wait(WEEK_S)
    assert (score(lab, "a"), score(lab, "b")) == (pytest.approx(2, rel=1e-3), 0)


def test_a_minute_on_one_gpu_is_not_rounded_away():
    lab = shared()
    use(lab, "a", 60, "1x1")
    lab.restart()
    assert (score(lab, "a") > 0, winner(lab)) == (True, "b")


def test_a_burst_from_one_team_does_not_jump_the_line():
    lab = shared()
    lab.submit(*jobs(8, "a", "1x1"), *jobs(8, "b", "1x1"))
    assert lab.admitted() == ["a1", "a2", "a3", "a4", "b1", "b2", "b3", "b4"]


def test_the_entry_charge_survives_a_restart():
    lab = shared()
    use(lab, "a", 0)
    before = score(lab, "a")
    lab.restart()
    assert score(lab, "a") == pytest.approx(before) != 0


def test_a_claim_that_is_undone_is_not_charged():
    lab = shared(preemption=WITHIN)
    lab.run(job("low"))
    lab.submit(job("high", queue="b", priority=HIGH))
    assert lab.state_of("high") == "CLAIMED"
    lab.cancel("high")
    assert score(lab, "b") == 0


def test_history_is_whole_through_a_hold_an_outage_and_a_repeated_finish():
    calm, lab = shared(), shared()
    use(calm, "a", 3_600)
    lab.run(job("one"))
    lab.wait(600)
    lab.apply(local("a", stop_policy=StopPolicy.HOLD))
    lab.wait(600)
    lab.down_for(600)
    lab.wait(1_800)
    lab.finish("one")
    lab.finish("one")
    lab.apply(local("a"))
    assert lab.gpu_seconds("one") == 28_800
    assert score(lab, "a") == pytest.approx(score(calm, "a"), rel=1e-9)
    assert winner(lab) == "b"


def test_an_end_that_is_reported_late_counts_when_it_happened():
    calm, lab = shared(half_life_s=HOUR_S), shared(half_life_s=HOUR_S)
    use(calm, "a", 600)
    calm.wait(3_000)
    lab.run(job("one"))
    lab.down_for(3_600)
    lab.see("SUCCEEDED", "one", at_ms=lab.now_ms - 3_000_000)
    assert score(lab, "a") == pytest.approx(score(calm, "a"), rel=1e-9)


def test_history_outlives_the_workloads_that_made_it():
    lab = shared()
    use(lab, "a", HOUR_S)
    lab.wait(48 * HOUR_S)
    lab.restart()
    assert lab.state.workloads == {}
    assert winner(lab) == "b"


def test_deleting_a_queue_and_making_it_again_does_not_clear_its_usage():
    lab = shared()
    use(lab, "a", HOUR_S)
    lab.apply(removed_config=queue_refs("LocalQueue/default/a"))
    lab.apply(local("a"))
    assert winner(lab) == "b"


@pytest.mark.parametrize(("half_life_s", "first"), [(WEEK_S, "b"), (HOUR_S, "a")])
def test_old_usage_fades(half_life_s, first):
    lab = shared(half_life_s=half_life_s)
    use(lab, "a", 4 * HOUR_S)
    lab.wait(10 * HOUR_S)
    use(lab, "b", HOUR_S)
    assert winner(lab) == first


def test_with_no_half_life_only_what_is_held_now_counts():
    lab = shared(2, half_life_s=0)
    use(lab, "b", HOUR_S)
    lab.wait(1)
    lab.run(job("held", "1x4"))
    lab.wait(1)
    assert score(lab, "a") > score(lab, "b") == 0


def test_the_order_follows_usage_that_grows_while_work_waits():
    lab = shared(2)
    use(lab, "b", HOUR_S)
    lab.run(job("long"), job("short", queue="b"))
    lab.submit(job("a", queue="a"), job("b", queue="b"))
    lab.wait(60)
    lab.see("SUCCEEDED", "short")
    assert lab.admitted() == ["a", "long"]
    lab.submit(job("a-again", queue="a", priority=HIGH))
    lab.see("STARTED", "a")
    lab.wait(2 * HOUR_S)
    lab.finish("a")
    assert lab.admitted() == ["b", "long"]


def test_usage_is_divided_by_the_queues_weight():
    lab = shared()
    lab.apply(local("a", weight=3))
    use(lab, "a", 2 * HOUR_S)
    use(lab, "b", HOUR_S)
    assert winner(lab) == "a"


def test_a_queue_of_weight_zero_goes_last_but_does_go():
    lab = shared()
    lab.apply(local("a", weight=0))
    use(lab, "b", WEEK_S)
    assert (score(lab, "a"), winner(lab), lab.order_of_starts()) == (math.inf, "b", ["a"])


@pytest.mark.parametrize(("weights", "first"), [({}, "b"), ({"cpu": 0}, "a"), ({GPU: 100}, "a")])
def test_usage_is_a_weighted_sum_of_resources(weights, first):
    lab = shared(weights=weights)
    use(lab, "a", HOUR_S, "1x1", cpu=32_000)
    use(lab, "b", HOUR_S, "1x8")
    assert winner(lab) == first


def test_low_usage_evicts_nobody():
    lab = shared(preemption=WITHIN)
    lab.run(job("heavy"))
    lab.wait(WEEK_S)
    lab.submit(job("light", queue="b"))
    lab.cycles(20)
    assert (lab.admitted(), lab.evictions()) == (["heavy"], {})


def test_a_victim_of_a_lighter_user_does_not_take_its_nodes_back_and_get_evicted_again():
    lab = shared(preemption=WITHIN)
    use(lab, "a", HOUR_S)
    lab.run(job("low", queue="b"))
    lab.submit(job("high", priority=HIGH))
    lab.cycles(50)
    assert (lab.admitted(), lab.evictions()) == (["high"], {"low": 1})


def test_native_queues_are_compared_level_by_level_so_more_people_gain_nothing():
    lab = shared()
    projects = [Queue(f"Queue/{name}", "ClusterQueue/a", sharing=Sharing.USAGE) for name in ("many", "one")]
    people = {"ada": "many", "bo": "many", "cy": "one"}
    lab.apply(*projects, *(Queue(f"Queue/{name}", f"Queue/{project}") for name, project in people.items()))
    lab.submit(*(spec for name in people for spec in jobs(8, f"Queue/{name}", "1x1", prefix=name)))
    assert [lab.used(name, "Queue") for name in people] == [2, 2, 4]
