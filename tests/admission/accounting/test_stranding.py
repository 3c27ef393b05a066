"""Work that takes a GPU node's CPU or memory pays for the GPUs that it leaves unusable, and makes way."""

import pytest

from moorage.model.config import FlavorQuota, Preemption, Quota, Reach, ResourceGroup
from moorage.model.fleet import GPU
from tests.support.budget_builders import HOUR, budgeted, fleet, work
from tests.support.builders import HIGH, RECLAIM, job, jobs, node, nodes, team
from tests.support.lab import Lab

CORES, MOST_CORES = 96_000, 90_000


def budgets(node_count):
    return Lab(nodes(node_count, cpu=CORES), fleet(), budgeted("a", percent=99), budgeted("s", percent=1))


def used_gpu_hours(lab, queue):
    return lab.queue(f"Queue/{queue}").budget.used_gpu_ms / 3.6e6


def test_work_with_no_accelerator_evicts_no_other_teams_gpu_work():
    lab = budgets(8)
    lab.run(*(work(f"a{n}", cpu=80_000) for n in range(8)))
    lab.wait(9 * HOUR)
    lab.submit(*(work(f"s{n}", "1x0", cpu=MOST_CORES) for n in range(8)))
    lab.wait(48 * HOUR)
    assert (lab.evictions(), lab.free_gpus()) == ({}, 0)
    assert not any(lab.status(f"s{n}").reservation for n in range(8))


@pytest.mark.parametrize(
    ("gpus", "cpu", "charged"), [(0, 90_000, 7.5), (1, 90_000, 7.5), (1, 12_000, 1), (8, 96_000, 8)]
)
def test_a_pod_is_charged_for_its_largest_part_of_the_node_and_the_stranded_part_is_kept_apart(gpus, cpu, charged):
    lab = budgets(1)
    lab.run(work("s1", f"1x{gpus}", cpu=cpu))
    lab.wait(HOUR)
    assert used_gpu_hours(lab, "s") == pytest.approx(charged)
    usage = lab.status("s1").usage
    assert sum(each.milli_gpus for each in usage) == gpus * 1000
    assert sum(each.stranded_milli_gpus for each in usage) == (charged - gpus) * 1000


def test_work_with_no_accelerator_has_protection_only_on_a_node_without_any():
    lab = Lab([node("n1", cpu=CORES), node("cpu1", 0, cpu=CORES)], fleet(), budgeted("a", 1), budgeted("s", 1))
    lab.run(*(work(f"s{n}", "1x0", cpu=MOST_CORES) for n in (1, 2)))
    assert [(lab.nodes_of(uid), lab.status(uid).protected_until_ms > 0) for uid in ("s1", "s2")] == [
        (["cpu1"], True),
        (["n1"], False),
    ]
    lab.submit(work("a1", cpu=80_000))
    assert lab.admitted() == ["a1", "s1"]


def test_under_a_quota_of_gpus_alone_the_owner_takes_back_nodes_from_cpu_work():
    lab = Lab(nodes(2, cpu=CORES), *team("a", 16), *team("s", 0))
    lab.run(*jobs(2, "s", "1x0", cpu=MOST_CORES))
    lab.submit(job("a1", cpu=80_000))
    assert len(lab.victims()) == 1
    lab.cycles(20)
    assert ("a1" in lab.admitted(), sum(lab.evictions().values())) == (True, 1)


def test_with_a_right_to_reclaim_cpu_work_evicts_only_cpu_work_of_other_queues():
    groups = [ResourceGroup((FlavorQuota("any", (Quota("cpu", cpu), Quota(GPU, 8))),)) for cpu in (CORES, 0)]
    owner = team("s", groups=groups[:1], cohort="c", preemption=Preemption(Reach.LOWER, Reach.ANY))
    lab = Lab(nodes(1, cpu=CORES), *owner, *team("a", groups=groups[1:], cohort="c"))
    lab.run(job("a1", cpu=80_000))
    lab.submit(job("s1", "1x0", "s", cpu=MOST_CORES, priority=HIGH))
    assert lab.victims() == []


def test_stranded_gpus_count_as_borrowed_and_are_reclaimed_down_to_the_quota():
    lab = Lab(
        nodes(4, cpu=CORES),
        *team("a", 16, cohort="c", preemption=RECLAIM),
        *team("s", 16, cohort="c", preemption=RECLAIM),
    )
    lab.run(*jobs(4, "s", "1x1", cpu=CORES))
    lab.submit(*jobs(3, cpu=80_000))
    lab.cycles(20)
    assert [uid[0] for uid in lab.admitted()] == ["a", "a", "s", "s"]
    assert sum(lab.evictions().values()) == 2


def test_a_gang_that_would_strand_more_than_its_quota_has_no_right_to_reclaim():
    queues = (each for name in "as" for each in team(name, 16, cohort="c", preemption=RECLAIM))
    lab = Lab(nodes(5, cpu=CORES), *queues)
    lab.run(*jobs(4, cpu=80_000))
    lab.submit(job("s-wide", "3x1", "s", cpu=CORES))
    assert lab.victims() == []
    lab.cancel("s-wide")
    lab.submit(job("s-fair", "2x1", "s", cpu=CORES))
    assert len(lab.victims()) == 1
