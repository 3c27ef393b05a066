"""Keeps connections to Postgres, and turns its outages into the reason UNAVAILABLE."""

import asyncio
import logging
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, cast
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import asyncpg

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.addresses import is_loopback
from moorage.rpc.serving import SetHealth
from moorage_ledger import metrics, schema

log = logging.getLogger(__name__)

_PROBE_EVERY_S = 0.5
_ANSWER_TIMEOUT_S = 10
_STATEMENT_TIMEOUT_S = 100
_WRITERS, _STREAMS, _READERS = 2, 8, 4
# A pooler such as PgBouncer refuses any startup parameter that it does not track, and it tracks this one.
_APPLICATION_NAME = {"application_name": "moorage-ledger"}
_SESSION: dict[str, Any] = {"timeout": _ANSWER_TIMEOUT_S, "target_session_attrs": "read-write"}
# A pooler may give each transaction another server connection, so nothing can be left on one: no setting, and no
# prepared statement. Each statement is then planned for its own parameters.
_POOLED: dict[str, Any] = {"server_settings": _APPLICATION_NAME, "statement_cache_size": 0}
_READING: dict[str, Any] = {"server_settings": _APPLICATION_NAME}
# Planning a commit takes longer than making it, so its one plan is kept, and is made to use the indexes.
_WRITING: dict[str, Any] = {
    "server_settings": {
        **_APPLICATION_NAME,
        "plan_cache_mode": "force_generic_plan",
        **dict.fromkeys(("jit", "enable_seqscan", "enable_hashjoin", "enable_mergejoin"), "off"),
    }
}
# A plan that was cached while a table was small would scan it once it is large.
_FOR_ONE_READ = f"{schema.LIMIT_IDLE_TIME}; SET LOCAL jit = off; SET LOCAL plan_cache_mode = force_custom_plan"
# PgBouncer gives these mistakes the code of a broken connection.
_REFUSED_BY_POOLER = ("authentication failed", "no such database", "no such user", "unsupported startup parameter")
_TLS_ADVICE = "Give sslrootcert=FILE for its authority, or sslmode=disable on a network that you trust"
_OUTAGES = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.PostgresSystemError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.TransactionRollbackError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.InvalidAuthorizationSpecificationError,
)


async def _keep_session(_: object) -> None:
    """No call changes a session's settings, so the pool's reset would only cost a round trip."""


async def _is_pooled(connection: asyncpg.Connection) -> bool:
    """A pooler tells a client a made-up process id, which differs from the backend's."""
    backend: int = await connection.fetchval("SELECT pg_backend_pid()", timeout=_ANSWER_TIMEOUT_S)
    return backend != connection.get_server_pid()


def with_tls(url: str) -> str:
    """Beyond this machine, the server's certificate is checked unless the URL or PGSSLMODE says otherwise."""
    address = urlsplit(url)
    options = dict(parse_qsl(address.query))
    hosts = (address.netloc.rpartition("@")[2] or options.get("host") or os.environ.get("PGHOST", "")).split(",")
    names = (unquote(each) if unquote(each).startswith("/") else urlsplit(f"//{each}").hostname for each in hosts)
    is_local = all(not name or name.startswith("/") or is_loopback(name) for name in names)
    if is_local or "sslmode" in options or os.environ.get("PGSSLMODE"):
        return url
    options["sslmode"] = "verify-full"
    has_own_authority = os.environ.get("PGSSLROOTCERT") or Path("~/.postgresql/root.crt").expanduser().exists()
    if not has_own_authority and (system_authorities := ssl.get_default_verify_paths().cafile):
        options.setdefault("sslrootcert", system_authorities)
    return f"{url.partition('?')[0]}?{urlencode(options)}"


def _cause(error: Exception) -> str:
    cause = str(error) or type(error).__name__
    is_of_tls = isinstance(error, ssl.SSLCertVerificationError) or "rejected SSL upgrade" in cause
    return f"{cause}. {_TLS_ADVICE}" if is_of_tls else cause


class Database:
    def __init__(self, url: str) -> None:
        self._url = url
        # Separate pools, so that slow readers cannot hold up a commit.
        self._writers: asyncpg.Pool | None = None
        self._streams: asyncpg.Pool | None = None
        self._readers: asyncpg.Pool | None = None
        self._has_served = False
        self._reported = ""

    def writing(self) -> AbstractAsyncContextManager[asyncpg.Connection]:
        return _acquired(self._writers)

    def committing(self) -> AbstractAsyncContextManager[asyncpg.Connection]:
        return _acquired(self._streams)

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[asyncpg.Connection]:
        """In a transaction with one snapshot. A write is one statement, and is in none."""
        async with (
            _acquired(self._readers) as connection,
            connection.transaction(isolation="repeatable_read", readonly=True),
        ):
            await connection.execute(_FOR_ONE_READ)
            yield connection

    async def run(self, set_health: SetHealth) -> None:
        """Reconnects for ever. Only a mistake that waiting cannot fix ends it, such as a wrong password at start."""
        while True:
            try:
                await self._serve(set_health)
            except (*_OUTAGES, asyncpg.PostgresError) as error:
                self._raise_or_log(error)
            await set_health(False)
            await asyncio.sleep(_PROBE_EVERY_S)

    async def describe(self) -> str:
        """Connects once and changes nothing. It raises if a ledger could not start on this database."""
        try:
            async with AsyncExitStack() as stack:
                connection = await self._connect()
                stack.callback(connection.terminate)
                return f"It is Postgres {connection.get_server_version().major}, {await schema.describe(connection)}."
        except (*_OUTAGES, asyncpg.PostgresError) as error:
            self._raise_if_refused(error)
            raise MoorageError(Reason.UNAVAILABLE, f"Postgres cannot be reached: {_cause(error)}.") from None

    def _raise_if_refused(self, error: Exception) -> None:
        cause = _cause(error)
        refused = isinstance(error, asyncpg.InvalidAuthorizationSpecificationError) or not isinstance(error, _OUTAGES)
        refused = refused or any(words in cause for words in (_TLS_ADVICE, *_REFUSED_BY_POOLER))
        if refused and not self._has_served:
            raise MoorageError(Reason.UNAVAILABLE, f"Postgres refused the ledger: {cause}. Check the database URL.")

    def _raise_or_log(self, error: Exception) -> None:
        self._raise_if_refused(error)
        if (cause := _cause(error)) != self._reported:
            self._reported = cause
            log.warning("Postgres cannot be reached, and the ledger keeps trying: %s", cause)

    async def _connect(self) -> asyncpg.Connection:
        try:
            return cast(asyncpg.Connection, await asyncpg.connect(with_tls(self._url), **_POOLED, **_SESSION))
        except (ValueError, OverflowError):
            # The library's message can quote the password.
            message = "the database URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE."
            raise MoorageError(Reason.INVALID_FIELD, message) from None

    async def _pool(self, size: int, options: dict[str, Any], stack: AsyncExitStack) -> asyncpg.Pool:
        pool: asyncpg.Pool = await asyncpg.create_pool(
            with_tls(self._url),
            min_size=0,
            max_size=size,
            command_timeout=_STATEMENT_TIMEOUT_S,
            reset=_keep_session,
            **options,
            **_SESSION,
        )
        stack.callback(pool.terminate)
        return pool

    async def _serve(self, set_health: SetHealth) -> None:
        """Ends with the probe's first failure, and drops every connection so that no call hangs on a dead server."""
        async with AsyncExitStack() as stack:
            probe = await self._connect()
            stack.callback(probe.terminate)
            await schema.migrate(probe)
            await schema.note_any_restore(probe)
            stack.callback(self._forget_pools)
            writing, reading = (_POOLED, _POOLED) if await _is_pooled(probe) else (_WRITING, _READING)
            self._writers = await self._pool(_WRITERS, writing, stack)
            self._streams = await self._pool(_STREAMS, writing, stack)
            self._readers = await self._pool(_READERS, reading, stack)
            if self._reported:
                log.info("Postgres answers")
            self._has_served, self._reported = True, ""
            metrics.DATABASE_UP.set(1)
            await set_health(True)
            while True:
                await asyncio.sleep(_PROBE_EVERY_S)
                await schema.checked_version(probe, _ANSWER_TIMEOUT_S)

    def _forget_pools(self) -> None:
        self._writers = self._streams = self._readers = None
        metrics.DATABASE_UP.set(0)


@asynccontextmanager
async def _acquired(pool: asyncpg.Pool | None) -> AsyncIterator[asyncpg.Connection]:
    unavailable = MoorageError(Reason.UNAVAILABLE, "the ledger is waiting for Postgres. Try again.")
    if pool is None:
        raise unavailable
    try:
        async with pool.acquire(timeout=_ANSWER_TIMEOUT_S) as connection:
            yield cast(asyncpg.Connection, connection)
    except _OUTAGES as error:
        log.warning("a call to Postgres failed: %s", str(error) or type(error).__name__)
        raise unavailable from None
