"""Sums GPU time exactly, at a cost that does not grow with the number of closed intervals.

A closed interval is two edges: -amount at its start and +amount at its end. The GPU time after a moment T is the sum of
amount * (time - T) over the edges from T on, and a period is the difference of two such sums. A rollup holds the sums
of amount and of amount * time for the edges in one bucket. So an interval of any length touches two buckets per width,
and only the edges between T and the next narrowest bucket are read one by one.
"""

from decimal import Decimal

import asyncpg

from moorage.model.accelerators import MILLI_PER_GPU
from moorage.model.validation import check_time, require
from moorage.v1.ledger_pb2 import GetUsageRequest, Usage

# Ten minutes, four hours and four days. Each divides the next. A change needs a migration that rebuilds the rollups.
WIDTHS_MS = (600_000, 14_400_000, 345_600_000)
# The width of a row of utilisation.
HOUR_MS = 3_600_000
GROUPS = ("queue", "submitter", "flavor", "cluster", "ancestors")
_MAX_INT64 = 2**63 - 1


def _after(moment: str, sign: str) -> str:
    """SQL for each account's closed GPU time after a moment, given as a parameter that holds `_steps` of it."""
    at = f"({moment}::bigint[])"
    buckets = " OR ".join(
        f"(width_ms = {width} AND start_at_ms >= {at}[{step}] AND start_at_ms < {at}[{step + 1}])"
        for step, width in enumerate(WIDTHS_MS, start=2)
    )
    return f"""
        SELECT account, {sign}(sum(amount_by_time) - sum(amount) * {at}[1])
        FROM rollups WHERE {buckets} GROUP BY account
        UNION ALL
        SELECT account, {sign}sum(amount::numeric * ({at}[1] - start_at_ms)) FROM intervals
        WHERE end_at_ms > 0 AND amount > 0 AND start_at_ms > {at}[1] AND start_at_ms < {at}[2] GROUP BY account
        UNION ALL
        SELECT account, {sign}sum(amount::numeric * (end_at_ms - {at}[1])) FROM intervals
        WHERE end_at_ms > 0 AND amount > 0 AND end_at_ms > {at}[1] AND end_at_ms < {at}[2] GROUP BY account
    """


_USAGE = f"""
SELECT
    CASE WHEN 'queue' = ANY($5::text[]) THEN queue ELSE '' END,
    CASE WHEN 'submitter' = ANY($5) THEN submitter ELSE '' END,
    CASE WHEN 'flavor' = ANY($5) THEN flavor ELSE '' END,
    CASE WHEN 'cluster' = ANY($5) THEN cluster ELSE '' END,
    CASE WHEN 'ancestors' = ANY($5) THEN ancestors ELSE '' END,
    sum(amount_ms * milli_gpus_per_unit) FILTER (WHERE NOT stranded),
    sum(amount_ms * milli_gpus_per_unit) FILTER (WHERE unfunded AND NOT stranded),
    sum(amount_ms * milli_gpus_per_unit) FILTER (WHERE stranded),
    sum(measured), sum(busy)
FROM (
    SELECT account, amount_ms, 0, 0 FROM (
        {_after("$1", "+")}
        UNION ALL
        {_after("$2", "-")}
        UNION ALL
        SELECT account, sum(amount::numeric * greatest(0, $4::bigint - greatest(start_at_ms, $3::bigint)))
        FROM intervals WHERE end_at_ms = 0 AND amount > 0 AND start_at_ms < $4 GROUP BY account
    ) AS held (account, amount_ms)
    UNION ALL
    SELECT account, 0, sum(measured_gpu_ms), sum(busy_gpu_ms) FROM utilisation
    WHERE start_at_ms > $3 - {HOUR_MS} AND start_at_ms < $6::bigint AND $3 < $6 GROUP BY account
) AS parts (account, amount_ms, measured, busy) JOIN accounts ON id = account
GROUP BY 1, 2, 3, 4, 5 HAVING sum(amount_ms) > 0 OR sum(measured) > 0 ORDER BY 1, 2, 3, 4, 5
"""


def _steps(at_ms: int) -> list[int]:
    """The moment, the first boundary of each width from it on, and the end of time."""
    return [at_ms, *(at_ms + -at_ms % width for width in WIDTHS_MS), _MAX_INT64]


def _gpu_ms(milli_gpu_ms: Decimal | None) -> int:
    return min(int(milli_gpu_ms or 0) // MILLI_PER_GPU, _MAX_INT64)


async def usage(connection: asyncpg.Connection, request: GetUsageRequest, now_ms: int) -> list[Usage]:
    start, groups = request.start_at_ms, list(request.group_by)
    check_time(start, "start_at_ms")
    check_time(request.end_at_ms, "end_at_ms")
    require(not request.end_at_ms or request.end_at_ms >= start, "end_at_ms", "is before start_at_ms. Swap them.")
    for group in groups:
        require(group in GROUPS, "group_by", f'cannot group by "{group}". Use {", ".join(GROUPS)}.')
    end = request.end_at_ms or max(start, now_ms)
    # Where the intervals are gone, only a boundary of the rollups can be summed from.
    pruned_before_ms = await connection.fetchval("SELECT pruned_before_ms FROM retention")
    start, end = (at_ms - at_ms % WIDTHS_MS[0] if at_ms < pruned_before_ms else at_ms for at_ms in (start, end))
    rows = await connection.fetch(_USAGE, _steps(start), _steps(end), start, min(end, now_ms), groups, end)
    return [
        Usage(
            queue=queue.decode(),
            submitter=who.decode(),
            flavor=flavor.decode(),
            cluster=cluster.decode(),
            ancestors=ancestors.decode().split("\n")[:-1],
            gpu_ms=_gpu_ms(total),
            stranded_gpu_ms=_gpu_ms(stranded),
            measured_gpu_ms=min(int(measured), _MAX_INT64),
            busy_gpu_ms=min(int(busy), _MAX_INT64),
            unfunded_gpu_ms=_gpu_ms(unfunded),
        )
        for queue, who, flavor, cluster, ancestors, total, unfunded, stranded, measured, busy in rows
    ]
