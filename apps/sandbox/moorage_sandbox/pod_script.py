"""What a pretend pod does, read from its spec, its annotations and its node's."""

import math
from typing import Any

import msgspec

from moorage_sandbox import pod_status

Json = dict[str, Any]

_PREFIX = "sandbox.moorage.dev/"
_TERMINATED, _KILLED = 143, 137
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 10, 300


class Ending(msgspec.Struct, frozen=True, order=True):
    at_s: float
    exit_code: int


def rejection(node: Json) -> Json | None:
    """The status of any new pod on a node that is set to reject them all."""
    if reason := _text(node, "reject"):
        return pod_status.rejected(reason, f"the node has {_PREFIX}reject")
    return None


def forced_exit_code(node: Json) -> int | None:
    """The code with which every pod exits at once, on a node that is set to fail them all."""
    if _text(node, "exit-code") is None:
        return None
    return int(_annotation(node, "exit-code", int, default=0, most=255))


def start_delay(pod: Json, admitted_s: float, now_s: float) -> tuple[str, float]:
    """Why the pod's containers wait to start, and until when."""
    if error := _text(pod, "start-error"):
        return error, math.inf
    created_s = admitted_s + _annotation(pod, "start-seconds", float, default=0)
    if now_s < created_s or not pod["spec"].get("initContainers"):
        return pod_status.CREATING, created_s
    return pod_status.INITIALIZING, created_s + _annotation(pod, "init-seconds", float, default=0)


def deadline_s(pod: Json, admitted_s: float) -> float:
    seconds: float = pod["spec"].get("activeDeadlineSeconds", math.inf)
    return admitted_s + seconds


def ending(pod: Json, started_s: float, told_to_stop_s: float) -> Ending:
    """When and how a run ends as things stand. Raises ValueError for an annotation that is no number."""
    run_s = _annotation(pod, "run-seconds", float, default=math.inf)
    stop_s = _annotation(pod, "stop-seconds", float, default=0)
    by_itself = Ending(started_s + run_s, int(_annotation(pod, "exit-code", int, default=0, most=255)))
    if math.isinf(told_to_stop_s) or _annotation(pod, "unkillable", int, default=0, most=1):
        return by_itself
    grace_s = pod["metadata"].get("deletionGracePeriodSeconds", pod["spec"].get("terminationGracePeriodSeconds", 0))
    stopped = Ending(told_to_stop_s + min(stop_s, grace_s), _TERMINATED if stop_s <= grace_s else _KILLED)
    return min(by_itself, stopped)


def restart_delay_s(pod: Json, exit_code: int, restarts: int) -> float | None:
    """How long the kubelet waits before it runs the containers again, or None if it does not."""
    policy = pod["spec"]["restartPolicy"]
    if policy == "Never" or (policy == "OnFailure" and not exit_code):
        return None
    return min(_FIRST_BACKOFF_S << (restarts - 1), _LONGEST_BACKOFF_S) if restarts else 0


def _text(item: Json, name: str) -> str | None:
    text: str | None = item.get("metadata", {}).get("annotations", {}).get(_PREFIX + name)
    return text


def _annotation(item: Json, name: str, kind: type[float], default: float, most: int = 10**9) -> float:
    text = _text(item, name)
    if text is None:
        return default
    try:
        if 0 <= (number := kind(text)) <= most:
            return number
    except ValueError:
        pass
    what = "a whole number" if kind is int else "a number"
    raise ValueError(f"{_PREFIX}{name} is {text!r}. Give {what} from 0 to {most}.")
