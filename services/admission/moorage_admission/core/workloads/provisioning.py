"""Orders nodes for a workload that has quota in a provisioned flavor, and follows the order to its end."""

import re
from hashlib import blake2b

from moorage.model import gke
from moorage.model.config import Provisioner
from moorage.model.validation import MAX_ENTRIES, at_most
from moorage.model.value import fingerprint, replace
from moorage.model.workload import ProvisioningOrder, Setback, StopCause, Wait, WaitCause, Workload, WorkloadState
from moorage.store.quota import could_ever_hold
from moorage.store.transitions import changed
from moorage_admission.core.cluster.allocations import flavored
from moorage_admission.core.state.state import State
from moorage_admission.core.workloads import lifecycle

_RETRY_LIMIT, _BACKOFF_BASE_MS, _BACKOFF_MAX_MS = 3, 60_000, 1_800_000


def _order_name(workload: Workload, number: int) -> str:
    spec = workload.spec
    stem = re.sub(r"[^a-z0-9]+", "-", spec.name.lower())[:39].strip("-") or "order"
    digest = blake2b(fingerprint((spec.uid, workload.status.submitted_at_ms)), digest_size=6).hexdigest()
    return f"{stem}-{digest}-{number}"


def _ordered(workload: Workload, wanted: ProvisioningOrder, now_ms: int) -> ProvisioningOrder:
    provisioner = wanted.provisioner
    provisioner = replace(provisioner, parameters=provisioner.parameters | workload.spec.provisioning_parameters)
    if provisioner.class_name == gke.QUEUED_PROVISIONING:
        own_nodes = {gke.REQUEST_LABEL: gke.REQUEST_DETAIL}
        provisioner = replace(provisioner, node_labels_from=own_nodes | provisioner.node_labels_from)
    return replace(
        wanted,
        name=_order_name(workload, workload.status.orders + 1),
        provisioner=provisioner,
        ordered_at_ms=now_ms,
        # An ordinary autoscaler gives no answer, and some of its nodes may be there already.
        provisioned_at_ms=now_ms if provisioner.is_autoscaler else 0,
    )


def order(state: State, workload: Workload, wanted: ProvisioningOrder, leaving: tuple[str, ...]) -> None:
    """The workload has its flavors already. Its victims, if any, leave while the nodes are made."""
    status, made = workload.status, _ordered(workload, wanted, state.now_ms)
    tolerated = (gke.QUEUED_TOLERATION,) if made.provisioner.class_name == gke.QUEUED_PROVISIONING else ()
    assignments = tuple(
        replace(
            each,
            nodes=("",) * pod_set.count,
            vacant=tuple(range(pod_set.count)),
            tolerations=tuple(dict.fromkeys(each.tolerations + tolerated)),
        )
        for pod_set, each in zip(workload.spec.pod_sets, status.assignments, strict=True)
    )
    workload = changed(workload, assignments=assignments, provisioning=made, orders=status.orders + 1)
    lifecycle.claim(state, workload, Wait(WaitCause.PROVISIONING, _waiting_for(made), workloads=leaving))


def _waiting_for(made: ProvisioningOrder) -> str:
    how = "by the autoscaler" if made.provisioner.is_autoscaler else f"under the order {made.name}"
    return f"It has quota, and waits for nodes of {' and '.join(made.flavors)} to be made {how}."


def still_waits(state: State, workload: Workload, why: str) -> None:
    status, made = workload.status, workload.status.provisioning
    if made and status.wait and status.state is WorkloadState.CLAIMED and not made.provisioned_at_ms:
        state.put(changed(workload, wait=replace(status.wait, message=f"{_waiting_for(made)} {why}".strip())))


def provisioned(state: State, workload: Workload, labels: dict[str, str]) -> None:
    status, made = workload.status, workload.status.provisioning
    assert made
    if status.state is not WorkloadState.CLAIMED or made.provisioned_at_ms:
        return
    assignments = list(status.assignments)
    for index in made.pod_sets:
        selector = flavored(workload.spec.pod_sets[index], assignments[index]).node_selector
        at_most(len(selector | labels), MAX_ENTRIES, "node_labels", "entries, with those that its pods select,")
        if key := next((key for key, value in labels.items() if selector.get(key, value) != value), None):
            fail(state, workload, f"The new nodes have {key}={labels[key]}, and its pods select {selector[key]}.")
            return
        assignments[index] = replace(assignments[index], node_labels=assignments[index].node_labels | labels)
    message = f"The order {made.name} is provisioned. It starts when nodes with room for all its pods have joined."
    state.log(workload, "PROVISIONED", message=message)
    made = replace(made, provisioned_at_ms=state.now_ms)
    wait = replace(status.wait or Wait(WaitCause.PROVISIONING), message=message)
    state.put(changed(workload, assignments=tuple(assignments), provisioning=made, wait=wait))


def _worse(state: State, before: Setback, provisioner: Provisioner) -> Setback:
    base_ms = _BACKOFF_BASE_MS if provisioner.backoff_base_ms is None else provisioner.backoff_base_ms
    most_ms = _BACKOFF_MAX_MS if provisioner.backoff_max_ms is None else provisioner.backoff_max_ms
    limit = _RETRY_LIMIT if provisioner.retry_limit is None else provisioner.retry_limit
    pause_ms = min(base_ms << min(before.failures, 40), most_ms)
    # A pool that is at its largest size has room again once other work ends.
    exhausted = before.failures >= limit and not provisioner.is_autoscaler
    return Setback(before.flavor, before.failures + 1, state.now_ms + pause_ms, exhausted)


def fail(state: State, workload: Workload, why: str) -> None:
    """The nodes will not come, or have been taken back."""
    status, made = workload.status, workload.status.provisioning
    assert made
    if status.state is not WorkloadState.CLAIMED:
        message = f"The nodes of the order {made.name} were taken back. {why}".strip()
        lifecycle.stop(state, workload, StopCause.NODE_LOST, message)
        return
    setbacks = {each.flavor: each for each in status.setbacks}
    for flavor in made.flavors:
        setbacks[flavor] = _worse(state, setbacks.get(flavor, Setback(flavor)), made.provisioner)
    workload = changed(workload, setbacks=tuple(setbacks.values()))
    message = f"The order {made.name} failed. {why}".strip()
    spent = {flavor for flavor, each in setbacks.items() if each.exhausted}
    options = state.classifier.options(workload.spec)
    orders = (each.order for _, quota_queue, each in options if could_ever_hold(quota_queue, each.demand))
    if spent.intersection(made.flavors) and all(each and spent.intersection(each.flavors) for each in orders):
        failures = sum(each.failures for each in setbacks.values())
        held_for = f"It has no flavor left to try, after {failures} failed {'order' if failures == 1 else 'orders'}."
        workload = changed(workload, held=True, held_for=f"{held_for} {message}")
    lifecycle.stop(state, workload, StopCause.NOT_PROVISIONED, message)


def end_backoffs(state: State, workload: Workload) -> None:
    setbacks = (replace(s, retry_at_ms=0) if s.retry_at_ms <= state.now_ms else s for s in workload.status.setbacks)
    state.put(changed(workload, setbacks=tuple(setbacks)))
