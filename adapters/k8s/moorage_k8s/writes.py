"""Carries actions out on the API server, and takes their results into the adapter's copy at once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from http import HTTPStatus
from typing import TypeVar

import msgspec

from moorage.model.value import replace
from moorage_k8s import marks, metrics
from moorage_k8s.api import JSON_PATCH, PODS, STRATEGIC_PATCH, Api, ApiError
from moorage_k8s.cluster import Cluster
from moorage_k8s.core.actions import Action, Bind, Binding, Resume, Suspend, Warn
from moorage_k8s.core.objects import Owner, Pod
from moorage_k8s.fields import Json
from moorage_k8s.kinds import KINDS
from moorage_k8s.pods import read_pod

T = TypeVar("T")

# Fewer than the calls that may be open at once, so that a large gang leaves room for the others.
_PODS_AT_ONCE = 24


class BindRefused(Exception):
    """The API server will not let a pod onto its node."""


class Writer:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api = api
        self._cluster = cluster
        # Binds that were sent and never answered, by workload and pod.
        self._in_doubt: dict[str, dict[str, Binding]] = {}

    def in_doubt(self, uid: str) -> bool:
        """Whether a pod may be on a node that the copy does not show. Nothing can be planned until `settle`."""
        return uid in self._in_doubt

    async def settle(self, uid: str) -> None:
        await _each(list(self._in_doubt[uid].values()), self._read_back)

    async def carry_out(self, owner: Owner, action: Action) -> None:
        kind = KINDS[owner.subject.kind]
        match action:
            case Resume():
                self._take_owner(owner, await kind.resume(self._api, owner, action.attempt))
            case Warn():
                await _each(action.pods, partial(self._warn, action.leave_at))
            case Suspend():
                await _each(action.victims, self._mark_preempted)
                self._take_owner(owner, await kind.suspend(self._api, owner, action))
            case Bind():
                await _each(action.bindings, self._bind)

    def _take_owner(self, owner: Owner, item: Json) -> None:
        current = self._cluster.owners.get(owner.subject.uid)
        # The watch may have brought this same write, and later news with it.
        if current and not current.deleted and item["metadata"]["generation"] > current.generation:
            self._cluster.put_owner(KINDS[owner.subject.kind], item)

    async def _warn(self, leave_at: str, pod: Pod) -> None:
        patch = {"metadata": {"uid": pod.uid, "annotations": {marks.LEAVE_AT: leave_at}}}
        try:
            await self._api.patch(PODS.path(pod.namespace, pod.name), patch)
        except ApiError as error:
            if error.passing or await self._read(pod):
                raise
        self._cluster.pods.warned(pod.uid, leave_at)

    async def _mark_preempted(self, pod: Pod) -> None:
        condition = {"type": marks.PREEMPTED, "status": "True", "reason": "StoppedByMoorage"}
        patch = {"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}}
        try:
            await self._api.patch(f"{PODS.path(pod.namespace, pod.name)}/status", patch, STRATEGIC_PATCH)
        except ApiError as error:
            if error.passing or await self._read(pod):
                raise

    async def _bind(self, binding: Binding) -> None:
        pod = binding.pod
        self._in_doubt.setdefault(pod.member.owner, {})[pod.uid] = binding
        try:
            await self._send(binding)
        except ApiError as error:
            if error.passing:
                raise
            # A conflict may be our own bind, repeated after a lost reply, or the pod's deletion.
            actual = await self._read_back(binding)
            if actual and not (actual.node or actual.terminating or actual.exited):
                raise BindRefused(f"pod {pod.name} could not be bound to {binding.node}: {error}") from error
        else:
            metrics.BINDS.inc()
            self._cluster.pods.bound(replace(pod, node=binding.node, seat=binding.seat))
            self._resolved(pod)

    async def _send(self, binding: Binding) -> None:
        pod, path = binding.pod, PODS.path(binding.pod.namespace, binding.pod.name)
        if binding.missing_tolerations:
            await self._api.patch(path, _toleration_patch(binding), JSON_PATCH)
        annotations = {
            marks.WORKLOAD: pod.member.owner,
            marks.ATTEMPT: str(binding.seat.attempt),
            marks.RANK: str(binding.seat.rank),
        }
        meta = {"name": pod.name, "uid": pod.uid, "annotations": annotations}
        await self._api.post(f"{path}/binding", {"metadata": meta, "target": {"name": binding.node}})

    async def _read_back(self, binding: Binding) -> Pod | None:
        actual = await self._read(binding.pod)
        if actual is None:
            self._cluster.pods.drop(binding.pod.uid)
        elif actual.node:
            self._cluster.pods.bound(actual)
        self._resolved(binding.pod)
        return actual

    async def _read(self, pod: Pod) -> Pod | None:
        try:
            actual = read_pod(await self._api.get(PODS.path(pod.namespace, pod.name)))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None
        return actual if actual.uid == pod.uid else None

    def _resolved(self, pod: Pod) -> None:
        del self._in_doubt[pod.member.owner][pod.uid]
        if not self._in_doubt[pod.member.owner]:
            del self._in_doubt[pod.member.owner]


def _toleration_patch(binding: Binding) -> list[Json]:
    missing = msgspec.to_builtins(binding.missing_tolerations)
    same_pod = {"op": "test", "path": "/metadata/uid", "value": binding.pod.uid}
    if not binding.pod.tolerations:
        return [same_pod, {"op": "add", "path": "/spec/tolerations", "value": missing}]
    return [same_pod, *({"op": "add", "path": "/spec/tolerations/-", "value": each} for each in missing)]


async def _each(items: Sequence[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Acts on a few items at a time. After a failure it starts no more, and lets those under way finish."""
    left = iter(items)
    failures: list[Exception] = []

    async def work() -> None:
        for item in left:
            try:
                await act(item)
            except (ApiError, BindRefused) as failure:
                failures.append(failure)
            if failures:
                return

    async with asyncio.TaskGroup() as group:
        for _ in range(min(len(items), _PODS_AT_ONCE)):
            group.create_task(work())
    if failures:
        raise failures[0]
