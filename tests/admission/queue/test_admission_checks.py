"""Outside admission checks answer through a cluster. One that nothing can answer holds the work that it covers."""

import pytest

from moorage.model.config import AdmissionCheck, CheckRule, Provisioner
from moorage.model.value import replace
from moorage.model.workload import KUBERNETES, StopCause
from tests.support.builders import flavor, group, job, node, nodes, settings, team
from tests.support.lab import Lab

OUTSIDE = AdmissionCheck("approval", controller="example.com/approver")


@pytest.mark.parametrize("size", ["1x8", "1x0"])
@pytest.mark.parametrize(
    ("name", "says"), [("approval", '"example.com/approver"'), ("aproval", 'Did you mean "approval"?')]
)
def test_work_waits_with_the_check_named_until_the_queue_drops_it(name, says, size):
    lab = Lab(nodes(1), OUTSIDE, *team("a", checks=(CheckRule(name),)))
    lab.submit(job("w", size))
    lab.restart()
    wait = lab.status("w").wait
    assert (lab.why("w"), wait.object.name, lab.used("a")) == ("MISCONFIGURED", name, 0)
    assert f'"{name}"' in wait.message
    assert says in wait.message
    lab.apply(*team("a"))
    assert lab.admitted() == ["w"]


def two_flavors(*rules, config=()):
    fleet = [node(name, labels={"pool": name}) for name in ("guarded", "open")]
    queues = team("a", groups=[group(guarded=8, open=8)], checks=rules)
    return Lab(fleet, flavor("guarded"), flavor("open"), OUTSIDE, *config, *queues)


@pytest.mark.parametrize("written", ["guarded", "gaurded"])
def test_a_check_closes_only_its_own_flavor_even_if_that_is_misspelt(written):
    lab = two_flavors(CheckRule("approval", (written,)))
    lab.submit(job("anywhere"), job("picky", select={"pool": "guarded"}))
    assert (lab.admitted(), lab.status("anywhere").assignments[0].nodes) == (["anywhere"], ("open",))
    assert '"approval"' in lab.status("picky").wait.message


def test_a_provisioning_check_does_not_stand_in_for_the_checks_after_it():
    config = [each for name in "xy" for each in (AdmissionCheck(name, name), Provisioner(name, f"{name}.example.com"))]
    for second in ("approval", "y"):
        lab = two_flavors(CheckRule("x"), CheckRule(second, ("guarded", "open")), config=config)
        lab.submit(job("w"))
        assert (lab.why("w"), f'"{second}"' in lab.status("w").wait.message) == ("MISCONFIGURED", True)


def test_a_new_check_stops_nothing_that_runs():
    lab = Lab(nodes(1))
    lab.run(job("w"))
    lab.apply(OUTSIDE, *team("a", checks=(CheckRule("approval"),)))
    assert lab.state_of("w") == "RUNNING"


def checked():
    lab = Lab(nodes(1), replace(OUTSIDE, active=True), *team("a", checks=(CheckRule("approval"),)))
    lab.submit(job("w", source=KUBERNETES))
    return lab


def test_work_from_a_cluster_is_admitted_with_its_checks_named_and_other_work_waits():
    lab = checked()
    lab.submit(job("other", "1x0"))
    lab.restart()
    assert (lab.state_of("w"), lab.status("w").checks, lab.why("other")) == ("ADMITTED", ("approval",), "MISCONFIGURED")


def test_a_retry_frees_the_nodes_for_as_long_as_the_check_asks_however_often():
    lab = checked()
    for attempt in range(1, 10):
        assert (lab.state_of("w"), lab.status("w").attempt) == ("ADMITTED", attempt)
        lab.see("CHECK_RETRY", "w", period_ms=60_000)
        lab.see("STOPPED", "w")
        lab.wait(59)
        assert (lab.status("w").stop.cause, lab.free_gpus()) == (StopCause.CHECK_FAILED, 8)
        lab.wait(1)


def test_a_rejection_holds_the_work_with_its_message_until_it_is_released():
    lab = checked()
    lab.see("CHECK_REJECTED", "w", message="No budget code.")
    lab.see("STOPPED", "w")
    lab.wait(86_400)
    assert (lab.why("w"), "No budget code." in lab.status("w").wait.message) == ("HELD", True)
    lab.release("w")
    assert lab.admitted() == ["w"]


def test_a_check_that_takes_days_is_no_failed_start_even_under_a_timeout_that_was_set():
    lab = checked()
    lab.apply(settings(start_timeout_ms=300_000))
    for _ in range(20):
        lab.wait(60)
        lab.see("STARTING", "w")
    assert (lab.state_of("w"), lab.status("w").attempt) == ("ADMITTED", 1)
