"""Words what is so of a node, once for the command line, the console and the history."""

from moorage.model.accelerators import shown_gpus
from moorage.model.admission import NodeHealth, NodeStatus
from moorage.model.calendar import CalendarEntry, CalendarKind
from moorage.model.quantities import counted
from moorage.model.utc import shown_utc

_ENTRY_WORDS = {
    CalendarKind.PROMISE: "reserved for the promised start of ",
    CalendarKind.HOLD: "reserved for ",
    CalendarKind.BOOKING: "booked as ",
}
_CLOSED_BY_A_COMMAND = "drained"


def conditions(status: NodeStatus) -> list[str]:
    """In one word each."""
    marks = {
        "Cordoned": status.node.cordoned,
        "Quarantined": status.health and status.health.quarantine,
        "Booked": status.booking,
    }
    return ["NotReady" if status.node.not_ready else "Ready", *(word for word, applies in marks.items() if applies)]


def drain_phrase(why: str, closes_at_ms: int) -> str:
    """It follows "is". `closes_at_ms` is 0 once the node takes no work."""
    if not closes_at_ms:
        return why
    if why.startswith(_CLOSED_BY_A_COMMAND):
        return f"to be {why} at {shown_utc(closes_at_ms)}"
    return f"{why}, and is to be drained at {shown_utc(closes_at_ms)}"


def period(start_at_ms: int, end_at_ms: int) -> str:
    start = f"from {shown_utc(start_at_ms)}" if start_at_ms else "from now"
    return f"{start} until {shown_utc(end_at_ms)}" if end_at_ms else start


def calendar_entry(entry: CalendarEntry) -> str:
    return f"{_ENTRY_WORDS.get(entry.kind, '')}{entry.name}, {period(entry.start_at_ms, entry.end_at_ms)}"


def _emptying(status: NodeStatus) -> str:
    if not status.empty_at_ms:
        return "It is not known when it will be empty, as evictions are paused or pods have outstayed their stop."
    if status.workloads or status.drain_at_ms:
        return f"It will be empty of workloads by {shown_utc(status.empty_at_ms)}."
    return "It is empty of workloads."


def _drain(status: NodeStatus) -> list[str]:
    if not status.drain:
        return []
    return [f"It is {drain_phrase(status.drain, status.drain_at_ms)}.", _emptying(status)]


def _quarantine(name: str, health: NodeHealth) -> list[str]:
    if not health.quarantine:
        return []
    until = f"It is in quarantine until {shown_utc(health.quarantined_until_ms)}."
    return [f"{until} {health.quarantine}", f"Once it is mended, run `moorage unquarantine {name}`."]


def _unmanaged(status: NodeStatus) -> list[str]:
    if not status.unmanaged_milli_gpus:
        return []
    held = f"Pods that Moorage does not manage hold {shown_gpus(status.unmanaged_milli_gpus)} of its GPUs."
    return [f"{held} The drain does not remove them." if status.drain else held]


def facts(status: NodeStatus) -> dict[str, list[str]]:
    """Sentences by their subject, for the subjects on which there is something to say."""
    node, health = status.node, status.health or NodeHealth()
    by_subject = {
        "Not ready": ["It is not ready, and takes no new pods."] if node.not_ready else [],
        "Cordon": ["It is cordoned, and takes no new pods."] if node.cordoned else [],
        "Drain": _drain(status),
        "Booking": [f'Its idle GPUs are kept for the booking "{status.booking}".'] if status.booking else [],
        "Quarantine": _quarantine(node.name, health),
        "Closed to": [f"{who}, until {shown_utc(at_ms)}" for who, at_ms in health.closed_until_ms.items()],
        "Failures": [f"{shown_utc(each.at_ms)} {each.workload}: {each.message}" for each in health.failures],
        "Other pods": _unmanaged(status),
    }
    return {subject: sentences for subject, sentences in by_subject.items() if sentences}


def unlisted(status: NodeStatus, listed: int) -> str:
    """A hub lists only the work that came through it."""
    if not status.cluster or status.workloads <= listed:
        return ""
    own = counted(status.workloads - listed, "workload")
    return f"It has {own} submitted directly to {status.cluster}, which only that cluster lists."
