"""What a sandbox server takes from this machine: a directory, ports, private files and a log."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from moorage.model.errors import MoorageError, Reason

LOOPBACK = "127.0.0.1"


@contextmanager
def sole_use(directory: Path) -> Iterator[None]:
    """Creates the directory and keeps other owners out. The kernel drops a dead owner's lock."""
    lock = FileLock(directory / "owner.lock", timeout=0, thread_local=False)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        message = f"{directory} is in use by another Moorage. Stop that one, or choose another directory."
        raise MoorageError(Reason.UNAVAILABLE, message) from None
    except OSError as error:
        message = f"Cannot use {directory}: {error.strerror}. Choose a directory that you can write to."
        raise MoorageError(Reason.UNAVAILABLE, message) from None
    try:
        yield
    finally:
        lock.release()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for _ in range(count)]


def failure(what: str, log: Path) -> MoorageError:
    """An error of one line that quotes the end of a server's log."""
    last_words = " ".join(" ".join(log.read_text(errors="replace").splitlines()[-3:]).split())
    return MoorageError(Reason.UNAVAILABLE, f"{what}: {last_words[-500:]} (more in {log})")
