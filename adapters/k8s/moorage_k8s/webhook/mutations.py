"""Evaluates a policy's mutation, which is the same CEL that an API server would be given."""

import json
from collections.abc import Awaitable, Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from cel_expr_python import cel
from cel_expr_python.ext.ext_optional import ExtOptional
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, struct_pb2

from moorage_k8s.client.metadata import Json

_VARIABLES = ("object", "oldObject", "request", "params", "authorizer")


class Permission(NamedTuple):
    """What a policy asks of `authorizer`, in the words of a SubjectAccessReview."""

    verb: str
    group: str = ""
    resource: str = ""
    subresource: str = ""
    namespace: str = ""


class MutationError(Exception):
    pass


@cache
def _pool_with_json_patch() -> descriptor_pool.DescriptorPool:
    """Kubernetes gives mutations the type JSONPatch."""
    pool = descriptor_pool.Default()
    file = descriptor_pb2.FileDescriptorProto(name="json_patch.proto", dependency=[struct_pb2.DESCRIPTOR.name])
    fields, kinds = file.message_type.add(name="JSONPatch").field, descriptor_pb2.FieldDescriptorProto
    fields.add(name="op", number=1, type=kinds.TYPE_STRING)
    fields.add(name="path", number=2, type=kinds.TYPE_STRING)
    fields.add(name="value", number=3, type=kinds.TYPE_MESSAGE, type_name=".google.protobuf.Value")
    pool.Add(file)
    return pool


def _declared(name: str, parameters: list[cel.Type], result: cel.Type, body: Callable[..., Any]) -> cel.FunctionDecl:
    is_method = "." not in name
    return cel.FunctionDecl(name, [cel.Overload(name, result, parameters, is_method, body)])


def _narrowed(field: str, question: Json, value: str) -> Json:
    return question | {field: value}


def _without_nulls(value: Any) -> Any:
    """To the API server's own CEL, a field that is null is absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _number(text: str) -> float:
    """A protobuf Value has no integers, and Kubernetes takes no 1.0 for one."""
    return int(number) if (number := float(text)).is_integer() else number


class Mutations:
    def __init__(self) -> None:
        kinds, text = cel.Type, cel.Type.STRING
        functions = [
            _declared("jsonpatch.escapeKey", [text], text, lambda key: key.replace("~", "~0").replace("/", "~1")),
            _declared("indexOf", [kinds.LIST, text], kinds.INT, list.index),
            *(
                _declared(each, [kinds.MAP, text], kinds.MAP, partial(_narrowed, each))
                for each in Permission._fields[1:]
            ),
            _declared("check", [kinds.MAP, text], kinds.MAP, partial(_narrowed, "verb")),
            _declared("allowed", [kinds.MAP], kinds.BOOL, self._allowed),
        ]
        variables = dict.fromkeys(_VARIABLES, kinds.DYN)
        self._env = cel.NewEnv(_pool_with_json_patch(), None, variables, [ExtOptional()], functions=functions)
        self._compiled = lru_cache(maxsize=256)(partial(self._env.compile, disable_check=True))
        # Those of the evaluation that is under way. None stands for one that has yet to be looked up.
        self._permissions: dict[Permission, bool | None] = {}

    def _allowed(self, question: Json) -> bool:
        return bool(self._permissions.setdefault(Permission(**question), None))

    async def patch(
        self, expression: str, request: Json, params: Json, is_allowed: Callable[[Permission], Awaitable[bool]]
    ) -> list[Json]:
        """CEL cannot wait for the API server, so it runs again once the permissions that it asked about are known."""
        request = _without_nulls(request)
        objects = {each: request.pop(each, {}) for each in ("object", "oldObject")}
        data = objects | {"request": request, "params": params, "authorizer": {}}
        permissions: dict[Permission, bool | None] = {}
        while True:
            self._permissions = permissions
            result = self._compiled(expression).eval(data=data)
            if not (unknown := [each for each, answer in permissions.items() if answer is None]):
                break
            permissions |= {each: await is_allowed(each) for each in unknown}
        operations: Any = result.plain_value()
        if result.type() == cel.Type.ERROR:
            raise MutationError(operations)
        return [json.loads(json_format.MessageToJson(each), parse_float=_number) for each in operations]
