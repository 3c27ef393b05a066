"""Turns a copy's status into one that the API server takes for the hub's Job, whatever that Job has had before."""

from typing import NamedTuple

from moorage_k8s.client.metadata import Json, annotations_of, conditions_of, number
from moorage_k8s.core import label_names

_PRECURSORS = {"Complete": "SuccessCriteriaMet", "Failed": "FailureTarget"}
_COPIED = ("active", "ready", "terminating", "completedIndexes", "failedIndexes", "completionTime", "conditions")
_PODS = ("active", "ready", "terminating")


class Ending(NamedTuple):
    succeeded: bool
    reason: str
    message: str


def has_finished(job: Json) -> bool:
    return not conditions_of(job).keys().isdisjoint(_PRECURSORS)


def is_ending(job: Json) -> bool:
    """Its end is decided, and nothing can take that back."""
    return has_finished(job) or not conditions_of(job).keys().isdisjoint(_PRECURSORS.values())


def _settled(status: Json, now: str) -> Json:
    """A terminal condition needs its precursor, a start, and no pods."""
    conditions = conditions_of({"status": status})
    for final, precursor in _PRECURSORS.items():
        if final in conditions:
            missing = [] if precursor in conditions else [conditions[final] | {"type": precursor}]
            status = {key: value for key, value in status.items() if key not in _PODS}
            others = [each for each in status["conditions"] if each["type"] != final]
            status = {"startTime": now} | status | {"conditions": [*others, *missing, conditions[final]]}
            if final == "Complete":
                # The clocks of two clusters differ.
                status["completionTime"] = max(status.get("completionTime", now), status["startTime"])
    return status


def mirrored(job: Json, copy: Json, now: str) -> Json:
    old, new = job.get("status", {}), copy.get("status", {})
    failed_before = number(annotations_of(copy).get(label_names.FAILED_BEFORE)) or 0
    kept = {
        "failed": max(old.get("failed", 0), failed_before + new.get("failed", 0)),
        "succeeded": max(old.get("succeeded", 0), new.get("succeeded", 0)),
        # Each start of the copy resets its own, and this one may change only while the Job is suspended.
        "startTime": old.get("startTime") or new.get("startTime"),
    }
    status = {key: new[key] for key in _COPIED if key in new} | {key: value for key, value in kept.items() if value}
    return _settled(status, now)


def without_pods(job: Json) -> Json:
    return {key: value for key, value in job.get("status", {}).items() if key not in _PODS}


def ended(job: Json, ending: Ending, now: str) -> Json:
    """For an end that no copy shows."""
    known, old = conditions_of(job), job.get("status", {})
    decided = (final for final, precursor in _PRECURSORS.items() if precursor in known)
    final = next(decided, "Complete" if ending.succeeded else "Failed")
    condition = {"status": "True", "reason": ending.reason, "message": ending.message, "lastTransitionTime": now}
    condition = known.get(_PRECURSORS[final], condition) | {"type": final}
    return _settled(old | {"conditions": [*old.get("conditions", ()), condition]}, now)
