"""One Sync stream: tells admission whatever it has not been told on it yet."""

import asyncio
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from moorage.model.admission import (
    DisruptionBudget,
    NamespaceQuota,
    Observation,
    ObservationKind,
    PastUsage,
    Problem,
    SyncRequest,
    SyncResponse,
)
from moorage.model.config import Config, ConfigObject, ObjectRef
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.rpc import wire
from moorage.v1 import admission_pb2, admission_pb2_grpc
from moorage_k8s import metrics
from moorage_k8s.core.model.objects import PodSetRank
from moorage_k8s.core.workloads.specs import SOURCE

K = TypeVar("K")
V = TypeVar("V")

_CHUNK = 500
_ANSWER_S = 60
# Each of these undoes the other, which may then be sent again.
_OPPOSITES = {ObservationKind.STARTED: ObservationKind.SHORT, ObservationKind.SHORT: ObservationKind.STARTED}
# These are sent whenever they differ from the last of their kind.
_REPEATING = (
    ObservationKind.CHECKPOINTED,
    ObservationKind.SPARED,
    ObservationKind.RANKS_LOST,
    ObservationKind.FOUND,
    ObservationKind.POD_REJECTED,
    ObservationKind.POD_FAILED,
    ObservationKind.STARTING,
    ObservationKind.RESIZED,
)
_ENDS = frozenset((0, kind) for kind in (ObservationKind.SUCCEEDED, ObservationKind.FAILED, ObservationKind.DELETED))


class _Mirror(Generic[K, V]):
    """What admission is told of one sort of object. None stands for an object's removal."""

    def __init__(self) -> None:
        self._latest: dict[K, V] = {}
        self.unsent: dict[K, V | None] = {}

    def set(self, key: K, value: V | None) -> None:
        """Queues it, unless it is what this stream last said."""
        if value != self._latest.pop(key, None):
            self.unsent[key] = value
        if value is not None:
            self._latest[key] = value

    def take(self) -> tuple[tuple[V, ...], tuple[K, ...]]:
        """The objects that have changed, and the keys of those that are gone."""
        unsent, self.unsent = self.unsent, {}
        return tuple(filter(None, unsent.values())), tuple(key for key, value in unsent.items() if value is None)


class SyncClient:
    def __init__(self, admission: "admission_pb2_grpc.AdmissionAsyncStub", source: str = SOURCE) -> None:
        self._call, self._source = admission.Sync(), source
        self._responses: asyncio.Queue[SyncResponse] = asyncio.Queue()
        # What admission had decided when it took the view as complete.
        self.revision = 0
        # By node: why admission has put it in quarantine, until its event is posted.
        self.quarantined: dict[str, str] = {}
        self.config = _Mirror[ObjectRef, ConfigObject]()
        self.nodes = _Mirror[str, Node]()
        self.disruption_budgets = _Mirror[str, DisruptionBudget]()
        self.namespace_quotas = _Mirror[str, NamespaceQuota]()
        self._specs: dict[str, WorkloadSpec] = {}
        self._refused: set[str] = set()
        self._observed: dict[str, set[tuple[int, ObservationKind]]] = {}
        self._released: dict[str, tuple[tuple[int, int], frozenset[PodSetRank]]] = {}
        self._latest: dict[str, dict[tuple[ObservationKind, int], Observation]] = {}
        self._unsent_specs: dict[str, WorkloadSpec] = {}
        self._unsent_observations: list[Observation] = []

    def workload(self, spec: WorkloadSpec) -> None:
        # Admission may forget a workload as soon as it has ended, and would take a late change for a new one.
        if spec != self._specs.get(spec.uid) and not self.reported_ended(spec.uid):
            self._specs[spec.uid] = self._unsent_specs[spec.uid] = spec
            self._refused.discard(spec.uid)

    def observe(self, observation: Observation) -> None:
        """Queues an observation, unless this stream has carried it already."""
        observed = self._observed.setdefault(observation.uid, set())
        if observation.kind is ObservationKind.RANKS_FINISHED:
            finished = {(observation.pod_set, rank) for rank in observation.ranks}
            when = observation.attempt, observation.growths or 0
            self._released[observation.uid] = when, self.released(observation.uid, *when) | finished
        elif observation.kind in _REPEATING:
            latest = self._latest.setdefault(observation.uid, {})
            if observation == latest.get((observation.kind, observation.pod_set)):
                return
            latest[observation.kind, observation.pod_set] = observation
        elif (observation.attempt, observation.kind) in observed:
            return
        observed.discard((observation.attempt, _OPPOSITES.get(observation.kind)))
        observed.add((observation.attempt, observation.kind))
        self.send(observation)

    def send(self, observation: Observation) -> None:
        self._unsent_observations.append(observation)

    def on_decision(self, uid: str) -> None:
        """After a decision, the same ranks may be lost again."""
        if latest := self._latest.get(uid):
            self._latest[uid] = {key: each for key, each in latest.items() if key[0] is not ObservationKind.RANKS_LOST}

    def refused(self, uid: str) -> None:
        if uid in self._specs:
            self._refused.add(uid)

    def has_sent(self, uid: str) -> bool:
        """Whether admission has, or is about to have, this workload."""
        return uid in self._specs and uid not in self._refused

    def reported_ended(self, uid: str) -> bool:
        return not _ENDS.isdisjoint(self._observed.get(uid, ()))

    def released(self, uid: str, attempt: int, growths: int) -> frozenset[PodSetRank]:
        """The ranks that have been reported as finished since an attempt last grew, which may give them to it again."""
        when, slots = self._released.get(uid, ((0, 0), frozenset()))
        return slots if when == (attempt, growths) else frozenset()

    def reported_broken(self, uid: str, attempt: int) -> bool:
        return (attempt, ObservationKind.BROKEN) in self._observed.get(uid, ())

    def forget(self, uid: str) -> None:
        for record in (self._specs, self._observed, self._released, self._latest):
            record.pop(uid, None)
        self._refused.discard(uid)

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

    async def flush(self, *more: SyncRequest) -> list[Problem]:
        """Returns once admission has stored all of it, with the problems of what it left out."""
        return await self._send([*self._take_unsent(), *more])

    async def complete(self, past_usage: Iterable[PastUsage]) -> list[Problem]:
        """As `flush`, and says that the view is whole."""
        last = SyncRequest(complete=True, past_usage=tuple(past_usage))
        return await self._send([*(self._take_unsent() or [SyncRequest()]), last])

    async def _send(self, requests: list[SyncRequest]) -> list[Problem]:
        problems: list[Problem] = []
        for request in requests:
            signed = replace(request, source=self._source, shadow=self._source != SOURCE)
            async with asyncio.timeout(_ANSWER_S):
                await self._call.write(wire.encode(signed, admission_pb2.SyncRequest))
                response = await self._responses.get()
            problems += response.problems
            self.quarantined |= response.quarantined
            self.revision = max(self.revision, response.revision)
            metrics.SYNC_MESSAGES.inc()
        return problems

    def _take_unsent(self) -> list[SyncRequest]:
        # Chunks keep this order, so that a node is known to be in use before a workload gives it up.
        fields: dict[str, tuple[Any, ...]] = {}
        config, removed_config = self.config.take()
        fields["config"], fields["removed_config"] = tuple(Config.of(config).objects()), removed_config
        fields["nodes"], fields["removed_nodes"] = self.nodes.take()
        fields["disruption_budgets"], fields["removed_disruption_budgets"] = self.disruption_budgets.take()
        fields["namespace_quotas"], fields["removed_namespace_quotas"] = self.namespace_quotas.take()
        fields["workloads"] = tuple(sorted(self._unsent_specs.values(), key=lambda spec: spec.created_at_ms))
        fields["observations"] = tuple(self._unsent_observations)
        self._unsent_specs, self._unsent_observations = {}, []
        if (size := sum(map(len, fields.values()))) <= _CHUNK:
            return [_request(**fields)] if size else []
        chunks = ((name, start) for name, items in fields.items() for start in range(0, len(items), _CHUNK))
        return [_request(**{name: fields[name][start : start + _CHUNK]}) for name, start in chunks]


def _request(config: Iterable[ConfigObject] = (), **fields: Any) -> SyncRequest:
    return SyncRequest(config=Config.of(config), **fields)
