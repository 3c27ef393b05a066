"""The map of the fleet, the line in order, and the samples of both."""

import pytest

from moorage.model.admission import ObservationKind
from moorage.model.config import Drain
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU, Node
from moorage.model.overview import Census, GetFleetRequest, SearchWorkloadsRequest
from moorage.model.workload import WaitCause, WorkloadState
from moorage_admission.core.events.samples import TakeSample
from moorage_admission.core.queries.fleet_map import FleetMap
from moorage_admission.core.queries.positions import QueuePositions
from moorage_admission.core.scheduler import Link
from tests.support.budget_builders import HOUR, budgeted, fleet, lab_of, work
from tests.support.builders import HIGH, WITHIN, flavor, group, job, node, nodes, settings, team
from tests.support.lab import Lab


def mapped(lab, skipped=0, **asked):
    return FleetMap(lab.state, GetFleetRequest(**asked)).draw(skipped)


def names(domain):
    return {each.name: names(each) for each in domain.parts}


def searched(lab, **asked):
    return QueuePositions(lab.scheduler, SearchWorkloadsRequest(**asked)).search(0, 100)


def uids(found):
    return [each.workload.spec.uid for each in found.matches]


def sample(lab):
    lab.send(TakeSample(1_000))
    return lab.stored.samples[-1]


def on(name):
    return {"kubernetes.io/hostname": name}


@pytest.fixture
def mixed():
    troubled = [node("off", cordoned=True, unmanaged={GPU: 1}), node("down", not_ready=True), node("drained")]
    lab = Lab([*nodes(3), *troubled], *team("a"), *team("b"), Drain("d", ("drained",)))
    lab.submit(job("a1", select=on("n1")), job("b1", "1x3", "b", select=on("n2")))
    return lab


def test_each_gpu_is_counted_once_and_for_its_team(mixed):
    domain = mapped(mixed)[0].domain
    assert domain.gpus == Census(held=12, stranded=5, free=8, drained=8, cordoned=7, not_ready=8)
    assert (domain.teams, domain.draining_nodes) == ({"ClusterQueue/a": 8, "ClusterQueue/b": 3, "": 1}, 1)


def test_a_sample_counts_as_the_map_does(mixed):
    mixed.submit(job("wide", "3x8"), job("too-wide", "9x8"), job("held", held=True))
    taken = sample(mixed)
    gpus = [getattr(taken, f"{kind}_gpu_ms") / 1_000 for kind in ("fleet", "available", "held", "stranded", "waiting")]
    assert gpus == [48, 25, 12, 5, 24]


def test_nothing_is_sampled_while_the_view_is_partial():
    lab = Lab([])
    lab.sync(nodes=tuple(nodes(1)), complete=True)
    lab.send(Link.ADAPTER_RESET)
    lab.send(TakeSample(1_000))
    assert lab.stored.samples == []


def test_an_eviction_loses_its_restart_and_its_unsaved_time_once_and_no_sample_loses_more_than_it_held():
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.run(job("low"))
    lab.wait(1_000)
    lab.see(ObservationKind.CHECKPOINTED.name, "low")
    lab.wait(200)
    lab.submit(job("high", priority=HIGH))
    lab.obey()
    for _ in range(4):
        lab.send(TakeSample(200_000))
    assert [each.lost_gpu_ms / each.held_gpu_ms for each in lab.stored.samples] == [1, 1, 0.5, 0]
    assert sum(each.lost_gpu_ms for each in lab.stored.samples) == 8 * (300 + 200) * 1000


def test_owed_time_is_delivered_by_the_lesser_of_what_each_got_and_was_owed():
    lab = lab_of(2, budgeted("a", 1), budgeted("b", 1))
    lab.submit(work("a1", "2x8"))
    lab.submit(work("b1"))
    lab.wait(HOUR)
    taken = sample(lab)
    assert taken.delivered_gpu_ms / taken.owed_gpu_ms == pytest.approx(0.5)


def test_the_map_goes_as_deep_as_fits_and_pages_a_level_that_does_not():
    lab = Lab([node(f"n{n}", block=f"b{n // 6}", subblock=f"s{n // 3}") for n in range(12)])
    assert names(mapped(lab, max_parts=3)[0].domain) == {"b0": {}, "b1": {}}
    assert names(mapped(lab, max_parts=11)[0].domain) == {"b0": {"s0": {}, "s1": {}}, "b1": {"s2": {}, "s3": {}}}
    assert list(names(mapped(lab, max_parts=12)[0].domain)["b1"]["s3"]) == ["n9", "n10", "n11"]
    first, skipped = mapped(lab, path=("b1", "s3"), max_parts=2)
    last, more = mapped(lab, skipped, path=("b1", "s3"), max_parts=2)
    assert (list(names(first.domain)), list(names(last.domain)), more, last.domain.nodes) == (
        ["n9", "n10"],
        ["n11"],
        0,
        3,
    )
    assert mapped(lab, node="n7")[0].path == ("b1", "s2", "n7")


def test_nodes_with_no_labels_are_on_the_map_too():
    assert names(mapped(Lab([Node("bare")]), max_parts=5)[0].domain) == {"bare": {}}


@pytest.mark.parametrize("asked", [{"path": ("b9",)}, {"node": "n9"}, {"queue": "Queue/none"}, {"max_parts": -1}])
def test_a_map_of_what_is_not_there_is_refused(mixed, asked):
    with pytest.raises(MoorageError) as refused:
        mapped(mixed, **asked)
    assert refused.value.field == next(iter(asked))


@pytest.fixture
def busy():
    lab = lab_of(2, budgeted("a", 1), budgeted("b", 1))
    lab.submit(work("a0", "2x8", submitter="ada"))
    lab.wait(HOUR)
    lab.submit(work("a1"), work("a2", "1x1", priority=HIGH), work("a-held", held=True), work("b1"), work("b2"))
    return lab


def test_the_line_is_in_the_order_that_explain_gives(busy):
    found = searched(busy)
    assert uids(found) == ["b1", "b2", "a2", "a1", "a-held", "a0"]
    assert [each.place for each in found.matches[:4]] == [
        busy.explain(uid).standings[0].place for uid in uids(found)[:4]
    ]
    assert [(each.cause.name, each.workloads, each.gpus) for each in found.waiting] == [
        ("FULL_NOW", 4, 25),
        ("HELD", 1, 8),
    ]


def test_a_reservations_nodes_are_marked_with_their_holder(busy):
    [kept] = busy.status("b1").reservation.nodes
    assert (mapped(busy)[0].domain.reserved_nodes, mapped(busy, node=kept)[0].domain.reserved_for) == (1, "b1")
    assert mapped(busy, uid="b1")[0].domain.nodes == 1


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ({"queue": "Queue/a", "states": (WorkloadState.PENDING,)}, ["a2", "a1", "a-held"]),
        ({"queue": "Queue/lab", "text": "T/B"}, ["b1", "b2"]),
        ({"text": "a", "exact": True}, []),
        ({"text": "default/a1", "exact": True}, ["a1"]),
        ({"submitter": "ada"}, ["a0"]),
        ({"cause": WaitCause.HELD}, ["a-held"]),
        ({"node": "n1"}, ["a0"]),
    ],
)
def test_a_filter_keeps_the_order(busy, asked, found):
    assert uids(searched(busy, **asked)) == found


def test_a_team_that_never_waited_got_all_that_it_was_owed_whatever_its_gpus_weigh():
    machines = [node(name, labels={"pool": name}) for name in "xy"]
    queues = fleet(resource_groups=(group(x=8, y=8),)), budgeted("a", 1), budgeted("none")
    lab = Lab(machines, flavor("x"), flavor("y"), *queues, settings(gpu_weights={"y": 0.25}))
    lab.submit(work("a1", "1x4", select={"pool": "y"}), work("n1", "1x4", "none", select={"pool": "y"}))
    lab.wait(HOUR)
    funded, unfunded = (lab.queue(f"Queue/{name}").budget for name in ("a", "none"))
    assert (funded.owed_gpu_ms, funded.used_gpu_ms, unfunded.unfunded_gpu_ms) == (HOUR * 1000,) * 3


def test_the_teams_are_the_same_whichever_trees_have_work():
    lab = Lab(nodes(1), *team("a", cohort="all"), *team("b", cohort="all"), *team("spill"))
    assert mapped(lab)[0].teams == ("ClusterQueue/a", "ClusterQueue/b", "ClusterQueue/spill")
