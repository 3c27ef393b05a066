"""The pod sets of a TrainJob, which are those of the JobSet that its controller makes from a runtime."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace as with_fields
from functools import partial

from moorage.manifests.kinds.job_roles import jobset_roles
from moorage.manifests.kinds.roles import Role, opened
from moorage.manifests.parsing.fields import Field, Json

RUNTIME_KINDS = ("ClusterTrainingRuntime", "TrainingRuntime")
# The key under which a TrainJob is given its JobSet, before it is read.
JOBSET = "jobSet"
_MANAGER = "moorage.dev/adapter"
_ANCESTOR, _NODE = "trainer.kubeflow.org/trainjob-ancestor-step", "node"
_JOBS = ("trainingRuntimeSpec", "template", "spec")
_POD = ("template", "spec", "template")
_MERGED = (("metadata", "labels"), ("metadata", "annotations"), ("spec", "nodeSelector"))


def _item_with(listed: list[Json], key: str, value: str) -> Json:
    if not any(each.get(key) == value for each in listed):
        listed.append({key: value})
    return next(each for each in listed if each.get(key) == value)


def _open_patch(name: str, item: Json) -> Json:
    patch = _item_with(item["spec"].setdefault("runtimePatches", []), "manager", _MANAGER)
    patch.setdefault("time", item["metadata"].get("creationTimestamp"))
    template = opened(_item_with(opened(patch, _JOBS).setdefault("replicatedJobs", []), "name", name), _POD)
    template.setdefault("spec", {})
    return template


def remove_patch(item: Json) -> None:
    if patches := item["spec"].get("runtimePatches"):
        item["spec"]["runtimePatches"] = [each for each in patches if each.get("manager") != _MANAGER]


def steps_between(before: Json, after: Json) -> list[Json]:
    """The specs to write in turn, so that Trainer's webhook finds no patch without a time, and none that has changed.

    It would stamp such a patch, and in doing so respell a quantity of 8 as "8" in a field that may not change.
    """
    without = {"spec": dict(before)}
    remove_patch(without)
    return [after] if without["spec"] in (before, after) else [without["spec"], after]


def _patched(root: Field, name: str, template: Json) -> Json:
    """The JobSet shows a patch only some time after it is written."""
    template = deepcopy(template)
    for patch in root["spec"]["runtimePatches"].items():
        for job in patch["trainingRuntimeSpec"]["template"]["spec"]["replicatedJobs"].items():
            pod = job["template"]["spec"]["template"] if job["name"].text() == name else Field(None)
            for part, key in _MERGED:
                if pod[part][key].given:
                    opened(template, (part, key)).update(pod[part][key].texts())
            for key in ("affinity", "tolerations", "terminationGracePeriodSeconds"):
                if pod["spec"][key].given:
                    opened(template, ("spec",))[key] = pod["spec"][key].value
    return template


def roles_of(root: Field) -> list[Role]:
    """None until it has a JobSet."""
    if not root[JOBSET].given:
        return []
    jobset = Field(deepcopy(root[JOBSET].value), root.where, root[JOBSET].steps)
    for job in jobset["spec"]["replicatedJobs"].items():
        spec = job["template"]["spec"].required()
        spec.value["template"] = _patched(root, job["name"].text(), spec["template"].required().value)
    return [with_fields(each, open_template=partial(_open_patch, each.name)) for each in jobset_roles(jobset)]


def _sized(root: Field, runtime: Field, jobs: list[Field]) -> None:
    """Under MPI the trainer is the launcher, and the nodes are another Job."""
    trainer, policy = root["spec"]["trainer"], runtime["spec"]["mlPolicy"]
    count = trainer["numNodes"].integer(policy["numNodes"].integer(1))
    with_mpi, launcher_is_a_node = policy["mpi"].given, policy["mpi"]["runLauncherAsNode"].flag()
    for job in jobs:
        spec = job["template"]["spec"].required()
        is_trainer = job["template"]["metadata"]["labels"][_ANCESTOR].text() == "trainer"
        has_the_nodes = job["name"].text() == _NODE if with_mpi else is_trainer
        if has_the_nodes:
            pods = max(1, count - launcher_is_a_node)
            spec.value.update(parallelism=pods, completions=pods)
        if trainer["resourcesPerNode"].given and (has_the_nodes or (is_trainer and launcher_is_a_node)):
            for container in spec["template"]["spec"]["containers"].items():
                if container["name"].text() == _NODE:
                    container.value["resources"] = trainer["resourcesPerNode"].value


def with_foreseen_jobset(root: Field, runtimes: Mapping[tuple[str, str], Field]) -> tuple[Field, bool]:
    """For a file. Also says whether its runtime is among these, by kind and name. If not, it has only its trainers."""
    reference = root["spec"]["runtimeRef"].required()
    runtime = runtimes.get((reference["kind"].text(RUNTIME_KINDS[0]), reference["name"].required().text()))
    if runtime:
        jobset = deepcopy(runtime["spec"]["template"].required().value)
    else:
        pod = {"template": {"spec": {"containers": [{"name": _NODE}]}}}
        job = {"name": _NODE, "template": {"metadata": {"labels": {_ANCESTOR: "trainer"}}, "spec": pod}}
        jobset = {"spec": {"replicatedJobs": [job]}}
    whole = Field(root.value | {JOBSET: jobset}, root.where, root.steps)
    _sized(root, runtime or Field(None), whole[JOBSET]["spec"]["replicatedJobs"].items())
    return whole, runtime is not None
