"""Reads Node objects."""

from moorage.manifests.node_features import declared_features
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field, Json, Reading
from moorage.manifests.parsing.quantities import resources
from moorage.model.fleet import HOSTNAME, Node
from moorage.model.validation import check_node


def node_from(root: Field) -> Reading[Node]:
    meta, spec, status = root["metadata"], root["spec"], root["status"]
    name = meta["name"].required().text()
    room = status["allocatable"] if status["allocatable"].given else status["capacity"]
    holds = {each["type"].text(): each["status"].value in ("True", True) for each in status["conditions"].items()}
    node = Node(
        name=name,
        labels={HOSTNAME: name} | meta["labels"].texts() | declared_features(status),
        taints=selectors.taints(spec["taints"]),
        allocatable=resources(room),
        cordoned=spec["unschedulable"].flag(),
        not_ready=not holds.get("Ready", True),
        conditions=tuple(sorted(kind for kind, true in holds.items() if true and kind not in ("", "Ready"))),
    )
    origins = {"name": meta["name"], "labels": meta["labels"], "taints": spec["taints"], "allocatable": room}
    return Reading(node, root, origins).checked(check_node)


def read_node(item: Json) -> Node:
    return node_from(Field(item)).value
