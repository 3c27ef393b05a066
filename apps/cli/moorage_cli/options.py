"""Options that several commands share, and their default addresses."""

from pathlib import Path
from typing import Annotated

import typer

from moorage.model.errors import MoorageError, Reason

ADMISSION = "127.0.0.1:7400"
PLACEMENT = "127.0.0.1:7401"
LEDGER = "127.0.0.1:7402"
HTTP = "127.0.0.1:7480"

Server = Annotated[
    str,
    typer.Option("--server", envvar="MOORAGE_SERVER", metavar="HOST:PORT", help="Moorage's gRPC address."),
]
Listen = Annotated[
    str, typer.Option("--listen", metavar="HOST:PORT", help="Where to serve gRPC. Port 0 picks a free one.")
]
Http = Annotated[str, typer.Option("--http", metavar="HOST:PORT", help="Where to serve /metrics and /healthz.")]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Allow listening beyond loopback, with no TLS or authentication.")
]
DATABASE = typer.Option("--database", envvar="MOORAGE_DATABASE_URL", metavar="URL", help="A Postgres URL.")


def check_kubeconfig(path: Path | None) -> None:
    if path and not path.is_file():
        message = f"{path} is not a file. Give the path of a kubeconfig."
        raise MoorageError(Reason.INVALID_FIELD, message, field="--kubeconfig")
