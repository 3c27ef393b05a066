"""`moorage up`: every service in one process."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.errors import MoorageError, Reason
from moorage_cli import options, security
from moorage_cli.logs import log_as_json
from moorage_cli.signals import interrupt_on_stop, run_until_stopped

if TYPE_CHECKING:
    from moorage.serving import Service
    from moorage.tls import Tls


def _services(database: str, keep_history_ms: int, tls: "Tls | None", own: str, for_peers: str) -> "list[Service]":
    from moorage_admission.service import AdmissionService
    from moorage_ledger.service import LedgerService
    from moorage_placement.service import PlacementService

    return [
        LedgerService(database, keep_history_ms),
        PlacementService(),
        AdmissionService(own, own, for_peers, tls),
    ]


def _private_database(data: Path | None, stack: ExitStack) -> str:
    if data is None:
        message = "nowhere to keep the ledger. Give --data DIR for a private Postgres, or --database URL."
        raise MoorageError(Reason.INVALID_FIELD, message)
    if data.exists() and not data.is_dir():
        raise MoorageError(Reason.INVALID_FIELD, f"{data} is a file. Give a folder.", field="--data")
    from moorage_sandbox.postgres import Postgres

    return stack.enter_context(Postgres(data.resolve() / "postgres")).url


def up(
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="Keeps a private Postgres here.")] = None,
    listen: options.Listen = options.ADMISSION,
    http: options.Http = options.HTTP,
    kubeconfig: Annotated[Path | None, typer.Option(metavar="FILE", help="Schedule this cluster.")] = None,
    database: Annotated[str | None, options.DATABASE] = None,
    prometheus: options.Prometheus = "",
    keep_history: options.KeepHistory = None,
    insecure: security.Insecure = False,
    tls: security.TlsFolder = None,
    access: security.AccessFile = None,
    token_review: security.TokenReview = False,
    peer_listen: security.PeerListen = None,
) -> None:
    """Run every service in one process, on one gRPC address."""
    secured = security.secured({"--listen": listen, "--http": http}, tls, access, token_review, insecure)
    peers = security.checked_peer_listen(peer_listen, secured)
    options.check_kubeconfig(kubeconfig)
    options.check_prometheus(prometheus)
    if prometheus and not kubeconfig:
        message = "measures the pods of a cluster. Give --kubeconfig too."
        raise MoorageError(Reason.INVALID_FIELD, message, field="--prometheus")
    keep_ms = options.keep_history_ms(keep_history)
    log_as_json()
    interrupt_on_stop()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        url = database or _private_database(data, stack)
        from moorage_cli.hosting import Listeners, host_services

        services, listeners = partial(_services, url, keep_ms, secured.tls), Listeners(listen, peers, http)
        run_until_stopped(host_services(services, listeners, secured, kubeconfig, prometheus, all_in_one=True))
