"""Runs every check. One that cannot be made does not stop the others."""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from moorage.manifests.configuration.config import read_config
from moorage.manifests.nodes import read_node
from moorage.model.accelerators import Accelerators
from moorage.model.config import SETTINGS_NAME, Settings
from moorage.model.errors import MoorageError
from moorage_k8s.cache import definitions
from moorage_k8s.cache.device_inventory import DeviceInventory
from moorage_k8s.cache.device_stores import DEVICE_CLASSES, SLICES, read_class, read_slice
from moorage_k8s.client.api import NODES, Api, ApiError, connect
from moorage_k8s.client.metadata import Json
from moorage_k8s.core.model.devices import Devices
from moorage_k8s.doctor import fleet, installation
from moorage_k8s.doctor.findings import Finding, problem, warning
from moorage_k8s.install.autoscalers import find_autoscaler

T = TypeVar("T")
Findings = dict[str, list[Finding]]
_OF_THE_FLEET = {"topology": fleet.topology, "accelerators": fleet.accelerators, "autoscaler": fleet.autoscaling}


def _readable(read: Callable[[Json], T], items: list[Json]) -> list[T]:
    """The adapter posts an event on each of the others."""
    values = []
    for item in items:
        with suppress(MoorageError):
            values.append(read(item))
    return values


async def _read_fleet(api: Api) -> fleet.Fleet:
    items = [item for each in definitions.RESOURCES for item in await api.items(each)]
    config = [value for value, _ in _readable(read_config, items)]
    settings = next((each for each in config if isinstance(each, Settings) and each.name == SETTINGS_NAME), Settings())
    inventory = DeviceInventory(devices := Devices())
    inventory.set_mapping(settings.device_classes)
    for item in await api.items(DEVICE_CLASSES):
        inventory.set_class(item["metadata"]["name"], read_class(item))
    for item in await api.items(SLICES):
        inventory.set_slice(item["metadata"]["name"], read_slice(item))
    inventory.refresh()
    nodes = [inventory.with_devices(each)[0] for each in _readable(read_node, await api.items(NODES))]
    return fleet.Fleet(nodes, config, Accelerators(settings.worths()), devices.classes, await find_autoscaler(api))


def _not_checked(error: ApiError) -> Finding:
    advice = "Run this as an administrator of the cluster." if error.lacks_a_right else "`install` would meet the same."
    return warning(f"It could not be checked: {error}", advice)


async def _collected(findings: AsyncIterator[Finding]) -> list[Finding]:
    collected = []
    try:
        async for each in findings:
            collected.append(each)
    except ApiError as error:
        collected.append(_not_checked(error))
    return collected


async def check_cluster(kubeconfig: Path | None) -> Findings:
    async with connect(kubeconfig) as api:
        try:
            await api.get("/api")
        except ApiError as error:
            return {
                "API server": [problem(f"{api.host}: {error}", "Check the kubeconfig, and that the cluster is up.")]
            }
        checks = (
            installation.version,
            installation.claiming,
            installation.rights,
            installation.adapter,
            installation.services,
        )
        found = {each.__name__: await _collected(each(api)) for each in checks}
        try:
            read = await _read_fleet(api)
            found |= {name: list(check(read)) for name, check in _OF_THE_FLEET.items()}
        except ApiError as error:
            found |= {name: [_not_checked(error)] for name in _OF_THE_FLEET}
        return found | {
            each.__name__: await _collected(each(api)) for each in (installation.rivals, installation.database)
        }
