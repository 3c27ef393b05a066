"""Plays the kubelet of every node: admits, runs, ends and removes bound pods. Runs as one process."""

import asyncio
import math
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from itertools import chain
from pathlib import Path

import msgspec

from moorage_sandbox import fit, pod_script, rules
from moorage_sandbox.api_client import ApiClient, Json


class _Node:
    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self.item: Json = {}
        self.ports: dict[str, list[rules.Port]] = {}
        self.allocatable: Counter[str] = Counter()
        self.used: Counter[str] = Counter()


class _Pod:
    """The life of one bound pod."""

    def __init__(self, api: ApiClient, node: _Node, pod: Json) -> None:
        self._api = api
        self._node = node
        self._held: Counter[str] = Counter()
        self._changed = asyncio.Event()
        self._deleted_s: float | None = None
        self._forced_exit_code: int | None = None
        self.update(pod)
        if "startTime" in pod["status"] and not self._is_over():
            self._hold(fit.pod_size(pod["spec"]))

    def update(self, pod: Json) -> None:
        self._pod = pod
        if self._deleted_s is None and "deletionTimestamp" in pod["metadata"]:
            self._deleted_s = time.time()
        self._changed.set()

    def release(self) -> None:
        self._hold(Counter())

    async def live(self) -> None:
        await self._node.ready.wait()
        if not self._is_over():
            last_status = self._admit() or await self._run()
            # Before anyone can see that the pod has ended, so that its successor always fits.
            self.release()
            if not self._is_over():
                await self._api.set_status(self._pod, last_status)
        while self._deleted_s is None:
            await self._next_change()
        await self._node.ready.wait()
        await self._api.remove(self._pod)

    def _is_over(self) -> bool:
        return self._pod["status"]["phase"] in ("Succeeded", "Failed")

    def _hold(self, size: Counter[str]) -> None:
        self._node.used = self._node.used - self._held + size
        self._held = size
        if size and (ports := rules.host_ports(self._pod["spec"])):
            self._node.ports[self._pod["metadata"]["uid"]] = ports
        else:
            self._node.ports.pop(self._pod["metadata"]["uid"], None)

    def _admit(self) -> Json | None:
        """Takes room on the node, or returns the status of a pod that never starts."""
        if self._held:
            return None
        if self._deleted_s is not None:
            return {"phase": "Failed"}
        size = fit.pod_size(self._pod["spec"])
        rejection = pod_script.rejection(self._node.item)
        rejection = rejection or fit.rejection(size, self._node.used, self._node.allocatable)
        rejection = rejection or rules.rejection(self._pod["spec"], self._node.item, chain(*self._node.ports.values()))
        if not rejection:
            self._hold(size)
        return rejection

    async def _run(self) -> Json:
        """Returns the pod's last status once it has ended."""
        start_time = self._pod["status"].get("startTime")
        admitted_s = datetime.fromisoformat(start_time).timestamp() if start_time else time.time()
        try:
            started_s = await self._start(admitted_s)
            if started_s is None:
                return {"phase": "Failed"}
            return pod_script.finished(self._pod, admitted_s, started_s, await self._wait_for_exit(started_s))
        except ValueError as error:
            failed = pod_script.finished(self._pod, admitted_s, admitted_s, pod_script.Ending(time.time(), 1))
            return failed | {"reason": "InvalidAnnotation", "message": str(error)}

    async def _start(self, admitted_s: float) -> float | None:
        """Returns when the containers started, or None if the pod was deleted first."""
        if self._pod["status"]["phase"] == "Running":
            return pod_script.started_s(self._pod)
        reported = None
        while True:
            await self._node.ready.wait()
            if self._deleted_s is not None or self._is_over():
                return None
            now_s = time.time()
            reason, until_s = pod_script.start_delay(self._pod, admitted_s)
            if until_s <= now_s:
                break
            if reason != reported:
                reported = reason
                await self._api.set_status(self._pod, pod_script.waiting(self._pod, admitted_s, reason))
            else:
                await self._next_change(None if math.isinf(until_s) else until_s - now_s)
        self._forced_exit_code = pod_script.forced_exit_code(self._node.item)
        if self._forced_exit_code is None:
            await self._api.set_status(self._pod, pod_script.running(self._pod, admitted_s, now_s))
        return now_s

    async def _wait_for_exit(self, started_s: float) -> pod_script.Ending:
        if self._forced_exit_code is not None:
            return pod_script.Ending(started_s, self._forced_exit_code)
        while True:
            await self._node.ready.wait()
            end = pod_script.ending(self._pod, started_s, self._deleted_s)
            now_s = time.time()
            if end.at_s <= now_s or self._is_over():
                return pod_script.Ending(now_s, end.exit_code)
            await self._next_change(None if math.isinf(end.at_s) else end.at_s - now_s)

    async def _next_change(self, within_s: float | None = None) -> None:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(within_s):
                await self._changed.wait()


class _Kubelets:
    def __init__(self, api: ApiClient, tasks: asyncio.TaskGroup) -> None:
        self._api = api
        self._tasks = tasks
        self._nodes: defaultdict[str, _Node] = defaultdict(_Node)
        self._pods: dict[str, tuple[_Pod, asyncio.Task[None]]] = {}

    def node_changed(self, item: Json) -> None:
        node = self._nodes[item["metadata"]["name"]]
        node.allocatable = fit.amounts(item["status"].get("allocatable", {}))
        node.item = item
        # A node that is not ready stands for a kubelet that is cut off: its pods stay as they were last seen.
        if any(each["type"] == "Ready" and each["status"] != "True" for each in item["status"].get("conditions", ())):
            node.ready.clear()
        else:
            node.ready.set()

    def node_removed(self, uid: str) -> None:
        """Like a real kubelet, this one goes on serving its pods when its Node object is deleted."""

    def pod_changed(self, item: Json) -> None:
        uid = item["metadata"]["uid"]
        if uid in self._pods:
            self._pods[uid][0].update(item)
        else:
            pod = _Pod(self._api, self._nodes[item["spec"]["nodeName"]], item)
            self._pods[uid] = pod, self._tasks.create_task(pod.live())

    def pod_removed(self, uid: str) -> None:
        pod, life = self._pods.pop(uid)
        life.cancel()
        pod.release()


async def _serve(kubeconfig: Json) -> None:
    api = ApiClient(kubeconfig)
    async with asyncio.TaskGroup() as tasks:
        kubelets = _Kubelets(api, tasks)
        tasks.create_task(api.follow("/api/v1/nodes", "", kubelets.node_changed, kubelets.node_removed))
        tasks.create_task(api.follow("/api/v1/pods", "spec.nodeName!=", kubelets.pod_changed, kubelets.pod_removed))


if __name__ == "__main__":
    asyncio.run(_serve(msgspec.json.decode(Path(sys.argv[1]).read_bytes())))
