import pytest

from tests.ledger.writer import ledger


@pytest.fixture
async def writer(database_url):
    async with ledger(database_url) as opened:
        await opened.lead()
        yield opened
