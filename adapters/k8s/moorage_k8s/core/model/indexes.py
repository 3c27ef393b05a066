"""Updates dictionaries of collections, in which no empty collection is kept."""

from typing import TypeVar

K = TypeVar("K")
M = TypeVar("M")
V = TypeVar("V")


def unindex(index: dict[K, dict[M, V]], key: K, member: M) -> None:
    if key in index:
        index[key].pop(member, None)
        if not index[key]:
            del index[key]


def set_member(sets: dict[K, set[M]], key: K, member: M, present: bool) -> None:
    if present:
        sets.setdefault(key, set()).add(member)
    elif key in sets:
        sets[key].discard(member)
        if not sets[key]:
            del sets[key]
