"""`moorage unquarantine`: lets nodes on which pods have failed take work again."""

from typing import Annotated

import typer

from moorage_cli.common import options
from moorage_cli.common.connecting import connect
from moorage_cli.common.naming import no_such_node
from moorage_cli.common.terminal import plain


def unquarantine(
    nodes: Annotated[list[str], typer.Argument(metavar="NODE...", show_default=False)],
    server: options.Server = options.ADMISSION,
) -> None:
    """Take nodes out of quarantine, and forget the pods that failed on them."""
    with connect(server) as client:
        health = {each.node.name: each.health for each in client.nodes()}
        for name in nodes:
            if name not in health:
                raise no_such_node(name)
        client.apply(unquarantined_nodes=nodes)
    for name in dict.fromkeys(nodes):
        record = health[name]
        was_quarantined = record is not None and record.quarantined_until_ms > 0
        print(plain(f"Node/{name} {'is out of quarantine' if was_quarantined else 'was not in quarantine'}"))
