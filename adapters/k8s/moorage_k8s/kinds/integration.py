"""What the adapter needs to know about a kind of workload."""

from functools import reduce
from typing import Any

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.templates import Template, template_from
from moorage.manifests.workloads import workload_from
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import (
    Json,
    annotations_of,
    conditions_of,
    controller_of,
    full_name,
    labels_of,
    number,
    time_ms,
)
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import (
    GROUP,
    Demand,
    Group,
    GroupMembership,
    JobObject,
    Outcome,
    ReplicaGroup,
    SuspendState,
)
from moorage_k8s.kinds import cel, failure_policy
from moorage_k8s.kinds.pod_json import Metadata, OwnerReference

# By kind. The package's `__init__` fills it.
INTEGRATIONS: dict[str, "Integration"] = {}


class Integration:
    """The defaults suit a kind with one pod template and a count. Its pods are stopped by evicting them."""

    resource: Resource
    can_suspend = False
    # The kind that controls its pods: itself, or one that it creates, as a Deployment does a ReplicaSet.
    pod_owner: str
    template_path: tuple[str, ...] = ("spec", "template")
    size_path: tuple[str, ...] = ("spec", "replicas")
    # The labels in which its controller gives each pod the object's name, and the name of its pod set.
    name_labels: tuple[str, ...] = ()
    pod_set_label = ""
    # If it creates Jobs: the label that numbers those of one pod set.
    child_index_label = ""
    # The kinds of object that it creates and that are no workloads, because its own marks are on their templates.
    owns: tuple[str, ...] = ()
    # If its pods are read from an object that it creates: that object's kind. It is handed that under `companion_key`.
    companion = companion_key = ""

    def is_companion(self, item: Json, made: Json) -> bool:
        """An owner reference can be forged, so by default it must have the object's namespace and name too."""
        return full_name(made) == full_name(item)

    def at_full_size(self, item: Json) -> Json:
        """As it was before partial admission lowered its size."""
        return item

    def rights(self) -> dict[str, tuple[str, ...]]:
        """The verbs that the adapter needs, by resource of the kind's API group."""
        return {self.resource.plural: ("list", "watch")}

    def key(self, item: Json) -> str:
        """The key by which its pods refer to it."""
        return str(item["metadata"]["uid"])

    def is_queued(self, item: Json) -> bool:
        return names_a_queue(item, *self.templates(item))

    def is_suspended(self, item: Json) -> bool:
        return False

    def parent_of(self, item: Json) -> str:
        """The uid of the queued object that created it. Only that one is a workload."""
        return ""

    def requested(self, item: Json) -> Json:
        """Its spec, without what Moorage writes there."""
        spec: Json = item["spec"]
        return spec

    def sweep_key(self, item: Json) -> bytes | None:
        """Equal for objects that differ only in name and uid, which then share one reading. None shares nothing."""
        return None

    def size(self, item: Json) -> int:
        count = value_at(item, self.size_path)
        return 1 if count is None else int(count)

    def templates(self, item: Json) -> list[Json]:
        """The pod template of each pod set that has pods."""
        return [value_at(item, self.template_path)]

    def open_templates(self, item: Json) -> list[Json]:
        """As `templates`, but a change to one of these changes the object."""
        return self.templates(item)

    def pod_sets(self, item: Json) -> list[tuple[str, int, Json]]:
        """The name, size and template of each pod set, as Kueue's Workload lists them."""
        return [("main", self.size(item), self.templates(item)[0])]

    def read_template(self, root: Field) -> Template:
        template, size = (reduce(Field.__getitem__, path, root) for path in (self.template_path, self.size_path))
        return template_from(template, "main", max(1, size.integer(1)), size, {})

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        return workload_from(root, self.resource.kind, [self.read_template(root)])

    def membership(self, root: Field, templates: list[Json]) -> GroupMembership | None:
        metas = [each["metadata"] for each in (root, *map(Field, templates))]
        name = next(filter(None, (meta["labels"][keys.GROUP].text() for meta in metas)), "")
        if not name:
            return None
        sizes = (meta[where][keys.GROUP_SIZE] for meta in metas for where in ("labels", "annotations"))
        size = next((each.digits(least=1) for each in sizes if each.given), 0)
        return GroupMembership(Group(GROUP, metas[0]["namespace"].text(), name), size)

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        """Adds what changes as it runs: its ranks, whether it is suspended, and how it ended."""
        size = self.size(item)
        return replace(obj, replica_groups=(ReplicaGroup("main", 0, size, Demand(size), {obj.key: None}),))

    def split(self, item: Json, obj: JobObject) -> list[JobObject]:
        """Its job objects, if it is more than one workload."""
        return [obj]

    def is_as_in_kueue(self, item: Json) -> bool:
        """Whether Kueue finds the same templates in it as `pod_sets` does."""
        return True

    def creators(self) -> list[str]:
        """The kinds that own such an object."""
        return [name for name, each in INTEGRATIONS.items() if self.resource.kind in each.owns]

    def has_ended(self, item: Json) -> bool:
        return self.with_state(item, JobObject()).outcome is not None

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> tuple[str, int | None] | None:
        """The key of the object of this kind that a pod is queued under, and the pod's index there."""
        return None

    def key_of_pod_owner(self, namespace: str, name: str) -> str:
        """The key of the object behind a `pod_owner`, if that is not the owner's uid."""
        return ""


class SuspendableIntegration(Integration):
    """A kind that has no pods until the adapter resumes it, and that is stopped by suspending it."""

    can_suspend = True
    suspend_path: tuple[str, ...] = ("spec", "suspend")
    # The condition by which its controller shows that it has seen the suspension.
    suspended_condition = "Suspended"
    # Each condition that ends it, and whether that is a success. The first one that is true counts.
    endings: tuple[tuple[str, bool], ...]
    # If it has `spec.managedBy`: the value that stands for its own controller.
    managed_by = ""
    # The annotation that has a pod's index.
    index_annotation = ""
    # Its pod template can be edited only while its status has no `startTime`.
    start_time_locks_template = False
    # The API versions that its policies are for.
    policy_versions: tuple[str, ...] = ("*",)

    def __init__(self) -> None:
        self._api_versions = {f"{self.resource.group}/{version}" for version in self.resource.versions}

    def rights(self) -> dict[str, tuple[str, ...]]:
        status = {f"{self.resource.plural}/status": ("patch",)} if self.start_time_locks_template else {}
        return {self.resource.plural: ("list", "watch", "patch"), **status}

    def runs_here(self, item: Json) -> bool:
        if "ownerReferences" in item["metadata"] and controller_of(item).get("kind") in self.creators():
            return False
        return not self.managed_by or item["spec"].get("managedBy", self.managed_by) == self.managed_by

    def is_queued(self, item: Json) -> bool:
        return self.runs_here(item) and super().is_queued(item)

    def mark(self, item: Json) -> None:
        """Makes the templates say whose their pods are, if the pods' owner references cannot."""

    def unmark(self, item: Json) -> None:
        """Undoes `mark`."""

    def lower_to_bound(self, item: Json, pods: list[Json]) -> None:
        """Edits its size so that those of its pods that have no node are no longer asked for."""

    def steps_between(self, before: Json, after: Json) -> list[Json]:
        """The specs to write in turn, in order to get from one to the other."""
        return [after]

    def pod_keys(self, item: Json) -> list[str]:
        """The controller keys of its pods, if they are known by their marks."""
        return []

    def is_suspended(self, item: Json) -> bool:
        return bool(value_at(item, self.suspend_path))

    def with_suspend(self, item: Json, suspend: bool) -> Json:
        """A copy of an object or of a merge patch, with the flag set."""
        return with_value(item, self.suspend_path, suspend)

    def requested(self, item: Json) -> Json:
        return with_value(item["spec"], self.suspend_path[1:], None)

    def suspend_state(self, item: Json, job_specs: list[Json]) -> SuspendState:
        """`job_specs` are those of the batch/v1 Jobs that run its pods, if any do."""
        annotations, awaiting = annotations_of(item), list(filter(failure_policy.awaits_exits, job_specs))
        return SuspendState(
            suspended=self.is_suspended(item),
            suspend_observed=self.suspended_condition in conditions_of(item),
            attempt=number(annotations.get(label_names.ATTEMPT)) or 0,
            has_failure_policy=any("podFailurePolicy" in each for each in job_specs),
            cancelled=label_names.CANCELLED in annotations,
            awaits_exits=bool(awaiting),
            may_fail_pods=bool(awaiting) and all(map(failure_policy.may_fail_pods, awaiting)),
        )

    def outcome(self, item: Json) -> Outcome | None:
        conditions = conditions_of(item)
        for name, succeeded in self.endings:
            if ending := conditions.get(name):
                return Outcome(succeeded, ending.get("message", ""), time_ms(ending.get("lastTransitionTime")))
        return None

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        state, outcome = self.suspend_state(item, []), self.outcome(item)
        return replace(super().with_state(item, obj), suspend_state=state, outcome=outcome)

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> tuple[str, int | None] | None:
        if controller.kind != self.resource.kind or controller.api_version not in self._api_versions:
            return None
        by_itself = pod.labels.get(keys.MANAGED) == keys.BY_ITSELF
        return None if by_itself else (controller.uid, number(pod.annotations.get(self.index_annotation)))

    # The CEL of its admission policies. A `holder` is `object` or `oldObject`.

    def cel_suspended(self, holder: str) -> str:
        return cel.flag(holder, self.suspend_path)

    def cel_template(self, holder: str) -> str:
        return ".".join((holder, *self.template_path))

    def cel_templates(self) -> str:
        """The list of the object's pod templates."""
        return f"[{self.cel_template('object')}]"

    def cel_runs_here(self) -> str:
        own = f"'{self.managed_by}'"
        tests = [f"object.spec.?managedBy.orValue({own}) == {own}"] if self.managed_by else []
        tests += [f"!{cel.controlled_by(*self.creators())}"] if self.creators() else []
        return " && ".join(tests) or "true"

    def cel_queued(self, holder: str) -> str:
        return cel.queued(holder, self.cel_template(holder))

    def cel_label_maps(self, holder: str) -> str:
        """The list of its label maps that may name a queue."""
        return f"[{cel.all_of(holder, cel.LABELS)}, {cel.all_of(self.cel_template(holder), cel.LABELS)}]"

    def cel_asks(self, test: str) -> str:
        """Whether the template `pod` of any of its pod sets may pass a test."""
        return f"{self.cel_templates()}.exists(pod, {test})"

    def cel_checks(self) -> list[tuple[str, str]]:
        """What a queued object must meet: each an expression about `object`, and what to say if it is false."""
        return []

    def cel_prepare(self, *, is_update: bool) -> str:
        """The patch that labels its pod templates, so that their pods wait for Moorage."""
        template = self.cel_template("object")
        label = cel.joined(cel.opened(template, cel.LABELS), cel.put(template, cel.LABELS, keys.MANAGED, cel.BY_PARENT))
        if not is_update:
            return label
        # Labelling the template of an object that runs would be refused, or would restart its pods.
        editable = self.cel_suspended("oldObject")
        if self.start_time_locks_template:
            editable += " && !oldObject.?status.?startTime.hasValue()"
        return cel.when(f"{cel.has(cel.old(template), cel.LABELS, keys.MANAGED)} || {editable}", label)


def suspendable() -> dict[str, SuspendableIntegration]:
    return {name: each for name, each in INTEGRATIONS.items() if isinstance(each, SuspendableIntegration)}


def evictable() -> list[Integration]:
    return [each for each in INTEGRATIONS.values() if not each.can_suspend]


def names_a_queue(*holders: Json) -> bool:
    return any(key in labels for labels in map(labels_of, holders) for key in keys.QUEUE_LABELS)


def is_elastic_job(item: Json) -> bool:
    return annotations_of(item).get(keys.ELASTIC_JOB, "").lower() == "true"


def parent_of_gang(holder: Json) -> str:
    """Of a pod or a template: which sort of object makes a gang of such pods, if any does."""
    return str(((holder.get("metadata") or {}).get("annotations") or {}).get(label_names.GANG_OF_PARENT, ""))


def value_at(value: Any, path: tuple[str, ...]) -> Any:
    for field in path:
        value = value.get(field) if value else None
    return value


def with_value(item: Json, path: tuple[str, ...], value: object) -> Json:
    return item | {path[0]: with_value(item.get(path[0]) or {}, path[1:], value) if len(path) > 1 else value}
