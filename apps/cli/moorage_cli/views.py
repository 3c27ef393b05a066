"""What `get` shows of each kind: the JSON that scripts rely on, and the table's columns drawn from it."""

from collections.abc import Callable
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from moorage.model.admission import NodeStatus, QueueStatus
from moorage.model.fleet import BLOCK, GPU, SUBBLOCK
from moorage.model.ledger import HistoryEntry, Usage
from moorage.model.workload import Workload

View = dict[str, Any]
Columns = dict[str, Callable[[View], object]]

_SECONDS_PER_HOUR = 3_600
_NODES_SHOWN = 2


def _time(at_ms: int) -> str | None:
    if not at_ms:
        return None
    return datetime.fromtimestamp(at_ms / 1000, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def workload_view(workload: Workload) -> View:
    spec, status = workload.spec, workload.status
    return {
        "name": spec.name,
        "namespace": spec.namespace,
        "uid": spec.uid,
        "queue": spec.queue,
        "full_queue": status.queue,
        "state": status.state.name,
        "submitter": spec.submitter,
        "priority": status.priority,
        "pods": spec.pods,
        "gpus": spec.gpus,
        "attempt": status.attempt,
        "nodes": [node for assignment in status.assignments for node in assignment.nodes],
        "wait": {"cause": status.wait.cause.name, "message": status.wait.message} if status.wait else None,
        "submitted_at": _time(status.submitted_at_ms),
        "admitted_at": _time(status.admitted_at_ms),
        "started_at": _time(status.started_at_ms),
        "finished_at": _time(status.finished_at_ms),
    }


def _where(view: View) -> str:
    nodes = list(dict.fromkeys(filter(None, view["nodes"])))
    rest = len(nodes) - _NODES_SHOWN
    return ", ".join(nodes[:_NODES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def _where_or_why(workload: View) -> str:
    if wait := workload["wait"]:
        return f"{wait['cause']}: {wait['message']}"
    return "" if workload["finished_at"] else _where(workload)


def _fields(*names: str) -> Columns:
    return {name.upper(): itemgetter(name) for name in names}


WORKLOAD_COLUMNS = _fields("namespace", "name", "queue", "state", "pods", "gpus") | {"DETAIL": _where_or_why}


def node_view(status: NodeStatus) -> View:
    node = status.node
    return {
        "name": node.name,
        "ready": not node.not_ready,
        "cordoned": node.cordoned,
        "gpus": node.capacity(GPU),
        "free_gpus": status.free.get(GPU, 0),
        "allocatable": node.allocatable,
        "free": status.free,
        "labels": node.labels,
        "taints": [{"key": taint.key, "value": taint.value, "effect": taint.effect} for taint in node.taints],
    }


NODE_COLUMNS: Columns = {
    **_fields("name"),
    "STATUS": lambda node: ("Ready" if node["ready"] else "NotReady") + ",Cordoned" * node["cordoned"],
    "BLOCK": lambda node: node["labels"].get(BLOCK, ""),
    "SUBBLOCK": lambda node: node["labels"].get(SUBBLOCK, ""),
    **_fields("gpus", "free_gpus"),
}


def queue_view(status: QueueStatus) -> View:
    used = {(each.flavor, each.resource): each.used for each in status.usage}
    quotas = [
        {
            "flavor": flavor.flavor,
            "resource": quota.resource,
            "nominal": quota.nominal,
            "used": used.get((flavor.flavor, quota.resource), 0),
        }
        for group in status.queue.resource_groups
        for flavor in group.flavors
        for quota in flavor.quotas
    ]
    return {
        "name": status.queue.name,
        "parent": status.queue.parent,
        "pending": status.pending,
        "admitted": status.admitted,
        "quotas": quotas,
        "inactive": status.inactive or None,
    }


def _gpu_quota(queue: View) -> str:
    quotas = [quota for quota in queue["quotas"] if quota["resource"] == GPU]
    return "/".join(str(sum(quota[part] for quota in quotas)) for part in ("used", "nominal")) if quotas else ""


QUEUE_COLUMNS: Columns = {
    **_fields("name", "parent", "pending", "admitted"),
    "GPUS": _gpu_quota,
    "STATUS": lambda queue: f"Inactive: {queue['inactive']}" if queue["inactive"] else "Active",
}


def usage_view(usage: Usage) -> View:
    return {
        "queue": usage.queue,
        "submitter": usage.submitter,
        "flavor": usage.flavor,
        "gpu_seconds": usage.gpu_ms / 1000,
    }


USAGE_COLUMNS: Columns = {
    **_fields("queue", "submitter", "flavor"),
    "GPU_HOURS": lambda usage: f"{usage['gpu_seconds'] / _SECONDS_PER_HOUR:.3f}",
}


def history_view(entry: HistoryEntry) -> View:
    return {
        "time": _time(entry.at_ms),
        "subject": entry.subject,
        "uid": entry.uid,
        "attempt": entry.attempt,
        "event": entry.event,
        "cause": entry.cause,
        "message": entry.message,
        "full_queue": entry.queue,
        "nodes": [node for ranks in entry.ranks for node in ranks.nodes],
    }


HISTORY_COLUMNS = _fields("time", "subject", "event", "cause") | {
    "DETAIL": lambda entry: entry["message"] or _where(entry)
}
