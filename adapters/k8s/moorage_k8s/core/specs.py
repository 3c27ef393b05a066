"""What admission is told that a workload asks for."""

from moorage.model.fleet import PodSet
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.core.objects import Pod
from moorage_k8s.core.steps import Situation

SOURCE = "kubernetes"
UNREADABLE = "spec"


def spec_to_send(now: Situation) -> WorkloadSpec | None:
    """None for work that admission may have forgotten, so that admission never takes it for new."""
    owner, known = now.owner, _last_sent(now)
    if now.status.state.finished:
        # Admission keeps a workload that it ended until it hears that the owner is gone.
        return known if now.awaits_deletion and not now.gone else None
    if owner is None or owner.deleted or owner.outcome:
        return known
    if owner.cancelled:
        return None
    if owner.spec:
        pod_sets = tuple(_real_size(now, index, each) for index, each in enumerate(owner.spec.pod_sets))
        return replace(owner.spec, pod_sets=pod_sets, held=owner.spec.held or owner.paused, source=SOURCE)
    if known is None:
        return None
    # An object that has become invalid keeps the run that it has, and gets no new one.
    unsupported = known.unsupported if now.status.state.holds_nodes else (UNREADABLE,)
    return replace(known, held=owner.paused, unsupported=unsupported)


def _last_sent(now: Situation) -> WorkloadSpec | None:
    return (now.status.next_spec or now.workload.spec) if now.workload else None


def _real_size(now: Situation, index: int, template: PodSet) -> PodSet:
    """Adds what the cluster gives pods beyond their template: defaults, overhead and injected containers."""
    known = spec.pod_sets[index : index + 1] if (spec := _last_sent(now)) else ()
    waiting = [pod for pod in now.pods if not pod.node and pod.member.pod_set == index]
    requests, ports = dict(template.requests), dict.fromkeys(template.host_ports)
    sizes: list[PodSet | Pod] = [*known, *waiting]
    for seen in sizes:
        if seen.requests != requests:
            requests |= {name: size for name, size in seen.requests.items() if size > requests.get(name, 0)}
        ports |= dict.fromkeys(seen.host_ports)
    return replace(template, requests=requests, host_ports=tuple(ports))
