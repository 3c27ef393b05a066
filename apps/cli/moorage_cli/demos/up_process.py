"""Puts Moorage on a demo's cluster: `moorage up`, as a process that ends with the demo."""

import asyncio
import re
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from moorage.client import Client
from moorage.model.errors import MoorageError, Reason
from moorage_cli.common.signals import ignore_stops
from moorage_cli.demos import report
from moorage_k8s.install.install import install
from moorage_sandbox.children import stopped_with_owner

_ANY_PORT = "127.0.0.1:0"
_READY = re.compile(r"grpc=(\S+) http=(\S+)")


class UpProcess:
    """It stops when the stack closes, and no signal cuts that short."""

    def __init__(self, folder: Path, kubeconfig: Path, stack: ExitStack) -> None:
        self._kubeconfig, self._log = kubeconfig, folder / "moorage.log"
        report.step("Installing Moorage's CRDs and admission policies")
        asyncio.run(install(kubeconfig, False))
        report.step("Starting Postgres, the ledger, placement, admission and the Kubernetes adapter")
        command = [sys.executable, "-P", "-m", "moorage_cli", "up", f"--data={folder}", f"--kubeconfig={kubeconfig}"]
        # The empty URL overrides one in the environment: the demo must never write to a real ledger.
        command += ["--database=", f"--listen={_ANY_PORT}", f"--http={_ANY_PORT}"]
        log = stack.enter_context(self._log.open("w"))
        self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log)
        stack.callback(self.process.communicate)
        stack.callback(self.process.terminate)
        stack.enter_context(stopped_with_owner(self.process))
        stack.callback(ignore_stops)

    def _stopped(self) -> MoorageError:
        last_line = self._log.read_text().strip().rpartition("\n")[2]
        return MoorageError(Reason.UNAVAILABLE, f"Moorage stopped: {last_line}")

    def connect(self) -> Client:
        """Waits until it is ready."""
        ready = self.process.stdout and _READY.search(self.process.stdout.readline().decode())
        if not ready:
            raise self._stopped()
        self._grpc, self._http = ready.groups()
        return Client(self._grpc)

    def keep(self, meanwhile: Callable[[], object], note: str = "") -> None:
        """Says how to reach it, and repeats `meanwhile` until Ctrl-C."""
        with suppress(KeyboardInterrupt):
            report.heading(f"Still running, until Ctrl-C. The console is at {self._http}")
            print(f"{note} In another terminal:".lstrip())
            report.show_commands(self._kubeconfig, self._grpc)
            while self.process.poll() is None:
                meanwhile()
            raise self._stopped()
