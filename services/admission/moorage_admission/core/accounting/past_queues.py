"""Keeps the budget use of a deleted queue in the score of the queue that was above it, until it leaves the window."""

from collections.abc import Mapping

from moorage.store.queue_tree import MAX_DEPTH, QueueNode
from moorage.store.store import Store
from moorage_admission.core.accounting.usage_windows import Series, UsageWindows

# Followed by the name of a deleted queue. It holds the name of its parent, or of the queue that it was renamed to.
NOTE_PREFIX = "deleted/"


def follow(store: Store, windows: UsageWindows, before: Mapping[str, QueueNode]) -> None:
    """Call it when `store.tree` has taken the place of the tree `before`."""
    for name in before.keys() - store.tree.keys():
        queue = before[name]
        if queue.parent and queue.quota_queue and queue.quota_queue.has_budgets:
            store.set_note(NOTE_PREFIX + name, queue.parent.name.encode())
        for series in (Series.OWED, Series.UNFUNDED):
            if gpus := windows.held(series, name):
                store.set_note(*windows.add(series, name, {"": -gpus}, store.now_ms, store.now_ms))
    notes = (each for each in store.notes.items() if each[0].startswith(NOTE_PREFIX))
    parents = {key.removeprefix(NOTE_PREFIX): value.decode() for key, value in notes}
    for name, parent in sorted(parents.items()):
        in_use = windows.read(Series.USED, name, store.now_ms) or windows.held(Series.USED, name)
        if name in store.tree or not (in_use or name in parents.values()):
            store.set_note(NOTE_PREFIX + name, None)
        elif (successor := store.catalog.present_name(name)) in store.tree:
            # For the day when the successor no longer lists this name.
            store.set_note(NOTE_PREFIX + name, successor.encode())
        elif in_use and (heir := _nearest_that_remains(store, parents, parent)):
            heir.names.append(name)


def _nearest_that_remains(store: Store, parents: Mapping[str, str], name: str) -> QueueNode | None:
    for _ in range(MAX_DEPTH):
        if queue := store.tree.get(store.catalog.present_name(name)):
            return queue
        name = parents.get(name, "")
    return None
