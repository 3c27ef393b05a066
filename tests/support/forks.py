"""Starts `moorage` as a fork of a process that has done the imports, which are most of what a command costs."""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

SERVER = Path(__file__).with_name("fork_server.py")


@cache
def _requests():
    ours, theirs = socket.socketpair()
    # gRPC reads its verbosity when it is imported, which is here before `main` has set it.
    env = os.environ | {"GRPC_VERBOSITY": "NONE"}
    env.pop("PYTHONPATH", None)
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-P", SERVER, str(theirs.fileno())],
            # The forks inherit Python's stream objects, which must take a file for neither a terminal nor seekable.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            pass_fds=[theirs.fileno()],
            process_group=0,
        )
    atexit.register(server.communicate)
    atexit.register(ours.close)
    return ours


class Fork:
    """As much of `subprocess.Popen` as the tests use. It leads a process group. With no `stdout`, that is a pipe."""

    def __init__(self, command, *, stdin, stderr, cwd, env, stdout=None):
        self.args, self.returncode, self.stdout = list(map(os.fspath, command)), None, None
        self._server, theirs = socket.socketpair()
        if stdout:
            output = os.dup(stdout.fileno())
        else:
            reading, output = os.pipe()
            self.stdout = os.fdopen(reading)
        with theirs:
            socket.send_fds(_requests(), [b"."], [theirs.fileno(), stdin.fileno(), output, stderr.fileno()])
        os.close(output)
        request = {"command": self.args, "cwd": cwd, "env": env}
        self._server.sendall(json.dumps(request, default=os.fspath).encode() + b"\n")
        self._told = self._server.makefile("rb", buffering=0)
        self.pid = int(self._told.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        for each in filter(None, (self.stdout, self._told, self._server)):
            each.close()

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            watch = select.poll()
            watch.register(self._server, select.POLLIN)
            if not watch.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = int(self._told.readline())
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
