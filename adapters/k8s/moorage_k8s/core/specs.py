"""What admission is told that a workload asks for."""

from collections import Counter
from collections.abc import Iterable

from moorage.manifests.pods import pod_requests
from moorage.model.fleet import PodSet
from moorage.model.value import replace
from moorage.model.workload import StopCause, WorkloadSpec, WorkloadState
from moorage_k8s.core import disruptions, volumes
from moorage_k8s.core.affinity import both
from moorage_k8s.core.finding import found
from moorage_k8s.core.inheriting import adoption
from moorage_k8s.core.parts import Owner, Template
from moorage_k8s.core.running import is_as_admitted
from moorage_k8s.core.situation import Situation
from moorage_k8s.core.surroundings import Surroundings, find

SOURCE = "kubernetes"
UNREADABLE = "spec"
_BEING_ADOPTED = "It runs already, and is being adopted."


def spec_to_send(now: Situation, misfit: bool = False) -> WorkloadSpec | None:
    """None for work that admission may have forgotten, so that admission never takes it for new."""
    owner, workload, status = now.owner, now.workload, now.status
    known = (status.next_spec or workload.spec) if workload else None
    if status.state.finished:
        # Admission keeps a workload that it ended until it hears that the owner is gone.
        return known if now.awaits_deletion and not now.gone else None
    if owner is None or owner.deleted or owner.outcome:
        return known
    if owner.cancelled or (not known and any(part.seat for part in owner.parts) and not found(now)):
        return None
    if not (owner.spec and owner.spec.pod_sets):
        # An object that has become invalid keeps the run that it has, and gets no new one.
        unsupported = known.unsupported if known and status.state.holds_nodes else (UNREADABLE,)
        return known and replace(known, held=owner.paused, unsupported=unsupported)
    spec = replace(
        owner.spec,
        held=owner.spec.held or owner.paused,
        source=SOURCE,
        awaits=_BEING_ADOPTED if adoption(now) else owner.spec.awaits,
        disruption_budgets={key: len(uids) for key, uids in disruptions.covered(now.around, now.pods).items()},
    )
    running = WorkloadState.ADMITTED <= status.state <= WorkloadState.STOPPING
    if workload and known and running and not misfit and is_as_admitted(owner, workload):
        # A volume that has been bound since, or a default that has changed, is no reason to start again.
        return replace(spec, pod_sets=known.pod_sets, unsupported=known.unsupported)
    return _real_spec(now, owner, spec, known)


def _real_spec(now: Situation, owner: Owner, spec: WorkloadSpec, known: WorkloadSpec | None) -> WorkloadSpec:
    """Adds what the cluster gives pods beyond their template, as far as it can be foreseen or has been seen."""
    status, pod_sets, obstacles = now.status, [], [spec.awaits]
    learned = {each.name: each for each in known.pod_sets} if known else {}
    just_learned = status.stop is not None and status.stop.cause is StopCause.CHANGED
    for pod_set, template in zip(spec.pod_sets, owner.templates, strict=True):
        homes = {home for squad in owner.squads if squad.pod_set == pod_set.name for home in squad.homes}
        waiting = [pod for pod in now.pods if pod.home in homes and pod.waiting]
        real = _foreseen(now.around, spec.namespace, pod_set, template)
        if template.runtime_class and not find(now.around.runtime_classes, "", template.runtime_class):
            obstacles.append(f'Its RuntimeClass "{template.runtime_class}" does not exist.')
        if template.sizes is not None and (before := learned.get(pod_set.name)):
            # A Job's pods are gone while it waits, so what they showed is kept here.
            real = _at_least(
                real, before if just_learned else PodSet(requests=before.requests, host_ports=before.host_ports)
            )
        for needs in {id(pod.needs): pod.needs for pod in waiting}.values():
            real = _at_least(real, needs)
        for name in dict.fromkeys((*template.claims, *(name for pod in waiting for name in pod.claims))):
            if isinstance(reach := volumes.reach(now.around, spec.namespace, name), str):
                obstacles.append(reach)
            else:
                real = replace(real, node_affinity=both(real.node_affinity, reach))
        pod_sets.append(real)
    return replace(spec, pod_sets=tuple(pod_sets), awaits=next(filter(None, obstacles), ""))


def _largest(sizes: Iterable[dict[str, int]]) -> dict[str, int]:
    largest: Counter[str] = Counter()
    for each in sizes:
        largest |= Counter(each)
    return dict(largest)


def _foreseen(around: Surroundings, namespace: str, pod_set: PodSet, template: Template) -> PodSet:
    if template.sizes is not None and (ranges := around.default_requests.get(namespace)):
        pod_set = replace(pod_set, requests=pod_requests(template.sizes, _largest(ranges.values())))
    runtime = find(around.runtime_classes, "", template.runtime_class)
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
