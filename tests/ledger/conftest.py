import pytest

from tests.ledger.books import ledger


@pytest.fixture
async def books(database_url):
    async with ledger(database_url) as opened:
        await opened.lead()
        yield opened
