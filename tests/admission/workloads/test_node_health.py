"""Pods that fail on a node steer their retries away, and a node that keeps failing them is quarantined."""

import pytest

from moorage.model.access import Caller, Role
from moorage.model.admission import ApplyRequest, Observation, ObservationKind
from moorage.model.errors import MoorageError
from moorage.model.overview import GetFleetRequest
from moorage.store.authorization import Signed
from moorage_admission.core.queries.fleet_map import FleetMap
from moorage_admission.core.queries.views import node_view
from tests.support.booking_builders import booked_nodes, booking, using
from tests.support.builders import HIGH, WITHIN, job, jobs, node, nodes, team
from tests.support.lab import Lab


def fail(lab, uid, kind="POD_REJECTED", rank=0, independent=False):
    """Does what the adapter does: reports the failure, and then the rank as lost if its node is to be avoided."""
    lab.wait(1)
    name = lab.nodes_of(uid)[rank]
    lab.see(kind, uid, nodes=(name,), at_ms=lab.now_ms, message="It broke.")
    if lab.state_of(uid) != "STOPPING" and name in avoided(lab, uid):
        lab.see("RANKS_LOST", uid, ranks=(rank,), independent=independent)
    if lab.state_of(uid) == "STOPPING":
        lab.see("STOPPED", uid)
    return name


def crash_for_good(lab, uid):
    lab.wait(1)
    lab.see("POD_FAILED", uid, nodes=tuple(lab.nodes_of(uid)), at_ms=lab.now_ms, message="It exited with code 1.")
    lab.see("FAILED", uid)


def avoided(lab, uid):
    return [each.node for each in lab.status(uid).failed_nodes if each.avoid_until_ms]


def quarantined(lab):
    return sorted(lab.state.health.quarantined)


def node_events(lab, name):
    return [each.event for each in lab.stored.history if each.subject == f"nodes/{name}"]


def with_one_idle_node(count=4, *config):
    """Returns the lab and that node. Another person's small runs keep whole-node jobs off the others."""
    lab = Lab(nodes(count), *config)
    lab.run(*jobs(count - 1, size="1x7", prefix="busy", submitter="bo"))
    [idle] = set(lab.state.fleet.nodes) - {name for uid in lab.admitted() for name in lab.nodes_of(uid)}
    return lab, idle


def pods_spent_on(lab, name, failure):
    for spent in range(20):
        there = [uid for uid in lab.admitted() if name in lab.nodes_of(uid)]
        if not there:
            return spent
        failure(lab, there[0])
    raise AssertionError("the node is never given up")


def in_quarantine():
    lab, bad = with_one_idle_node()
    lab.submit(*jobs(3))
    assert pods_spent_on(lab, bad, fail) == 3
    return lab, bad


@pytest.mark.parametrize("kind", ["POD_REJECTED", "POD_FAILED"])
def test_a_retry_goes_to_another_node_in_the_same_attempt(kind):
    lab = Lab(nodes(3))
    lab.run(job("gang", "2x8"))
    kept, bad = lab.nodes_of("gang")[0], fail(lab, "gang", kind, rank=1)
    status = lab.status("gang")
    assert (status.state.name, status.attempt, status.failures) == ("RUNNING", 1, 0)
    assert lab.nodes_of("gang") == [kept, *{"n1", "n2", "n3"} - {kept, bad}]


def test_new_work_prefers_a_node_that_has_rejected_nothing():
    lab = Lab(nodes(4))
    lab.submit(job("first"))
    bad = fail(lab, "first")
    lab.submit(*jobs(2))
    assert bad not in lab.nodes_of("a1") + lab.nodes_of("a2")


@pytest.mark.parametrize("idle_gpus", [0, 8])
def test_a_gang_whose_rank_crashes_with_nowhere_else_to_go_stays_where_it_is(idle_gpus):
    lab = Lab(nodes(2))
    lab.run(job("gang", "2x8"))
    lab.apply(nodes=nodes(idle_gpus, "small", gpus=1))
    lab.submit(job("next"))
    before = lab.nodes_of("gang")
    fail(lab, "gang", "POD_FAILED")
    assert (lab.admitted(), lab.nodes_of("gang"), avoided(lab, "gang")) == (["gang"], before, [])


def test_a_rejected_job_with_nowhere_else_to_go_waits_by_name_and_tries_again_ever_later():
    lab = Lab(nodes(1))
    lab.submit(job("one"))
    for pause_s in (60, 600, 3_600):
        fail(lab, "one")
        lab.restart()
        lab.wait(pause_s - 1)
        assert (lab.why("one"), lab.status("one").failures) == ("BACKING_OFF", 0)
        assert "keeps off n1" in lab.status("one").wait.message
        lab.wait(1)
        assert lab.admitted() == ["one"]
    fail(lab, "one")
    lab.release("one")
    assert lab.admitted() == ["one"]


def test_nobody_is_evicted_from_a_node_that_the_preemptor_keeps_off():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.submit(job("high", priority=HIGH))
    fail(lab, "high")
    lab.run(job("low"))
    lab.wait(50)
    assert lab.victims() == []


def test_a_second_crash_on_one_node_makes_a_job_wait_for_another():
    lab, bad = with_one_idle_node()
    lab.run(job("one"))
    assert pods_spent_on(lab, bad, lambda lab, uid: fail(lab, uid, "POD_FAILED")) == 2
    lab.finish("busy1")
    assert (lab.state_of("one"), quarantined(lab)) == ("ADMITTED", [])
    assert lab.nodes_of("one") != [bad]


def test_a_job_that_only_one_node_can_run_crashes_there_in_peace():
    lab = Lab([node("big"), node("small", gpus=4)])
    lab.run(job("one"))
    for _ in range(6):
        fail(lab, "one", "POD_FAILED")
    assert (lab.state_of("one"), lab.status("one").attempt, quarantined(lab)) == ("RUNNING", 1, [])


def test_a_node_that_rejects_every_pod_costs_three_and_no_job():
    lab, bad = with_one_idle_node()
    lab.submit(*jobs(8))
    assert (pods_spent_on(lab, bad, fail), quarantined(lab)) == (3, [bad])
    assert node_events(lab, bad) == ["POD_REJECTED"] * 3 + ["QUARANTINED"]
    lab.restart()
    lab.wait(1_700)
    assert (lab.named("PENDING"), quarantined(lab)) == ([f"a{n}" for n in range(1, 9)], [bad])
    assert "3 pods of 3 workloads" in node_view(lab.state, bad).health.quarantine
    domain = FleetMap(lab.state, GetFleetRequest()).draw(0)[0].domain
    assert (domain.quarantined_nodes, domain.gpus.quarantined, domain.gpus.available) == (1, 8, 24)


def test_crashes_of_several_peoples_work_quarantine_their_node():
    lab, bad = with_one_idle_node()
    lab.submit(*(job(f"j{n}", submitter=name) for n, name in enumerate(["ana", "cy", "ana", "di"])))
    assert (pods_spent_on(lab, bad, crash_for_good), quarantined(lab)) == (3, [bad])


def test_a_node_that_crashes_the_part_of_a_sweep_that_it_gets_is_quarantined():
    lab = Lab(nodes(4))
    lab.submit(*jobs(12, submitter="ana"))
    lab.see("STARTED", *lab.admitted())
    assert (pods_spent_on(lab, "n1", crash_for_good), quarantined(lab)) == (3, ["n1"])


def test_a_person_who_tries_a_broken_program_again_and_again_closes_the_node_to_nobody_else():
    lab, idle = with_one_idle_node()
    lab.submit(*jobs(8, submitter="ana"))
    assert (pods_spent_on(lab, idle, crash_for_good), quarantined(lab)) == (3, [])
    lab.restart()
    assert f"keeps off {idle}" in lab.status("a4").wait.message
    lab.run(job("other", submitter="cy"))
    lab.cancel("other")
    lab.obey()
    lab.wait(600)
    assert lab.nodes_of("a4") == [idle]


def test_a_promise_is_kept_on_a_node_that_has_since_been_closed_to_its_submitter():
    lab = Lab(nodes(2))
    lab.run(job("blocker", submitter="bo", max_exec_ms=300_000))
    lab.submit(job("promised", "2x8", submitter="ana"))
    lab.submit(*jobs(3, submitter="ana", max_exec_ms=10_000, priority=-1))
    promised_at_ms = lab.status("promised").reservation.promised_at_ms
    [idle] = set(lab.state.fleet.nodes) - set(lab.nodes_of("blocker"))
    assert pods_spent_on(lab, idle, crash_for_good) == 3
    lab.wait(300)
    lab.obey()
    assert 0 < lab.status("promised").admitted_at_ms <= promised_at_ms


def test_one_submitters_crashes_do_not_end_the_promise_that_another_was_given():
    lab = Lab(nodes(2))
    lab.run(job("fine", submitter="eve", max_exec_ms=10_000, priority=-1))
    lab.submit(job("promised", "2x8", submitter="ana"))
    lab.submit(*jobs(3, submitter="eve", max_exec_ms=5_000, priority=-1))
    promise = lab.status("promised").reservation
    [idle] = set(lab.state.fleet.nodes) - set(lab.nodes_of("fine"))
    assert (pods_spent_on(lab, idle, crash_for_good), quarantined(lab)) == (3, [])
    assert lab.status("promised").reservation.promised_at_ms == promise.promised_at_ms > 0


def quarantined_by_one_submitter_long_before_a_promise():
    lab = Lab(nodes(2))
    lab.run(job("fine", submitter="eve", max_exec_ms=7_200_000, priority=-1))
    lab.submit(job("promised", "2x8", submitter="ana"))
    lab.submit(*jobs(3, submitter="eve", max_exec_ms=5_000, priority=-1))
    promise = lab.status("promised").reservation
    [idle] = set(lab.state.fleet.nodes) - set(lab.nodes_of("fine"))
    assert (pods_spent_on(lab, idle, crash_for_good), quarantined(lab)) == (3, [idle])
    return lab, idle, promise.promised_at_ms


def test_a_distant_promise_neither_prevents_a_quarantine_nor_is_ended_by_it():
    lab, _, promised_at_ms = quarantined_by_one_submitter_long_before_a_promise()
    lab.restart()
    assert lab.status("promised").reservation.promised_at_ms == promised_at_ms
    lab.wait(7_200)
    lab.obey()
    assert 0 < lab.status("promised").admitted_at_ms <= promised_at_ms


def test_a_promise_does_not_count_on_a_quarantined_node_that_goes_down():
    lab, idle, _ = quarantined_by_one_submitter_long_before_a_promise()
    lab.apply(nodes=[node(idle, not_ready=True)])
    assert lab.status("promised").reservation is None


@pytest.mark.parametrize(("start_s", "is_own", "is_taken"), [(600, False, False), (7200, False, True), (0, True, True)])
def test_one_submitters_crashes_take_no_node_from_a_booking_unless_they_are_its_own(start_s, is_own, is_taken):
    lab = Lab(nodes(2))
    lab.run(job("fine", submitter="eve"))
    lab.apply(booking(1, start_s, queue="ClusterQueue/a"))
    [booked] = booked_nodes(lab)
    lab.submit(*(using(each) if is_own else each for each in jobs(3, submitter="eve")))
    assert pods_spent_on(lab, booked, crash_for_good) == 3
    assert (quarantined(lab) == [booked], booked not in booked_nodes(lab)) == (is_taken, is_taken)


def test_broken_nodes_do_not_excuse_each_other():
    lab = Lab(nodes(20))
    lab.submit(*jobs(60, submitter="ana"))
    lab.obey()
    crash_for_good(lab, next(uid for uid in lab.admitted() if lab.nodes_of(uid) == ["n9"]))
    assert [pods_spent_on(lab, name, crash_for_good) for name in ("n1", "n2")] == [3, 3]
    assert quarantined(lab) == ["n1", "n2"]


def test_crashing_on_purpose_does_not_keep_a_preemptor_off_ones_node():
    lab = Lab(nodes(2), *team("a", preemption=WITHIN))
    lab.run(job("mine", "1x7", submitter="eve"), job("firm", submitter="bo", priority=HIGH))
    for number, name in enumerate(["eve", "eves-robot", "eves-other-robot"]):
        lab.run(job(f"crash{number}", "1x1", submitter=name))
        crash_for_good(lab, f"crash{number}")
    lab.submit(job("urgent", submitter="bo", priority=HIGH))
    assert lab.victims() == ["mine"]


def test_a_gang_with_no_spare_waits_out_one_rejection_and_not_two():
    lab = Lab(nodes(2))
    lab.run(job("gang", "2x8"))
    before = lab.nodes_of("gang")
    fail(lab, "gang")
    lab.wait(120)
    assert (lab.state_of("gang"), lab.nodes_of("gang")) == ("RUNNING", before)
    fail(lab, "gang")
    assert lab.status("gang").stop.cause.name == "NODE_LOST"


def test_a_broken_sweep_quarantines_nothing():
    lab = Lab(nodes(4))
    lab.submit(*jobs(40, submitter="ana"))
    while running := lab.admitted():
        lab.see("STARTED", *running)
        for uid in running:
            crash_for_good(lab, uid)
    assert not any(each.event == "QUARANTINED" for each in lab.stored.history)


@pytest.mark.parametrize("kind", ["POD_REJECTED", "POD_FAILED"])
def test_one_broken_job_quarantines_nothing(kind):
    lab = Lab(nodes(4))
    lab.submit(job("broken"))
    for _ in range(12):
        while lab.state_of("broken") == "PENDING":
            lab.wait(60)
        fail(lab, "broken", kind)
    assert not any(each.event == "QUARANTINED" for each in lab.stored.history)


def test_a_pod_that_every_node_rejects_is_held_in_the_end():
    lab = Lab(nodes(30))
    lab.submit(job("broken"))
    for _ in range(100):
        if lab.state_of("broken") == "PENDING":
            lab.wait(1_000)
        if lab.state_of("broken") == "ADMITTED":
            fail(lab, "broken")
    assert lab.why("broken") == "HELD"
    assert "nodes have rejected its pods" in lab.status("broken").wait.message


def test_a_quarantine_ends_when_the_work_that_caused_it_crashes_elsewhere_too():
    lab, idle = with_one_idle_node()
    lab.run(job("first", submitter="ana"))
    lab.submit(job("second", submitter="cy"))
    fail(lab, "first", "POD_FAILED")
    fail(lab, "first", "POD_FAILED")
    crash_for_good(lab, "second")
    assert quarantined(lab) == [idle]
    lab.finish("busy1")
    crash_for_good(lab, "first")
    assert (quarantined(lab), node_events(lab, idle)[-1]) == ([], "UNQUARANTINED")


def test_a_success_between_crashes_clears_the_node():
    lab, idle = with_one_idle_node()
    for number in range(9):
        lab.run(job(f"j{number}", submitter=f"person{number}"))
        (lab.finish if number % 3 == 2 else lambda uid: crash_for_good(lab, uid))(f"j{number}")
    assert (quarantined(lab), node_view(lab.state, idle).health) == ([], None)


def test_failures_stop_counting_after_an_hour():
    lab, idle = with_one_idle_node()
    for number in range(4):
        lab.run(job(f"j{number}", submitter=f"person{number}"))
        crash_for_good(lab, f"j{number}")
        lab.wait(1_900)
    assert (quarantined(lab), len(node_view(lab.state, idle).health.failures)) == ([], 1)


@pytest.mark.parametrize(("fleet", "most"), [(1, 0), (4, 1), (30, 3)])
def test_at_most_a_tenth_of_the_fleet_is_quarantined(fleet, most):
    lab = Lab(nodes(fleet), audit=False)
    lab.submit(*jobs(8 * fleet, size="1x1"))
    for uid in lab.admitted():
        lab.see("POD_REJECTED", uid, nodes=tuple(lab.nodes_of(uid)))
    assert len(quarantined(lab)) == most


def test_a_quarantine_stops_no_pod_and_sends_a_tenants_next_pod_elsewhere():
    lab = Lab(nodes(1))
    lab.run(job("tenant", "1x2"))
    lab.submit(*jobs(3, size="1x2"))
    lab.apply(nodes=[node("spare", gpus=2)])
    for uid in ("a1", "a2", "a3"):
        lab.see("POD_REJECTED", uid, nodes=("n1",))
    assert (quarantined(lab), lab.state_of("tenant"), avoided(lab, "tenant")) == (["n1"], "RUNNING", ["n1"])
    lab.see("RANKS_LOST", "tenant", ranks=(0,))
    assert lab.nodes_of("tenant") == ["spare"]


def test_a_quarantine_ends_by_itself_and_one_more_rejection_begins_a_longer_one():
    lab, bad = in_quarantine()
    for length_s in (1_800, 3_600):
        lab.wait(length_s - 1)
        assert quarantined(lab) == [bad]
        lab.wait(1)
        assert (pods_spent_on(lab, bad, fail), quarantined(lab)) == (1, [bad])


def test_an_operator_can_end_a_quarantine_and_nobody_else():
    lab, bad = in_quarantine()
    request = ApplyRequest(unquarantined_nodes=(bad,))
    with pytest.raises(MoorageError, match="may not"):
        lab.send(Signed(Caller("ana", Role.MANAGER), request))
    with pytest.raises(MoorageError, match="no node"):
        lab.apply(unquarantined_nodes=(bad, "misspelt"))
    assert quarantined(lab) == [bad]
    lab.send(Signed(Caller("root", Role.ADMIN), request))
    assert (lab.nodes_of("a1"), node_view(lab.state, bad).health) == ([bad], None)
    assert any("quarantine by root" in each.message for each in lab.stored.history)


def test_a_dry_run_knows_of_a_quarantine():
    lab, bad = in_quarantine()
    assert not any(each.starts for each in lab.dry_run(workloads=(job("new"),)))
    assert [each.uid for each in lab.dry_run(unquarantined_nodes=(bad,)) if each.starts] == ["a1"]


def test_a_node_that_is_replaced_starts_afresh():
    lab, bad = in_quarantine()
    lab.apply(removed_nodes=(bad,))
    lab.restart()
    lab.apply(nodes=[node(bad)])
    lab.wait(60)
    assert (quarantined(lab), lab.nodes_of("a1")) == ([], [bad])


def test_a_failure_that_is_reported_again_counts_once():
    lab = Lab(nodes(2))
    lab.submit(job("one"))
    for _ in range(3):
        lab.see("POD_REJECTED", "one", nodes=("n1",), at_ms=lab.now_ms)
        lab.restart()
    assert node_events(lab, "n1") == ["POD_REJECTED"]


def test_the_adapter_hears_of_a_quarantine_that_its_news_has_caused():
    lab = Lab(())
    lab.sync(nodes=(node("n1"), node("n2", gpus=0)), workloads=tuple(jobs(3, size="1x1")), complete=True)
    news = tuple(Observation(uid, kind=ObservationKind.POD_REJECTED, nodes=("n1",)) for uid in lab.admitted())
    assert list(lab.sync(observations=news).quarantined) == ["n1"]


def test_independent_tasks_run_on_without_a_lost_rank_until_the_last_is_lost():
    lab = Lab(nodes(2))
    lab.run(job("tasks", "2x8"))
    first, second = lab.nodes_of("tasks")
    lab.apply(nodes=[node(first, cordoned=True)])
    lab.see("RANKS_LOST", "tasks", ranks=(0,), independent=True)
    lab.wait(7_200)
    assert (lab.state_of("tasks"), lab.nodes_of("tasks")) == ("RUNNING", ["", second])
    lab.apply(nodes=[node(first)])
    assert lab.nodes_of("tasks") == [first, second]
    lab.apply(nodes=nodes(2, cordoned=True))
    lab.see("RANKS_LOST", "tasks", ranks=(0, 1), independent=True)
    assert lab.status("tasks").stop.cause.name == "NODE_DRAINED"
