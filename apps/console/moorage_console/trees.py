"""The queues as a tree, and who may divide which part of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from moorage.model.access import Caller, Role
from moorage.model.admission import QueueStatus
from moorage.model.errors import MoorageError, Reason


class Tree:
    def __init__(self, queues: Iterable[QueueStatus]) -> None:
        self.by_name = {each.queue.name: each for each in queues}
        self._children: dict[str, list[QueueStatus]] = defaultdict(list)
        for each in self.by_name.values():
            self._children[each.queue.parent].append(each)

    def find(self, name: str) -> QueueStatus:
        if name not in self.by_name:
            raise MoorageError(Reason.NOT_FOUND, "No queue has this name. Choose one on the Budgets page.")
        return self.by_name[name]

    def path(self, status: QueueStatus) -> list[QueueStatus]:
        """From the root down to the queue. Queues may be each other's parents."""
        path = {status.queue.name: status}
        while (above := self.by_name.get(status.queue.parent)) and above.queue.name not in path:
            status = path[above.queue.name] = above
        return list(reversed(path.values()))

    def sharers(self, parent: QueueStatus) -> list[QueueStatus]:
        """The children among which its GPU time is divided, or could be."""
        children = self._children[parent.queue.name] if parent.budget else ()
        return [each for each in children if each.budget and not each.queue.resource_groups]

    def pools(self) -> list[QueueStatus]:
        """The queues whose quota is shared by budget."""
        shared = {each.queue.name for parent in self.by_name.values() for each in self.sharers(parent)}
        return [each for name, each in self.by_name.items() if each.budget and name not in shared]

    def walk(self, tops: Sequence[QueueStatus], levels: int, depth: int = 0) -> Iterator[tuple[int, QueueStatus]]:
        for each in tops:
            yield depth, each
            if depth < levels:
                yield from self.walk(self.sharers(each), levels, depth + 1)

    def may_divide(self, caller: Caller, parent: QueueStatus) -> bool:
        """Only for showing the form. Admission decides."""
        manages = caller.role is Role.MANAGER and any(
            caller.is_among(each.queue.managers) for each in self.path(parent)
        )
        return bool(self.sharers(parent)) and (manages or caller.role >= Role.ADMIN)
