"""`moorage install` and `moorage uninstall`: Moorage's objects in a Kubernetes cluster."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from moorage.model.validation import require
from moorage_cli.common.options import check_kubeconfig
from moorage_cli.common.terminal import plain

Kubeconfig = Annotated[Path | None, typer.Option(metavar="FILE", help="The cluster. Inside a pod it may be left out.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
RefuseUnqueued = Annotated[
    bool, typer.Option("--refuse-unqueued", help="Exempt no namespace that runs accelerator pods with no queue.")
]
FromKueue = Annotated[bool, typer.Option("--from-kueue", help="Stop Kueue, and take its queues and work over.")]
Declare = Annotated[Path | None, typer.Option(metavar="FILE", help="First store the Integrations in this file.")]
KeepSuspended = Annotated[bool, typer.Option("--keep-suspended", help="Resume no Job, even if no Kueue will.")]
IfInstalled = Annotated[bool, typer.Option("--if-installed", help="Change nothing if no install is left to undo.")]


def _print(line: str) -> None:
    print(plain(line), flush=True)


def check_cluster(kubeconfig: Path | None) -> None:
    in_a_pod = "KUBERNETES_SERVICE_HOST" in os.environ
    require(kubeconfig or in_a_pod, "--kubeconfig", "is missing. Name the cluster, as no default one is used.")
    check_kubeconfig(kubeconfig)


def install(
    kubeconfig: Kubeconfig = None,
    dry_run: DryRun = False,
    refuse_unqueued: RefuseUnqueued = False,
    from_kueue: FromKueue = False,
    declare: Declare = None,
) -> None:
    """Add the missing CRDs and the admission policies to a cluster."""
    check_cluster(kubeconfig)
    import asyncio

    import moorage_k8s.install.install as cluster
    from moorage.manifests.files import integrations_in
    from moorage_k8s.kueue.takeover import NotUnderstood, take_over

    if declare:
        asyncio.run(cluster.declare(kubeconfig, dry_run, _print, integrations_in(declare)))
    if not from_kueue:
        for line in asyncio.run(cluster.install(kubeconfig, dry_run, refuse_unqueued=refuse_unqueued)):
            _print(line)
        return
    try:
        asyncio.run(take_over(kubeconfig, dry_run, _print, refuse_unqueued=refuse_unqueued))
    except NotUnderstood as refusal:
        for line in refusal.objections:
            print(plain(line), file=sys.stderr)
        raise


def uninstall(
    kubeconfig: Kubeconfig = None,
    dry_run: DryRun = False,
    keep_suspended: KeepSuspended = False,
    if_installed: IfInstalled = False,
) -> None:
    """Take Moorage out of a cluster, and hand the work to Kueue or kube-scheduler. No running pod stops."""
    check_cluster(kubeconfig)
    import asyncio

    import moorage_k8s.kueue.uninstall as cluster

    asyncio.run(
        cluster.uninstall(kubeconfig, dry_run, resume=not keep_suspended, if_installed=if_installed, tell=_print)
    )
