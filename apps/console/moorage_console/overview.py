"""The overview: what the GPUs do now, why work waits, and the fleet's figures over time."""

from collections.abc import Sequence

from moorage.model.ledger import Sample
from moorage.model.overview import SearchWorkloadsRequest
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage_console import formats
from moorage_console.charts import Axis, charts
from moorage_console.colours import by_state
from moorage_console.formats import DAY_MS, HOUR_MS
from moorage_console.visits import Page, Visit

# The length of each, and of its steps.
PERIODS = {
    "1h": (HOUR_MS, 60_000),
    "6h": (6 * HOUR_MS, 300_000),
    "24h": (DAY_MS, 900_000),
    "7d": (7 * DAY_MS, HOUR_MS),
    "30d": (30 * DAY_MS, 6 * HOUR_MS),
}
_LONGEST_BY_DEFAULT = "7d"
WAITING = (WorkloadState.PENDING, WorkloadState.CLAIMED)


def with_loss_where_it_was_held(samples: Sequence[Sample]) -> list[Sample]:
    """A stored sample may have more loss than was held in it. That work was done earlier, so it is moved back."""
    moved, carried = [], 0.0
    for each in reversed(samples):
        lost = min(each.held_gpu_ms, each.lost_gpu_ms + carried)
        carried += each.lost_gpu_ms - lost
        moved.append(replace(each, lost_gpu_ms=lost))
    return moved[::-1]


def _sampled(visit: Visit, period: str) -> tuple[Axis, list[Sample]]:
    length_ms, step_ms = PERIODS[period]
    end_ms = visit.now_ms + -visit.now_ms % step_ms
    start_ms, style = end_ms - length_ms, "day" if length_ms > DAY_MS else "hour"
    ticks = [(place, formats.clock(start_ms + place * length_ms, style)) for place in (0, 0.5, 1)]
    samples = visit.ledger.samples(start_at_ms=start_ms, end_at_ms=end_ms, step_ms=step_ms)
    return Axis(start_ms, end_ms, step_ms, ticks), with_loss_where_it_was_held(samples)


def overview(visit: Visit) -> Page:
    period = asked if (asked := visit.get("period")) in PERIODS else _LONGEST_BY_DEFAULT
    axis, samples = _sampled(visit, period)
    if period != asked:
        age_ms = visit.now_ms - samples[0].at_ms if samples else 0
        shortest = next((name for name, (length_ms, _) in PERIODS.items() if age_ms < length_ms), period)
        if PERIODS[shortest] < PERIODS[period]:
            period, (axis, samples) = shortest, _sampled(visit, shortest)
    survey = visit.admission.fleet()
    fleet = survey.domain
    values = {
        "fleet": fleet,
        "brakes": survey.brakes,
        "shadow": survey.shadow,
        "states": by_state(fleet),
        "line": visit.admission.search(SearchWorkloadsRequest(WAITING, page_size=1)),
        "periods": PERIODS,
        "period": period,
        "axis": axis,
        "charts": charts([samples], axis),
        "simulated": any(each.simulated_ms for each in samples),
    }
    return Page("overview", values)
