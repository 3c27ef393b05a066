"""Sends a node one pod at a time until its kubelet accepts one, so that a broken node does not fail a whole burst.

That pod is the node's probe. Once it is accepted, the pods that waited for it are bound together. If it is rejected,
the next follows only when admission has heard of that, and may have quarantined the node.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from moorage_k8s.core.model.objects import Phase, Pod
from moorage_k8s.core.reconcile.actions import Binding

# A kubelet that has said nothing of a probe for this long is taken to have accepted it.
ANSWER_TIMEOUT_MS = 10_000
# How long after an acceptance pods go to the node with no probe.
OPEN_MS = 2_000


@dataclass(slots=True)
class _Probe:
    pod: Pod
    workload: str
    timeout_at_ms: int
    answered: bool = False
    # Set if it was accepted.
    open_until_ms: int = 0
    # The workloads that have pods waiting for its answer.
    waiting: set[str] = field(default_factory=set)


class BindPacer:
    def __init__(self, nodes_with_kubelet: Collection[str]) -> None:
        """A Node that no kubelet has registered can neither accept nor reject a pod, so it is sent no probe."""
        self._nodes_with_kubelet = nodes_with_kubelet
        # By node, its latest probe.
        self._probes: dict[str, _Probe] = {}
        # By workload, the nodes that have yet to answer its probes.
        self._unanswered: dict[str, set[str]] = {}

    def allow(self, workload: str, bindings: Iterable[Binding], now_ms: int) -> tuple[list[Binding], int]:
        """The binds that may be sent now, and when to plan the others again if no answer comes, or 0."""
        allowed, timeouts = [], set()
        for binding in bindings:
            probe = self._probes.get(binding.node)
            if probe and not probe.answered:
                if now_ms < probe.timeout_at_ms:
                    probe.waiting.add(workload)
                    timeouts.add(probe.timeout_at_ms)
                    continue
                self._settle(binding.node, open_until_ms=now_ms + OPEN_MS)
            # An accepted pod says nothing of a device plugin that it did not use.
            is_like_probe = probe and binding.pod.requests.keys() <= probe.pod.requests.keys()
            is_open = probe and is_like_probe and now_ms < probe.open_until_ms
            if not is_open and binding.node in self._nodes_with_kubelet:
                self._probes[binding.node] = _Probe(binding.pod, workload, now_ms + ANSWER_TIMEOUT_MS)
                self._unanswered.setdefault(workload, set()).add(binding.node)
            allowed.append(binding)
        return allowed, min(timeouts, default=0)

    def take_answers(self, workload: str, pods: Mapping[str, Pod], undecided: Collection[str], now_ms: int) -> set[str]:
        """Looks at a workload's probes while it has no write under way. Returns the workloads that can now go on.

        `undecided` are the nodes where one of its pods has failed, and of which admission has yet to say anything.
        """
        woken: set[str] = set()
        for node in list(self._unanswered.get(workload, ())):
            pod = pods.get(self._probes[node].pod.uid)
            if pod is None or not pod.node or pod.phase is Phase.FAILED:
                if node not in undecided:
                    woken |= self._settle(node)
            elif pod.started_at_ms:
                woken |= self._settle(node, open_until_ms=now_ms + OPEN_MS)
        return woken

    def forget_node(self, node: str) -> None:
        if (probe := self._probes.get(node)) and not probe.answered:
            self._settle(node)
        self._probes.pop(node, None)

    def _settle(self, node: str, open_until_ms: int = 0) -> set[str]:
        """Ends the wait for a probe's answer, and returns the workloads that waited."""
        probe = self._probes[node]
        probe.answered, probe.open_until_ms = True, open_until_ms
        self._unanswered[probe.workload].remove(node)
        if not self._unanswered[probe.workload]:
            del self._unanswered[probe.workload]
        return probe.waiting
