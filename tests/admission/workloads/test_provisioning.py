"""In a flavor whose nodes are made on demand, quota comes first, then an order, and only then nodes."""

import re

import pytest

from moorage.model.config import AdmissionCheck, CheckRule, Flavor, Provisioner
from moorage.model.fleet import GPU, PodSet
from moorage.model.value import replace
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, work
from tests.support.builders import HIGH, RECLAIM, WITHIN, flavor, group, job, node, nodes, team
from tests.support.lab import Lab

CLASS = "queued-provisioning.gke.io"
FLEX = flavor("flex", provisioning_class=CLASS)
DAY = 24 * HOUR


def flex_nodes(count, prefix="f", **labels):
    return nodes(count, prefix, labels={"pool": "flex", **labels})


def order_of(lab, uid="gang"):
    return lab.status(uid).provisioning


def answer(lab, kind, uid="gang", **fields):
    lab.see(kind, uid, request=order_of(lab, uid).name, **fields)


def checked(*config, rule=CheckRule("dws")):  # noqa: B008
    """The flavor itself says nothing of provisioning."""
    queues = team("a", groups=[group(flex=16)], checks=(rule,))
    return Lab(flex_nodes(2), flavor("flex"), *queues, *config)


@pytest.fixture
def ordered():
    lab = Lab([], FLEX, *team("a", groups=[group(flex=16)], preemption=WITHIN))
    lab.submit(job("gang", "2x8"))
    return lab


def test_a_gang_with_quota_orders_nodes_and_is_not_charged_while_it_waits(ordered):
    lab, order = ordered, order_of(ordered)
    lab.submit(job("next"))
    lab.wait(HOUR)
    lab.restart()
    assert (lab.state_of("gang"), lab.why("gang"), lab.why("next")) == ("CLAIMED", "PROVISIONING", "OVER_QUOTA")
    assert (order_of(lab), order.provisioner.class_name, order.pod_sets) == (order, CLASS, (0,))
    assert (lab.used("a"), lab.gpu_seconds("gang"), lab.status("gang").assignments[0].vacant) == (16, 0, (0, 1))
    assert lab.explain("gang").advice[0].startswith("Nothing is needed")


@pytest.mark.parametrize("nodes_first", [True, False])
def test_it_starts_only_with_both_the_answer_and_the_nodes(ordered, nodes_first):
    lab = ordered
    steps = [lambda: lab.apply(nodes=flex_nodes(2)), lambda: answer(lab, "PROVISIONED")]
    for step in steps if nodes_first else reversed(steps):
        assert lab.admitted() == []
        lab.restart()
        step()
    assert (lab.admitted(), sorted(lab.nodes_of("gang")), lab.status("gang").attempt) == (["gang"], ["f1", "f2"], 1)


def test_it_keeps_to_the_nodes_that_were_made_for_it(ordered):
    lab = ordered
    lab.apply(nodes=flex_nodes(2, "other", order="theirs"))
    answer(lab, "PROVISIONED", node_labels={"order": "mine"})
    assert lab.admitted() == []
    lab.apply(nodes=flex_nodes(2, order="mine"))
    assert sorted(lab.nodes_of("gang")) == ["f1", "f2"]


def test_an_answer_to_an_earlier_order_is_ignored(ordered):
    lab, first = ordered, order_of(ordered).name
    answer(lab, "NOT_PROVISIONED")
    lab.wait(60)
    lab.apply(nodes=flex_nodes(2))
    lab.see("PROVISIONED", "gang", request=first)
    lab.see("NOT_PROVISIONED", "gang", request=first)
    assert (lab.state_of("gang"), order_of(lab).name == first) == ("CLAIMED", False)


@pytest.mark.parametrize("name", ["x" * 200, "Train_V2.final", "日本"])
def test_an_order_is_named_by_a_dns_label(ordered, name):
    ordered.cancel("gang")
    ordered.submit(job(name))
    assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", order_of(ordered, name).name)


def test_failed_orders_back_off_for_longer_each_time_and_then_it_is_held(ordered):
    lab = ordered
    for pause_s in 60, 120, 240:
        answer(lab, "NOT_PROVISIONED", message="Out of stock.")
        lab.restart()
        lab.wait(pause_s - 1)
        assert (lab.why("gang"), lab.used("a"), order_of(lab)) == ("BACKING_OFF", 0, None)
        lab.wait(1)
    answer(lab, "NOT_PROVISIONED", message="Out of stock.")
    lab.wait(DAY)
    assert (lab.why("gang"), "Out of stock." in lab.status("gang").wait.message) == ("HELD", True)
    lab.release("gang")
    assert (lab.why("gang"), lab.status("gang").orders) == ("PROVISIONING", 5)


def test_a_failed_order_falls_back_to_the_next_flavor_at_once():
    lab = Lab([node("n1", labels={"pool": "own"})], FLEX, flavor("own"), *team("a", groups=[group(flex=8, own=8)]))
    lab.submit(job("gang"))
    answer(lab, "NOT_PROVISIONED")
    assert (lab.nodes_of("gang"), order_of(lab), lab.status("gang").setbacks) == (["n1"], None, ())


def test_nodes_are_ordered_only_when_earlier_flavors_are_full():
    lab = Lab([node("n1", labels={"pool": "own"})], FLEX, flavor("own"), *team("a", groups=[group(own=99, flex=8)]))
    lab.submit(job("first"), job("second"))
    assert (lab.admitted(), order_of(lab, "second").flavors) == (["first"], ("flex",))


@pytest.mark.parametrize(("provisioned", "patience_s"), [(False, 7 * DAY), (True, 900)])
def test_an_order_that_comes_to_nothing_gives_its_quota_back(ordered, provisioned, patience_s):
    lab = ordered
    if provisioned:
        answer(lab, "PROVISIONED")
    lab.wait(patience_s - 1)
    assert lab.used("a") == 16
    lab.wait(1)
    assert (lab.used("a"), lab.status("gang").stop.cause.name) == (0, "NOT_PROVISIONED")


def test_nodes_that_are_taken_back_stop_the_run_and_it_orders_again(ordered):
    lab, first = ordered, order_of(ordered).name
    lab.apply(nodes=flex_nodes(2))
    answer(lab, "PROVISIONED")
    lab.see("STARTED", "gang")
    answer(lab, "NOT_PROVISIONED")
    assert (lab.state_of("gang"), lab.status("gang").stop.cause.name) == ("STOPPING", "NODE_LOST")
    lab.see("STOPPED", "gang")
    assert (lab.why("gang"), order_of(lab).name == first) == ("PROVISIONING", False)


@pytest.mark.parametrize("end", [Lab.cancel, Lab.hold, Lab.finish])
def test_the_order_ends_with_the_claim(ordered, end):
    end(ordered, "gang")
    assert (order_of(ordered), ordered.used("a")) == (None, 0)


def test_higher_priority_takes_the_quota_of_an_order(ordered):
    ordered.apply(nodes=[node("system", gpus=0)])
    ordered.submit(job("urgent", "2x8", priority=HIGH))
    assert (ordered.why("urgent"), ordered.why("gang"), order_of(ordered)) == ("PROVISIONING", "OVER_QUOTA", None)


def test_an_order_that_evicts_starts_only_once_its_victims_are_gone(ordered):
    lab = ordered
    lab.apply(nodes=flex_nodes(4))
    answer(lab, "PROVISIONED")
    lab.submit(job("urgent", "2x8", priority=HIGH))
    answer(lab, "PROVISIONED", "urgent")
    assert (lab.victims(), lab.admitted()) == (["gang"], [])
    lab.see("STOPPED", "gang")
    assert lab.admitted() == ["urgent"]


def test_an_admission_check_orders_nodes_for_the_pod_sets_that_ask_for_its_resources():
    lab = checked(AdmissionCheck("dws", "config"), Provisioner("config", CLASS, resources=(GPU,), retry_limit=0))
    spec = job("gang")
    lab.submit(replace(spec, pod_sets=(PodSet("leader", 1, {"cpu": 1}), *spec.pod_sets)))
    assert order_of(lab).pod_sets == (1,)
    answer(lab, "NOT_PROVISIONED")
    assert lab.why("gang") == "HELD"


def test_a_check_for_another_flavor_has_no_effect():
    lab = checked(AdmissionCheck("dws", "config"), Provisioner("config", CLASS), rule=CheckRule("dws", ("other",)))
    lab.submit(job("gang"))
    assert lab.admitted() == ["gang"]


def test_a_check_whose_provisioner_is_missing_says_so_until_it_is_there():
    lab = checked(AdmissionCheck("dws", "config"))
    lab.submit(job("gang"))
    assert (lab.why("gang"), '"config"' in lab.status("gang").wait.message) == ("MISCONFIGURED", True)
    lab.apply(Provisioner("config", CLASS))
    assert lab.why("gang") == "PROVISIONING"


def test_under_budgets_an_order_is_funded_and_protected_from_its_start():
    lab = Lab([], FLEX, fleet(min_runtime_s=HOUR, resource_groups=(group(flex=16),)), budgeted("a", 1))
    lab.submit(work("a1", "2x8"))
    lab.wait(2 * HOUR)
    lab.restart()
    lab.apply(nodes=flex_nodes(2))
    answer(lab, "PROVISIONED", "a1")
    assert (lab.admitted(), funding(lab, "a1")) == (["a1"], "FUNDED")
    assert lab.status("a1").protected_until_ms == lab.now_ms + HOUR * 1000


def test_a_dry_run_says_that_it_would_wait_for_nodes(ordered):
    ordered.cancel("gang")
    [effect] = ordered.dry_run(workloads=(job("new", source=""),))
    assert (effect.starts, effect.wait.cause.name) == (False, "PROVISIONING")


def pass_hours(lab, hours):
    for _ in range(hours * 12):
        lab.obey()
        lab.wait(300)


def test_work_that_no_node_of_an_autoscaled_pool_could_hold_evicts_nobody():
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"))
    lab.apply(Flavor("any", autoscaled=True))
    lab.run(job("b1", queue="b"), job("b2", queue="b"))
    lab.submit(job("huge", "1x16"))
    pass_hours(lab, 2)
    assert (lab.admitted(), lab.status("b1").preemptions) == (["b1", "b2"], 0)
    lab.submit(job("fits"))
    assert len(lab.victims()) == 1


def test_an_autoscaled_pool_that_does_not_grow_is_preempted_in():
    lab = Lab(nodes(2), *team("a", 1_000, preemption=WITHIN))
    lab.apply(Flavor("any", autoscaled=True))
    lab.run(job("low1"), job("low2"))
    lab.submit(job("urgent", "2x8", priority=HIGH))
    assert (lab.why("urgent"), lab.victims()) == ("PROVISIONING", [])
    pass_hours(lab, 1)
    assert (lab.admitted(), lab.status("urgent").orders) == (["urgent"], 1)
