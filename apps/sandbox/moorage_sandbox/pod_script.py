"""What a pretend pod does, read from its annotations, and the status that shows it."""

import math
from datetime import UTC, datetime
from typing import Any

import msgspec

Json = dict[str, Any]

_PREFIX = "sandbox.moorage.dev/"
_TERMINATED, _KILLED = 143, 137


class Ending(msgspec.Struct, frozen=True, order=True):
    at_s: float
    exit_code: int


def ending(pod: Json, started_s: float, deleted_s: float | None) -> Ending:
    """When and how the pod ends as things stand. Raises ValueError for an annotation that is no number."""
    run_s = _annotation(pod, "run-seconds", float, default=math.inf)
    stop_s = _annotation(pod, "stop-seconds", float, default=0)
    by_itself = Ending(started_s + run_s, int(_annotation(pod, "exit-code", int, default=0, most=255)))
    if deleted_s is None or _annotation(pod, "unkillable", int, default=0, most=1):
        return by_itself
    grace_s = pod["metadata"].get("deletionGracePeriodSeconds", 0)
    stopped = Ending(deleted_s + min(stop_s, grace_s), _TERMINATED if stop_s <= grace_s else _KILLED)
    return min(by_itself, stopped)


def start_delay(pod: Json, admitted_s: float) -> tuple[str, float]:
    """Why the pod's containers wait to start, and until when."""
    if error := _text(pod, "start-error"):
        return error, math.inf
    return "ContainerCreating", admitted_s + _annotation(pod, "start-seconds", float, default=0)


def rejection(node: Json) -> Json | None:
    """The status of any new pod on a node that is set to reject them all."""
    if reason := _text(node, "reject"):
        return {"phase": "Failed", "reason": reason, "message": f"Pod was rejected: the node has {_PREFIX}reject"}
    return None


def forced_exit_code(node: Json) -> int | None:
    """The code with which every pod exits at once, on a node that is set to fail them all."""
    if _text(node, "exit-code") is None:
        return None
    return int(_annotation(node, "exit-code", int, default=0, most=255))


def _text(item: Json, name: str) -> str | None:
    text: str | None = item.get("metadata", {}).get("annotations", {}).get(_PREFIX + name)
    return text


def _annotation(pod: Json, name: str, kind: type[float], default: float, most: int = 10**9) -> float:
    text = _text(pod, name)
    if text is None:
        return default
    try:
        if 0 <= (number := kind(text)) <= most:
            return number
    except ValueError:
        pass
    what = "a whole number" if kind is int else "a number"
    raise ValueError(f"{_PREFIX}{name} is {text!r}. Give {what} from 0 to {most}.")


def waiting(pod: Json, admitted_s: float, reason: str) -> Json:
    return _status(pod, "Pending", {"waiting": {"reason": reason}}, admitted_s, admitted_s)


def running(pod: Json, admitted_s: float, started_s: float) -> Json:
    return _status(pod, "Running", {"running": {"startedAt": _stamp(started_s)}}, admitted_s, started_s)


def started_s(pod: Json) -> float:
    """When the containers of a running pod started."""
    state = pod["status"].get("containerStatuses", [{}])[0].get("state", {})
    stamp = state.get("running", {}).get("startedAt") or pod["status"].get("startTime")
    return datetime.fromisoformat(stamp or pod["metadata"]["creationTimestamp"]).timestamp()


def finished(pod: Json, admitted_s: float, started_s: float, end: Ending) -> Json:
    terminated = {
        "exitCode": end.exit_code,
        "reason": "Error" if end.exit_code else "Completed",
        "startedAt": _stamp(started_s),
        "finishedAt": _stamp(end.at_s),
    }
    return _status(pod, "Failed" if end.exit_code else "Succeeded", {"terminated": terminated}, admitted_s, end.at_s)


def _status(pod: Json, phase: str, state: Json, started_s: float, changed_s: float) -> Json:
    ready = phase == "Running"
    return {
        "phase": phase,
        "startTime": _stamp(started_s),
        "conditions": [
            {"type": "Initialized", "status": "True", "lastTransitionTime": _stamp(started_s)},
            {"type": "ContainersReady", "status": str(ready), "lastTransitionTime": _stamp(changed_s)},
            {"type": "Ready", "status": str(ready), "lastTransitionTime": _stamp(changed_s)},
        ],
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": ready,
                "started": ready,
                "restartCount": 0,
                # By this the API server knows that the kubelet can resize it.
                "resources": container.get("resources", {}),
                "state": state,
            }
            for container in pod["spec"]["containers"]
        ],
    }


def _stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
