"""Runs `moorage up` for a demo, as a process that ends with it."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage_sandbox.children import stopped_with_owner

_ANY_PORT = "127.0.0.1:0"
_READY = re.compile(r"grpc=(?P<grpc>\S+) http=(?P<http>\S+)")


@contextmanager
def moorage_up(folder: Path, kubeconfig: Path) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-P", "-m", "moorage_cli", "up", f"--data={folder}", f"--kubeconfig={kubeconfig}"]
    # The empty URL overrides one in the environment: the demo must never write to a real ledger.
    command += ["--database=", f"--listen={_ANY_PORT}", f"--http={_ANY_PORT}"]
    with (
        (folder / "moorage.log").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True) as up,
    ):
        try:
            with stopped_with_owner(up):
                yield up
        finally:
            up.terminate()
            up.wait()


def stopped(folder: Path) -> MoorageError:
    last_line = (folder / "moorage.log").read_text().strip().rpartition("\n")[2]
    return MoorageError(Reason.UNAVAILABLE, f"Moorage stopped: {last_line}")


def wait_until_ready(up: subprocess.Popen[str], folder: Path) -> dict[str, str]:
    """Returns its `grpc` and `http` addresses."""
    ready = up.stdout and _READY.search(up.stdout.readline())
    if not ready:
        raise stopped(folder)
    return ready.groupdict()
