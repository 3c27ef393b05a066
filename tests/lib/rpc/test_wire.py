"""Each domain value mirrors the protobuf message of the same name, and crosses the wire unchanged."""

import importlib
import pkgutil
from enum import IntEnum

import msgspec
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from msgspec import inspect

import moorage.model
import moorage.v1
from moorage.model.admission import Observation
from moorage.model.config import Queue
from moorage.model.errors import MoorageError
from moorage.model.fleet import Node, PodSet, Selector
from moorage.model.value import Value
from moorage.rpc.wire import decode, encode
from moorage.v1 import admission_pb2, config_pb2, fleet_pb2


def modules_of(package):
    return [
        importlib.import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]


def defined(base):
    found = {each for module in modules_of(moorage.model) for each in vars(module).values() if isinstance(each, type)}
    # Who calls is known from credentials, and never from a message.
    sent = (each for each in found if each.__module__ != "moorage.model.access")
    own = (each for each in sent if issubclass(each, base) and each is not base)
    return sorted(own, key=lambda each: each.__name__)


FILES = [module.DESCRIPTOR for module in modules_of(moorage.v1) if module.__name__.endswith("_pb2")]
MESSAGES = {name: each for file in FILES for name, each in file.message_types_by_name.items()}
ENUMS = {name: each for file in FILES for name, each in file.enum_types_by_name.items()}
SCALARS = {
    FieldDescriptor.TYPE_STRING: "Str",
    FieldDescriptor.TYPE_BYTES: "Bytes",
    FieldDescriptor.TYPE_BOOL: "Bool",
    FieldDescriptor.TYPE_DOUBLE: "Float",
    FieldDescriptor.TYPE_INT32: "Int",
    FieldDescriptor.TYPE_INT64: "Int",
}
every_value = pytest.mark.parametrize("value_type", defined(Value))


def proto_shape(field):
    named = field.message_type or field.enum_type
    if field.message_type and named.GetOptions().map_entry:
        return "map", *map(proto_shape, named.fields)
    one = named.name if named else SCALARS[field.type]
    return ("repeated", one) if field.is_repeated else one


def model_shape(kind):
    match kind:
        case inspect.DictType():
            return "map", model_shape(kind.key_type), model_shape(kind.value_type)
        case inspect.VarTupleType():
            return "repeated", model_shape(kind.item_type)
        case inspect.UnionType(types=(present, inspect.NoneType())):
            return model_shape(present)
        case inspect.StructType() | inspect.EnumType():
            return kind.cls.__name__
    return type(kind).__name__.removesuffix("Type")


def filled(kind, within=()):
    """A value of the type with nothing left at its default. A type that holds itself does so once."""
    match kind:
        case inspect.DictType():
            return {filled(kind.key_type): filled(kind.value_type)}
        case inspect.VarTupleType():
            return (filled(kind.item_type, within),) * 2
        case inspect.UnionType():
            return filled(kind.types[0], within)
        case inspect.StructType() if kind.cls in within:
            return kind.cls()
        case inspect.StructType():
            return kind.cls(**{field.name: filled(field.type, (*within, kind.cls)) for field in kind.fields})
        case inspect.EnumType():
            return max(kind.cls)
    return {"Str": "日本\0", "Bytes": b"\0\xff", "Bool": True, "Float": 0.1, "Int": -(2**31)}[model_shape(kind)]


def across_the_wire(value):
    message_type = GetMessageClass(MESSAGES[type(value).__name__])
    return decode(message_type.FromString(encode(value, message_type).SerializeToString()), type(value))


def test_the_search_finds_the_model():
    assert {Node, Queue, Observation} <= set(defined(Value))


@every_value
def test_a_value_has_the_fields_of_its_message(value_type):
    model = {field.name: model_shape(field.type) for field in inspect.type_info(value_type).fields}
    assert model == {field.name: proto_shape(field) for field in MESSAGES[value_type.__name__].fields}


@every_value
def test_every_default_is_what_protobuf_leaves_out(value_type):
    """Neither side sends its defaults, so any other default would turn a zero into something else."""
    for field in msgspec.structs.fields(value_type):
        default = getattr(value_type(), field.name)
        assert not default or (isinstance(default, Value) and default == type(default)()), field.name


@every_value
def test_a_value_crosses_the_wire_unchanged(value_type):
    for value in (value_type(), filled(inspect.type_info(value_type))):
        assert across_the_wire(value) == value


@pytest.mark.parametrize("enum", defined(IntEnum))
def test_an_enum_has_the_numbers_of_its_proto(enum):
    values = ENUMS[enum.__name__].values
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    assert {prefix + each.name: each.value for each in enum} == {each.name: each.number for each in values}


def test_an_empty_selector_is_not_a_missing_one():
    assert encode(Queue(namespace_selector=Selector()), config_pb2.Queue).HasField("namespace_selector")
    assert across_the_wire(Queue(namespace_selector=Selector())).namespace_selector == Selector()
    assert across_the_wire(Queue()).namespace_selector is None


def test_an_unknown_enum_number_is_refused_with_its_field():
    with pytest.raises(MoorageError, match="kind") as refused:
        decode(admission_pb2.Observation(kind=99), Observation)
    assert refused.value.reason == "INVALID_FIELD"


@pytest.mark.parametrize(
    "pod_set", [PodSet(count=2**31), PodSet(requests={"cpu": 2**63}), PodSet(count="2"), PodSet(name="\udcff")]
)
def test_what_protobuf_cannot_hold_is_refused(pod_set):
    with pytest.raises(MoorageError) as refused:
        encode(pod_set, fleet_pb2.PodSet)
    assert refused.value.reason == "INVALID_FIELD"
