"""Splits a record's state into stored objects, and puts stored objects back into records."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from moorage.model.validation import require
from moorage.v1 import config_pb2
from moorage.v1.ledger_pb2 import Record
from moorage_ledger.keys import key_of

_CONFIG_KINDS = {f"config.{field.name}": attrgetter("name") for field in config_pb2.Config.DESCRIPTOR.fields}
_OTHER_KINDS = {
    "nodes": attrgetter("name"),
    "workloads": attrgetter("spec.uid"),
    "receipts": attrgetter("request_id"),
    "notes": attrgetter("key"),
}
# Each kind is a path in Record, with how to name one of its objects. Load keeps this order.
KINDS: dict[str, Callable[[Any], str]] = {**_CONFIG_KINDS, **_OTHER_KINDS}


def changes(record: Record) -> dict[tuple[str, bytes], bytes | None]:
    """The new bytes of each object by kind and key, with None for one that is removed."""
    # A field added inside an object survives in its bytes. A whole new list would be lost without a word.
    unknown = len(UnknownFieldSet(record)) + len(UnknownFieldSet(record.config))
    require(not unknown, "record", "has a kind of object that this ledger does not know. Upgrade the ledger first.")
    changed: dict[tuple[str, bytes], bytes | None] = {
        (f"config.{ref.kind}", key_of(ref.name)): None
        for ref in record.removed_config
        if f"config.{ref.kind}" in _CONFIG_KINDS
    }
    for kind in _OTHER_KINDS:
        for name in getattr(record, f"removed_{kind}"):
            changed[kind, key_of(name)] = None
    for kind, name_of in KINDS.items():
        for item in attrgetter(kind)(record):
            changed[kind, key_of(name_of(item))] = item.SerializeToString()
    return changed


def record_of(kind: str, bodies: list[bytes]) -> Record:
    record = Record()
    add = attrgetter(kind)(record).add
    for body in bodies:
        add().MergeFromString(body)
    return record
