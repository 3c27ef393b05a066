"""The last check before a bind: whether pods that have come since admission, or their volumes, forbid it."""

from collections.abc import Sequence

from moorage.model.fleet import Node, PodSet
from moorage.model.workload import Workload
from moorage_k8s.core.model import attachments
from moorage_k8s.core.model.objects import NO_RULES, Pod
from moorage_k8s.core.model.related_objects import RelatedObjects
from moorage_k8s.core.reconcile.actions import Binding


def _claim_in_use(related: RelatedObjects, pod: Pod) -> str:
    return next((name for name in pod.claims if attachments.sole_user(related, pod.namespace, name, (pod.uid,))), "")


def conflict(related: RelatedObjects, pod: Pod, node: Node) -> str:
    """Why the pod cannot be bound to this node now, if anything forbids it."""
    if other := related.neighbours.conflicting_pod(pod, node):
        return f"anti-affinity keeps pod {pod.name} off {node.name}, near pod {other.namespace}/{other.name}."
    if not pod.claims:
        return ""
    if resource := attachments.exceeded_by(related, node.name, (pod,)):
        return f"node {node.name} has reached its limit of {resource}."
    claim = _claim_in_use(related, pod)
    return claim and f'the volume claim "{claim}" is ReadWriteOncePod, and another pod uses it.'


def _has_other_rules(related: RelatedObjects, pod: Pod, admitted: PodSet) -> bool:
    """Whether the pod has a rule about its own gang, or one that cannot be honoured, which its template lacks."""
    if pod.rules.unsupported:
        return True
    labels = dict(pod.labels)
    own = (t.key for t in pod.rules.terms if not t.soft and related.neighbours.selects(t, pod.namespace, labels))
    return admitted.count > 1 and not {*pod.rules.one_per, *own}.issubset(admitted.one_per)


def _attaches_uncounted(related: RelatedObjects, workload: Workload, bindings: Sequence[Binding]) -> bool:
    """Whether the pods would pass a node's limit with volumes that their admission did not count."""
    by_node: dict[str, list[Binding]] = {}
    for each in bindings:
        by_node.setdefault(each.node, []).append(each)
    for node, here in by_node.items():
        if resource := attachments.exceeded_by(related, node, [each.pod for each in here]):
            for each in here:
                needed = attachments.needed_by(related, each.pod.namespace, each.pod.claims).get(resource, 0)
                if needed > workload.spec.pod_sets[each.assignment.pod_set].requests.get(resource, 0):
                    return True
    return False


def needs_new_admission(related: RelatedObjects, workload: Workload, bindings: Sequence[Binding]) -> bool:
    """Whether the pods cannot be bound as they were admitted, on these nodes or any others."""
    pod_sets, with_claims = workload.spec.pod_sets, [each for each in bindings if each.pod.claims]
    with_rules = (each for each in bindings if each.pod.rules is not NO_RULES)
    if any(_has_other_rules(related, each.pod, pod_sets[each.assignment.pod_set]) for each in with_rules):
        return True
    exclusive = [
        name
        for each in with_claims
        for name in set(each.pod.claims)
        if attachments.is_for_one_pod(related, each.pod.namespace, name)
    ]
    return (
        len(set(exclusive)) < len(exclusive)
        or any(_claim_in_use(related, each.pod) for each in with_claims)
        or _attaches_uncounted(related, workload, with_claims)
    )


def why_to_move(related: RelatedObjects, pod: Pod, node: Node, admitted: PodSet) -> str:
    """A conflict that another node would end. Any other is left for `needs_new_admission` to find."""
    if not (why := conflict(related, pod, node)):
        return ""
    attached = attachments.needed_by(related, pod.namespace, pod.claims)
    uncounted = any(amount > admitted.requests.get(resource, 0) for resource, amount in attached.items())
    if uncounted and attachments.exceeded_by(related, node.name, (pod,)):
        return ""
    return "" if _has_other_rules(related, pod, admitted) or _claim_in_use(related, pod) else why
