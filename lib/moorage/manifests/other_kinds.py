"""Reads the kinds that make pods or Jobs, and tells which objects of a file have nothing to do with scheduling."""

from collections.abc import Iterable
from dataclasses import replace as with_fields
from difflib import get_close_matches

from moorage.manifests import keys
from moorage.manifests.jobs import job_template
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.pods import requests_from
from moorage.manifests.templates import template_from
from moorage.manifests.workloads import workload_from
from moorage.model.accelerators import DEFAULT_ACCELERATORS
from moorage.model.workload import WorkloadSpec

# In these groups a kind is either known or misspelt.
_KINDS_OF_GROUP = {
    "": """ConfigMap Endpoints Event LimitRange PersistentVolume PersistentVolumeClaim PodTemplate ResourceQuota Secret
        Service ServiceAccount""",
    "apps": "ControllerRevision DaemonSet",
    **dict.fromkeys(("batch", "jobset.x-k8s.io", keys.KUEUE[:-1], f"config.{keys.KUEUE[:-1]}", keys.MOORAGE[:-1]), ""),
}
_REPLICATED = ("Deployment", "StatefulSet", "LeaderWorkerSet")


def replicas_from(root: Field) -> Reading[WorkloadSpec]:
    """A Deployment or a StatefulSet."""
    spec = root["spec"].required()
    template = template_from(spec["template"].required(), "main", spec["replicas"].integer(1), spec["replicas"], {})
    reading = workload_from(root, root["kind"].text(), [template])
    note = spec["replicas"].warning("are one gang here. In a cluster each is queued by itself.")
    return with_fields(reading, warnings=(*reading.warnings, note)) if template.pod_set.count > 1 else reading


def cron_job_from(root: Field) -> Reading[WorkloadSpec]:
    """One of its Jobs."""
    job = root["spec"]["jobTemplate"].required()
    return workload_from(root, "CronJob", [job_template(job["spec"].required(), "")], between=[job])


def _names_a_queue(*holders: Field) -> bool:
    return any(each["metadata"]["labels"][key].given for each in holders for key in keys.QUEUE_LABELS)


def why_not_work(holders: list[Field], templates: list[Field]) -> str:
    """For the kinds that also run services which have nothing to do with queues."""
    asks = (DEFAULT_ACCELERATORS.devices(requests_from(each["spec"].required())) for each in templates)
    return "" if _names_a_queue(*holders, *templates) or any(asks) else "it names no queue, and asks for no accelerator"


def is_of_another_project(root: Field, versions: Iterable[str]) -> bool:
    """Whether its kind only shares its name with one of these API versions, as Volcano's Queue does."""
    group, own = root["apiVersion"].text().rpartition("/")[0], [each.rpartition("/")[0] for each in versions]
    return "." in group and group not in _KINDS_OF_GROUP and not get_close_matches(group, own, cutoff=0.8)


def why_left_out(root: Field, is_known: bool, known_kinds: Iterable[str]) -> str:
    """Empty for an object that must be read, or refused because it was meant to be."""
    kind, group = root["kind"].text(), root["apiVersion"].text().rpartition("/")[0]
    if kind in _REPLICATED and is_known:
        spec, group_spec = root["spec"], root["spec"]["leaderWorkerTemplate"]
        if spec["replicas"].integer(1) == 0:
            return "it has no replicas"
        templates = (spec["template"], group_spec["leaderTemplate"], group_spec["workerTemplate"])
        return why_not_work([root], [each for each in templates if each.given])
    if is_known or not root["apiVersion"].given:
        return ""
    if group in _KINDS_OF_GROUP:
        is_unrelated = kind in _KINDS_OF_GROUP[group].split()
    else:
        is_unrelated = not (_names_a_queue(root) and get_close_matches(kind, known_kinds, cutoff=0.8))
    advice = ". To queue it as one gang, declare an Integration" if _names_a_queue(root) else ""
    return f"Moorage does not read a {kind} from a file{advice}" if is_unrelated else ""
