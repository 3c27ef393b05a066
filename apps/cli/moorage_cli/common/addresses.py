"""Checks the addresses of flags, and keeps a service on loopback unless it is secured or told otherwise."""

import socket

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.addresses import is_loopback, joined, replicas, split

_EVERY_INTERFACE = ("0.0.0.0", "::")


def checked(addresses: str, flag: str) -> str:
    replicas(addresses, flag)
    return addresses


def check_listen(address: str, flag: str, *, allowed: bool) -> None:
    host, _ = split(address, flag)
    if not (allowed or is_loopback(host)):
        message = (
            f"{address} is not a loopback address, so it needs TLS and authentication. Give --tls and --access, "
            "which `moorage access init` makes, or add --insecure on a network that you trust."
        )
        raise MoorageError(Reason.INVALID_FIELD, message, field=flag)


def reachable(address: str) -> str:
    """How other hosts reach a listener, which may be bound to every interface. Empty if that is not known."""
    host, port = split(address)
    if host not in _EVERY_INTERFACE:
        return address
    try:
        found = socket.gethostbyname(name := socket.gethostname())
    except OSError:
        return ""
    # Many hosts know their own name as a loopback address, which others would take for themselves.
    return joined(name if is_loopback(found) else found, port)


def dialable(address: str) -> str:
    """How a process reaches its own listener, which may be bound to every interface."""
    host, _, port = address.rpartition(":")
    return f"{ {'0.0.0.0': '127.0.0.1', '[::]': '[::1]'}.get(host, host) }:{port}"
