"""Cuts a pod down to what the adapter keeps."""

import logging
import sys
from collections import Counter
from functools import lru_cache

import msgspec

from moorage.manifests import keys
from moorage.manifests.kubernetes_shapes import HARD
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.selectors import tolerations
from moorage.manifests.pods import ports_from, requests_from
from moorage.manifests.templates import node_affinity
from moorage.model import gke
from moorage.model.errors import MoorageError
from moorage.model.fleet import PodSet
from moorage.model.value import replace
from moorage_k8s.client.metadata import Json, number, time_ms
from moorage_k8s.core import label_names
from moorage_k8s.core.model.objects import NO_RULES, DeviceClaimRef, Labels, Phase, Pod, PodRules, RankAssignment
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.declared import key_by_marks
from moorage_k8s.kinds.pod_json import NULL, Metadata, PodJson, Spec, Status
from moorage_k8s.kinds.pod_rules import rules_from
from moorage_k8s.kinds.pod_status import failure_of, start_error_of

log = logging.getLogger(__name__)

_PHASES = {"Running": Phase.RUNNING, "Succeeded": Phase.SUCCEEDED, "Failed": Phase.FAILED}
UNSCHEDULABLE = "Unschedulable"
_NOTHING = PodSet()
_GATES = frozenset(label_names.GATES)
_encode = msgspec.json.Encoder().encode


def read_pod(item: PodJson) -> Pod:
    meta, spec, status = item.metadata, item.spec, item.status
    gates = [each.name for each in spec.scheduling_gates]
    ours = spec.scheduler_name == label_names.SCHEDULER
    from_kueue = label_names.KUEUE_MANAGED in meta.labels or label_names.KUEUE_POD_SET in meta.labels
    # Only kube-scheduler can allocate resource claims, and a pod that Kueue gated cannot be taken from it.
    needs_allocation = bool(spec.resource_claims) or label_names.NEEDS_ALLOCATION in meta.annotations
    may_delegate = needs_allocation or from_kueue
    behind_our_gates = may_delegate and bool(gates) and _GATES.issuperset(gates)
    pinned_to = meta.annotations.get(label_names.NODE, "") if may_delegate and not (gates or ours) else ""
    node, phase = spec.node_name or pinned_to, _PHASES.get(status.phase, Phase.PENDING)
    assignment = _rank_assignment(meta.annotations) if node else None
    exited = phase is Phase.SUCCEEDED or phase is Phase.FAILED
    bindable = behind_our_gates or (ours and not (gates or spec.resource_claims))
    managed = ours or from_kueue or assignment is not None or label_names.GATE in gates
    controller_key, index, by_parent = _controller_key(meta, managed)
    needs = _NOTHING if exited else _needs(_asked(spec, bound=bool(node) or not controller_key))
    if needs and not exited and status.container_statuses:
        needs = _while_resized(needs, spec, status)
    if needs is None:
        log.warning("The size of pod %s/%s cannot be read", meta.namespace, meta.name)
    ends = (each.state.terminated.finished_at for each in status.container_statuses) if exited else ()
    labels = () if exited else tuple(map(_shared, meta.labels.items()))
    return Pod(
        uid=meta.uid,
        namespace=sys.intern(meta.namespace),
        name=meta.name,
        controller_key=sys.intern(controller_key),
        index=index,
        by_parent=by_parent,
        needs=needs or _NOTHING,
        device_claims=_device_claims(item) if spec.resource_claims and not exited else (),
        passing_selectors=_passing_selectors(meta) if controller_key and not node else (),
        unschedulable=not node and any(each.reason == UNSCHEDULABLE for each in status.conditions),
        claims=() if exited else _claims(item),
        labels=labels,
        rules=NO_RULES if exited else _rules(item, labels, by_parent),
        node=sys.intern(node),
        assignment=assignment,
        phase=phase,
        bindable=bindable and needs is not None,
        delegated=not spec.node_name and bool(spec.resource_claims or behind_our_gates or pinned_to),
        adoptable=bool(spec.node_name)
        and not assignment
        and (from_kueue or (keys.MANAGED in meta.labels and not ours)),
        terminating=meta.deletion_timestamp is not None,
        killed_at_ms=time_ms(meta.deletion_timestamp),
        deletion_grace_ms=meta.deletion_grace_period_seconds * 1000,
        preempted=any(each.type == label_names.PREEMPTED and each.status == "True" for each in status.conditions),
        group_size=number(meta.annotations.get(keys.LWS_SIZE)) or 0,
        leave_at=meta.annotations.get(label_names.LEAVE_AT, ""),
        started_at_ms=time_ms(status.start_time),
        exited_at_ms=max(map(time_ms, ends), default=0),
        created_at_ms=time_ms(meta.creation_timestamp) if by_parent and not node else 0,
        nominated_node="" if node or ours else status.nominated_node_name,
        failure=failure_of(item, in_a_job=by_parent) if assignment and (status.start_time or exited) else None,
        start_error=start_error_of(status) if assignment and status.start_time and phase is Phase.PENDING else "",
    )


def _controller_key(meta: Metadata, ours: bool) -> tuple[str, int | None, bool]:
    if label_names.KUEUE_POD_SET in meta.labels and (
        key := key_by_marks(meta.namespace, meta.labels, meta.annotations)
    ):
        return key, None, True
    # It was admitted by itself, before its owner's kind was a gang.
    alone = meta.annotations.get(label_names.WORKLOAD) == meta.uid and label_names.GANG_OF_PARENT in meta.annotations
    for controller in () if alone else meta.owner_references:
        for kind in INTEGRATIONS.values() if controller.controller else ():
            if found := kind.controller_key_of(meta, controller):
                return *found, kind.can_suspend
    managed = meta.labels.get(keys.MANAGED)
    queued = managed == keys.BY_ITSELF or (not managed and any(key in meta.labels for key in keys.QUEUE_LABELS))
    # A pod that its Job has orphaned has no controller key. Its rank assignment still names its workload.
    orphan = label_names.RANK in meta.annotations and keys.JOB_NAME in meta.labels and not managed
    return meta.uid if ours and queued and not orphan else "", None, False


def _rank_assignment(annotations: dict[str, str]) -> RankAssignment | None:
    attempt, rank = number(annotations.get(label_names.ATTEMPT)), number(annotations.get(label_names.RANK))
    if attempt is None or rank is None or label_names.WORKLOAD not in annotations:
        return None
    pod_set = number(annotations.get(label_names.POD_SET)) or 0
    return RankAssignment(attempt, rank, pod_set, sys.intern(annotations[label_names.WORKLOAD]))


def _device_claims(item: PodJson) -> tuple[DeviceClaimRef, ...]:
    made = {each.name: each.resource_claim_name for each in item.status.resource_claim_statuses}
    return tuple(
        DeviceClaimRef(each.resource_claim_name or made.get(each.name, ""), each.resource_claim_template_name)
        for each in item.spec.resource_claims
    )


def _passing_selectors(meta: Metadata) -> tuple[str, ...]:
    added = meta.annotations.get(label_names.EDITED_FOR_ORDER)
    for_order = () if added is None else (*added.split(","), gke.REQUEST_LABEL)
    return (*for_order, *filter(None, map(meta.annotations.get, keys.EXCLUSIVE_KEYS)))


def _claims(item: PodJson) -> tuple[str, ...]:
    return tuple(
        each.persistent_volume_claim.claim_name if each.persistent_volume_claim else f"{item.metadata.name}-{each.name}"
        for each in item.spec.volumes
        if each.persistent_volume_claim or each.ephemeral
    )


def _without_exclusive_terms(meta: Metadata, affinity: msgspec.Raw) -> object:
    """JobSet and LeaderWorkerSet say exclusive topology in these, and placement has it as a topology request."""
    own = {(meta.annotations[name], label) for name, label in keys.EXCLUSIVE_KEYS.items() if name in meta.annotations}
    is_queued = keys.MANAGED in meta.labels or label_names.KUEUE_POD_SET in meta.labels
    if not (own and is_queued) or affinity is NULL:
        return affinity
    decoded: dict[str, Json] = msgspec.json.decode(affinity)
    for side in (decoded[name] for name in ("podAffinity", "podAntiAffinity") if name in decoded):
        side[HARD] = [each for each in side.get(HARD, ()) if (each.get("topologyKey"), _first_label(each)) not in own]
    return decoded


def _first_label(term: Json) -> str:
    requirements = (term.get("labelSelector") or {}).get("matchExpressions")
    return str(requirements[0].get("key")) if requirements else ""


def _rules(item: PodJson, labels: Labels, of_job: bool) -> PodRules:
    affinity, spread = item.spec.affinity, item.spec.topology_spread_constraints
    if spread is NULL and (affinity is NULL or b'"podA' not in bytes(affinity)):
        return NO_RULES
    asked = _encode(
        {"affinity": _without_exclusive_terms(item.metadata, affinity), "topologySpreadConstraints": spread}
    )
    # The labels that it does not name make no difference, and some of them differ between the pods of a gang.
    named = tuple(label for label in labels if _encode(label[0]) in asked)
    return _read_rules(asked, item.metadata.namespace, named, of_job)


@lru_cache(maxsize=1024)
def _read_rules(asked: bytes, namespace: str, labels: Labels, of_job: bool) -> PodRules:
    spec = Field(msgspec.json.decode(asked), steps=("spec",))
    try:
        return rules_from(spec, namespace, dict(labels), of_job=of_job, is_pod=True)
    except MoorageError as error:
        return PodRules(unsupported=(error.field,))


def _while_resized(needs: PodSet, spec: Spec, status: Status) -> PodSet:
    """A pod that is resized takes the larger of its two sizes until that is done, unless it cannot be done."""
    given = {each.name: each.resources for each in status.container_statuses if each.resources != NULL}
    containers = tuple(replace(each, resources=given.get(each.name, each.resources)) for each in spec.containers)
    actual = _needs(_asked(replace(spec, containers=containers), True)) if containers != spec.containers else None
    if actual and any((each.type, each.reason) == ("PodResizePending", "Infeasible") for each in status.conditions):
        return replace(needs, requests=actual.requests)
    return replace(needs, requests=dict(Counter(needs.requests) | Counter(actual.requests))) if actual else needs


def _asked(spec: Spec, bound: bool) -> bytes:
    fields = {
        "containers": spec.containers,
        "initContainers": spec.init_containers,
        "hostNetwork": spec.host_network,
        "resources": spec.resources,
        "overhead": spec.overhead,
    }
    if disks := [each for each in spec.volumes if each.is_inline_disk]:
        fields["volumes"] = disks
    if not bound:
        fields |= {"nodeSelector": spec.node_selector, "affinity": spec.affinity, "tolerations": spec.tolerations}
    return _encode(fields)


# Most pods are alike, so these two let them share one reading and one copy.
@lru_cache(maxsize=1024)
def _needs(asked: bytes) -> PodSet | None:
    spec = Field(msgspec.json.decode(asked))
    try:
        size = PodSet(requests=requests_from(spec), host_ports=ports_from(spec))
        where = spec["nodeSelector"].texts(), node_affinity(spec), tolerations(spec["tolerations"])
    except MoorageError:
        return None
    return PodSet("", 0, size.requests, *where, host_ports=size.host_ports)


@lru_cache(maxsize=4096)
def _shared(label: tuple[str, str]) -> tuple[str, str]:
    return sys.intern(label[0]), label[1]
