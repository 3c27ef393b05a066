"""Waits for what another process does, and runs owners that a test can kill."""

import subprocess
import sys
import time
from contextlib import contextmanager

import psutil


def eventually(condition, within_s=90, every_s=0.1):
    deadline = time.monotonic() + within_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every_s)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def owner(script, *args):
    """Runs a script that prints one line and then waits for its input to close."""
    command = [sys.executable, "-c", script, *map(str, args)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline().strip()
        assert line, "the owner did not start"
        yield process, line
