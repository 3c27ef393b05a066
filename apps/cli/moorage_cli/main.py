"""Gathers the commands, and turns a failure into one line and an exit code.

Each command imports what is heavy inside its own body, so that `--help` and `get` do not wait for a solver.
"""

import os
import sys
from typing import Annotated

import typer

from moorage.model.errors import MoorageError, Reason
from moorage_cli import (
    access,
    apply,
    budget,
    control,
    delete,
    demo,
    describe,
    drain,
    explain,
    export,
    get,
    install,
    kinds,
    place,
    serve,
    simulate,
    submit,
    up,
    usage,
)
from moorage_cli.terminal import plain

BAD_INPUT = (Reason.INVALID_FIELD, Reason.LIMIT_EXCEEDED, Reason.REQUEST_ID_REUSED)

app = typer.Typer(
    help="A scheduler for shared GPU fleets.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    up.up,
    install.install,
    install.uninstall,
    apply.apply,
    submit.submit,
    get.get,
    describe.describe,
    explain.explain,
    delete.delete,
    control.hold,
    control.release,
    control.cancel,
    control.checkpoint,
    drain.drain,
    drain.undrain,
    usage.usage,
    place.place,
    simulate.simulate,
    export.export,
    kinds.completion,
):
    app.command()(command)
app.add_typer(access.app, name="access")
app.add_typer(budget.app, name="budget")
app.add_typer(serve.app, name="serve")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"moorage {version('moorage')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    # gRPC's C core would write its own lines to stderr, among ours. It reads this when it is imported.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app(prog_name="moorage")
    except MoorageError as error:
        print(plain(str(error)), file=sys.stderr)
        sys.exit(2 if error.reason in BAD_INPUT else 1)
    except OSError as error:
        print(plain(str(error)), file=sys.stderr)
        sys.exit(1)
