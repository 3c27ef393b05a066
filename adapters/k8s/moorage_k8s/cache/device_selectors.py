"""Evaluates the CEL by which DeviceClasses and claims select devices."""

import operator
import re
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.quantities import exact_quantity
from moorage.model.value import Value

if TYPE_CHECKING:
    from cel_expr_python import cel

_KEPT = 4_096
# A selector is evaluated in the reconcile loop, and these can take time without bound.
_LOOPS = re.compile(r"\.\s*(all|exists|exists_one|filter|map)\s*\(")
_QUOTED = re.compile(r"""["']([\w.-]+)["']""")
_VERSION = re.compile(r"[0-9]+")


class Device(Value, frozen=True):
    driver: str = ""
    # By full name, such as gpu.nvidia.com/productName. A quantity is a float, and a version a tuple of numbers.
    attributes: tuple[tuple[str, Any], ...] = ()
    capacity: tuple[tuple[str, float], ...] = ()
    # Several claims may share it.
    is_shared: bool = False


def quantity_of(text: str) -> float:
    return float(exact_quantity(Field(text)))


def version_of(text: str) -> tuple[int, ...]:
    return tuple(map(int, _VERSION.findall(text)[:3]))


@cache
def _environment() -> "cel.Env":
    """Most clusters have no DeviceClass, and need not load this."""
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_bindings, ext_optional, ext_strings

    kinds = cel.Type

    def declared(name: str, result: cel.Type, body: Callable[..., Any], *signatures: list[cel.Type]) -> Any:
        is_method = name not in ("quantity", "semver")
        overloads = (cel.Overload(f"{name}{n}", result, each, is_method, body) for n, each in enumerate(signatures))
        return cel.FunctionDecl(name, list(overloads))

    pairs = [kinds.DOUBLE, kinds.DOUBLE], [kinds.LIST, kinds.LIST]
    parts = enumerate(("major", "minor", "patch"))
    functions = [
        declared("quantity", kinds.DOUBLE, quantity_of, [kinds.STRING]),
        declared("semver", kinds.LIST, lambda text: list(version_of(text)), [kinds.STRING]),
        declared("compareTo", kinds.INT, lambda one, other: (one > other) - (one < other), *pairs),
        declared("isGreaterThan", kinds.BOOL, operator.gt, *pairs),
        declared("isLessThan", kinds.BOOL, operator.lt, *pairs),
        declared("asInteger", kinds.INT, int, [kinds.DOUBLE]),
        *(declared(name, kinds.INT, operator.itemgetter(place), [kinds.LIST]) for place, name in parts),
    ]
    extensions = [ext_bindings.ExtBindings(), ext_optional.ExtOptional(), ext_strings.ExtStrings()]
    return cel.NewEnv(variables={"device": kinds.DYN}, extensions=extensions, functions=functions)


@lru_cache(_KEPT)
def _compiled(selector: str) -> "cel.Expression | None":
    try:
        return None if _LOOPS.search(selector) else _environment().compile(selector)
    except RuntimeError:
        return None


def can_evaluate(selector: str) -> bool:
    return _compiled(selector) is not None


def _by_domain(selector: str, values: tuple[tuple[str, Any], ...]) -> dict[str, dict[str, Any]]:
    """To Kubernetes, a domain that the device lacks is empty."""
    domains: dict[str, dict[str, Any]] = {each: {} for each in _QUOTED.findall(selector)}
    for full_name, value in values:
        domain, _, name = full_name.partition("/")
        domains.setdefault(domain, {})[name] = list(value) if isinstance(value, tuple) else value
    return domains


@lru_cache(_KEPT)
def _holds(selector: str, device: Device) -> bool:
    by_domain, compiled = partial(_by_domain, selector), _compiled(selector)
    shown = {
        "driver": device.driver,
        "attributes": by_domain(device.attributes),
        "capacity": by_domain(device.capacity),
        "allowMultipleAllocations": device.is_shared,
    }
    return compiled is not None and compiled.eval(data={"device": shown}).value() is True


def selects(selector: str, device: Device) -> bool:
    """Leaves out the attributes that the selector does not name, so that most devices share one evaluation."""
    named = tuple([each for each in device.attributes if each[0].partition("/")[2] in selector])
    return _holds(selector, Device(device.driver, named, device.capacity, device.is_shared))
