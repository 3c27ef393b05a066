"""Puts the parts of a workload together."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import reduce
from hashlib import blake2b

from moorage.manifests.pod_groups import sharing_domains
from moorage.model.fleet import PodSet
from moorage.model.value import fingerprint, replace
from moorage.model.workload import Workload, WorkloadSpec
from moorage_k8s.core.model.job_objects import POD_GROUP, Demand, Group, Outcome, Owner, Part, Squad, Template
from moorage_k8s.core.reconcile.owner_events import invalid


def with_children(part: Part, children: Iterable[Part]) -> Part:
    """Each child takes over the squad that its parent keeps for it."""
    live = {(each.pod_set, each.first): child for child in children if not child.deleted for each in child.squads}
    if not live or not part.switch:
        return part

    def staffed(squad: Squad) -> Squad:
        child = live.get((squad.pod_set, squad.first // squad.size))
        if not child or not child.switch:
            return squad
        demand = Demand() if child.outcome and child.outcome.succeeded else child.squads[0].demand
        return replace(squad, demand=demand, homes={child.key: None}, gradual=squad.gradual and child.switch.suspended)

    at_rest = part.switch.at_rest and all(each.ended or (each.switch and each.switch.at_rest) for each in live.values())
    return replace(part, squads=tuple(map(staffed, part.squads)), switch=replace(part.switch, at_rest=at_rest))


def alone(part: Part) -> Owner:
    return Owner((part,), part.spec, None, part.templates, part.squads, part.outcome, part.deleted)


def label_of(part: Part) -> str:
    """Starts the names of an object's pod sets in a group. It differs for a new object of the same name."""
    return f"{part.subject.kind}/{part.subject.name}.{part.subject.uid[:8]}/"


def _ended(members: Sequence[Part], size: int) -> Owner:
    outcomes = [part.outcome for part in members if part.outcome]
    failure = next((each for each in outcomes if not each.succeeded), None)
    if not outcomes:
        return Owner(tuple(members), deleted=True)
    successes = sum(each.succeeded for each in outcomes)
    succeeded = successes >= size if size else not failure
    message = "" if succeeded else failure.message if failure else f"Only {successes} of its {size} pods succeeded."
    outcome = Outcome(succeeded, message, max(each.at_ms for each in outcomes))
    return Owner(tuple(members), outcome=outcome, deleted=all(part.deleted for part in members))


def _joint_spec(uid: str, group: Group, specs: Sequence[WorkloadSpec]) -> WorkloadSpec:
    """The first member to say something speaks for all, and any one can hold them all back."""
    ranked = next((each for each in specs if each.priority_class), specs[0])
    min_runtimes = [each.min_runtime_ms for each in specs if each.min_runtime_ms is not None]
    classes = dict.fromkeys(name for each in specs for name in (each.priority_class, *each.pod_priority_classes))
    return WorkloadSpec(
        uid=uid,
        name=group.name,
        namespace=group.namespace,
        kind=group.kind,
        queue=next((each.queue for each in specs if each.queue), ""),
        route=next((each.route for each in specs if each.route), ""),
        priority_class=ranked.priority_class,
        priority=ranked.priority,
        pod_priority_classes=tuple(name for name in classes if name not in ("", ranked.priority_class)),
        never_preempts=any(each.never_preempts for each in specs),
        submitter=specs[0].submitter,
        created_at_ms=min(each.created_at_ms for each in specs),
        held=any(each.held for each in specs),
        unsupported=tuple(dict.fromkeys(path for each in specs for path in each.unsupported)),
        labels={key: value for each in reversed(specs) for key, value in each.labels.items()},
        max_exec_ms=min((each.max_exec_ms for each in specs if each.max_exec_ms), default=0),
        min_runtime_ms=max(min_runtimes, default=None),
        checkpoint_interval_ms=max(each.checkpoint_interval_ms for each in specs),
        grace_ms=max(each.grace_ms for each in specs),
        once=any(each.once for each in specs),
        awaits=next((each.awaits for each in specs if each.awaits), ""),
    )


def _discord(live: Sequence[Part], specs: Sequence[WorkloadSpec]) -> str:
    if len(specs) < len(live):
        culprit = next(part.subject for part in live if not part.spec)
        return f"{culprit.kind} {culprit.name} of its group is invalid."
    if len(queues := {each.queue or each.route for each in specs} - {""}) > 1:
        return f"The members of its group name different queues: {', '.join(sorted(queues))}. Use one."
    if len(sizes := {part.membership.size for part in live if part.membership} - {0}) > 1:
        return f"The members of its group declare different sizes: {', '.join(map(str, sorted(sizes)))}. Use one."
    return ""


def _of_objects(owner: Owner, spec: WorkloadSpec, live: Sequence[Part]) -> Owner:
    pod_sets = [
        replace(each, name=label_of(part) + each.name) for part in live if part.spec for each in part.spec.pod_sets
    ]
    squads = (replace(each, pod_set=label_of(part) + each.pod_set) for part in live for each in part.squads)
    templates = tuple(each for part in live for each in part.templates)
    return replace(owner, spec=replace(spec, pod_sets=tuple(pod_sets)), templates=templates, squads=tuple(squads))


def _role(pod_set: PodSet) -> str:
    """Equal for pods that can take each other's place. Tolerations are left out, as Moorage adds to them."""
    hard_rules = replace(pod_set, tolerations=(), preferences=())
    return f"pods-{blake2b(fingerprint(hard_rules), digest_size=4).hexdigest()}"


def _common(one: PodSet, other: PodSet) -> PodSet:
    same = one.tolerations == other.tolerations
    return one if same else replace(one, tolerations=tuple(t for t in one.tolerations if t in other.tolerations))


def _index(part: Part) -> int | None:
    return part.membership.index if part.membership else None


def _pod_squad(pod_set: PodSet, pods: Sequence[Part], members: Sequence[Part], done: list[int]) -> Squad:
    """A pod's rank is its index, less the lower indexes that other pod sets have."""
    own = {part.key for part in pods}
    others = sorted({i for part in members if part.key not in own and (i := _index(part)) is not None})
    homes = {part.key: None if (i := _index(part)) is None else i - bisect_left(others, i) for part in pods}
    demand = Demand(pod_set.count - len(done), done=tuple((rank, rank) for rank in done))
    return Squad(pod_set.name, 0, pod_set.count, demand, homes)


def _shapes(roles: dict[str, list[Part]]) -> list[PodSet]:
    shapes = (reduce(_common, (p.spec.pod_sets[0] for p in pods if p.spec)) for pods in roles.values())
    return [replace(each, name=name, count=len(roles[name])) for name, each in zip(roles, shapes, strict=True)]


def _as_seated(members: Sequence[Part], attempt: int, roles: dict[str, list[Part]]) -> tuple[PodSet, ...]:
    """The pod sets that an attempt's pods were bound in, with room for those that have no seat yet.

    There are none if one of those pod sets has left no pod.
    """
    by_number: dict[int, dict[int, PodSet]] = {}
    for part in members:
        if part.seat and part.seat.attempt == attempt and part.spec:
            by_number.setdefault(part.seat.pod_set, {})[part.seat.rank] = part.spec.pod_sets[0]
    if not by_number or sorted(by_number) != list(range(len(by_number))):
        return ()
    pod_sets, others = [], dict(roles)
    for _, ranks in sorted(by_number.items()):
        name = _role(shape := reduce(_common, ranks.values()))
        pod_sets.append(replace(shape, name=name, count=max(max(ranks) + 1, len(ranks) + len(others.pop(name, ())))))
    return tuple(sharing_domains(pod_sets + _shapes(others)))


def _of_pods(owner: Owner, spec: WorkloadSpec, live: Sequence[Part], known: Workload | None) -> Owner:
    """Once a pod is bound, the pod sets stay as they were admitted, and new pods can only fill their gaps."""
    status = known.status if known else None
    attempt = status.attempt if status and status.state.holds_nodes else -1
    roles: dict[str, list[Part]] = {}
    names: dict[int, str] = {}
    for part in sorted((each for each in live if not each.seat), key=lambda each: _index(each) or 0):
        assert part.spec
        shape = part.spec.pod_sets[0]
        roles.setdefault(names.get(id(shape)) or names.setdefault(id(shape), _role(shape)), []).append(part)
    latest = max((part.seat.attempt for part in live if part.seat), default=0)
    # Admission does not know the attempt that runs, as after a restore or an adoption.
    found = _as_seated(owner.parts, latest, roles) if latest > (status.attempt if status else 0) else ()
    attempt = latest if found else attempt
    seated = [(part, part.seat) for part in owner.parts if part.seat and part.seat.attempt == attempt]
    if found:
        pod_sets = found
    elif known and (seated or not roles):
        pod_sets = known.spec.pod_sets
    else:
        pod_sets = tuple(sharing_domains(_shapes(roles)))
    squads = []
    for number, pod_set in enumerate(pod_sets):
        here = [(part, seat) for part, seat in seated if seat.pod_set == number]
        done = sorted({seat.rank for part, seat in here if part.outcome and part.outcome.succeeded})
        squads.append(_pod_squad(pod_set, roles.get(pod_set.name, []) + [p for p, _ in here], owner.parts, done))
    templates = (Template(),) * len(pod_sets)
    return replace(owner, spec=replace(spec, pod_sets=pod_sets), templates=templates, squads=tuple(squads))


def together(uid: str, group: Group, members: Sequence[Part], size: int, known: Workload | None) -> Owner:
    """`members` are oldest first. A size of 0 is one that nobody has declared yet."""
    of_pods = group.kind == POD_GROUP
    live = [part for part in members if not part.ended]
    if not live:
        # An adopted group is without the pods that had finished by then.
        admitted = known.spec.pods if known and known.status.attempt else size
        return _ended(members, min(size, admitted) if of_pods else 0)
    owner, specs = Owner(tuple(members)), [part.spec for part in live if part.spec]
    if discord := _discord(live, specs):
        return replace(owner, notice=invalid(discord))
    spec = _joint_spec(uid, group, specs)
    present = len(live) + sum(bool(part.outcome and part.outcome.succeeded) for part in members)
    # Objects that have run together need not all be there to run again, as some may be done and deleted.
    if not size:
        what = f'The PodGroup "{group.name}" does not exist.' if of_pods else "No member declares the group's size."
        spec = replace(spec, awaits=what)
    elif present < size and (of_pods or not (known and known.status.attempt)):
        spec = replace(spec, awaits=f"Its group has {present:,} of its {size:,} {'pods' if of_pods else 'objects'}.")
    elif present > size and not of_pods and not (known and known.status.attempt):
        spec = replace(spec, awaits=f"Its group has {present:,} objects, but declares {size:,}.")
    return _of_pods(owner, spec, live, known) if of_pods else _of_objects(owner, spec, live)
