"""Reads Kubernetes quantities as integers: millicores for cpu, and whole units for the rest."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from moorage.manifests.parsing.fields import Field, quoted
from moorage.model.errors import Reason
from moorage.model.quantities import shown
from moorage.model.validation import MAX_QUANTITY
from moorage.model.value import Resources

_SCALES = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), start=-3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}
_MAX_WEIGHT = 10**18
# The lengths are bounded so that no quantity is slow to refuse.
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,64}(?:\.[0-9]{0,64})?|\.[0-9]{1,64}))(?:[eE]([+-]?[0-9]{1,3})|([numkMGTPE]|[KMGTPE]i)?)"
)


@lru_cache(maxsize=4096)
def _exact(text: str) -> Fraction | None:
    found = _QUANTITY.fullmatch(text)
    if not found:
        return None
    number, exponent, suffix = found.groups(default="")
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SCALES[suffix])


def exact_quantity(field: Field) -> Fraction:
    if isinstance(field.required().value, dict | list):
        raise field.error("must be a quantity, such as 8, 500m or 64Gi.")
    amount = _exact(str(field.value).strip())
    if amount is None:
        raise field.error(f"{quoted(field.value)} is not a quantity. Write it like 8, 500m or 64Gi.")
    if amount < 0:
        raise field.error(f"{field.value} is negative. Give 0 or more.")
    return amount


def quantity(field: Field, resource: str, limit: int | None = MAX_QUANTITY) -> int:
    """Rounds up, as Kubernetes does."""
    exact = exact_quantity(field)
    if "/" in resource and exact.denominator != 1:
        raise field.error(f"{field.value} is not a whole number, and {resource} cannot be divided.")
    amount = math.ceil(exact * 1000 if resource == "cpu" else exact)
    if limit is not None and amount > limit:
        raise field.error(f"{field.value} is above the limit of {shown(limit, resource)}.", Reason.LIMIT_EXCEEDED)
    return amount


def weight(field: Field) -> float:
    exact = exact_quantity(field)
    if exact > _MAX_WEIGHT:
        raise field.error(f"{field.value} is above the limit of 1e18.", Reason.LIMIT_EXCEEDED)
    return float(exact)


def resources(field: Field) -> Resources:
    return {name: quantity(amount, name) for name, amount in field.entries().items()}
