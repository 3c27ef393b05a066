"""Trees of budgets, and work that runs through them by itself."""

from collections import Counter

from moorage.model.config import Budget, Queue, Terms
from moorage.model.workload import Funding
from tests.support.builders import job, nodes
from tests.support.lab import START_MS, Lab

HOUR = 3_600


def fleet(notice_s=0, min_runtime_s=8 * HOUR, **fields):
    return Queue("Queue/lab", terms=Terms(min_runtime_ms=min_runtime_s * 1000, notice_ms=notice_s * 1000), **fields)


def budgeted(name, weight=0, percent=0, parent="lab"):
    return Queue(f"Queue/{name}", f"Queue/{parent}", budget=Budget(percent, weight) if weight or percent else None)


def lab_of(node_count, *queues, **terms):
    return Lab(nodes(node_count), fleet(**terms), *(queues or (budgeted("a", 1), budgeted("b", 1))))


def work(name, size="1x8", queue=None, source="", **fields):
    """In the queue that its name starts with. It stops as soon as it is told to."""
    return job(name, size, f"Queue/{queue or name[0]}", source=source, **fields)


def funding(lab, uid):
    return lab.status(uid).funding.name


def seconds(at_ms):
    return (at_ms - START_MS) / 1000


def gpu_hours(lab, funded_only=False):
    hours = Counter()
    for each in lab.stored.intervals.values():
        if not funded_only or each.funding is not Funding.UNFUNDED:
            hours[each.queue.removeprefix("Queue/")] += (
                each.milli_gpus / 1000 * ((each.end_at_ms or lab.now_ms) - each.start_at_ms) / 3.6e6
            )
    return hours


def share_of(lab, *queues):
    hours = gpu_hours(lab)
    return sum(hours[queue] for queue in queues) / hours.total()
