"""Works out from DeviceClasses and ResourceSlices which devices each node has, as capacity and as labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from moorage.model.accelerators import DEVICE_CLASSES
from moorage.model.fleet import Node
from moorage.model.value import Resources, Value, count, replace
from moorage_k8s.cache.device_selectors import Device, can_evaluate, selects
from moorage_k8s.core.model.devices import DeviceClass, DeviceFilter, Devices, only_claimed_label
from moorage_k8s.core.model.indexes import unindex

# Each set of selectors is a label on nodes, and a node has at most 1,024.
MAX_FILTERS, MAX_FILTERS_PER_NAMESPACE = 512, 32
# The place of devices that belong to no one node.
_NO_NODE = ""


class ClassSpec(Value, frozen=True):
    selectors: tuple[str, ...] = ()
    extended_resource: str = ""


class Slice(Value, frozen=True):
    node: str = _NO_NODE
    # Its driver's name and its pool's.
    pool: tuple[str, str] = ("", "")
    generation: int = 0
    devices: tuple[Device, ...] = ()


class _Trait(Enum):
    COUNTABLE = auto()
    UNCOUNTABLE = auto()
    NEEDS_A_RESOURCE = auto()


class _NodeDevices(NamedTuple):
    capacity: Resources
    labels: dict[str, str]
    # What its devices show about their classes.
    traits: frozenset[tuple[str, _Trait]]


def _current(slices: Iterable[Slice]) -> Iterator[Device]:
    """Only a pool's latest generation counts."""
    listed = sorted(slices, key=lambda each: each.generation)
    latest = {each.pool: each.generation for each in listed}
    return (device for each in listed if each.generation == latest[each.pool] for device in each.devices)


def _all_hold(selectors: tuple[str, ...], device: Device) -> bool:
    return all(selects(each, device) for each in selectors)


class DeviceInventory:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self.class_specs: dict[str, ClassSpec] = {}
        self.slices: dict[str, Slice] = {}
        self._slices_on: dict[str, dict[str, Slice]] = {}
        # By namespace: how many of its claims and templates have each set of selectors.
        self._filters_in: dict[str, dict[DeviceFilter, int]] = {}
        self._filters: list[DeviceFilter] = []
        self._mapped: Mapping[str, str] = {}
        self._on_node: dict[str, _NodeDevices] = {}
        self._traits: dict[tuple[str, _Trait], int] = {}
        self._stale_nodes: set[str] = set()
        self._all_stale = False

    def set_class(self, name: str, spec: ClassSpec | None) -> None:
        self._all_stale |= self.class_specs.pop(name, None) != spec
        if spec:
            self.class_specs[name] = spec

    def set_mapping(self, mapped: Mapping[str, str]) -> None:
        self._all_stale |= mapped != self._mapped
        self._mapped = mapped

    def set_slice(self, name: str, new: Slice | None) -> None:
        if old := self.slices.pop(name, None):
            unindex(self._slices_on, old.node, name)
        if new:
            self.slices[name] = self._slices_on.setdefault(new.node, {})[name] = new
        if old != new:
            self._stale_nodes.update(each.node for each in (old, new) if each)

    def count_filter(self, namespace: str, wanted: DeviceFilter, sign: int) -> None:
        if wanted.selectors:
            counts = self._filters_in.setdefault(namespace, {})
            self._all_stale |= wanted not in counts
            count(counts, wanted, sign)

    @property
    def is_stale(self) -> bool:
        return self._all_stale or bool(self._stale_nodes)

    def refresh(self) -> tuple[set[str], bool]:
        """Returns the nodes whose devices have changed, and whether claims may now count otherwise."""
        devices, everything = self._devices, self._all_stale
        before, stale = devices.classes, self._stale_nodes | (self._slices_on.keys() if everything else set())
        self._stale_nodes, self._all_stale = set(), False
        if everything:
            devices.classes = {
                name: DeviceClass(self._resource_of(name), extended_resource=spec.extended_resource)
                for name, spec in self.class_specs.items()
            }
            self._choose_filters()
        changed = {name for name in stale if self._recount(name)}
        devices.classes = {
            name: replace(
                each,
                is_countable=self._is_countable(name),
                needs_a_resource=not each.resource and self._is_of_accelerators(name),
            )
            for name, each in devices.classes.items()
        }
        return changed - {_NO_NODE}, everything or devices.classes != before

    def _resource_of(self, name: str) -> str:
        return self._mapped.get(name) or self.class_specs[name].extended_resource or DEVICE_CLASSES.get(name, "")

    def _can_evaluate(self, name: str) -> bool:
        return all(map(can_evaluate, self.class_specs[name].selectors))

    def _is_countable(self, name: str) -> bool:
        """Where only some of its devices are not, those are left out."""
        none_is = (name, _Trait.UNCOUNTABLE) in self._traits and (name, _Trait.COUNTABLE) not in self._traits
        return self._can_evaluate(name) and not none_is

    def _is_of_accelerators(self, name: str) -> bool:
        """A class that cannot be evaluated might be."""
        return (name, _Trait.NEEDS_A_RESOURCE) in self._traits or not self._can_evaluate(name)

    def _choose_filters(self) -> None:
        in_use = dict.fromkeys(each for counts in self._filters_in.values() for each in counts)
        readable = {each for each in in_use if all(map(can_evaluate, each.selectors))}
        allowed = (each for counts in self._filters_in.values() for each in islice(counts, MAX_FILTERS_PER_NAMESPACE))
        self._filters = list(dict.fromkeys(filter(readable.__contains__, allowed)))[:MAX_FILTERS]
        too_many = f"has selectors past the limit of {MAX_FILTERS_PER_NAMESPACE} different ones in a namespace"
        self._devices.unusable_filters = {
            each: too_many if each in readable else "has a selector that Moorage cannot evaluate"
            for each in in_use.keys() - self._filters
        }

    def _recount(self, node: str) -> bool:
        before = self._on_node.pop(node, None)
        after = self._count(node) if node in self._slices_on else None
        if after:
            self._on_node[node] = after
        for counted, sign in ((before, -1), (after, +1)):
            for trait in counted.traits if counted else ():
                count(self._traits, trait, sign)
        return before != after

    def _count(self, node: str) -> _NodeDevices:
        classes, capacity = self._devices.classes, Counter[str]()
        members: dict[str, list[Device]] = {}
        traits: set[tuple[str, _Trait]] = set()
        for device in _current(self._slices_on[node].values()):
            names = [name for name, spec in self.class_specs.items() if _all_hold(spec.selectors, device)]
            if device.driver in DEVICE_CLASSES or any(classes[each].resource for each in names):
                traits.update((each, _Trait.NEEDS_A_RESOURCE) for each in names)
            if device.is_shared or node == _NO_NODE:
                traits.update((each, _Trait.UNCOUNTABLE) for each in names)
                continue
            traits.update((each, _Trait.COUNTABLE) for each in names)
            capacity.update(set(map(self._devices.resource_of, names)))
            for each in names:
                members.setdefault(each, []).append(device)
        filters = (*map(DeviceFilter, members), *(each for each in self._filters if each.device_class in members))
        suiting = (each for each in filters if all(_all_hold(each.selectors, d) for d in members[each.device_class]))
        return _NodeDevices(dict(capacity), {each.label: "true" for each in suiting}, frozenset(traits))

    def with_devices(self, node: Node) -> tuple[Node, list[str]]:
        """And the resources that it has from DRA alone. What a device plugin serves too is the same devices."""
        if not (found := self._on_node.get(node.name)):
            return node, []
        only_claimed = [each for each in found.capacity if not node.allocatable.get(each)]
        labels = node.labels | found.labels | dict.fromkeys(map(only_claimed_label, only_claimed), "true")
        allocatable = node.allocatable | {each: found.capacity[each] for each in only_claimed}
        return replace(node, labels=labels, allocatable=allocatable), only_claimed
