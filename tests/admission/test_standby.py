"""Two replicas of admission over one ledger, each of which takes any call."""

import asyncio
from contextlib import asynccontextmanager, suppress

from grpc_health.v1 import health_pb2, health_pb2_grpc

from moorage.rpc.serving import Server
from moorage.v1 import admission_pb2 as pb
from moorage.v1 import ledger_pb2
from moorage.v1.admission_pb2_grpc import AdmissionStub
from moorage.v1.ledger_pb2_grpc import LedgerStub
from moorage_admission.service import AdmissionService
from moorage_placement.service import PlacementService
from moorage_sandbox.host import free_ports
from tests.admission.served import admitted, plain_channel, reason_of, running, setup, submit
from tests.support.builders import job, nodes
from tests.support.system import eventually


@asynccontextmanager
async def replica(ledger, placement=None):
    server = Server("127.0.0.1:0")

    async def serve():
        async with server.serving(AdmissionService(placement or ledger, ledger, server.address)):
            await asyncio.Future()

    async def stop():
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    task = asyncio.create_task(serve())
    try:
        await eventually(lambda: server.ready)
        async with plain_channel(server.address) as link:
            stub = AdmissionStub(link)
            stub.stop, stub.health = stop, health_pb2_grpc.HealthStub(link)
            yield stub
    finally:
        await stop()


async def uids(stub):
    return [each.spec.uid for each in (await stub.ListWorkloads(pb.ListWorkloadsRequest())).workloads]


async def test_a_standby_passes_calls_streams_and_errors_on(backend):
    async with replica(backend) as leader, replica(backend) as standby:
        await standby.Apply(setup(nodes(1)))
        await standby.Submit(submit(job("one")))
        assert (await admitted(standby, "one"))[0] == (await admitted(leader, "one"))[0]
        assert await reason_of(standby.Cancel(pb.CancelRequest(workload={"uid": "none"}))) == "NOT_FOUND"


async def test_an_adapter_that_leaves_a_standby_has_left_the_leader_too(backend):
    async with replica(backend) as leader, replica(backend) as standby:
        await leader.Apply(setup([]))
        stream = standby.Sync()
        await stream.write(pb.SyncRequest(source="kubernetes", complete=True))
        await stream.read()
        await leader.Submit(submit(job("one")))
        stream.cancel()

        async def is_stalled():
            found = await leader.GetWorkload(pb.GetWorkloadRequest(workload={"uid": "one"}))
            return "adapter" in found.workload.status.wait.message

        await eventually(is_stalled)


async def test_a_standby_takes_over_from_a_leader_that_stops_and_a_call_meanwhile_acts_once(backend):
    async with replica(backend) as leader, replica(backend) as standby:
        await leader.Apply(setup(nodes(2)))
        first = await leader.Submit(submit(job("one"), request_id="r1"))
        _, _, revision = await admitted(standby, "one")
        await leader.stop()
        assert await standby.Submit(submit(job("one"), request_id="r1")) == first
        await standby.Submit(submit(job("two")))
        assert (await admitted(standby, "two", revision))[1] == {"two"}


async def test_a_leader_that_was_replaced_stores_nothing_ends_its_streams_and_leads_again_later(backend):
    async with replica(backend) as old, plain_channel(backend) as link:
        watch = old.Watch(pb.WatchRequest())
        await watch.read()
        await LedgerStub(link).Lead(ledger_pb2.LeadRequest(holder="another"))
        refused = await reason_of(old.Submit(submit(job("lost"))))
        assert await reason_of(watch.read()) == "UNAVAILABLE"
        await old.Submit(submit(job("later")))
        # Unless it had noticed, and led again, before the call came.
        assert (refused, await uids(old)) in (("UNAVAILABLE", ["later"]), (None, ["later", "lost"]))


async def test_without_placement_admission_takes_calls_and_is_not_healthy(backend):
    placement = f"127.0.0.1:{free_ports(1)[0]}"
    async with replica(backend, placement) as stub:

        async def serves(service=""):
            response = await stub.health.Check(health_pb2.HealthCheckRequest(service=service))
            return response.status == response.SERVING

        assert (await serves(), await serves("moorage.v1.Admission")) == (False, True)
        async with running(PlacementService(), listen=placement):
            await eventually(serves)
