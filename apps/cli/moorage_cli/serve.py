"""`moorage serve`: one service per process."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage_cli import options
from moorage_cli.addresses import check_listen, checked
from moorage_cli.logs import log_as_json
from moorage_cli.signals import run_until_stopped

if TYPE_CHECKING:
    from moorage.serving import Service

app = typer.Typer(help="Run one service.", no_args_is_help=True)

Peer = Annotated[str, typer.Option(metavar="HOST:PORT", help="That service's gRPC address.")]


def _serve(service: "Callable[[], Service]", listen: str, http: str, *, insecure: bool) -> None:
    check_listen(listen, "--listen", insecure=insecure)
    check_listen(http, "--http", insecure=insecure)
    from moorage_cli.hosting import host_services

    log_as_json()
    run_until_stopped(host_services(lambda _: [service()], listen, http))


@app.command("admission")
def serve_admission(
    listen: options.Listen = options.ADMISSION,
    http: options.Http = options.HTTP,
    placement: Peer = options.PLACEMENT,
    ledger: Peer = options.LEDGER,
    insecure: options.Insecure = False,
) -> None:
    """Decide who runs next."""
    from moorage_admission.service import AdmissionService

    placement, ledger = checked(placement, "--placement"), checked(ledger, "--ledger")
    _serve(lambda: AdmissionService(placement=placement, ledger=ledger), listen, http, insecure=insecure)


@app.command("placement")
def serve_placement(
    listen: options.Listen = options.PLACEMENT,
    http: options.Http = "127.0.0.1:7481",
    insecure: options.Insecure = False,
) -> None:
    """Choose nodes for gangs."""
    from moorage_placement.service import PlacementService

    _serve(PlacementService, listen, http, insecure=insecure)


@app.command("ledger")
def serve_ledger(
    database: Annotated[str, options.DATABASE],
    listen: options.Listen = options.LEDGER,
    http: options.Http = "127.0.0.1:7482",
    insecure: options.Insecure = False,
    keep_history: options.KeepHistory = None,
) -> None:
    """Keep state, history and GPU time in Postgres."""
    from moorage_ledger.service import LedgerService

    keep_ms = options.keep_history_ms(keep_history)
    _serve(lambda: LedgerService(database, keep_ms), listen, http, insecure=insecure)


@app.command("k8s")
def serve_k8s(
    kubeconfig: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Left out, the pod's own service account is used.")
    ] = None,
    admission: Peer = options.ADMISSION,
    http: options.Http = "127.0.0.1:7483",
    insecure: options.Insecure = False,
    prometheus: options.Prometheus = "",
) -> None:
    """Mirror a Kubernetes cluster, and carry decisions out in it."""
    check_listen(http, "--http", insecure=insecure)
    options.check_kubeconfig(kubeconfig)
    options.check_prometheus(prometheus)
    from moorage_cli.hosting import host_adapter

    log_as_json()
    run_until_stopped(host_adapter(kubeconfig, checked(admission, "--admission"), http, prometheus))
