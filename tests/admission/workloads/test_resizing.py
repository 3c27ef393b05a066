"""An attempt whose pods turn out larger, or grow, keeps its nodes where it can, and is charged for what it holds."""

import pytest

from moorage.model.config import FlavorQuota, Quota, ResourceGroup
from moorage.model.fleet import GPU, PodSet
from moorage.model.value import replace
from tests.support.builders import job, nodes, team
from tests.support.lab import Lab


def lab_with(cpu_quota=10_000, node_cpu=10_000):
    group = ResourceGroup((FlavorQuota("any", (Quota(GPU, 64), Quota("cpu", cpu_quota))),))
    return Lab(nodes(2, cpu=node_cpu), *team("a", groups=[group]))


def cpu_in_use(lab):
    return next(each.used for each in lab.queue("ClusterQueue/a").usage if each.resource == "cpu")


def with_sidecar(cpu):
    return replace(job("gang", "2x8", cpu=cpu), injected=(PodSet("main", requests={"cpu": cpu}),))


def test_a_gang_grows_in_place_for_its_sidecars():
    lab = lab_with()
    lab.submit(job("gang", "2x8"))
    before = lab.nodes_of("gang")
    lab.wait(10)
    lab.submit(with_sidecar(500))
    lab.wait(10)
    assert (lab.state_of("gang"), lab.status("gang").attempt, lab.nodes_of("gang")) == ("ADMITTED", 1, before)
    assert (cpu_in_use(lab), lab.gpu_seconds("gang")) == (1_000, 320)


@pytest.mark.parametrize("tight", [{"cpu_quota": 999}, {"node_cpu": 499}])
def test_it_is_admitted_again_if_its_nodes_or_its_quota_lack_the_room(tight):
    lab = lab_with(**tight)
    lab.submit(job("gang", "2x8"))
    lab.submit(with_sidecar(500))
    assert (lab.status("gang").stop.cause.name, cpu_in_use(lab)) == ("CHANGED", 0)


@pytest.mark.parametrize("asked", [0, 2_000])
def test_a_resized_pod_counts_against_quota_until_it_shrinks(asked):
    lab = lab_with()
    lab.run(job("grown", "1x1", cpu=asked))
    lab.see("RESIZED", "grown", resized={"cpu": 8_000 - asked})
    lab.restart()
    lab.submit(job("next", "1x1", cpu=4_000))
    assert (cpu_in_use(lab), lab.state_of("grown"), lab.why("next")) == (8_000, "RUNNING", "OVER_QUOTA")
    lab.see("RESIZED", "grown")
    assert lab.admitted() == ["grown", "next"]


@pytest.mark.parametrize(("only_found", "state"), [(False, "STOPPING"), (True, "RUNNING")])
def test_a_pod_that_is_seen_to_grow_past_its_quota_is_stopped(only_found, state):
    lab = lab_with(cpu_quota=4_000)
    lab.run(job("grown", "1x1", cpu=1_000))
    lab.see("RESIZED", "grown", resized={"cpu": 8_000}, estimated=only_found)
    assert (lab.state_of("grown"), cpu_in_use(lab)) == (state, 9_000)
