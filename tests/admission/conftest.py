import asyncio

import pytest

from moorage_ledger.service import LedgerService
from moorage_placement.service import PlacementService
from tests.admission.served import running


@pytest.fixture
async def backend(database_url):
    ready, done = asyncio.Future(), asyncio.Event()

    async def serve():
        async with running(PlacementService(), LedgerService(database_url)) as address:
            ready.set_result(address)
            await done.wait()

    task = asyncio.create_task(serve())
    yield await ready
    done.set()
    await task
