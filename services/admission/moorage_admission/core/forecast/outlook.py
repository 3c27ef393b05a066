"""A copy of all that a forecast needs. It holds only immutable values, so it can go to another thread or process."""

from collections.abc import Iterable
from typing import NamedTuple

from moorage.model.config import ConfigObject
from moorage.model.fleet import Node
from moorage.model.value import replace
from moorage.model.workload import Workload, WorkloadSpec, WorkloadState, WorkloadStatus
from moorage.store.routes import DEFAULT_NAMESPACE
from moorage_admission.core.forecast.run_history import PastRuns, PastWaits, RunHistory
from moorage_admission.core.state.calendar import Entry
from moorage_admission.core.state.state import State


class Outlook(NamedTuple):
    now_ms: int
    config: tuple[ConfigObject, ...]
    nodes: tuple[Node, ...]
    # Some may have finished. Leaving those out here would take time from the cycle.
    workloads: tuple[Workload, ...]
    # They have the queues' past use, and the nodes' health.
    notes: dict[str, bytes]
    calendar: tuple[Entry, ...]
    past_runs: tuple[PastRuns, ...]
    past_waits: tuple[PastWaits, ...]
    # Not submitted, and each is forecast as if it alone were.
    hypothetical: tuple[Workload, ...] = ()
    # Of the likely waits.
    stretch: float = 0

    def with_hypothetical(self, specs: Iterable[WorkloadSpec]) -> "Outlook":
        """Adds workloads that arrive now. Each needs a uid of its own. They delay neither each other nor real ones."""
        last_in_line = 2**62
        status = WorkloadStatus(WorkloadState.PENDING, submitted_at_ms=self.now_ms, arrival=last_in_line)
        added = (
            Workload(
                replace(
                    each, namespace=each.namespace or DEFAULT_NAMESPACE, created_at_ms=each.created_at_ms or self.now_ms
                ),
                status,
            )
            for each in specs
        )
        return self._replace(hypothetical=(*self.hypothetical, *added))


def outlook_of(state: State, history: RunHistory) -> Outlook:
    """Call it between steps. It copies references, and leaves all other work to `estimate`."""
    return Outlook(
        state.now_ms,
        tuple(state.catalog.objects()),
        tuple(state.fleet.nodes.values()),
        tuple(state.workloads.values()),
        dict(state.notes),
        tuple(state.calendar.entries()),
        history.past_runs(),
        history.past_waits(),
        stretch=history.calibration.stretch(state.now_ms),
    )
