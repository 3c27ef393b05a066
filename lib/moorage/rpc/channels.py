"""Opens gRPC channels that notice a dead or frozen server, and turn to another replica."""

import socket
from contextlib import suppress
from typing import Any, cast

import grpc

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.addresses import joined, replicas
from moorage.rpc.renewing_channel import RenewingChannel
from moorage.rpc.tls import Tls

MAX_MESSAGE_BYTES = 256 << 20
# A socket in a folder that only this user can enter.
PRIVATE = "unix:"

Options = tuple[tuple[str, Any], ...]


def liveness(every_ms: int, answer_ms: int) -> Options:
    """gRPC answers pings without the interpreter, so a busy server passes, and a frozen one does not."""
    return (
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", answer_ms),
        ("grpc.http2.ping_timeout_ms", answer_ms),
        ("grpc.http2.max_pings_without_data", 0),
    )


# A server takes a ping every 5 s at most.
_OPTIONS = (
    *liveness(5_500, 4_000),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.enable_http_proxy", 0),
)


def target_for(addresses: str) -> tuple[str, Options]:
    """gRPC uses the first replica that answers, among a name's addresses or in a list. A list is looked up once."""
    if "," not in addresses:
        return addresses, _OPTIONS
    listed = replicas(addresses)
    found: dict[str, None] = {}
    for host, port in listed:
        with suppress(socket.gaierror):
            # A list has one family, so IPv4 addresses are written as IPv6 ones.
            for *_, place in socket.getaddrinfo(host, port, socket.AF_INET6, flags=socket.AI_V4MAPPED | socket.AI_ALL):
                found[joined(str(place[0]), port)] = None
    if not found:
        raise MoorageError(Reason.UNAVAILABLE, f"no host of {addresses} is known. Check their names.")
    return f"ipv6:{','.join(found)}", (*_OPTIONS, ("grpc.default_authority", joined(*listed[0])))


def channel(addresses: str, tls: Tls | None = None, *, replica: bool = False) -> grpc.aio.Channel:
    """From one service to another. A `replica` of the caller is called by its IP address, which no certificate has."""
    target, options = target_for(addresses)
    if tls is None or target.startswith(PRIVATE):
        return grpc.aio.insecure_channel(target, options)
    named = (("grpc.ssl_target_name_override", tls.current().name),) if replica else ()
    return cast(grpc.aio.Channel, RenewingChannel(target, tls, options + named))
