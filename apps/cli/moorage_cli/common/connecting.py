"""Connects a command to a server, and says who gives it: the owner of the token, or else the login."""

import getpass
import os
from typing import TYPE_CHECKING, Any

from moorage_cli.common.addresses import checked

if TYPE_CHECKING:
    from moorage.client import Client

TOKEN, CA = "MOORAGE_TOKEN", "MOORAGE_CA"


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        # A container's user often has a number and no name.
        return str(os.getuid())


def default_submitter() -> str:
    """Empty with a token, since a server that knows the token knows the name too."""
    return "" if os.environ.get(TOKEN) else login_name()


def connect(addresses: str, flag: str = "--server", *, quick: bool = False) -> "Client":
    from moorage.client import Client

    timeouts: dict[str, Any] = {"timeout_s": 2, "retry_s": 0} if quick else {}
    return Client(checked(addresses, flag), token=os.environ.get(TOKEN, ""), ca=os.environ.get(CA), **timeouts)
