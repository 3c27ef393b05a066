"""Old history goes, and the GPU time that it stood for stays."""

import time
from random import Random

from moorage.model.ledger import HistoryEntry
from moorage.model.workload import Interval
from moorage.v1 import ledger_pb2 as pb
from moorage_ledger import retention
from moorage_ledger.usage import WIDTHS_MS
from tests.ledger.writer import ledger
from tests.support.system import eventually

HOUR, DAY, STEP = 3_600_000, 86_400_000, WIDTHS_MS[0]
NOW = time.time_ns() // 1_000_000 // STEP * STEP


async def test_old_entries_and_intervals_go_and_every_sum_stays(writer, database_url):
    rng = Random(1)
    starts = sorted(NOW - rng.randrange(DAY, 9 * DAY) for _ in range(2 * retention._BATCH + 1))
    old = [
        Interval(f"old{n}", queue=rng.choice("ab"), gpus=n % 3, start_at_ms=at, end_at_ms=at + rng.randrange(1, HOUR))
        for n, at in enumerate(starts)
    ]
    kept = [
        Interval("long", queue="a", gpus=8, start_at_ms=NOW - 8 * DAY + 1, end_at_ms=NOW - 7),
        Interval("open", queue="b", gpus=2, start_at_ms=NOW - 7 * DAY + 1),
        Interval("recent", queue="b", gpus=1, start_at_ms=NOW - HOUR + 5, end_at_ms=NOW - 11),
    ]
    entries = [HistoryEntry(at_ms=each.start_at_ms, uid=each.uid) for each in (*old, kept[-1])]
    await writer.commit(intervals=(*old, *kept), history=tuple(entries))
    periods = [(0, NOW), (NOW - 8 * DAY, NOW - 3 * DAY - STEP), (NOW - 2 * DAY, NOW - 9), (NOW - HOUR + 9, NOW - 99)]
    before = [await writer.usage(*period, by=["queue"]) for period in periods]

    async def is_pruned():
        return len((await writer.stub.ListIntervals(pb.ListIntervalsRequest(page_size=4))).intervals) == len(kept)

    async with ledger(database_url, keep_history_ms=12 * HOUR):
        await eventually(is_pruned)
    assert await writer.intervals() == kept
    assert [each.uid for each in await writer.history()] == ["recent"]
    assert [await writer.usage(*period, by=["queue"]) for period in periods] == before
    # A moment in the pruned past is rounded down, so periods that meet there still add up.
    middle = NOW - 5 * DAY + 12_345
    assert await writer.total(0, middle) == await writer.total(0, NOW - 5 * DAY)
    assert await writer.total(0, middle) + await writer.total(middle, NOW) == await writer.total(0, NOW)

    await writer.commit(history=(HistoryEntry(at_ms=NOW, uid="next"),))
    assert [each.sequence for each in await writer.history()] == [len(entries), len(entries) + 1]
