"""Which resources are accelerators, and what each is worth. Whatever counts GPUs asks here.

Amounts are whole thousandths of a GPU, called `milli_gpus`, so that sums are exact.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from msgspec.structs import force_setattr

from moorage.model.fleet import GPU, PodSet
from moorage.model.value import Resources, Value

MILLI_PER_GPU = 1_000
# Amounts stop here, so that the largest request that is valid still fits a message.
MAX_MILLI_GPUS = 2**62
_MIG_SLICES_PER_GPU = 7

# In GPUs. A name that ends in * stands for all that begin so.
DEFAULT_WORTHS: dict[str, float] = {
    GPU: 1,
    "nvidia.com/gpu.shared": 1,
    "amd.com/gpu": 1,
    "gpu.intel.com/i915": 1,
    "gpu.intel.com/xe": 1,
    "google.com/tpu": 1,
    "aws.amazon.com/neuron": 1,
    "aws.amazon.com/neurondevice": 1,
    "aws.amazon.com/neuroncore": 0.5,
    "habana.ai/gaudi": 1,
    **{f"nvidia.com/mig-{n}g.*": n / _MIG_SLICES_PER_GPU for n in range(1, _MIG_SLICES_PER_GPU + 1)},
}
# The DRA drivers of accelerators. Each has a DeviceClass of its own name, whose devices count as this resource.
DEVICE_CLASSES = {
    "gpu.nvidia.com": GPU,
    "gpu.amd.com": "amd.com/gpu",
    "gpu.intel.com": "gpu.intel.com/i915",
    "tpu.google.com": "google.com/tpu",
    "neuron.aws.com": "aws.amazon.com/neuron",
}


class Accelerators:
    def __init__(self, worths: Mapping[str, float] | None = None) -> None:
        """`worths` are those of the settings. They add to the defaults, and 0 takes a resource off the list."""
        self.configured = dict(worths or {})
        self.worths = DEFAULT_WORTHS | self.configured
        self.worth = lru_cache(maxsize=4_096)(self._worth)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Accelerators) and self.worths == other.worths

    def _worth(self, resource: str) -> int:
        """Of one unit, in thousandths. It is rounded down, so that a GPU's slices never add up to more than it."""
        patterns = [name for name in self.worths if name.endswith("*") and resource.startswith(name[:-1])]
        name = resource if resource in self.worths else max(patterns, key=len, default="")
        return int(round(self.worths.get(name, 0) * MILLI_PER_GPU, 6))

    def milli_gpus(self, resources: Resources) -> int:
        """Of a pod's requests, a node's capacity, or any other amounts."""
        worth = self.worth
        total = 0
        for resource, amount in resources.items():
            total += amount * worth(resource)
        return total if total < MAX_MILLI_GPUS else MAX_MILLI_GPUS

    def devices(self, resources: Resources) -> int:
        """How many units of accelerators these are, whatever each is worth."""
        return sum([amount for resource, amount in resources.items() if self.worth(resource)])

    def among(self, resources: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(filter(self.worth, resources)))

    def of_gang(self, pod_sets: tuple[PodSet, ...]) -> int:
        return bounded(sum([each.count * self.milli_gpus(each.requests) for each in pod_sets]))


DEFAULT_ACCELERATORS = Accelerators()


def bounded(milli_gpus: int) -> int:
    """For a sum that goes into a message."""
    return min(milli_gpus, MAX_MILLI_GPUS)


def fill_milli_gpus(value: Value, *whole_fields: str) -> None:
    """For `__post_init__`. A value that was stored with whole GPUs alone gets their thousandths."""
    for field in whole_fields:
        exact_field = field.replace("gpus", "milli_gpus")
        if not getattr(value, exact_field):
            force_setattr(value, exact_field, bounded(getattr(value, field) * MILLI_PER_GPU))


def whole_gpus(milli_gpus: int) -> int:
    """Rounded up, for the API's fields that count whole GPUs."""
    return -(-milli_gpus // MILLI_PER_GPU)


def shown_gpus(milli_gpus: float) -> str:
    """Such as 1,024 or 0.14."""
    decimals = 3 if 0 < milli_gpus < 10 else 2
    return f"{milli_gpus / MILLI_PER_GPU:,.{decimals}f}".rstrip("0").rstrip(".")
