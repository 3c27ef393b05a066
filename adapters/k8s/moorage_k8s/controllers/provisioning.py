"""Keeps one ProvisioningRequest for each order of admission's, and none besides."""

import asyncio
from contextlib import aclosing
from http import HTTPStatus

from moorage.model.admission import Observation, ObservationKind
from moorage.model.workload import ProvisioningOrder, Workload, WorkloadState
from moorage_k8s import metrics
from moorage_k8s.client.api import NO_ANSWER, ApiError, Resource
from moorage_k8s.client.informer import can_resume
from moorage_k8s.client.metadata import Json
from moorage_k8s.client.tasks import run_until
from moorage_k8s.controllers import provisioning_requests
from moorage_k8s.controllers.provisioning_requests import ORDER
from moorage_k8s.reconciler.context import ControllerContext

REQUESTS = Resource("autoscaling.x-k8s.io", ("v1", "v1beta1"), "provisioningrequests", "ProvisioningRequest", True)
TEMPLATES = Resource("", ("v1",), "podtemplates", "PodTemplate")
_NOT_SERVED = "This cluster does not serve ProvisioningRequests. Turn them on in its autoscaler."
_FOLLOWING = "follow ProvisioningRequests"
_WATCH_S = 20
_REST_S = 0.25
_RETRY_S = 2


async def provision(context: ControllerContext) -> None:
    await _Orders(context).run()


class _Orders:
    def __init__(self, context: ControllerContext) -> None:
        self._context, self._api = context, context.api
        self._changed = asyncio.Event()
        # By workload.
        self._orders: dict[str, ProvisioningOrder] = {}
        self._reported: dict[str, Observation] = {}
        for workload in context.workloads.values():
            self._on_decision(workload)
        context.on_decision(self._on_decision)

    def _on_decision(self, workload: Workload) -> None:
        uid, status = workload.spec.uid, workload.status
        order = status.provisioning if status.state.holds_nodes else None
        if order and order.provisioner.is_autoscaler:
            order = None
        if order != self._orders.get(uid):
            self._reported.pop(uid, None)
            self._changed.set()
            if order:
                self._orders[uid] = order
            else:
                del self._orders[uid]

    async def run(self) -> None:
        """The first pass also removes what an earlier adapter left behind."""
        while True:
            self._changed.clear()
            try:
                listed = await self._pass()
            except ApiError as error:
                self._api.report(_FOLLOWING, error)
                await asyncio.sleep(max(error.retry_after_s, _RETRY_S))
                continue
            self._api.failures.succeeded(_FOLLOWING)
            changed = self._changed.wait()
            await (run_until(self._request_changed(listed), changed) if listed and self._orders else changed)
            await asyncio.sleep(_REST_S)

    async def _pass(self) -> Json | None:
        """Returns the list of requests that it went by, if there is one."""
        try:
            listed = await self._list_requests()
            made = await self._api.get(TEMPLATES.path(), labelSelector=ORDER) if listed else {}
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            self._fail_unplaced(str(error))
            # The refusal may pass, and those that have their nodes must still hear if they are taken back.
            if self._orders:
                raise
            return None
        if listed is None:
            self._fail_unplaced(_NOT_SERVED)
            return None
        found = {(each["metadata"]["namespace"], each["metadata"]["name"]): each for each in listed["items"]}
        wanted = set()
        # A write that fails in one namespace holds up no other.
        failures: list[ApiError] = []
        for uid in list(self._orders):
            if (order := self._orders.get(uid)) and (workload := self._context.workloads.get(uid)):
                key = workload.spec.namespace, order.name
                wanted.add(key)
                try:
                    await self._follow(workload, order, found.get(key), listed["apiVersion"])
                except ApiError as error:
                    failures.append(error)
        failures += await self._remove(REQUESTS, listed, wanted) + await self._remove(TEMPLATES, made, wanted)
        if failures:
            raise failures[0]
        return listed

    async def _list_requests(self) -> Json | None:
        for version in REQUESTS.versions:
            if listed := await self._api.find(REQUESTS.path(version=version), labelSelector=ORDER):
                return listed
        return None

    async def _follow(self, workload: Workload, order: ProvisioningOrder, item: Json | None, api_version: str) -> None:
        if item:
            self._report(provisioning_requests.answer(workload, order, item))
        elif workload.status.state is not WorkloadState.CLAIMED or self._is_answered(workload.spec.uid):
            return
        elif order.provisioned_at_ms:
            self._report(provisioning_requests.failure(workload, order, "Its ProvisioningRequest was deleted."))
        else:
            await self._place(workload, order, api_version)

    def _is_answered(self, uid: str) -> bool:
        return uid in self._reported and self._reported[uid].kind is not ObservationKind.PROVISIONING

    async def _place(self, workload: Workload, order: ProvisioningOrder, api_version: str) -> None:
        namespace = workload.spec.namespace
        writes = [(TEMPLATES.path(namespace), each) for each in provisioning_requests.templates(workload, order)]
        path = REQUESTS.path(namespace, version=api_version.rpartition("/")[2])
        for where, body in (*writes, (path, provisioning_requests.request(workload, order, api_version))):
            try:
                await self._api.post(where, body)
            except ApiError as error:
                if error.retryable:
                    raise
                # The name is this order's alone, so a conflict is with an earlier try of this very write.
                if error.status != HTTPStatus.CONFLICT:
                    self._report(provisioning_requests.failure(workload, order, str(error)))
                    return

    async def _remove(self, resource: Resource, listed: Json, wanted: set[tuple[str, str]]) -> list[ApiError]:
        version, failures = listed["apiVersion"].rpartition("/")[2], []
        for meta in (each["metadata"] for each in listed["items"]):
            if (meta["namespace"], meta["labels"][ORDER]) in wanted or "deletionTimestamp" in meta:
                continue
            try:
                await self._api.delete(resource.path(meta["namespace"], meta["name"], version=version))
            except ApiError as error:
                failures.append(error)
        return failures

    def _fail_unplaced(self, why: str) -> None:
        for uid, order in list(self._orders.items()):
            if not order.provisioned_at_ms and (workload := self._context.workloads.get(uid)):
                self._report(provisioning_requests.failure(workload, order, why))

    def _report(self, observation: Observation | None) -> None:
        order = self._orders.get(observation.uid) if observation else None
        answers_the_order = observation and order and order.name == observation.request
        if observation and answers_the_order and observation != self._reported.get(observation.uid):
            self._reported[observation.uid] = observation
            metrics.ORDERS.labels(observation.kind.name.lower()).inc()
            self._context.observe(observation)

    async def _request_changed(self, listed: Json) -> None:
        """Any event, and any end of the watch but a busy server's refusal, is a reason to list again."""
        path = REQUESTS.path(version=listed["apiVersion"].rpartition("/")[2])
        query = {"watch": "true", "labelSelector": ORDER, "resourceVersion": listed["metadata"]["resourceVersion"]}
        while True:
            try:
                async with aclosing(self._api.watch(path, query, _WATCH_S)) as stream:
                    await anext(stream, None)
                return
            except ApiError as error:
                # A quiet watch runs into its time limit.
                if error.status not in (NO_ANSWER, HTTPStatus.GONE):
                    self._api.report(f"watch {REQUESTS.plural}", error)
                    await asyncio.sleep(max(error.asked_pause_s, _RETRY_S))
                if not can_resume(error):
                    return
