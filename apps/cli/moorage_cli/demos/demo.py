"""`moorage demo`: the whole system on a local control plane."""

import signal
from typing import Annotated

import typer

from moorage_cli.common.signals import interrupt_on_stop


def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Then keep the cluster and its console up, until Ctrl-C.")
    ] = False,
    real: Annotated[
        bool, typer.Option("--real", help="Preempt a real training Job on real kubelets. Needs root.")
    ] = False,
) -> None:
    """Run GKE-style Jobs on a local Kubernetes with 100 nodes."""
    interrupt_on_stop()
    try:
        if real:
            from moorage_cli.demos.training import run_training

            run_training(keep=keep)
        else:
            from moorage_cli.demos.run import run_gke_demo

            run_gke_demo(keep=keep)
    except KeyboardInterrupt:
        raise typer.Exit(128 + signal.SIGINT) from None
