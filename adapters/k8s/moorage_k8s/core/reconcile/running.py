"""The next step for a workload that is admitted: resume it, bind its pods, and say how whole it is."""

from collections import Counter
from collections.abc import Collection, Iterator

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.matching import affinity_allows, unmatched_label
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage_k8s.core import label_names
from moorage_k8s.core.model import volumes
from moorage_k8s.core.model.job_objects import Owner, Squad
from moorage_k8s.core.model.objects import Notice, Pod
from moorage_k8s.core.model.unmanaged import closure
from moorage_k8s.core.reconcile import conflicts, failures, slow_starts, unreachable
from moorage_k8s.core.reconcile.actions import Bind, Binding, ChooseVolumes, Resume
from moorage_k8s.core.reconcile.inputs import Situation, Step
from moorage_k8s.core.reconcile.ranks import Seating
from moorage_k8s.core.reconcile.room import Room, asks_for_more
from moorage_k8s.core.reconcile.stopping import removal

_VOLUME_POLL_MS = 500
_LOST_POLL_MS = 1_000
# The Job controller makes this many pods at a time, and pauses between.
_FIRST_WAVE = 500
_GATED = Notice("Waiting", "It is admitted, and waits for the scheduling gates of its pods to be removed.")


def _broken(now: Situation, why: str) -> Step:
    return Step(observations=(now.news(Seen.BROKEN, why),))


def is_as_admitted(owner: Owner, workload: Workload) -> bool:
    """Members may have ended, but none may have joined or changed its count."""
    counts = {each.name: each.count for each in workload.spec.pod_sets}
    if owner.spec is None:
        sizes: Counter[str] = Counter()
        for squad in owner.squads:
            sizes[squad.pod_set] += squad.size
        return all(counts.get(name) == size for name, size in sizes.items())
    return all(counts.get(each.name) == each.count for each in owner.spec.pod_sets)


def _trouble_with(now: Situation, workload: Workload, pod: Pod) -> str:
    """Why a pod of this attempt cannot stay where it is."""
    seat, assignments = pod.seat, workload.status.assignments
    assert seat
    given = assignments[seat.pod_set] if seat.pod_set < len(assignments) else None
    if not given or given.nodes[seat.rank : seat.rank + 1] != (pod.node,):
        return f"pod {pod.name} runs on {pod.node}, which is not its rank's node."
    if pod.delegated:
        # It cannot be pinned to another node.
        return closure(pod.node, now.nodes.get(pod.node), workload.spec.pod_sets[seat.pod_set], given)
    return ""


def next_step(now: Situation, workload: Workload, owner: Owner, undecided: Collection[str]) -> Step:
    """No pod is bound to the `undecided` nodes."""
    status = workload.status
    ranks_known = [len(each.nodes) for each in status.assignments] == [each.count for each in workload.spec.pod_sets]
    if owner.paused or not ranks_known or not is_as_admitted(owner, workload):
        return Step()
    seated, occupants = any(pod.seated_in(status.attempt) for pod in now.pods), now.occupants()
    if owner.is_one_pod and seated and not occupants:
        return Step(observations=(now.news(Seen.FAILED, "Its node is gone."),))
    begun = seated or status.state is WorkloadState.RUNNING
    # One that was leaving when the others were adopted has no seat, and is no reason to stop them.
    occupants = [pod for pod in occupants if not (pod.inherited and pod.terminating)]
    stranger = next((pod for pod in occupants if not pod.seated_in(status.attempt)), None)
    if unresumed := [(part, switch) for part, switch in owner.switched if switch.attempt != status.attempt]:
        if begun:
            return _broken(now, "it was suspended while it ran.")
        if stranger:
            return removal(now, owner) or Step()
        return Step(Resume(tuple(part for part, _ in unresumed), status.attempt))
    if stranger:
        return _broken(now, f"pod {stranger.name} runs on {stranger.node} outside this attempt.")
    why = next(filter(None, (_trouble_with(now, workload, pod) for pod in occupants if not pod.terminating)), "")
    if why := why or unreachable.obstacle(now, owner) or failures.restarting_on_a_bad_node(now):
        return _broken(now, why)
    return _run(now, workload, owner, begun, undecided)


def _with_fewer_tasks(squad: Squad, awaited: list[Pod], at_ms: int) -> Squad:
    """A Job counts a pod whose exit it awaits among those that run at once."""
    absent = sum(pod.home in squad.homes and pod.killed_at_ms <= at_ms for pod in awaited)
    if not (absent and squad.demand.independent and squad.demand.at_once):
        return squad
    return replace(squad, demand=replace(squad.demand, at_once=max(0, squad.demand.at_once - absent)))


def _run(now: Situation, workload: Workload, owner: Owner, begun: bool, undecided: Collection[str]) -> Step:
    if not owner.squads and owner.spec is None:
        return Step()
    room, awaited = Room(now.pods_on), unreachable.awaited(now, owner)
    squads = [_with_fewer_tasks(each, awaited, now.at_ms) for each in owner.squads] if awaited else owner.squads
    seatings = [
        Seating(now, workload, index, [each for each in squads if each.pod_set == pod_set.name], room, undecided)
        for index, pod_set in enumerate(workload.spec.pod_sets)
    ]
    if any(each.outgrown for each in seatings):
        return _broken(now, "it has pods again for ranks that it had given back.")
    news = (*_resizes(now, workload), *_wholeness(now, seatings), *_rank_news(now, seatings))
    bindings = [each for seating in seatings for each in seating.bindings]
    if any(_is_misfit(now, workload, each) for each in bindings):
        return Step(observations=news, misfit=True)
    if bindings and conflicts.needs_new_admission(now.around, workload, bindings):
        return Step(observations=news, misfit=True)
    if not bindings or not (begun or _may_begin(seatings, bindings)):
        step = _while_it_waits(now, owner, seatings)
        times = (step.again_at_ms, *(pod.killed_at_ms for pod in awaited))
        again_at_ms = min((at_ms for at_ms in times if at_ms > now.at_ms), default=0)
        return replace(step, observations=news + step.observations, again_at_ms=again_at_ms)
    return replace(_bind(now, workload, bindings), observations=news)


def _while_it_waits(now: Situation, owner: Owner, seatings: list[Seating]) -> Step:
    """There is nothing to bind."""
    if any(each.gated for each in seatings):
        # The pods of an unclaimed Job wait for kube-scheduler instead.
        return Step() if any(part.unclaimed for part in owner.parts) else Step(notice=_GATED)
    if any(each.uncreated for each in seatings):
        return slow_starts.while_pods_are_missing(now, owner)
    lacking = sum(each.lacking for each in seatings)
    step = slow_starts.while_pods_start(now, lacking) if lacking else Step()
    if any(each.lost for each in seatings):
        # Admission leaves a rank where it is if its node has room again by then, and says nothing.
        return replace(step, again_at_ms=now.at_ms + _LOST_POLL_MS)
    return step


def _may_begin(seatings: list[Seating], bindings: list[Binding]) -> bool:
    """When every pod is there. Or the Job controller has shown, for each pod set, that it can make the rest."""
    if not any(each.empty for each in seatings):
        return True
    on_their_way = all(not each.gated and (each.bindings or not each.empty) for each in seatings)
    return on_their_way and len(bindings) >= _FIRST_WAVE and all(each.pod.by_parent for each in bindings)


def _bind(now: Situation, workload: Workload, bindings: list[Binding]) -> Step:
    """Volumes come first, so that no pod runs while another may yet need a different node."""
    consumers = [(each.pod, now.nodes[each.node]) for each in bindings if each.pod.claims]
    if claim := next((name for pod, _ in consumers for name in volumes.unbound_claims(now.around, pod)), ""):
        chosen = volumes.choices(now.around, consumers)
        notice = Notice("Waiting", f'It is admitted, and waits for its volume claim "{claim}" to be bound.')
        action = ChooseVolumes(tuple(chosen)) if chosen else None
        return Step(action, again_at_ms=now.at_ms + _VOLUME_POLL_MS, notice=notice)
    order = workload.status.provisioning
    consuming = (
        {label_names.CONSUMES: order.name, label_names.CONSUMES_CLASS: order.provisioner.class_name} if order else {}
    )
    return Step(Bind(tuple(bindings), consuming))


def _is_misfit(now: Situation, workload: Workload, binding: Binding) -> bool:
    """Whether the real pod asks for more than its pod set was admitted with, or may not use its node."""
    pod, node, admitted = binding.pod, now.nodes[binding.node], workload.spec.pod_sets[binding.seat.pod_set]
    needs = pod.needs
    if asks_for_more(needs, admitted):
        return True
    if needs.node_selector and unmatched_label(needs.node_selector, node.labels):
        return True
    reaches = (volumes.reach(now.around, pod.namespace, name) for name in pod.claims)
    affinities = (needs.node_affinity, *reaches) if pod.claims else (needs.node_affinity,)
    return not all(isinstance(each, str) or affinity_allows(each, node) for each in affinities)


def _resizes(now: Situation, workload: Workload) -> Iterator[Observation]:
    """RESIZED, where the pods that run take more than admission charges for."""
    status, pod_sets = workload.status, workload.spec.pod_sets
    growth: dict[int, Counter[str]] = {}
    for pod in now.pods:
        seat = pod.seat
        if seat and seat.attempt == status.attempt and seat.pod_set < len(pod_sets):
            admitted = pod_sets[seat.pod_set].requests
            if pod.needs.requests != admitted and not pod.exited:
                growth.setdefault(seat.pod_set, Counter()).update(Counter(pod.requests) - Counter(admitted))
    for index, given in enumerate(status.assignments):
        if (resized := dict(growth.get(index, ()))) != given.resized:
            unseen = not any(pod.grew and not pod.exited for pod in now.pods)
            yield replace(now.news(Seen.RESIZED), pod_set=index, resized=resized, estimated=unseen)


def _wholeness(now: Situation, seatings: list[Seating]) -> Iterator[Observation]:
    """STARTED or SHORT, where admission believes otherwise."""
    status, lacking = now.status, sum(each.lacking for each in seatings)
    believed_whole = status.state is WorkloadState.RUNNING and not status.short_at_ms
    if lacking and believed_whole:
        needed = sum(each.needed for each in seatings)
        yield now.news(Seen.SHORT, f"{lacking:,} of its {needed:,} ranks lack a running pod.")
    elif not (lacking or believed_whole) and any(each.has_begun for each in seatings):
        starts = (pod.started_at_ms for pod in now.pods if pod.seated_in(status.attempt))
        yield now.news(Seen.STARTED, at_ms=max(status.admitted_at_ms, *starts) if now.catching_up else 0)


def _rank_news(now: Situation, seatings: list[Seating]) -> Iterator[Observation]:
    # With no rank left, the owner's outcome is about to say the same and more.
    for index, seating in enumerate(seatings) if any(each.needed for each in seatings) else ():
        if seating.finished:
            yield replace(now.news(Seen.RANKS_FINISHED), pod_set=index, ranks=tuple(seating.finished))
        if seating.lost:
            why = next(iter(seating.lost.values()))
            lost = replace(now.news(Seen.RANKS_LOST, why), pod_set=index, ranks=tuple(seating.lost))
            yield replace(lost, independent=seating.lost_only_tasks)
