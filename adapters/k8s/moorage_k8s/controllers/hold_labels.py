"""Labels the objects whose workloads admission holds, so that `uninstall` knows them with every service down."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from moorage.model.workload import Workload
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.api import PODS, ApiError
from moorage_k8s.client.metadata import Json, subject_of
from moorage_k8s.client.tasks import for_each
from moorage_k8s.core import label_names
from moorage_k8s.core.model.job_objects import GROUP, GROUP_KINDS, Group
from moorage_k8s.core.model.objects import Pod, Subject
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.integration import suspendable
from moorage_k8s.kinds.reading import read_object
from moorage_k8s.reconciler.context import ControllerContext

log = logging.getLogger(__name__)

# A group can gain a member, and an object can be edited, with no decision from admission.
_RECHECK_S = 2
_WRITES_AT_ONCE = 16
# A pod's labels are kept whole, so its digest need only say whether it has this one.
_UNKNOWN, _POD_WITH_LABEL, _POD_WITHOUT = 0, 1, 2
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)


def _must_not_start(workload: Workload) -> bool:
    """It is held, or admission has ended it and its objects are still there."""
    status = workload.status
    return not status.forget_at_ms if status.state.finished else status.held


def _subject(pod: Pod) -> Subject:
    return Subject("v1", PODS.kind, pod.namespace, pod.name, pod.uid)


def _has_label(pod: Pod) -> bool:
    return (label_names.HELD, "true") in pod.labels


class HoldLabels:
    """The label only reports: no decision of admission's depends on it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # The objects that have the label, each with its digest when it was last known to have it.
        self._labelled: dict[Subject, int] = {}
        self._has_listed = False

    async def __call__(self, context: ControllerContext) -> None:
        held = {uid for uid, workload in context.workloads.items() if _must_not_start(workload)}
        changed = asyncio.Event()

        def on_decision(workload: Workload) -> None:
            if _must_not_start(workload) != (workload.spec.uid in held):
                held.symmetric_difference_update({workload.spec.uid})
                changed.set()

        context.on_decision(on_decision)
        while True:
            changed.clear()
            held -= {uid for uid in held if uid not in context.workloads}
            # The call has reported its failure, and the next pass tries again.
            with suppress(ApiError):
                await self._reconcile(context, held)
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_S):
                    await changed.wait()

    async def _reconcile(self, context: ControllerContext, held: set[str]) -> None:
        if not self._has_listed:
            self._labelled, self._has_listed = await self._find_labelled(context), True
        workloads = filter(None, map(context.workloads.get, held))
        wanted = {subject: digest for each in workloads for subject, digest in self._objects_of(context, each)}
        # Where no policy guards the label, an edit may have removed it.
        due = [subject for subject, digest in wanted.items() if self._labelled.get(subject) != digest]
        due += self._labelled.keys() - wanted.keys()
        await for_each(due, lambda subject: self._write(context, subject, wanted.get(subject)), _WRITES_AT_ONCE)

    def _objects_of(self, context: ControllerContext, workload: Workload) -> Iterator[tuple[Subject, int]]:
        """Its suspendable objects, and the waiting pods that have none. An ended Job has a mark of its own."""
        spec, objects = workload.spec, self._cluster.objects
        members = objects.under(Group(spec.kind, spec.namespace, spec.name)) if spec.kind == GROUP else ()
        for obj in (objects.by_key.get(spec.uid), *members):
            if obj and obj.suspend_state and not obj.ended and not workload.status.state.finished:
                yield obj.subject, obj.digest
        for pod in context.pods_of(spec.uid) if spec.kind in (PODS.kind, *GROUP_KINDS) else ():
            if pod.waiting and not pod.by_parent:
                yield _subject(pod), _POD_WITH_LABEL if _has_label(pod) else _POD_WITHOUT

    def _digest_of(self, item: Json) -> int:
        """Of an object that has the label."""
        if item["kind"] == PODS.kind:
            return _POD_WITH_LABEL
        kind = INTEGRATIONS[item["kind"]]
        return read_object(kind, self._cluster.companions.joined(kind, item), None).digest

    async def _find_labelled(self, context: ControllerContext) -> dict[Subject, int]:
        resources = [each.resource for each in suspendable().values()]
        listed = [item for each in resources for item in await context.api.items(each, labelSelector=label_names.HELD)]
        pods = map(_subject, filter(_has_label, self._cluster.pods.by_uid.values()))
        return {subject_of(each): self._digest_of(each) for each in listed} | dict.fromkeys(pods, _POD_WITH_LABEL)

    async def _write(self, context: ControllerContext, subject: Subject, digest: int | None) -> None:
        """With no digest, it takes the label off."""
        # A write that is cut short may have landed.
        self._labelled[subject] = _UNKNOWN
        patch = {"metadata": {"uid": subject.uid, "labels": {label_names.HELD: None if digest is None else "true"}}}
        resource = PODS if subject.kind == PODS.kind else INTEGRATIONS[subject.kind].resource
        try:
            item = await context.api.patch(resource.path(subject.namespace, subject.name), patch)
            digest = None if digest is None else self._digest_of(item)
        except ApiError as error:
            if error.retryable or error.lacks_a_right:
                return
            if error.status not in _GONE:
                log.warning("The label %s of %s could not be changed: %s", label_names.HELD, subject.title, error)
        if digest is None:
            del self._labelled[subject]
        else:
            self._labelled[subject] = digest
