"""`moorage usage`: GPU time for any period, by team, queue, person, GPU type and day, with prices if they are given."""

import csv
import sys
from typing import Annotated, Literal

import typer

from moorage.model.admission import QueueStatus
from moorage.model.errors import MoorageError, Reason
from moorage_cli.common import kinds, options, views
from moorage_cli.common.connecting import connect
from moorage_cli.common.naming import find_queue, is_named
from moorage_cli.common.output import OUTPUT, is_for_programs, print_data
from moorage_cli.common.terminal import print_table, warn
from moorage_cli.reports.periods import days_of, period_ms
from moorage_cli.reports.statement import Statement, groups_from, prices_from
from moorage_simulator.cells import as_text


def _top(queues: list[QueueStatus], text: str, used: set[str]) -> list[str]:
    """The names that it has had. A queue that has been deleted still has its GPU time."""
    try:
        queue = find_queue(queues, text).queue
        return [queue.name, *queue.full_former_names()]
    except MoorageError as error:
        gone = [each for each in used if is_named(each, text)]
        if error.reason != Reason.NOT_FOUND or len(gone) != 1:
            raise
        return gone


def _print(statement: Statement, output: str) -> None:
    rows, names, amounts = statement.rows(), statement.groups, statement.amounts
    if output == "csv":
        # UTF-8 whatever the locale.
        with open(sys.stdout.fileno(), "w", newline="", encoding="utf-8", closefd=False) as file:
            cells = ([*(as_text(row[key]) for key in names), *(f"{row[key]:.4f}" for key in amounts)] for row in rows)
            csv.writer(file, lineterminator="\n").writerows([[*names, *amounts], *cells])
    elif rows:
        total = [statement.total() | dict.fromkeys(names, "") | {names[0]: "TOTAL"}] if len(rows) > 1 else []
        lines = ([*(row[key] for key in names), *(f"{row[key]:,.2f}" for key in amounts)] for row in rows + total)
        print_table([each.upper() for each in (*names, *amounts)], lines)
    else:
        print("No GPU time was used in this period.", file=sys.stderr)


def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP,...", help="Any of team, queue, person, gpu, day and cluster. [default: queue]"),
    ] = None,
    since: Annotated[str, typer.Option(metavar="WHEN", help="A date, a time, or a duration back from the end.")] = "7d",
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A time, or the last date. The default is now.")
    ] = None,
    queue: Annotated[
        str,
        typer.Option(
            "-q",
            "--queue",
            metavar="QUEUE",
            help="Only this one and those below it.",
            autocompletion=kinds.complete_queues,
        ),
    ] = "",
    person: Annotated[str | None, typer.Option(metavar="NAME", help="Only this submitter.")] = None,
    price: Annotated[
        list[str] | None, typer.Option(metavar="[TYPE=]AMOUNT", help="Of one GPU-hour, for a flavor or for all others.")
    ] = None,
    output: Annotated[Literal["table", "csv", "json", "yaml"], OUTPUT] = "table",
    server: options.Server = options.ADMISSION,
    ledger: options.Ledger = None,
) -> None:
    """Report GPU time for a period, funded and unfunded apart."""
    groups, prices = groups_from(by or ["queue"]), prices_from(price or [])
    start_ms, end_ms = period_ms(since, until)
    spans = days_of(start_ms, end_ms) if "day" in groups else [("", start_ms, end_ms)]
    columns = ["queue", "ancestors", "submitter", "flavor", *["cluster"] * ("cluster" in groups)]
    with connect(server) as admission, connect(ledger or server, "--ledger") as ledger_client:
        found = [
            (day, each)
            for day, first_ms, last_ms in spans
            for each in ledger_client.usage(start_at_ms=first_ms, end_at_ms=last_ms, group_by=columns)
            if (each.gpu_ms or each.stranded_gpu_ms) and person in (None, each.submitter)
        ]
        simulated = any(each.simulated_ms for each in ledger_client.samples(start_at_ms=start_ms, end_at_ms=end_ms))
        queues = admission.queues() if queue else []
    top = _top(queues, queue, {name for _, each in found for name in (each.queue, *each.ancestors)}) if queue else []
    statement = Statement(groups, prices, top, with_stranded=any(each.stranded_gpu_ms for _, each in found))
    for day, each in found:
        statement.add(day, each)
    for flavor in sorted(set(filter(None, prices)) - {each.flavor for _, each in found}):
        warn(f'No GPU time of the type "{flavor}" was used in this period, so its price was not.')
    if simulated:
        warn("This period includes simulated history.")
    if is_for_programs(output):
        period = {"since": views.time_view(start_ms), "until": views.time_view(end_ms), "simulated": simulated}
        print_data(period | {"usage": statement.rows(), "total": statement.total()}, output)
    else:
        _print(statement, output)
