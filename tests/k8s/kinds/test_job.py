"""How a Job and its pods are read."""

import msgspec
import pytest

from moorage_k8s.cache import related
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.pods import read_pod
from moorage_k8s.cache.stores import PodStore
from moorage_k8s.client.events import Events
from moorage_k8s.core.model.job_objects import Demand
from moorage_k8s.core.model.objects import RankAssignment
from moorage_k8s.core.workloads.owner_index import OwnerIndex
from moorage_k8s.kinds import INTEGRATIONS, pod_json
from moorage_k8s.kinds.pod import UPSTREAM_GANGS
from moorage_k8s.kinds.reading import read_object
from tests.support.builders import gpus_of
from tests.support.k8s_objects import GPU, job, pod
from tests.support.scene import named, with_pod_spec


def read(manifest, **status):
    manifest["metadata"]["uid"] = "u"
    manifest["spec"] = {field: value for field, value in manifest["spec"].items() if value is not None}
    item, kind = manifest | {"status": status}, INTEGRATIONS[manifest["kind"]]
    return read_object(kind, item, None) if kind.is_queued(item) else None


@pytest.mark.parametrize(
    ("spec", "status", "demand"),
    [
        ({}, {"completedIndexes": "0,2"}, Demand(1, pinned=True, done=((0, 0), (2, 2)))),
        ({"completions": 7}, {"completedIndexes": "0-3", "failedIndexes": "5"}, Demand(2, independent=True)),
        ({"completions": 7, "completionMode": None}, {"succeeded": 4}, Demand(3, independent=True)),
        ({"completionMode": None}, {"succeeded": 1, "uncountedTerminatedPods": {"succeeded": ["p"]}}, Demand(1)),
        ({"completions": None, "completionMode": None}, {}, Demand(3)),
        ({"completions": None, "completionMode": None}, {"succeeded": 1}, Demand(None)),
    ],
)
def test_demand_follows_the_completions_that_are_left(spec, status, demand):
    assert read(job(pods=3, **spec), **status).replica_groups[0].demand == demand


def test_jobs_that_are_not_queued_here_are_left_alone():
    assert read(job(queue=None)) is None
    assert read(job(managedBy="example.com/hub")) is None


def test_a_job_whose_pods_another_scheduler_would_bind_is_held_with_the_field_named():
    manifest = job()
    assert read(manifest).spec.unsupported == ("spec.template.spec.schedulerName",)
    manifest["spec"]["template"]["spec"]["schedulerName"] = "moorage"
    assert read(manifest).spec.unsupported == ()


def test_an_orphaned_pod_still_belongs_to_its_workload():
    annotations = {"moorage.dev/workload": "u", "moorage.dev/attempt": "2", "moorage.dev/rank": "1"}
    meta = {"uid": "p", "namespace": "default", "name": "p", "annotations": annotations}
    item = {"metadata": meta, "spec": job()["spec"]["template"]["spec"] | {"nodeName": "n"}}
    pod = read_pod(pod_json.decode(msgspec.json.encode(item)))
    assert (pod.key, pod.assignment, pod.requests[GPU]) == ("u", RankAssignment(2, 1, 0, "u"), 8)


@pytest.mark.parametrize(
    ("written", "at_ms"), [("1800000000", 1_800_000_000_000), ("2027-01-15T08:00:00Z", 1_800_000_000_000), ("now", 0)]
)
def test_a_checkpoint_is_a_time_and_a_slip_in_it_only_warns(written, at_ms):
    manifest = job()
    manifest["metadata"]["annotations"] = {"moorage.dev/last-checkpoint": written}
    owner = read(manifest)
    assert (owner.checkpoint_at_ms, owner.event and owner.event.reason) == (at_ms, None if at_ms else "Ignored")
    assert owner.spec


def test_jobs_that_are_alike_keep_their_own_names_and_an_affinity_is_read_for_each():
    first, second = read(job("first")), read(job("second"))
    assert (first.spec.name, second.spec.name, second.subject.name) == ("first", "second", "second")
    assert gpus_of(read(job("third", gpus=4)).spec) == 8
    term = {"topologyKey": "zone", "labelSelector": {"matchLabels": {"job-name": "a"}}}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    itself, other = (read(with_pod_spec(job(name), affinity=affinity, schedulerName="moorage")).spec for name in "ab")
    assert (itself.pod_sets[0].one_per, other.pod_sets[0].one_per) == (("zone",), ())


def test_the_pods_of_kubernetes_own_pod_group_wait_for_its_least_size():
    cluster = Cluster(Events(None))
    owner_index = OwnerIndex(cluster.objects, cluster.related, {}, lambda: "gang")

    def add(name):
        made = pod(name, schedulerName="moorage", schedulingGroup={"podGroupName": "ring"})
        made["metadata"]["uid"] = name
        PodStore(cluster).take(msgspec.json.encode(made), "v1")
        return owner_index.owner(owner_index.resolve(name)).spec

    assert "does not exist" in add("a").awaits
    gang = named("scheduling.k8s.io/v1alpha2", "PodGroup", "ring", spec={"schedulingPolicy": {"gang": {"minCount": 3}}})
    gang["metadata"] |= {"namespace": "default", "uid": "g"}
    related.stores(cluster)[UPSTREAM_GANGS].put(gang)
    assert "2 of its 3 pods" in add("b").awaits
    for name in "cd":
        spec = add(name)
        assert (spec.name, spec.awaits, spec.pods, spec.unsupported) == ("ring", "", 3, ())


def test_a_pod_that_is_told_to_shrink_keeps_its_room_until_it_has():
    def cpu(asked, given):
        container = {"name": "main", "resources": {"requests": {"cpu": asked}}}
        status = {"containerStatuses": [container | {"resources": {"requests": {"cpu": given}}}]}
        item = {"spec": {"nodeName": "n", "containers": [container]}, "status": status}
        return read_pod(pod_json.decode(msgspec.json.encode(item))).requests["cpu"]

    assert [cpu("2", "4"), cpu("2", "2"), cpu("6", "4")] == [4_000, 2_000, 6_000]
