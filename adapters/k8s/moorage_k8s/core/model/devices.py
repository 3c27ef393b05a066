"""Counts the devices that pods claim through DRA as resources, so that quota and placement see them.

kube-scheduler allocates the devices. Moorage only chooses a node on which there must be enough that suit.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b

from moorage.model.fleet import (
    DEVICE_CLASS_RESOURCE,
    DEVICES_LABEL,
    SELECTED_DEVICES_LABEL,
    PodSet,
    Requirement,
    Selector,
    TopologyRequest,
)
from moorage.model.topologies import CLIQUE
from moorage.model.value import Value, fingerprint, replace
from moorage_k8s.core.model.affinity import both
from moorage_k8s.core.model.objects import DeviceClaimRef, Uncounted

# A pod with a device of this class takes part in one of NVIDIA's ComputeDomains.
_CHANNEL_CLASS = "compute-domain-default-channel.nvidia.com"
_CLIQUE_GROUP = "compute-domain"
_MAX_CLASS_IN_LABEL = 48


class DeviceFilter(Value, frozen=True):
    """The devices of a class for which some CEL selectors hold."""

    device_class: str = ""
    selectors: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """Of the nodes that have devices of the class, and none that fails a selector."""
        digest = blake2b(fingerprint(self), digest_size=6).hexdigest()
        prefix = SELECTED_DEVICES_LABEL if self.selectors else DEVICES_LABEL
        return f"{prefix}{self.device_class[:_MAX_CLASS_IN_LABEL]}-{digest}"


def only_claimed_label(resource: str) -> str:
    """Of the nodes that have this resource from DRA alone, and not from a device plugin."""
    return f"{DEVICES_LABEL}only-through-dra-{resource.replace('/', '.')}"


class DeviceRequest(Value, frozen=True):
    name: str = ""
    # Several for `firstAvailable`.
    choices: tuple[DeviceFilter, ...] = ()
    # None if it asks for all of a node's, or if its choices differ in number.
    count: int | None = 1


class DeviceClaim(Value, frozen=True):
    """A ResourceClaim, or a template of one."""

    requests: tuple[DeviceRequest, ...] = ()
    # By class: how many devices it has been given.
    allocated: dict[str, int] = {}


class DeviceClass(Value, frozen=True):
    # Empty if it stands for none. Its devices then count under its own name, and no quota need cover them.
    resource: str = ""
    # Each of its devices is on one node, and goes to one claim.
    is_countable: bool = True
    # It stands for no resource, although its devices are accelerators or count through another class.
    needs_a_resource: bool = False
    # The name by which a container's plain request gets its devices.
    extended_resource: str = ""


@dataclass(slots=True)
class Devices:
    classes: dict[str, DeviceClass] = field(default_factory=dict)
    # By namespace, and then by name.
    claims: dict[str, dict[str, DeviceClaim]] = field(default_factory=dict)
    templates: dict[str, dict[str, DeviceClaim]] = field(default_factory=dict)
    # Those in use for which no node is labelled, each with the reason.
    unusable_filters: dict[DeviceFilter, str] = field(default_factory=dict)
    # The resources that some node has from DRA alone.
    only_claimed: frozenset[str] = frozenset()
    # The extended resources whose pods the admission policies leave to kube-scheduler.
    delegated: frozenset[str] = frozenset()
    has_cliques: bool = False

    def resource_of(self, device_class: str) -> str:
        known = self.classes.get(device_class)
        return known.resource if known and known.resource else DEVICE_CLASS_RESOURCE + device_class

    def counted_as(self, requested: str) -> str:
        """A container can ask for a class's devices too, by the class's name or by its extended resource."""
        if requested.startswith(DEVICE_CLASS_RESOURCE):
            return self.resource_of(requested.removeprefix(DEVICE_CLASS_RESOURCE))
        serving = (each.resource for each in self.classes.values() if each.extended_resource == requested)
        return next(serving, requested) if requested in self.delegated else requested


class _UncountedError(Exception):
    def __init__(self, why: str, *, for_good: bool) -> None:
        self.uncounted = Uncounted(why, for_good)


def _why_uncountable(devices: Devices, request: DeviceRequest, is_shared: bool) -> str:
    wanted = request.choices[0]
    if len(set(request.choices)) > 1:
        return "has a choice of devices"
    if request.count is None:
        return "asks for no fixed number of devices"
    if is_shared:
        return "would be shared by several pods"
    if not devices.classes[wanted.device_class].is_countable:
        return "asks for devices that are shared, or on no one node"
    return devices.unusable_filters.get(wanted, "")


def _check_mapped(devices: Devices, title: str, names: Iterable[str]) -> None:
    for name in names:
        if name in devices.classes and devices.classes[name].needs_a_resource:
            why = f'{title}, as its DeviceClass "{name}" stands for no resource. Map it in deviceClasses of Settings'
            raise _UncountedError(why, for_good=True)


def _counted(devices: Devices, title: str, claim: DeviceClaim, is_shared: bool) -> Iterator[tuple[DeviceFilter, int]]:
    """Devices that stand for no resource are left to kube-scheduler where they cannot be counted."""
    for request in claim.requests:
        names = [each.device_class for each in request.choices]
        if missing := next((each for each in names if each not in devices.classes), None):
            raise _UncountedError(f'The DeviceClass "{missing}" of {title} does not exist.', for_good=False)
        _check_mapped(devices, title, names)
        if not (why := _why_uncountable(devices, request, is_shared)):
            yield request.choices[0], request.count or 0
        elif any(devices.classes[each].resource for each in names):
            raise _UncountedError(f'{title}, whose request "{request.name}" {why}', for_good=True)


def _find(devices: Devices, namespace: str, ref: DeviceClaimRef, *, of_a_pod: bool) -> tuple[str, DeviceClaim]:
    """A pod goes by the claim that was made for it, since its template may have been replaced since."""
    by_template = not (ref.claim or of_a_pod)
    table, name = (devices.templates, ref.template) if by_template else (devices.claims, ref.claim)
    title = f'the ResourceClaimTemplate "{ref.template}"' if ref.template else f'the ResourceClaim "{ref.claim}"'
    if found := table.get(namespace, {}).get(name):
        return title, found
    if not by_template and ref.template in devices.templates.get(namespace, {}):
        raise _UncountedError(f"It waits for a claim to be made from {title}.", for_good=False)
    raise _UncountedError(f"It waits for {title}, which does not exist.", for_good=False)


def _with_plain_requests(devices: Devices, pod_set: PodSet, is_delegated: bool | None) -> PodSet:
    """`is_delegated` is None for pods that do not exist yet."""
    requests: Counter[str] = Counter()
    for name, amount in pod_set.requests.items():
        requests[devices.counted_as(name)] += amount
    served = devices.delegated if is_delegated is not False else frozenset()
    unserved = sorted(devices.only_claimed.intersection(pod_set.requests) - served)
    unserved = [each for each in unserved if not each.startswith(DEVICE_CLASS_RESOURCE) or is_delegated is False]
    if unserved:
        # The kubelet would start the pod without its devices.
        elsewhere = Selector(tuple(Requirement(only_claimed_label(each), "DoesNotExist") for each in unserved))
        pod_set = replace(pod_set, node_affinity=both(pod_set.node_affinity, (elsewhere,)))
    return pod_set if requests == pod_set.requests else replace(pod_set, requests=dict(requests))


def with_claims(
    devices: Devices, namespace: str, pod_set: PodSet, refs: Iterable[DeviceClaimRef], is_delegated: bool | None = None
) -> tuple[PodSet, Uncounted | None]:
    """For a pod that waits, or with `is_delegated` left out, for a template."""
    pod_set = _with_plain_requests(devices, pod_set, is_delegated)
    requests, labels = Counter(pod_set.requests), {}
    try:
        for name in (each for each in requests if each.startswith(DEVICE_CLASS_RESOURCE)):
            _check_mapped(devices, f"the request {name}", [name.removeprefix(DEVICE_CLASS_RESOURCE)])
        for ref in refs:
            title, claim = _find(devices, namespace, ref, of_a_pod=is_delegated is not None)
            is_shared = not ref.template and (pod_set.count > 1 or bool(claim.allocated and is_delegated is not None))
            for wanted, count in _counted(devices, title, claim, is_shared):
                requests[devices.resource_of(wanted.device_class)] += count
                labels[wanted.label] = "true"
    except _UncountedError as error:
        return pod_set, error.uncounted
    if not labels:
        return pod_set, None
    return replace(pod_set, requests=dict(requests), node_selector=pod_set.node_selector | labels), None


def with_held_devices(devices: Devices, namespace: str, pod_set: PodSet, refs: Iterable[DeviceClaimRef]) -> PodSet:
    """For a pod that has a node. Its claims may be on their way to being allocated."""
    requests = Counter(_with_plain_requests(devices, pod_set, is_delegated=True).requests)
    for claim in filter(None, (devices.claims.get(namespace, {}).get(ref.claim) for ref in refs)):
        asked = ((each.choices[0].device_class, each.count or 0) for each in claim.requests if len(each.choices) == 1)
        for name, count in claim.allocated.items() or asked:
            if count and name in devices.classes and devices.classes[name].is_countable:
                requests[devices.resource_of(name)] += count
    return pod_set if requests == pod_set.requests else replace(pod_set, requests=dict(requests))


def within_one_clique(devices: Devices, pod_sets: tuple[PodSet, ...]) -> tuple[PodSet, ...]:
    """A ComputeDomain's pods reach each other over NVLink only inside a clique. Their own topology overrides this."""
    channel = devices.resource_of(_CHANNEL_CLASS)
    members = [each for each in pod_sets if channel in each.requests]
    has_own_topology = any(each.topology != TopologyRequest() for each in members)
    if not devices.has_cliques or has_own_topology or sum(each.count for each in members) < 2:
        return pod_sets
    together = TopologyRequest(CLIQUE, group=_CLIQUE_GROUP if len(members) > 1 else "")
    return tuple(replace(each, topology=together) if channel in each.requests else each for each in pod_sets)
