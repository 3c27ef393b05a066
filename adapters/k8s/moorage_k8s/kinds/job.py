"""batch/v1 Jobs."""

import msgspec

from moorage.manifests import keys
from moorage.manifests.jobs import job_from
from moorage.manifests.parsing.fields import Field, Reading
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import JOBS
from moorage_k8s.client.metadata import Json, annotations_of, controller_of, labels_of, number
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import Demand, JobObject, ReplicaGroup
from moorage_k8s.kinds import cel, failure_policy
from moorage_k8s.kinds.integration import INTEGRATIONS, Integration, SuspendableIntegration, names_a_queue

# What differs between Jobs that are otherwise alike.
GIVEN_TO_A_JOB = (keys.JOB_NAME, keys.LEGACY_JOB_NAME, "batch.kubernetes.io/controller-uid", "controller-uid")
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class JobIntegration(SuspendableIntegration):
    resource = JOBS
    pod_owner = "Job"
    managed_by = "kubernetes.io/job-controller"
    name_labels = (keys.JOB_NAME, keys.LEGACY_JOB_NAME)
    index_annotation = keys.COMPLETION_INDEX
    start_time_locks_template = True
    # The last two are set first, while the Job's remaining pods are being removed.
    endings = (("Complete", True), ("Failed", False), ("SuccessCriteriaMet", True), ("FailureTarget", False))

    def _is_parent(self, kind: Integration | None) -> bool:
        return kind is not None and kind is not self and kind.pod_owner == self.pod_owner

    def parent_of(self, item: Json) -> str:
        controller = controller_of(item)
        return str(controller["uid"]) if controller and self._is_parent(INTEGRATIONS.get(controller["kind"])) else ""

    def is_queued(self, item: Json) -> bool:
        return self.runs_here(item) and bool(self.parent_of(item) or names_a_queue(item, item["spec"]["template"]))

    def sweep_key(self, item: Json) -> bytes | None:
        """A Job's name can matter to a rule about other pods, so a Job that may have one shares nothing."""
        template = item["spec"]["template"]
        has_pod_rules = "affinity" in template["spec"] or "topologySpreadConstraints" in template["spec"]
        if has_pod_rules or "ownerReferences" in item["metadata"]:
            return None
        annotations = annotations_of(item) | {LAST_APPLIED: ""}, template.get("metadata", {}).get("annotations")
        labels = own_labels(item), own_labels(template)
        spec = item["spec"] | {"selector": None, "template": template["spec"]}
        return msgspec.json.encode((item["metadata"]["namespace"], labels, annotations, spec))

    def at_full_size(self, item: Json) -> Json:
        """If its parallelism is not the one that was admitted, its owner has written a new one."""
        written, _, admitted = annotations_of(item).get(label_names.LOWERED_SIZE, "").partition("/")
        if not (number(written) or 0) > item["spec"].get("parallelism", 1) == number(admitted):
            return item
        return item | {"spec": item["spec"] | dict.fromkeys(_size_fields(item), number(written))}

    def lower_to_bound(self, item: Json, pods: list[Json]) -> None:
        if 0 < (bound := sum("nodeName" in each["spec"] for each in pods)) < len(pods):
            item["spec"]["parallelism"] = bound

    def size(self, item: Json) -> int:
        return size_of(item["spec"])

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        return job_from(root)

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        spec, parent = item["spec"], self.parent_of(item)
        group = ReplicaGroup("main", 0, size_of(spec), demand_of(spec, item.get("status", {})), {obj.key: None})
        obj = replace(obj, size_fields={}, size_is_lowered=False) if obj.size_fields else obj
        if parent:
            owner, labels = INTEGRATIONS[controller_of(item)["kind"]], labels_of(item)
            position = number(labels.get(owner.child_index_label)) or 0
            group = replace(group, pod_set=labels.get(owner.pod_set_label, ""), first=position)
        elif (full := self.at_full_size(item)) is not item or (obj.spec and obj.spec.partial_admission):
            fields = {name: full["spec"].get(name, 1) for name in _size_fields(item)}
            obj = replace(obj, size_fields=fields, size_is_lowered=full is not item)
        elif obj.spec and obj.spec.pod_sets[0].min_count == 1:
            group = replace(group, demand=replace(group.demand, independent=True))
        state, outcome = self.suspend_state(item, [spec]), self.outcome(item)
        return replace(obj, replica_groups=(group,), parent=parent, suspend_state=state, outcome=outcome)

    def cel_runs_here(self) -> str:
        parents = (name for name, each in INTEGRATIONS.items() if self._is_parent(each))
        return f"{super().cel_runs_here()} && !{cel.owned_by(*parents)}"

    def cel_prepare(self, *, is_update: bool) -> str:
        edits = failure_policy.on_update("object", "oldObject") if is_update else failure_policy.on_create("object")
        patches = (cel.when(due, cel.add(f"'/spec{path}'", value)) for due, path, value in edits)
        return cel.joined(super().cel_prepare(is_update=is_update), *patches)


JOB = JobIntegration()


def own_labels(holder: Json) -> dict[str, str]:
    """Those of a Job or its template, without the ones that Kubernetes adds."""
    return {key: value for key, value in labels_of(holder).items() if key not in GIVEN_TO_A_JOB}


def _size_fields(job: Json) -> tuple[str, ...]:
    follows = annotations_of(job).get(keys.COMPLETIONS_EQUAL, "").lower() == "true"
    return ("parallelism", "completions") if follows else ("parallelism",)


def size_of(spec: Json) -> int:
    parallelism, completions = spec.get("parallelism", 1), spec.get("completions")
    return int(parallelism if completions is None else min(parallelism, completions))


def demand_of(spec: Json, status: Json) -> Demand:
    parallelism, completions = spec.get("parallelism", 1), spec.get("completions")
    if spec.get("completionMode") == "Indexed" and completions is not None:
        done = _ranges(status.get("completedIndexes")) + _ranges(status.get("failedIndexes"))
        left = completions - sum(last - first + 1 for first, last in done)
        pinned = completions <= parallelism
        return Demand(min(parallelism, left), pinned, done if pinned else (), independent=not pinned)
    uncounted = status.get("uncountedTerminatedPods", {}).get("succeeded", ())
    succeeded = status.get("succeeded", 0) + len(uncounted)
    if completions is None:
        return Demand(None if succeeded else parallelism)
    return Demand(min(parallelism, completions - succeeded), independent=completions > parallelism)


def _ranges(indexes: str | None) -> tuple[tuple[int, int], ...]:
    """Reads a list such as "1,3-5"."""
    spans = (obj.split("-") for obj in (indexes or "").split(",") if obj)
    return tuple((int(span[0]), int(span[-1])) for span in spans)
