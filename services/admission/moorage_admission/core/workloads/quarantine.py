"""Decides when pods' failures are their node's fault, and closes such a node to new pods for a while.

A rejection is the node's own doing. A crash is more often the workload's, so where crashes may be one submitter's
fault, the node is closed to that submitter alone. The limit on the quarantined part of the fleet bounds
the harm of any mistake.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from moorage.model.admission import NodeFailure, NodeHealth
from moorage.model.calendar import BOOKING_LABEL
from moorage.model.quantities import shown_duration
from moorage.model.value import replace
from moorage.model.workload import FailedNode, Workload, WorkloadSpec, WorkloadState
from moorage.store import history
from moorage.store.store import title
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import nodes_of
from moorage_admission.core.state import node_changes
from moorage_admission.core.state.node_health import FAILURE_WINDOW_MS, are_one_submitters, submitter_of
from moorage_admission.core.state.state import State

QUARANTINED, UNQUARANTINED = "QUARANTINED", "UNQUARANTINED"
_PODS_TO_QUARANTINE, _WORKLOADS_TO_QUARANTINE = 3, 2
# The first quarantine's length doubles with each later one, until work succeeds on the node.
_FIRST_MS, _LONGEST_MS = 30 * 60_000, 24 * 3_600_000
_CLOSURE_MS = 10 * 60_000
_ONE_NODE_IN = 10
_KEPT_FAILURES = 10
_MESSAGE_CHARACTERS = 300
# How many of the newest running workloads, and of the last finished ones, are searched for work like a failed one.
_COMPARED_WORKLOADS = 1_000


def most_quarantined(state: State) -> int:
    nodes = len(state.fleet.nodes)
    return max(1, nodes // _ONE_NODE_IN) if nodes > 1 else 0


def _like_work(state: State, spec: WorkloadSpec) -> Iterator[Workload]:
    newest = (reversed(state.fleet.allocations), reversed(state.forgettable))
    for uid in chain.from_iterable(islice(each, _COMPARED_WORKLOADS) for each in newest):
        other = state.workloads.get(uid)
        if other and submitter_of(other.spec) == submitter_of(spec) and other.spec.pod_sets == spec.pod_sets:
            yield other


def _like_work_is_fine_elsewhere(state: State, failed: WorkloadSpec) -> bool:
    """Tells a broken node from a broken sweep, and from a person who tries the same broken program again and again."""
    crash_sites, fine = state.health.nodes_with_crashes_of(submitter_of(failed)), set[str]()
    for other in _like_work(state, failed):
        status = other.status
        recent = status.finished_at_ms > state.now_ms - FAILURE_WINDOW_MS
        if status.state is WorkloadState.RUNNING or (status.state is WorkloadState.SUCCEEDED and recent):
            fine |= nodes_of(other)
    return len(fine - crash_sites) >= len(crash_sites)


def _disinterested(state: State, name: str, failures: Sequence[NodeFailure]) -> list[NodeFailure]:
    """Leaves out the crashes of those with other work on the node, whom a quarantine would shield from preemptors."""
    failed = {each.uid for each in failures}
    allocations_on = filter(None, map(state.workloads.get, state.fleet.allocations_on.get(name, set()) - failed))
    running = [
        each.spec for each in allocations_on if each.status.state is WorkloadState.RUNNING and each.status.milli_gpus
    ]
    submitters, namespaces = set(map(submitter_of, running)), {each.namespace for each in running}
    return [
        each
        for each in failures
        if each.rejected or not (each.submitter in submitters or each.workload.partition("/")[0] in namespaces)
    ]


def _are_enough(failures: Iterable[NodeFailure]) -> bool:
    uids = [each.uid for each in failures]
    return len(uids) >= _PODS_TO_QUARANTINE and len(set(uids)) >= _WORKLOADS_TO_QUARANTINE


def _length_ms(record: NodeHealth) -> int:
    return min(_FIRST_MS << min(record.quarantines, 16), _LONGEST_MS)


def _would_end_a_promise(state: State, name: str, record: NodeHealth) -> bool:
    """A promise stands through a quarantine for one submitter's crashes, if that is over before it needs the node."""
    promises = (each for each in state.reservations.holding_nodes.values() if each.promised and name in each.node_set)
    until_ms = state.health.records[name].quarantined_until_ms or state.now_ms + _length_ms(record)
    return any(each.terms.evict_at_ms < until_ms or not are_one_submitters(record.failures) for each in promises)


def _would_take_from_a_booking(state: State, name: str, record: NodeHealth) -> bool:
    """Unless the crashes are of the booking's own work, which is better off on another node."""
    until_ms = state.health.records[name].quarantined_until_ms or state.now_ms + _length_ms(record)
    crashed = filter(None, (state.workloads.get(each.uid) for each in record.failures))
    own = {each.spec.labels.get(BOOKING_LABEL) for each in crashed}
    return any(each.config.start_at_ms < until_ms and each.name not in own for each in state.bookings.on([name]))


def _is_at_fault(state: State, name: str, record: NodeHealth) -> bool:
    rejections = [each for each in record.failures if each.rejected]
    if _are_enough(rejections) or (rejections and record.quarantines):
        return True
    failures = _disinterested(state, name, record.failures)
    if not _are_enough(failures):
        return False
    if not are_one_submitters(failures):
        return True
    if _would_end_a_promise(state, name, record) or _would_take_from_a_booking(state, name, record):
        # No one submitter may bring that about.
        return False
    last = state.workloads.get(failures[-1].uid)
    return last is not None and _like_work_is_fine_elsewhere(state, last.spec)


def _set_avoidance(state: State, name: str, uids: Iterable[str], until_ms: int) -> None:
    for workload in filter(None, map(state.workloads.get, sorted(set(uids)))):
        entries = {each.node: each for each in workload.status.failed_nodes}
        if not workload.status.state.finished and (until_ms or name in entries):
            entries[name] = replace(entries.get(name, FailedNode(name)), avoid_until_ms=until_ms, may_return=False)
            state.put(changed(workload, failed_nodes=tuple(entries.values())))


def _begin(state: State, name: str, record: NodeHealth) -> None:
    """Its pods run on, but a rank there that needs a new pod goes to another node."""
    length_ms = _length_ms(record)
    failures, until_ms = record.failures, state.now_ms + length_ms
    uids = tuple(dict.fromkeys(each.uid for each in failures))
    count = f"{len(failures)} pods of {len(uids)} workloads failed on it" if len(uids) > 1 else "It failed again"
    why = f"{count}. The last was of {failures[-1].workload}: {failures[-1].message}"
    node_changes.set_health(state, name, NodeHealth(failures, until_ms, record.quarantines + 1, why))
    message = f"It takes no new pods for {shown_duration(length_ms)}. {why}"
    state.journal.history.append(history.about_node(state.now_ms, name, QUARANTINED, message, uids))
    _set_avoidance(state, name, state.fleet.allocations_on.get(name, ()), until_ms)


def _end(state: State, name: str, record: NodeHealth, message: str) -> None:
    """`record` is what the node is left with."""
    before = state.health.records[name]
    node_changes.set_health(state, name, record)
    state.journal.history.append(history.about_node(state.now_ms, name, UNQUARANTINED, message))
    _set_avoidance(state, name, (*state.fleet.allocations_on.get(name, ()), *(each.uid for each in before.failures)), 0)


def _reconsider(state: State, name: str, failures: tuple[NodeFailure, ...]) -> None:
    """Some evidence against a node has turned out to be the workloads' own fault."""
    before = state.health.records[name]
    cleared = NodeHealth(failures, quarantines=before.quarantines - 1)
    if before.quarantined_until_ms and not _is_at_fault(state, name, cleared):
        _end(state, name, cleared, "The work that failed on it has failed on other nodes too.")
    else:
        node_changes.set_health(state, name, replace(before, failures=failures))


def _close_to(state: State, name: str, submitter: str) -> None:
    record = state.health.records[name]
    crashes = [each for each in record.failures if each.submitter == submitter and not each.rejected]
    closed = state.health.closed_to(submitter)
    if _are_enough(crashes) and name not in closed and len(closed) < most_quarantined(state):
        until_ms = record.closed_until_ms | {submitter: state.now_ms + _CLOSURE_MS}
        node_changes.set_health(state, name, replace(record, closed_until_ms=until_ms))
        message = (
            f"It takes no new work of {submitter} for {shown_duration(_CLOSURE_MS)}, as that keeps crashing on it."
        )
        state.journal.history.append(history.about_node(state.now_ms, name, "AVOIDED", message))


def count_failure(state: State, name: str, workload: Workload, rejected: bool, at_ms: int, message: str) -> None:
    if name not in state.fleet.nodes or at_ms <= state.now_ms - FAILURE_WINDOW_MS:
        return
    submitter, before = submitter_of(workload.spec), state.health.records.get(name, NodeHealth())
    failure = NodeFailure(workload.spec.uid, title(workload), submitter, at_ms, rejected, message[:_MESSAGE_CHARACTERS])
    earlier_sites = set(state.health.nodes_with_crashes_of(submitter))
    record = replace(before, failures=(*before.failures, failure)[-_KEPT_FAILURES:])
    node_changes.set_health(state, name, record)
    event = "POD_REJECTED" if rejected else "POD_FAILED"
    told = f"{failure.workload}: {failure.message}"
    state.journal.history.append(history.about_node(state.now_ms, name, event, told, (failure.uid,)))
    for other in () if rejected or name in earlier_sites else sorted(earlier_sites & state.health.quarantined):
        _reconsider(state, other, state.health.records[other].failures)
    if record.quarantined_until_ms:
        return
    has_room = len(state.health.quarantined) < most_quarantined(state)
    if has_room and _is_at_fault(state, name, record):
        _begin(state, name, record)
    else:
        _close_to(state, name, submitter)


def discount_crashes(state: State, uid: str, names: Iterable[str]) -> None:
    """A workload that crashes on several nodes says nothing about any of them."""
    for name in names:
        if record := state.health.records.get(name):
            others = tuple(each for each in record.failures if each.rejected or each.uid != uid)
            if others != record.failures:
                _reconsider(state, name, others)


def count_success(state: State, workload: Workload) -> None:
    """Clears the nodes of a workload that has succeeded, as far as it has put them to the test."""
    for name in sorted(nodes_of(workload) & state.health.records.keys()):
        record = state.health.records[name]
        has_gpus = state.fleet.accelerators.milli_gpus(state.fleet.nodes[name].allocatable) > 0
        if record.quarantined_until_ms or (has_gpus and not workload.status.milli_gpus):
            continue
        # That it ran well does not show that the node still admits pods.
        since = tuple(
            each for each in record.failures if each.rejected and each.at_ms >= workload.status.admitted_at_ms
        )
        node_changes.set_health(state, name, NodeHealth(since, quarantines=record.quarantines if since else 0))


def lift(state: State, name: str, by: str) -> None:
    """An operator vouches for the node."""
    if name in state.health.records:
        _end(state, name, NodeHealth(), history.done("taken out of quarantine", by))


def review_due(state: State) -> None:
    """A node whose quarantine is over is on probation: one more rejection begins a longer one."""
    while due := state.health.reviews.pop(state.now_ms):
        name, record = due[0], state.health.records[due[0]]
        if record.quarantined_until_ms:
            _end(state, name, NodeHealth(quarantines=record.quarantines), "Its quarantine is over.")
        else:
            recent = tuple(each for each in record.failures if each.at_ms > state.now_ms - FAILURE_WINDOW_MS)
            closed = {who: until_ms for who, until_ms in record.closed_until_ms.items() if until_ms > state.now_ms}
            node_changes.set_health(state, name, replace(record, failures=recent, closed_until_ms=closed))
