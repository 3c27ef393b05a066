"""`moorage get`: workloads, nodes, queues, GPU time and history, as a table or as JSON."""

import json
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.errors import MoorageError, Reason
from moorage.model.value import Value
from moorage.model.workload import Workload
from moorage_cli import options, views
from moorage_cli.connecting import connect
from moorage_cli.naming import is_named
from moorage_cli.terminal import print_table

if TYPE_CHECKING:
    from moorage.client import Client


class Output(StrEnum):
    TABLE = "table"
    JSON = "json"


class Query(Value, frozen=True):
    admission: "Client"
    ledger: "Client"
    name: str
    namespace: str


def _matching_workloads(query: Query) -> list[Workload]:
    listed = query.admission.workloads(namespace=query.namespace)
    matching = (each for each in listed if query.name in ("", each.spec.name, each.spec.uid))
    return sorted(matching, key=lambda each: each.status.arrival)


def _workloads(query: Query) -> list[views.View]:
    return [views.workload_view(each) for each in _matching_workloads(query)]


def _nodes(query: Query) -> list[views.View]:
    return [views.node_view(each) for each in query.admission.nodes() if query.name in ("", each.node.name)]


def _queues(query: Query) -> list[views.View]:
    return [views.queue_view(each) for each in query.admission.queues() if is_named(each.queue.name, query.name)]


def _usage(query: Query) -> list[views.View]:
    groups = query.ledger.usage(group_by=("queue", "submitter", "flavor"))
    return [views.usage_view(each) for each in groups if is_named(each.queue, query.name)]


def _history(query: Query) -> list[views.View]:
    if not (query.name or query.namespace):
        return [views.history_view(entry) for entry in query.ledger.history()]
    # The ledger remembers a workload for longer than admission does, so an unknown name may still be a uid.
    uids = [each.spec.uid for each in _matching_workloads(query)] or [query.name]
    entries = [entry for uid in uids if uid for entry in query.ledger.history(uid=uid)]
    if not (entries or query.namespace):
        entries = [entry for entry in query.ledger.history() if not entry.uid and is_named(entry.subject, query.name)]
    return [views.history_view(entry) for entry in sorted(entries, key=lambda entry: entry.sequence)]


_KINDS: dict[str, tuple[Callable[[Query], list[views.View]], views.Columns]] = {
    "workloads": (_workloads, views.WORKLOAD_COLUMNS),
    "nodes": (_nodes, views.NODE_COLUMNS),
    "queues": (_queues, views.QUEUE_COLUMNS),
    "usage": (_usage, views.USAGE_COLUMNS),
    "history": (_history, views.HISTORY_COLUMNS),
}


def _plural(kind: str) -> str:
    for spelling in (kind.lower(), f"{kind.lower()}s"):
        if spelling in _KINDS:
            return spelling
    raise MoorageError(Reason.INVALID_FIELD, f'cannot get "{kind}". Use one of {", ".join(_KINDS)}.')


def get(
    kind: Annotated[str, typer.Argument(help=f"One of {', '.join(_KINDS)}.")],
    name: Annotated[
        str,
        typer.Argument(
            help="Only this one. For usage, a queue; for history, a workload, queue or node.", show_default=False
        ),
    ] = "",
    namespace: Annotated[
        str,
        typer.Option("-n", "--namespace", metavar="NAME", help="Only this namespace's workloads or history."),
    ] = "",
    output: Annotated[Output, typer.Option("-o", "--output")] = Output.TABLE,
    server: options.Server = options.ADMISSION,
    ledger: Annotated[
        str | None,
        typer.Option(envvar="MOORAGE_LEDGER", metavar="HOST:PORT", help="The ledger, if it is not at --server."),
    ] = None,
) -> None:
    """Show workloads, nodes, queues, GPU time or history."""
    kind = _plural(kind)
    if namespace and kind not in ("workloads", "history"):
        raise MoorageError(Reason.INVALID_FIELD, f"does not apply to {kind}. Leave it out.", field="--namespace")
    fetch, columns = _KINDS[kind]
    with (
        connect(server) as admission,
        connect(ledger or server, "--ledger") as books,
    ):
        found = fetch(Query(admission, books, name, namespace))
    if name and not found:
        raise MoorageError(Reason.NOT_FOUND, f'no {kind} found for "{name}". `moorage get {kind}` lists all.')
    if output is Output.JSON:
        print(json.dumps({kind: found}, indent=2))
    elif found:
        columns = views.columns_in_use(columns, found)
        print_table(list(columns), ([cell(view) for cell in columns.values()] for view in found))
    else:
        print(f"No {kind} found.", file=sys.stderr)
