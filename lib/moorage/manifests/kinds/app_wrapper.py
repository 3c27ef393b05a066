"""The pod sets of an AppWrapper, which are those of the objects that it wraps."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace as with_fields
from functools import partial, reduce

from moorage.manifests.kinds.job_roles import job_role, jobset_roles
from moorage.manifests.kinds.roles import Role
from moorage.manifests.parsing.fields import Field, Json, quoted
from moorage.model.value import replace

# Gives the roles of a wrapped object of a declared kind, or None for any other.
RolesOf = Callable[[Field], list[Role] | None]

# Its controller finds the pod sets of these by itself.
_INFERRED = ("Pod", "Deployment", "StatefulSet", "Job", "JobSet", "PyTorchJob", "RayCluster", "RayJob")
_STEP = re.compile(r"([^.\[\]]+)|\[([0-9]{1,4})\]")
_LONGEST_STEM = 56


def _open_info(component: int, number: int, count: int, item: Json) -> Json:
    infos = item["spec"]["components"][component].setdefault("podSetInfos", [])
    infos += [{} for _ in range(count - len(infos))]
    return {"metadata": infos[number], "spec": infos[number]}


def _own_roles(wrapped: Field, roles_of: RolesOf) -> list[Role]:
    kind, spec = wrapped["kind"].text(), wrapped["spec"]
    if kind == "Pod":
        return [Role("main", 1, wrapped, wrapped, dict)]
    if kind in ("Deployment", "StatefulSet"):
        in_order = kind == "StatefulSet" and spec["podManagementPolicy"].text() != "Parallel"
        count, rank = spec["replicas"].integer(1), (("apps.kubernetes.io/pod-index", 1),)
        return [Role("main", count, spec["replicas"], spec["template"], dict, late=in_order, rank=rank)]
    if kind == "Job":
        return [job_role(wrapped)]
    return list(jobset_roles(wrapped)) if kind == "JobSet" else roles_of(wrapped) or []


def _step(holder: Field, step: re.Match[str]) -> Field:
    return holder[step[1]] if step[1] else next(iter(holder.items()[int(step[2]) :]), Field(None))


def _listed_role(component: Field, listed: Field, own: list[Role]) -> Role:
    """With the ranks of the wrapped kind, if that is known."""
    template = reduce(_step, _STEP.finditer(listed["path"].required().text()), component)
    if not template.given:
        raise listed["path"].error(f"{quoted(listed['path'].value)} leads to no pod template.")
    same = (each for each in own if each.template.steps == template.steps)
    # Nothing is known of the order in which another kind makes its pods.
    unknown = Role("", listed["replicas"].integer(1), listed["replicas"], template, dict, late=not own)
    return next(same, unknown)


def _component_roles(component: Field, status: Field, roles_of: RolesOf) -> list[Role]:
    """In the order in which its controller hands out `podSetInfos`."""
    wrapped = component["template"].required()
    own = _own_roles(wrapped, roles_of)
    if listed := component["podSets"].items() or status["podSets"].items():
        return [_listed_role(component, each, own) for each in listed]
    if wrapped["kind"].text() == "LeaderWorkerSet" or (own and wrapped["kind"].text() not in _INFERRED):
        raise component["podSets"].error(f"is missing. List the pod sets of its {wrapped['kind'].text()} there.")
    return [each for each in own if each.name != "submitter" or wrapped["kind"].text() != "RayJob"]


def _with_info(template: Field, info: Field) -> Field:
    if not (info.given and template.given):
        return template
    marks = {key: template["metadata"][key].texts() | info[key].texts() for key in ("labels", "annotations")}
    spec = template["spec"].required()
    lists = {key: [each.value for holder in (spec, info) for each in holder[key].items()] for key in ("tolerations",)}
    selector = {"nodeSelector": spec["nodeSelector"].texts() | info["nodeSelector"].texts()}
    return Field({"metadata": marks, "spec": spec.value | lists | selector}, template.where, template.steps)


def roles_of(root: Field, wrapped_roles: RolesOf) -> Iterator[Role]:
    meta, statuses, number = root["metadata"], root["status"]["componentStatus"].items(), 0
    stem = meta["name"].text(meta["generateName"].text())[:_LONGEST_STEM].rstrip(".-")
    for index, component in enumerate(root["spec"]["components"].required().items()):
        roles = _component_roles(component, statuses[index] if index < len(statuses) else Field(None), wrapped_roles)
        infos = component["podSetInfos"].items()
        for position, role in enumerate(roles):
            name, number = f"{stem}-{number}", number + 1
            yield with_fields(
                role,
                name=name,
                template=_with_info(role.template, infos[position] if position < len(infos) else Field(None)),
                open_template=partial(_open_info, index, position, len(roles)),
                is_as_in_kueue=False,
                read=role.read and with_fields(role.read, pod_set=replace(role.read.pod_set, name=name)),
            )
