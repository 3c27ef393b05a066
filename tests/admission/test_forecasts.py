"""Forecasts as clients see them, through the real services."""

import subprocess
import sys

import psutil

from moorage.model.admission import ApplyRequest, ApplyResponse, Observation, ObservationKind, ReportRequest
from moorage.model.config import Config
from moorage.model.ledger import Record
from moorage.model.workload import Workload
from moorage.rpc.wire import decode, encode
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import ledger_pb2, ledger_pb2_grpc, overview_pb2
from moorage_admission import forecast_worker, forecaster
from moorage_admission.core.forecast.run_history import RunHistory
from tests.admission.served import admission, admitted, plain_channel, setup, submit
from tests.support.builders import flavor, group, job, node, nodes, team
from tests.support.system import eventually

HOUR_MS = 3_600_000


async def fill(stub, fleet=None):
    await stub.Apply(setup(fleet or nodes(1)))
    await stub.Submit(submit(job("running", max_exec_ms=HOUR_MS)))
    await admitted(stub, "running")


async def finish(stub, *uids):
    seen = tuple(Observation(uid, kind=ObservationKind.SUCCEEDED) for uid in uids)
    await stub.Report(encode(ReportRequest(observations=seen), pb.ReportRequest))


async def forecast_of(stub, uid):
    response = await stub.GetWorkload(pb.GetWorkloadRequest(workload=pb.WorkloadRef(uid=uid)))
    return decode(response.workload, Workload).status.forecast


async def dry_run(stub, spec):
    response = await stub.Apply(encode(ApplyRequest(workloads=(spec,), dry_run=True), pb.ApplyRequest))
    [effect] = decode(response, ApplyResponse).effects
    return effect


async def test_every_read_of_a_waiting_workload_has_its_forecast_until_it_is_held(backend):
    ref = pb.WorkloadRef(uid="next")

    async def reads():
        listed = await stub.ListWorkloads(pb.ListWorkloadsRequest())
        found = await stub.SearchWorkloads(overview_pb2.SearchWorkloadsRequest(text="next"))
        got = await stub.GetWorkload(pb.GetWorkloadRequest(workload=ref))
        explained = await stub.Explain(pb.ExplainRequest(workload=ref))
        views = listed.workloads[0], found.matches[0].workload, got.workload, explained.workload
        return [each.status.HasField("forecast") for each in views]

    async def is_watched():
        return any(each.status.HasField("forecast") for each in (await watch.read()).workloads)

    async with admission(backend, backend) as stub:
        await fill(stub)
        watch, plain = stub.Watch(pb.WatchRequest(forecasts=True)), stub.Watch(pb.WatchRequest())
        await plain.read()
        await watch.read()
        await stub.Submit(submit(job("next")))
        await eventually(is_watched)
        assert await reads() == [True] * 4
        assert await forecast_of(stub, "running") is None
        await stub.Hold(pb.HoldRequest(workload=ref))
        assert await reads() == [False] * 4
        # One that has not asked for forecasts gets each revision once.
        await stub.Submit(submit(job("last")))
        revisions, names = [], set()
        while "last" not in names:
            for each in (await plain.read()).workloads:
                revisions.append(each.status.revision)
                names.add(each.spec.name)
        assert revisions == sorted(set(revisions))


async def test_a_restart_learns_the_runs_in_the_ledger_which_holds_no_forecast(backend, monkeypatch):
    async with admission(backend, backend) as stub:
        await fill(stub)
        await stub.Submit(submit(job("next"), job("last")))
        await eventually(lambda: forecast_of(stub, "last"))
        await finish(stub, "running")
        await admitted(stub, "next")
        assert await forecast_of(stub, "next") is None
    history = RunHistory()
    monkeypatch.setattr(forecaster, "RunHistory", lambda: history)
    async with admission(backend, backend) as stub, plain_channel(backend) as link:
        await eventually(lambda: forecast_of(stub, "last"))
        assert [len(each.lengths_ms) for each in history.past_runs()] == [1]
        chunks = ledger_pb2_grpc.LedgerStub(link).Load(ledger_pb2.LoadRequest())
        stored = [each async for chunk in chunks for each in decode(chunk.record, Record).workloads]
        assert [each.status.forecast for each in stored] == [None] * 3


async def test_a_large_cluster_has_its_forecasts_made_in_a_process_that_is_replaced_and_ends_with_it(
    backend, monkeypatch
):
    def workers():
        return [each for each in psutil.Process().children() if "forecast_worker" in " ".join(each.cmdline())]

    monkeypatch.setattr(forecaster, "_RETRY_S", 0)
    async with admission(backend, backend) as stub:
        await fill(stub)
        await stub.Submit(submit(job("small")))
        await eventually(lambda: forecast_of(stub, "small"))
        assert not workers()
        await stub.Apply(setup(nodes(500, "cpu", gpus=0)))
        await stub.Submit(submit(job("first")))
        await eventually(lambda: forecast_of(stub, "first"))
        await stub.Submit(submit(job("second")))
        await eventually(lambda: forecast_of(stub, "second"))
        [worker] = workers()
        worker.kill()
        await stub.Submit(submit(job("third")))
        await eventually(lambda: forecast_of(stub, "third"))
    await eventually(lambda: not workers())


async def test_changes_that_never_settle_put_off_forecasts_only_for_so_long(backend, monkeypatch):
    monkeypatch.setattr(forecaster, "_BUSY_CHANGES", -1)
    monkeypatch.setattr(forecaster, "_LONGEST_PAUSE_S", 0.5)
    async with admission(backend, backend) as stub:
        await fill(stub)
        await stub.Submit(submit(job("next")))
        assert (await eventually(lambda: forecast_of(stub, "next"))).expected_at_ms


def test_the_pause_between_rounds_grows_with_the_line_but_lets_no_forecast_go_stale():
    assert forecaster.pause_s(0.01, 0.01, 5) < 0.5
    assert forecaster.pause_s(1, 0.01, 10_000) > 3
    assert all(2 * round_s + forecaster.pause_s(round_s, 1, 100_000) < 10 for round_s in (0.1, 1, 3, 4.5))


def test_the_process_ends_when_its_input_does_as_it_would_if_admission_were_killed():
    ended = subprocess.run([sys.executable, "-m", forecast_worker.__name__], input=b"", timeout=60, check=False)
    assert ended.returncode == 0


async def test_a_dry_run_gives_a_forecast_and_only_the_alternatives_that_start_sooner(backend):
    flavors = {"new": 3, "old": 2, "small": 1}
    fleet = [node(f"{name}{n}", labels={"pool": name}) for name, count in flavors.items() for n in range(count)]
    config = Config.of([*map(flavor, flavors), *team("a", groups=[group(new=24, old=16, small=8)])])
    async with admission(backend, backend) as stub:
        await stub.Apply(encode(ApplyRequest(config=config, nodes=tuple(fleet)), pb.ApplyRequest))
        await stub.Submit(submit(job("running", "2x8", select={"pool": "new"}, max_exec_ms=HOUR_MS)))
        await admitted(stub, "running")
        waits = await dry_run(stub, job("wanted", "2x8", select={"pool": "new"}))
        assert waits.forecast.made_at_ms < waits.forecast.expected_at_ms <= waits.forecast.likely_by_ms
        offered = [(each.change, each.pods, each.milli_gpus) for each in waits.alternatives]
        assert offered == [("pool=old", 2, 16_000), ("1 pod", 1, 8_000)]
        too_large = await dry_run(stub, job("wanted", "4x8", select={"pool": "old"}))
        assert (too_large.forecast, [each.change for each in too_large.alternatives]) == (None, ["2 pods"])
        starts = await dry_run(stub, job("wanted"))
        assert (starts.starts, starts.forecast, starts.alternatives) == (True, None, ())
