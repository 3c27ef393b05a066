"""Plays jobs up to a moment, and keeps all that admission would have committed on the way."""

from collections.abc import Sequence

from moorage.model.admission import CancelRequest, WorkloadRef
from moorage.model.ledger import Record
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.store.journal import Journal
from moorage_admission.core.events.samples import TakeSample
from moorage_admission.core.scheduler import Event
from moorage_simulator.replay import Player
from moorage_simulator.setups import Setup
from moorage_simulator.trace import Job

NAMESPACE = "simulated"
SAMPLE_MS = 600_000


class _Recorder(Player):
    def __init__(self, jobs: Sequence[Job], setup: Setup) -> None:
        super().__init__(jobs, setup)
        self._journal = Journal()

    def _spec_of(self, job: Job, uid: str) -> WorkloadSpec:
        spec = super()._spec_of(job, uid)
        return replace(spec, name=job.name, namespace=NAMESPACE, submitter=job.origin)

    def _decide(self, events: Sequence[Event]) -> None:
        for journal in self._cluster.decide(events, self._now_ms, 100_000):
            self._follow(journal)
            self._journal.extend(journal)

    def record(self, until_ms: int) -> Record:
        for sample_at_ms in reversed(range(until_ms, self._now_ms, -SAMPLE_MS)):
            while self._advance(sample_at_ms):
                self._decide(self._finishes() + self._arrivals())
            self._now_ms = sample_at_ms
            self._decide([TakeSample(SAMPLE_MS, simulated=True)])
        self._decide([CancelRequest(workload=WorkloadRef(uid)) for uid in self._present])
        return self._journal.record()


def record(jobs: Sequence[Job], setup: Setup, until_ms: int) -> Record:
    """Each job's `origin` is its submitter. What has not finished by the end is cancelled, and no node is kept."""
    return replace(_Recorder(jobs, setup).record(until_ms), config=setup.config)
