"""A kubelet's check that a pod fits its node. It shares no code with the scheduler that it checks."""

import math
import re
from collections import Counter
from fractions import Fraction
from typing import Any

from moorage_sandbox.pod_status import rejected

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
    """The status of a pod that does not fit.

    An extended resource is taken to come from a device plugin, whose devices a kubelet allocates before it counts
    anything else. It ignores one that the node does not list.
    """
    short = [
        resource for resource, amount in size.items() if amount and used[resource] + amount > allocatable[resource]
    ]
    for resource in short:
        if "/" in resource and resource in allocatable:
            cause = _device_shortage(resource, size[resource], used[resource], allocatable[resource])
            return rejected("UnexpectedAdmissionError", f"Allocate failed due to {cause}, which is unexpected")
    for resource in short:
        if "/" not in resource:
            counts = f"requested: {size[resource]}, used: {used[resource]}, capacity: {allocatable[resource]}"
            return rejected(f"OutOf{resource}", f"Node didn't have enough resource: {resource}, {counts}")
    return None


def _device_shortage(resource: str, requested: int, used: int, healthy: int) -> str:
    if not healthy:
        return f"no healthy devices present; cannot allocate unhealthy devices {resource}"
    available = max(healthy - used, 0)
    return f"requested number of devices unavailable for {resource}. Requested: {requested}, Available: {available}"
