"""Stores the fleet's samples as arrays, and adds them up by steps of time."""

from math import isfinite

import asyncpg

from moorage.model.validation import at_most, check_time, require
from moorage.v1.ledger_pb2 import ListSamplesRequest, ListSamplesResponse, Sample

MAX_STEPS = 5_000
# Stored arrays have this order, so a new figure goes at the end.
_FIGURES = (
    "period_ms",
    "simulated_ms",
    "fleet_gpu_ms",
    "available_gpu_ms",
    "held_gpu_ms",
    "stranded_gpu_ms",
    "waiting_gpu_ms",
    "lost_gpu_ms",
    "measured_gpu_ms",
    "busy_gpu_ms",
    "owed_gpu_ms",
    "delivered_gpu_ms",
)
_SUMS = f"""
SELECT least($2, at_ms + ($3 - (at_ms - $1) % $3) % $3),
    {", ".join(f"sum(figures[{place}])" for place in range(1, len(_FIGURES) + 1))}
FROM samples WHERE at_ms > $1::bigint AND at_ms <= $2::bigint AND $3::bigint > 0 GROUP BY 1 ORDER BY 1
"""


def row_of(sample: Sample) -> tuple[int, str]:
    check_time(sample.at_ms, "record.samples.at_ms")
    figures = [getattr(sample, name) for name in _FIGURES]
    in_range = all(isfinite(each) and 0 <= each < 1e30 for each in figures)
    require(in_range, "record.samples", "has a figure out of range.")
    return sample.at_ms, f"{{{','.join(map(repr, figures))}}}"


async def by_step(connection: asyncpg.Connection, request: ListSamplesRequest, now_ms: int) -> ListSamplesResponse:
    start = request.start_at_ms
    check_time(start, "start_at_ms")
    check_time(request.end_at_ms, "end_at_ms")
    check_time(request.step_ms, "step_ms")
    end = request.end_at_ms or max(start, now_ms)
    require(end >= start, "end_at_ms", "is before start_at_ms. Swap them.")
    step = request.step_ms or max(1, end - start)
    at_most(-((start - end) // step), MAX_STEPS, "step_ms", "steps")
    rows = await connection.fetch(_SUMS, start, end, step)
    steps = [Sample(at_ms=at, **dict(zip(_FIGURES, sums, strict=True))) for at, *sums in rows]
    return ListSamplesResponse(samples=steps)
