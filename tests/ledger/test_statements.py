"""Sums by namespace, workload and label, and months that stay as they closed."""

import time

from moorage.model.errors import Reason
from moorage.model.ledger import UNQUEUED, ClockCorrection
from moorage.model.prices import closed_before_ms
from moorage.model.utc import DAY_MS, month_start_ms
from moorage.model.value import replace
from moorage.model.workload import Interval
from moorage.v1.ledger_pb2 import GetUsageRequest, ListHistoryRequest
from tests.ledger.writer import connected, ledger, refusal
from tests.support.system import eventually

HOUR_MS = 3_600_000
ODD = "é\\000'\"%\0"


def run(uid, start, end, milli_gpus=1000, **more):
    more = {"queue": "Queue/a", "namespace": "ns", "name": "train"} | more
    return Interval(uid, 1, milli_gpus=milli_gpus, start_at_ms=start, end_at_ms=end, **more)


async def sums(writer, start, end, by, *fields, as_billed=False):
    request = GetUsageRequest(start_at_ms=start, end_at_ms=end, group_by=by, as_billed=as_billed, page_size=1)
    groups = [each for page in await writer.pages(writer.stub.GetUsage, request) for each in page.usage]
    return [
        (*(getattr(each, field) for field in fields), *each.label_values, each.gpu_ms * 1000 + each.gpu_us)
        for each in groups
    ]


async def test_every_grouping_adds_up_to_the_same_total_until_retention_takes_the_names(writer, database_url):
    unqueued = [run(f"unqueued/{n}", n, n + 1, queue=UNQUEUED, namespace="", name="") for n in (11, 12)]
    await writer.commit(
        intervals=(
            run("a", 1, 13, 143, labels={"project": ODD, "sub-project": "x"}),
            run("b", 15, 0, 143, labels={ODD: "y", "project": "p"}, namespace="other"),
            run("c", 20, 30),
            *unqueued,
        )
    )
    assert await sums(writer, 10, 20, []) == [(3144,)]
    assert await sums(writer, 10, 20, ["namespace"], "namespace") == [("", 2000), ("ns", 429), ("other", 715)]
    by_workload = await sums(writer, 10, 20, ["workload"], "uid", "name")
    assert by_workload == [("", "", 2000), ("a", "train", 429), ("b", "train", 715)]
    assert await sums(writer, 10, 20, ["label:project"]) == [("", 2000), ("p", 715), (ODD, 429)]
    assert await sums(writer, 10, 20, [f"label:{ODD[:-1]}", "label:sub-project"]) == [("", "", 2715), ("", "x", 429)]
    async with connected(database_url) as connection:
        await connection.execute("UPDATE retention SET pruned_before_ms = 600000")
    assert (await refusal(sums(writer, 10, 20, ["workload"]))).reason == Reason.NOT_FOUND


async def test_what_is_learnt_of_a_closed_month_is_charged_when_it_is_learnt(writer, database_url):
    end = closed_before_ms(time.time_ns() // 1_000_000)
    start, last_day, later = month_start_ms(end - 1), end - DAY_MS, end + 40 * DAY_MS
    lost, spans = run("lost", end - 5 * HOUR_MS, 0), run("spans", start - HOUR_MS, 0)
    await writer.commit(intervals=(lost, spans, run("ahead", end + HOUR_MS, end + 2 * HOUR_MS)))
    async with connected(database_url) as connection:
        await connection.execute("UPDATE schema_versions SET applied_at = now() - interval '1 year'")

    async def statements():
        return [await sums(writer, start, end, by, "uid", as_billed=True) for by in ([], ["workload"])]

    closed = await statements()
    await writer.commit(intervals=(replace(spans, end_at_ms=end), replace(lost, end_at_ms=end - 3 * HOUR_MS)))
    await writer.commit(intervals=(run("late", last_day - HOUR_MS, last_day + HOUR_MS),))
    await writer.commit(clock_correction=ClockCorrection(end + 1, 2 * HOUR_MS))
    assert await statements() == closed
    assert await sums(writer, start, end, ["workload"], "uid") != closed[1]
    hour = HOUR_MS * 1000
    assert await sums(writer, end, later, ["workload"], "uid", "corrects_at_ms", as_billed=True) == [
        ("ahead", last_day, hour),
        ("late", last_day - DAY_MS, hour),
        ("late", last_day, hour),
        ("lost", last_day, -3 * hour),
    ]
    billed = await sums(writer, 0, later, [], as_billed=True)
    assert [(sum(total for (total,) in billed),)] == await sums(writer, 0, later, [])

    async def is_pruned():
        return not await writer.intervals()

    async with ledger(database_url, keep_history_ms=HOUR_MS):
        await eventually(is_pruned)
    assert await sums(writer, start, end, [], "uid", as_billed=True) == closed[0]
    assert await sums(writer, 0, later, [], as_billed=True) == billed


async def test_the_time_of_no_workload_is_listed_until_it_has_settled(writer):
    now = time.time_ns() // 1_000_000
    samples = [Interval(f"unqueued/{n}", gpus=1, start_at_ms=n, end_at_ms=n + 1) for n in range(1, 2_002)]
    booked = Interval("booking/b", gpus=8, start_at_ms=1)
    await writer.commit(intervals=(*samples, booked, run("a", 1, 2)))

    async def listed(since_ms):
        page = await writer.stub.ListHistory(ListHistoryRequest(unowned_since_ms=since_ms))
        return sorted(each.uid for each in page.intervals), page.unowned_since_ms, page.more_unowned

    first, since_ms, more = await listed(1)
    assert (len(first), more) == (2_001, True)
    assert await listed(since_ms) == (["booking/b", "unqueued/2001"], 2_003, False)
    await writer.commit(intervals=(replace(booked, end_at_ms=now),))
    uids, since_ms, _ = await listed(2_003)
    assert (uids, since_ms < now) == (["booking/b"], True)
