"""The custom resources that an Integration declares, whether it is built in or an admin's.

Their pods may lie under any chain of owners. So before it resumes an object, the adapter marks its pod templates as
Kueue does: with the name of its Workload object, and that of the pod set. Work that Kueue started has those already.
"""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.kinds import registry
from moorage.manifests.kinds.declaration import Declaration
from moorage.manifests.kinds.expressions import Expression, field_at, true_conditions
from moorage.manifests.kinds.roles import Role
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.parsing.times import read_time_ms
from moorage.model.errors import MoorageError
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json, annotations_of, labels_of, time_ms
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import Demand, JobObject, Outcome, ReplicaGroup, workload_name
from moorage_k8s.kinds import cel, template_edits
from moorage_k8s.kinds.integration import INTEGRATIONS, SuspendableIntegration, is_elastic_job, names_a_queue
from moorage_k8s.kinds.pod_json import Metadata, OwnerReference

# The name of a Workload object, and that of a pod set.
_Marks = tuple[str, str]
# Where expressions find the object that `sizedBy` names.
_MADE = "made"


def declared() -> dict[str, "DeclaredIntegration"]:
    return {name: each for name, each in INTEGRATIONS.items() if isinstance(each, DeclaredIntegration)}


def _key(namespace: str, marks: _Marks) -> str:
    return "/".join((namespace, *marks))


def key_by_marks(namespace: str, labels: dict[str, str], annotations: dict[str, str]) -> str:
    """The controller key of a pod of a declared kind. It is empty for any other pod."""
    pod_set, workload = labels.get(label_names.KUEUE_POD_SET), annotations.get(label_names.KUEUE_WORKLOAD, "")
    if not pod_set or label_names.KUEUE_MANAGED in labels or labels.get(keys.MANAGED) == keys.BY_ITSELF:
        return ""
    kind = workload.partition("-")[0]
    return _key(namespace, (workload, pod_set)) if any(kind == name.lower() for name in declared()) else ""


def _marks_on(role: Role) -> _Marks:
    meta = role.template["metadata"]
    return meta["annotations"][label_names.KUEUE_WORKLOAD].text(), meta["labels"][label_names.KUEUE_POD_SET].text()


def _is_managed(role: Role) -> bool:
    return role.template["metadata"]["labels"][keys.MANAGED].text() == keys.BY_PARENT


def _without_marks(template: Json) -> None:
    labels_of(template).pop(label_names.KUEUE_POD_SET, None)
    labels_of(template).pop(keys.MANAGED, None)
    (template.get("metadata") or {}).get("annotations", {}).pop(label_names.KUEUE_WORKLOAD, None)


def _as_asked(role: Role) -> Role:
    """Without what Moorage and Kueue have written on its template, but as one that is sure to be marked."""
    template = deepcopy(role.template.required().value)
    template["metadata"] = template.get("metadata") or {}
    template_edits.undo(template)
    _without_marks(template)
    template["metadata"]["labels"] = labels_of(template) | {keys.MANAGED: keys.BY_PARENT}
    field = Field(template, role.template.where, role.template.steps)
    if not role.read:
        return with_fields(role, template=field)
    pod_set = replace(role.read.pod_set, node_selector=field["spec"]["nodeSelector"].texts())
    return with_fields(role, template=field, read=with_fields(role.read, root=field, pod_set=pod_set))


def _holds(about_status: Expression, root: Field) -> bool:
    """One that reads a field which is not there yet is false."""
    with suppress(MoorageError):
        return about_status.of(bool, root)
    return False


class DeclaredIntegration(SuspendableIntegration):
    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.resource = Resource(declaration.group, declaration.versions, declaration.plural, declaration.kind, True)
        self.pod_owner, self.owns = declaration.kind, declaration.owns
        self.suspend_path, self.policy_versions = declaration.suspend, declaration.versions
        self.companion, self.companion_key = declaration.sized_by, _MADE
        super().__init__()

    def is_companion(self, item: Json, made: Json) -> bool:
        return is_elastic_job(item) and made["metadata"]["namespace"] == item["metadata"]["namespace"]

    def roles(self, item: Json) -> list[Role]:
        """None for an object that cannot be read, of which `workload` says why."""
        try:
            roles = registry.roles_of(self.declaration, Field(item))
            return [each for each in roles if each.template.given and _marks_on(each)]
        except MoorageError:
            return []

    def runs_here(self, item: Json) -> bool:
        """If its rule cannot be evaluated, `workload` says why."""
        if not ("spec" in item and super().runs_here(item)):
            return False
        with suppress(MoorageError):
            return self.declaration.queued_if.of(bool, Field(item))
        return True

    def is_queued(self, item: Json) -> bool:
        """One that runs with no attempt and no marks is older than the policies. Its pods are queued as pods."""
        holders = (each.value for each in registry.label_holders(self.declaration, Field(item)))
        if not (self.runs_here(item) and names_a_queue(item, *holders)):
            return False
        if self.is_suspended(item) or label_names.ATTEMPT in annotations_of(item):
            return True
        return any(_marks_on(each)[1] for each in self.roles(item))

    def requested(self, item: Json) -> Json:
        components = [each.get("podSets") for each in item.get("status", {}).get("componentStatus", ())]
        return {"own": super().requested(item), "companion": item.get(self.companion_key), "components": components}

    def templates(self, item: Json) -> list[Json]:
        with suppress(MoorageError):
            return [_as_asked(each).template.value for each in self.roles(item) if each.count]
        return []

    def open_templates(self, item: Json) -> list[Json]:
        return [each.open_template(item) for each in self.roles(item) if each.count and any(_marks_on(each))]

    def pod_sets(self, item: Json) -> list[tuple[str, int, Json]]:
        """Kueue leaves out the init containers that a controller adds."""
        item = deepcopy(item)
        self.unmark(item)
        written = (
            (each, each.open_template(item) if each.is_as_in_kueue else each.template.value)
            for each in self.roles(item)
        )
        return [(role.name, role.count, template) for role, template in written]

    def workload(self, root: Field) -> Reading[WorkloadSpec]:
        self.declaration.queued_if.of(bool, root)
        roles = [_as_asked(each) for each in registry.roles_of(self.declaration, root) if each.count]
        return registry.workload_of(self.declaration, root, roles)

    def _own_marks(self, item: Json, role: Role) -> _Marks:
        return workload_name(self.resource.kind, item["metadata"]["name"], item["metadata"]["uid"]), role.name

    def marks_of_pods(self, item: Json, role: Role) -> _Marks:
        """Kueue's, for as long as an attempt that it began goes on."""
        by_kueue = all(_marks_on(role)) and not (_is_managed(role) or self.is_suspended(item))
        return _marks_on(role) if by_kueue else self._own_marks(item, role)

    def pod_keys(self, item: Json) -> list[str]:
        return [_key(item["metadata"]["namespace"], self.marks_of_pods(item, each)) for each in self.roles(item)]

    def mark(self, item: Json) -> None:
        for role in self.roles(item):
            (workload, pod_set), meta = self._own_marks(item, role), role.open_template(item).setdefault("metadata", {})
            meta["labels"] = (meta.get("labels") or {}) | {
                keys.MANAGED: keys.BY_PARENT,
                label_names.KUEUE_POD_SET: pod_set,
            }
            meta["annotations"] = (meta.get("annotations") or {}) | {label_names.KUEUE_WORKLOAD: workload}

    def unmark(self, item: Json) -> None:
        for role in filter(_is_managed, self.roles(item)):
            _without_marks(role.open_template(item))

    def lower_to_bound(self, item: Json, pods: list[Json]) -> None:
        for role in self.roles(item):
            own = [each for each in pods if labels_of(each).get(label_names.KUEUE_POD_SET) == role.name]
            unbound = [each["metadata"]["name"] for each in own if "nodeName" not in each["spec"]]
            if unbound and not role.late and (bound := len(own) - len(unbound)) < role.count:
                role.lower(item, bound, unbound)

    def is_as_in_kueue(self, item: Json) -> bool:
        return all(each.is_as_in_kueue for each in self.roles(item))

    def has_unknowable_pods(self, item: Json) -> bool:
        """Kueue names its Workload on them only with topology-aware scheduling on."""
        return not self.is_suspended(item) and not all(all(_marks_on(each)) for each in self.roles(item) if each.count)

    def outcome(self, item: Json) -> Outcome | None:
        root, declaration = Field(item), self.declaration
        succeeded = _holds(declaration.succeeded, root)
        if not (succeeded or _holds(declaration.failed, root)):
            return None
        conditions = sorted(true_conditions(root).values(), key=lambda each: each["lastTransitionTime"].text())
        last, status = conditions[-1] if conditions else Field(None), root["status"]
        message = (
            status["message"].text() or status["applicationState"]["errorMessage"].text() or last["message"].text()
        )
        ended_at = field_at(root, declaration.end_time) if declaration.end_time else Field(None)
        return Outcome(succeeded, message, read_time_ms(ended_at) or time_ms(last["lastTransitionTime"].text()))

    def with_state(self, item: Json, obj: JobObject) -> JobObject:
        root, declaration, roles = Field(item), self.declaration, self.roles(item)
        groups = (
            ReplicaGroup(
                pod_set=role.name,
                size=role.count,
                demand=Demand(role.count),
                controller_keys={_key(obj.subject.namespace, self.marks_of_pods(item, role)): None},
                gradual=role.late,
                index_labels=role.rank,
                first_index=role.first_index,
            )
            for role in roles
            if role.count
        )
        state = replace(
            self.suspend_state(item, []),
            suspend_observed=_holds(declaration.suspended, root),
            awaits_exits=declaration.awaits_exits,
        )
        return replace(
            obj,
            replica_groups=tuple(groups),
            suspend_state=state,
            outcome=self.outcome(item),
            unmarked=not all(self._is_marked(item, each) for each in roles),
            has_edited_templates=template_edits.is_edited([each.template.value for each in roles]),
            needs_restart=_holds(declaration.restart_if, root),
        )

    def _is_marked(self, item: Json, role: Role) -> bool:
        marks = self.marks_of_pods(item, role)
        return _marks_on(role) == marks and (_is_managed(role) or marks != self._own_marks(item, role))

    def controller_key_of(self, pod: Metadata, controller: OwnerReference) -> None:
        """Its pods are found by their marks."""

    def cel_runs_here(self) -> str:
        return f"has(object.spec) && {super().cel_runs_here()} && ({self.declaration.queued_if.text})"

    def cel_asks(self, test: str) -> str:
        lists = [cel.values_at("object", (*each.at, *each.template)) for each in self.declaration.pod_sets]
        return f"{cel.joined(*lists)}.exists(pod, has(pod.spec) && {test})" if lists else "true"

    def cel_label_maps(self, holder: str) -> str:
        others = (cel.values_at(holder, path) for path in self.declaration.labels_at)
        return cel.joined(f"[{cel.all_of(holder, cel.LABELS)}]", *others)

    def cel_queued(self, holder: str) -> str:
        return cel.any_names_a_queue(self.cel_label_maps(holder))

    def cel_prepare(self, *, is_update: bool) -> str:
        """One that is given a queue while it runs has pods with no marks, so it starts again."""
        return (
            cel.when(f"!{self.cel_queued('oldObject')}", cel.set_field(self.suspend_path, "true"))
            if is_update
            else "[]"
        )

    def cel_checks(self) -> list[tuple[str, str]]:
        kind, flag = self.resource.kind, ".".join(self.suspend_path)
        required = [(each.rule.text, f"{'.'.join(each.field)} {each.remedy}") for each in self.declaration.requires]
        # The API server drops a field that a definition lacks.
        suspended = f"request.operation != 'CREATE' || {self.cel_suspended('object')}"
        return [
            *required,
            (suspended, f"This cluster's {kind} has no {flag}. Upgrade its controller and its definition."),
        ]
