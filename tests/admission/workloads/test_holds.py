"""Holding and releasing one workload, and holding or draining a queue."""

import pytest

from moorage.model.config import StopPolicy
from moorage.model.errors import MoorageError
from tests.support.builders import HIGH, WITHIN, cohort, job, local, nodes, team
from tests.support.lab import Lab

LEVELS = {
    "local queue": lambda policy: local("a", stop_policy=policy),
    "cluster queue": lambda policy: team("a", cohort="c", stop_policy=policy)[0],
    "cohort": lambda policy: cohort("c", stop_policy=policy),
}


@pytest.mark.parametrize("level", LEVELS.values(), ids=LEVELS)
def test_a_held_queue_lets_its_work_finish_and_starts_nothing(level):
    lab = Lab(nodes(3), *team("a", cohort="c"), *team("b"))
    lab.run(job("running"))
    lab.apply(level(StopPolicy.HOLD))
    lab.submit(job("new"), job("elsewhere", queue="b"))
    lab.restart()
    assert (lab.admitted(), lab.why("new")) == (["elsewhere", "running"], "HELD")
    lab.apply(level(StopPolicy.UNSPECIFIED))
    assert lab.admitted() == ["elsewhere", "new", "running"]


@pytest.mark.parametrize("level", LEVELS.values(), ids=LEVELS)
def test_a_drained_queue_stops_its_work_which_keeps_its_place(level):
    lab = Lab(nodes(1), *team("a", cohort="c"))
    lab.run(job("old"))
    lab.submit(job("young"))
    lab.apply(level(StopPolicy.DRAIN))
    assert (lab.state_of("old"), lab.status("old").stop.cause.name, lab.used("a")) == ("STOPPING", "DRAINED", 8)
    lab.obey()
    assert (lab.why("old"), lab.used("a"), lab.evictions()) == ("HELD", 0, {})
    lab.apply(level(StopPolicy.UNSPECIFIED))
    assert lab.admitted() == ["old"]


def test_draining_a_local_queue_leaves_its_sibling_alone():
    lab = Lab(nodes(2), *team("a"), local("other"))
    lab.run(job("mine"), job("theirs", queue="other"))
    lab.apply(local("a", stop_policy=StopPolicy.DRAIN))
    assert (lab.named("STOPPING"), lab.admitted()) == (["mine"], ["theirs"])


def test_a_held_queue_evicts_nobody():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN), local("other", stop_policy=StopPolicy.HOLD))
    lab.run(job("low"))
    lab.submit(job("high", queue="other", priority=HIGH))
    assert lab.admitted() == ["low"]


@pytest.mark.parametrize("policy", [StopPolicy.HOLD, StopPolicy.DRAIN])
def test_stopping_a_queue_gives_up_the_nodes_that_its_work_has_only_claimed(policy):
    lab = Lab(nodes(1), *team("a", preemption=WITHIN), local("other"))
    lab.run(job("low"))
    lab.submit(job("high", queue="other", priority=HIGH))
    lab.apply(local("other", stop_policy=policy))
    lab.see("STOPPED", "low")
    assert (lab.admitted(), lab.why("high")) == (["low"], "HELD")


def test_a_held_workload_is_passed_over_and_keeps_its_place():
    lab = Lab(nodes(1))
    lab.run(job("running"))
    lab.submit(job("first"), job("second"), job("third"))
    lab.hold("first")
    lab.finish("running")
    assert (lab.admitted(), lab.why("first")) == (["second"], "HELD")
    lab.release("first")
    assert lab.order_of_starts() == ["first", "third"]


def test_holding_running_work_stops_it_and_charges_it_until_its_pods_are_gone():
    lab = Lab(nodes(1))
    lab.run(job("one"))
    lab.hold("one")
    lab.wait(10)
    assert (lab.state_of("one"), lab.status("one").stop.cause.name) == ("STOPPING", "HELD")
    lab.see("STOPPED", "one")
    lab.wait(10)
    assert (lab.why("one"), lab.used("a"), lab.gpu_seconds("one")) == ("HELD", 0, 80)
    lab.release("one")
    assert (lab.admitted(), lab.status("one").attempt) == (["one"], 2)


def test_a_hold_outlasts_a_restart_and_a_repeated_submission():
    lab = Lab([])
    lab.submit(job("one"))
    lab.hold("one")
    lab.restart()
    lab.apply(nodes=nodes(1), workloads=(job("one"),))
    lab.submit(job("one", "1x4"))
    assert lab.why("one") == "HELD"


def test_a_workload_released_while_it_stops_starts_again_once_its_pods_are_gone():
    lab = Lab(nodes(2))
    lab.run(job("one"))
    lab.hold("one")
    lab.release("one")
    assert lab.state_of("one") == "STOPPING"
    lab.see("STOPPED", "one")
    assert lab.admitted() == ["one"]


def test_release_lifts_a_hold_that_came_with_the_workload_unless_its_source_keeps_it():
    lab = Lab(nodes(2))
    lab.submit(job("by-hand", held=True, source=""), job("mirrored", held=True))
    lab.release("by-hand")
    with pytest.raises(MoorageError) as refused:
        lab.release("mirrored")
    assert (lab.admitted(), lab.why("mirrored"), refused.value.reason) == (["by-hand"], "HELD", "OWNED_BY_SOURCE")


def test_holding_or_releasing_twice_is_harmless_and_release_does_not_disturb_running_work():
    lab = Lab(nodes(1))
    lab.run(job("running"))
    lab.submit(job("one"))
    for change in lab.hold, lab.hold, lab.release, lab.release:
        change("one")
    lab.release("running")
    assert (lab.state_of("running"), lab.order_of_starts()) == ("RUNNING", ["one"])


def test_a_hold_does_not_undo_a_cancellation():
    lab = Lab(nodes(1))
    lab.run(job("one"))
    lab.cancel("one")
    lab.hold("one")
    lab.see("STOPPED", "one")
    assert lab.state_of("one") == "CANCELLED"


@pytest.mark.parametrize(("uid", "reason"), [("nobody", "NOT_FOUND"), ("done", "INVALID_FIELD")])
def test_holding_or_releasing_an_unknown_or_finished_workload_is_refused(uid, reason):
    lab = Lab(nodes(1))
    lab.run(job("done"))
    lab.finish("done")
    for change in lab.hold, lab.release:
        with pytest.raises(MoorageError) as refused:
            change(uid)
        assert refused.value.reason == reason
