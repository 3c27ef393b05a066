"""Tells admission of the constraints that depend on other objects: other pods, their volumes, and a PodGroup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from moorage.manifests import keys
from moorage.manifests.pod_terms import PodTerm
from moorage.manifests.topology import within_one_domain
from moorage.model.fleet import ATTACHED_VOLUMES, HOSTNAME, Node, PodSet
from moorage.model.matching import AFFINITY_TOKEN, SIDE_A, SIDE_B, is_token_side, whole_token
from moorage.model.value import Resources, replace
from moorage.model.workload import WorkloadSpec
from moorage_k8s.core.model import attachments
from moorage_k8s.core.model.job_objects import POD_GROUP, Template, WorkloadOwner
from moorage_k8s.core.model.neighbours import token_for
from moorage_k8s.core.model.objects import NO_RULES, Labels, Pod
from moorage_k8s.core.model.related_objects import RelatedObjects, find
from moorage_k8s.core.reconcile.inputs import ReconcileInput

_ANTI_AFFINITY = "spec.affinity.podAntiAffinity between its own pod sets"
# Starts the path of a constraint that was added to a pod, and that its template does not have.
OF_ITS_PODS = "its pods' "
# Admission refuses a pod set or a node with over 1,024 ports. Past this many, only the check before a bind sees a term.
_MOST_TOKENS = 512
_NOTHING = WorkloadSpec()


def terms_of(inputs: ReconcileInput) -> set[PodTerm]:
    rules = {each.rules for each in inputs.owner.templates if each.rules is not NO_RULES} if inputs.owner else set()
    rules.update({id(pod.rules): pod.rules for pod in inputs.pods}.values())
    return {term for each in rules for term in each.terms}


def template_labels(kind: str, name: str, template: Template) -> Labels:
    return (*template.labels, (keys.JOB_NAME, name), (keys.LEGACY_JOB_NAME, name)) if kind == "Job" else template.labels


def _pods_by_set(inputs: ReconcileInput, owner: WorkloadOwner) -> dict[str, list[Pod]]:
    """Leaves out a Job's bound pods, whose rules are known from its template."""
    set_of = {key: group.pod_set for group in owner.replica_groups for key in group.controller_keys}
    found: dict[str, list[Pod]] = {}
    for pod in inputs.pods:
        if pod.controller_key in set_of and (pod.waiting or (pod.occupies and not pod.by_parent)):
            found.setdefault(set_of[pod.controller_key], []).append(pod)
    return found


def _learned(owner: WorkloadOwner, known: WorkloadSpec | None) -> WorkloadSpec:
    """A Job's pods are gone while it waits, so what they showed is kept from the spec that admission has."""
    return known if known and any(obj.suspend_state for obj in owner.objects) else _NOTHING


def _attachments_of(pod_set: PodSet) -> Resources:
    return {name: amount for name, amount in pod_set.requests.items() if name.startswith(ATTACHED_VOLUMES)}


def _tokens(
    related: RelatedObjects, spec: WorkloadSpec, template: Template, pods: Sequence[Pod], earlier: Iterable[str]
) -> dict[PodTerm, str]:
    """By term: side a if the pods have the term, side b if it selects them, and the whole token if both."""
    neighbours, labels = related.neighbours, {pod.labels for pod in pods}
    if template.sizes is not None:
        labels.add(template_labels(spec.kind, spec.name, template))
    has = {*template.rules.terms, *(term for pod in pods for term in pod.rules.terms)}
    selected = set().union(*(neighbours.terms_selecting(spec.namespace, each) for each in labels))
    for token in earlier:
        if term := neighbours.by_token.get(whole_token(token)):
            has.update(() if token.endswith(SIDE_B) else (term,))
            selected.update(() if token.endswith(SIDE_A) else (term,))
    return {term: token_for(term, term in has, term in selected) for term in has | selected if not term.soft}


def _kept_apart_within(pod_sets: Sequence[PodSet], tokens: list[dict[PodTerm, str]]) -> bool:
    """Settles the terms by which one pod set of a gang repels another. False if placement cannot honour one."""
    possible = True
    for term in {term for each in tokens for term in each} if len(tokens) > 1 else ():
        held = [(pod_set, own) for pod_set, own in zip(pod_sets, tokens, strict=True) if term in own]
        kinds = {own[term] for _, own in held}
        if len(held) == 1 or (len(kinds) == 1 and is_token_side(*kinds)):
            continue
        possible &= term.key == HOSTNAME
        if {term.token + SIDE_A, term.token + SIDE_B} <= kinds:
            # A side that has a single pod, such as a leader, loses nothing by taking the whole token.
            pods_on = Counter[str]()
            for pod_set, own in held:
                pods_on[own[term]] += pod_set.count
            smaller = min(term.token + SIDE_A, term.token + SIDE_B, key=pods_on.__getitem__)
            possible &= pods_on[smaller] == 1
            for _, own in held:
                own[term] = term.token if own[term] == smaller else own[term]
    return possible


def _with_tokens(pod_set: PodSet, tokens: Iterable[str]) -> PodSet:
    others = (port for port in pod_set.host_ports if not port.startswith(AFFINITY_TOKEN))
    return replace(pod_set, host_ports=(*others, *sorted(tokens)[:_MOST_TOKENS]))


def with_anti_affinity(
    inputs: ReconcileInput, owner: WorkloadOwner, spec: WorkloadSpec, known: WorkloadSpec | None, *, running: bool
) -> WorkloadSpec:
    """Adds a token for each anti-affinity term that concerns a pod set. A running workload changes in nothing else."""
    learned = _learned(owner, known)
    unsupported = [path for path in learned.unsupported if path.startswith(OF_ITS_PODS)]
    earlier = {each.name: each for each in learned.pod_sets}
    if not (
        inputs.related.neighbours.by_token
        or unsupported
        or any(each.host_ports for each in spec.pod_sets)
        or any(each.one_per for each in earlier.values())
        or any(pod.rules is not NO_RULES for pod in inputs.pods)
    ):
        return spec
    assert owner.spec
    templates = {each.name: template for each, template in zip(owner.spec.pod_sets, owner.templates, strict=True)}
    pods_of, pod_sets, tokens = _pods_by_set(inputs, owner), [], []
    for pod_set in spec.pod_sets:
        pods, before = pods_of.get(pod_set.name, ()), earlier.get(pod_set.name, PodSet())
        tokens.append(_tokens(inputs.related, spec, templates.get(pod_set.name, Template()), pods, before.host_ports))
        unsupported += (OF_ITS_PODS + path for pod in pods for path in pod.rules.unsupported if not spec.unsupported)
        apart = [*before.one_per, *(key for pod in pods for key in pod.rules.one_per)]
        apart += sorted(term.key for term, token in tokens[-1].items() if token == term.token)
        one_per = tuple(dict.fromkeys((*pod_set.one_per, *apart)))
        pod_sets.append(pod_set if running or pod_set.count == 1 else replace(pod_set, one_per=one_per))
    if not _kept_apart_within(pod_sets, tokens):
        unsupported.append(_ANTI_AFFINITY)
    return replace(
        spec,
        pod_sets=tuple(_with_tokens(each, own.values()) for each, own in zip(pod_sets, tokens, strict=True)),
        unsupported=spec.unsupported if running else tuple(dict.fromkeys((*spec.unsupported, *unsupported))),
    )


def _claims_by_pod(template: Template, count: int, pods: Sequence[Pod]) -> Iterator[tuple[str, ...]]:
    """Two copies of a template's claims are enough to show that they are shared."""
    waiting = [pod.claims for pod in pods if pod.waiting and pod.claims]
    yield from waiting
    if template.claims:
        yield from [template.claims] * max(0, min(count, 2) - len(waiting))


def with_volume_limits(
    inputs: ReconcileInput, owner: WorkloadOwner, spec: WorkloadSpec, known: WorkloadSpec | None
) -> WorkloadSpec:
    """Asks for each pod's attachments as a resource, and waits for a ReadWriteOncePod claim that is in use."""
    earlier = _learned(owner, known).pod_sets if inputs.related.limited_drivers else ()
    attached = {each.name: _attachments_of(each) for each in earlier}
    if not (attached or any(each.claims for each in owner.templates) or any(pod.claims for pod in inputs.pods)):
        return spec
    related, pods_of, pod_sets = inputs.related, _pods_by_set(inputs, owner), []
    users = Counter[str]()
    for pod_set, template in zip(spec.pod_sets, owner.templates, strict=True):
        requests = pod_set.requests | attached.get(pod_set.name, {})
        for claims in _claims_by_pod(template, pod_set.count, pods_of.get(pod_set.name, ())):
            users.update(set(claims))
            for resource, amount in attachments.needed_by(related, spec.namespace, claims).items():
                requests[resource] = max(amount, requests.get(resource, 0))
        pod_sets.append(replace(pod_set, requests=requests))
    spec, own = replace(spec, pod_sets=tuple(pod_sets)), {pod.uid for pod in inputs.pods}
    for name, pods in users.items():
        path = f'the ReadWriteOncePod of its volume claim "{name}"'
        if pods > 1 and attachments.is_for_one_pod(related, spec.namespace, name):
            return replace(spec, unsupported=(*spec.unsupported, f"{path}, which several of its pods use"))
        if user := attachments.sole_user(related, spec.namespace, name, own):
            # `awaits` keeps it out of the queue, and `unsupported` ends an attempt that lost the race for the claim.
            why = f'Its volume claim "{name}" is ReadWriteOncePod, and pod {user.name} uses it.'
            return replace(spec, awaits=spec.awaits or why, unsupported=(*spec.unsupported, path))
    return spec


def with_pod_group(related: RelatedObjects, owner: WorkloadOwner, spec: WorkloadSpec) -> WorkloadSpec:
    member = next((obj.membership for obj in owner.objects if obj.membership and obj.membership.declared_in), None)
    group = member and find(related.pod_groups.get(member.declared_in, {}), member.group.namespace, member.group.name)
    if not group:
        return spec
    unsupported = ["its PodGroup's spec.parentCompositePodGroupName"] if group.nested else []
    if group.levels:
        asked = [within_one_domain(each.topology, group.levels) for each in spec.pod_sets]
        several = len(asked) > 1
        fitting = [replace(each, group=POD_GROUP * several) for each in asked if each and not (several and each.slices)]
        # A pod beyond the group's least size is a workload by itself, and nothing would keep it with the others.
        if spec.kind == POD_GROUP and len(fitting) == len(asked):
            pairs = zip(spec.pod_sets, fitting, strict=True)
            spec = replace(spec, pod_sets=tuple(replace(each, topology=topology) for each, topology in pairs))
        else:
            unsupported.append("its PodGroup's spec.schedulingConstraints.topology")
    never_preempts = spec.never_preempts or group.never_preempts
    return replace(spec, never_preempts=never_preempts, unsupported=(*spec.unsupported, *unsupported))


def with_neighbours(node: Node, related: RelatedObjects, counted: Mapping[str, PodSet]) -> Node:
    """Adds a node's attach limits, and the tokens and attachments there that admission does not count.

    `counted` has the pod set that admission counts for each pod on the node, by its uid.
    """

    def is_counted(pod: Pod, token: str) -> bool:
        held = counted[pod.uid].host_ports if pod.uid in counted else ()
        return token in held or whole_token(token) in held

    if related.neighbours.by_token and (tokens := sorted(related.neighbours.tokens_on(node, is_counted))):
        node = replace(node, unmanaged_ports=(*node.unmanaged_ports, *tokens[:_MOST_TOKENS]))
    if related.limited_drivers and (limits := attachments.limits_of(related, node.name)):
        attached = attachments.attached_to(related, node.name)
        for pod_set in counted.values() if attached else ():
            attached -= Counter(_attachments_of(pod_set))
        node = replace(node, allocatable=node.allocatable | limits, unmanaged=node.unmanaged | attached)
    return node
