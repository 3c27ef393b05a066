"""The nodes that one workload keeps off, because its pods failed there."""

from collections.abc import Callable

from moorage.model.fleet import PodSet, Requirement, Selector
from moorage.model.matching import NODE_NAME_FIELD
from moorage.model.quantities import shown_names
from moorage.model.value import fingerprint, replace
from moorage.model.workload import FailedNode, Wait, WaitCause, Workload, WorkloadStatus
from moorage.store.transitions import changed
from moorage_admission.core.queue.flavors import FlavorOption

# Well within what a selector may list.
_MOST_EXCLUDED = 256


def avoided(status: WorkloadStatus) -> tuple[str, ...]:
    """Where it would rather not be."""
    return tuple([each.node for each in status.failed_nodes if each.avoid_until_ms])


def excluded(status: WorkloadStatus) -> tuple[str, ...]:
    """Where it must not be."""
    return tuple([each.node for each in status.failed_nodes if each.avoid_until_ms and not each.may_return])


def ended(workload: Workload, which: Callable[[FailedNode], bool]) -> Workload:
    """The workload, no longer keeping off those nodes."""
    entries = tuple(
        replace(each, avoid_until_ms=0, may_return=False) if which(each) else each
        for each in workload.status.failed_nodes
    )
    return changed(workload, failed_nodes=entries)


def _off(pod_set: PodSet, nodes: tuple[str, ...]) -> PodSet:
    elsewhere = Requirement(NODE_NAME_FIELD, "NotIn", nodes)
    terms = pod_set.node_affinity or (Selector(),)
    return replace(pod_set, node_affinity=tuple(Selector((*each.requirements, elsewhere)) for each in terms))


def without_nodes(option: FlavorOption, nodes: tuple[str, ...]) -> FlavorOption:
    """As a node affinity, the exclusion holds alike for a start, its victims and a reservation."""
    if option.order:
        return option
    nodes = nodes[-_MOST_EXCLUDED:]
    gang = replace(option.gang, pod_sets=tuple(_off(each, nodes) for each in option.gang.pod_sets))
    whole = option.whole and without_nodes(option.whole, nodes)
    tag = fingerprint(nodes)
    return replace(option, gang=gang, shape=option.shape + tag, family=option.family + tag, whole=whole)


def explained(wait: Wait, nodes: tuple[str, ...]) -> Wait:
    """Placement takes the exclusion for the pods' own wish, and does not know that it will end."""
    if not wait.refusal:
        return wait
    message = f"For now it keeps off {shown_names(nodes)}, where pods have failed."
    if wait.cause is WaitCause.NEVER_FITS:
        return Wait(WaitCause.BACKING_OFF, f"{message} The other nodes cannot run it.")
    return replace(wait, message=f"{wait.message} {message}")
