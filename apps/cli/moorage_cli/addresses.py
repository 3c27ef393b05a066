"""Checks HOST:PORT addresses, and keeps a service on loopback unless it is told otherwise."""

import re
from ipaddress import ip_address

from moorage.model.errors import MoorageError, Reason

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9._-]+)):(?P<port>[0-9]{1,5})")
_MAX_PORT = 65_535


def split(address: str, flag: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > _MAX_PORT:
        message = f'"{address}" is not an address. Write HOST:PORT, such as 127.0.0.1:7400.'
        raise MoorageError(Reason.INVALID_FIELD, message, field=flag)
    return match["v6"] or match["name"], int(match["port"])


def checked(address: str, flag: str) -> str:
    split(address, flag)
    return address


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_listen(address: str, flag: str, *, insecure: bool) -> None:
    host, _ = split(address, flag)
    if not (insecure or _is_loopback(host)):
        message = (
            f"{address} is not a loopback address, and Moorage has no TLS or authentication. "
            "Listen on 127.0.0.1, or add --insecure on a network that you trust."
        )
        raise MoorageError(Reason.INVALID_FIELD, message, field=flag)


def dialable(address: str) -> str:
    """How a process reaches its own listener, which may be bound to every interface."""
    host, _, port = address.rpartition(":")
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"
