"""How DRA's classes and devices count, without a cluster."""

from moorage.model.fleet import DEVICE_CLASS_RESOURCE, GPU, Node, PodSet
from moorage_k8s.cache.device_inventory import ClassSpec, DeviceInventory, Slice
from moorage_k8s.cache.device_selectors import Device
from moorage_k8s.core.model.devices import DeviceClaim, DeviceFilter, DeviceRequest, Devices, with_claims
from moorage_k8s.core.model.objects import DeviceClaimRef

DRIVER = "gpu.nvidia.com"


def inventory_of(*, shared_on=(), mapping=None):
    """Two nodes of eight GPUs, which two classes select."""
    inventory = DeviceInventory(devices := Devices(delegated=frozenset({GPU})))
    inventory.set_class(DRIVER, ClassSpec((), GPU))
    inventory.set_class("unmapped", ClassSpec())
    inventory.set_mapping(mapping or {})
    for name in ("n1", "n2"):
        inventory.set_slice(name, Slice(name, (DRIVER, name), 1, (Device(DRIVER, (), (), name in shared_on),) * 8))
    inventory.refresh()
    devices.templates["ns"] = {"two": DeviceClaim((DeviceRequest("gpus", (DeviceFilter(DRIVER),), 2),))}
    return devices, inventory


def test_a_plain_request_for_a_class_of_gpus_that_stands_for_no_resource_is_held():
    _, uncounted = with_claims(inventory_of()[0], "ns", PodSet("main", 1, {f"{DEVICE_CLASS_RESOURCE}unmapped": 7}), ())
    assert '"unmapped" stands for no resource' in str(uncounted)


def test_one_node_with_shared_devices_is_left_out_and_holds_no_work():
    devices, inventory = inventory_of(shared_on=["n2"])
    pod_set, uncounted = with_claims(devices, "ns", PodSet("main", 1), [DeviceClaimRef("", "two")])
    assert (pod_set.requests, uncounted) == ({GPU: 2}, None)
    assert [inventory.with_devices(Node(name))[0].allocatable.get(GPU) for name in ("n1", "n2")] == [8, None]
    assert with_claims(inventory_of(shared_on=["n1", "n2"])[0], "ns", PodSet("main", 1), [DeviceClaimRef("", "two")])[1]


def test_a_plain_request_counts_as_the_resource_that_its_class_is_mapped_to():
    devices, _ = inventory_of(mapping={DRIVER: "whole-gpus"})
    assert with_claims(devices, "ns", PodSet("main", 1, {GPU: 1}), ())[0].requests == {"whole-gpus": 1}
