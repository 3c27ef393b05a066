"""Every accelerator counts with its worth in GPUs, wherever GPUs are counted."""

import msgspec
import pytest

from moorage.model.accelerators import DEFAULT_ACCELERATORS, DEFAULT_WORTHS, Accelerators
from moorage.model.config import Brake, Drain
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU, HOSTNAME
from moorage.model.overview import Census, GetFleetRequest
from moorage.model.shadow import GetShadowReportResponse
from moorage.model.value import replace
from moorage_admission.core.cluster.replica_feed import ReplicaFeed
from moorage_admission.core.events.samples import TakeSample
from moorage_admission.core.queries.fleet_map import FleetMap
from moorage_admission.core.queries.queue_figures import queue_figures
from moorage_admission.core.state import brakes
from tests.support.budget_builders import HOUR, budgeted, fleet, funding, gpu_hours, share_of, work
from tests.support.builders import elastic, node, nodes, settings, with_resource
from tests.support.lab import Lab

AMD, MIG, NPU = "amd.com/gpu", "nvidia.com/mig-1g.10gb", "example.com/npu-large"


def lab_with(resource, node_count, *config, units=8):
    teams = budgeted("a", percent=10), budgeted("b", percent=90)
    return Lab([with_resource(resource, each) for each in nodes(node_count, gpus=units)], fleet(), *teams, *config)


def runs(resource, team, count, size="1x8", **fields):
    return [with_resource(resource, work(f"{team}{number}", size, **fields)) for number in range(count)]


def spans(lab, uid):
    """The thousandths and the hours of each interval."""
    intervals = (each for each in lab.stored.intervals.values() if each.uid == uid)
    return [(each.milli_gpus, ((each.end_at_ms or lab.now_ms) - each.start_at_ms) / 3.6e6) for each in intervals]


def test_the_closest_name_gives_the_worth():
    listed = Accelerators({"example.com/*": 2, "example.com/npu-*": 0.29, NPU: 4, AMD: 0})
    names = NPU, "example.com/npu-small", "example.com/fpga", AMD, GPU, MIG, "nvidia.com/mig-7g.80gb", "cpu"
    assert list(map(listed.worth, names)) == [4_000, 290, 2_000, 0, 1_000, 142, 1_000, 0]


@pytest.mark.parametrize(
    "worths", [{"cpu": 1}, {"*": 1}, {"a.com/*-x": 1}, {NPU: -1}, {NPU: 1e-4}, {NPU: float("nan")}]
)
def test_a_bad_list_is_refused(worths):
    with pytest.raises(MoorageError) as refused:
        lab_with(GPU, 1, settings(accelerators=worths))
    assert "accelerators[" in refused.value.field


@pytest.mark.parametrize(("resource", "worth"), [(AMD, 1), (MIG, 0.142), (NPU, 2.5)])
def test_budgets_get_their_shares_and_have_usage(resource, worth):
    lab = lab_with(resource, 10, settings(accelerators={"example.com/npu-*": 2.5}))
    lab.submit(*runs(resource, "a", 10))
    lab.submit(*runs(resource, "b", 10))
    lab.wait(7 * 24 * HOUR)
    assert share_of(lab, "a") == pytest.approx(0.1, abs=0.02)
    assert gpu_hours(lab).total() == pytest.approx(80 * worth * 7 * 24)
    budget = lab.queue("Queue/b").budget
    assert budget.gpus == pytest.approx(72 * worth)
    assert budget.used_gpu_ms / 3.6e6 == pytest.approx(gpu_hours(lab, funded_only=True)["b"], rel=0.01)


def test_slices_are_shown_exactly_and_rounded_up():
    lab = lab_with(MIG, 2, units=7)
    lab.submit(*runs(MIG, "a", 1, "1x3"))
    [interval], budget = lab.status("a0").usage, lab.queue("Queue/a").budget
    assert (lab.status("a0").milli_gpus, interval.milli_gpus, interval.gpus) == (426, 426, 1)
    assert (budget.funded_milli_gpus, budget.funded_gpus) == (426, 1)
    domain = FleetMap(lab.state, GetFleetRequest()).draw(0)[0].domain
    assert (domain.milli_gpus, domain.milli_teams) == (Census(held=426, stranded=568, free=994), {"Queue/a": 426})
    assert (domain.gpus, domain.teams) == (Census(held=1, stranded=1, free=1), {"Queue/a": 1})
    [effect] = lab.dry_run(workloads=tuple(runs(MIG, "b", 1, "2x4")))
    assert (effect.milli_gpus, effect.gpus) == (1_136, 2)
    lab.send(TakeSample(1_000))
    assert (lab.stored.samples[-1].held_gpu_ms, lab.stored.samples[-1].fleet_gpu_ms) == pytest.approx((426, 1_988))


@pytest.mark.parametrize(("size", "is_fast"), [("1x7", True), ("1x8", False)])
def test_the_fast_lane_takes_at_most_one_gpu_of_slices(size, is_fast):
    lab = lab_with(MIG, 10)
    lab.submit(*runs(MIG, "b", 1, size, min_runtime_ms=900_000))
    assert (funding(lab, "b0") == "FAST") == is_fast


def test_a_change_of_the_list_counts_from_then_on():
    lab = lab_with(NPU, 1)
    lab.submit(*runs(NPU, "a", 2))
    for worths in ({NPU: 0.5}, {NPU: 2}, {}):
        lab.wait(HOUR)
        lab.apply(settings(accelerators=worths))
        assert lab.status("a1").milli_gpus == lab.state.fleet.total_milli_gpus == 8_000 * worths.get(NPU, 0)
        lab.restart()
    lab.wait(HOUR)
    assert spans(lab, "a0") == [(0, 1), (4_000, 1), (16_000, 1), (0, 1)]
    assert (lab.queue("Queue/a").budget.used_gpu_ms, lab.status("a0").attempt) == (20 * 3_600_000, 1)


def test_placement_hears_of_the_list_first_and_at_each_change():
    cluster = lab_with(NPU, 1, settings(accelerators={NPU: 2})).state.fleet

    def sent():
        return [each.accelerators and each.accelerators.worths for each in feed.take_changes()]

    feed = ReplicaFeed(cluster)
    assert sent() == [{NPU: 2}]
    cluster.set_node("new", node("new"))
    assert sent() == [None]
    cluster.set_accelerators(DEFAULT_ACCELERATORS)
    assert (sent(), sent()) == ([{}], [])


def without_thousandths(value):
    """As it is read after being stored with whole GPUs alone."""
    fields = {name: each for name, each in msgspec.to_builtins(value).items() if "milli" not in name}
    return msgspec.convert(fields, type(value))


def test_a_ledger_that_counted_only_whole_nvidia_gpus_keeps_its_totals():
    only_nvidia = settings(accelerators={name: 0 for name in DEFAULT_WORTHS if name != GPU})
    lab = lab_with(AMD, 1, only_nvidia)
    lab.apply(nodes=[node("nvidia")])
    lab.submit(*runs(AMD, "a", 1), *runs(GPU, "b", 1))
    lab.wait(HOUR)
    for uid, workload in lab.stored.workloads.items():
        status = replace(workload.status, usage=tuple(map(without_thousandths, workload.status.usage)), milli_gpus=0)
        lab.stored.workloads[uid] = replace(workload, status=status)
    lab.stored.config = {ref: each for ref, each in lab.stored.config.items() if each != only_nvidia}
    lab.restart()
    lab.wait(HOUR)
    assert (spans(lab, "a0"), spans(lab, "b0")) == ([(0, 1), (8_000, 1)], [(8_000, 2)])
    assert [lab.queue(f"Queue/{team}").budget.used_gpu_ms / 3.6e6 for team in "ab"] == [8, 16]


def test_notes_in_whole_gpus_are_read():
    stored = brakes.Brakes({brakes.NOTE: msgspec.msgpack.encode((16, {60_000: 8}))})
    assert (stored.has_room(8_000, 0, 0), stored.has_room(8_001, 0, 0)) == (True, False)
    findings = msgspec.msgpack.decode(msgspec.msgpack.encode({"evicted_gpus": 24}), type=GetShadowReportResponse)
    assert findings.evicted_milli_gpus == 24_000


@pytest.mark.parametrize(("resource", "units", "each_minute"), [(AMD, 1, 2), (MIG, 3, 4)])
def test_the_cap_on_evictions_counts_their_worth(resource, units, each_minute):
    lab = lab_with(resource, 10, Brake("cap", 2), units=units)
    lab.submit(*runs(resource, "a", 10, f"1x{units}"))
    lab.apply(*(Drain(f"d{each}", (each,), at_ms=lab.now_ms) for each in lab.state.fleet.nodes))
    for minutes in (1, 2):
        lab.restart()
        assert len(lab.admitted()) == 10 - minutes * each_minute
        lab.wait(61)


def test_runs_with_no_accelerator_neither_show_as_gpus_nor_use_up_the_room_beside_a_reserve():
    lab = Lab([*nodes(2), node("cpu", gpus=0)], fleet(reserve_gpus=1), budgeted("a", 1), budgeted("b", 1))
    lab.run(*(work(f"a{number}", "1x0", cpu=1, select={HOSTNAME: "cpu"}) for number in range(20)))
    lab.submit(work("b1"))
    assert lab.status("b1").funding.name == "FUNDED"
    assert [lab.queue(f"Queue/{name}").budget.funded_gpus for name in "ab"] == [0, 8]


def test_a_queues_figures_include_the_pods_above_a_minimum():
    lab = Lab(nodes(3), fleet(), budgeted("a", 1))
    lab.submit(elastic(work("a1", "3x8"), 1))
    lab.obey()
    lab.wait(HOUR)
    [figures] = queue_figures(lab.state, ["Queue/a"])
    assert (figures.held_gpus, figures.budget.funded_gpus, figures.budget.unfunded_gpus) == (24, 8, 16)


def test_work_that_can_never_fit_is_no_demand_in_the_fleets_samples():
    lab = Lab(nodes(1), fleet(), budgeted("a", 1))
    lab.submit(work("a1"), work("a2"), work("a-huge", "1x16"))
    lab.send(TakeSample(1_000))
    assert (lab.why("a-huge"), lab.stored.samples[-1].waiting_gpu_ms) == ("NEVER_FITS", 8_000)
