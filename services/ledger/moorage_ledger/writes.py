"""Stores records, each in one statement."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any

import asyncpg

from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import check_time, require
from moorage.v1.ledger_pb2 import CommitRequest, Record, Utilisation
from moorage.v1.workload_pb2 import FUNDING_UNFUNDED, Interval
from moorage_ledger import objects, samples
from moorage_ledger.keys import account_id, key_of
from moorage_ledger.usage import HOUR_MS, WIDTHS_MS

# A record of more objects is taken apart off the event loop.
_SMALL_RECORD = 1_000

# Every part joins `turn`, which has a row only if the caller leads and is in step. Its lock on the leader's row
# lasts until the transaction ends, so a new leader sees all of this record or none.
_COMMIT = """
WITH turn AS (
    UPDATE leader SET last_commit = $2, last_entry = last_entry + cardinality($8::bigint[])
    WHERE epoch = $1 AND epoch > 0 AND last_commit + 1 = $2
    RETURNING last_entry - cardinality($8::bigint[]) AS entries_before
), kept AS (
    INSERT INTO objects (kind, key, body)
    SELECT new.* FROM turn, unnest($3::text[], $4::bytea[], $5::bytea[]) AS new
    ON CONFLICT (kind, key) DO UPDATE SET body = excluded.body
), removed AS (
    DELETE FROM objects USING turn, unnest($6::text[], $7::bytea[]) AS old (kind, key)
    WHERE objects.kind = old.kind AND objects.key = old.key
), logged AS (
    INSERT INTO history (sequence, at_ms, uid, body)
    SELECT entries_before + place, at_ms, uid, body
    FROM turn, unnest($8::bigint[], $9::bytea[], $10::bytea[]) WITH ORDINALITY AS new (at_ms, uid, body, place)
), named AS (
    INSERT INTO accounts (id, queue, submitter, flavor, unfunded, cluster)
    SELECT new.*
    FROM turn, unnest($11::uuid[], $12::bytea[], $13::bytea[], $14::bytea[], $15::boolean[], $16::bytea[]) AS new
    ON CONFLICT DO NOTHING
), charged AS (
    INSERT INTO intervals (uid, attempt, part, account, gpus, start_at_ms, end_at_ms, body)
    SELECT new.* FROM turn, unnest(
        $17::bytea[], $18::integer[], $19::integer[], $20::uuid[],
        $21::bigint[], $22::bigint[], $23::bigint[], $24::bytea[]
    ) AS new
    ON CONFLICT (uid, attempt, part) DO UPDATE SET
        account = excluded.account, gpus = excluded.gpus, body = excluded.body,
        start_at_ms = excluded.start_at_ms, end_at_ms = excluded.end_at_ms
    WHERE intervals.end_at_ms = 0
    RETURNING account, gpus, start_at_ms, end_at_ms
), rolled_up AS (
    INSERT INTO rollups (width_ms, start_at_ms, account, gpus, gpus_by_time)
    SELECT width_ms, at_ms - at_ms % width_ms, account, sum(signed), sum(signed::numeric * at_ms)
    FROM charged,
        LATERAL (VALUES (start_at_ms, -gpus), (end_at_ms, gpus)) AS edge (at_ms, signed),
        unnest($31::bigint[]) AS width_ms
    WHERE end_at_ms > 0 AND gpus > 0
    GROUP BY 1, 2, 3
    ON CONFLICT (width_ms, start_at_ms, account) DO UPDATE SET
        gpus = rollups.gpus + excluded.gpus, gpus_by_time = rollups.gpus_by_time + excluded.gpus_by_time
), measured AS (
    INSERT INTO utilisation (start_at_ms, account, measured_gpu_ms, busy_gpu_ms)
    SELECT hour, account, sum(measured), sum(busy)
    FROM turn, unnest($25::bigint[], $26::uuid[], $27::bigint[], $28::bigint[]) AS new (hour, account, measured, busy)
    GROUP BY 1, 2
    ON CONFLICT (start_at_ms, account) DO UPDATE SET
        measured_gpu_ms = utilisation.measured_gpu_ms + excluded.measured_gpu_ms,
        busy_gpu_ms = utilisation.busy_gpu_ms + excluded.busy_gpu_ms
), sampled AS (
    INSERT INTO samples (at_ms, figures)
    SELECT at_ms, figures::float8[] FROM turn, unnest($29::bigint[], $30::text[]) AS new (at_ms, figures)
    ON CONFLICT DO NOTHING
)
SELECT EXISTS (SELECT FROM turn)
"""


async def commit(connection: asyncpg.Connection, request: CommitRequest) -> bool:
    """True if it stored the record, and False for a repeat of the last commit."""
    record = request.record
    large = len(record.nodes) + len(record.workloads) > _SMALL_RECORD
    arrays = await asyncio.to_thread(_arrays, record) if large else _arrays(record)
    if await connection.fetchval(_COMMIT, request.epoch, request.sequence, *arrays, WIDTHS_MS):
        return True
    [(epoch, holder, last)] = await connection.fetch("SELECT epoch, holder, last_commit FROM leader")
    if epoch != request.epoch or not epoch:
        leader = f'"{holder.decode()}" leads under epoch {epoch}' if epoch else "nobody has called Lead"
        raise MoorageError(Reason.STALE_EPOCH, f"epoch {request.epoch} may not write: {leader}.")
    if last != request.sequence or not last:
        message = f"is {request.sequence}, and the next commit is {last + 1}."
        raise MoorageError(Reason.COMMIT_OUT_OF_STEP, message, field="sequence")
    return False


def _arrays(record: Record) -> list[Sequence[Any]]:
    """The parameters $3 to $30 of the commit."""
    changes = objects.changes(record)
    intervals = _distinct(record.intervals)
    accounts = set(map(_account_of, intervals))
    accounts |= {(each.queue, each.submitter, each.flavor, False, "") for each in record.utilisation}
    return [
        *_columns(3, [(*identity, body) for identity, body in changes.items() if body is not None]),
        *_columns(2, [identity for identity, body in changes.items() if body is None]),
        *_columns(3, [(each.at_ms, key_of(each.uid), each.SerializeToString()) for each in record.history]),
        *_columns(6, [_account_row(*each) for each in accounts]),
        *_columns(8, [_interval_row(each) for each in intervals]),
        *_columns(4, [_utilisation_row(each) for each in record.utilisation]),
        *_columns(2, [samples.row_of(each) for each in record.samples]),
    ]


def _account_of(interval: Interval) -> tuple[str, str, str, bool, str]:
    return interval.queue, interval.submitter, interval.flavor, interval.funding == FUNDING_UNFUNDED, interval.cluster


def _account_row(queue: str, submitter: str, flavor: str, unfunded: bool, cluster: str) -> tuple[Any, ...]:
    key = account_id(queue, submitter, flavor, unfunded, cluster)
    return key, queue.encode(), submitter.encode(), flavor.encode(), unfunded, cluster.encode()


def _columns(width: int, rows: Sequence[tuple[Any, ...]]) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


def _distinct(intervals: Sequence[Interval]) -> Collection[Interval]:
    """What writing them one by one would leave: the first closed one of each key, or else the last."""
    latest: dict[tuple[str, int, int], Interval] = {}
    for each in intervals:
        key = (each.uid, each.attempt, each.part)
        if key not in latest or not latest[key].end_at_ms:
            latest[key] = each
    return latest.values()


def _utilisation_row(sample: Utilisation) -> tuple[Any, ...]:
    check_time(sample.at_ms, "record.utilisation.at_ms")
    within = 0 <= sample.busy_gpu_ms <= sample.measured_gpu_ms
    require(within, "record.utilisation.busy_gpu_ms", "is not between 0 and measured_gpu_ms.")
    # A period that ends on the hour lies in the hour before.
    hour = max(0, sample.at_ms - 1) // HOUR_MS * HOUR_MS
    return hour, account_id(sample.queue, sample.submitter, sample.flavor), sample.measured_gpu_ms, sample.busy_gpu_ms


def _interval_row(interval: Interval) -> tuple[Any, ...]:
    start, end = interval.start_at_ms, interval.end_at_ms
    check_time(start, "record.intervals.start_at_ms")
    require(not end or end >= start, "record.intervals.end_at_ms", "is before the interval's start.")
    require(interval.gpus >= 0, "record.intervals.gpus", "is negative.")
    account = account_id(*_account_of(interval))
    key = (key_of(interval.uid), interval.attempt, interval.part)
    return (*key, account, interval.gpus, start, end, interval.SerializeToString())
