"""One Sync stream: tells admission whatever it has not been told on it yet."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import TypeVar

from moorage import wire
from moorage.model.admission import Observation, ObservationKind, Problem, SyncRequest, SyncResponse
from moorage.model.config import Config, ConfigObject, ObjectRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.v1 import admission_pb2, admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.core.objects import Slot
from moorage_k8s.core.specs import SOURCE

T = TypeVar("T")

_CHUNK = 500
_ANSWER_S = 60
# Each of these undoes the other, so it may be news again.
_OPPOSITES = {ObservationKind.STARTED: ObservationKind.SHORT, ObservationKind.SHORT: ObservationKind.STARTED}
_ENDS = frozenset((0, kind) for kind in (ObservationKind.SUCCEEDED, ObservationKind.FAILED, ObservationKind.DELETED))


class Mirror:
    def __init__(self, admission: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        self._call = admission.Sync()
        self._responses: asyncio.Queue[SyncResponse] = asyncio.Queue()
        self._nodes: dict[str, Node] = {}
        self._specs: dict[str, WorkloadSpec] = {}
        self._observed: dict[str, set[tuple[int, ObservationKind]]] = {}
        self._released: dict[str, tuple[int, frozenset[Slot]]] = {}
        self._checkpoints: dict[str, Observation] = {}
        self._unsent_config: dict[ObjectRef, ConfigObject | None] = {}
        self._unsent_nodes: dict[str, Node | None] = {}
        self._unsent_specs: dict[str, WorkloadSpec] = {}
        self._unsent_observations: list[Observation] = []

    def config(self, ref: ObjectRef, value: ConfigObject | None) -> None:
        self._unsent_config[ref] = value

    def node(self, name: str, node: Node | None) -> None:
        if node == self._nodes.get(name):
            return
        self._unsent_nodes[name] = node
        if node:
            self._nodes[name] = node
        else:
            del self._nodes[name]

    def workload(self, spec: WorkloadSpec) -> None:
        # Admission may forget a workload as soon as it has ended, and would take a late change for a new one.
        if spec != self._specs.get(spec.uid) and _ENDS.isdisjoint(self._observed.get(spec.uid, ())):
            self._specs[spec.uid] = self._unsent_specs[spec.uid] = spec

    def observe(self, news: Observation) -> None:
        observed = self._observed.setdefault(news.uid, set())
        if news.kind is ObservationKind.RANKS_FINISHED:
            slots = self.released(news.uid, news.attempt) | {(news.pod_set, rank) for rank in news.ranks}
            self._released[news.uid] = news.attempt, slots
        elif news.kind is ObservationKind.CHECKPOINTED:
            if news == self._checkpoints.get(news.uid):
                return
            self._checkpoints[news.uid] = news
        elif (news.attempt, news.kind) in observed:
            return
        observed.discard((news.attempt, _OPPOSITES.get(news.kind)))
        observed.add((news.attempt, news.kind))
        self._unsent_observations.append(news)

    def released(self, uid: str, attempt: int) -> frozenset[Slot]:
        """The ranks of an attempt that have been reported as finished."""
        of_attempt, slots = self._released.get(uid, (0, frozenset()))
        return slots if of_attempt == attempt else frozenset()

    def called_broken(self, uid: str, attempt: int) -> bool:
        return (attempt, ObservationKind.BROKEN) in self._observed.get(uid, ())

    def forget(self, uid: str) -> None:
        for record in (self._specs, self._observed, self._released, self._checkpoints):
            record.pop(uid, None)

    async def listen(self) -> None:
        """Runs until the stream fails, so that its end is noticed even while there is nothing to send."""
        try:
            while isinstance(message := await self._call.read(), admission_pb2.SyncResponse):
                self._responses.put_nowait(wire.decode(message, SyncResponse))
            raise MoorageError(Reason.UNAVAILABLE, "admission ended the stream.")
        finally:
            self.close()

    def close(self) -> None:
        self._call.cancel()

    async def flush(self, *, complete: bool = False) -> list[Problem]:
        """Returns once admission has stored all of it, with the parts that it left out."""
        requests = self._take_unsent()
        if complete:
            requests.append(SyncRequest(complete=True))
        problems: list[Problem] = []
        for request in requests:
            async with asyncio.timeout(_ANSWER_S):
                await self._call.write(wire.encode(replace(request, source=SOURCE), admission_pb2.SyncRequest))
                problems += (await self._responses.get()).problems
            metrics.SYNC_MESSAGES.inc()
        return problems

    def _take_unsent(self) -> list[SyncRequest]:
        config, nodes = self._unsent_config, self._unsent_nodes
        whole = SyncRequest(
            config=Config.of(filter(None, config.values())),
            removed_config=tuple(ref for ref, value in config.items() if value is None),
            nodes=tuple(filter(None, nodes.values())),
            removed_nodes=tuple(name for name, node in nodes.items() if node is None),
            workloads=tuple(sorted(self._unsent_specs.values(), key=lambda spec: spec.created_at_ms)),
            observations=tuple(self._unsent_observations),
        )
        size = len(config) + len(nodes) + len(whole.workloads) + len(whole.observations)
        self._unsent_config, self._unsent_nodes = {}, {}
        self._unsent_specs, self._unsent_observations = {}, []
        if size > _CHUNK:
            return list(_split(whole))
        return [whole] if size else []


def _split(whole: SyncRequest) -> Iterator[SyncRequest]:
    """Keeps the order of the fields, so that a node is known to be in use before a workload gives it up."""
    yield from (SyncRequest(config=Config.of(part)) for part in _chunks(list(whole.config.objects())))
    yield from (SyncRequest(removed_config=part) for part in _chunks(whole.removed_config))
    yield from (SyncRequest(nodes=part) for part in _chunks(whole.nodes))
    yield from (SyncRequest(removed_nodes=part) for part in _chunks(whole.removed_nodes))
    yield from (SyncRequest(workloads=part) for part in _chunks(whole.workloads))
    yield from (SyncRequest(observations=part) for part in _chunks(whole.observations))


def _chunks(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    return (tuple(items[start : start + _CHUNK]) for start in range(0, len(items), _CHUNK))
