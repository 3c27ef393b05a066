"""Nothing starts, and nobody is evicted, for work whose pods a quota of its namespace would refuse."""

import pytest

from moorage.model.admission import NamespaceQuota, Observation, ObservationKind
from moorage.model.config import Budget, Queue
from moorage.model.value import replace
from moorage.model.workload import NamespaceQuotaUse
from tests.support.builders import HIGH, WITHIN, gpus_of, job, nodes, team
from tests.support.lab import Lab

NAME, KEY = "ResourceQuota vision/gpus", "requests.nvidia.com/gpu"


def limited(name, size="1x8", **fields):
    spec = job(name, size, **fields)
    return replace(spec, namespace_quotas=(NamespaceQuotaUse(NAME, {KEY: gpus_of(spec)}),))


def set_quota(lab, hard, used=0):
    lab.sync(namespace_quotas=(NamespaceQuota(NAME, {KEY: hard}, {KEY: used}),))


def start(lab, *specs):
    lab.sync(workloads=specs)
    lab.sync(observations=tuple(Observation(each.uid, kind=ObservationKind.STARTED) for each in specs))


def cluster(count, *config):
    lab = Lab((), *config or team("a", preemption=WITHIN))
    lab.sync(nodes=tuple(nodes(count)), complete=True)
    return lab


def test_nobody_is_evicted_for_a_gang_above_its_namespaces_quota():
    lab = cluster(2)
    start(lab, job("low"))
    set_quota(lab, 8)
    lab.sync(workloads=(limited("high", "2x8", priority=HIGH),))
    lab.wait(7_200)
    assert (lab.admitted(), lab.why("high"), lab.status("high").reservation) == (["low"], "OVER_QUOTA", None)
    assert lab.status("high").wait.message == f"Its pods need 16 {KEY}, and {NAME} allows only 8."
    assert not any(each.starts or each.stop for each in lab.dry_run())
    set_quota(lab, 16)
    assert lab.victims() == ["low"]


def test_work_in_the_same_namespace_is_evicted_if_that_frees_the_quota():
    lab = cluster(2)
    start(lab, limited("low"))
    set_quota(lab, 16, used=8)
    lab.sync(workloads=(limited("high", "2x8", priority=HIGH),))
    assert lab.victims() == ["low"]


def test_the_victim_is_one_that_frees_the_quota_even_if_another_is_cheaper():
    lab = cluster(2)
    start(lab, limited("own", priority=1), job("other"))
    set_quota(lab, 8, used=8)
    lab.sync(workloads=(limited("high", priority=HIGH),))
    assert lab.victims() == ["own"]


def test_a_gang_is_not_starved_by_small_work_that_keeps_the_quota_in_use():
    lab = cluster(8)
    start(lab, limited("first"), limited("second"))
    set_quota(lab, 16, used=16)
    lab.sync(workloads=(limited("gang", "2x8"), limited("later")))
    lab.wait(600)
    for uid, used in (("first", 8), ("second", 0)):
        lab.finish(uid)
        set_quota(lab, 16, used)
    assert lab.admitted() == ["gang"]


def test_a_starting_gang_counts_once_when_its_pods_exist():
    lab = cluster(2)
    lab.sync(workloads=(limited("pulling"),))
    set_quota(lab, 16, used=8)
    created = replace(job("pulling"), namespace_quotas=(NamespaceQuotaUse(NAME, {KEY: 8}, created=True),))
    lab.sync(workloads=(limited("second"),))
    assert lab.admitted() == ["pulling"]
    lab.sync(workloads=(created,))
    assert lab.admitted() == ["pulling", "second"]


def test_held_work_does_not_keep_the_next_from_its_turn():
    lab = cluster(4)
    set_quota(lab, 8, used=8)
    lab.sync(workloads=tuple(map(limited, "abc")))
    lab.hold("a")
    lab.hold("b")
    set_quota(lab, 8)
    assert lab.admitted() == ["c"]


def test_work_in_other_namespaces_is_not_evicted_while_its_own_fills_the_quota():
    lab = cluster(2)
    start(lab, limited("own", priority=HIGH), job("other"))
    set_quota(lab, 8, used=8)
    lab.sync(workloads=(limited("high", priority=HIGH),))
    assert (lab.victims(), lab.status("high").wait.message[-21:]) == ([], " has 0 of its 8 left.")
    lab.finish("own")
    assert lab.admitted() == ["other"]
    set_quota(lab, 8)
    assert lab.admitted() == ["high", "other"]


@pytest.mark.parametrize("budgets", [False, True])
def test_jobs_that_fit_only_one_at_a_time_start_in_turn_and_a_finish_wakes_one(budgets):
    funded = Queue("LocalQueue/default/a", "ClusterQueue/a", budget=Budget(percent=100))
    lab = cluster(4, team("a")[0], funded) if budgets else cluster(4)
    set_quota(lab, 8)
    names = [f"j{number:02}" for number in range(20)]
    lab.sync(workloads=tuple(map(limited, names)))
    asked = lab.placements
    assert lab.order_of_starts() == names[1:]
    assert lab.placements - asked < 2 * len(names)


def test_work_goes_on_when_the_quota_is_deleted_or_the_one_before_it_is_cancelled():
    lab = cluster(2)
    set_quota(lab, 8, used=8)
    lab.sync(workloads=(limited("first"), limited("second")))
    lab.cancel("first")
    assert lab.admitted() == []
    lab.sync(removed_namespace_quotas=(NAME,))
    assert lab.admitted() == ["second"]
