"""Small pods that cannot be packed count for their whole nodes, so that they cannot keep whole-node gangs out."""

from random import Random

import pytest

from moorage.model.config import FlavorQuota, Preemption, Quota, Reach, ResourceGroup
from moorage.model.fleet import GPU, HOSTNAME, PodSet, Preference, Requirement, Selector, TopologyRequest
from moorage.model.value import replace
from moorage_admission.core.cluster.scattering import cannot_be_packed
from tests.support.budget_builders import HOUR, budgeted, fleet, work
from tests.support.builders import RECLAIM, job, jobs, node, nodes, settings, team
from tests.support.lab import Lab


def steered(spec, **fields):
    return replace(spec, pod_sets=(replace(spec.pod_sets[0], **fields),))


def on_nodes(operator, *names):
    return Selector((Requirement(HOSTNAME, operator, names),))


def lab_of(node_count, a=24, s=8, preemption=RECLAIM):
    lanes = (team(name, gpus, cohort="lab", preemption=preemption) for name, gpus in (("a", a), ("s", s)))
    return Lab(nodes(node_count), *(each for lane in lanes for each in lane))


def pinned(name, node, size="1x1"):
    return job(name, size, "s", select={HOSTNAME: node})


WAYS = {
    "selector": lambda n: {"node_selector": {HOSTNAME: f"n{n}"}},
    "affinity": lambda n: {"node_affinity": (on_nodes("In", f"n{n}"),)},
    "host port": lambda n: {"host_ports": ("TCP/80",)},
}


@pytest.mark.parametrize("way", WAYS)
def test_one_small_pod_on_every_node_makes_way_until_the_owner_has_its_quota(way):
    lab = lab_of(4)
    for n in range(1, 5):
        lab.run(steered(job(f"s{n}", "1x1", "s"), **WAYS[way](n)))
    assert len({lab.nodes_of(f"s{n}")[0] for n in range(1, 5)}) == 4
    lab.submit(*jobs(4))
    lab.cycles(30)
    assert (lab.used("a"), lab.used("s") > 0, sorted(lab.evictions().values())) == (24, True, [1, 1, 1])


def test_a_gang_of_one_pod_per_node_makes_way_even_under_a_disruption_budget():
    lab = lab_of(4)
    lab.run(steered(job("s1", "4x1", "s"), one_per=(HOSTNAME,)))
    assert not lab.state.usage.may_veto("s1")
    lab.submit(job("a1"))
    assert lab.victims() == ["s1"]
    assert "needs whole nodes" in lab.status("s1").stop.message


def test_pods_that_share_the_nodes_that_their_quota_covers_stay_guaranteed():
    lab = lab_of(3, a=16, s=16)
    lab.run(*(pinned(f"s{n}", f"n{n % 2 + 1}") for n in range(6)))
    lab.submit(*jobs(2))
    assert (lab.used("a"), lab.victims()) == (8, [])


def test_a_few_replicas_in_a_large_cohort_stay_guaranteed():
    lab = lab_of(125, a=992)
    lab.run(steered(job("replicas", "3x1", "s"), one_per=(HOSTNAME,)))
    lab.submit(job("a1", "124x8"))
    assert (lab.admitted(), lab.victims()) == (["replicas"], [])


def test_they_make_way_only_for_a_gang_within_its_quota_that_may_reclaim_them_wherever_it_lands():
    for lab, spec in (
        (lab_of(4, a=4, s=8), job("borrower")),
        (lab_of(4, preemption=Preemption()), job("meek")),
        (lab_of(4, a=22), steered(job("apart", "3x7"), one_per=(HOSTNAME,))),
    ):
        lab.run(*(pinned(f"s{n}", f"n{n}", "1x2") for n in range(1, 5)))
        lab.submit(spec)
        assert (lab.state_of(spec.uid), lab.victims()) == ("PENDING", [])


def test_borrowers_go_before_scattered_pods():
    lab = Lab(nodes(3), *team("a", 16, cohort="lab", preemption=RECLAIM), *team("s", 8, cohort="lab"))
    lab.apply(*team("b", 0, cohort="lab"))
    lab.run(pinned("s1", "n1"), pinned("s2", "n2"), job("borrower", queue="b"))
    lab.submit(job("a1"))
    assert lab.victims() == ["borrower"]


@pytest.mark.parametrize(
    ("fields", "unpackable"),
    [
        ({"node_selector": {"product": "H100"}}, False),
        ({"node_selector": {"serial": "7"}}, True),
        ({"node_affinity": (on_nodes("NotIn", "broken"),)}, False),
        ({"node_affinity": (Selector(on_nodes("NotIn", *"12345").requirements * 2),)}, True),
        ({"preferences": (Preference(1, Selector((Requirement("product", "In", ("H100",)),))),)}, False),
        ({"preferences": (Preference(1, spread_key=HOSTNAME),)}, True),
    ],
)
def test_choosing_a_kind_of_node_or_avoiding_a_few_is_no_scattering(fields, unpackable):
    lab = Lab([node("n0", labels={"product": "A100"})])
    assert not cannot_be_packed(PodSet("main", 1, node_selector={"serial": "7"}), lab.state.fleet)
    lab.apply(nodes=[node(f"n{n}", labels={"product": "H100", "serial": f"{n}"}) for n in range(1, 13)])
    assert cannot_be_packed(PodSet("main", 1, **fields), lab.state.fleet) is unpackable


def test_a_preference_to_spread_holds_only_as_far_as_the_quota_covers_the_nodes():
    lab, spread = lab_of(8, a=48, s=16), (Preference(100, spread_key=HOSTNAME, spread_group="web"),)
    lab.run(*(steered(each, preferences=spread) for each in jobs(6, "s", "1x1")))
    assert len({lab.nodes_of(uid)[0] for uid in lab.admitted()}) == 2
    lab.run(job("a1", "6x8"))
    assert lab.state.usage.may_veto("s1")


def test_gpus_that_its_queue_holds_beside_a_scattered_pod_count_once():
    lab = lab_of(3, a=16)
    lab.run(pinned("s1", "n1"), job("s2", "1x7", "s"))
    assert lab.state.usage.may_veto("s1")


@pytest.mark.parametrize("hog", [{"cpu": 90_000}, {"ephemeral-storage": 30}, {"vpc.amazonaws.com/efa": 30}])
@pytest.mark.parametrize("gpus", [0, 1])
def test_no_resource_keeps_an_owner_from_its_quota_nor_does_idle_quota_of_other_hardware_excuse_it(hog, gpus):
    has = {"cpu": 96_000, "ephemeral-storage": 32, "vpc.amazonaws.com/efa": 32}

    def lane(name, nvidia, amd):
        quotas = Quota(GPU, nvidia), Quota("amd.com/gpu", amd), Quota("cpu", 10**9), Quota("memory", 10**15)
        return team(name, groups=(ResourceGroup((FlavorQuota("any", quotas),)),), cohort="lab", preemption=RECLAIM)

    lab = Lab([replace(each, allocatable={GPU: 8} | has) for each in nodes(4)], *lane("a", 24, 0), *lane("s", 8, 24))
    lab.run(*(steered(each, requests={GPU: gpus} | hog) for each in jobs(4, "s")))
    lab.submit(
        *(steered(each, requests={GPU: 8} | {name: amount // 2 for name, amount in has.items()}) for each in jobs(3))
    )
    lab.cycles(30)
    assert lab.used("a") == 24


def test_a_node_that_loses_a_gpu_is_counted_again():
    lab = lab_of(4)
    lab.run(*(pinned(f"s{n}", f"n{n}") for n in range(1, 5)))
    lab.apply(nodes=[node("n1", gpus=7)])
    assert list(lab.state.usage.unusable.scattered_under_quota.beside.values()) == [27_000]


@pytest.mark.parametrize("seed", [355, 371, 457, *range(20)])
def test_queues_that_pin_and_spread_their_pods_do_not_evict_each_other_for_ever(seed):
    dice, policy = Random(seed), Preemption(reclaim=Reach.ANY, within=Reach.LOWER)
    size, quotas = dice.choice([3, 4, 6]), {name: dice.choice([4, 8, 8, 16]) for name in "abc"}
    lanes = [each for name, gpus in quotas.items() for each in team(name, gpus, cohort="lab", preemption=policy)]
    lab = Lab(nodes(size), *lanes, settings(fair_sharing=dice.random() < 0.5), audit=False)
    for number in range(12):
        shape = dice.choice(["1x1", "1x2", "1x4", "1x8", "2x1", "3x1", "2x4", "2x8"])
        spec = job(f"j{number}", shape, dice.choice("abc"), priority=dice.choice([0, 0, 5]))
        if (draw := dice.random()) < 0.25:
            spec = steered(spec, one_per=(HOSTNAME,))
        elif draw < 0.5:
            spec = steered(spec, node_selector={HOSTNAME: f"n{dice.randint(1, size)}"})
        lab.submit(spec)
        lab.obey()
    for _ in range(6):
        lab.wait(700)
        lab.obey()
    assert max(lab.evictions().values(), default=0) <= 12


def budgets_with_a_pod_on_each_node():
    lab = Lab(nodes(2), fleet(), budgeted("a", 1), budgeted("s", 1))
    lab.run(*(steered(work(f"s{n}", "1x1"), host_ports=("TCP/80",)) for n in (1, 2)))
    return lab


def gpus_charged_for_an_hour(lab):
    before = lab.queue("Queue/s").budget.used_gpu_ms
    lab.wait(HOUR)
    return (lab.queue("Queue/s").budget.used_gpu_ms - before) / 3.6e6


def test_a_budget_pays_for_the_gpus_that_stand_idle_beside_its_pods_only_while_another_queue_waits():
    lab, free = budgets_with_a_pod_on_each_node(), 16 * 0.02
    lab.submit(work("s3"))
    assert gpus_charged_for_an_hour(lab) == pytest.approx(2)
    lab.submit(work("a1"))
    assert gpus_charged_for_an_hour(lab) == pytest.approx(16 - free)
    lab.run(work("a2", "1x4"))
    assert gpus_charged_for_an_hour(lab) == pytest.approx(12 - free)
    lab.restart()
    assert gpus_charged_for_an_hour(lab) == pytest.approx(12 - free)
    lab.cancel("a1")
    assert gpus_charged_for_an_hour(lab) == pytest.approx(2)


def test_a_promised_start_is_kept_although_its_pods_are_scattered():
    lab = lab_of(4)
    lab.run(*(job(f"a{n}", max_exec_ms=HOUR * 1000) for n in range(3)), job("s0", queue="s", max_exec_ms=HOUR * 1000))
    lab.submit(steered(job("s1", "4x1", "s"), one_per=(HOSTNAME,)))
    lab.wait(HOUR / 2)
    promised_at_ms = lab.status("s1").reservation.promised_at_ms
    lab.wait(HOUR / 2)
    lab.see("STOPPED", "a0", "a1", "a2")
    lab.submit(*jobs(3, prefix="next"))
    lab.obey()
    admissions = [each.at_ms for each in lab.stored.history if (each.uid, each.event) == ("s1", "ADMITTED")]
    assert admissions[0] <= promised_at_ms


def test_a_node_is_emptied_although_that_takes_gangs_that_lie_on_many():
    lab = lab_of(4, a=8, s=24)
    lab.run(*(steered(each, one_per=(HOSTNAME,)) for each in jobs(7, "s", "4x1")))
    lab.submit(job("a1"))
    lab.obey()
    assert lab.state_of("a1") == "RUNNING"


def test_a_budget_pays_for_scattered_pods_that_run_unfunded_while_another_queue_waits():
    lab = Lab(nodes(2), fleet(), budgeted("a", 1), budgeted("s", 1))
    lab.run(*(steered(work(f"a{n}", "1x4"), host_ports=("TCP/80",)) for n in (1, 2)))
    lab.submit(work("s0", "2x8"), work("a3"))
    lab.run(steered(work("s1", "2x4"), one_per=(HOSTNAME,)))
    assert lab.status("s1").funding.name == "UNFUNDED"
    assert gpus_charged_for_an_hour(lab) == pytest.approx(8 - 16 * 0.02)


SPREAD = (Preference(100, spread_key=HOSTNAME, spread_group="web"),)


def test_replicas_that_prefer_to_spread_leave_their_queue_its_right_to_reclaim():
    lab = lab_of(5, a=16, s=24)
    lab.run(*(steered(each, preferences=SPREAD) for each in jobs(3, "s", "1x1")), *jobs(2))
    lab.apply(*team("a", 0, cohort="lab"), *team("idle", 16, cohort="lab"))
    lab.submit(job("wide", queue="s"))
    lab.obey()
    assert lab.state_of("wide") == "RUNNING"
    assert (lab.state.usage.may_veto("wide"), lab.state.usage.may_veto("s1")) == (True, False)


def test_replicas_that_were_packed_in_spite_of_their_preference_are_not_scattered():
    lab = lab_of(2, a=12, s=4)
    lab.run(*(steered(each, preferences=SPREAD) for each in jobs(4, "s", "1x1")))
    lab.restart()
    assert lab.state.usage.may_veto("s1")


def test_two_coarse_labels_that_together_name_a_node_are_scattering():
    places = [{"row": f"{n // 4}", "column": f"{n % 4}"} for n in range(16)]
    fleet_ = Lab([node(f"n{n}", labels=each) for n, each in enumerate(places)]).state.fleet
    selectors = {"row": "1"}, places[5]
    assert [cannot_be_packed(PodSet("main", 1, node_selector=each), fleet_) for each in selectors] == [False, True]


def test_a_budget_does_not_pay_because_work_waits_for_other_nodes():
    lab = budgets_with_a_pod_on_each_node()
    lab.apply(nodes=[node("n3", labels={"product": "H100"})])
    lab.submit(*(work(f"a{n}", select={"product": "H100"}) for n in (1, 2)))
    assert gpus_charged_for_an_hour(lab) == pytest.approx(2)


@pytest.mark.parametrize("shape", [{"host_ports": ("TCP/80",)}, {"requests": {GPU: 1, "cpu": 96_000}}])
@pytest.mark.parametrize("cohort", ["", "lab"])
def test_with_no_reclaim_a_queue_still_keeps_no_more_than_it_could_hold(shape, cohort):
    no_borrowing = (ResourceGroup((FlavorQuota("any", (Quota(GPU, 8, 0 if cohort else None),)),)),)
    lab = Lab(nodes(4, cpu=96_000), *team("a", 24, cohort=cohort), *team("s", groups=no_borrowing, cohort=cohort))
    lab.run(*(steered(each, **shape) for each in jobs(4, "s", "1x1")))
    lab.submit(*jobs(4, cpu=80_000))
    lab.cycles(30)
    assert (lab.used("a"), lab.used("s") > 0, sorted(lab.evictions().values())) == (24, True, [1, 1, 1])


def test_the_only_queue_keeps_its_guarantee_however_its_pods_lie():
    lab = Lab(nodes(4), *team("s", 8))
    lab.run(*(pinned(f"s{n}", f"n{n}") for n in range(1, 5)))
    assert lab.state.usage.may_veto("s1")


def test_a_pod_that_its_gang_leaves_alone_on_a_node_is_scattered():
    lab = lab_of(4, a=16, s=16)
    for name in ("s1", "s2", "s3", "s4"):
        lab.run(steered(job(name, "8x1", "s"), topology=TopologyRequest(HOSTNAME)))
        lab.see("RANKS_FINISHED", name, ranks=tuple(range(1, 8)))
    lab.submit(*jobs(2))
    lab.obey()
    assert lab.used("a") == 16


def test_without_a_topology_a_gang_fills_the_gaps_that_its_queue_has_left():
    lab = lab_of(4, a=16, s=16)
    for name in ("s1", "s2", "s3", "s4"):
        lab.run(job(name, "8x1", "s"))
        lab.see("RANKS_FINISHED", name, ranks=tuple(range(1, 8)))
    lab.run(*jobs(3))


def test_a_queue_that_such_pods_take_above_its_quota_reclaims_nothing_for_another_such_gang():
    lab, on_one_node = lab_of(3, a=8, s=16), TopologyRequest(HOSTNAME)
    for name in ("s1", "s2"):
        lab.run(steered(job(name, "8x1", "s"), topology=on_one_node))
        lab.see("RANKS_FINISHED", name, ranks=tuple(range(1, 8)))
    lab.run(job("a1"), job("a2", "1x4"))
    lab.submit(steered(job("s3", "8x1", "s"), topology=on_one_node))
    assert lab.victims() == []
