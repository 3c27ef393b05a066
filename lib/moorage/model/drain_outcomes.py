"""Words for what a drain would do to a run, a promise or a booking."""

from collections.abc import Callable

from moorage.model.calendar import CalendarKind, DrainEffect

NOUNS = {
    CalendarKind.PROTECTION: "run",
    CalendarKind.PROMISE: "promise",
    CalendarKind.HOLD: "reservation",
    CalendarKind.BOOKING: "booking",
}


def stays(effect: DrainEffect) -> bool:
    return effect.entry.kind is CalendarKind.PROTECTION and not effect.leave_at_ms


def verb_and_detail(effect: DrainEffect, shown_time: Callable[[int], str]) -> tuple[str, str]:
    """Neither has any text of a user's."""
    entry, by = effect.entry, f"by {shown_time(effect.leave_at_ms)}"
    match entry.kind:
        case CalendarKind.PROMISE:
            return (
                "move",
                f"it needs other nodes, or its start comes after the promised {shown_time(entry.start_at_ms)}",
            )
        case CalendarKind.BOOKING:
            start = shown_time(entry.start_at_ms) if entry.start_at_ms else "now"
            return "move", f"it needs other nodes from {start} until {shown_time(entry.end_at_ms)}, or it has fewer"
        case CalendarKind.HOLD:
            return "move", "it needs other nodes, if it still waits then"
    if stays(effect):
        return "stay", f"it is protected until {shown_time(entry.end_at_ms)}, which is after the drain's end"
    if effect.shrinks:
        return "shrink", f"{by}, its pods above its minimum leave these nodes"
    if effect.cuts_protection:
        return "leave", f"{by}, which cuts its protection short of {shown_time(entry.end_at_ms)}"
    return "leave", f"{by}, if it still runs then"
