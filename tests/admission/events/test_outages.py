"""Time that passes, or goes back, while admission cannot hear."""

import pytest

from moorage_admission.core.scheduler import Link
from tests.support.builders import job, nodes, settings, team
from tests.support.lab import Lab


def restart(lab):
    lab.down_for(600)


def freeze(lab):
    lab.now_ms += 600_000
    lab.step()


def lose_ledger(lab):
    lab.send(Link.LEDGER_DOWN)
    lab.wait(600)
    lab.send(Link.LEDGER_UP)


@pytest.mark.parametrize("outage", [restart, freeze, lose_ledger])
def test_a_gang_that_started_during_an_outage_has_time_to_say_so_and_one_that_did_not_is_stopped(outage):
    lab = Lab(nodes(2), *team("a"), settings(start_timeout_ms=60_000))
    lab.submit(job("started"), job("stuck"))
    lab.wait(1)
    outage(lab)
    lab.wait(29)
    lab.see("STARTED", "started")
    assert lab.named("STOPPING") == []
    lab.wait(1)
    assert (lab.named("RUNNING"), lab.named("STOPPING")) == (["started"], ["stuck"])


def test_a_stream_that_keeps_breaking_puts_a_deadline_off_by_no_more_than_it_was_broken():
    lab, view = Lab([]), {"nodes": tuple(nodes(1)), "workloads": (job("stuck"),), "complete": True}
    lab.sync(*team("b"), settings(start_timeout_ms=60_000), **view)
    for _ in range(6):
        lab.wait(8)
        lab.send(Link.ADAPTER_RESET)
        lab.wait(2)
        lab.sync(*team("b"), settings(start_timeout_ms=60_000), **view)
    lab.wait(1)
    assert lab.named("STOPPING") == []
    lab.wait(1)
    assert lab.named("STOPPING") == ["stuck"]


def test_a_leader_whose_clock_is_behind_charges_no_second_again():
    lab = Lab(nodes(1), *team("a"))
    lab.run(job("first"))
    lab.wait(1_000)
    lab.finish("first")
    ended_at_ms = lab.now_ms
    lab.down_for(-600)
    lab.run(job("second"))
    assert lab.status("second").usage[0].start_at_ms == ended_at_ms


def test_a_restart_recovers_from_a_clock_that_was_far_ahead():
    lab = Lab(nodes(1), *team("a"))
    lab.wait(10**7)
    lab.run(job("first"))
    lab.down_for(-(10**7))
    assert lab.state.now_ms == lab.now_ms
