"""Grants and renews the leader's lease. Each change is one statement, so that a frozen replica holds no lock."""

import asyncpg

from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import MAX_TEXT, at_most, require
from moorage.v1.ledger_pb2 import LeadRequest, LeadResponse, RenewRequest

MAX_LEASE_MS = 600_000
# Only the database's clock is read, so those of the replicas may differ.
_LEAD = """
WITH taken AS (
    UPDATE lease
    SET epoch = epoch + 1, holder = $1, address = $2, ends_at = clock_timestamp() + $3::bigint * interval '1 ms'
    WHERE $3 = 0 OR holder = $1 OR ends_at <= clock_timestamp()
    RETURNING epoch
)
UPDATE leader SET epoch = taken.epoch, holder = $1, since = now(), last_commit = 0 FROM taken RETURNING taken.epoch
"""
_RENEW = """
UPDATE lease SET ends_at = clock_timestamp() + $2::bigint * interval '1 ms' WHERE epoch = $1 AND epoch > 0 RETURNING 1
"""


def _check_length(lease_ms: int) -> None:
    require(0 <= lease_ms <= MAX_LEASE_MS, "lease_ms", f"must be from 0 to {MAX_LEASE_MS:,}.")


async def lead(connection: asyncpg.Connection, request: LeadRequest) -> LeadResponse:
    at_most(len(request.holder), MAX_TEXT, "holder", "characters")
    at_most(len(request.address), MAX_TEXT, "address", "characters")
    _check_length(request.lease_ms)
    if epoch := await connection.fetchval(_LEAD, request.holder.encode(), request.address.encode(), request.lease_ms):
        return LeadResponse(epoch=epoch)
    [(epoch, address)] = await connection.fetch("SELECT epoch, address FROM lease")
    return LeadResponse(leader_epoch=epoch, leader_address=address.decode())


async def renew(connection: asyncpg.Connection, request: RenewRequest) -> None:
    """A lease that has run out can still be renewed, as long as nobody else has taken it."""
    _check_length(request.lease_ms)
    if not await connection.fetchval(_RENEW, request.epoch, request.lease_ms):
        raise MoorageError(Reason.STALE_EPOCH, f"epoch {request.epoch} does not have the lease.")
