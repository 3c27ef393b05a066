"""The base of every domain value, and the one way to change one."""

from typing import TypeVar

import msgspec
from msgspec.structs import replace

__all__ = ["Resources", "Value", "count", "fingerprint", "replace"]

K = TypeVar("K")
Resources = dict[str, int]

_ordered = msgspec.msgpack.Encoder(order="deterministic")


class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable, slotted record. Copies share its dictionaries, so nothing may write to them."""


def fingerprint(value: object) -> bytes:
    """A hashable key that is equal for equal values, dictionaries included."""
    return _ordered.encode(value)


def count(counts: dict[K, int], key: K, change: int) -> None:
    """Changes a count, and lists only the keys whose count is not zero."""
    counts[key] = counts.get(key, 0) + change
    if not counts[key]:
        del counts[key]
