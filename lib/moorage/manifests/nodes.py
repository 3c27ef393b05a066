"""Reads nodes, from Node objects and from the rows of a table."""

import re

from moorage.manifests.node_features import declared_features
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field, Json, Reading
from moorage.manifests.parsing.quantities import quantity, resources
from moorage.manifests.parsing.tables import accelerator_in, whole_number
from moorage.model.fleet import BLOCK, HOST, HOSTNAME, SUBBLOCK, Node
from moorage.model.validation import MAX_QUANTITY, check_node

COLUMNS = ("name", "block", "subblock", "gpus")
OPTIONAL_COLUMNS = ("host", "cpu", "memory", "resource")
MAX_UNIFORM_NODES = 200_000
_AMPLE = {"cpu": 10_000_000, "memory": 100 * 2**40}
_LEAST_MEMORY = 2**24
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_PREFIXED_KEY = re.compile(r"[a-z0-9.-]+/[\w.-]+")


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


def node_from_row(row: Field) -> Reading[Node]:
    name = row["name"].required().text()
    place = {BLOCK: row["block"].text(), SUBBLOCK: row["subblock"].text(), HOST: row["host"].text(name), HOSTNAME: name}
    others = {column: text for column, text in row.value.items() if column not in COLUMNS + OPTIONAL_COLUMNS}
    if _TOTAL.fullmatch(name) and not (place[BLOCK] and place[SUBBLOCK]):
        raise row["name"].error("this row is a total, not a node. Remove it.")
    for column in others:
        if "/" in column and not _PREFIXED_KEY.fullmatch(column):
            raise row[column].error("is not a label key. Write the title with a lower-case prefix and no spaces.")
    room = {each: quantity(row[each], each) if row[each].given else ample for each, ample in _AMPLE.items()}
    if room["memory"] < _LEAST_MEMORY:
        raise row["memory"].error(f"{row['memory'].value} is only {room['memory']} bytes. Give a unit, as in 512Gi.")
    labels = {key: text for key, text in (place | others).items() if text}
    node = Node(name, labels, allocatable=room | {accelerator_in(row): whole_number(row["gpus"], MAX_QUANTITY)})
    return Reading(node, row, {}).checked(check_node)


def uniform_nodes(count: str, option: str) -> tuple[Node, ...]:
    """Nodes of 8 GPUs, in subblocks of 16 and blocks of 256."""
    total = whole_number(Field(count, lambda _: option), MAX_UNIFORM_NODES)
    rows = (
        {"name": f"node-{n}", "block": f"b{n // 256}", "subblock": f"s{n // 16 % 16}", "gpus": "8"}
        for n in range(total)
    )
    return tuple(node_from_row(Field(row)).value for row in rows)
