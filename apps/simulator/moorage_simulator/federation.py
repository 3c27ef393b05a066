"""The hub's core and several clusters, wired together on a trace's clock. Messages between them take no time."""

from collections.abc import Iterator, Sequence

from moorage.model.admission import ApplyRequest, CancelRequest, ReportRequest, SubmitRequest
from moorage.model.config import Config
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage.model.value import replace
from moorage.model.workload import WorkloadSpec
from moorage.store.journal import Journal
from moorage_admission.core.scheduler import Event
from moorage_hub.core import hub
from moorage_simulator.cluster import EPOCH_MS, Cluster, raise_refusal
from moorage_simulator.setups import Setup
from moorage_simulator.trace import Job


class Federation:
    def __init__(self, setup: Setup, now_ms: int) -> None:
        count, nodes = setup.clusters, setup.nodes
        require(count <= len(nodes), "--clusters", f"is more than the {len(nodes):,} nodes. Give fewer.")
        parts = (nodes[number * len(nodes) // count : (number + 1) * len(nodes) // count] for number in range(count))
        self._members = {
            f"c{number}": Cluster(replace(setup, config=Config(), nodes=part), now_ms)
            for number, part in enumerate(parts, 1)
        }
        self._hub = hub.Hub([], dict.fromkeys(self._members, "simulated"), EPOCH_MS + now_ms)
        self._hub_wakes_at_ms: int | None = None
        opening: list[hub.Event] = [ApplyRequest(config=setup.config), *map(hub.Opened, self._members)]
        list(self._converse(opening, now_ms, 1_000))

    @property
    def wake_at_ms(self) -> int | None:
        times = (self._hub_wakes_at_ms, *(each.wake_at_ms for each in self._members.values()))
        return min((each for each in times if each is not None), default=None)

    def spec_of(self, job: Job, uid: str) -> WorkloadSpec:
        return self._members["c1"].spec_of(job, uid)

    def decide(self, events: Sequence[Event], now_ms: int, most_steps: int) -> Iterator[Journal]:
        """The journals of the members. A job's end is seen in its cluster, and all else goes to the hub."""
        ends = [seen for each in events if isinstance(each, ReportRequest) for seen in each.observations]
        workloads = self._hub.state.workloads
        for name, member in self._members.items():
            own = tuple(seen for seen in ends if workloads[seen.uid].status.cluster == name)
            if own or (member.wake_at_ms is not None and member.wake_at_ms <= now_ms):
                yield from member.decide([ReportRequest(observations=own)] if own else [], now_ms, most_steps)
        calls = (each for each in events if isinstance(each, SubmitRequest | CancelRequest))
        yield from self._converse([*map(hub.Poll, self._members), *calls], now_ms, most_steps)

    def _converse(self, events: list[hub.Event], now_ms: int, most_steps: int) -> Iterator[Journal]:
        for _ in range(most_steps):
            replies, _, requests, wake_at_ms = self._hub.step(events, EPOCH_MS + now_ms)
            for reply in replies:
                raise_refusal(reply)
            self._hub_wakes_at_ms, events = None if wake_at_ms is None else wake_at_ms - EPOCH_MS, []
            for name, request in requests.items():
                member = self._members[name]
                yield from member.decide([request], now_ms, most_steps)
                assert member.for_hub is not None
                events.append(hub.Heard(name, member.for_hub))
                if member.has_news:
                    events.append(hub.Poll(name))
            if not events:
                return
        message = f"the hub did not come to rest in {most_steps:,} steps, {now_ms / 1000:.0f} s into the trace."
        raise MoorageError(Reason.INTERNAL, message)

    def verify(self) -> None:
        for member in self._members.values():
            member.verify()

    def why_waiting(self, uid: str) -> str | None:
        status = self._hub.state.workloads[uid].status
        if status.cluster:
            return self._members[status.cluster].why_waiting(uid)
        return status.wait.message if status.wait else "It was not started."
