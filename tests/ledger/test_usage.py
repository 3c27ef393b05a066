import random
import time
from collections import Counter

import pytest

from moorage.model.ledger import ClockCorrection
from moorage.model.value import replace
from moorage.model.workload import Interval
from moorage.v1.ledger_pb2 import GetUsageRequest
from moorage_ledger.usage import WIDTHS_MS
from tests.ledger.writer import connected, refusal

HOUR = 3_600_000
T0 = 1_700_000_000_000


def run(uid="a", start=T0, end=T0 + HOUR, gpus=8, **rest):
    return Interval(uid, **{"attempt": 1, **rest}, gpus=gpus, start_at_ms=start, end_at_ms=end)


async def test_an_end_delivered_twice_charges_once(writer):
    await writer.commit(intervals=(run(end=0),))
    await writer.commit(intervals=(run(), run(end=T0 + 2 * HOUR)))
    await writer.lead()
    for late in (run(), run(end=0), run(end=T0 + 3 * HOUR, gpus=1)):
        await writer.commit(intervals=(late,))
    assert await writer.total() == 28_800_000
    assert await writer.intervals() == [run()]


async def test_each_attempt_and_part_is_charged(writer):
    await writer.commit(intervals=(run(), run(attempt=2), run(attempt=2, part=1)))
    assert await writer.total() == 3 * 8 * HOUR


async def test_an_open_interval_counts_up_to_the_present_and_no_further(writer):
    start = time.time_ns() // 1_000_000 - HOUR
    await writer.commit(intervals=(run(start=start, end=0, gpus=1),))
    totals = [await writer.total(), await writer.total(end=start + 9 * HOUR)]
    assert HOUR <= totals[0] <= totals[1] <= time.time_ns() // 1_000_000 - start
    assert await writer.total(start=start + 2 * HOUR) == 0


async def test_groups_are_sorted_and_those_that_used_nothing_are_left_out(writer):
    await writer.commit(
        intervals=(
            run("1", queue="b", submitter="x", gpus=1),
            run("2", queue="a", submitter="y", gpus=2),
            run("3", queue="a", submitter="x", gpus=4, flavor="f"),
            run("4", queue="cpu-only", gpus=0),
            run("5", queue="instant", end=T0),
        )
    )
    assert await writer.usage(by=["queue"]) == [("a", "", "", 6 * HOUR), ("b", "", "", HOUR)]
    assert await writer.usage(by=["flavor", "submitter"]) == [
        ("", "x", "", HOUR),
        ("", "x", "f", 4 * HOUR),
        ("", "y", "", 2 * HOUR),
    ]
    assert await writer.usage(T0 + HOUR) == []


async def test_any_period_equals_the_sum_of_overlaps(writer):
    dice = random.Random(1)

    def moment():
        at = T0 + dice.randrange(dice.choice([HOUR, 30 * HOUR, 500 * HOUR]))
        return at - at % dice.choice([1, 1, *WIDTHS_MS]) + dice.choice([-1, 0, 0, 1])

    def period():
        return sorted((moment(), moment()))

    runs = [run(str(i), *period(), dice.randrange(65), queue=dice.choice("abc")) for i in range(600)]
    await writer.commit(intervals=tuple(replace(each, end_at_ms=0) for each in runs[:400]))
    await writer.commit(intervals=tuple(runs[50:300]))
    await writer.commit(intervals=tuple(runs[200:]))
    runs[:50] = [replace(each, end_at_ms=2**62) for each in runs[:50]]
    for start, end in (period() for _ in range(200)):
        expected = Counter()
        for each in runs:
            expected[each.queue] += each.gpus * max(0, min(end, each.end_at_ms) - max(start, each.start_at_ms))
        assert {group[0]: group[-1] for group in await writer.usage(start, end, ["queue"])} == +expected


async def test_intervals_inside_a_period_are_summed_without_being_read(writer, database_url):
    await writer.commit(intervals=(run(),))
    async with connected(database_url) as connection:
        await connection.execute("DELETE FROM intervals")
    assert await writer.total(T0 - HOUR, T0 + 2 * HOUR) == 8 * HOUR


async def test_a_sum_past_64_bits_is_capped_and_shorter_periods_stay_exact(writer):
    await writer.commit(intervals=(run(milli_gpus=2**62),))
    assert await writer.total() == 2**63 - 1
    assert await writer.total(T0 + 5, T0 + 8) == 3 * 2**62 // 1000


@pytest.mark.parametrize(
    ("asked", "field"),
    [({"by": ["team"]}, "group_by"), ({"start": -1}, "start_at_ms"), ({"start": 9, "end": 8}, "end_at_ms")],
)
async def test_a_bad_question_names_its_field(writer, asked, field):
    error = await refusal(writer.usage(**asked))
    assert (error.reason, error.field) == ("INVALID_FIELD", field)


@pytest.mark.parametrize("bad", [run(end=T0 - 1), run(gpus=-1), run(start=-1)])
async def test_an_impossible_interval_is_refused(writer, bad):
    assert (await refusal(writer.commit(intervals=(bad,)))).reason == "INVALID_FIELD"


async def test_groups_come_in_pages_when_asked(writer):
    await writer.commit(intervals=tuple(run(f"{q}{s}", queue=q, submitter=s) for q in "aé" for s in "xyz"))
    pages = await writer.pages(writer.stub.GetUsage, GetUsageRequest(group_by=["queue", "submitter"], page_size=4))
    names = [[each.queue + each.submitter for each in page.usage] for page in pages]
    assert names == [["ax", "ay", "az", "éx"], ["éy", "éz"]]


async def test_slices_are_summed_exactly_and_stranded_time_and_each_path_are_kept_apart(writer):
    moved = [run(f"mig{n}", gpus=1, milli_gpus=142, queue="q", ancestors=(team, "lab")) for n, team in enumerate("xxy")]
    await writer.commit(
        intervals=(*moved, run("cpu", gpus=0, stranded_milli_gpus=7_500, queue="q", ancestors=("y", "lab")))
    )
    groups = (await writer.stub.GetUsage(GetUsageRequest(group_by=["ancestors"]))).usage
    assert [(list(each.ancestors), each.gpu_ms, each.stranded_gpu_ms) for each in groups] == [
        (["x", "lab"], 284 * HOUR // 1000, 0),
        (["y", "lab"], 142 * HOUR // 1000, 7.5 * HOUR),
    ]


async def test_time_from_a_clock_that_was_ahead_is_moved_back_once(writer):
    ahead, wrong_from = 720 * HOUR, T0 + HOUR + 720 * HOUR
    ended_then, began_then = run("a", end=wrong_from + HOUR), run("b", start=wrong_from, end=0, gpus=1)
    await writer.commit(intervals=(ended_then, began_then, run("c", end=T0 + HOUR // 2)))
    await writer.commit(clock_correction=ClockCorrection(wrong_from, ahead))
    await writer.send(writer.epoch, writer.sequence, clock_correction=ClockCorrection(wrong_from, ahead))
    assert await writer.total(end=T0 + 3 * HOUR) == (16 + 2 + 4) * HOUR
    assert await writer.total(start=T0 + 3 * HOUR, end=T0 + 1000 * HOUR) == 997 * HOUR
    assert [each.end_at_ms for each in await writer.intervals(uid="a")] == [T0 + 2 * HOUR]
