"""Deployments and StatefulSets that are gangs, or members of a group. Other ones' pods are queued singly."""

from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.preferences import default_spread
from moorage.manifests.workloads import workload_from
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import DEPLOYMENTS, Resource
from moorage_k8s.client.metadata import Json, labels_of, number
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import STATEFUL_SET, Demand, Group, GroupMembership, JobObject, ReplicaGroup
from moorage_k8s.kinds.integration import Integration, parent_of_gang
from moorage_k8s.kinds.pod_json import Metadata, OwnerReference


def _is_a_gang(template: Json) -> bool:
    return parent_of_gang(template) == label_names.OF_A_STATEFUL_SET


class _Replicas(Integration):
    def _key(self, namespace: str, name: str) -> str:
        return f"{self.resource.kind}/{namespace}/{name}"

    def key(self, item: Json) -> str:
        return self._key(item["metadata"]["namespace"], item["metadata"]["name"])

    def is_queued(self, item: Json) -> bool:
        return keys.GROUP in labels_of(item["spec"]["template"])

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        template = self.read_template(root)
        pod_set = replace(template.pod_set, preferences=default_spread(template.root["spec"], ""))
        reading = workload_from(root, self.resource.kind, [with_fields(template, pod_set=pod_set)])
        # The policies name the submitter on the template, and anyone can write the object's own annotations.
        submitter = template.root["metadata"]["annotations"][keys.SUBMITTER].text()
        return with_fields(reading, value=replace(reading.value, submitter=submitter))

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        replicas = self.size(item)
        if not replicas and obj.spec:
            return replace(obj, spec=replace(obj.spec, pod_sets=()), templates=(), replica_groups=())
        gradual = item["spec"].get("podManagementPolicy") == "OrderedReady"
        group = ReplicaGroup("main", 0, replicas, Demand(replicas), {obj.key: None}, gradual)
        return replace(obj, replica_groups=(group,))


class DeploymentIntegration(_Replicas):
    resource = DEPLOYMENTS
    pod_owner = "ReplicaSet"

    def key_of_pod_owner(self, namespace: str, name: str) -> str:
        """A ReplicaSet's name is its Deployment's and a hash."""
        return self._key(namespace, name.rpartition("-")[0])

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> tuple[str, int | None] | None:
        suffix = f"-{pod.labels.get('pod-template-hash')}"
        if controller.kind != "ReplicaSet" or keys.GROUP not in pod.labels or not controller.name.endswith(suffix):
            return None
        return self._key(pod.namespace, controller.name.removesuffix(suffix)), None


class StatefulSetIntegration(_Replicas):
    resource = Resource("apps", ("v1",), "statefulsets", "StatefulSet")
    pod_owner = "StatefulSet"

    def is_queued(self, item: Json) -> bool:
        """One that Kueue made a gang of stays one."""
        return super().is_queued(item) or (_is_a_gang(item["spec"]["template"]) and self.size(item) > 0)

    def membership(self, root: Field, templates: list[Json]) -> GroupMembership | None:
        own = Group(STATEFUL_SET, root["metadata"]["namespace"].text(), root["metadata"]["name"].text())
        return super().membership(root, templates) or GroupMembership(own, 1)

    def key_of_pod_owner(self, namespace: str, name: str) -> str:
        return self._key(namespace, name)

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> tuple[str, int | None] | None:
        is_a_gang = pod.annotations.get(label_names.GANG_OF_PARENT) == label_names.OF_A_STATEFUL_SET
        is_member = is_a_gang or keys.GROUP in pod.labels
        if (controller.api_version, controller.kind) != ("apps/v1", "StatefulSet") or not is_member:
            return None
        return self._key(pod.namespace, controller.name), number(pod.name.rpartition("-")[2])
