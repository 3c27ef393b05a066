"""Following a piece of advice helps, and advice that would not help is not given."""

import re

import pytest

from moorage.model.admission import DisruptionBudget, WorkloadRef
from moorage.model.config import Brake, Flavor, ObjectRef, PriorityClass, Route, RouteRule, StopPolicy, Terms
from moorage.model.fleet import BLOCK, HOSTNAME
from moorage.model.value import replace
from moorage_admission.reads import explanation
from tests.support.booking_builders import booking, using
from tests.support.budget_builders import HOUR, budgeted, lab_of, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, flavor, group, job, node, nodes, quota, team
from tests.support.lab import Lab


def advice(lab, uid="mine"):
    return " ".join(lab.explain(uid).advice)


def starts(lab, uid="mine"):
    lab.obey()
    return lab.state_of(uid) == "RUNNING"


def resubmitted(lab, spec):
    lab.cancel("mine")
    lab.submit(replace(spec, uid="again", name="again"))
    return starts(lab, "again")


def test_a_gang_that_never_fits_starts_at_the_size_that_is_advised():
    lab = Lab([*nodes(3), *nodes(2, "m", block="b2")])
    lab.submit(job("mine", "5x8", required=BLOCK))
    [pods] = re.findall(r"no more than (\d+) pods", advice(lab))
    assert resubmitted(lab, job("mine", f"{pods}x8", required=BLOCK))


def test_pods_that_are_too_large_are_not_told_to_be_fewer():
    lab = Lab(nodes(2))
    lab.submit(job("mine", "1x16"))
    assert advice(lab) == "Ask for smaller pods, or add larger nodes."
    lab.apply(nodes=[node("large", 16)])
    assert starts(lab)


def test_pods_that_select_no_node_are_not_told_to_be_smaller():
    lab = Lab(nodes(2))
    lab.submit(job("mine", select={"zone": "far"}))
    assert "selectors" in advice(lab)
    assert "smaller" not in advice(lab)
    assert resubmitted(lab, job("mine"))


@pytest.mark.parametrize("busy", [["1x8"], ["1x8", "2x8"]])
def test_a_preferred_level_is_advised_exactly_if_it_would_start_the_gang(busy):
    lab = Lab([*nodes(2), node("m1", block="b2"), node("k1", block="b3")])
    lab.run(job("first", select={"kubernetes.io/hostname": "n1"}), *(job("second", size) for size in busy[1:]))
    lab.submit(job("mine", "2x8", required=BLOCK))
    assert ("preferred topology" in advice(lab)) == resubmitted(lab, job("mine", "2x8")) == (len(busy) == 1)


@pytest.mark.parametrize("gpus", [16, 1_000])
def test_the_priority_that_is_advised_evicts_enough(gpus):
    lab = Lab(nodes(2), *team("a", gpus, preemption=WITHIN))
    lab.run(job("low", priority=1), job("high", priority=5))
    lab.submit(job("mine", "2x8"))
    [above] = re.findall(r"priority above (\d+)", advice(lab))
    assert above == "5"
    assert resubmitted(lab, job("mine", "2x8", priority=6))


def test_no_priority_is_advised_against_protected_work():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN, terms=Terms(min_runtime_ms=HOUR * 1000)))
    lab.run(job("protected"))
    lab.submit(job("mine"))
    assert "priority" not in advice(lab)
    assert "once its protection ends" in advice(lab, "protected")
    assert not resubmitted(lab, job("mine", priority=9))


def on(name):
    return {HOSTNAME: name}


HALVES = [("n1", 1), ("n1", 7), ("n2", 2), ("n2", 5), ("n3", 3), ("n3", 9)]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("gpus", [24, 1_000])
@pytest.mark.parametrize(("mine", "least"), [(job("mine"), 5), (job("mine", select=on("n3")), 9)])
def test_the_priority_that_is_advised_is_the_least_that_frees_a_node(mine, least, gpus, strict):
    lab = Lab(nodes(3), *team("a", gpus, preemption=WITHIN, strict_fifo=strict))
    lab.run(*(job(f"p{priority}", "1x4", select=on(name), priority=priority) for name, priority in HALVES))
    lab.submit(mine)
    assert advice(lab).endswith(f"With a priority above {least}, it could evict work in ClusterQueue/a.")
    lab.submit(replace(mine, priority=least))
    assert not starts(lab)
    lab.submit(replace(mine, priority=least + 1))
    assert starts(lab)


@pytest.mark.parametrize("whole_node", [False, True])
@pytest.mark.parametrize(
    ("words", "before", "after", "priority", "queue"),
    [
        ("priority above", {"preemption": WITHIN}, {"preemption": WITHIN}, 0, "a"),
        ("no evictions within", {}, {"preemption": WITHIN}, HIGH, "a"),
        ("reclaimWithinCohort: Any", {}, {"preemption": RECLAIM}, HIGH, "b"),
    ],
)
def test_evictions_are_advised_exactly_if_they_would_make_room(words, before, after, priority, queue, whole_node):
    lab = Lab(nodes(2), *team("a", 8, cohort="c", **before), *team("b", 0, cohort="c"), *team("other"))
    places = ("n1", "n1", "n2", "n2") if whole_node else ("n1", "n2", "n1", "n2")
    owners = zip((queue, queue, "other", "other"), places, strict=True)
    lab.run(*(job(f"half{n}", "1x4", owner, select=on(name)) for n, (owner, name) in enumerate(owners)))
    lab.submit(job("mine", priority=priority))
    is_advised = words in advice(lab)
    assert (lab.victims(), starts(lab)) == ([], False)
    lab.apply(*team("a", 8, cohort="c", **after))
    lab.submit(job("mine", priority=HIGH))
    assert is_advised == starts(lab) == whole_node


def test_a_priority_is_advised_under_budgets_once_protection_has_ended():
    lab = lab_of(1, resource_groups=quota(8), preemption=WITHIN)
    lab.run(work("a1", priority=3))
    lab.submit(work("mine", queue="a"))
    assert "priority" not in advice(lab)
    lab.wait(9 * HOUR)
    assert "priority above 3" in advice(lab)
    assert resubmitted(lab, work("mine", queue="a", priority=4))


def test_no_priority_is_advised_while_evictions_are_paused():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN), Brake("evictions"))
    lab.run(job("first"))
    lab.submit(job("mine"))
    assert "priority" not in advice(lab)
    assert not resubmitted(lab, job("mine", priority=HIGH))


def test_trying_advice_changes_nothing_even_if_the_workload_goes_meanwhile():
    lab = Lab(nodes(1))
    lab.run(job("low"))
    lab.submit(job("mine", priority=HIGH))
    before = lab.stored.record()
    explained, tried = explanation(lab.scheduler, WorkloadRef("mine"))
    lab.step()
    while not tried.done():
        assert lab.state.tree["ClusterQueue/a"].config == team("a")[0]
        lab.step(lab.answers.pop())
    assert (lab.stored.record(), len(tried.result().advice)) == (before, len(explained.advice) + 1)
    explained, tried = explanation(lab.scheduler, WorkloadRef("mine"))
    lab.step()
    lab.cancel("mine")
    assert tried.result(timeout=0) == explained


@pytest.mark.parametrize("held", ["1x8", "3x8"])
def test_the_quota_that_is_advised_is_enough(held):
    lab = Lab(nodes(5), *team("a", 24))
    lab.run(job("first", held))
    lab.apply(*team("a", 20))
    lab.submit(job("mine", "2x8"))
    [more] = re.findall(r"^(\d+) nvidia.com/gpu more", advice(lab))
    lab.apply(*team("a", 20 + int(more) - 1))
    assert not starts(lab)
    lab.apply(*team("a", 20 + int(more)))
    assert starts(lab)


def test_reclaim_takes_lent_quota_back_as_advised():
    lab = Lab(nodes(1), *team("a", 8, cohort="c"), *team("b", 0, cohort="c"))
    lab.run(job("borrower", queue="b"))
    lab.submit(job("mine"))
    assert "reclaimWithinCohort: Any" in advice(lab)
    lab.apply(*team("a", 8, cohort="c", preemption=RECLAIM))
    assert starts(lab)


def test_work_with_two_holds_is_told_of_both_in_the_order_that_works():
    lab = Lab(nodes(1))
    lab.submit(job("mine", held=True))
    lab.hold("mine")
    assert advice(lab) == "Lift the hold where it was submitted. Then release it with `moorage release`."
    lab.submit(job("mine"))
    assert advice(lab) == "Release it with `moorage release`."
    lab.release("mine")
    assert starts(lab)


def test_work_that_was_submitted_held_with_no_source_is_released_as_advised():
    lab = Lab(nodes(1))
    lab.submit(job("mine", held=True, source=""))
    assert advice(lab) == "Release it with `moorage release`."
    lab.release("mine")
    assert starts(lab)


def broken(lab):
    lab.obey()
    lab.see("STOPPED", "mine")


BLOCKS = {
    "`moorage release` puts it back": (lambda lab: None, broken, lambda lab: lab.release("mine")),
    "Remove the stop policy": (
        lambda lab: lab.apply(*team("a", stop_policy=StopPolicy.HOLD)),
        lambda lab: None,
        lambda lab: lab.apply(*team("a")),
    ),
    "`moorage resume`": (
        lambda lab: lab.apply(Brake("admissions")),
        lambda lab: None,
        lambda lab: lab.apply(removed_config=(ObjectRef("brakes", "admissions"),)),
    ),
    "must come back": (
        lambda lab: lab.apply(nodes=[node("n1", cordoned=True)]),
        lambda lab: None,
        lambda lab: lab.apply(nodes=nodes(1)),
    ),
    "Nodes must come free for 1 more": (
        lambda lab: lab.run(job("other")),
        lambda lab: None,
        lambda lab: lab.finish("other"),
    ),
}


@pytest.mark.parametrize("words", BLOCKS)
def test_work_starts_once_what_is_advised_is_done(words):
    (before, after, follow), lab = BLOCKS[words], Lab(nodes(1))
    before(lab)
    lab.submit(job("mine"))
    after(lab)
    assert words in advice(lab)
    assert not starts(lab)
    follow(lab)
    assert starts(lab)


def test_a_larger_budget_starts_work_sooner_as_advised():
    def turn(weight):
        lab = lab_of(1, budgeted("a", 1), budgeted("b", 9))
        lab.run(work("a1"))
        lab.wait(HOUR)
        lab.submit(*(work(f"b{number}") for number in range(4)))
        lab.submit(work("mine", queue="a"))
        assert "if its budget is raised" in advice(lab)
        lab.apply(budgeted("a", weight))
        order = []
        while "mine" not in order:
            lab.wait(HOUR)
            lab.finish(*lab.admitted())
            order += lab.admitted()
        return order.index("mine")

    assert turn(90) < turn(1)


@pytest.mark.parametrize(("size", "cordoned"), [("3x8", False), ("2x8", True)])
def test_no_budget_is_advised_where_other_work_is_not_in_the_way(size, cordoned):
    lab = lab_of(2)
    lab.apply(nodes=[node("n2", cordoned=cordoned)])
    lab.submit(work("b1", "1x1"), work("mine", size, "a"))
    assert advice(lab)
    assert "budget" not in advice(lab)
    lab.apply(budgeted("a", 1_000))
    lab.wait(9 * HOUR)
    assert not starts(lab)


def submits(spec):
    return lambda lab: lab.submit(spec)


def submits_anew(spec):
    return lambda lab: (lab.cancel("mine"), lab.submit(replace(spec, uid="again", name="again")))


def applies(*config):
    return lambda lab: lab.apply(*config)


def assert_helps(lab, words, follow):
    assert words in advice(lab)
    assert not starts(lab)
    follow(lab)
    assert starts(lab, "again" if "again" in lab.state.workloads else "mine")


MINE, LARGE = job("mine"), job("mine", "2x8")
TOP = PriorityClass("PriorityClass/top", 1)
KEPT_OUT = [
    ("Use a queue that allows it", team("a", namespace_selector=None), MINE, submits(job("mine", queue="b"))),
    ("selector or terms changed", team("a", namespace_selector=None), MINE, applies(*team("a"))),
    ("Create or correct LocalQueue/default/a", [], MINE, applies(*team("a"))),
    ("Create or correct ClusterQueue/a", team("a")[1:], MINE, applies(*team("a"))),
    ("Create or correct x", team("a", groups=[group(x=8)]), MINE, applies(Flavor("x"))),
    (f"Create or correct {TOP.name}", team("a"), job("mine", priority_class=TOP.name), applies(TOP)),
    ("Create or correct r", [], job("mine", queue="", route="r"), applies(Route("r", (RouteRule(queues=("b",)),)))),
    ("Remove that from its manifest", team("a"), job("mine", unsupported=("spec.nodeName",)), submits_anew(MINE)),
    ("once that is resolved", team("a"), job("mine", awaits="Its group has 1 of its 2 pods."), submits(MINE)),
]


@pytest.mark.parametrize(("words", "config", "spec", "follow"), KEPT_OUT)
def test_work_that_is_kept_out_of_line_starts_as_advised(words, config, spec, follow):
    lab = Lab(nodes(1), *team("b"), *config)
    lab.submit(spec)
    assert_helps(lab, words, follow)


def test_work_above_a_lowered_cap_starts_once_the_queues_terms_are_changed():
    lab = Lab([])
    lab.submit(job("mine", min_runtime_ms=2_000))
    lab.apply(*team("a", terms=Terms(min_runtime_ms=1_000, max_min_runtime_ms=1_000)), nodes=nodes(1))
    assert_helps(lab, "selector or terms changed", applies(*team("a")))


def booked(start_s=0, name="paper"):
    return booking(1, start_s, queue="ClusterQueue/a", name=name)


@pytest.mark.parametrize(
    ("words", "start_s", "specs", "follow"),
    [
        ("when the booking starts", HOUR, [using(MINE)], lambda lab: lab.wait(HOUR)),
        ("booking's nodes have room", 0, [using(job("first")), using(MINE)], lambda lab: lab.finish("first")),
        ("Without the label", 0, [using(job("first")), using(MINE)], submits(MINE)),
        ("Correct or remove the label", 0, [using(MINE, "papr")], submits(using(MINE))),
        ("Correct or remove the label", 0, [using(MINE, "papr")], submits(MINE)),
        ("or make the booking", 0, [using(MINE, "other")], applies(booked(name="other"))),
        ("Submit it to the booking's queue", 0, [using(job("mine", queue="b"))], submits(using(MINE))),
        ("or remove the label", 0, [using(job("mine", queue="b"))], submits(job("mine", queue="b"))),
        ("Ask for what the booking's nodes have", 0, [using(LARGE)], submits(using(MINE))),
        ("or remove the label", 0, [using(LARGE)], submits(LARGE)),
    ],
)
def test_work_with_a_bookings_label_starts_as_advised(words, start_s, specs, follow):
    lab = Lab(nodes(3), *team("a"), *team("b"))
    lab.apply(booked(start_s))
    lab.submit(*specs)
    assert_helps(lab, words, follow)


def answers_order(lab, kind):
    lab.see(kind, "mine", request=lab.status("mine").provisioning.name)


@pytest.mark.parametrize(
    ("failures", "words", "follow"),
    [
        (0, "starts when its nodes are there", lambda lab: None),
        (1, "back in line by itself", lambda lab: lab.wait(60)),
        (1, "`moorage release` puts it back at once", lambda lab: lab.release("mine")),
        (4, "Release it", lambda lab: lab.release("mine")),
    ],
)
def test_work_whose_nodes_are_made_on_demand_starts_as_advised(failures, words, follow):
    lab = Lab([], flavor("flex", provisioning_class="on-demand"), *team("a", groups=[group(flex=8)]))
    lab.submit(MINE)
    for _ in range(failures):
        lab.wait(600)
        answers_order(lab, "NOT_PROVISIONED")
        lab.obey()
    assert words in advice(lab)
    follow(lab)
    answers_order(lab, "PROVISIONED")
    lab.apply(nodes=nodes(1, labels={"pool": "flex"}))
    assert starts(lab)


@pytest.mark.parametrize(
    "follow", [lambda lab: lab.finish("running"), lambda lab: lab.hold("first"), lambda lab: lab.cancel("first")]
)
def test_under_strict_order_it_starts_once_the_first_is_out_of_its_way(follow):
    lab = Lab([*nodes(2), node("small", 4)], *team("a", strict_fifo=True))
    lab.run(job("running"))
    lab.submit(job("first", "2x8"), job("mine", "1x4"))
    assert_helps(lab, "default/first must start, be held or be cancelled first.", follow)


@pytest.mark.parametrize("gpus", [24, 1_000])
@pytest.mark.parametrize("size", ["2x8", "3x8"])
def test_a_looser_disruption_budget_is_advised_exactly_if_it_would_start_the_gang(size, gpus):
    lab = Lab([], *team("a", gpus, preemption=WITHIN))
    lab.sync(disruption_budgets=(DisruptionBudget("web", 1),), nodes=tuple(nodes(3)), complete=True)
    lab.run(*(job(name, disruption_budgets={"web": 1}) for name in ("web1", "web2")), job("equal", priority=HIGH))
    lab.submit(job("mine", size, priority=HIGH))
    said = advice(lab)
    lab.sync(disruption_budgets=(DisruptionBudget("web", 2),))
    assert ("allowed to go by web" in said) == starts(lab) == (size == "2x8")
