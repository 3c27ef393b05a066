"""What commands show of each kind: the JSON that scripts rely on, and the table's columns drawn from it."""

import math
from collections.abc import Callable, Container
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Any

from moorage.model import node_facts, workload_facts
from moorage.model.accelerators import shown_gpus, whole_gpus
from moorage.model.admission import NodeHealth, NodeStatus, QueueStatus, QuotaUsage
from moorage.model.federation import ClusterStatus
from moorage.model.ledger import HistoryEntry, Usage
from moorage.model.quantities import shown
from moorage.model.sizes import shown_milli_gpus, shown_size
from moorage.model.topologies import block_and_subblock
from moorage.model.workload import Loss, ProvisioningOrder, StartForecast, Stop, Wait, Workload
from moorage_cli.common.terminal import print_table

View = dict[str, Any]
Columns = dict[str, Callable[[View], object]]

_SECONDS_PER_HOUR = 3_600
_NODES_SHOWN = 2
_EPOCH, _MILLISECOND = datetime(1970, 1, 1), timedelta(milliseconds=1)
SOMETIMES = (
    "FUNDING",
    "PROTECTED_UNTIL",
    "PROMISED_START",
    "EXPECTED_START",
    "LIKELY_BY",
    "EMPTY_AT",
    "DRAIN",
    "FAILED_PODS",
    "STRANDED_GPU_HOURS",
    "BUSY",
)


def time_view(at_ms: int) -> str | None:
    return f"{(_EPOCH + at_ms * _MILLISECOND).isoformat(timespec='milliseconds')}Z" if at_ms else None


def clock(time: str | None) -> str:
    """A view's time, to the second."""
    return f"{time.partition('.')[0]}Z" if time else ""


def shown_time(at_ms: int) -> str:
    return clock(time_view(at_ms))


def columns_in_use(columns: Columns, found: list[View], kept: Container[str] = ()) -> Columns:
    optional = [title for title in ("CLUSTER", *SOMETIMES) if title not in kept]
    return {title: cell for title, cell in columns.items() if title not in optional or any(map(cell, found))}


def print_views(columns: Columns, found: list[View], indent: str = "") -> None:
    columns = columns_in_use(columns, found)
    print_table(list(columns), ([cell(view) for cell in columns.values()] for view in found), indent)


def figure(value: float) -> float | None:
    """JSON has no infinity, which is the share or usage of a queue of weight 0."""
    return value if math.isfinite(value) else None


def shown_figure(value: float | None) -> str:
    if value is None:
        return "infinite"
    return f"{value:.0f}" if abs(value) >= 1_000 else f"{value:.4g}"


def wait_view(wait: Wait) -> View:
    return {"cause": wait.cause.name, "message": wait.message}


def stop_view(stop: Stop) -> View:
    return {
        "cause": stop.cause.name,
        "message": stop.message,
        "by": stop.by or None,
        "stuck": stop.stuck,
        "leave_at": time_view(stop.leave_at_ms),
    }


def _loss_view(loss: Loss) -> View:
    return {"nodes": list(loss.nodes), "kept_until": time_view(loss.kept_until_ms)}


def _order_view(order: ProvisioningOrder) -> View:
    return {
        "name": order.name,
        "class": order.provisioner.class_name,
        "ordered_at": time_view(order.ordered_at_ms),
        "provisioned_at": time_view(order.provisioned_at_ms),
    }


def forecast_view(forecast: StartForecast | None) -> View:
    return {
        "expected_start": time_view(forecast.expected_at_ms) if forecast else None,
        "likely_start_by": time_view(forecast.likely_by_ms) if forecast else None,
        "forecast_basis": forecast.basis.name if forecast else None,
    }


def workload_view(workload: Workload) -> View:
    spec, status = workload.spec, workload.status
    placed = status.state.holds_nodes
    return {
        "name": spec.name,
        "namespace": spec.namespace,
        "uid": spec.uid,
        "queue": spec.queue,
        "route": spec.route,
        "full_queue": status.queue,
        "state": status.state.name,
        "cluster": status.cluster or None,
        "unreachable_since": time_view(status.unreachable_since_ms),
        "submitter": spec.submitter,
        "priority": status.priority,
        "pods": spec.pods,
        "size": shown_size(workload) or None,
        "gpus": whole_gpus(shown_milli_gpus(workload)),
        "milli_gpus": shown_milli_gpus(workload),
        "attempt": status.attempt,
        "preemptions": status.preemptions,
        "held": spec.held or status.held,
        "nodes": [node for assignment in status.assignments for node in assignment.nodes],
        "wait": wait_view(status.wait) if status.wait else None,
        "stop": stop_view(status.stop) if status.stop else None,
        "funding": status.funding.name if placed and status.funding else None,
        "protected_until": time_view(status.protected_until_ms) if placed else None,
        "drain_at": time_view(status.drain_at_ms),
        "promised_start": time_view(status.reservation.promised_at_ms) if status.reservation else None,
        **forecast_view(status.forecast),
        "checkpoint_at": time_view(status.checkpoint_at_ms),
        "retry_at": time_view(status.retry_at_ms),
        "submitted_at": time_view(status.submitted_at_ms),
        "admitted_at": time_view(status.admitted_at_ms),
        "started_at": time_view(status.started_at_ms),
        "finished_at": time_view(status.finished_at_ms),
        "repairs": status.repairs,
        "loss": _loss_view(status.loss) if status.loss else None,
        "order": _order_view(status.provisioning) if status.provisioning else None,
        "idle_since": time_view(status.idle_since_ms),
        "idle_evict_at": time_view(status.idle_evict_at_ms),
        "in_state_since": time_view(workload_facts.in_state_since_ms(status)),
        "reason": workload_facts.reason(status) or None,
        "warnings": workload_facts.warnings(status),
    }


def where(view: View) -> str:
    nodes = list(dict.fromkeys(filter(None, view["nodes"])))
    rest = len(nodes) - _NODES_SHOWN
    return ", ".join(nodes[:_NODES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def caused(reason: View) -> str:
    """A wait or a stop, on one line."""
    return ": ".join(filter(None, (reason["cause"], reason["message"])))


def shown_state(workload: View) -> str:
    return "UNREACHABLE" if workload["unreachable_since"] else str(workload["state"])


def where_or_why(workload: View) -> str:
    if workload["unreachable_since"] or workload["finished_at"]:
        return workload["reason"] or ""
    why = workload["wait"] or (workload["stop"] if workload["state"] == "STOPPING" else None)
    warnings = " ".join(workload["warnings"])
    if why:
        return f"{caused(why)} {warnings}".rstrip()
    return ". ".join(filter(None, (where(workload), warnings)))


def fields(*names: str) -> Columns:
    return {name.upper(): itemgetter(name) for name in names}


def gpus_cell(milli_gpus: int) -> str:
    return shown_gpus(milli_gpus).replace(",", "")


GPUS_COLUMN: Columns = {"GPUS": lambda view: gpus_cell(view["milli_gpus"])}
_FREE_GPUS: Columns = {"FREE_GPUS": lambda view: gpus_cell(view["free_milli_gpus"])}
CLUSTER_COLUMN: Columns = {"CLUSTER": lambda view: view["cluster"] or ""}
FORECAST_COLUMNS: Columns = {
    "EXPECTED_START": lambda view: clock(view["expected_start"]),
    "LIKELY_BY": lambda view: (
        clock(view["likely_start_by"]) + (" (little history)" if view["forecast_basis"] == "LITTLE_HISTORY" else "")
    ),
}
WORKLOAD_COLUMNS: Columns = {
    **fields("namespace", "name"),
    # A workload that gave a route has no queue of its own.
    "QUEUE": lambda workload: workload["queue"] or workload["full_queue"],
    **CLUSTER_COLUMN,
    "STATE": shown_state,
    "PODS": lambda workload: workload["size"] or str(workload["pods"]),
    **GPUS_COLUMN,
    **fields("preemptions"),
    "FUNDING": lambda workload: (workload["funding"] or "").lower(),
    "PROTECTED_UNTIL": lambda workload: clock(workload["protected_until"]),
    "PROMISED_START": lambda workload: clock(workload["promised_start"]),
    **FORECAST_COLUMNS,
    "DETAIL": where_or_why,
}


def node_view(status: NodeStatus) -> View:
    node, health = status.node, status.health or NodeHealth()
    failures = [
        {"at": time_view(each.at_ms), "workload": each.workload, "rejected": each.rejected, "message": each.message}
        for each in health.failures
    ]
    return {
        "name": node.name,
        "cluster": status.cluster or None,
        "ready": not node.not_ready,
        "cordoned": node.cordoned,
        "drain": status.drain or None,
        "drain_at": time_view(status.drain_at_ms),
        "booking": status.booking or None,
        "conditions": node_facts.conditions(status),
        "drain_detail": node_facts.drain_phrase(status.drain, status.drain_at_ms) or None,
        "empty_at": time_view(status.empty_at_ms),
        "quarantine": health.quarantine or None,
        "quarantined_until": time_view(health.quarantined_until_ms),
        "closed_until": {who: time_view(at_ms) for who, at_ms in health.closed_until_ms.items()},
        "failures": failures,
        "gpus": whole_gpus(status.milli_gpus),
        "free_gpus": whole_gpus(status.free_milli_gpus),
        "milli_gpus": status.milli_gpus,
        "free_milli_gpus": status.free_milli_gpus,
        "allocatable": node.allocatable,
        "free": status.free,
        "labels": node.labels,
        "taints": [{"key": taint.key, "value": taint.value, "effect": taint.effect} for taint in node.taints],
    }


NODE_COLUMNS: Columns = {
    **fields("name"),
    **CLUSTER_COLUMN,
    "STATUS": lambda node: ",".join(node["conditions"]),
    "BLOCK": lambda node: block_and_subblock(node["labels"])[0],
    "SUBBLOCK": lambda node: block_and_subblock(node["labels"])[1],
    **GPUS_COLUMN,
    **_FREE_GPUS,
    "EMPTY_AT": lambda node: clock(node["empty_at"]),
    "DRAIN": lambda node: node["drain_detail"] or "",
    "FAILED_PODS": lambda node: str(len(node["failures"]) or ""),
}


def queue_view(status: QueueStatus) -> View:
    usage = {(each.flavor, each.resource): each for each in status.usage}
    quotas = [
        {
            "flavor": flavor.flavor,
            "resource": quota.resource,
            "nominal": quota.nominal,
            "borrowing_limit": quota.borrowing_limit,
            "lending_limit": quota.lending_limit,
            "used": usage.get((flavor.flavor, quota.resource), QuotaUsage()).used,
            "borrowed": usage.get((flavor.flavor, quota.resource), QuotaUsage()).borrowed,
            "worth_milli_gpus": usage.get((flavor.flavor, quota.resource), QuotaUsage()).worth_milli_gpus,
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
        "share": figure(status.share),
        "inactive": status.inactive or None,
    }


def _gpu_quota(queue: View, *parts: str) -> str:
    quotas = [quota for quota in queue["quotas"] if quota["worth_milli_gpus"]]
    totals = (sum(quota[part] * quota["worth_milli_gpus"] for quota in quotas) for part in parts)
    return "/".join(map(gpus_cell, totals)) if quotas else ""


QUEUE_COLUMNS: Columns = {
    **fields("name", "parent", "pending", "admitted"),
    "GPUS": lambda queue: _gpu_quota(queue, "used", "nominal"),
    "BORROWED": lambda queue: _gpu_quota(queue, "borrowed"),
    "SHARE": lambda queue: shown_figure(queue["share"]) if queue["quotas"] or queue["share"] != 0 else "",
    "STATUS": lambda queue: f"Inactive: {queue['inactive']}" if queue["inactive"] else "Active",
}


def usage_view(usage: Usage) -> View:
    return {
        "queue": usage.queue,
        "submitter": usage.submitter,
        "flavor": usage.flavor,
        "cluster": usage.cluster or None,
        "gpu_seconds": usage.gpu_ms / 1000,
        "unfunded_gpu_seconds": usage.unfunded_gpu_ms / 1000,
        "stranded_gpu_seconds": usage.stranded_gpu_ms / 1000,
        "measured_gpu_seconds": usage.measured_gpu_ms / 1000,
        "busy_gpu_seconds": usage.busy_gpu_ms / 1000,
    }


def _busy(usage: View) -> str:
    measured = usage["measured_gpu_seconds"]
    return f"{usage['busy_gpu_seconds'] / measured:.0%}" if measured else ""


USAGE_COLUMNS: Columns = {
    **fields("queue", "submitter", "flavor"),
    **CLUSTER_COLUMN,
    "GPU_HOURS": lambda usage: f"{usage['gpu_seconds'] / _SECONDS_PER_HOUR:.3f}",
    "STRANDED_GPU_HOURS": lambda usage: (
        f"{each / _SECONDS_PER_HOUR:.3f}" if (each := usage["stranded_gpu_seconds"]) else ""
    ),
    "BUSY": _busy,
}


def history_view(entry: HistoryEntry) -> View:
    return {
        "time": time_view(entry.at_ms),
        "subject": entry.subject,
        "uid": entry.uid,
        "attempt": entry.attempt,
        "event": entry.event,
        "cause": entry.cause,
        "message": entry.message,
        "full_queue": entry.queue,
        "cluster": entry.cluster or None,
        "nodes": [node for ranks in entry.ranks for node in ranks.nodes],
    }


HISTORY_COLUMNS: Columns = {
    **fields("time", "subject"),
    **CLUSTER_COLUMN,
    **fields("event", "cause"),
    "DETAIL": lambda entry: entry["message"] or where(entry),
}


def cluster_view(status: ClusterStatus) -> View:
    return {
        "name": status.name,
        "address": status.address or None,
        "state": "Lost" if status.lost else "Unreachable" if status.unreachable_since_ms else "Ready",
        "unreachable_since": time_view(status.unreachable_since_ms),
        "nodes": status.nodes,
        "gpus": status.gpus,
        "free_gpus": status.free_gpus,
        "milli_gpus": status.milli_gpus,
        "free_milli_gpus": status.free_milli_gpus,
        "pending": status.pending,
        "admitted": status.admitted,
        "problems": list(filter(None, (status.trouble, *status.complaints))),
    }


CLUSTER_COLUMNS: Columns = {
    **fields("name", "state", "nodes"),
    **GPUS_COLUMN,
    **_FREE_GPUS,
    **fields("pending", "admitted"),
    "DETAIL": lambda cluster: " ".join(cluster["problems"]),
}


_WIDE_COLUMNS: dict[str, Columns] = {
    "workloads": fields("submitter", "priority", "attempt", "uid")
    | {"SUBMITTED": lambda workload: clock(workload["submitted_at"])},
    "nodes": {
        "FREE_CPU": lambda node: shown(node["free"].get("cpu", 0), "cpu"),
        "FREE_MEMORY": lambda node: shown(node["free"].get("memory", 0), "memory"),
        "TAINTS": lambda node: ",".join(taint["key"] for taint in node["taints"]),
    },
    "queues": {"FLAVORS": lambda queue: ",".join(dict.fromkeys(quota["flavor"] for quota in queue["quotas"]))},
    "usage": {"UNFUNDED_GPU_HOURS": lambda usage: f"{usage['unfunded_gpu_seconds'] / _SECONDS_PER_HOUR:.3f}"},
    "clusters": {"ADDRESS": lambda cluster: cluster["address"] or ""},
    "history": fields("uid", "attempt", "full_queue"),
}


def widened(kind: str, columns: Columns) -> Columns:
    """The last column stays last, as it can be long."""
    *first, last = columns.items()
    return dict([*first, *_WIDE_COLUMNS.get(kind, {}).items(), last])
