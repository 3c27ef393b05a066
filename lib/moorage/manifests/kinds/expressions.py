"""The paths and the CEL expressions by which a declaration reads an object."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar

from cel_expr_python import cel
from cel_expr_python.ext.ext_optional import ExtOptional

from moorage.manifests.parsing.fields import Field, quoted

T = TypeVar("T")
# In a path, these stand for each item of a list and for each entry of a mapping.
EACH_ITEM, EACH_ENTRY = "[]", "*"
Path = tuple[str, ...]

_STEP = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLES = ("object", "self", "conditions")
_NOUNS: dict[type, str] = {int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}


def path_from(field: Field, *, many: bool = False) -> Path:
    """Such as `spec.workers`. With `many`, it may have one `[]` or `.*`."""
    steps = tuple(field.required().text().replace(EACH_ITEM, f".{EACH_ITEM}").split("."))
    wildcards = sum(each in (EACH_ITEM, EACH_ENTRY) for each in steps)
    if wildcards > many or sum(bool(_STEP.fullmatch(each)) for each in steps) + wildcards < len(steps):
        example = "spec.head, spec.groups[] or spec.roles.*" if many else "spec.runPolicy.suspend"
        raise field.error(f"{quoted(field.value)} is not a path such as {example}.")
    return steps


def fields_at(root: Field, path: Path) -> Iterator[Field]:
    """A path with no wildcard gives one field, even if that is absent."""
    if not path:
        yield root
    elif path[0] in (EACH_ITEM, EACH_ENTRY):
        # The API server sorts a mapping, and a file must give the same order.
        listed = root.items() if path[0] == EACH_ITEM else [each for _, each in sorted(root.entries().items())]
        for each in listed:
            yield from fields_at(each, path[1:])
    else:
        yield from fields_at(root[path[0]], path[1:])


def field_at(root: Field, path: Path) -> Field:
    return next(fields_at(root, path))


@cache
def _environment() -> Any:
    return cel.NewEnv(variables=dict.fromkeys(_VARIABLES, cel.Type.DYN), extensions=[ExtOptional()])


@lru_cache(maxsize=512)
def _compiled(text: str) -> Any:
    return _environment().compile(text)


def _as_cel_sees_it(value: Any) -> Any:
    """A null is an absent field."""
    if isinstance(value, dict):
        return {str(key): _as_cel_sees_it(each) for key, each in value.items() if each is not None}
    return list(map(_as_cel_sees_it, value)) if isinstance(value, list) else value


def true_conditions(root: Field) -> dict[str, Field]:
    listed = root["status"]["conditions"].items()
    return {each["type"].text(): each for each in listed if each["status"].value == "True"}


@dataclass(frozen=True, slots=True)
class Expression:
    text: str

    @classmethod
    def read(cls, field: Field, default: object = None) -> "Expression":
        """A number, true or false stands for itself."""
        value = field.value if field.given else default
        if not isinstance(value, str):
            return cls(json.dumps(value))
        try:
            _compiled(value)
        except RuntimeError as error:
            raise field.error(f"is not valid CEL: {' '.join(str(error).split())}") from None
        return cls(value)

    def of(self, wanted: type[T], root: Field, own: Field | None = None) -> T:
        """`own` is what `self` stands for, and where an error is reported."""
        own = own or root
        data = {
            "object": _as_cel_sees_it(root.value) if "object" in self.text else {},
            "self": _as_cel_sees_it(own.value or {}) if "self" in self.text else {},
            "conditions": list(true_conditions(root)) if "conditions" in self.text else [],
        }
        result = _compiled(self.text).eval(data=data)
        if type(value := result.plain_value()) is not wanted:
            found = value if result.type() == cel.Type.ERROR else f"it gives {quoted(value)}"
            raise own.error(f"cannot be read, as `{self.text}` must give {_NOUNS[wanted]}: {found}.")
        return value
