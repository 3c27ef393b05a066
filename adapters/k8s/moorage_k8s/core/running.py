"""The next step for a workload that is admitted: resume it, bind its pods, and say how whole it is."""

from collections import Counter
from collections.abc import Iterator

from moorage.model.admission import Observation
from moorage.model.admission import ObservationKind as Seen
from moorage.model.matching import affinity_allows, unmatched_label
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadState
from moorage_k8s.core import volumes
from moorage_k8s.core.actions import Bind, Binding, ChooseVolumes, Resume
from moorage_k8s.core.notices import Notice
from moorage_k8s.core.objects import Pod
from moorage_k8s.core.parts import Owner
from moorage_k8s.core.seating import Seating
from moorage_k8s.core.situation import Situation, Step, closure
from moorage_k8s.core.stopping import removal

_VOLUME_POLL_MS = 500
# The Job controller makes this many pods at a time, and pauses between.
_FIRST_WAVE = 500
# The autoscaler counts the pods that carry these as using the nodes that it made.
_CONSUMES = "autoscaling.x-k8s.io/consume-provisioning-request"
_CONSUMES_CLASS = "autoscaling.x-k8s.io/provisioning-class-name"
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


def next_step(now: Situation, workload: Workload, owner: Owner) -> Step:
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
    return _broken(now, why) if why else _run(now, workload, owner, begun)


def _run(now: Situation, workload: Workload, owner: Owner, begun: bool) -> Step:
    if not owner.squads and owner.spec is None:
        return Step()
    seatings = [
        Seating(now, workload, index, [each for each in owner.squads if each.pod_set == pod_set.name])
        for index, pod_set in enumerate(workload.spec.pod_sets)
    ]
    if any(each.outgrown for each in seatings):
        return _broken(now, "it has pods again for ranks that it had given back.")
    news = (*_wholeness(now, seatings), *_rank_news(now, seatings))
    bindings = [each for seating in seatings for each in seating.bindings]
    if any(_is_misfit(now, workload, each) for each in bindings):
        return Step(observations=news, misfit=True)
    if not bindings or not (begun or _may_begin(seatings, bindings)):
        return Step(observations=news, notice=_GATED if any(each.gated for each in seatings) else None)
    return replace(_bind(now, workload, bindings), observations=news)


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
    consuming = {_CONSUMES: order.name, _CONSUMES_CLASS: order.provisioner.class_name} if order else {}
    return Step(Bind(tuple(bindings), consuming))


def _is_misfit(now: Situation, workload: Workload, binding: Binding) -> bool:
    """Whether the real pod asks for more than its pod set was admitted with, or may not use its node."""
    pod, node, admitted = binding.pod, now.nodes[binding.node], workload.spec.pod_sets[binding.seat.pod_set]
    needs = pod.needs
    if needs.requests != admitted.requests and any(
        amount > admitted.requests.get(resource, 0) for resource, amount in needs.requests.items()
    ):
        return True
    if needs.host_ports and not set(needs.host_ports).issubset(admitted.host_ports):
        return True
    if needs.node_selector and unmatched_label(needs.node_selector, node.labels):
        return True
    reaches = (volumes.reach(now.around, pod.namespace, name) for name in pod.claims)
    affinities = (needs.node_affinity, *reaches) if pod.claims else (needs.node_affinity,)
    return not all(isinstance(each, str) or affinity_allows(each, node) for each in affinities)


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
            yield replace(now.news(Seen.RANKS_LOST, why), pod_set=index, ranks=tuple(seating.lost))
