import pytest

from moorage.model.ledger import Utilisation
from moorage.v1 import ledger_pb2 as pb
from tests.ledger.writer import refusal

HOUR = 3_600_000
T0 = 472_222 * HOUR


def sample(at_ms=T0 + 1, measured=100, busy=40, queue="a"):
    return Utilisation("uid", 1, queue, "ada", "gpu", at_ms, measured, busy)


async def measured(writer, start=0, end=0, by=()):
    response = await writer.stub.GetUsage(pb.GetUsageRequest(start_at_ms=start, end_at_ms=end, group_by=by))
    return [(each.queue, each.gpu_ms, each.measured_gpu_ms, each.busy_gpu_ms) for each in response.usage]


async def test_samples_add_up_by_account_and_a_repeated_commit_adds_nothing(writer):
    await writer.commit(utilisation=(sample(), sample(busy=0), sample(queue="b")))
    await writer.commit(utilisation=(sample(),))
    await writer.send(writer.epoch, writer.sequence, utilisation=(sample(),))
    assert await measured(writer, by=["queue"]) == [("a", 0, 300, 80), ("b", 0, 100, 40)]
    assert await measured(writer) == [("", 0, 400, 120)]


async def test_a_period_counts_the_hours_that_it_touches(writer):
    await writer.commit(utilisation=(sample(T0, 1, 0), sample(T0 + 1, 10, 0), sample(T0 + HOUR + 1, 100, 0)))
    periods = [(T0, T0 + HOUR), (T0 + 5, T0 + 6), (T0 - 1, T0 + HOUR + 1), (T0 + 5, T0 + 5)]
    assert [sum(row[2] for row in await measured(writer, *each)) for each in periods] == [10, 10, 111, 0]


@pytest.mark.parametrize("bad", [sample(busy=101), sample(busy=-1), sample(at_ms=-1)])
async def test_a_bad_sample_stores_nothing(writer, bad):
    assert (await refusal(writer.commit(utilisation=(sample(), bad)))).field.startswith("record.utilisation")
    assert await measured(writer) == []
