"""A kubelet's check that a pod fits its node. It shares no code with the scheduler that it checks."""

import math
import re
from collections import Counter
from fractions import Fraction
from typing import Any

_QUANTITY = re.compile(r"(.+?)([KMGTPE]i|[numkMGTPE])?")
_SCALE = {
    **{suffix: Fraction(1000) ** power for power, suffix in enumerate([*"num", None, *"kMGTPE"], start=-3)},
    **{f"{letter}i": Fraction(1024) ** power for power, letter in enumerate("KMGTPE", start=1)},
}


def amounts(quantities: dict[str, str]) -> Counter[str]:
    """Millicores of CPU and whole units of the rest, from quantities that the API server has accepted."""
    result: Counter[str] = Counter()
    for resource, text in quantities.items():
        match = _QUANTITY.fullmatch(text)
        assert match, text
        result[resource] = math.ceil(Fraction(match[1]) * _SCALE[match[2]] * (1000 if resource == "cpu" else 1))
    return result


def _requests(holder: dict[str, Any]) -> Counter[str]:
    return amounts(holder.get("resources", {}).get("requests", {}))


def pod_size(spec: dict[str, Any]) -> Counter[str]:
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers", ()):
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
        else:
            peak |= sidecars + _requests(container)
    peak |= sum(map(_requests, spec["containers"]), sidecars)
    for resource, amount in _requests(spec).items():
        peak[resource] = amount
    return Counter(pods=1) + peak + amounts(spec.get("overhead", {}))


def rejection(size: Counter[str], used: Counter[str], allocatable: Counter[str]) -> dict[str, str] | None:
    """The status of a pod that does not fit."""
    for resource, amount in size.items():
        if used[resource] + amount > allocatable[resource]:
            return {
                "phase": "Failed",
                "reason": f"OutOf{resource}",
                "message": f"Pod was rejected: it asks for {amount} of {resource}, "
                f"and {used[resource]} of the node's {allocatable[resource]} are in use",
            }
    return None
