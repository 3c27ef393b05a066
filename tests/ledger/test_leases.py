"""Who may lead, by the database's clock."""

import asyncio

from moorage.v1 import ledger_pb2 as pb
from tests.ledger.writer import connected, ledger, refusal

LONG_MS = 600_000


def asks(holder, lease_ms=LONG_MS):
    return pb.LeadRequest(holder=holder, lease_ms=lease_ms, address=f"{holder}:1")


async def test_of_many_that_ask_at_once_on_two_replicas_one_leads_and_the_others_are_told_where(database_url):
    async with ledger(database_url) as one, ledger(database_url) as other:
        answers = await asyncio.gather(*((one, other)[n % 2].stub.Lead(asks(f"h{n}")) for n in range(8)))
    [winner] = [n for n, each in enumerate(answers) if each.epoch]
    assert {(each.leader_epoch, each.leader_address) for each in answers if not each.epoch} == {(1, f"h{winner}:1")}


async def test_a_lease_passes_on_once_it_is_given_up_and_its_holder_can_then_do_nothing(database_url):
    async with ledger(database_url) as writer:
        await writer.stub.Lead(asks("a"))
        await writer.stub.Renew(pb.RenewRequest(epoch=1))
        assert (await writer.stub.Lead(asks("b"))).epoch == 2
        assert (await refusal(writer.stub.Renew(pb.RenewRequest(epoch=1, lease_ms=LONG_MS)))).reason == "STALE_EPOCH"
        assert (await refusal(writer.send(1, 1))).reason == "STALE_EPOCH"


async def test_a_lease_that_has_run_out_can_be_renewed_until_another_takes_it(database_url):
    async with ledger(database_url) as writer:
        await writer.stub.Lead(asks("a", 1))
        await asyncio.sleep(0.01)
        await writer.stub.Renew(pb.RenewRequest(epoch=1, lease_ms=LONG_MS))
        assert not (await writer.stub.Lead(asks("b"))).epoch


async def test_its_own_holder_and_a_caller_that_asks_for_no_lease_lead_at_once(database_url):
    async with ledger(database_url) as writer:
        assert [(await writer.stub.Lead(each)).epoch for each in (asks("a"), asks("a"), asks("b", 0))] == [1, 2, 3]
        assert (await refusal(writer.stub.Lead(asks("a", -1)))).field == "lease_ms"


async def test_a_long_commit_does_not_hold_up_a_renewal_or_a_standby(database_url):
    async with ledger(database_url) as writer, connected(database_url) as other, other.transaction():
        await writer.stub.Lead(asks("a"))
        await other.execute("UPDATE leader SET last_commit = 1")
        await writer.stub.Renew(pb.RenewRequest(epoch=1, lease_ms=LONG_MS), timeout=30)
        assert (await writer.stub.Lead(asks("b"), timeout=30)).leader_epoch == 1
