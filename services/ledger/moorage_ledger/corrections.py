"""Moves back the GPU time and the samples that were stored while the writer's clock was ahead."""

import asyncpg

from moorage.model.ledger import ClockCorrection
from moorage.model.validation import check_time, require
from moorage.v1.workload_pb2 import Interval
from moorage_ledger.usage import WIDTHS_MS

_AFFECTED = "SELECT uid, attempt, part, body FROM intervals WHERE greatest(start_at_ms, end_at_ms) >= $1"
# The edges of each closed interval leave their buckets of the rollups, and join those of their new times.
_MOVE = """
WITH moved AS (
    UPDATE intervals SET start_at_ms = new.start_at_ms, end_at_ms = new.end_at_ms, body = new.body
    FROM unnest(
        $1::bytea[], $2::integer[], $3::integer[], $4::bigint[], $5::bigint[], $6::bigint[], $7::bigint[], $8::bytea[]
    ) AS new (uid, attempt, part, old_start_at_ms, old_end_at_ms, start_at_ms, end_at_ms, body)
    WHERE (intervals.uid, intervals.attempt, intervals.part) = (new.uid, new.attempt, new.part)
    RETURNING account, amount, old_start_at_ms, old_end_at_ms, new.start_at_ms, new.end_at_ms
)
INSERT INTO rollups (width_ms, start_at_ms, account, amount, amount_by_time)
SELECT width_ms, at_ms - at_ms % width_ms, account, sum(signed), sum(signed::numeric * at_ms)
FROM moved, unnest($9::bigint[]) AS width_ms, LATERAL (
    VALUES (old_start_at_ms, amount), (old_end_at_ms, -amount), (start_at_ms, -amount), (end_at_ms, amount)
) AS edge (at_ms, signed)
WHERE end_at_ms > 0 AND amount > 0
GROUP BY 1, 2, 3
ON CONFLICT (width_ms, start_at_ms, account) DO UPDATE SET
    amount = rollups.amount + excluded.amount, amount_by_time = rollups.amount_by_time + excluded.amount_by_time
"""
_MOVE_SAMPLES = """
WITH late AS (DELETE FROM samples WHERE at_ms >= $1 RETURNING at_ms, figures)
INSERT INTO samples (at_ms, figures) SELECT at_ms - $2, figures FROM late WHERE at_ms - $2 < $1 ON CONFLICT DO NOTHING
"""


async def correct_clock(connection: asyncpg.Connection, correction: ClockCorrection) -> None:
    """The caller holds a transaction."""
    check_time(correction.since_ms, "record.clock_correction.since_ms")
    require(0 < correction.by_ms < correction.since_ms, "record.clock_correction.by_ms", "is not from 1 to since_ms.")
    rows = []
    for *key, body in await connection.fetch(_AFFECTED, correction.since_ms):
        interval = Interval.FromString(body)
        before = interval.start_at_ms, interval.end_at_ms
        interval.start_at_ms = correction.of(interval.start_at_ms)
        interval.end_at_ms = interval.end_at_ms and max(interval.start_at_ms, correction.of(interval.end_at_ms))
        rows.append((*key, *before, interval.start_at_ms, interval.end_at_ms, interval.SerializeToString()))
    if rows:
        await connection.execute(_MOVE, *zip(*rows, strict=True), WIDTHS_MS)
    await connection.execute(_MOVE_SAMPLES, correction.since_ms, correction.by_ms)
