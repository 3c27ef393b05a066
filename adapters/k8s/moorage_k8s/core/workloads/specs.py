"""What admission is told that a workload asks for."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from operator import or_

from moorage.manifests.pods import pod_requests
from moorage.model.fleet import PodSet, Toleration
from moorage.model.sizes import resizes_in_place, step_of
from moorage.model.value import replace
from moorage.model.workload import KUBERNETES, StopCause, WorkloadSpec, WorkloadState
from moorage_k8s.core import label_names
from moorage_k8s.core.model import devices, disruptions, volumes
from moorage_k8s.core.model.affinity import both
from moorage_k8s.core.model.job_objects import (
    LEADER_WORKER_SET,
    Template,
    WorkloadOwner,
    controller_keys_of,
    is_as_admitted,
)
from moorage_k8s.core.model.objects import Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, find
from moorage_k8s.core.reconcile import rollouts, unreachable
from moorage_k8s.core.reconcile.adoption import plan_adoption
from moorage_k8s.core.reconcile.found_attempts import found_attempt
from moorage_k8s.core.reconcile.inputs import ReconcileInput
from moorage_k8s.core.workloads import constraints, resource_quotas

SOURCE = KUBERNETES
UNREADABLE = "spec"
_BEING_ADOPTED = "It runs already, and is being adopted."


def spec_to_send(inputs: ReconcileInput, spec_mismatch: bool = False) -> WorkloadSpec | None:
    """None for work that admission may have forgotten, so that admission never takes it for a new workload."""
    owner, workload, status = inputs.owner, inputs.workload, inputs.status
    known = (status.next_spec or workload.spec) if workload else None
    if status.state.finished:
        # Admission keeps a workload that it ended until it hears that the owner is gone.
        return known if inputs.awaits_deletion and not inputs.gone else None
    if owner is None or owner.deleted or owner.outcome:
        return known
    if owner.cancelled or (not known and any(obj.assignment for obj in owner.objects) and not found_attempt(inputs)):
        return None
    if not (owner.spec and owner.spec.pod_sets):
        # An object that has become invalid keeps the run that it has, and gets no new one.
        unsupported = known.unsupported if known and status.state.holds_nodes else (UNREADABLE,)
        scaled_to_zero = bool(known and resizes_in_place(known) and [each.size for each in owner.replica_groups] == [0])
        return known and replace(known, held=owner.paused or scaled_to_zero, unsupported=unsupported)
    spec = replace(
        owner.spec,
        held=owner.spec.held or owner.paused,
        source=SOURCE,
        awaits=_BEING_ADOPTED if plan_adoption(inputs) else owner.spec.awaits or unreachable.obstacle(inputs, owner),
        disruption_budgets={key: len(uids) for key, uids in disruptions.covered(inputs.related, inputs.pods).items()},
    )
    running = WorkloadState.ADMITTED <= status.state <= WorkloadState.STOPPING
    may_differ = spec_mismatch or rollouts.is_between_leaders(inputs)
    if workload and known and running and not may_differ and is_as_admitted(owner, workload):
        # A volume that has been bound since, or a default that has changed, is no reason to start again.
        in_place = resizes_in_place(spec) and resizes_in_place(workload.spec)
        spec = replace(
            spec,
            pod_sets=_with_admitted_shapes(inputs, owner, spec, workload.spec) if in_place else known.pod_sets,
            injected=known.injected,
            unsupported=known.unsupported,
            resizable=spec.resizable if in_place else known.resizable,
            partial_admission=known.partial_admission,
        )
        spec = constraints.with_anti_affinity(inputs, owner, spec, known, running=True)
    else:
        spec = constraints.with_volume_limits(inputs, owner, _effective_spec(inputs, owner, spec, known), known)
        spec = constraints.with_pod_group(inputs.related, owner, spec)
        spec = constraints.with_anti_affinity(inputs, owner, spec, known, running=False)
    if resizes_in_place(spec) and not found_attempt(inputs):
        spec = replace(spec, pod_sets=tuple(_for_work_left(inputs, owner, each) for each in spec.pod_sets))
    if spec.namespace not in inputs.related.resource_quotas:
        return spec
    # A gang is bound only once its pods exist.
    created = running and any(pod.assigned_in(status.attempt) for pod in inputs.pods)
    return replace(spec, namespace_quotas=resource_quotas.uses(inputs.related, owner, spec, created))


def _with_admitted_shapes(
    inputs: ReconcileInput, owner: WorkloadOwner, spec: WorkloadSpec, admitted: WorkloadSpec
) -> tuple[PodSet, ...]:
    """The counts that its owner asks for now, with the pods as they were admitted."""
    shapes = {each.name: each for each in admitted.pod_sets}
    if any(each.name not in shapes for each in spec.pod_sets):
        new = constraints.with_volume_limits(inputs, owner, _effective_spec(inputs, owner, spec, admitted), admitted)
        shapes = {each.name: each for each in new.pod_sets} | shapes
    return tuple(replace(shapes[each.name], count=each.count, min_count=each.min_count) for each in spec.pod_sets)


def _for_work_left(inputs: ReconcileInput, owner: WorkloadOwner, pod_set: PodSet) -> PodSet:
    """It wishes for no more pods than it has tasks left, or it would be given back the ranks that have finished."""
    demands = [each.demand.at_once for each in owner.groups_of(pod_set.name)]
    keys = controller_keys_of(owner.groups_of(pod_set.name))
    created = sum(not pod.exited and pod.controller_key in keys for pod in inputs.pods)
    left = created if None in demands else sum(filter(None, demands))
    is_limited = owner.spec and owner.spec.namespace in inputs.related.resource_quotas
    if is_limited and None not in demands and inputs.status.state is WorkloadState.RUNNING:
        # Its namespace's quota may refuse the other pods.
        left = min(left, max(created, pod_set.min_count))
    step = step_of(pod_set)
    count = min(pod_set.count, max(step, -(-left // step) * step))
    return replace(pod_set, count=count, min_count=min(pod_set.min_count, count))


def _effective_spec(
    inputs: ReconcileInput, owner: WorkloadOwner, spec: WorkloadSpec, known: WorkloadSpec | None
) -> WorkloadSpec:
    """Adds what the cluster gives pods beyond their template, as far as it can be foreseen or has been seen."""
    status, pod_sets, injected, obstacles = inputs.status, [], [], [spec.awaits]
    known_devices, uncounted = inputs.related.devices, []
    # A LeaderWorkerSet's waiting pods are always there to be read, and may be of an earlier template.
    learned = {each.name: each for each in known.injected} if known and spec.kind != LEADER_WORKER_SET else {}
    just_learned = status.stop is not None and status.stop.cause is StopCause.CHANGED
    for pod_set, template in zip(spec.pod_sets, owner.templates, strict=True):
        controller_keys = controller_keys_of(owner.groups_of(pod_set.name))
        waiting = [pod for pod in inputs.pods if pod.controller_key in controller_keys and pod.waiting]
        predicted = _with_cluster_defaults(inputs.related, spec.namespace, pod_set, template)
        predicted, of_template = devices.with_claims(known_devices, spec.namespace, predicted, template.device_claims)
        uncounted += [of_template, *(pod.uncounted for pod in waiting if not pod.by_parent)]
        if template.runtime_class and not find(inputs.related.runtime_classes, "", template.runtime_class):
            obstacles.append(f'Its RuntimeClass "{template.runtime_class}" does not exist.')
        real = predicted = _with_volume_affinity(inputs.related, spec.namespace, predicted, template.claims, obstacles)
        if before := learned.get(pod_set.name):
            # A Job's pods are gone while it waits, so what they showed is kept.
            added = before if just_learned else PodSet(requests=before.requests, host_ports=before.host_ports)
            real = _at_least(real, replace(added, requests=dict(Counter(real.requests) + Counter(added.requests))))
        for pod in {id(pod.needs): pod for pod in waiting}.values():
            real = _at_least(real, _without_passing_selectors(pod))
        own_claims = (name for pod in waiting for name in pod.claims if name not in template.claims)
        real = _with_volume_affinity(inputs.related, spec.namespace, real, own_claims, obstacles)
        pod_sets.append(real)
        if template.sizes is not None and real != predicted:
            injected.append(_injected_into(real, predicted))
    obstacles += (each.why for each in uncounted if each and not each.for_good)
    return replace(
        spec,
        pod_sets=devices.within_one_clique(known_devices, tuple(pod_sets)),
        injected=tuple(injected),
        awaits=next(filter(None, obstacles), ""),
        unsupported=(*spec.unsupported, *dict.fromkeys(each.why for each in uncounted if each and each.for_good)),
    )


def _without_passing_selectors(pod: Pod) -> PodSet:
    if not pod.passing_selectors:
        return pod.needs
    own = {key: value for key, value in pod.needs.node_selector.items() if key not in pod.passing_selectors}
    return replace(pod.needs, node_selector=own)


def _with_volume_affinity(
    related: RelatedObjects, namespace: str, pod_set: PodSet, claims: Iterable[str], obstacles: list[str]
) -> PodSet:
    """Keeps the pods to the nodes that reach these volume claims. Adds to `obstacles` where none does yet."""
    for name in dict.fromkeys(claims):
        if isinstance(reach := volumes.reach(related, namespace, name), str):
            obstacles.append(reach)
        else:
            pod_set = replace(pod_set, node_affinity=both(pod_set.node_affinity, reach))
    return pod_set


def _injected_into(real: PodSet, predicted: PodSet) -> PodSet:
    """What was added to the pods, kept apart from their template so that an edit of the template still counts."""
    return PodSet(
        name=real.name,
        requests=dict(Counter(real.requests) - Counter(predicted.requests)),
        host_ports=tuple(port for port in real.host_ports if port not in predicted.host_ports),
        node_selector=dict(real.node_selector.items() - predicted.node_selector.items()),
        node_affinity=real.node_affinity if real.node_affinity != predicted.node_affinity else (),
    )


def _with_device_tolerations(pod_set: PodSet) -> PodSet:
    """As the API server's ExtendedResourceToleration plugin adds them."""
    extended = (name for name in pod_set.requests if "/" in name and "kubernetes.io/" not in name)
    added = (Toleration(name, "Exists", effect="NoSchedule") for name in extended)
    return replace(pod_set, tolerations=tuple(dict.fromkeys((*pod_set.tolerations, *added))))


def _with_cluster_defaults(related: RelatedObjects, namespace: str, pod_set: PodSet, template: Template) -> PodSet:
    if template.sizes is not None and (ranges := related.default_requests.get(namespace)):
        largest = reduce(or_, map(Counter, ranges.values()), Counter[str]())
        pod_set = replace(pod_set, requests=pod_requests(template.sizes, dict(largest)))
    if template.sizes is not None and label_names.DEVICE_TOLERATIONS in related.cluster_labels:
        pod_set = _with_device_tolerations(pod_set)
    runtime = find(related.runtime_classes, "", template.runtime_class)
    if runtime is None:
        return pod_set
    # A template that has an overhead has that of its class.
    overhead = {} if template.sizes and template.sizes.get("overhead") else runtime.overhead
    return replace(
        pod_set,
        requests=dict(Counter(pod_set.requests) + Counter(overhead)),
        node_selector=runtime.node_selector | pod_set.node_selector,
        tolerations=tuple(dict.fromkeys(pod_set.tolerations + runtime.tolerations)),
    )


def _at_least(pod_set: PodSet, seen: PodSet) -> PodSet:
    more = {name: size for name, size in seen.requests.items() if size > pod_set.requests.get(name, 0)}
    return replace(
        pod_set,
        requests=pod_set.requests | more,
        host_ports=tuple(dict.fromkeys(pod_set.host_ports + seen.host_ports)),
        node_selector=pod_set.node_selector | seen.node_selector,
        node_affinity=both(pod_set.node_affinity, seen.node_affinity),
    )
