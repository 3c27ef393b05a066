"""Reads objects of declared kinds from files, with the Integrations and training runtimes that lie beside them."""

from collections.abc import Iterable
from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.kinds import declaration, registry, train_job
from moorage.manifests.kinds.declaration import Declaration
from moorage.manifests.kubernetes_shapes import POD_TEMPLATE
from moorage.manifests.other_kinds import why_not_work
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.parsing.shapes import check_shape
from moorage.model.workload import WorkloadSpec


def _is_integration(root: Field) -> bool:
    return root["kind"].value == declaration.KIND and root["apiVersion"].text().startswith(keys.MOORAGE)


def describes_a_kind(root: Field) -> bool:
    return _is_integration(root) or root["kind"].value in train_job.RUNTIME_KINDS


class DeclaredKinds:
    def __init__(self, objects: Iterable[Field]) -> None:
        """`objects` are those that describe a kind."""
        self.by_kind = registry.built_in()
        self._runtimes: dict[tuple[str, str], Field] = {}
        for root in objects:
            if _is_integration(root):
                self.by_kind = registry.with_declared(self.by_kind, root)
            else:
                self._runtimes[root["kind"].text(), root["metadata"]["name"].text()] = root

    def read(self, kind: Declaration, root: Field) -> Reading[WorkloadSpec] | str:
        """The workload, or else why the object is left out."""
        root["spec"].required()
        if not kind.queued_if.of(bool, root):
            return "it does not run pods of its own in this cluster"
        notes = []
        if kind.kind == "TrainJob":
            root, has_runtime = train_job.with_foreseen_jobset(root, self._runtimes)
            why = "is not in these files, so only spec.trainer is read. Add the runtime for its other pods and rules."
            notes += [] if has_runtime else [root["spec"]["runtimeRef"].warning(why)]
        roles = registry.roles_of(kind, root)
        templates = [each.template for each in roles if each.count]
        if why := why_not_work([root, *registry.label_holders(kind, root)], templates):
            return why
        for template in templates if kind.pod_sets and not root["metadata"]["resourceVersion"].given else ():
            check_shape(template, POD_TEMPLATE)
        reading = registry.workload_of(kind, root, roles)
        return with_fields(reading, warnings=(*reading.warnings, *notes))
