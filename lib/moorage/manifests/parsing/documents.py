"""Parses YAML and JSON into objects whose fields know their lines."""

import json
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

import yaml

from moorage.manifests.parsing.fields import Field, Json, Steps, error_at, quoted
from moorage.model.errors import MoorageError, Reason

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000

Tree = Callable[[], yaml.Node | None]


class _Loader(yaml.CSafeLoader):
    """Refuses a repeated key, where PyYAML would keep the last, and places the errors of single values."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        pairs = node.value if isinstance(node, yaml.MappingNode) else ()
        for key in (key for key, _ in pairs if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                problem = f"the key {quoted(key.value)} is there twice. Keep one, or put --- between two objects"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            value = super().construct_object(node, deep)
            if isinstance(value, int):
                # Python will not print a number of thousands of digits, so no message could quote it.
                str(value)
        except (ValueError, LookupError, TypeError):
            problem = f"{quoted(node.value)} cannot be read"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None
        return value


# Kubernetes reads these as text.
for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def _check_size(data: bytes, file: str) -> None:
    """Refuses nesting that would overflow the parser's stack, and aliases that multiply without end."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    aliased = 0
    for written, event in enumerate(yaml.parse(data, yaml.CSafeLoader)):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, written + aliased))
            sizes[event.anchor] = MAX_ALIASED_VALUES + 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = written + aliased - before
        elif isinstance(event, yaml.AliasEvent):
            aliased += sizes.get(event.anchor, 1)
        if len(opened) > MAX_DEPTH or aliased > MAX_ALIASED_VALUES:
            limits = f"{MAX_DEPTH} levels of nesting or {MAX_ALIASED_VALUES:,} values from aliases"
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise error_at(file, line, f"the file is above the limit of {limits}.", Reason.LIMIT_EXCEEDED)


def _constant(node: yaml.Node | None) -> Tree:
    return lambda: node


def _from_yaml(data: bytes, file: str) -> Iterator[tuple[Any, Tree]]:
    loader = _Loader(data)
    try:
        _check_size(data, file)
        while loader.check_node():
            node = loader.get_node()
            yield loader.construct_document(node), _constant(node)
    except yaml.MarkedYAMLError as error:
        mark, start = error.problem_mark or error.context_mark, error.context_mark
        line = mark.line + 1 if mark else 1
        context = f" ({error.context} from line {start.line + 1})" if start and start.line + 1 != line else ""
        tabbed = b"".join(data.splitlines()[line - 1 : line]).lstrip(b" ").startswith(b"\t")
        hint = " Indent with spaces, not tabs." if tabbed else ""
        raise error_at(file, line, f"broken YAML: {error.problem}{context}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise error_at(file, line, f"the file is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    mapping: Json = {}
    for key, value in pairs:
        if key in mapping:
            raise KeyError(key)
        mapping[key] = value
    return mapping


def _from_json(data: bytes, file: str) -> Iterator[tuple[Any, Tree]]:
    @cache
    def tree() -> yaml.Node | None:
        """JSON is YAML too, and that slower parser is needed only for the line of a message."""
        with suppress(yaml.YAMLError, MoorageError):
            _check_size(data, file)
            node: yaml.Node | None = yaml.compose(data, yaml.CSafeLoader)
            return node
        return None

    try:
        yield json.loads(data, object_pairs_hook=_unique), tree
    except json.JSONDecodeError as error:
        raise error_at(file, error.lineno, f"broken JSON: {error.msg} (column {error.colno}).") from None
    except (KeyError, ValueError, RecursionError) as error:
        # These come without a line. The YAML parser meets the same fault and has one.
        list(_from_yaml(data, file))
        raise error_at(file, 1, f"broken JSON: {error}.") from None


def _line(node: yaml.Node | None, steps: Steps) -> int:
    """The line of a field, or of the nearest field around it that is there."""
    line = node.start_mark.line if node else 0
    for step in steps:
        if isinstance(node, yaml.MappingNode):
            key, node = next((pair for pair in reversed(node.value) if pair[0].value == step), (None, None))
            line = key.start_mark.line if key else line
        elif isinstance(node, yaml.SequenceNode) and isinstance(step, int) and step < len(node.value):
            node = node.value[step]
            line = node.start_mark.line if node else line
        else:
            break
    return line + 1


def _title(value: Any) -> str:
    if not (isinstance(value, dict) and isinstance(value.get("kind"), str)):
        return ""
    meta = value.get("metadata")
    name = isinstance(meta, dict) and (meta.get("name") or meta.get("generateName"))
    return f": {value['kind'][:80]}" + (f" {quoted(name)}" if name else "")


def _objects(value: Any, file: str, tree: Tree, within: Steps) -> Iterator[Field]:
    root = Field(value, lambda steps: f"{file}:{_line(tree(), within + steps)}{_title(value)}")
    if len(within) > MAX_DEPTH:
        raise root.error(f"lists are nested more than {MAX_DEPTH} deep.", Reason.LIMIT_EXCEEDED)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _objects(item, file, tree, (*within, index))
    elif not isinstance(value, dict):
        raise root.error("this is not a manifest. If the file is a table of nodes, end its name with .csv.")
    elif root["kind"].text().endswith("List") and "items" in value:
        # The API server leaves the kind off the items of a NodeList or a PodList.
        implied = {"apiVersion": value.get("apiVersion"), "kind": value["kind"].removesuffix("List")}
        for item in root["items"].items():
            whole = implied | item.value if isinstance(item.value, dict) else item.value
            yield from _objects(whole, file, tree, within + item.steps)
    else:
        yield root


def read_objects(data: bytes, file: str) -> Iterator[Field]:
    """Every object of every document, with lists opened."""
    parse = _from_json if file.lower().endswith(".json") else _from_yaml
    empty = True
    for value, tree in parse(data, file):
        if value is not None:
            empty = False
            yield from _objects(value, file, tree, ())
    if empty:
        raise error_at(file, 1, "the file holds no object.")
