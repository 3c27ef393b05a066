"""`moorage up`: every service in one process."""

from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.errors import MoorageError, Reason
from moorage_cli import options
from moorage_cli.addresses import check_listen
from moorage_cli.logs import log_as_json
from moorage_cli.signals import interrupt_on_stop, run_until_stopped

if TYPE_CHECKING:
    from moorage.serving import Service


def _services(database: str, keep_history_ms: int, address: str) -> "list[Service]":
    from moorage_admission.service import AdmissionService
    from moorage_ledger.service import LedgerService
    from moorage_placement.service import PlacementService

    return [
        LedgerService(database, keep_history_ms),
        PlacementService(),
        AdmissionService(placement=address, ledger=address),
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
    insecure: options.Insecure = False,
    prometheus: options.Prometheus = "",
    keep_history: options.KeepHistory = None,
) -> None:
    """Run every service in one process, on one gRPC address."""
    check_listen(listen, "--listen", insecure=insecure)
    check_listen(http, "--http", insecure=insecure)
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
        from moorage_cli.hosting import host_services

        run_until_stopped(host_services(partial(_services, url, keep_ms), listen, http, kubeconfig, prometheus))
