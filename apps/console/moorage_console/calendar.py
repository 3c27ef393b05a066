"""The calendar: nodes by domain against time, with what is protected, promised, booked and drained."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from moorage.model.calendar import CalendarKind, CalendarRow, CalendarSpan, GetCalendarRequest, GetCalendarResponse
from moorage_console.fleet import domain_name, node_name
from moorage_console.formats import DAY_MS, HOUR_MS, counted, lasting
from moorage_console.visits import Page, Visit, link

# The length of each, and the time between its ticks.
PERIODS = {
    "6h": (6 * HOUR_MS, HOUR_MS),
    "24h": (DAY_MS, 3 * HOUR_MS),
    "3d": (3 * DAY_MS, 12 * HOUR_MS),
    "7d": (7 * DAY_MS, DAY_MS),
    "30d": (30 * DAY_MS, 5 * DAY_MS),
}
_DEFAULT_PERIOD = "24h"
MOST_ROWS = 64
# In pixels. The rows share the first in proportion to their nodes.
_HEIGHT, _LEAST_ROW, _MOST_PER_NODE, _LABEL = 900, 24, 24, 15
# A tick that is nearer to an end, as a part of the period, has no room for its label.
_MARGIN = 0.07
# The word for each kind, and what it means.
KINDS = {
    CalendarKind.PROTECTION: ("Protected", "a run that cannot be evicted"),
    CalendarKind.PROMISE: ("Reserved (promised)", "for a binding start"),
    CalendarKind.HOLD: ("Reserved (untimed)", "for a start with no time"),
    CalendarKind.BOOKING: ("Booked", "kept for a queue"),
    CalendarKind.WINDOW: ("Drained", "maintenance"),
}


class Bar(NamedTuple):
    kind: CalendarKind
    href: str
    # Empty if there is no room for it.
    label: str
    summary: str
    box: str


class Row(NamedTuple):
    name: str
    href: str
    nodes: int
    height_px: int
    bars: list[Bar]
    summed: bool


class Group(NamedTuple):
    """The rows of one domain. The page's own domain has no name here."""

    name: str
    href: str
    rows: list[Row]


class _Chart:
    def __init__(self, found: GetCalendarResponse, period: str) -> None:
        self._found, self._period = found, period
        self._px_per_node = min(_MOST_PER_NODE, _HEIGHT / max(1, sum(each.nodes for each in found.rows)))

    def _across(self, at_ms: int) -> float:
        return (at_ms - self._found.start_at_ms) / (self._found.end_at_ms - self._found.start_at_ms)

    def href(self, path: tuple[str, ...]) -> str:
        levels = self._found.levels
        if len(path) > len(levels):
            return link("fleet", node=node_name(levels, path))
        return link("calendar", path=path, period=self._period * (self._period != _DEFAULT_PERIOD))

    def _summary(self, span: CalendarSpan) -> str:
        """Its times are counted from now, so that they need no zone."""
        found, (word, _) = self._found, KINDS[span.kind]
        start = (
            f"in {lasting(span.start_at_ms - found.start_at_ms)}" if self._across(span.start_at_ms) > 0.001 else "now"
        )
        length = "at least " * (self._across(span.end_at_ms) > 0.999) + lasting(span.end_at_ms - span.start_at_ms)
        return f"{word}: {', '.join(filter(None, (span.name, counted(span.nodes, 'node'))))}, {start}, for {length}"

    def _bar(self, span: CalendarSpan, row: CalendarRow, height_px: int) -> Bar:
        left, right = self._across(span.start_at_ms), self._across(span.end_at_ms)
        top, height = span.offset / row.nodes, span.nodes / row.nodes
        box = f"left:{left:.2%};width:{right - left:.2%};top:{top:.2%};height:{height:.2%}"
        href = link("workload", uid=span.uid) if span.uid else self.href(row.path)
        name = span.name.removeprefix("default/") if span.uid else span.name
        return Bar(span.kind, href, name if height * height_px >= _LABEL else "", self._summary(span), box)

    def _row(self, row: CalendarRow) -> Row:
        height_px = max(_LEAST_ROW, round(row.nodes * self._px_per_node))
        bars = [self._bar(each, row, height_px) for each in row.spans]
        return Row(
            domain_name(self._found.levels, row.path), self.href(row.path), row.nodes, height_px, bars, row.summed
        )

    def groups(self) -> Iterator[Group]:
        found = self._found
        for path, rows in groupby(found.rows, lambda row: row.path[:-1]):
            names = (domain_name(found.levels, path[: end + 1]) for end in range(len(found.path), len(path)))
            yield Group(" / ".join(names), self.href(path), list(map(self._row, rows)))

    def ticks(self, step_ms: int) -> list[tuple[float, int]]:
        """Each is a place from 0 to 1, and its time."""
        start_ms = self._found.start_at_ms
        times = range(start_ms + -start_ms % step_ms, self._found.end_at_ms, step_ms)
        return [(self._across(each), each) for each in times if _MARGIN < self._across(each) < 1 - _MARGIN]


def calendar(visit: Visit) -> Page:
    period = asked if (asked := visit.get("period")) in PERIODS else _DEFAULT_PERIOD
    (length_ms, step_ms), path = PERIODS[period], tuple(visit.all("path"))
    found = visit.admission.calendar(GetCalendarRequest(path, length_ms, MOST_ROWS, visit.get("page")))
    chart = _Chart(found, period)
    values = {
        "found": found,
        "name": domain_name(found.levels, path) if path else "Calendar",
        "above": [
            (domain_name(found.levels, path[:end]) if end else "Calendar", chart.href(path[:end]))
            for end in range(len(path))
        ],
        "here": partial(link, "calendar", path=path),
        "href_of": chart.href,
        "name_of": partial(domain_name, found.levels),
        "periods": PERIODS,
        "period": period,
        "kinds": KINDS,
        "groups": list(chart.groups()),
        "ticks": chart.ticks(step_ms) if found.rows else [],
    }
    return Page("calendar", values)
