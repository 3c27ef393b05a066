import pytest

from moorage.model.errors import MoorageError
from moorage_cli.common.addresses import check_listen, dialable


@pytest.mark.parametrize("address", ["127.0.0.1:0", "127.8.0.1:7400", "localhost:7400", "[::1]:65535"])
def test_loopback_needs_no_flag(address):
    assert check_listen(address, "--listen", allowed=False) is None


@pytest.mark.parametrize("address", ["0.0.0.0:7400", "[::]:7400", "192.0.2.1:80", "127.0.0.1.example:7400"])
def test_any_other_host_needs_insecure(address):
    check_listen(address, "--listen", allowed=True)
    with pytest.raises(MoorageError, match="--insecure"):
        check_listen(address, "--listen", allowed=False)


@pytest.mark.parametrize("address", ["", "7400", ":7400", "localhost", "::1:80", "a:65536", "http://a:1", "a:-1"])
def test_an_address_is_a_host_and_a_port(address):
    with pytest.raises(MoorageError, match="HOST:PORT"):
        check_listen(address, "--listen", allowed=True)


def test_a_listener_on_every_interface_is_reached_on_loopback():
    listeners = ["0.0.0.0:1", "[::]:2", "localhost:3"]
    assert [dialable(each) for each in listeners] == ["127.0.0.1:1", "[::1]:2", "localhost:3"]
