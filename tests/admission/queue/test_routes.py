"""A route turns labels, a namespace and a size into queues, and the work runs in the first that can take it."""

import pytest

from moorage.model.admission import SubmitRequest
from moorage.model.config import ObjectRef, Preemption, PriorityClass, Queue, Reach, Route, RouteRule, Span, StopPolicy
from moorage.model.fleet import HOSTNAME
from tests.support.builders import HIGH, RECLAIM, WITHIN, job, local, nodes, queue_refs, team
from tests.support.lab import Lab

SPEND = "moorage.dev/spend"
IN_ORDER = Route("r", (RouteRule(queues=("a", "b")),))


def routed(name, size="1x8", **fields):
    return job(name, size, queue="", route="r", **fields)


def lanes(*rules, **defaults):
    teams = (queue for name in "abd" for queue in team(name))
    return Lab(nodes(8), *teams, Route("r", rules, **defaults))


def lane(lab, **fields):
    uid = f"w{len(lab.state.workloads)}"
    lab.run(routed(uid, **fields))
    return lab.status(uid).quota_queue.removeprefix("ClusterQueue/")


def test_the_first_rule_whose_labels_all_match_applies():
    lab = lanes(
        RouteRule(labels={SPEND: "high", "x": "1"}, queues=("a",)),
        RouteRule(labels={SPEND: "high"}, queues=("b",)),
        RouteRule(queues=("d",)),
    )
    given = {SPEND: "high", "x": "1", "more": "2"}, {SPEND: "high"}, {SPEND: "low", "x": "1"}, {}
    assert [lane(lab, labels=labels) for labels in given] == ["a", "b", "d", "d"]


def test_defaults_stand_in_for_labels_that_are_left_out():
    lab = lanes(RouteRule(labels={SPEND: "low"}, queues=("a",)), RouteRule(queues=("b",)), defaults={SPEND: "low"})
    assert (lane(lab), lane(lab, labels={SPEND: "high"})) == ("a", "b")


def test_a_rule_may_ask_for_one_node_or_several():
    lab = lanes(RouteRule(span=Span.SINGLE_NODE, queues=("a",)), RouteRule(span=Span.MULTI_NODE, queues=("b",)))
    assert [lane(lab, size="1x8"), lane(lab, size="2x4", required=HOSTNAME), lane(lab, size="2x8")] == ["a", "a", "b"]


def test_a_rule_may_name_namespaces_and_a_short_queue_name_is_the_workloads_own():
    lab = lanes(RouteRule(namespaces=("vision",), queues=("Queue/vision",)), RouteRule(queues=("a",)))
    lab.apply(Queue("Queue/vision", "ClusterQueue/b"), local("a", "d", namespace="speech"))
    assert [lane(lab, namespace=name) for name in ("vision", "speech", "default")] == ["b", "d", "a"]


def test_a_rules_priority_class_replaces_the_workloads_own():
    lab = lanes(RouteRule(queues=("a",), priority_class="PriorityClass/low"))
    lab.apply(PriorityClass("PriorityClass/low", 1), PriorityClass("PriorityClass/high", 9))
    lab.run(routed("one", priority_class="PriorityClass/high"))
    assert lab.status("one").priority == 1


def test_work_overflows_to_the_next_queue_and_is_charged_only_there():
    lab = Lab(nodes(4), *team("a", 8), *team("b", 16), IN_ORDER)
    lab.submit(routed("one"), routed("two"))
    lab.restart()
    assert [lab.status(uid).queue for uid in ("one", "two")] == ["LocalQueue/default/a", "LocalQueue/default/b"]
    assert (lab.used("a"), lab.used("b"), lab.open_intervals()) == (8, 8, ["one", "two"])


@pytest.mark.parametrize("freed", ["a", "b"])
def test_waiting_work_starts_once_in_whichever_queue_has_room_first(freed):
    lab = Lab(nodes(4), *team("a", 8), *team("b", 8), IN_ORDER)
    lab.run(job("a", queue="a"), job("b", queue="b"))
    lab.submit(routed("one"))
    assert lab.why("one") == "OVER_QUOTA"
    lab.finish(freed)
    lab.finish("b" if freed == "a" else "a")
    assert (lab.status("one").quota_queue, lab.status("one").attempt) == (f"ClusterQueue/{freed}", 1)
    assert [lab.queue(f"ClusterQueue/{name}").pending for name in "ab"] == [0, 0]


def test_the_earlier_queue_wins_when_both_have_room_at_once():
    lab = Lab(nodes(4), *team("a", 8), *team("b", 8), Route("r", (RouteRule(queues=("b", "a")),)))
    lab.run(job("a", queue="a"), job("b", queue="b"))
    lab.submit(routed("one"))
    lab.finish("a", "b")
    assert lab.status("one").quota_queue == "ClusterQueue/b"


def test_the_earlier_queue_wins_even_if_it_must_borrow():
    lab = Lab(nodes(2), *team("a", 0, cohort="c"), *team("idle", 8, cohort="c"), *team("b", 8), IN_ORDER)
    assert lane(lab) == "a"


@pytest.mark.parametrize(
    "first",
    [team("d"), team("a", stop_policy=StopPolicy.HOLD), team("a", namespace_selector=None), team("a", 4)],
    ids=["missing", "held", "not allowed", "too small"],
)
def test_a_queue_that_cannot_take_the_work_is_passed_over(first):
    assert lane(Lab(nodes(1), *first, *team("b"), IN_ORDER)) == "b"


def test_a_blocked_strict_queue_is_passed_over():
    lab = Lab(nodes(1), *team("a", strict_fifo=True), *team("b"), IN_ORDER)
    lab.submit(job("head", "2x8"))
    assert lane(lab) == "b"


def test_a_team_takes_back_its_own_quota_before_it_overflows():
    teams = *team("a", 8, cohort="c", preemption=RECLAIM), *team("d", 0, cohort="c"), *team("b", 8)
    lab = Lab(nodes(3), *teams, IN_ORDER)
    lab.run(job("borrower", queue="d"))
    lab.submit(routed("one"))
    assert (lab.victims(), lab.status("one").quota_queue) == (["borrower"], "ClusterQueue/a")


def test_a_victim_is_routed_afresh():
    lab = Lab(nodes(2), *team("a", 8, preemption=WITHIN), *team("b", 8), IN_ORDER)
    lab.run(routed("one"))
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    assert (lab.admitted(), lab.status("one").quota_queue) == (["high", "one"], "ClusterQueue/b")


def test_editing_or_deleting_a_route_moves_waiting_work_and_leaves_running_work():
    lab = Lab(nodes(2), *team("a", 8), *team("b", 8), Route("r", (RouteRule(queues=("a",)),)))
    lab.submit(routed("one"), routed("two"))
    lab.apply(Route("r", (RouteRule(queues=("b",)),)))
    lab.apply(removed_config=(ObjectRef("routes", "r"),))
    assert (lab.admitted(), lab.used("a"), lab.used("b")) == (["one", "two"], 8, 8)


def test_a_missing_route_or_rule_or_queue_is_named():
    lab = Lab(nodes(1))
    lab.submit(routed("one"))
    assert (lab.why("one"), lab.status("one").wait.object) == ("MISCONFIGURED", ObjectRef("routes", "r"))
    lab.apply(Route("r", (RouteRule(labels={SPEND: "high"}, queues=("a",)),)))
    assert (lab.why("one"), lab.status("one").wait.object) == ("MISCONFIGURED", ObjectRef("routes", "r"))
    lab.apply(Route("r", (RouteRule(queues=("absent",)),)))
    assert (lab.status("one").wait.object,) == queue_refs("LocalQueue/default/absent")


def test_a_queue_and_a_route_together_are_refused():
    [submission] = Lab(nodes(1)).send(SubmitRequest(workloads=(job("one", route="r"),))).submissions
    assert (submission.problem.reason, submission.problem.field in ("queue", "route")) == ("INVALID_FIELD", True)


def test_routed_work_does_not_evict_in_each_of_its_queues_in_turn_for_ever():
    rights = Preemption(Reach.LOWER, Reach.ANY)
    teams = [*team("a", 8, cohort="all", preemption=rights), *team("b", 8, cohort="all", preemption=rights)]
    lab = Lab(nodes(4), *teams, IN_ORDER)
    lab.run(job("a1", "1x4"), job("b1", "1x4", "b"))
    lab.submit(routed("big", "2x8", priority=HIGH))
    lab.cycles(30)
    evictions = lab.evictions()
    lab.cycles(30)
    assert lab.evictions() == evictions
