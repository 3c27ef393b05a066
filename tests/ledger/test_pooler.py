"""The ledger behind a real PgBouncer."""

import asyncio
from urllib.parse import urlsplit

import pytest

from moorage.model.fleet import Node
from moorage.model.ledger import HistoryEntry
from moorage.model.workload import Interval
from moorage_ledger.database import Database
from moorage_ledger.retention import prune
from tests.ledger.pgbouncer import pgbouncer
from tests.ledger.test_database import Wire, failure_to_start
from tests.ledger.writer import connected, ledger, refusal
from tests.support.system import eventually

# The second gives each transaction another of a few server connections.
MODES = {"session": {}, "transaction": {"pool_mode": "transaction", "default_pool_size": 3, "server_round_robin": 1}}


@pytest.fixture(params=MODES)
def pooled_url(request, database_url, tmp_path):
    with pgbouncer(database_url, tmp_path, **MODES[request.param]) as url:
        yield url


async def test_two_replicas_migrate_commit_and_read_through_it(pooled_url):
    nodes = tuple(Node(f"n{number:04}") for number in range(2_500))
    async with ledger(pooled_url) as one, ledger(pooled_url) as other:
        await one.lead()
        await one.commit(nodes=nodes)
        for number in range(10):
            run = Interval(f"w{number}", 1, gpus=8, start_at_ms=1_000, end_at_ms=2_000)
            commit = one.commit(intervals=(run,), history=(HistoryEntry(uid=run.uid),))
            _, *states = await asyncio.gather(commit, one.state(), other.state())
            assert [each.nodes for each in states] == [nodes, nodes]
        assert (await other.total(), len(await other.history()), len(await one.intervals())) == (80_000, 10, 10)
        await other.lead("other")
        assert (await refusal(one.commit())).reason == "STALE_EPOCH"


async def test_its_transactions_keep_their_time_limit_and_nothing_is_left_for_the_next_client(pooled_url):
    database, healthy = Database(pooled_url), []
    task = asyncio.create_task(database.run(lambda now: asyncio.sleep(0, healthy.append(now))))
    try:
        await eventually(lambda: any(healthy))
        for _ in range(4):
            async with database.reading() as connection:
                assert await connection.fetchval("SHOW idle_in_transaction_session_timeout") == "2min"
            async with database.writing() as connection:
                assert await connection.fetchval("SHOW synchronous_commit") == "on"
                assert not connection.is_in_transaction()
            await prune(database, 0)
        async with connected(pooled_url) as stranger:
            for _ in range(4):
                changed = (
                    "SELECT FROM pg_settings WHERE source = 'session' AND setting <> reset_val AND name !~ 'name$'"
                )
                assert await stranger.execute(changed) == "SELECT 0"
                assert await stranger.execute("SELECT FROM pg_prepared_statements") == "SELECT 0"
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_a_mistake_in_the_url_stops_the_start(pooled_url):
    password = urlsplit(pooled_url).password
    assert "authentication failed" in await failure_to_start(pooled_url.replace(password, "wrong"))
    assert "no such database" in await failure_to_start(f"{pooled_url}_missing")


async def test_an_outage_behind_it_is_unavailable_and_heals(database_url, tmp_path):
    async with Wire(database_url) as wire:
        with pgbouncer(wire.url, tmp_path, server_login_retry=0.2) as url:
            async with ledger(url) as writer:
                await writer.lead()
                wire.cut()
                await writer.until_health_is(False)
                assert (await refusal(writer.commit(nodes=(Node("a"),)))).reason == "UNAVAILABLE"
                wire.connected = True
                await writer.until_health_is(True)
                await writer.commit(nodes=(Node("a"),))
                assert (await writer.state()).nodes == (Node("a"),)
