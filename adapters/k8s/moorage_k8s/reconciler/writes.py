"""Carries actions out on the API server, and takes their results into the adapter's copy at once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from functools import partial
from http import HTTPStatus

from moorage.model.fleet import Toleration
from moorage.model.value import replace
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.job_object_store import JobObjectStore
from moorage_k8s.cache.pods import UNSCHEDULABLE
from moorage_k8s.cache.related import CLAIMS, VOLUMES
from moorage_k8s.client.api import JSON_PATCH, NO_ANSWER, PODS, STRATEGIC_PATCH, Api, ApiError, tolerating
from moorage_k8s.client.metadata import Json
from moorage_k8s.client.tasks import for_each
from moorage_k8s.core import label_names
from moorage_k8s.core.model import disruptions
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.core.model.related_objects import find
from moorage_k8s.core.model.volumes import VolumeChoice
from moorage_k8s.core.reconcile import room
from moorage_k8s.core.reconcile.actions import (
    Action,
    Adopt,
    Bind,
    Binding,
    ChooseVolumes,
    Delete,
    FailPods,
    MarkTemplates,
    ReapplyPolicies,
    Remove,
    Resume,
    ShowPods,
    TemplateEdit,
    Warn,
)
from moorage_k8s.core.reconcile.conflicts import conflict
from moorage_k8s.kinds import INTEGRATIONS, template_edits
from moorage_k8s.kinds.integration import suspendable
from moorage_k8s.reconciler.binder import Binder, add_tolerations, rank_annotations, read_again

# Fewer than the calls that may be open at once, so that a large gang leaves room for the others.
_each = partial(for_each, at_once=64)
# Time for the watch to show a change, without which the same write would be planned again.
_WATCH_PAUSE_S = 0.3
_WATCH_LAG_S = 30
# With these unchanged an object has the same spec, whatever its controller has written in its status.
_IDENTITY = ("uid", "generation")


class EvictionRefused(Exception):
    """A disruption budget forbids it."""


class Writer:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api = api
        self._cluster = cluster
        self._binder = Binder(api, cluster.pods)

    def in_doubt(self, uid: str) -> bool:
        return uid in self._binder.in_doubt

    async def resolve_doubts(self, uid: str) -> None:
        await _each(list(self._binder.in_doubt[uid].values()), self._binder.read_back)

    async def execute(self, action: Action, is_current: Callable[[], bool]) -> None:
        """A bind is sent only while `is_current` holds, and its node is as it was seen and has room."""
        match action:
            case Resume():
                await _each(action.objects, partial(self._resume, action))
            case ShowPods():
                await _each(action.pods, lambda each: self._show(action.message, *each))
            case Warn():
                await _each(action.pods, partial(self._warn, action.leave_at))
            case Remove():
                await self._remove(action)
            case Delete():
                await _each(action.pods, partial(self._delete, action))
            case Bind():
                await self._bind(action, is_current)
            case Adopt():
                await self._adopt(action)
            case FailPods():
                await _each(action.pods, self._fail)
            case ReapplyPolicies():
                await _each(action.objects, self._reapply_policies)
            case MarkTemplates():
                await _each(action.objects, partial(self._edit_templates, edits=None))
            case ChooseVolumes():
                await _each(action.choices, self._choose)
                await asyncio.sleep(_WATCH_PAUSE_S)

    async def _bind(self, action: Bind, is_current: Callable[[], bool]) -> None:
        def holds(binding: Binding) -> bool:
            node = self._cluster.nodes.get(binding.node)
            if node is None or node is not binding.as_seen or not is_current():
                return False
            if conflict(self._cluster.related, binding.pod, node):
                return False
            return not room.shortage(node, binding.pod, self._cluster.pods.expected_on(node.name))

        await _each(action.bindings, partial(self._binder.bind, action.annotations, holds))

    async def adopt_all(self, adoptions: Sequence[Adopt]) -> None:
        """One that the API server refuses holds up no other."""

        async def adopt(adoption: Adopt) -> None:
            try:
                await self._adopt(adoption)
            except ApiError as error:
                if error.retryable:
                    raise

        await _each(adoptions, adopt)

    async def _adopt(self, action: Adopt) -> None:
        """Owners come first: pods with a rank under an owner with no attempt would be stopped.

        An annotation changes no generation, so nothing can be taken in ahead of the watch, and this waits for it.
        """

        def is_unmarked(obj: JobObject | None) -> bool:
            return bool(obj and not obj.ended and obj.suspend_state and obj.suspend_state.attempt != action.attempt)

        objects, pods = self._cluster.objects.by_key, self._cluster.pods.by_uid
        annotations = {label_names.ATTEMPT: str(action.attempt)}
        await _each(action.objects, lambda obj: self._api.patch(_path(obj), _annotating(obj, annotations)))
        await _while(lambda: any(is_unmarked(objects.get(each.key)) for each in action.objects))
        for batch in action.assignments:
            await _each(batch, lambda pair: self._annotate(rank_annotations(pair[1]), pair[0]))
        uids = [pod.uid for batch in action.assignments for pod, _ in batch]
        await _while(lambda: any(uid in pods and not pods[uid].assignment for uid in uids))

    async def _annotate(self, annotations: dict[str, str], pod: Pod) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": annotations}}
        await self._unless_gone(pod, self._api.patch(PODS.path(pod.namespace, pod.name), patch))

    async def _resume(self, action: Resume, obj: JobObject) -> None:
        edits = action.edits.get(obj.key, ())
        if obj.unmarked or obj.has_edited_templates or any(each != TemplateEdit() for each in edits):
            await self._edit_templates(obj, edits)
        await self._set_suspended({label_names.ATTEMPT: str(action.attempt)}, False, obj, action.lowered_size)

    async def _edit_templates(self, obj: JobObject, edits: Sequence[TemplateEdit] | None) -> None:
        """Marks them, and gives those of a suspended object these edits in place of any earlier ones."""
        integration = suspendable()[obj.subject.kind]
        item = self._cluster.companions.joined(integration, await self._unlock_templates(obj))
        before = deepcopy(item["spec"])
        integration.mark(item)
        if edits is not None and integration.is_suspended(item):
            templates = integration.open_templates(item)
            for template in templates:
                template_edits.undo(template)
            for template, edit in zip(templates, edits, strict=False):
                template_edits.apply(edit, template)
        for spec in integration.steps_between(before, item["spec"]) if item["spec"] != before else ():
            same = ({"op": "test", "path": f"/metadata/{key}", "value": item["metadata"][key]} for key in _IDENTITY)
            replacing = {"op": "replace", "path": "/spec", "value": spec}
            item = await self._api.patch(_path(obj), [*same, replacing], JSON_PATCH)

    async def _unlock_templates(self, obj: JobObject) -> Json:
        """Returns the object as it then is."""
        same_object = {"metadata": {"uid": obj.subject.uid}}
        if suspendable()[obj.subject.kind].start_time_locks_template:
            return await self._api.patch(f"{_path(obj)}/status", same_object | {"status": {"startTime": None}})
        return await self._api.patch(_path(obj), same_object)

    async def _show(self, message: str, pod: Pod, missing: tuple[Toleration, ...]) -> None:
        if missing:
            await self._unless_gone(pod, add_tolerations(self._api, pod, missing))
            needs = pod.own_needs or pod.needs
            self._cluster.pods.assume_needs(pod.uid, replace(needs, tolerations=needs.tolerations + missing))
        await self.mark_unschedulable(message, pod)

    async def mark_unschedulable(self, message: str, pod: Pod) -> None:
        """As kube-scheduler does, which is the sign that autoscalers go by. An empty message takes the mark back."""
        reason = UNSCHEDULABLE if message else "Queued"
        condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
        if self._cluster.pods.by_uid.get(pod.uid, pod).waiting:
            await self._patch_status(pod, {"conditions": [condition]})
            self._cluster.pods.assume_written(pod.uid, unschedulable=bool(message))

    async def _set_suspended(self, annotations: Json, suspend: bool, obj: JobObject, lowered_size: int = 0) -> None:
        integration = suspendable()[obj.subject.kind]
        item = await self._api.patch(
            _path(obj), integration.with_suspend(_sizing(obj, annotations, lowered_size), suspend)
        )
        current = self._cluster.objects.by_key.get(obj.key)
        # The informer may already have seen this write, and later changes too.
        if current and not current.deleted and item["metadata"]["generation"] > current.generation:
            JobObjectStore(self._cluster, integration).put(item)

    async def _remove(self, action: Remove) -> None:
        """Suspending asks no budget, so what it uses is counted here until the budget's status says so too."""
        if disruptions.forbidding(self._cluster.related, action.disruptions):
            return
        self._spend(action.disruptions, frozenset.union)
        try:
            # Only an eviction can be refused, so those go first.
            await _each(action.evicted, self._evict)
            await _each(action.marked, self._mark_preempted)
            annotations = {label_names.ATTEMPT: None, label_names.CANCELLED: "true" if action.for_good else None}
            await _each(action.suspended, partial(self._set_suspended, annotations, True))
        except (ApiError, EvictionRefused) as error:
            # A write that got no clear answer may have landed.
            if not (isinstance(error, ApiError) and error.retryable):
                self._spend(action.disruptions, frozenset.difference)
            raise

    def _spend(self, going: dict[str, set[str]], change: Callable[[frozenset[str], set[str]], frozenset[str]]) -> None:
        budgets = self._cluster.related.budgets
        for key, uids in going.items():
            namespace, name = key.split("/")
            if budget := find(budgets, namespace, name):
                budgets[namespace][name] = replace(budget, spent=change(budget.spent, uids))

    async def _unless_gone(self, pod: Pod, write: Awaitable[object]) -> None:
        try:
            await write
        except ApiError as error:
            if error.retryable or await read_again(self._api, pod):
                raise

    async def _evict(self, pod: Pod) -> None:
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        body["deleteOptions"] = {"preconditions": {"uid": pod.uid}}
        try:
            # The server asks for a long pause after a budget's refusal, in which admission could plan again.
            path = f"{PODS.path(pod.namespace, pod.name)}/eviction"
            await self._unless_gone(pod, self._api.call_raw("POST", path, body, tries=1))
        except ApiError as error:
            if error.is_by_a_budget:
                raise EvictionRefused(f"Pod {pod.name} may not be evicted: {error}") from error
            raise
        self._cluster.pods.assume_written(pod.uid, terminating=True)

    async def _untrack(self, pod: Pod) -> bool:
        """Says whether it did. A task that has just ended must still be counted."""
        path = PODS.path(pod.namespace, pod.name)
        with tolerating(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            item = await self._api.get(path)
            if item["metadata"]["uid"] == pod.uid and item["status"].get("phase") not in ("Succeeded", "Failed"):
                removal = {"$deleteFromPrimitiveList/finalizers": [label_names.JOB_TRACKING]}
                unchanged = {"resourceVersion": item["metadata"]["resourceVersion"]}
                await self._api.patch(path, {"metadata": unchanged | removal}, STRATEGIC_PATCH)
                return True
        return False

    async def _delete(self, action: Delete, pod: Pod) -> None:
        grace_ms = action.grace_ms
        if action.uncounted and not await self._untrack(pod):
            await asyncio.sleep(_WATCH_PAUSE_S)
            return
        options: Json = {"preconditions": {"uid": pod.uid}}
        if grace_ms:
            options["gracePeriodSeconds"] = grace_ms // 1000
        await self._unless_gone(pod, self._api.delete(PODS.path(pod.namespace, pod.name), **options))
        self._cluster.pods.assume_written(pod.uid, terminating=True, deletion_grace_ms=grace_ms or 0)

    async def _warn(self, leave_at: str, pod: Pod) -> None:
        await self._annotate({label_names.LEAVE_AT: leave_at}, pod)
        self._cluster.pods.assume_written(pod.uid, leave_at=leave_at)

    async def _mark_preempted(self, pod: Pod) -> None:
        condition = {"type": label_names.PREEMPTED, "status": "True", "reason": "StoppedByMoorage"}
        await self._patch_status(pod, {"conditions": [condition]})

    async def _fail(self, pod: Pod) -> None:
        condition = {"type": label_names.UNREACHABLE, "status": "True", "reason": "FailedByMoorage"}
        await self._patch_status(pod, {"phase": "Failed", "conditions": [condition]})
        self._cluster.pods.assume_written(pod.uid, phase=Phase.FAILED)

    async def _reapply_policies(self, obj: JobObject) -> None:
        await self._unlock_templates(obj)
        same_object = {"metadata": {"uid": obj.subject.uid}}
        await self._api.patch(_path(obj), same_object, fieldManager=label_names.REAPPLYING_FIELD_MANAGER)

    async def _patch_status(self, pod: Pod, status: Json) -> None:
        patch = {"metadata": {"uid": pod.uid}, "status": status}
        path = f"{PODS.path(pod.namespace, pod.name)}/status"
        await self._unless_gone(pod, self._api.patch(path, patch, STRATEGIC_PATCH))

    async def _choose(self, choice: VolumeChoice) -> None:
        """The volume controller, or the class's provisioner, does the rest."""
        if choice.volume:
            claim = {"kind": CLAIMS.kind, "namespace": choice.namespace, "name": choice.claim, "uid": choice.claim_uid}
            meta = {"resourceVersion": choice.version, "annotations": {label_names.BOUND_BY_CONTROLLER: "yes"}}
            path, patch = VOLUMES.path(name=choice.volume), {"metadata": meta, "spec": {"claimRef": claim}}
        else:
            meta = {"uid": choice.claim_uid, "annotations": {label_names.SELECTED_NODE: choice.node}}
            path, patch = CLAIMS.path(choice.namespace, choice.claim), {"metadata": meta}
        await self._api.patch(path, patch)


def _path(obj: JobObject) -> str:
    return INTEGRATIONS[obj.subject.kind].resource.path(obj.subject.namespace, obj.subject.name)


def _annotating(obj: JobObject, annotations: Json) -> Json:
    """With the UID in it, the patch fails on a newer object of the same name."""
    return {"metadata": {"uid": obj.subject.uid, "annotations": annotations}}


def _sizing(obj: JobObject, annotations: Json, lowered_size: int) -> Json:
    """With no lowered size, the patch puts back the size that the object's owner wrote."""
    if not (obj.size_fields and (lowered_size or obj.size_is_lowered)):
        return _annotating(obj, annotations)
    mark = f"{max(obj.size_fields.values())}/{lowered_size}" if lowered_size else None
    sizes = {field: lowered_size or written for field, written in obj.size_fields.items()}
    return _annotating(obj, annotations | {label_names.LOWERED_SIZE: mark}) | {"spec": sizes}


async def _while(unseen: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WATCH_LAG_S
    while unseen():
        if time.monotonic() > deadline:
            raise ApiError(NO_ANSWER, "the watch has not shown a write.")
        await asyncio.sleep(0.05)
