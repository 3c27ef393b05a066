"""What admission tells of a workload's standing, and of a change that it has not made."""

import pytest

from moorage.model.admission import Measure
from moorage.model.config import Route, RouteRule, Sharing, StopPolicy, UsageSettings
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU
from moorage.model.workload import Shortfall
from tests.support.builders import (
    HIGH,
    RECLAIM,
    WITHIN,
    cohort,
    flavor,
    group,
    job,
    jobs,
    local,
    node,
    nodes,
    settings,
    team,
)
from tests.support.lab import Lab


def standing(lab, uid):
    [only] = lab.explain(uid).standings
    return only


def measure(lab, uid, kind):
    [only] = [each for each in standing(lab, uid).measures if each.kind == kind]
    return only


def test_a_place_counts_all_that_wait_for_the_same_quota_and_foretells_the_order():
    lab = Lab(nodes(2), *team("a", 8), local("other"), *team("b", 0))
    lab.run(job("running"))
    lab.submit(job("old", "2x4"), job("sibling", queue="other"), job("stranger", queue="b"), job("held", held=True))
    lab.submit(job("young"), job("urgent", priority=HIGH))
    order = ["urgent", "old", "sibling", "young"]
    assert [standing(lab, uid).place for uid in order] == [1, 2, 3, 4]
    found = standing(lab, "sibling")
    assert (found.queue, found.quota_queue, found.waiting) == ("LocalQueue/default/other", "ClusterQueue/a", 4)
    assert (found.ahead, measure(lab, "urgent", "PRIORITY").value) == (("default/urgent", "default/old"), HIGH)
    assert lab.order_of_starts() == order


def test_a_long_line_names_only_its_first_few():
    lab = Lab([])
    lab.submit(*jobs(500))
    found = standing(lab, "a400")
    assert (found.place, found.waiting, found.ahead[0]) == (400, 500, "default/a1")
    assert len(found.ahead) <= 10


def test_each_flavor_says_what_blocks_it():
    fleet = [node("x1", labels={"pool": "x"}), node("y1", labels={"pool": "y"}, unmanaged={GPU: 1})]
    lab = Lab(fleet, flavor("x"), flavor("y"), *team("a", groups=[group(x=6, y=8)]))
    lab.submit(job("one"))
    x, y = standing(lab, "one").blocks
    assert (x.shortfall, y.cause.name) == (Shortfall("ClusterQueue/a", "x", GPU, 8, 6), "FULL_NOW")
    assert any("ClusterQueue/a" in sentence for sentence in lab.explain("one").advice)


def test_under_fair_sharing_the_share_decides_and_names_its_rival():
    teams = *team("a", 0, cohort="c"), *team("b", 0, cohort="c")
    lab = Lab(nodes(4), cohort("c", 32), *teams, settings(fair_sharing=True))
    lab.run(*jobs(3), *jobs(1, "b"))
    lab.submit(job("mine"), job("theirs", queue="b"))
    assert standing(lab, "mine").measures[0] == Measure(
        "DOMINANT_SHARE", "ClusterQueue/a", 0.75, "ClusterQueue/b", 0.25
    )


def test_under_usage_order_usage_decides_the_place():
    lab = Lab(nodes(1), *team("a", sharing=Sharing.USAGE), local("b"), settings(usage=UsageSettings(3_600_000)))
    lab.run(job("running"))
    lab.submit(job("heavy", priority=HIGH), job("light", queue="b"))
    lab.wait(3_600)
    found = standing(lab, "heavy")
    usage = found.measures[0]
    assert (found.place, found.ahead, [each.kind for each in found.measures]) == (
        2,
        ("default/light",),
        ["USAGE", "PRIORITY"],
    )
    assert (usage.queue, usage.rival, usage.rival_value) == ("LocalQueue/default/a", "LocalQueue/default/b", 0)
    assert usage.value > 4


def test_routed_work_has_a_standing_in_each_queue_in_order():
    lab = Lab(nodes(1), *team("a", 0), *team("b", 0), Route("r", (RouteRule(queues=("b", "a")),)))
    lab.submit(job("direct"), job("routed", queue="", route="r"))
    places = [(each.quota_queue, each.place) for each in lab.explain("routed").standings]
    assert places == [("ClusterQueue/b", 1), ("ClusterQueue/a", 2)]


def test_work_that_is_not_in_line_has_no_standing_and_held_work_is_told_what_to_do():
    lab = Lab(nodes(1))
    lab.run(job("running"))
    lab.submit(job("held"), job("cancelled"))
    lab.hold("held")
    lab.cancel("cancelled")
    assert [lab.explain(uid).standings for uid in ("running", "held", "cancelled")] == [(), (), ()]
    assert "release" in " ".join(lab.explain("held").advice).lower()


def test_explaining_an_unknown_workload_is_refused():
    with pytest.raises(MoorageError) as refused:
        Lab([]).explain("nobody")
    assert refused.value.reason == "NOT_FOUND"


def test_a_dry_run_changes_nothing_and_foretells_what_then_happens():
    lab = Lab(nodes(2), *team("a", 16, cohort="c", preemption=RECLAIM), *team("b", 0, cohort="c"))
    lab.run(job("safe"), job("borrower", queue="b"))
    lab.submit(job("bystander", "9x8", "b"))
    before, new = lab.stored.record(), (job("owner"), job("late"))
    effects = {each.name: each for each in lab.dry_run(workloads=new)}
    assert (lab.stored.record(), lab.admitted(), lab.used("b")) == (before, ["borrower", "safe"], 8)
    assert {name: each.starts for name, each in effects.items()} == {"owner": True, "borrower": False, "late": False}
    stop = effects["borrower"].stop
    assert (stop.cause.name, stop.by, effects["late"].wait.cause.name) == ("PREEMPTED", "owner", "OVER_QUOTA")
    assert (effects["owner"].gpus, effects["owner"].queue) == (8, "LocalQueue/default/a")
    lab.apply(workloads=new)
    lab.obey()
    assert (lab.admitted(), lab.evictions()) == (["owner", "safe"], {"borrower": 1})


def test_a_dry_run_of_an_edit_shows_what_it_would_start_and_stop():
    lab = Lab(nodes(2), *team("a", 8), *team("b", 0))
    lab.run(job("running"))
    lab.submit(job("waiting", queue="b"))
    effects = {each.name: each for each in lab.dry_run(*team("a", 8, stop_policy=StopPolicy.DRAIN), *team("b", 8))}
    assert (effects["running"].stop.cause.name, effects["waiting"].starts) == ("DRAINED", True)
    assert (lab.admitted(), lab.queue("ClusterQueue/a").inactive) == (["running"], "")


def test_a_dry_run_says_when_a_victim_would_start_elsewhere():
    lab = Lab([node("n1"), node("small", gpus=4, cordoned=True)], *team("a", preemption=WITHIN))
    lab.run(job("low", "1x4"))
    effects = lab.dry_run(nodes=(node("small", gpus=4),), workloads=(job("high", priority=HIGH),))
    assert sorted((each.name, bool(each.stop), each.starts) for each in effects) == [
        ("high", False, True),
        ("low", True, True),
    ]


def test_a_dry_run_refuses_what_apply_would():
    with pytest.raises(MoorageError) as refused:
        Lab(nodes(1)).dry_run(*team("b", -1))
    assert refused.value.subject == "ClusterQueue/b"
