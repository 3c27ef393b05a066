import asyncio

from moorage.v1 import admission_pb2 as pb
from moorage_ledger.service import LedgerService
from tests.admission.served import admission, admitted, reason_of, running, setup, submit
from tests.support.builders import WITHIN, job, nodes


async def test_a_restart_resumes_from_the_ledger_and_so_does_a_watch(backend):
    async with admission(backend, backend) as stub:
        await stub.Apply(setup(nodes(2)))
        await stub.Submit(submit(job("one")))
        one, _, revision = await admitted(stub, "one")
    async with admission(backend, backend) as stub:
        await stub.Submit(submit(job("two")))
        two, seen, _ = await admitted(stub, "two", revision)
        assert seen == {"two"}
        assert {*one.status.assignments[0].nodes, *two.status.assignments[0].nodes} == {"n1", "n2"}
        assert await reason_of(stub.Watch(pb.WatchRequest(revision=10**9)).read()) == "REVISION_EXPIRED"


async def test_explain_asks_placement_before_it_advises_a_priority(backend):
    async with admission(backend, backend) as stub:
        await stub.Apply(setup(nodes(1), preemption=WITHIN))
        await stub.Submit(submit(job("one", priority=3), job("two")))
        await admitted(stub, "one")
        explained = await stub.Explain(pb.ExplainRequest(workload={"uid": "two"}))
        assert explained.advice[-1] == "With a priority above 3, it could evict work in ClusterQueue/a."


async def test_nobody_hears_of_a_workload_until_the_ledger_has_it(backend, database_url):
    ledger_address, ledger_done = asyncio.Future(), asyncio.Event()

    async def first_ledger():
        async with running(LedgerService(database_url)) as address:
            ledger_address.set_result(address)
            await ledger_done.wait()

    ledger = asyncio.create_task(first_ledger())
    async with admission(backend, await ledger_address) as stub:
        await stub.Apply(setup(nodes(1)))
        ledger_done.set()
        await ledger
        assert await reason_of(stub.Submit(submit(job("one"), request_id="r1"), timeout=0.5)) == "UNAVAILABLE"
        assert not (await stub.ListWorkloads(pb.ListWorkloadsRequest())).workloads
        async with running(LedgerService(database_url), listen=ledger_address.result()):
            one, _, _ = await admitted(stub, "one")
            assert one.status.attempt == 1


async def test_pages_cover_everything_once(backend):
    async with admission(backend, backend) as stub:
        await stub.Submit(submit(*(job(f"w{i}") for i in range(7))))
        pages, token = [], ""
        while not pages or token:
            page = await stub.ListWorkloads(pb.ListWorkloadsRequest(page_size=3, page_token=token))
            pages.append([each.spec.uid for each in page.workloads])
            token = page.next_page_token
        assert pages == [["w0", "w1", "w2"], ["w3", "w4", "w5"], ["w6"]]
        assert await reason_of(stub.ListNodes(pb.ListNodesRequest(page_token="nonsense"))) == "INVALID_FIELD"


async def test_the_ranks_of_a_very_large_gang_come_in_pages(backend):
    async with admission(backend, backend) as stub:
        await stub.Apply(setup(nodes(110, gpus=100)))
        await stub.Submit(submit(job("big", "10500x1")))
        big, _, _ = await admitted(stub, "big")
        first = await stub.ListRanks(pb.ListRanksRequest(uid="big", attempt=1))
        last = await stub.ListRanks(pb.ListRanksRequest(uid="big", attempt=1, page_token=first.next_page_token))
        assert [len(each.nodes) for each in (big.status.assignments[0], first, last)] == [0, 10_000, 500]
        assert await reason_of(stub.ListRanks(pb.ListRanksRequest(uid="big", attempt=2))) == "STALE_ATTEMPT"


async def test_a_new_sync_stream_fences_the_old_one_and_its_end_stops_decisions(backend):
    async with admission(backend, backend) as stub:
        await stub.Apply(setup([]))
        old = stub.Sync()
        await old.write(pb.SyncRequest(source="kubernetes", complete=True))
        await old.read()
        new = stub.Sync()
        await new.write(pb.SyncRequest(source="kubernetes", complete=True))
        await new.read()
        await old.write(pb.SyncRequest(source="kubernetes"))
        assert await reason_of(old.read()) == "SUPERSEDED"
        await stub.Submit(submit(job("one")))
        new.cancel()
        request = pb.GetWorkloadRequest(workload=pb.WorkloadRef(name="one"))
        while "adapter" not in (await stub.GetWorkload(request)).workload.status.wait.message:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
