"""The declared kinds, and the workload that an object of one of them is."""

from collections.abc import Iterator, Mapping
from dataclasses import replace as with_fields
from functools import cache, partial
from importlib.resources import files

import yaml

from moorage.manifests.kinds import app_wrapper, spark, train_job
from moorage.manifests.kinds.declaration import Declaration, declaration_from
from moorage.manifests.kinds.expressions import field_at, fields_at
from moorage.manifests.kinds.roles import Role, declared_roles
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.workloads import workload_from
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec

# By kind.
Declarations = Mapping[str, Declaration]

# The kinds that Moorage reads by other means. A Workload's name starts with its owner's kind in lower case.
_TAKEN = ("cronjob", "deployment", "group", "job", "jobset", "leaderworkerset", "pod", "podgroup", "statefulset")
_TAKEN_RESOURCES = ("cronjobs", "deployments", "jobs", "jobsets", "leaderworkersets", "replicasets")

_ONLY_TO_SUSPEND = ("shutdownAfterJobFinishes", "submissionMode")


@cache
def built_in() -> Declarations:
    items = yaml.load(files(__package__).joinpath("built_in.yaml").read_text(), yaml.CSafeLoader)["items"]
    return {each.kind: each for each in (declaration_from(Field(item), needs_pod_sets=False) for item in items)}


def with_declared(known: Declarations, root: Field) -> Declarations:
    """With the kind that this Integration declares."""
    new = declaration_from(root)
    if new.kind.lower() in (*_TAKEN, *map(str.lower, known)):
        raise root["spec"]["kind"].error(f"Moorage knows a kind called {new.kind} already.")
    if new.plural in (*_TAKEN_RESOURCES, *(each.plural for each in known.values())):
        raise root["metadata"]["name"].error(f"Moorage knows a resource called {new.plural} already.")
    return {**known, new.kind: new}


def declaration_for(known: Declarations, root: Field) -> Declaration | None:
    found = known.get(root["kind"].text())
    return found if found and root["apiVersion"].text() in found.api_versions else None


def _wrapped_roles(known: Declarations, root: Field) -> list[Role] | None:
    declaration = declaration_for(known, root)
    return list(declared_roles(declaration, root)) if declaration else None


def roles_of(declaration: Declaration, root: Field) -> list[Role]:
    match declaration.kind:
        case "AppWrapper":
            return list(app_wrapper.roles_of(root, partial(_wrapped_roles, built_in())))
        case "SparkApplication":
            return spark.roles_of(root)
        case "TrainJob":
            return train_job.roles_of(root)
    return list(declared_roles(declaration, root))


def label_holders(declaration: Declaration, root: Field) -> Iterator[Field]:
    """Each place beside the object's own labels that may name its queue, in the shape of an object."""
    for path in declaration.labels_at:
        for labels in filter(lambda each: each.given, fields_at(root, path)):
            yield Field({"metadata": {"labels": labels.value}}, labels.where, labels.steps[:-2])


def _unmet(declaration: Declaration, root: Field) -> Iterator[tuple[Field, str]]:
    """Each field with its remedy. What an AppWrapper wraps is deleted and never suspended, but may not change size."""
    for each in declaration.requires:
        if not each.rule.of(bool, root):
            yield field_at(root, each.field), each.remedy
    for component in root["spec"]["components"].items() if declaration.kind == "AppWrapper" else ():
        if wrapped := declaration_for(built_in(), component["template"]):
            unmet = _unmet(wrapped, component["template"])
            yield from (each for each in unmet if each[0].steps[-1] not in _ONLY_TO_SUSPEND)


def workload_of(declaration: Declaration, root: Field, roles: list[Role]) -> Reading[WorkloadSpec]:
    """One that cannot be queued safely is held, with a warning that gives the remedy."""
    if not (templates := [each.as_template() for each in roles if each.count]):
        raise root["spec"].error("has no pods. A workload needs at least one.")
    between = () if declaration.pod_sets else label_holders(declaration, root)
    reading = workload_from(root, declaration.kind, templates, between=between, sizing=declaration.sizing)
    unmet = list(_unmet(declaration, root))
    spec = replace(reading.value, unsupported=(*reading.value.unsupported, *(field.path for field, _ in unmet)))
    return with_fields(reading, value=spec, warnings=(*reading.warnings, *(field.warning(why) for field, why in unmet)))
