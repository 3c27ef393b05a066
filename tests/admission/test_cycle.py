import pytest

from moorage.model.admission import ApplyRequest, CancelRequest, ReportRequest, SubmitRequest, WorkloadRef
from moorage.model.admission import Observation as Seen
from moorage.model.admission import ObservationKind as Kind
from moorage.model.fleet import GPU, HOSTNAME, SUBBLOCK, PodSet, Ranks, Slice, Taint, TopologyRequest
from moorage.model.placement import Answer, GangRequest, Plan, ProposeResponse
from moorage_admission.core.plan_checks.plan_check import violation_in
from moorage_admission.core.scheduler import Link
from tests.support.builders import job, node, nodes, team
from tests.support.lab import Lab


def test_a_plan_for_a_node_that_was_cordoned_meanwhile_is_made_again():
    lab = Lab(nodes(2))
    lab.step(SubmitRequest(workloads=(job("one"),)))
    lab.step(ApplyRequest(nodes=(node("n1", cordoned=True),)))
    lab.settle()
    assert lab.nodes_of("one") == ["n2"]


def test_a_plan_for_a_workload_that_was_cancelled_meanwhile_is_dropped():
    lab = Lab(nodes(1))
    lab.step(SubmitRequest(workloads=(job("one"), job("two"))))
    lab.send(CancelRequest(workload=WorkloadRef("one")))
    assert lab.admitted() == ["two"]


def test_a_refusal_that_a_finish_has_overtaken_does_not_strand_the_workload():
    lab = Lab(nodes(1))
    lab.run(job("old"))
    lab.step(SubmitRequest(workloads=(job("new"),)))
    lab.finish("old")
    assert lab.admitted() == ["new"]


def test_a_gang_that_is_refused_after_every_finish_does_not_starve_those_behind_it():
    lab = Lab([node("n1", gpus=7), node("n2", unmanaged={GPU: 1}), node("n3", gpus=7)])
    lab.run(*(job(f"churn{i}", "1x1") for i in range(6)))
    lab.step(SubmitRequest(workloads=(job("whole", "1x8"), job("small", "1x2"))))
    for i in range(6):
        lab.step(ReportRequest(observations=(Seen(f"churn{i}", kind=Kind.SUCCEEDED),)), lab.answers.pop())
    assert lab.admitted() == ["small"]


def test_a_wrong_plan_is_never_committed_and_is_tried_again_later():
    lab = Lab(nodes(2))
    lab.step(SubmitRequest(workloads=(job("one", "2x8"),)))
    lab.answers = [ProposeResponse(answers=(Answer(Plan((Ranks(("n1", "n1")),))),))]
    lab.settle()
    assert "n1 has too little nvidia.com/gpu free" in lab.status("one").wait.message
    lab.wait(30)
    assert lab.admitted() == ["one"]


def test_nothing_is_admitted_while_placement_is_away():
    lab = Lab(nodes(1))
    lab.send(Link.PLACEMENT_DOWN)
    lab.submit(job("one"))
    assert lab.why("one") == "STALLED"


def test_workloads_of_one_shape_share_one_refusal_across_queues():
    lab = Lab(nodes(1), *team("a"), *team("b"))
    lab.run(job("running"))
    before = lab.placements
    lab.submit(*(job(f"w{i}", queue="ab"[i % 2]) for i in range(200)))
    assert (lab.placements - before, lab.why("w198"), lab.why("w199")) == (1, "FULL_NOW", "FULL_NOW")


@pytest.mark.parametrize(
    ("fields", "names", "flaw"),
    [
        ({}, "n1", "every pod"),
        ({}, "n1 gone", "no node"),
        ({}, "n1 cordoned", "no new pods"),
        ({}, "n1 tainted", "tolerate"),
        ({}, "n1 full", "too little pods"),
        ({"node_selector": {HOSTNAME: "n1"}}, "n1 far", "do not select"),
        ({"requests": {GPU: 5}}, "n1 n1", "too little nvidia.com/gpu"),
        ({"one_per": (HOSTNAME,)}, "n1 n1", "share a value"),
        ({"host_ports": ("TCP/80",)}, "n1 n1", "host port"),
        ({"topology": TopologyRequest(SUBBLOCK)}, "n1 far", "must share"),
        ({"topology": TopologyRequest(slices=(Slice(SUBBLOCK, 2),))}, "n1 far", "must share"),
    ],
)
def test_the_check_finds_each_broken_rule(fields, names, flaw):
    lab = Lab(
        [
            node("n1"),
            node("far", block="b2"),
            node("cordoned", cordoned=True),
            node("tainted", taints=(Taint("x", effect="NoSchedule"),)),
            node("full", unmanaged={"pods": 110}),
        ]
    )
    gang = GangRequest((PodSet(count=2, **fields),), tuple(node("n1").labels))
    assert flaw in violation_in(Plan((Ranks(tuple(names.split())),)), gang, lab.state.fleet)
