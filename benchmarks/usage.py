"""A week's usage of 1,000 queues, from a ledger with ten million intervals."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

import asyncpg

from benchmarks.deployment import deployed
from benchmarks.figures import Figure
from moorage.client import Client
from moorage_ledger.keys import Account, account_id
from moorage_ledger.usage import WIDTHS_MS

INTERVALS, DAYS, QUERIES = 10_000_000, 8, 20
DAY_MS, WEEK_MS = 86_400_000, 7 * 86_400_000
# Ten divisions of ten teams of ten people.
QUEUES = [f"Queue/d{n // 100}-t{n // 10 % 10}-p{n % 10}" for n in range(1_000)]
_INDEXES = "SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'intervals' AND indexname <> 'intervals_pkey'"
# They start evenly and last up to two hours. Those that would end in the future are open.
_INTERVALS = """
INSERT INTO intervals (uid, attempt, part, account, amount, start_at_ms, end_at_ms, body)
SELECT int8send(n), 1, 0, ($1::uuid[])[1 + floor(random() * cardinality($1))], 1000 << n % 4, start_at_ms,
    CASE WHEN start_at_ms + length_ms < $3 THEN start_at_ms + length_ms ELSE 0 END, repeat('x', 150)::bytea
FROM (
    SELECT n, $2::bigint + ($3::bigint - $2) * n / $4 AS start_at_ms, 1 + floor(random() * 7200000)::bigint AS length_ms
    FROM generate_series(0, $4::integer - 1) AS n
) AS drawn
"""
_ROLLUPS = """
WITH narrowest AS (
    SELECT at_ms - at_ms % ($1::bigint[])[1] AS start_at_ms, account, sum(signed) AS net, sum(signed * at_ms) AS timed
    FROM intervals, LATERAL (VALUES (start_at_ms, -amount), (end_at_ms, amount)) AS edge (at_ms, signed)
    WHERE end_at_ms > 0 GROUP BY 1, 2
)
INSERT INTO rollups
SELECT width_ms, start_at_ms - start_at_ms % width_ms, account, sum(net), sum(timed)
FROM narrowest, unnest($1) AS width_ms GROUP BY 1, 2, 3 ORDER BY 2
"""
_SCAN = """
SELECT
    sum(amount / 1000 * greatest(0, least($2::bigint, coalesce(nullif(end_at_ms, 0), $2)) - greatest($1, start_at_ms)))
FROM intervals
"""


async def _fill(url: str, now_ms: int) -> None:
    """In SQL, since committing them all would take hours. The answer is checked against a scan."""
    connection = await asyncpg.connect(url, server_settings={"work_mem": "1GB", "maintenance_work_mem": "1GB"})
    accounts = {
        account_id(Account(name, name[-2:], "gpu")): (name.encode(), name[-2:].encode(), b"gpu") for name in QUEUES
    }
    await connection.executemany("INSERT INTO accounts VALUES ($1, $2, $3, $4)", [(k, *v) for k, v in accounts.items()])
    indexes = await connection.fetch(_INDEXES)
    for name, _ in indexes:
        await connection.execute(f"DROP INDEX {name}")
    await connection.execute(_INTERVALS, list(accounts), now_ms - DAYS * DAY_MS, now_ms, INTERVALS)
    for _, definition in indexes:
        await connection.execute(definition)
    await connection.execute(_ROLLUPS, WIDTHS_MS)
    await connection.execute("VACUUM ANALYZE")
    await connection.execute("CHECKPOINT")
    await connection.close()


async def _scanned(url: str, start_at_ms: int, end_at_ms: int) -> int:
    connection = await asyncpg.connect(url)
    total = await connection.fetchval(_SCAN, start_at_ms, end_at_ms)
    await connection.close()
    return int(total)


def _tree(client: Client, end_at_ms: int) -> tuple[Counter[str], float]:
    """The GPU time of every person, team and division and of the root, and the milliseconds that it took."""
    began, tree = time.perf_counter(), Counter()
    for each in client.usage(start_at_ms=end_at_ms - WEEK_MS, end_at_ms=end_at_ms, group_by="queue"):
        for depth in range(4):
            tree["-".join(each.queue.split("-")[:depth])] += each.gpu_ms
    return tree, (time.perf_counter() - began) * 1000


def week(_: Path | None) -> Iterator[Figure]:
    with deployed("ledger") as deployment:
        url, client, now_ms = deployment.postgres.url, deployment.client("ledger"), time.time_ns() // 1_000_000
        asyncio.run(_fill(url, now_ms))
        ends = [now_ms, *Random(1).sample(range(now_ms - (DAYS * DAY_MS - WEEK_MS), now_ms), QUERIES - 1)]
        trees, times = zip(*(_tree(client, end) for end in ends), strict=True)
        for tree, end in ((trees[0], ends[0]), (trees[1], ends[1])):
            assert (len(tree), tree[""]) == (1_111, asyncio.run(_scanned(url, end - WEEK_MS, end)))
    yield Figure(f"usage of {len(QUEUES):,} queues over 7 days: median", median(times), "ms", 200)
    yield Figure(f"  slowest of {QUERIES}", max(times), "ms", 200)
