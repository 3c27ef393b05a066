import pytest

from moorage.leadership.lease import Lease
from moorage.model.errors import MoorageError
from moorage.rpc.channels import channel
from moorage.rpc.serving import Server


async def test_an_address_that_is_not_a_ledger_fails_at_once_and_names_the_flag():
    async def on_standby(_):
        raise AssertionError("it was taken for an outage")

    server = Server("127.0.0.1:0")
    async with server.serving(), channel(server.address) as link:
        with pytest.raises(MoorageError, match="--ledger does not serve this call"):
            await Lease(link, "", "").acquire(on_standby)
