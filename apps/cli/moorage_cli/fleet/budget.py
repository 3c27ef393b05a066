"""`moorage budget`: shows the tree of budgets, and changes one without touching its manifest."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import typer

from moorage.model.admission import QueueStatus
from moorage.model.config import Budget, BudgetChange, Config, ref_of
from moorage.model.errors import MoorageError, Reason
from moorage_cli.common import kinds, options, views
from moorage_cli.common.connecting import connect, login_name
from moorage_cli.common.moments import argument, moment_ms
from moorage_cli.common.naming import find_queue
from moorage_cli.common.output import Text, is_for_programs, print_data
from moorage_cli.common.terminal import plain

app = typer.Typer(help="Show or change shares of GPU time.", no_args_is_help=True)

_MS_PER_HOUR = 3_600_000
Named = Annotated[
    str,
    typer.Argument(metavar="QUEUE", help="A queue, with or without its kind.", autocompletion=kinds.complete_queues),
]
IfVersion = Annotated[
    str | None,
    typer.Option(metavar="VERSION", help="Only if `budget show -o json` still gives its parent this version."),
]


def _versions(queues: list[QueueStatus], status: QueueStatus, given: str | None) -> dict[str, str]:
    parents = (each for each in queues if each.queue.name == status.queue.parent)
    return {each.queue.name: each.budgets_version if given is None else given for each in parents}


def _amount_view(budget: Budget | None) -> views.View | None:
    if budget is None:
        return None
    return {"percent": None if budget.weight else budget.percent, "weight": budget.weight or None}


def _amount(view: views.View | None) -> str:
    if view is None:
        return "none"
    return f"weight {view['weight']:g}" if view["weight"] else f"{view['percent']:g}%"


def _budget_view(status: QueueStatus, depth: int) -> views.View:
    assert status.budget
    standing, change = status.budget, status.budget.change
    return {
        "queue": status.queue.name,
        "parent": status.queue.parent,
        "depth": depth,
        "version": status.budgets_version or None,
        "budget": _amount_view(standing.budget),
        "share": standing.share,
        "gpus": standing.gpus,
        "used_gpu_hours": standing.used_gpu_ms / _MS_PER_HOUR,
        "owed_gpu_hours": standing.owed_gpu_ms / _MS_PER_HOUR,
        "score": views.figure(standing.score) if standing.share else None,
        "funded_gpus": standing.funded_gpus,
        "unfunded_gpus": standing.unfunded_gpus,
        "funded_milli_gpus": standing.funded_milli_gpus,
        "unfunded_milli_gpus": standing.unfunded_milli_gpus,
        "pending": status.pending,
        "change": {"by": change.by, "expires_at": views.time_view(change.expires_at_ms)} if change else None,
    }


def budget_tree(queues: list[QueueStatus], top: QueueStatus | None = None) -> list[views.View]:
    """Each queue under budgets, followed by those below it."""
    children: dict[str, list[QueueStatus]] = defaultdict(list)
    for each in queues:
        children[each.queue.parent].append(each)
    seen: set[str] = set()

    def walk(status: QueueStatus, depth: int) -> Iterator[views.View]:
        # Queues that are each other's parents are stored, and inactive.
        if status.queue.name in seen:
            return
        seen.add(status.queue.name)
        if status.budget:
            yield _budget_view(status, depth)
        for child in children[status.queue.name]:
            yield from walk(child, depth + bool(status.budget))

    budgeted = {each.queue.name for each in queues if each.budget}
    roots = [top] if top else [each for each in queues if each.budget and each.queue.parent not in budgeted]
    return [view for root in roots for view in walk(root, 0)]


def _change(view: views.View) -> str:
    if not (change := view["change"]):
        return ""
    return f"by {change['by'] or 'somebody'}" + (f" until {views.clock(at)}" if (at := change["expires_at"]) else "")


COLUMNS: views.Columns = {
    "QUEUE": lambda view: "  " * view["depth"] + plain(view["queue"]),
    "BUDGET": lambda view: _amount(view["budget"]) if view["budget"] or not view["share"] else "",
    "SHARE": lambda view: f"{view['share']:.1%}",
    "GPUS": lambda view: f"{view['gpus']:.1f}",
    "USED_GPU_H": lambda view: f"{view['used_gpu_hours']:.1f}",
    "OWED_GPU_H": lambda view: f"{view['owed_gpu_hours']:.1f}",
    "SCORE": lambda view: "" if view["score"] is None else f"{view['score']:.3f}",
    "FUNDED": lambda view: views.gpus_cell(view["funded_milli_gpus"]),
    "UNFUNDED": lambda view: views.gpus_cell(view["unfunded_milli_gpus"]),
    "PENDING": lambda view: view["pending"],
    "CHANGED": _change,
}


@app.command()
def show(
    queue: Annotated[str, typer.Argument(metavar="[QUEUE]", help="Only this queue and those below it.")] = "",
    output: Text = "text",
    server: options.Server = options.ADMISSION,
) -> None:
    """Show each queue's budget, and the GPU time that it has used and was owed in the window."""
    with connect(server) as client:
        queues = client.queues()
    found = budget_tree(queues, find_queue(queues, queue) if queue else None)
    if queue and not found:
        raise MoorageError(Reason.NOT_FOUND, f'there are no budgets at or below "{queue}".')
    if is_for_programs(output):
        print_data({"budgets": found}, output)
    elif found:
        views.print_views(COLUMNS, found)
    else:
        print("No budgets found.", file=sys.stderr)


@app.command("set")
def set_(
    queue: Named,
    amount: Annotated[str, typer.Argument(metavar="BUDGET", help="A share of its parent, such as 35%, or a weight.")],
    lasting: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="Undo it after this long.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Undo it at this time.")] = None,
    if_version: IfVersion = None,
    server: options.Server = options.ADMISSION,
) -> None:
    """Give a queue a budget, whatever its manifest says."""
    from moorage.manifests.configuration.terms import budget

    wanted = budget(argument("BUDGET", amount))
    expires_at_ms = moment_ms(argument("--until", until), argument("--for", lasting))
    with connect(server) as client:
        queues = client.queues()
        status = find_queue(queues, queue)
        name, seen = status.queue.name, _versions(queues, status, if_version)
        client.apply(config=Config.of([BudgetChange(name, wanted, expires_at_ms, login_name())]), budgets_versions=seen)
    ending = f" until {views.clock(views.time_view(expires_at_ms))}" if expires_at_ms else ""
    print(plain(f"{name} has the budget {_amount(_amount_view(wanted))}{ending}"))


@app.command()
def unset(queue: Named, if_version: IfVersion = None, server: options.Server = options.ADMISSION) -> None:
    """Undo `set`, so that the queue's manifest counts again."""
    with connect(server) as client:
        queues = client.queues()
        status = find_queue(queues, queue)
        written, change = status.queue, status.budget.change if status.budget else None
        removed = [ref_of(change or BudgetChange(written.name))]
        client.apply(removed_config=removed, budgets_versions=_versions(queues, status, if_version))
    print(plain(f"{written.name} has the budget of its manifest: {_amount(_amount_view(written.budget))}"))
