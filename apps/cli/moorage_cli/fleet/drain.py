"""`moorage drain` and `undrain`: empty nodes or a domain for maintenance, and open them again."""

from typing import Annotated

import typer

from moorage.manifests.parsing.fields import quoted
from moorage.model.admission import NodeStatus
from moorage.model.config import Config, Drain, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage.model.fleet import SHORT_LEVELS, Node, level_name
from moorage.model.quantities import counted
from moorage.model.topologies import count_labels, level_called, recognised_levels
from moorage.model.validation import require
from moorage.model.value import replace
from moorage_cli.common import options, views
from moorage_cli.common.connecting import connect, login_name
from moorage_cli.common.moments import argument, moment_ms
from moorage_cli.common.naming import no_such_node
from moorage_cli.common.terminal import warn
from moorage_cli.fleet.brakes import warn_of_brakes

Nodes = Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", show_default=False)]
Domain = Annotated[
    list[str] | None,
    typer.Option(
        metavar="LEVEL=VALUE,...", help=f"A domain. LEVEL is one of {', '.join(SHORT_LEVELS)}, or a label key."
    ),
]


def _labels(domain: str, levels: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for part in domain.split(","):
        level, _, value = (each.strip() for each in part.partition("="))
        if not (level and value):
            raise argument("--domain", part).error(f"{quoted(part)} is not LEVEL=VALUE. Write it like block=b1.")
        if labels.setdefault(level_called(level, levels), value) != value:
            raise argument("--domain", part).error(f"has two values for {level}. Give --domain once for each domain.")
    return labels


def _whole_path(domain: str, nodes: list[Node]) -> dict[str, str]:
    """Adds the wider levels, since two blocks may each have a subblock of the same name."""
    levels = recognised_levels(count_labels(nodes))
    labels = _labels(domain, levels)
    inside = [node for node in nodes if labels.items() <= node.labels.items()]
    if not inside:
        raise MoorageError(Reason.NOT_FOUND, f"no node is in {quoted(domain)}. `moorage get nodes` lists all.")
    depth = max((index for index, level in enumerate(levels) if level in labels), default=0)
    for level in levels[:depth]:
        short, (value, *others) = level_name(level), {node.labels.get(level) for node in inside}
        if others:
            message = f"{quoted(domain)} is in {counted(len(others) + 1, short)}. Add {short}=VALUE to say which."
            raise argument("--domain", domain).error(message)
        if value:
            labels[level] = value
    return dict(sorted(labels.items()))


def drains_of(names: list[str], domains: list[str], nodes: list[Node]) -> list[Drain]:
    """Each is named after what it drains, so that `undrain` finds it."""
    require(names or domains, "", "nothing is named. Give a NODE or --domain.")
    known = {node.name for node in nodes}
    for name in names:
        if name not in known:
            raise no_such_node(name)
    drains = [Drain(f"node/{name}", nodes=(name,)) for name in names]
    for labels in (_whole_path(domain, nodes) for domain in domains):
        drains.append(Drain("domain/" + ",".join(f"{key}={value}" for key, value in labels.items()), labels=labels))
    return list({each.name: each for each in drains}.values())


def _covered(drains: list[Drain], statuses: list[NodeStatus]) -> list[NodeStatus]:
    names = {name for each in drains for name in each.nodes}
    domains = [each.labels.items() for each in drains if each.labels]
    return [
        each
        for each in statuses
        if each.node.name in names or any(labels <= each.node.labels.items() for labels in domains)
    ]


def drain(
    nodes: Nodes = None,
    domain: Domain = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="All work leaves at this time.")] = None,
    after: Annotated[str | None, typer.Option("--in", metavar="DURATION", help="Or after this long.")] = None,
    server: options.Server = options.ADMISSION,
) -> None:
    """Empty nodes for maintenance. With no time, they close now and each run leaves as its protection ends."""
    at_ms = moment_ms(argument("--at", at), argument("--in", after))
    with connect(server) as client:
        drains = drains_of(nodes or [], domain or [], [each.node for each in client.nodes()])
        client.apply(config=Config.of(replace(each, at_ms=at_ms, by=login_name()) for each in drains))
        covered = _covered(drains, client.nodes())
        warn_of_brakes(client, "The work on these nodes may leave, or start elsewhere, later than planned.")
    empty_at = views.time_view(max((each.empty_at_ms for each in covered), default=0))
    print(f"{counted(len(covered), 'node')} draining" + (f", empty by {views.clock(empty_at)}" if empty_at else ""))


def undrain(nodes: Nodes = None, domain: Domain = None, server: options.Server = options.ADMISSION) -> None:
    """Undo `drain`, given the same nodes or domain."""
    with connect(server) as client:
        drains = drains_of(nodes or [], domain or [], [each.node for each in client.nodes()])
        client.apply(removed_config=map(ref_of, drains))
        covered = _covered(drains, client.nodes())
    if left := [each for each in covered if each.drain]:
        first = f"{left[0].node.name} is {left[0].drain}"
        warn(f"Another drain still applies to {counted(len(left), 'node')}: {first}. Undo that where it was made.")
    print(f"{counted(len(covered) - len(left), 'node')} undrained")
