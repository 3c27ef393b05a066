import pytest

from moorage.model.admission import ApplyRequest, SubmitRequest
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from tests.support.builders import job, node, nodes, team
from tests.support.lab import START_MS, Lab


def test_nodes_are_free_when_the_pods_are_gone_not_when_they_were_told_to_go():
    lab = Lab(nodes(1))
    lab.run(job("old"))
    lab.submit(job("new"))
    lab.cancel("old")
    lab.wait(120)
    assert (lab.named("STOPPING"), lab.admitted()) == (["old"], [])
    lab.see("STOPPED", "old")
    assert (lab.named("CANCELLED"), lab.admitted(), lab.gpu_seconds("old")) == (["old"], ["new"], 960)


def test_a_workload_that_nothing_runs_is_cancelled_at_once():
    lab = Lab(nodes(1))
    lab.submit(job("one", source=""))
    lab.cancel("one")
    assert lab.events("one") == ["SUBMITTED", "ADMITTED", "CANCELLED"]


def test_a_repeated_or_late_observation_does_nothing():
    lab = Lab(nodes(1))
    lab.run(job("one"))
    lab.see("STOPPED", "one", attempt=1)
    lab.wait(60)
    assert lab.problems_of("SUCCEEDED", "one", attempt=1) == ["STALE_ATTEMPT"]
    assert (lab.admitted(), lab.status("one").attempt) == (["one"], 2)
    for _ in range(2):
        lab.wait(10)
        lab.finish("one")
    assert lab.gpu_seconds("one") == 80


def test_an_end_is_charged_at_the_time_it_happened():
    lab = Lab(nodes(1))
    lab.run(job("one"))
    lab.wait(100)
    lab.see("FAILED", "one", at_ms=START_MS + 30_000, estimated=True)
    [interval] = lab.stored.intervals.values()
    assert (lab.gpu_seconds("one"), interval.estimated) == (240, True)


def test_finished_ranks_give_their_nodes_and_quota_back():
    lab = Lab(nodes(3), *team("a", 24))
    lab.run(job("gang", "3x8"))
    lab.submit(job("next"))
    first = lab.nodes_of("gang")[0]
    lab.wait(100)
    for _ in range(2):
        lab.see("RANKS_FINISHED", "gang", ranks=(0,))
    lab.wait(100)
    assert (lab.nodes_of("next"), lab.gpu_seconds("gang")) == ([first], 2400 + 1600)


def test_a_resized_workload_keeps_its_old_charge_until_its_pods_are_gone():
    lab = Lab(nodes(3))
    lab.run(job("one", "1x8"))
    lab.submit(job("one", "3x8"))
    assert (lab.named("STOPPING"), lab.used("a")) == (["one"], 8)
    lab.see("STOPPED", "one")
    assert (lab.admitted(), lab.used("a")) == (["one"], 24)


def test_a_held_workload_stops_and_waits_until_it_is_released():
    lab = Lab(nodes(1))
    lab.run(job("one"))
    lab.submit(job("one", held=True))
    lab.see("STOPPED", "one")
    assert lab.why("one") == "HELD"
    lab.submit(job("one"))
    assert lab.admitted() == ["one"]


def test_a_restart_resumes_with_the_same_charges_and_order():
    lab = Lab(nodes(1))
    lab.run(job("running"))
    lab.submit(job("z-first"), job("a-second"))
    revision = lab.state.revision
    lab.restart()
    assert (lab.admitted(), lab.used("a")) == (["running"], 8)
    lab.finish("running")
    assert lab.admitted() == ["z-first"]
    assert lab.status("z-first").revision > revision


def test_a_retried_request_acts_once_even_across_a_restart():
    lab = Lab(nodes(1))
    request = SubmitRequest("r1", (replace(job("one"), uid=""),))
    first = lab.send(request)
    lab.restart()
    assert (lab.send(request), len(lab.state.workloads)) == (first, 1)
    with pytest.raises(MoorageError) as refused:
        lab.send(SubmitRequest("r1", (job("other"),)))
    assert refused.value.reason == "REQUEST_ID_REUSED"


def test_applying_the_same_manifest_twice_makes_one_workload():
    lab = Lab(nodes(1))
    spec = replace(job("one", source=""), uid="")
    assert lab.apply(workloads=(spec,)).uids == lab.apply(workloads=(spec,)).uids


def test_one_bad_workload_in_a_batch_does_not_stop_the_others():
    lab = Lab(nodes(1))
    bad, typo, good = lab.send(
        SubmitRequest(workloads=(job("bad", "1x-8"), job("typo", required="rack"), job("good")))
    ).submissions
    assert (bad.problem.field, typo.problem.field) == ("pod_sets[0].requests[nvidia.com/gpu]", "pod_sets[0].topology")
    assert (good.uid, list(lab.state.workloads)) == ("good", ["good"])


def test_an_apply_with_one_bad_part_changes_nothing():
    lab = Lab(nodes(1))
    before = lab.stored.record()
    with pytest.raises(MoorageError, match="unknown topology level"):
        lab.send(ApplyRequest("r1", nodes=(node("n2"),), workloads=(job("good"), job("typo", required="rack"))))
    assert lab.stored.record() == before


def test_a_token_keeps_the_pods_of_different_workloads_on_different_nodes():
    def replica(name, token):
        spec = job(name, "1x1")
        return replace(spec, pod_sets=(replace(spec.pod_sets[0], host_ports=(f"Token/{token}",)),))

    lab = Lab(nodes(2))
    lab.submit(*(replica(f"web{number}", "web") for number in range(3)), replica("other", "web.v2"))
    assert lab.admitted() == ["other", "web0", "web1"]
    assert lab.nodes_of("web0") != lab.nodes_of("web1")
