"""Brings a database up to the schema of this release, through the numbered files in migrations/."""

import logging
from contextlib import suppress
from functools import cache
from importlib.resources import files

import asyncpg

from moorage.model.errors import MoorageError, Reason

log = logging.getLogger(__name__)

_LOCK = int.from_bytes(b"moorage")
# Every transaction starts with this, so that a replica that freezes in one does not hold its locks for ever.
LIMIT_IDLE_TIME = "SET LOCAL idle_in_transaction_session_timeout = '120s'"
_VERSIONS = """
CREATE TABLE IF NOT EXISTS schema_versions (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())
"""


@cache
def migrations() -> dict[int, str]:
    scripts = (each for each in (files("moorage_ledger") / "migrations").iterdir() if each.name.endswith(".sql"))
    return dict(sorted((int(each.name.partition("_")[0]), each.read_text("utf-8")) for each in scripts))


async def checked_version(connection: asyncpg.Connection, timeout_s: float | None = None) -> int:
    version: int = await connection.fetchval("SELECT coalesce(max(version), 0) FROM schema_versions", timeout=timeout_s)
    if version > (known := max(migrations())):
        message = (
            f"the database has schema version {version}, and this release knows only up to {known}. "
            "Run the newer release that wrote it."
        )
        raise MoorageError(Reason.UNAVAILABLE, message)
    return version


async def migrate(connection: asyncpg.Connection) -> None:
    """Applies all that is missing or nothing. Replicas that start together take turns."""
    # A replica that hangs while it holds the lock must not keep the others from reconnecting.
    with suppress(asyncpg.UndefinedTableError):
        if await checked_version(connection) == max(migrations()):
            return
    async with connection.transaction(isolation="read_committed"):
        await connection.execute(LIMIT_IDLE_TIME)
        await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
        await connection.execute(_VERSIONS)
        current = await checked_version(connection)
        for version, script in migrations().items():
            if version > current:
                log.info("migrating the database to schema version %d", version)
                await connection.execute(script)
                await connection.execute("INSERT INTO schema_versions (version) VALUES ($1)", version)
