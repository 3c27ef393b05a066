"""Reads and keeps the objects of DRA: DeviceClasses, ResourceSlices, ResourceClaims and their templates."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from moorage.manifests.parsing.fields import Field
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.device_inventory import ClassSpec, Slice
from moorage_k8s.cache.device_selectors import Device, quantity_of, version_of
from moorage_k8s.cache.related import TableStore
from moorage_k8s.client.api import Resource
from moorage_k8s.client.informer import Store
from moorage_k8s.client.metadata import Json
from moorage_k8s.core.model.devices import DeviceClaim, DeviceFilter, DeviceRequest
from moorage_k8s.core.model.job_objects import JobObject


def _resource(plural: str, kind: str) -> Resource:
    return Resource("resource.k8s.io", ("v1", "v1beta2", "v1beta1"), plural, kind, optional=True)


DEVICE_CLASSES, SLICES = _resource("deviceclasses", "DeviceClass"), _resource("resourceslices", "ResourceSlice")
_CLAIMS = _resource("resourceclaims", "ResourceClaim")
_TEMPLATES = _resource("resourceclaimtemplates", "ResourceClaimTemplate")


def _selectors(holder: Field) -> tuple[str, ...]:
    return tuple(each["cel"]["expression"].text() for each in holder["selectors"].items())


def _attribute(value: Json) -> Any:
    kind, held = next(iter(value.items()), ("", None))
    return version_of(str(held)) if kind == "version" else tuple(held) if isinstance(held, list) else held


def _device(driver: str, item: Json) -> Device:
    def full(name: str) -> str:
        return name if "/" in name else f"{driver}/{name}"

    attributes = ((full(name), _attribute(each)) for name, each in item.get("attributes", {}).items())
    capacity = ((full(name), quantity_of(each["value"])) for name, each in item.get("capacity", {}).items())
    return Device(driver, tuple(attributes), tuple(capacity), item.get("allowMultipleAllocations", False))


def _is_usable(device: Json) -> bool:
    return not any(each["effect"] in ("NoSchedule", "NoExecute") for each in device.get("taints", ()))


def read_slice(item: Json) -> Slice:
    spec, pool = item["spec"], item["spec"]["pool"]
    # In v1beta1 a device's fields lie one level down.
    listed = (each.get("basic", each) for each in spec.get("devices", ()))
    devices = tuple(_device(spec["driver"], each) for each in listed if _is_usable(each))
    return Slice(spec.get("nodeName", ""), (spec["driver"], pool["name"]), pool["generation"], devices)


def read_class(item: Json) -> ClassSpec:
    spec = Field(item)["spec"]
    return ClassSpec(_selectors(spec), spec["extendedResourceName"].text())


def _alternatives(request: Field) -> list[Field]:
    """In v1beta1 a request has no `exactly` around its fields."""
    return request["firstAvailable"].items() or [request["exactly"] if request["exactly"].given else request]


def _request(request: Field) -> DeviceRequest:
    alternatives = _alternatives(request)
    counts = {None if each["allocationMode"].text() == "All" else each["count"].integer(1) for each in alternatives}
    choices = tuple(DeviceFilter(each["deviceClassName"].text(), _selectors(each)) for each in alternatives)
    return DeviceRequest(request["name"].text(), choices, counts.pop() if len(counts) == 1 else None)


def _requests(spec: Field) -> list[Field]:
    """Those for an administrator's access take no device from anyone."""
    return [each for each in spec["devices"]["requests"].items() if not _alternatives(each)[0]["adminAccess"].flag()]


def _template(root: Field) -> DeviceClaim:
    return DeviceClaim(tuple(map(_request, _requests(root["spec"]["spec"]))))


def _claim(root: Field) -> DeviceClaim:
    requests, class_of = _requests(root["spec"]), {}
    for request in requests:
        for each in _alternatives(request):
            name = request["name"].text() + (f"/{each['name'].text()}" if request["firstAvailable"].given else "")
            class_of[name] = each["deviceClassName"].text()
    given = (
        class_of.get(each["request"].text()) for each in root["status"]["allocation"]["devices"]["results"].items()
    )
    return DeviceClaim(tuple(map(_request, requests)), dict(Counter(filter(None, given))))


class _ClassStore(Store):
    def __init__(self, cluster: Cluster) -> None:
        self._inventory, self._changes = cluster.inventory, cluster.changes

    def key(self, item: Json) -> str:
        return str(item["metadata"]["name"])

    def stored(self) -> Iterable[str]:
        return self._inventory.class_specs

    def put(self, item: Json) -> None:
        self._set(self.key(item), item)

    def drop(self, key: str) -> None:
        self._set(key, None)

    def _set(self, name: str, item: Json | None) -> None:
        self._inventory.set_class(name, read_class(item) if item else None)
        self._changes.any.set()


class _SliceStore(_ClassStore):
    def stored(self) -> Iterable[str]:
        return self._inventory.slices

    def _set(self, name: str, item: Json | None) -> None:
        self._inventory.set_slice(name, read_slice(item) if item else None)
        self._changes.any.set()


def _has_device_claims(obj: JobObject) -> bool:
    return any(each.device_claims for each in obj.templates)


def _names_a_claim(obj: JobObject) -> bool:
    return any(ref.claim for each in obj.templates for ref in each.device_claims)


class _ClaimStore(TableStore[DeviceClaim]):
    def _changed(self, key: str, old: DeviceClaim | None, new: DeviceClaim | None) -> None:
        namespace, _, name = key.partition("/")
        for claim, sign in ((new, +1), (old, -1)):
            for wanted in (each for request in claim.requests for each in request.choices) if claim else ():
                self._cluster.inventory.count_filter(namespace, wanted, sign)
        self._cluster.pods.note_claim(namespace, name)
        super()._changed(key, old, new)


def stores(cluster: Cluster) -> dict[Resource, Store]:
    devices = cluster.related.devices
    return {
        DEVICE_CLASSES: _ClassStore(cluster),
        SLICES: _SliceStore(cluster),
        _CLAIMS: _ClaimStore(cluster, devices.claims, _claim, _names_a_claim),
        _TEMPLATES: _ClaimStore(cluster, devices.templates, _template, _has_device_claims),
    }
