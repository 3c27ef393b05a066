"""Resource groups, and the choice between flavors that fit, borrow or evict."""

import pytest

from moorage.model.config import Flavor, FlavorQuota, Fungibility, Quota, ResourceGroup
from moorage.model.fleet import GPU
from tests.support.builders import HIGH, WITHIN, flavor, group, job, node, nodes, team
from tests.support.lab import Lab

DEFAULT = Fungibility()
LOOK_ON = Fungibility(look_past_borrowing=True)
EVICT_HERE = Fungibility(stop_at_preemption=True)
LOOK_ON_OR_EVICT_HERE = Fungibility(look_past_borrowing=True, stop_at_preemption=True)
RATHER_EVICT = Fungibility(look_past_borrowing=True, prefer_preemption=True)


def pools():
    return [node(f"{name}1", labels={"pool": name}) for name in "xy"]


def flavor_taken(fungibility, **ways):
    """Each flavor is one node, which a job can have in one way: it fits, borrows, evicts, or is full."""
    own = {name: 0 if way == "borrows" else 8 for name, way in ways.items()}
    lent = {name: 8 - gpus for name, gpus in own.items()}
    mine = team("a", groups=[group(**own)], cohort="c", preemption=WITHIN, fungibility=fungibility)
    lab = Lab(pools(), flavor("x"), flavor("y"), *mine, *team("b", groups=[group(**lent)], cohort="c"))
    for name, way in ways.items():
        if way in ("evicts", "full"):
            lab.run(job(f"on-{name}", select={"pool": name}, priority=HIGH if way == "full" else 0))
    lab.submit(job("new", priority=HIGH))
    taken = lab.status("new").assignments[0].flavors[GPU]
    assert lab.victims() == ([f"on-{taken}"] if ways[taken] == "evicts" else [])
    assert lab.nodes_of("new") == [f"{taken}1"]
    return taken


# What each setting takes, in the order DEFAULT, LOOK_ON, EVICT_HERE, LOOK_ON_OR_EVICT_HERE, RATHER_EVICT.
@pytest.mark.parametrize(
    ("x", "y", "taken"),
    [
        ("fits", "fits", "xxxxx"),
        ("fits", "borrows", "xxxxx"),
        ("fits", "evicts", "xxxxx"),
        ("borrows", "fits", "xyxyy"),
        ("borrows", "borrows", "xxxxx"),
        ("borrows", "full", "xxxxx"),
        ("evicts", "fits", "yyxxy"),
        ("evicts", "borrows", "yyxxx"),
        ("evicts", "evicts", "xxxxx"),
        ("evicts", "full", "xxxxx"),
        ("full", "fits", "yyyyy"),
        ("full", "borrows", "yyyyy"),
        ("full", "evicts", "yyyyy"),
    ],
)
def test_fungibility_decides_which_flavor_is_taken(x, y, taken):
    every = DEFAULT, LOOK_ON, EVICT_HERE, LOOK_ON_OR_EVICT_HERE, RATHER_EVICT
    assert "".join(flavor_taken(each, x=x, y=y) for each in every) == taken


@pytest.mark.parametrize(("fungibility", "taken"), [(DEFAULT, "x"), (LOOK_ON, "x"), (RATHER_EVICT, "y")])
def test_borrowing_goes_before_a_later_eviction_unless_eviction_is_preferred(fungibility, taken):
    assert flavor_taken(fungibility, x="borrows", y="evicts") == taken


def gpus_and_cpus(**by_flavor):
    quotas = {name: (Quota(GPU, gpus), Quota("cpu", cpu)) for name, (gpus, cpu) in by_flavor.items()}
    return ResourceGroup(tuple(FlavorQuota(*each) for each in quotas.items()))


def test_a_groups_resources_all_come_from_one_flavor():
    lab = Lab(pools(), flavor("x"), flavor("y"), *team("a", groups=[gpus_and_cpus(x=(8, 1_000), y=(4, 8_000))]))
    lab.submit(job("split", "1x8", cpu=2_000), job("whole", "1x4", cpu=2_000))
    assert (lab.why("split"), lab.status("whole").assignments[0].flavors) == ("OVER_QUOTA", {GPU: "y", "cpu": "y"})


def test_each_group_gives_its_own_flavor_and_each_must_have_room():
    cores = ResourceGroup((FlavorQuota("cores", (Quota("cpu", 3_000),)),))
    lab = Lab(pools(), flavor("x"), flavor("y"), Flavor("cores"), *team("a", groups=[group(x=0, y=8), cores]))
    lab.submit(job("one", "1x1", cpu=2_000), job("two", "1x1", cpu=2_000), job("no-cpu", "1x1"))
    assert lab.status("one").assignments[0].flavors == {GPU: "y", "cpu": "cores"}
    assert (lab.admitted(), lab.status("two").wait.shortfall.resource) == (["no-cpu", "one"], "cpu")


def test_a_wait_names_the_flavor_that_can_come_free_and_not_one_that_never_could():
    lab = Lab(pools(), flavor("x"), flavor("y"), *team("a", groups=[group(x=4, y=8)]))
    lab.submit(job("one"), job("two"))
    assert lab.status("two").wait.shortfall.flavor == "y"


def test_each_resource_is_borrowed_on_its_own():
    mine = team("a", groups=[gpus_and_cpus(any=(8, 0))], cohort="c")
    lab = Lab(nodes(1), *mine, *team("b", groups=[gpus_and_cpus(any=(0, 4_000))], cohort="c"))
    lab.submit(job("one", "1x4", cpu=3_000), job("two", "1x4", cpu=3_000))
    borrowed = {each.resource: each.borrowed for each in lab.queue("ClusterQueue/a").usage}
    assert (lab.admitted(), borrowed) == (["one"], {GPU: 0, "cpu": 3_000})


def test_an_evicted_workload_may_start_again_in_another_flavor():
    lab = Lab(pools(), flavor("x"), flavor("y"), *team("a", groups=[group(x=8, y=8)], preemption=WITHIN))
    lab.run(job("low"))
    lab.submit(job("high", select={"pool": "x"}, priority=HIGH))
    lab.obey()
    assert (lab.nodes_of("high"), lab.nodes_of("low"), lab.evictions()) == (["x1"], ["y1"], {"low": 1})
