import asyncio
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

import pytest
from prometheus_client import REGISTRY

from moorage.model.errors import MoorageError
from moorage.model.fleet import Node
from moorage.rpc.serving import Server
from moorage_ledger import database, schema
from moorage_ledger.database import with_tls
from moorage_ledger.service import LedgerService
from tests.ledger.writer import connected, ledger, refusal


class Wire:
    """A TCP relay to Postgres that can be cut, or go silent."""

    def __init__(self, url):
        self._target = urlsplit(url)
        self._writers = []
        self.connected = True
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.sent = 0

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self.url = self._target.geturl().replace(f":{self._target.port}/", f":{port}/")
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self.connected = False
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, reader, writer):
        if not self.connected:
            writer.transport.abort()
            return
        answers, questions = await asyncio.open_connection(self._target.hostname, self._target.port)
        self._writers += [writer, questions]
        await asyncio.gather(self._copy(reader, questions, 1), self._copy(answers, writer, 0))

    async def _copy(self, reader, writer, weight):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                self.sent += weight
                writer.write(data)
        writer.close()


async def failure_to_start(url):
    with pytest.raises(MoorageError) as stopped:
        async with Server("127.0.0.1:0").serving(LedgerService(url)):
            await asyncio.sleep(60)
    return str(stopped.value)


def test_migrations_are_numbered_without_a_gap():
    assert list(schema.migrations()) == list(range(1, max(schema.migrations()) + 1))


async def test_replicas_that_start_together_migrate_once(database_url):
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(connected(database_url)) for _ in range(6)]
        await asyncio.gather(*map(schema.migrate, connections))
        versions = await connections[0].fetch("SELECT version FROM schema_versions ORDER BY 1")
    assert [version for (version,) in versions] == list(schema.migrations())


async def test_a_newer_schema_is_refused(database_url):
    async with connected(database_url) as connection:
        await schema.migrate(connection)
        await connection.execute("INSERT INTO schema_versions VALUES (999)")
    assert "schema version 999" in await failure_to_start(database_url)


async def test_a_mistake_in_the_url_stops_the_start_without_showing_the_password(database_url):
    password = urlsplit(database_url).password
    mistakes = {
        database_url.replace(password, f"{password}x"): "password authentication failed",
        f"{database_url}_missing": "does not exist",
        database_url.replace("postgresql", "mysql"): "malformed",
        f"postgresql://moorage:{password}@127.0.0.1:port/x": "malformed",
    }
    for url, cause in mistakes.items():
        message = await failure_to_start(url)
        assert cause in message
        assert password not in message


async def test_the_ledger_waits_for_a_postgres_that_starts_later(database_url):
    async with Wire(database_url) as wire:
        wire.cut()
        async with ledger(wire.url, healthy=False) as writer:
            assert (await refusal(writer.lead())).reason == "UNAVAILABLE"
            wire.connected = True
            await writer.until_health_is(True)
            await writer.lead()
            assert writer.epoch == 1


async def test_an_outage_is_unavailable_and_unhealthy_and_heals(database_url):
    async with Wire(database_url) as wire, ledger(wire.url) as writer:
        await writer.lead()
        await writer.commit(nodes=(Node("a"),))
        wire.cut()
        for call in (writer.commit(nodes=(Node("b"),)), writer.state(), writer.history(), writer.usage()):
            assert (await refusal(call)).reason == "UNAVAILABLE"
        await writer.until_health_is(False)
        assert REGISTRY.get_sample_value("moorage_ledger_database_up") == 0
        wire.connected = True
        await writer.until_health_is(True)
        await writer.commit(nodes=(Node("b"),))
        assert (await writer.state()).nodes == (Node("a"), Node("b"))
        assert REGISTRY.get_sample_value("moorage_ledger_database_up") == 1


async def test_a_call_does_not_hang_on_a_postgres_that_goes_silent(database_url, monkeypatch):
    monkeypatch.setattr(database, "_ANSWER_TIMEOUT_S", 2)
    async with Wire(database_url) as wire, ledger(wire.url) as writer:
        await writer.lead()
        wire.flowing.clear()
        async with asyncio.timeout(30):
            assert (await refusal(writer.commit(nodes=(Node("a"),)))).reason == "UNAVAILABLE"
        await writer.until_health_is(False)
        wire.flowing.set()
        await writer.until_health_is(True)
        await writer.commit(nodes=(Node("a"),))
        assert (await writer.state()).nodes == (Node("a"),)


async def test_a_commit_is_one_round_trip(database_url, monkeypatch):
    monkeypatch.setattr(database, "_PROBE_EVERY_S", 600)
    async with Wire(database_url) as wire, ledger(wire.url) as writer:
        await writer.lead()
        await writer.commit()
        before = wire.sent
        await writer.commit(nodes=tuple(Node(f"n{index}") for index in range(20)), removed_notes=("a",))
        assert wire.sent - before == 1


@pytest.mark.parametrize(
    ("url", "verified"),
    [
        ("postgresql://m:secret@db.example.com/m", True),
        ("postgresql://m@127.0.0.1,10.0.0.2:5433/m?application_name=x", True),
        ("postgresql:///m?host=10.0.0.2", True),
        ("postgresql://m@db.example.com/m?sslmode=disable", False),
        ("postgresql://m@[::1]:5432/m", False),
        ("postgresql://m@localhost/m", False),
        ("postgresql:///m?host=/run/postgresql", False),
    ],
)
def test_beyond_this_machine_the_server_is_verified_unless_the_url_says_otherwise(url, verified, monkeypatch):
    monkeypatch.delenv("PGSSLMODE", raising=False)
    assert ("sslmode=verify-full" in with_tls(url), with_tls(url) == url) == (verified, not verified)
    assert with_tls(url).startswith(url)
