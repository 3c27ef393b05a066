"""The Python client against the real services."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from moorage.client import Client
from moorage.model.admission import Observation, ObservationKind
from moorage.model.config import Config, Flavor, Sharing, UsageSettings
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import GPU
from moorage.model.placement import GangRequest, RefusalCause
from moorage.model.value import replace
from moorage.model.workload import WorkloadState
from moorage.rpc.calls import rpc
from moorage.rpc.serving import Server
from moorage_admission.service import AdmissionService
from moorage_ledger.service import LedgerService
from moorage_placement.service import PlacementService
from tests.support.builders import job, nodes, settings, team
from tests.support.commands import eventually

CONFIG = Config.of([Flavor("any"), *team("a")])


@contextmanager
def hosted(services, listen="127.0.0.1:0"):
    """Serves from another thread, since the client blocks."""
    address, stop = Future(), threading.Event()

    async def serve():
        server = Server(listen)
        address.set_result(server.address)
        async with server.serving(*services(server.address)):
            await asyncio.to_thread(stop.wait)

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(asyncio.run, serve())
        try:
            yield address.result(timeout=60)
        finally:
            stop.set()
            done.result()


def everything(database_url, admission=AdmissionService):
    return lambda own: [LedgerService(database_url), PlacementService(), admission(own, own)]


@pytest.fixture
def client(database_url):
    with hosted(everything(database_url)) as address, Client(address) as connected:
        connected.wait_until_ready()
        yield connected


def admitted(changes, uid):
    workloads = (each for response in changes for each in response.workloads)
    return next(each for each in workloads if each.spec.uid == uid and each.status.state is WorkloadState.ADMITTED)


def refusal(call, *args, **kwargs):
    with pytest.raises(MoorageError) as refused:
        call(*args, **kwargs)
    return refused.value


def test_a_workload_is_submitted_watched_reported_and_charged(client):
    client.apply(config=CONFIG, nodes=nodes(2))
    good, bad = client.submit([job("train", "2x8", submitter="ada"), job("empty", "0x8")])
    assert (good.uid, bad.problem.field) == ("train", "pod_sets[0].count")
    assert sorted(admitted(client.watch(), "train").status.assignments[0].nodes) == ["n1", "n2"]
    assert [each.free[GPU] for each in client.nodes()] == [0, 0]
    assert [each.admitted for each in client.queues()] == [1, 1]

    assert client.report([Observation("train", 1, ObservationKind.SUCCEEDED)]) == ()
    assert client.workload(name="train").status.state is WorkloadState.SUCCEEDED
    assert [entry.event for entry in client.history("train")] == ["SUBMITTED", "ADMITTED", "SUCCEEDED"]
    [held], [usage] = client.intervals("train"), client.usage(group_by="submitter")
    assert (usage.submitter, usage.gpu_ms) == ("ada", 16 * (held.end_at_ms - held.start_at_ms))


def test_a_workload_is_held_explained_and_released(client):
    client.apply(config=CONFIG, workloads=[job("first"), job("second")])
    assert client.explain(name="second").standings[0].place == 2
    assert client.hold(name="first") == "first"
    assert (client.explain("first").workload.status.held, client.explain("second").standings[0].place) == (True, 1)
    assert client.release("first") == "first"
    client.apply(nodes=nodes(1))
    assert admitted(client.watch(), "first").status.attempt == 1
    assert {refusal(call, "nobody").reason for call in (client.hold, client.release, client.explain)} == {"NOT_FOUND"}


def test_explained_usage_grows_while_nothing_else_happens(client):
    by_usage = [Flavor("any"), *team("a", sharing=Sharing.USAGE), settings(usage=UsageSettings(1_000, 1))]
    client.apply(config=Config.of(by_usage), nodes=nodes(1), workloads=[job("running"), job("waiting")])
    eventually(lambda: client.explain("waiting").standings[0].measures[0].value > 4)


def test_a_dry_run_stores_nothing_not_even_its_request_id(client):
    change = {"config": CONFIG, "nodes": nodes(1), "workloads": [job("first"), job("second")], "request_id": "r1"}
    effects = client.apply(**change, dry_run=True).effects
    assert {each.name: each.starts for each in effects} == {"first": True, "second": False}
    assert client.workloads() == client.nodes() == client.queues() == client.history() == []
    assert (client.apply(**change).effects, len(client.workloads())) == ((), 2)


def test_lists_follow_every_page_and_filter(client):
    client.submit(job(f"w{number:03}") for number in range(600))
    assert client.cancel(name="w599") == "w599"
    assert len(client.workloads()) == 600
    assert [each.spec.uid for each in client.workloads(states=[WorkloadState.CANCELLED])] == ["w599"]
    assert client.workloads(namespace="other") == client.workloads(queue="other") == []
    assert [entry.sequence for entry in client.history()] == list(range(1, 1_202))


def test_a_very_large_gang_comes_with_all_of_its_ranks(client):
    client.apply(config=CONFIG, nodes=nodes(110, gpus=100), workloads=[job("big", "10500x1")])
    watched = admitted(client.watch(), "big")
    for workload in (watched, client.workload("big"), client.explain("big").workload, *client.workloads()):
        assert len(workload.status.assignments[0].nodes) == 10_500


def test_place_changes_nothing(client):
    first, second = client.place(nodes(3), [GangRequest(job("gang", "2x8").pod_sets)] * 2)
    assert (len(first.plan.ranks[0].nodes), second.refusal.cause) == (2, RefusalCause.FULL_NOW)
    assert client.nodes() == []


def test_every_failure_is_a_moorage_error_with_a_reason(client):
    client.submit([job("one")], request_id="r1")
    assert refusal(client.submit, [job("two")], request_id="r1").reason == "REQUEST_ID_REUSED"
    assert refusal(client.workload, "nobody").reason == "NOT_FOUND"
    assert refusal(client.submit, [job("many")] * 1_001).reason == "LIMIT_EXCEEDED"
    assert refusal(next, client.watch(10**9)).reason == "REVISION_EXPIRED"
    assert refusal(next, client.watch(2**64)).reason == "INVALID_FIELD"
    assert refusal(client.submit, [job("huge", f"{2**31}x8")]).reason == "INVALID_FIELD"
    assert refusal(client.history, "\udcff").reason == "INVALID_FIELD"
    assert refusal(client.usage, start_at_ms=0.5).reason == "INVALID_FIELD"


def test_a_call_whose_reply_is_lost_is_repeated_and_acts_once(database_url):
    replies = []

    class LosesTheFirstReply(AdmissionService):
        @rpc
        async def Submit(self, request, context):
            replies.append(await super().Submit(request, context))
            if len(replies) == 1:
                raise MoorageError(Reason.UNAVAILABLE, "the connection broke.")
            return replies[-1]

    with hosted(everything(database_url, LosesTheFirstReply)) as address, Client(address, retry_s=60) as client:
        client.wait_until_ready()
        # With a source and no uid, each submission would be a new workload.
        client.submit([replace(job("once"), uid="")])
        assert (len(replies), len(client.workloads())) == (2, 1)


def test_an_overloaded_server_is_asked_again_after_its_delay_if_there_is_time(database_url):
    delays_ms = [60_000, 1]

    class Busy(AdmissionService):
        @rpc
        async def Submit(self, request, context):
            if delays_ms:
                raise MoorageError(Reason.OVERLOADED, "busy.", retry_after_ms=delays_ms.pop(0))
            return await super().Submit(request, context)

    with hosted(everything(database_url, Busy)) as address, Client(address, retry_s=30) as client:
        client.wait_until_ready()
        error = refusal(client.submit, [job("one")])
        assert (error.reason, error.retry_after_ms, delays_ms) == ("OVERLOADED", 60_000, [1])
        assert client.submit([job("one")])[0].uid == "one"


def test_a_watch_resumes_across_a_restart(database_url):
    with hosted(everything(database_url)) as address:
        client = Client(address)
        client.wait_until_ready()
        client.apply(config=CONFIG, nodes=nodes(2), workloads=[job("one")])
        changes = client.watch()
        admitted(changes, "one")
    assert address in refusal(client.wait_until_ready, 0.2).message
    with client, hosted(everything(database_url), listen=address):
        client.wait_until_ready()
        client.submit([job("two")])
        assert next(each.spec.uid for response in changes for each in response.workloads) == "two"


def test_a_call_to_the_wrong_service_says_so():
    with hosted(lambda _: [PlacementService()]) as address, Client(address) as client:
        assert f"{address} does not serve this call" in refusal(client.usage).message
