"""Converts between domain values and the protobuf messages that they mirror field for field."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

import msgspec
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import PodSet
from moorage.model.value import Value
from moorage.model.workload import Wait

V = TypeVar("V", bound=Value)
M = TypeVar("M", bound=Message)

_MAX_CACHED_BYTES = 4_096
# Every node has the same few keys and mostly the same values, which would otherwise be most of the memory.
_interned = lru_cache(maxsize=256)(str)


def encode(value: Value, message_type: type[M]) -> M:
    return message_of(message_type, **fields_of(value))


def fields_of(value: Value) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(value, builtin_types=(bytes,))
    return fields


def message_of(message_type: type[M], /, **fields: object) -> M:
    try:
        return message_type(**fields)
    except (TypeError, ValueError) as error:
        message = f"a {message_type.__name__} cannot hold a value that it was given: {error}."
        raise MoorageError(Reason.INVALID_FIELD, message) from None


def decode(message: Message, value_type: type[V]) -> V:
    try:
        return msgspec.convert(_fields(message), value_type)
    except msgspec.ValidationError as error:
        raise MoorageError(Reason.INVALID_FIELD, str(error)) from None


def _fields(message: Message) -> dict[str, Any]:
    fields = {}
    for field, content in message.ListFields():
        name, read = _reader(field)
        fields[name] = read(content) if read else content
    return fields


def _shared(message: Message, value_type: type[Value]) -> Value:
    """Most pod sets and reasons equal an earlier one, so a cache saves both decoding and memory."""
    encoded = message.SerializeToString()
    if len(encoded) < _MAX_CACHED_BYTES:
        return _read_shared(encoded, type(message).FromString, value_type)
    return msgspec.convert(_fields(message), value_type)


@lru_cache(maxsize=4_096)
def _read_shared(encoded: bytes, parse: Callable[[bytes], Message], value_type: type[Value]) -> Value:
    return msgspec.convert(_fields(parse(encoded)), value_type)


@cache
def _reader(field: FieldDescriptor) -> tuple[str, Callable[[Any], Any] | None]:
    if field.message_type is None:
        return field.name, list if field.is_repeated else None
    if field.message_type.GetOptions().map_entry:
        if field.message_type.fields_by_name["value"].type == FieldDescriptor.TYPE_STRING:
            return field.name, lambda entries: {_interned(key): _interned(entries[key]) for key in entries}
        return field.name, lambda entries: {_interned(key): entries[key] for key in entries}
    if field.message_type.name == PodSet.__name__ and field.is_repeated:
        return field.name, lambda messages: [_shared(each, PodSet) for each in messages]
    if field.message_type.name == Wait.__name__ and not field.is_repeated:
        return field.name, lambda message: _shared(message, Wait)
    if field.is_repeated:
        return field.name, lambda messages: [_fields(each) for each in messages]
    return field.name, _fields
