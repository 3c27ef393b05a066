"""Reads queues, flavors, topologies, priority classes and namespaces."""

from collections.abc import Callable

from moorage.manifests import kueue_shapes, selectors
from moorage.manifests.fields import INT32, Field, Json, Reading, quoted
from moorage.manifests.quantities import quantity
from moorage.manifests.shapes import check_shape
from moorage.model.config import (
    KINDS,
    ConfigObject,
    Flavor,
    FlavorQuota,
    Namespace,
    ObjectRef,
    PriorityClass,
    Queue,
    Quota,
    ResourceGroup,
    Topology,
)
from moorage.model.config_rules import check_config_object
from moorage.model.errors import MoorageError
from moorage.model.validation import MAX_TOTAL, check_config_object


def _topology(name: str, root: Field) -> Topology:
    levels = root["spec"]["levels"].required().items()
    return Topology(name, tuple(level["nodeLabel"].required().text() for level in levels))


def _flavor(name: str, root: Field) -> Flavor:
    spec = root["spec"]
    return Flavor(
        name=name,
        node_labels=spec["nodeLabels"].texts(),
        node_taints=selectors.taints(spec["nodeTaints"]),
        tolerations=selectors.tolerations(spec["tolerations"]),
        topology=spec["topologyName"].text(),
    )


def _quota(field: Field) -> Quota:
    resource = field["name"].required().text()
    return Quota(resource, quantity(field["nominalQuota"], resource, MAX_TOTAL))


def _flavor_quota(field: Field, covered: list[str]) -> FlavorQuota:
    quotas = tuple(_quota(each) for each in field["resources"].required().items())
    if sorted(quota.resource for quota in quotas) != sorted(covered):
        raise field["resources"].error(f"must list each of coveredResources once: {', '.join(covered)}.")
    return FlavorQuota(field["name"].required().text(), quotas)


def _resource_group(field: Field) -> ResourceGroup:
    covered = [each.required().text() for each in field["coveredResources"].required().items()]
    return ResourceGroup(tuple(_flavor_quota(each, covered) for each in field["flavors"].required().items()))


def _cluster_queue(name: str, root: Field) -> Queue:
    namespaces = root["spec"]["namespaceSelector"]
    return Queue(
        name=name,
        resource_groups=tuple(_resource_group(each) for each in root["spec"]["resourceGroups"].items()),
        namespace_selector=selectors.label_selector(namespaces) if namespaces.given else None,
    )


def _local_queue(name: str, root: Field) -> Queue:
    return Queue(name, parent=f"ClusterQueue/{_plain_name(root['spec']['clusterQueue'])}")


def _priority_class(name: str, root: Field) -> PriorityClass:
    return PriorityClass(name, root["value"].required().integer(least=-INT32 - 1), root["globalDefault"].flag())


_READERS: dict[str, tuple[type[ConfigObject], Callable[[str, Field], ConfigObject]]] = {
    "Topology": (Topology, _topology),
    "ResourceFlavor": (Flavor, _flavor),
    "Cohort": (Queue, lambda name, _: Queue(name)),
    "ClusterQueue": (Queue, _cluster_queue),
    "LocalQueue": (Queue, _local_queue),
    "WorkloadPriorityClass": (PriorityClass, _priority_class),
    "PriorityClass": (PriorityClass, _priority_class),
    "Namespace": (Namespace, lambda name, root: Namespace(name, root["metadata"]["labels"].texts())),
}
# The field of a manifest's spec that each field of a domain value comes from.
_ORIGINS = {
    "levels": "levels",
    "namespace_selector": "namespaceSelector",
    "node_labels": "nodeLabels",
    "node_taints": "nodeTaints",
    "parent": "clusterQueue",
    "resource_groups": "resourceGroups",
    "tolerations": "tolerations",
    "topology": "topologyName",
}


def _plain_name(field: Field, default: str = "") -> str:
    name = field.text(default) or field.required().text()
    if "/" in name:
        raise field.error(f"{quoted(name)} has a slash, which a name cannot have.")
    return name


def _ref(root: Field) -> ObjectRef:
    kind, meta = root["kind"].text(), root["metadata"]
    value_type, name = _READERS[kind][0], _plain_name(meta["name"])
    if kind == "LocalQueue":
        name = f"{_plain_name(meta['namespace'], 'default')}/{name}"
    return ObjectRef(KINDS[value_type], f"{kind}/{name}" if value_type in (Queue, PriorityClass) else name)


def config_from(root: Field) -> Reading[ConfigObject]:
    kind = root["kind"].text()
    warnings = check_shape(root, kueue_shapes.SHAPES.get(kind))
    value = _READERS[kind][1](_ref(root).name, root)
    origins = {ours: root["spec"][theirs] for ours, theirs in _ORIGINS.items() if hasattr(value, ours)}
    reading = Reading(value, root, origins | {"name": root["metadata"]["name"]}, warnings)
    with reading.locating():
        check_config_object(value)
    return reading


def config_ref(item: Json) -> ObjectRef:
    """What admission calls the object, which is known even if its spec is invalid."""
    return _ref(Field(item))


def read_config(item: Json) -> tuple[ConfigObject, tuple[MoorageError, ...]]:
    """The object's value, and a warning for each setting that Moorage does not act on."""
    reading = config_from(Field(item))
    return reading.value, reading.warnings
