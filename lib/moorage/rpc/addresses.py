"""Reads HOST:PORT addresses."""

import re
from ipaddress import ip_address

from moorage.model.errors import MoorageError, Reason

_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<name>[A-Za-z0-9._-]+)):(?P<port>[0-9]{1,5})")
MAX_PORT = 65_535


def split(address: str, field: str = "address") -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > MAX_PORT:
        message = f'"{address}" is not an address. Write HOST:PORT, such as 127.0.0.1:7400.'
        raise MoorageError(Reason.INVALID_FIELD, message, field=field)
    return match["v6"] or match["name"], int(match["port"])


def joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def replicas(addresses: str, field: str = "address") -> list[tuple[str, int]]:
    """One address, or several with commas between them."""
    return [split(each.strip(), field) for each in addresses.split(",")]


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
