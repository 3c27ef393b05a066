"""Prints what a dry run would do to each workload."""

from collections.abc import Mapping, Sequence

from moorage.model.admission import Effect
from moorage.model.workload import StopCause
from moorage_cli.common import views
from moorage_cli.common.terminal import print_table

_ORDER = ("start", "evict", "stop", "wait")


def _name(effect: Effect) -> str:
    return f"{effect.namespace}/{effect.name}"


def _verb(effect: Effect) -> str:
    if effect.stop:
        return "evict" if effect.stop.cause is StopCause.PREEMPTED else "stop"
    return "start" if effect.starts else "wait"


def _detail(effect: Effect, names: Mapping[str, str]) -> str:
    parts = []
    if stop := effect.stop:
        parts.append(f"for {names[stop.by]}" if stop.by in names else views.caused(views.stop_view(stop)).rstrip("."))
        if effect.starts:
            parts.append("starts again")
    if effect.wait and not effect.starts:
        parts.append("waits, " * bool(stop) + views.caused(views.wait_view(effect.wait)))
    return "; then ".join(parts)


def print_effects(effects: Sequence[Effect]) -> None:
    if effects:
        names = {each.uid: _name(each) for each in effects}
        ordered = sorted(effects, key=lambda each: _ORDER.index(_verb(each)))
        at_hub = any(each.cluster for each in effects)
        rows = (
            (
                _verb(each),
                _name(each),
                *[each.cluster] * at_hub,
                each.queue,
                views.gpus_cell(each.milli_gpus),
                _detail(each, names),
            )
            for each in ordered
        )
        print_table(("WOULD", "WORKLOAD", *["CLUSTER"] * at_hub, "QUEUE", "GPUS", "DETAIL"), rows)
    else:
        print("No workload would start or stop.")
    print("This was a dry run: nothing changed.")
