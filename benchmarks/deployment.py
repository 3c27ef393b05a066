"""Moorage's services as separate processes, on a real Postgres with fsync on."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from moorage.client import Client
from moorage_sandbox.children import stopped_with_owner
from moorage_sandbox.postgres import Postgres

# Placement loads its solver after it has said that it is ready.
SETTLE_S = 3


@contextmanager
def moorage(log: Path, *args: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Gives the process id, and the addresses of the ready line."""
    command = [Path(sys.executable).with_name("moorage"), *args, "--http=127.0.0.1:0"]
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
        stopped_with_owner(process),
    ):
        try:
            if "is ready" not in (ready := process.stdout.readline()):
                raise RuntimeError(f"moorage {args[0]} did not start.")
            yield process.pid, dict(word.split("=") for word in ready.split() if "=" in word)
        except Exception as error:
            error.add_note(f"{log.name} ends: {log.read_text()[-2000:]}")
            raise
        finally:
            process.terminate()


def peak_gib(pid: int) -> float:
    """The most that a process has had in memory since it started."""
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20


class Deployment:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        self._stack, self._folder = stack, folder
        self.postgres = stack.enter_context(Postgres(folder / "postgres"))
        self.pids: dict[str, int] = {}
        self.addresses: dict[str, str] = {}

    def start(self, name: str) -> None:
        """A service that starts again has the address that it had."""
        flags = {
            "ledger": [f"--database={self.postgres.url}"],
            "placement": [],
            "admission": [f"--{peer}={self.addresses.get(peer)}" for peer in ("placement", "ledger")],
        }[name]
        listen = f"--listen={self.addresses.get(name, '127.0.0.1:0')}"
        process = moorage(self._folder / f"{name}.log", "serve", name, listen, *flags)
        self.pids[name], addresses = self._stack.enter_context(process)
        self.addresses[name] = addresses["grpc"]

    def kill(self, name: str) -> None:
        process = psutil.Process(self.pids.pop(name))
        process.kill()
        process.wait()

    def client(self, name: str) -> Client:
        return self._stack.enter_context(Client(self.addresses[name]))

    def peak_gib(self) -> dict[str, float]:
        return {name: peak_gib(pid) for name, pid in self.pids.items()}


@contextmanager
def deployed(*services: str) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        deployment = Deployment(stack, Path(folder))
        for name in services or ("ledger", "placement", "admission"):
            deployment.start(name)
        time.sleep(SETTLE_S)
        yield deployment
