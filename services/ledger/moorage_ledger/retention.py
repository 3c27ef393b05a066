"""Deletes old history, samples and closed intervals, a few at a time. The rollups stay, so GPU time is never lost."""

import asyncio
import logging
import time

import asyncpg

from moorage.model.errors import MoorageError
from moorage_ledger import metrics
from moorage_ledger.database import Database
from moorage_ledger.usage import WIDTHS_MS

log = logging.getLogger(__name__)

_BATCH = 5_000
_EVERY_S, _RETRY_S = 60, 1
_HISTORY = f"""
DELETE FROM history
WHERE at_ms < $1 AND sequence = ANY(ARRAY(SELECT sequence FROM history ORDER BY sequence LIMIT {_BATCH}))
"""
# A name goes with the last of its history. Only one that is older than the oldest entry can have none left.
_NAMES = f"""
DELETE FROM workload_names WHERE uid = ANY(ARRAY(
    SELECT uid FROM workload_names AS named
    WHERE sequence < (SELECT coalesce(min(sequence), 9223372036854775807) FROM history) AND $1::bigint > 0
        AND NOT EXISTS (SELECT FROM history WHERE uid = named.uid)
    LIMIT {_BATCH}
))
"""
_INTERVALS = f"""
DELETE FROM intervals WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM intervals WHERE end_at_ms > 0 AND {{}} AND end_at_ms < $1 ORDER BY end_at_ms LIMIT {_BATCH}
))
"""
_SAMPLES = f"DELETE FROM samples WHERE at_ms = ANY(ARRAY(SELECT at_ms FROM samples WHERE at_ms < $1 LIMIT {_BATCH}))"
# `late_changes` is never pruned. The rollups have every correction in them, and a statement takes those rows out again
# and bills them in the month in which they were learnt. So without a row, both months' statements would change.
_DELETES = (
    ("history", _HISTORY),
    ("workload_names", _NAMES),
    ("samples", _SAMPLES),
    *(("intervals", _INTERVALS.format(each)) for each in ("amount > 0", "amount = 0")),
)


async def prune(database: Database, before_ms: int) -> None:
    # The cutoff is on a boundary of the rollups and is stored first, so that no sum relies on a row about to go.
    before_ms -= before_ms % WIDTHS_MS[0]
    async with database.writing() as connection:
        await connection.execute("UPDATE retention SET pruned_before_ms = $1 WHERE pruned_before_ms < $1", before_ms)
    for table, statement in _DELETES:
        deleted = 1
        while deleted:
            began = time.monotonic()
            async with database.writing() as connection:
                deleted = int((await connection.execute(statement, before_ms)).split()[-1])
            metrics.PRUNED.labels(table).inc(deleted)
            # Half of the time is left to commits.
            await asyncio.sleep(time.monotonic() - began)


async def prune_forever(database: Database, keep_ms: int) -> None:
    while True:
        pause_s = _EVERY_S
        try:
            await prune(database, max(0, time.time_ns() // 1_000_000 - keep_ms))
        except MoorageError:
            pause_s = _RETRY_S
        except asyncpg.PostgresError as error:
            log.warning("old history could not be deleted: %s", error)
        await asyncio.sleep(pause_s)
