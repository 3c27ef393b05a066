"""What one of placement's replicas has yet to hear of the fleet."""

from collections.abc import Callable, Iterator
from itertools import islice

from moorage.model.accelerators import DEFAULT_ACCELERATORS
from moorage.model.fleet import Node
from moorage.model.placement import AcceleratorWorths, FleetChange, GangRequest, ProposeRequest
from moorage_admission.core.cluster.fleet import ChangeLog, Fleet

CHANGES_PER_MESSAGE = 2_000


class ReplicaFeed:
    """It starts with an empty replica."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._version, self._accelerators = fleet, 0, DEFAULT_ACCELERATORS
        self._log = ChangeLog(dict.fromkeys(fleet.nodes), dict.fromkeys(fleet.allocations))
        fleet.change_logs.append(self._log)

    def close(self) -> None:
        self._fleet.change_logs = [each for each in self._fleet.change_logs if each is not self._log]

    @property
    def unsent(self) -> int:
        return len(self._log.nodes) + len(self._log.allocations) + (self._accelerators != self._fleet.accelerators)

    def has_news_for(self, could_use: Callable[[Node], bool]) -> bool:
        """Whether any node has changed, or anything on the nodes that a gang could use."""
        fleet, log = self._fleet, self._log
        changed = filter(None, (*log.allocations.values(), *map(fleet.allocations.get, log.allocations)))
        nodes = filter(
            None, (fleet.nodes.get(name) for each in changed for ranks in each.ranks for name in ranks.nodes)
        )
        return bool(log.nodes) or any(map(could_use, nodes))

    def take_changes(self) -> Iterator[FleetChange]:
        """Brings the replica up to date, in messages of bounded size."""
        fleet, names, uids = self._fleet, iter(list(self._log.nodes)), iter(list(self._log.allocations))
        self._log.nodes.clear()
        self._log.allocations.clear()
        while True:
            some_names = list(islice(names, CHANGES_PER_MESSAGE))
            some_uids = list(islice(uids, CHANGES_PER_MESSAGE - len(some_names)))
            has_new_worths, self._accelerators = self._accelerators != fleet.accelerators, fleet.accelerators
            if not (some_names or some_uids or has_new_worths):
                return
            self._version += 1
            worths = AcceleratorWorths(fleet.accelerators.configured) if has_new_worths or self._version == 1 else None
            yield FleetChange(
                version=self._version,
                nodes=tuple([fleet.as_sent(name) for name in some_names if name in fleet.nodes]),
                removed_nodes=tuple([name for name in some_names if name not in fleet.nodes]),
                allocations=tuple([fleet.allocations[uid] for uid in some_uids if uid in fleet.allocations]),
                removed_allocations=tuple([uid for uid in some_uids if uid not in fleet.allocations]),
                accelerators=worths,
            )

    def proposals(self, gangs: tuple[GangRequest, ...], now_ms: int) -> list[ProposeRequest]:
        """The last has the question, if there is one."""
        earlier = list(self.take_changes()) if self.unsent else []
        last = earlier.pop() if earlier else None
        return [*map(ProposeRequest, earlier), ProposeRequest(last, gangs, now_ms, stop_at_refusal=True)]
