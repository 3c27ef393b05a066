"""Starts processes that end with their owner, even one that is killed outright."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self


@contextmanager
def stopped_with_owner(process: subprocess.Popen[Any]) -> Iterator[None]:
    """Sends SIGTERM if the owner dies inside the block, for a process that has cleaning up of its own to do."""
    with subprocess.Popen(["/bin/sh", "-c", f"read line; kill {process.pid}"], stdin=subprocess.PIPE) as watcher:
        try:
            yield
        finally:
            watcher.kill()
            watcher.wait()


class Children:
    """A process group led by a shell, which kills the group when the owner's end of a pipe closes."""

    def __init__(self, directory: Path) -> None:
        self._dir = directory
        self._running: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' HUP; read line; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_: object) -> None:
        for name in reversed(list(self._running)):
            self.kill(name)
        self._leader.communicate(b"\n")

    def log(self, name: str) -> Path:
        return self._dir / f"{name}.log"

    def start(self, name: str, command: Sequence[str | Path], env: dict[str, str] | None = None) -> None:
        with self.log(name).open("ab") as log:
            self._running[name] = subprocess.Popen(
                command,
                cwd=self._dir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=self._leader.pid,
            )

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.wait()

    def process_ids(self) -> dict[str, int]:
        return {name: process.pid for name, process in self._running.items()}

    def exited(self) -> list[str]:
        return [name for name, process in self._running.items() if process.poll() is not None]
