"""The base of every domain value, and the one way to change one."""

import msgspec
from msgspec.structs import replace

__all__ = ["Resources", "Value", "fingerprint", "replace"]

Resources = dict[str, int]

_ordered = msgspec.msgpack.Encoder(order="deterministic")


class Value(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An immutable, slotted record. Copies share its dictionaries, so nothing may write to them."""


def fingerprint(value: object) -> bytes:
    """A hashable key that is equal for equal values, dictionaries included."""
    return _ordered.encode(value)
