"""Reads the kind Booking. Its fields are named as the options of `moorage book` are."""

from moorage.manifests.configuration.parts import Parts, Table
from moorage.manifests.kubernetes_shapes import HEAD
from moorage.manifests.parsing.durations import own_duration_ms
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.shapes import Shape
from moorage.manifests.parsing.times import parse_time, read_time_ms

_OPTIONAL: Table = {
    "require": ("required_level", Field.text),
    "nodeLabels": ("node_labels", Field.texts),
}
SHAPES: dict[str, Shape] = {"Booking": {**HEAD, "spec": dict.fromkeys(("queue", "nodes", "from", "for", *_OPTIONAL))}}


def take_booking(parts: Parts) -> None:
    spec = parts.root["spec"].required()
    queue, nodes, start, length = (spec[key].required() for key in ("queue", "nodes", "from", "for"))
    start_at_ms, length_ms = read_time_ms(start), own_duration_ms(length)
    if not (start.text() and parse_time(start.text()).tzinfo):
        raise start.error("has no time zone. Write it as 2026-01-31T12:00:00Z, or with an offset such as +01:00.")
    if not length_ms:
        raise length.error("must be more than 0. Give a duration such as 12h.")
    parts.set("queue", queue.text() if "/" in queue.text() else f"Queue/{queue.text()}", queue)
    parts.set("node_count", nodes.integer(least=1), nodes)
    parts.set("start_at_ms", start_at_ms, start)
    parts.set("end_at_ms", start_at_ms + length_ms, length)
    parts.take(spec, _OPTIONAL)
