"""`moorage doctor`: what stands in the way of Moorage on a cluster, and what to do about it."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.model.errors import MoorageError
from moorage_cli.common import options
from moorage_cli.common.output import Text, is_for_programs, print_data
from moorage_cli.common.terminal import print_rows
from moorage_cli.servers.install import Kubeconfig, check_cluster

if TYPE_CHECKING:
    from moorage_k8s.doctor.findings import Finding


async def _check_database(url: str) -> "Finding":
    from moorage_k8s.doctor.findings import ok, problem
    from moorage_ledger.database import Database

    try:
        return ok(await Database(url).describe())
    except MoorageError as error:
        return problem(str(error), "Correct that before the ledger starts.")


def doctor(
    kubeconfig: Kubeconfig = None,
    database: Annotated[str | None, options.DATABASE] = None,
    output: Text = "text",
) -> None:
    """Check a cluster before or after an install. It changes nothing, and exits with 1 if it finds a problem."""
    check_cluster(kubeconfig)
    import asyncio

    from moorage_k8s.doctor import checks

    by_check = asyncio.run(checks.check_cluster(kubeconfig))
    if database:
        by_check["database"] = [asyncio.run(_check_database(database))]
    findings = [(name, each) for name, some in by_check.items() for each in some]
    if is_for_programs(output):
        print_data([{"check": name, **each._asdict()} for name, each in findings], output)
    else:
        print_rows((each.result, name, f"{each.found} {each.advice}".strip()) for name, each in findings)
    raise typer.Exit(any(each.result == "problem" for _, each in findings))
