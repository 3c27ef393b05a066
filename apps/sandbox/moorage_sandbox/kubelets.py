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

from moorage_sandbox import fit, pod_script, pod_status, rules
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
        self._deleted_s = math.inf
        start_time = pod["status"].get("startTime")
        self._admitted_s = datetime.fromisoformat(start_time).timestamp() if start_time else math.inf
        self.update(pod)
        if (start_time or pod["status"]["phase"] == "Running") and not self._is_over():
            self._hold(fit.pod_size(pod["spec"]))

    def update(self, pod: Json) -> None:
        self._pod = pod
        if math.isinf(self._deleted_s) and "deletionTimestamp" in pod["metadata"]:
            self._deleted_s = time.time()
        self._changed.set()

    def release(self) -> None:
        self._hold(Counter())

    async def live(self) -> None:
        await self._node.ready.wait()
        self._admitted_s = min(self._admitted_s, time.time())
        rejection = None
        if not self._is_over():
            rejection = self._admit()
            last_status = rejection or await self._run()
            # Before anyone can see that the pod has ended, so that its successor always fits.
            self.release()
            if not self._is_over():
                await self._api.set_status(self._pod, last_status)
        while math.isinf(self._deleted_s):
            await self._next_change()
        await self._node.ready.wait()
        if rejection:
            await self._api.set_status(self._pod, pod_status.never_ran(self._pod, self._admitted_s, time.time()))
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
        """Takes room on the node, or returns the status of a rejected pod."""
        if self._held or self._must_stop():
            return None
        size = fit.pod_size(self._pod["spec"])
        rejection = (
            pod_script.rejection(self._node.item)
            or fit.rejection(size, self._node.used, self._node.allocatable)
            or rules.rejection(self._pod["spec"], self._node.item, chain(*self._node.ports.values()))
        )
        if rejection:
            return rejection | {"startTime": pod_status.stamp(self._admitted_s)}
        self._hold(size)
        return None

    def _told_to_stop_s(self) -> float:
        return min(self._deleted_s, pod_script.deadline_s(self._pod, self._admitted_s))

    def _must_stop(self) -> bool:
        return self._told_to_stop_s() <= time.time() or self._is_over()

    async def _run(self) -> Json:
        """Returns the pod's last status once it has ended."""
        try:
            if self._pod["status"]["phase"] == "Running":
                status = await self._run_containers(pod_status.last_run(self._pod), reported=True)
            elif await self._prepare():
                status = await self._run_containers(pod_status.Run(time.time()), reported=False)
            else:
                status = pod_status.never_ran(self._pod, self._admitted_s, time.time())
        except ValueError as error:
            failed = pod_status.finished(self._pod, self._admitted_s, pod_status.Run(self._admitted_s), 1, time.time())
            return failed | {"reason": "InvalidAnnotation", "message": str(error)}
        if pod_script.deadline_s(self._pod, self._admitted_s) <= min(time.time(), self._deleted_s):
            message = "Pod was active on the node longer than the specified deadline"
            return status | {"phase": "Failed", "reason": "DeadlineExceeded", "message": message}
        return status

    async def _prepare(self) -> bool:
        """Waits until the containers can start. Returns False if the pod must stop first."""
        reported = None
        while not self._must_stop():
            now_s = time.time()
            reason, until_s = pod_script.start_delay(self._pod, self._admitted_s, now_s)
            if until_s <= now_s:
                return True
            if reason != reported:
                reported = reason
                await self._api.set_status(self._pod, pod_status.waiting(self._pod, self._admitted_s, reason, now_s))
            else:
                await self._next_change(min(until_s, self._told_to_stop_s()))
        return False

    async def _run_containers(self, run: pod_status.Run, *, reported: bool) -> Json:
        """Runs them again and again, for as long as the restart policy says."""
        while True:
            exit_code = None if reported else pod_script.forced_exit_code(self._node.item)
            if exit_code is None:
                if not reported:
                    await self._api.set_status(self._pod, pod_status.running(self._pod, self._admitted_s, run))
                exit_code = await self._wait_for_exit(run)
            exited_s = time.time()
            if not await self._wait_to_restart(run, exit_code, exited_s):
                return pod_status.finished(self._pod, self._admitted_s, run, exit_code, exited_s)
            last_state = pod_status.terminated(run.started_s, exit_code, exited_s)
            run, reported = pod_status.Run(time.time(), run.restarts + 1, last_state), False

    async def _wait_for_exit(self, run: pod_status.Run) -> int:
        await self._node.ready.wait()
        while True:
            end = pod_script.ending(self._pod, run.started_s, self._told_to_stop_s())
            if end.at_s <= time.time() or self._is_over():
                return end.exit_code
            await self._next_change(end.at_s)

    async def _wait_to_restart(self, run: pod_status.Run, exit_code: int, exited_s: float) -> bool:
        """Returns False if the containers are not to run again."""
        delay_s = pod_script.restart_delay_s(self._pod, exit_code, run.restarts)
        if delay_s is None or self._must_stop():
            return False
        if delay_s:
            status = pod_status.backing_off(self._pod, self._admitted_s, run, exit_code, exited_s)
            await self._api.set_status(self._pod, status)
        while time.time() < exited_s + delay_s and not self._must_stop():
            await self._next_change(min(exited_s + delay_s, self._told_to_stop_s()))
        return not self._must_stop()

    async def _next_change(self, until_s: float = math.inf) -> None:
        """Returns when the pod has changed or the time has come, but not while the node is cut off."""
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(until_s) else until_s - time.time()):
                await self._changed.wait()
        await self._node.ready.wait()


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
