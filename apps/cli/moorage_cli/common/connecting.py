"""Connects a command to a server, as the person whose token is in the environment."""

import os
from typing import TYPE_CHECKING, Any

from moorage_cli.common.addresses import checked

if TYPE_CHECKING:
    from moorage.client import Client

TOKEN, CA = "MOORAGE_TOKEN", "MOORAGE_CA"


def has_token() -> bool:
    return bool(os.environ.get(TOKEN))


def connect(addresses: str, flag: str = "--server", *, quick: bool = False) -> "Client":
    from moorage.client import Client

    timeouts: dict[str, Any] = {"timeout_s": 2, "retry_s": 0} if quick else {}
    return Client(checked(addresses, flag), token=os.environ.get(TOKEN, ""), ca=os.environ.get(CA), **timeouts)
