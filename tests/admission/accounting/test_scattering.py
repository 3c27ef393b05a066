"""Small pods that cannot be packed count for their whole nodes, so that they cannot keep whole-node gangs out."""

import pytest

from moorage.model.config import Preemption
from moorage.model.fleet import BLOCK, HOSTNAME, SUBBLOCK, PodSet, Preference, Requirement, Selector
from moorage.model.value import replace
from moorage_admission.core.accounting.scattering import cannot_be_packed
from tests.support.builders import RECLAIM, job, jobs, nodes, team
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
    "preference": lambda n: {"preferences": (Preference(100, on_nodes("In", f"n{n}")),)},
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


def test_they_make_way_only_for_a_gang_within_its_quota_that_may_reclaim_and_can_be_packed():
    for lab, spec in (
        (lab_of(4, a=4, s=8), job("borrower")),
        (lab_of(4, preemption=Preemption()), job("meek")),
        (lab_of(4), steered(job("apart", "4x7"), one_per=(HOSTNAME,), count=3)),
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
        ({"node_selector": {"nvidia.com/gpu.product": "H100"}}, False),
        ({"node_selector": {BLOCK: "b1"}}, False),
        ({"node_selector": {SUBBLOCK: "s1"}}, True),
        ({"node_affinity": (on_nodes("NotIn", "broken"),)}, False),
        ({"node_affinity": (on_nodes("NotIn", *(f"n{n}" for n in range(9))),)}, True),
        ({"preferences": (Preference(1, spread_key=HOSTNAME),)}, True),
    ],
)
def test_choosing_a_kind_of_node_or_avoiding_a_few_is_no_scattering(fields, unpackable):
    assert cannot_be_packed(PodSet("main", 1, **fields), ()) is unpackable
