"""The flags that secure a service, and what they come to."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.validation import require
from moorage.rpc.addresses import MAX_PORT, joined, split
from moorage_cli.common.addresses import check_listen

if TYPE_CHECKING:
    from moorage.rpc.identities import Identities
    from moorage.rpc.tls import Tls

_PEER_PORT_OFFSET = 10

Insecure = Annotated[
    bool, typer.Option("--insecure", help="Allow listening beyond loopback, with no TLS or authentication.")
]
TlsFolder = Annotated[
    Path | None, typer.Option("--tls", metavar="DIR", help="Use TLS, with the ca.crt, tls.crt and tls.key here.")
]
AccessFile = Annotated[
    Path | None, typer.Option("--access", metavar="FILE", help="Need a token, and give the roles in this file.")
]
TokenReview = Annotated[bool, typer.Option("--token-review", help="Also take the tokens that Kubernetes knows.")]
PeerListen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where other services connect, with mutual TLS.")
]


@dataclass(frozen=True, slots=True)
class Security:
    tls: "Tls | None" = None
    identities: "Identities | None" = None
    token_review: bool = False
    insecure: bool = False
    ca: Path | None = None


def secured(
    listeners: dict[str, str], tls: Path | None, access: Path | None, token_review: bool, insecure: bool
) -> Security:
    """`listeners` are addresses by their flags."""
    for flag, address in listeners.items():
        check_listen(address, flag, allowed=insecure or bool(tls and access))
    require(access or not token_review, "--token-review", "says who calls, but gives no role. Give --access too.")
    if not (tls or access):
        return Security(insecure=insecure)
    from moorage.rpc.identities import Identities
    from moorage.rpc.tls import CA, Tls

    return Security(
        Tls(tls) if tls else None, Identities(access) if access else None, token_review, insecure, tls and tls / CA
    )


def peer_address(address: str) -> str:
    """Where a service that listens here takes other services, unless it is told."""
    host, port = split(address, "--listen")
    require(port + _PEER_PORT_OFFSET <= MAX_PORT, "--listen", "leaves no port for other services. Give --peer-listen.")
    return joined(host, port and port + _PEER_PORT_OFFSET)


def checked_peer_listen(address: str | None, secured: Security) -> str:
    if address is not None:
        require(secured.tls, "--peer-listen", "is for mutual TLS. Give --tls too.")
        check_listen(address, "--peer-listen", allowed=secured.insecure or bool(secured.identities))
    return address or ""
