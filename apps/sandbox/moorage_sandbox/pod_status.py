"""The statuses that a kubelet writes for a pod, in the form that a real one gives them."""

from datetime import UTC, datetime
from typing import Any

import msgspec

Json = dict[str, Any]

INITIALIZING = "PodInitializing"
CREATING = "ContainerCreating"
_NOT_FOUND = {
    "exitCode": 137,
    "reason": "ContainerStatusUnknown",
    "message": "The container could not be located when the pod was terminated",
}


class Run(msgspec.Struct, frozen=True):
    """One run of a pod's containers. All of them start and exit together."""

    started_s: float
    restarts: int = 0
    # How the run before this one ended.
    last_state: Json = {}


def rejected(reason: str, why: str) -> Json:
    return {"phase": "Failed", "reason": reason, "message": f"Pod was rejected: {why}"}


def waiting(pod: Json, admitted_s: float, reason: str, now_s: float) -> Json:
    """Before the first run. While the reason is INITIALIZING, the first init container runs."""
    init_containers = pod["spec"].get("initContainers", ())
    if not init_containers:
        return _status(pod, "Pending", admitted_s, now_s, _waiting(reason), has_sandbox=reason != CREATING)
    first = {INITIALIZING: _running(now_s), CREATING: _waiting(INITIALIZING)}.get(reason, _waiting(reason))
    states = [first] + [_waiting(INITIALIZING)] * (len(init_containers) - 1)
    return _status(
        pod, "Pending", admitted_s, now_s, _waiting(INITIALIZING), init_states=states, has_sandbox=reason != CREATING
    )


def running(pod: Json, admitted_s: float, run: Run) -> Json:
    return _status(pod, "Running", admitted_s, run.started_s, _running(run.started_s), run)


def backing_off(pod: Json, admitted_s: float, run: Run, exit_code: int, exited_s: float) -> Json:
    ended = msgspec.structs.replace(run, last_state=terminated(run.started_s, exit_code, exited_s))
    return _status(pod, "Running", admitted_s, exited_s, _waiting("CrashLoopBackOff"), ended)


def finished(pod: Json, admitted_s: float, run: Run, exit_code: int, exited_s: float) -> Json:
    state = terminated(run.started_s, exit_code, exited_s)
    return _status(pod, "Failed" if exit_code else "Succeeded", admitted_s, exited_s, state, run, has_sandbox=False)


def never_ran(pod: Json, admitted_s: float, now_s: float) -> Json:
    """For a pod that is stopped before its containers start, or deleted after its rejection."""
    not_found = {"terminated": _NOT_FOUND}
    init_statuses = pod["status"].get("initContainerStatuses", ())
    if any("running" in each["state"] for each in init_statuses):
        states = [
            terminated(admitted_s, 143, now_s) if "running" in each["state"] else each["state"]
            for each in init_statuses
        ]
        return _status(pod, "Failed", admitted_s, now_s, _waiting(INITIALIZING), init_states=states, has_sandbox=False)
    states = [not_found] * len(pod["spec"].get("initContainers", ()))
    status = _status(pod, "Failed", admitted_s, now_s, not_found, init_states=states, has_sandbox=False)
    if pod["status"]["phase"] == "Pending":
        # A real kubelet leaves the reason that the pod had while it waited.
        for condition in status["conditions"]:
            if condition["reason"] == "PodFailed":
                condition["reason"] = "ContainersNotReady"
    return status


def terminated(started_s: float, exit_code: int, exited_s: float) -> Json:
    reason = "Error" if exit_code else "Completed"
    times = {"startedAt": stamp(started_s), "finishedAt": stamp(exited_s)}
    return {"terminated": {"exitCode": exit_code, "reason": reason, **times}}


def last_run(pod: Json) -> Run:
    """Of a pod that was already running when these kubelets started."""
    container = pod["status"].get("containerStatuses", [{}])[0]
    started = container.get("state", {}).get("running", {}).get("startedAt") or pod["status"].get("startTime")
    started_s = datetime.fromisoformat(started or pod["metadata"]["creationTimestamp"]).timestamp()
    return Run(started_s, container.get("restartCount", 0), container.get("lastState", {}))


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _waiting(reason: str) -> Json:
    return {"waiting": {"reason": reason}}


def _running(started_s: float) -> Json:
    return {"running": {"startedAt": stamp(started_s)}}


def _status(
    pod: Json,
    phase: str,
    admitted_s: float,
    changed_s: float,
    state: Json,
    run: Run | None = None,
    *,
    init_states: list[Json] | None = None,
    has_sandbox: bool = True,
) -> Json:
    """Without `init_states`, the init containers have done their work."""
    ready = "running" in state
    status = {
        "phase": phase,
        "startTime": stamp(admitted_s),
        "conditions": _conditions(pod, phase, stamp(changed_s), has_sandbox, not init_states, ready),
        "containerStatuses": [_container(each, state, ready, run) for each in pod["spec"]["containers"]],
    }
    if init_containers := pod["spec"].get("initContainers"):
        states = init_states or [_initialized(each, phase, admitted_s, changed_s) for each in init_containers]
        status["initContainerStatuses"] = [
            _container(container, state, _init_is_ready(container, state))
            for container, state in zip(init_containers, states, strict=True)
        ]
    return status


def _is_sidecar(container: Json) -> bool:
    return container.get("restartPolicy") == "Always"


def _initialized(container: Json, phase: str, admitted_s: float, changed_s: float) -> Json:
    if not _is_sidecar(container):
        return terminated(admitted_s, 0, admitted_s)
    return _running(admitted_s) if phase == "Running" else terminated(admitted_s, 143, changed_s)


def _init_is_ready(container: Json, state: Json) -> bool:
    return "running" in state if _is_sidecar(container) else state.get("terminated", {}).get("exitCode") == 0


def _container(container: Json, state: Json, ready: bool, run: Run | None = None) -> Json:
    return {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": ready,
        "started": "running" in state,
        "restartCount": run.restarts if run else 0,
        # By this the API server knows that the kubelet can resize it.
        "resources": container.get("resources", {}),
        "state": state,
        "lastState": run.last_state if run else {},
    }


def _conditions(pod: Json, phase: str, now: str, has_sandbox: bool, initialized: bool, ready: bool) -> list[Json]:
    """A reason of None removes the one before, as the patch is merged."""
    why_unready = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(phase, "ContainersNotReady")
    initialized_reason = "PodCompleted" if phase == "Succeeded" else None
    wanted = {
        "PodReadyToStartContainers": (has_sandbox, None),
        "Initialized": (initialized, initialized_reason if initialized else "ContainersNotInitialized"),
        "Ready": (ready, None if ready else why_unready),
        "ContainersReady": (ready, None if ready else why_unready),
        "PodScheduled": (True, None),
    }
    present = {each["type"]: each for each in pod["status"].get("conditions", ())}
    conditions = []
    for kind, (holds, reason) in wanted.items():
        old = present.get(kind, {})
        since = old.get("lastTransitionTime", now) if old.get("status") == str(holds) else now
        conditions.append({"type": kind, "status": str(holds), "reason": reason, "lastTransitionTime": since})
    return conditions
