"""`moorage install` and `moorage uninstall`: Moorage's objects in a Kubernetes cluster."""

from pathlib import Path
from typing import Annotated

import typer

from moorage_cli.options import check_kubeconfig
from moorage_cli.terminal import plain

Kubeconfig = Annotated[Path, typer.Option(metavar="FILE", help="The cluster to change.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
RefuseUnqueued = Annotated[bool, typer.Option("--refuse-unqueued", help="Refuse GPU pods that have no queue.")]


def install(kubeconfig: Kubeconfig, dry_run: DryRun = False, refuse_unqueued: RefuseUnqueued = False) -> None:
    """Add the missing CRDs and the admission policies to a cluster."""
    check_kubeconfig(kubeconfig)
    import asyncio

    import moorage_k8s.install as cluster

    for line in asyncio.run(cluster.install(kubeconfig, dry_run, refuse_unqueued=refuse_unqueued)):
        print(plain(line))


def uninstall(kubeconfig: Kubeconfig, dry_run: DryRun = False) -> None:
    """Take Moorage out of a cluster."""
    check_kubeconfig(kubeconfig)
    import asyncio

    import moorage_k8s.install as cluster

    for line in asyncio.run(cluster.uninstall(kubeconfig, dry_run)):
        print(plain(line))
