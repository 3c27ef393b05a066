"""The fleet's samples, and unfunded GPU time apart from the rest."""

import pytest

from moorage.model.ledger import Sample
from moorage.model.workload import Funding, Interval
from moorage.rpc.wire import decode
from moorage.v1 import ledger_pb2 as pb
from tests.ledger.writer import refusal


async def test_samples_add_up_by_step_and_a_step_with_none_is_left_out(writer):
    figures = range(1, len(Sample.__struct_fields__))
    await writer.commit(samples=tuple(Sample(at_ms, *figures) for at_ms in (100, 101, 110, 131, 136)))
    response = await writer.stub.ListSamples(pb.ListSamplesRequest(start_at_ms=100, end_at_ms=135, step_ms=10))
    assert [decode(each, Sample) for each in response.samples] == [
        Sample(110, *(2 * n for n in figures)),
        Sample(135, *figures),
    ]


@pytest.mark.parametrize("asked", [{"step_ms": 1}, {"step_ms": -1}, {"start_at_ms": 2, "end_at_ms": 1}])
async def test_too_many_steps_or_a_period_backwards_is_refused(writer, asked):
    assert (await refusal(writer.stub.ListSamples(pb.ListSamplesRequest(**asked)))).field in asked


async def test_unfunded_time_is_part_of_its_group_and_is_told_apart(writer):
    intervals = [Interval(each.name, queue="a", gpus=1, start_at_ms=10, end_at_ms=20, funding=each) for each in Funding]
    await writer.commit(
        intervals=(*intervals, Interval("open", queue="a", gpus=2, start_at_ms=25, funding=Funding.UNFUNDED))
    )
    [usage] = (await writer.stub.GetUsage(pb.GetUsageRequest(start_at_ms=15, end_at_ms=30, group_by=["queue"]))).usage
    assert (usage.gpu_ms, usage.unfunded_gpu_ms) == (4 * 5 + 10, 5 + 10)
