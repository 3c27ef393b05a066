"""`moorage declare-lost`: gives up on one of a hub's members."""

from typing import Annotated

import typer

from moorage.model.quantities import counted
from moorage_cli.common import options
from moorage_cli.common.connecting import connect
from moorage_cli.common.terminal import plain


def declare_lost(
    cluster: Annotated[str, typer.Argument(metavar="CLUSTER", help="A member that is out of reach.")],
    server: options.Server = options.ADMISSION,
) -> None:
    """Let a member's work start in other clusters. If it still runs there, it then runs twice: make sure first."""
    with connect(server) as hub:
        workloads = hub.declare_lost(cluster.lower())
    print(plain(f"Cluster/{cluster} is declared lost, and the hub has taken back {counted(workloads, 'workload')}"))
