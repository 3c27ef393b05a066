"""LeaderWorkerSets. Each group is a workload, and is stopped by evicting its pods."""

from contextlib import suppress

from moorage.manifests import keys
from moorage.manifests.leader_worker_sets import group_templates, leader_worker_set_from
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import LEADER_WORKER_SET, Group, GroupMembership, JobObject
from moorage_k8s.core.reconcile import rollouts
from moorage_k8s.kinds.integration import Integration, parent_of_gang
from moorage_k8s.kinds.pod_json import Metadata, OwnerReference

_MOST_GROUPS = 10_000


def _key(namespace: str, name: str) -> str:
    return f"{LEADER_WORKER_SET}/{namespace}/{name}"


class LeaderWorkerSetIntegration(Integration):
    resource = Resource("leaderworkerset.x-k8s.io", ("v1",), "leaderworkersets", LEADER_WORKER_SET, optional=True)
    pod_owner = "StatefulSet"

    def key(self, item: Json) -> str:
        return _key(item["metadata"]["namespace"], item["metadata"]["name"])

    def is_queued(self, item: Json) -> bool:
        """The pods of one that is older than the policies are queued one by one."""
        group = item.get("spec", {}).get("leaderWorkerTemplate", {})
        return parent_of_gang(group.get("workerTemplate", {})) == label_names.OF_A_LEADER_WORKER_SET

    def templates(self, item: Json) -> list[Json]:
        """None for one that cannot be read, of which `workload` says why."""
        with suppress(MoorageError):
            return [template for _, _, template in self.pod_sets(item)]
        return []

    def pod_sets(self, item: Json) -> list[tuple[str, int, Json]]:
        return [(each.pod_set.name, each.pod_set.count, each.root.value) for each in group_templates(Field(item))]

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        if (replicas := root["spec"]["replicas"]).integer(1) > _MOST_GROUPS:
            raise replicas.error(f"is above the limit of {_MOST_GROUPS:,} groups. Split the set.")
        return leader_worker_set_from(root)

    def membership(self, root: Field, templates: list[Json]) -> GroupMembership | None:
        if super().membership(root, templates):
            raise root["metadata"]["labels"][keys.GROUP].error("cannot join many workloads into one. Remove it.")
        return None

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        return obj

    def split(self, item: Json, obj: JobObject) -> list[JobObject]:
        """A rolling update adds groups beyond `replicas`."""
        spec, subject = item["spec"], obj.subject
        count = min(max(spec.get("replicas", 1), item.get("status", {}).get("replicas", 0)), _MOST_GROUPS)
        follow = spec.get("startupPolicy") == "LeaderReady" or keys.LWS_EXCLUSIVE in annotations_of(item)

        def group(index: int) -> JobObject:
            key, own = f"{obj.key}/{index}", Group(LEADER_WORKER_SET, subject.namespace, f"{subject.name}-{index}")
            groups = rollouts.replica_groups_of(key, obj.spec.pod_sets, workers_follow=follow) if obj.spec else ()
            return replace(obj, key=key, membership=GroupMembership(own, 1), replica_groups=groups)

        return list(map(group, range(count)))

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> tuple[str, int | None] | None:
        labels = pod.labels
        if pod.annotations.get(label_names.GANG_OF_PARENT) != label_names.OF_A_LEADER_WORKER_SET:
            return None
        key = f"{_key(pod.namespace, labels.get(keys.LWS_NAME, ''))}/{labels.get(keys.LWS_GROUP_INDEX)}"
        return (rollouts.leader_key if labels.get(keys.LWS_WORKER_INDEX) == "0" else rollouts.workers_key)(key), None
