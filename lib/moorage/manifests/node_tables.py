"""Reads nodes from the rows of a table."""

import re
from collections.abc import Iterator
from dataclasses import replace as with_fields

from moorage.manifests.parsing.fields import Field, Reading, quoted
from moorage.manifests.parsing.quantities import quantity
from moorage.manifests.parsing.tables import accelerator_in, read_table, whole_number
from moorage.model.accelerators import DEFAULT_ACCELERATORS
from moorage.model.fleet import BLOCK, HOST, HOSTNAME, SUBBLOCK, Node
from moorage.model.topologies import KNOWN_LEVELS
from moorage.model.validation import MAX_QUANTITY, check_node
from moorage.model.value import Resources

_USUAL = ("name", "block", "subblock", "gpus")
_COLUMNS = (*_USUAL, "host", "resource")
MAX_UNIFORM_NODES = 200_000
_AMPLE = {"cpu": 10_000_000, "memory": 100 * 2**40}
_LEAST_MEMORY = 2**24
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum", re.IGNORECASE)
_PREFIXED_KEY = re.compile(r"[a-z0-9.-]+/[\w.-]+")
# Titles, in lower case and with letters alone.
_CPU = re.compile(r"(num|total|host|node)?(v?cpus?(cores?|count)?|cores)(pernode)?")
_MEMORY = re.compile(
    r"(total|host|node|system)?(memory|mem|ram)(size|pernode)?(in)?((?P<unit>[kmgt]i?)b?|bytes)?(pernode)?"
)
_MEMORY_IN_A_UNIT = re.compile(r"(memory|mem|ram)\s*[(\[].*", re.IGNORECASE)
_LIKE_CAPACITY = re.compile(r"cpu|core|mem|\bram\b|/gpus$", re.IGNORECASE)
_BARE_NUMBER = re.compile(r"[0-9]+([.,][0-9]{1,2})?")


def _letters(title: str) -> str:
    return re.sub(r"[\W_]", "", title).lower()


def _is_accelerator(title: str) -> bool:
    return bool(DEFAULT_ACCELERATORS.worth(title.lower()))


def _required_by(titles: list[str]) -> list[str]:
    """An accelerator's own column stands in for `gpus`. A fleet may have no blocks, or another cloud's labels."""
    words = set(map(_letters, titles))
    has_blocks = ("name" not in words or not words.isdisjoint(("block", "subblock"))) and KNOWN_LEVELS.isdisjoint(
        titles
    )
    spared = (() if has_blocks else ("block", "subblock")) + (("gpus",) if any(map(_is_accelerator, titles)) else ())
    return [each for each in _USUAL if each not in spared]


def nodes_in(data: bytes, file: str) -> Iterator[Reading[Node]]:
    rows = list(read_table(data, file, (), _COLUMNS, required_by=_required_by))
    first_cells = {title: row[title] for row in reversed(rows) for title in row.value if title not in _COLUMNS}
    needs_gpus = not any(map(_is_accelerator, first_cells))
    warnings = tuple(
        cell.warning("is read as a label. If it is capacity, title the column cpu, memory or a resource's name.")
        for title, cell in first_cells.items()
        if _LIKE_CAPACITY.search(title) and cell.text()[:1].isdigit() and not _capacity_in(cell, title)
    )
    for row in rows:
        yield with_fields(_node_from_row(row, needs_gpus), warnings=warnings if row is rows[0] else ())


def _memory(cell: Field, unit: str | None) -> int:
    """A unit in the title counts for a number that has none."""
    if unit and _BARE_NUMBER.fullmatch(cell.text()):
        suffix = "k" if unit == "k" else unit.capitalize()
        cell = Field(cell.text().replace(",", ".") + suffix, cell.where, cell.steps)
    if (amount := quantity(cell, "memory")) < _LEAST_MEMORY:
        raise cell.error(f"{cell.value} is only {amount} bytes. Give a unit, as in 512Gi.")
    return amount


def _capacity_in(cell: Field, title: str) -> tuple[str, int] | None:
    """None if the column is a label."""
    if _is_accelerator(title):
        return title.lower(), whole_number(cell, MAX_QUANTITY)
    if _CPU.fullmatch(_letters(title)):
        return "cpu", quantity(cell, "cpu")
    if memory := _MEMORY.fullmatch(_letters(title)):
        return "memory", _memory(cell, memory["unit"])
    if _MEMORY_IN_A_UNIT.fullmatch(title):
        raise cell.error("has a unit that is not known. Write the title like Memory (GiB).")
    if "/" in title and not _PREFIXED_KEY.fullmatch(title):
        raise cell.error("is not a label key. Write the title with a lower-case prefix and no spaces.")
    return None


def _node_from_row(row: Field, needs_gpus: bool = True) -> Reading[Node]:
    name = row["name"].required().text()
    place = {BLOCK: row["block"].text(), SUBBLOCK: row["subblock"].text()}
    if _TOTAL.fullmatch(name) and not all(place.values()):
        raise row["name"].error("this row is a total, not a node. Remove it.")
    labels = place | {HOST: row["host"].text(name if any(place.values()) else ""), HOSTNAME: name}
    room: Resources = {}
    if row["gpus"].given or needs_gpus:
        room[accelerator_in(row)] = whole_number(row["gpus"], MAX_QUANTITY)
    for title in (each for each in row.value if each not in _COLUMNS):
        if not (capacity := _capacity_in(row[title], title)):
            labels[title] = row.value[title]
        elif room.setdefault(*capacity) != capacity[1]:
            raise row[title].error(f"another column gives a different amount of {quoted(capacity[0])}. Keep one.")
    node = Node(name, {key: text for key, text in labels.items() if text}, allocatable=_AMPLE | room)
    return Reading(node, row, {}).checked(check_node)


def uniform_nodes(count: str, option: str) -> tuple[Node, ...]:
    """Nodes of 8 GPUs, in subblocks of 16 and blocks of 256."""
    total = whole_number(Field(count, lambda _: option), MAX_UNIFORM_NODES)
    rows = (
        {"name": f"node-{n}", "block": f"b{n // 256}", "subblock": f"s{n // 16 % 16}", "gpus": "8"}
        for n in range(total)
    )
    return tuple(_node_from_row(Field(row)).value for row in rows)
