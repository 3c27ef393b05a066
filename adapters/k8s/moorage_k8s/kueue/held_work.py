"""Finds the work that `uninstall` must not start, from the cluster's objects alone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field
from moorage.manifests.workloads import destination_of
from moorage.model.config import AdmissionCheck, ConfigObject, Queue
from moorage.model.errors import MoorageError
from moorage_k8s.cache import definitions
from moorage_k8s.client.api import Api
from moorage_k8s.client.metadata import Json, annotations_of, labels_of
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import Group
from moorage_k8s.kinds.pod import integration_of
from moorage_k8s.kueue.survey import Survey, has_exited, is_bound, is_suspended

_NATIVE_QUEUES = next(each for each in definitions.RESOURCES if each.kind == "Queue")


@dataclass(frozen=True, slots=True)
class HeldWork:
    """The uids of queued objects and of pods. A pod goes with its Job, and a group with any one of its members."""

    held: frozenset[str]
    # In a closed queue, or behind an admission gate. Kueue keeps these back by itself, and kube-scheduler does not.
    blocked: frozenset[str]

    def is_held(self, item: Json) -> bool:
        return item["metadata"]["uid"] in self.held

    def must_not_start(self, item: Json) -> bool:
        return self.is_held(item) or item["metadata"]["uid"] in self.blocked


def _is_held(item: Json) -> bool:
    annotations = annotations_of(item)
    by_annotation = annotations.get(keys.HOLD, "false").lower() != "false"
    by_admission = label_names.HELD in labels_of(item) or label_names.CANCELLED in annotations
    # Its owner suspended it while it ran. Or it is the copy of a hub's Job, which the hub may start elsewhere.
    by_others = is_suspended(item) and (label_names.ATTEMPT in annotations or keys.ORIGIN in annotations)
    return by_annotation or by_admission or by_others


def _is_blocked(item: Json, closed_queues: set[str]) -> bool:
    holders, name = [item, *integration_of(item).templates(item)], ""
    with suppress(MoorageError):
        name, _ = destination_of(list(map(Field, holders)))
    name = name if "/" in name else f"LocalQueue/{item['metadata']['namespace']}/{name}"
    gated = any((each.get("metadata") or {}).get("annotations", {}).get(keys.GATED_BY) for each in holders)
    return gated or name in closed_queues


def _group_of(item: Json) -> Group | None:
    kind = integration_of(item)
    with suppress(MoorageError):
        if membership := kind.membership(Field(item), kind.templates(item)):
            return membership.group
    return None


def _closed_queues(config: list[ConfigObject]) -> set[str]:
    """Those that are stopped or have a check that another controller must answer, and all below them."""
    queues = [each for each in config if isinstance(each, Queue)]
    provisioning = {each.name for each in config if isinstance(each, AdmissionCheck) and each.provisioner}
    closed = {each.name for each in queues if each.stop_policy or {rule.check for rule in each.checks} - provisioning}
    while below := {each.name for each in queues if each.parent in closed} - closed:
        closed |= below
    return closed


async def find_held_work(api: Api, found: Survey) -> HeldWork:
    closed_queues = _closed_queues(found.config(await api.items(_NATIVE_QUEUES)))
    of_jobs = {pod["metadata"]["uid"] for job in found.jobs for pod in found.pods_of.get(job["metadata"]["uid"], ())}
    pods = (pod for pod in found.pods if not has_exited(pod) and (keys.MANAGED in labels_of(pod) or not is_bound(pod)))
    members = [*found.jobs, *(pod for pod in pods if pod["metadata"]["uid"] not in of_jobs)]
    members += found.sets
    groups = {each["metadata"]["uid"]: _group_of(each) for each in members}

    def spreading_from(test: Callable[[Json], bool]) -> frozenset[str]:
        uids = {each["metadata"]["uid"] for each in members if test(each)}
        their_groups = {groups[uid] for uid in uids} - {None}
        uids |= {uid for uid, group in groups.items() if group in their_groups}
        return frozenset(uids | {pod["metadata"]["uid"] for uid in uids for pod in found.pods_of.get(uid, ())})

    return HeldWork(spreading_from(_is_held), spreading_from(lambda each: _is_blocked(each, closed_queues)))
