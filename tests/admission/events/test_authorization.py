"""What members and managers may change, and which namespaces may use a queue."""

import pytest

from moorage.model.access import Caller, Role
from moorage.model.admission import (
    ApplyRequest,
    CancelRequest,
    HoldRequest,
    Observation,
    ObservationKind,
    ReleaseRequest,
    ReportRequest,
    SubmitRequest,
    WorkloadRef,
)
from moorage.model.config import Budget, BudgetChange, Config, Drain, Queue, Route, RouteRule, ref_of
from moorage.model.errors import MoorageError
from moorage.model.fleet import Requirement, Selector
from moorage.model.value import replace
from moorage.store.authorization import Signed
from tests.support.budget_builders import budgeted, fleet
from tests.support.builders import job, nodes, settings, team
from tests.support.lab import Lab

ADA, BOB = Caller("ada", Role.MEMBER, ("cv",)), Caller("bob", Role.MEMBER)
MAY = Caller("may", Role.MANAGER)


@pytest.fixture
def lab():
    vision = replace(budgeted("vision", percent=40), members=("group:cv",), managers=("may",))
    speech = replace(budgeted("speech", percent=60), members=("bob",))
    below = [budgeted("detect", 1, parent="vision"), budgeted("track", 1, parent="vision")]
    routes = [Route(name, (RouteRule(queues=("Queue/detect", f"Queue/{name}")),)) for name in ("track", "speech")]
    return Lab(nodes(4), fleet(), vision, speech, *below, *routes)


def work(name="w", queue="Queue/detect", **fields):
    return job(name, queue=queue, **{"source": ""} | fields)


def submits(lab, caller, *specs, **fields):
    return lab.send(Signed(caller, SubmitRequest(workloads=specs, **fields)))


def refused(lab, caller, request):
    before = lab.state.revision, list(lab.state.catalog.objects())
    with pytest.raises(MoorageError) as caught:
        lab.send(Signed(caller, request))
    assert (caught.value.reason, lab.state.revision, list(lab.state.catalog.objects())) == ("FORBIDDEN", *before)
    return caught.value.message


def budget(queue, **amount):
    return ApplyRequest(config=Config.of([BudgetChange(f"Queue/{queue}", Budget(**amount), by="somebody else")]))


def test_a_member_submits_at_or_below_their_queue_in_their_own_name_and_at_the_end_of_the_line(lab):
    submits(lab, ADA, work(submitter="bob", created_at_ms=1), work("routed", "", route="track"))
    spec = lab.state.workloads["w"].spec
    assert (spec.submitter, spec.created_at_ms, lab.admitted()) == ("ada", lab.now_ms, ["routed", "w"])


@pytest.mark.parametrize("request_type", [SubmitRequest, ApplyRequest])
@pytest.mark.parametrize(
    "spec",
    [
        work(queue="Queue/speech"),
        work(queue="Queue/lab"),
        work(queue="Queue/not-yet"),
        work(queue="", route="speech"),
        work(queue="", route="not-yet"),
        work(source="mine"),
        work(disruption_budgets={"never": 1}),
    ],
)
def test_a_member_cannot_reach_another_queue_or_make_work_that_cannot_be_evicted(lab, request_type, spec):
    assert "may not" in refused(lab, ADA, request_type(workloads=(work("fine"), spec)))


def test_a_name_is_not_a_group(lab):
    for caller in (Caller("group:cv", Role.MEMBER), Caller("cv", Role.MEMBER), Caller("eve", Role.MEMBER, ("bob",))):
        for queue in ("Queue/detect", "Queue/speech"):
            assert "may not submit" in refused(lab, caller, SubmitRequest(workloads=(work(queue=queue),)))


@pytest.mark.parametrize("uid", ["w", ""])
def test_a_member_cannot_take_over_anothers_workload_by_its_uid_or_name(lab, uid):
    submits(lab, ADA, work())
    assert "somebody else's" in refused(
        lab, BOB, SubmitRequest(workloads=(replace(work("w", "Queue/speech"), uid=uid),))
    )


@pytest.mark.parametrize("control", [CancelRequest, HoldRequest, ReleaseRequest])
def test_work_is_controlled_by_its_submitter_and_its_queues_managers_alone(lab, control):
    submits(lab, ADA, work(), work("second"))
    submits(lab, BOB, work("bobs", "Queue/speech"))
    for caller, uid in ((BOB, "w"), (MAY, "bobs"), (replace(MAY, role=Role.MEMBER), "w")):
        assert "may not change" in refused(lab, caller, control(workload=WorkloadRef(uid)))
    for caller, uid in ((ADA, "w"), (MAY, "second")):
        assert lab.send(Signed(caller, control(workload=WorkloadRef(uid)))).uid == uid


def test_a_member_reports_only_checkpoints_and_only_of_their_own_work(lab):
    submits(lab, ADA, work())
    lab.wait(10)
    saved = ReportRequest(observations=(Observation("w", kind=ObservationKind.CHECKPOINTED),))
    refused(lab, BOB, saved)
    for kind in set(ObservationKind) - {ObservationKind.CHECKPOINTED}:
        refused(lab, ADA, ReportRequest(observations=(Observation("w", kind=kind),)))
    lab.send(Signed(ADA, saved))
    assert lab.status("w").checkpoint_at_ms == lab.now_ms


def test_a_manager_divides_their_subtree_in_their_own_name_and_its_total_stays(lab):
    lab.send(Signed(MAY, budget("detect", weight=3)))
    shares = [lab.queue(f"Queue/{name}").budget.share for name in ("vision", "detect", "speech")]
    assert shares == pytest.approx([0.4, 0.3, 0.6])
    assert lab.queue("Queue/detect").budget.change.by == "may"
    lab.send(Signed(MAY, ApplyRequest(removed_config=(ref_of(BudgetChange("Queue/detect")),))))
    assert lab.queue("Queue/detect").budget.share == pytest.approx(0.2)


@pytest.mark.parametrize(
    "change",
    [
        budget("vision", percent=30),
        budget("speech", percent=10),
        budget("nowhere", weight=1),
        ApplyRequest(removed_config=(ref_of(BudgetChange("Queue/vision")),)),
        ApplyRequest(removed_config=(ref_of(Queue("Queue/track")),)),
        ApplyRequest(config=Config.of([budgeted("detect", 1, parent="lab")])),
        ApplyRequest(config=Config.of([Drain("all", nodes=("n1",))])),
        ApplyRequest(config=Config.of([settings()])),
        ApplyRequest(nodes=tuple(nodes(1))),
        ApplyRequest(removed_nodes=("n1",)),
    ],
)
def test_a_manager_changes_nothing_else(lab, change):
    assert "may not change" in refused(lab, MAY, change)


def test_a_member_changes_no_budget(lab):
    assert "may not change" in refused(lab, ADA, budget("detect", weight=3))


@pytest.mark.parametrize("rival", [budgeted("rival", 1), budgeted("rival")])
def test_a_first_budget_cannot_give_a_subtree_a_share_that_it_lacked(rival):
    own = replace(budgeted("own"), managers=("may",))
    lab = Lab(nodes(1), fleet(), own, budgeted("below", parent="own"), rival)
    assert "Queue/own itself" in refused(lab, MAY, budget("below", weight=1))


@pytest.mark.parametrize("temporary", ["own", "below"])
def test_a_manager_cannot_keep_up_a_share_that_was_to_end(temporary):
    own = replace(budgeted("own"), managers=("may",))
    lab = Lab(nodes(1), fleet(), own, budgeted("below", parent="own"), budgeted("rival", 1))
    lab.apply(BudgetChange(f"Queue/{temporary}", Budget(percent=5), lab.now_ms + 3_600_000))
    assert "no end" in refused(lab, MAY, budget("below", weight=1))
    lab.apply(BudgetChange("Queue/own", Budget(percent=5)))
    lab.send(Signed(MAY, budget("below", weight=1)))
    assert lab.queue("Queue/below").budget.share == pytest.approx(0.05)


def test_a_manager_cannot_turn_budgets_on_and_so_protect_borrowed_gpus():
    lab = Lab(nodes(2), *team("a", 8, cohort="all", managers=("may",)), *team("b", 8, cohort="all"))
    change = BudgetChange("LocalQueue/default/a", Budget(weight=1))
    assert "ClusterQueue/a itself" in refused(lab, MAY, ApplyRequest(config=Config.of([change])))


def test_a_member_cannot_hide_anothers_job_behind_its_name(lab):
    lab.submit(work("train", "Queue/speech", source="runner", submitter="bob"))
    assert "somebody else's" in refused(lab, ADA, SubmitRequest(workloads=(replace(work("train"), uid="mine"),)))


def test_a_former_member_cannot_release_work_into_the_queue_and_the_history_says_who_held_it(lab):
    submits(lab, ADA, work())
    lab.send(Signed(ADA, HoldRequest(workload=WorkloadRef("w"))))
    assert [each.message for each in lab.stored.history if each.event == "HELD"] == ["It was put on hold by ada."]
    assert "may not submit" in refused(lab, replace(ADA, groups=()), ReleaseRequest(workload=WorkloadRef("w")))


def test_a_retry_learns_what_was_done_even_after_the_right_has_ended(lab):
    first = submits(lab, ADA, work(), request_id="r1")
    lab.apply(budgeted("vision", percent=40))
    assert submits(lab, ADA, work(), request_id="r1") == first
    refused(lab, ADA, SubmitRequest("r2", (work("more"),)))


def test_an_admin_may_charge_another_and_is_charged_otherwise(lab):
    submits(lab, Caller("root", Role.ADMIN), work("a", submitter="bob"), work("b"))
    assert [lab.state.workloads[uid].spec.submitter for uid in "ab"] == ["bob", "root"]


def test_a_queue_with_members_takes_a_clusters_work_only_from_namespaces_that_it_lists(lab):
    lab.apply(fleet(namespace_selector=Selector()))
    lab.submit(work("outsider", source="runner", submitter="ada"))
    assert lab.why("outsider") == "NOT_ALLOWED"
    listed = Selector((Requirement("kubernetes.io/metadata.name", "In", ("default",)),))
    lab.apply(replace(lab.state.catalog.queues["Queue/vision"], namespace_selector=listed))
    assert lab.admitted() == ["outsider"]


@pytest.mark.parametrize("request_type", [SubmitRequest, ApplyRequest])
def test_one_queues_flood_leaves_room_for_the_others(request_type):
    lab = Lab([], *team("a"), *team("b"), settings(max_waiting_per_queue=2))
    lab.submit(job("a1"), job("a2"))
    for flood, reason in (([job("a3")], "OVERLOADED"), ([job(f"b{n}", queue="b") for n in range(3)], "LIMIT_EXCEEDED")):
        with pytest.raises(MoorageError, match="LocalQueue/default/") as caught:
            lab.send(request_type(workloads=tuple(flood)))
        assert caught.value.reason == reason
    lab.submit(job("a1", priority=1), job("b1", queue="b"))
    assert lab.named("PENDING") == ["a1", "a2", "b1"]


@pytest.mark.parametrize("held_by_itself_first", [False, True])
def test_only_a_manager_releases_a_managers_hold(lab, held_by_itself_first):
    submits(lab, ADA, work())
    hold, release = HoldRequest(workload=WorkloadRef("w")), ReleaseRequest(workload=WorkloadRef("w"))
    for caller in (*[ADA] * held_by_itself_first, MAY, ADA):
        lab.send(Signed(caller, hold))
    lab.restart()
    assert "may has put on hold" in refused(lab, ADA, release)
    submits(lab, ADA, work(priority=1))
    assert lab.why("w") == "HELD"
    lab.send(Signed(MAY, release))
    lab.send(Signed(ADA, hold))
    lab.send(Signed(ADA, release))
    assert lab.admitted() == ["w"]


def test_a_service_that_passes_on_a_users_wish_neither_lifts_a_managers_hold_nor_makes_one(lab):
    submits(lab, ADA, work())
    service, ref = Caller("adapter", Role.SERVICE), WorkloadRef("w")
    lab.send(Signed(service, HoldRequest(workload=ref, as_submitter=True)))
    lab.send(Signed(ADA, ReleaseRequest(workload=ref)))
    lab.send(Signed(MAY, HoldRequest(workload=ref)))
    assert "may has put it on hold" in refused(lab, service, ReleaseRequest(workload=ref, as_submitter=True))
