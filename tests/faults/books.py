"""What the simulated ledger stores in: memory, which is quick, or the real ledger's SQL on Postgres."""

import asyncio

import asyncpg

from moorage.model.errors import MoorageError, Reason
from moorage.model.ledger import Record
from moorage.rpc.wire import decode, encode
from moorage.store.journal import Journal
from moorage.v1 import ledger_pb2 as pb
from moorage_ledger import leases, reads, schema, writes


class InMemory:
    def __init__(self, checks_epoch=True):
        self._checks_epoch = checks_epoch
        self._stored, self._epoch, self._sequence = Journal(), 0, 0

    def lead(self):
        self._epoch, self._sequence = self._epoch + 1, 0
        return self._epoch

    def commit(self, epoch, sequence, journal):
        """Whether it stored the record, as opposed to having stored it before."""
        if (epoch == self._epoch or not self._checks_epoch) and sequence == self._sequence + 1:
            self._sequence = sequence
            self._stored.extend(journal)
            return True
        if epoch != self._epoch:
            raise MoorageError(Reason.STALE_EPOCH, "another leads.")
        if sequence != self._sequence:
            raise MoorageError(Reason.COMMIT_OUT_OF_STEP, "it is not the next.")
        return False

    def load(self):
        stored = Journal()
        for kind in ("config", "nodes", "workloads", "receipts", "notes"):
            setattr(stored, kind, getattr(self._stored, kind))
        return [stored.record()]


class InPostgres:
    """`with InPostgres(url) as books`. It empties the database first."""

    def __init__(self, url):
        self._url, self._runner = url, asyncio.Runner()

    def __enter__(self):
        self._connection = self._runner.run(asyncpg.connect(self._url))
        self._runner.run(self._connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
        self._runner.run(schema.migrate(self._connection))
        return self

    def __exit__(self, *_):
        self._runner.run(self._connection.close())
        self._runner.close()

    def lead(self):
        # The lease is kept by the simulation, as Postgres has no virtual clock.
        return self._runner.run(leases.lead(self._connection, pb.LeadRequest())).epoch

    def commit(self, epoch, sequence, journal):
        request = pb.CommitRequest(epoch=epoch, sequence=sequence, record=encode(journal.record(), pb.Record))
        return self._runner.run(writes.commit(self._connection, request))

    def load(self):
        async def read():
            async with self._connection.transaction():
                return [decode(each, Record) async for each in reads.load(self._connection)]

        return self._runner.run(read())
