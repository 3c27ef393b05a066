"""Imports the product once, and forks a `moorage` command for each request on the socket that it is given.

gRPC survives a fork only until its first channel or server is made, so nothing here may do more than import.
"""

import atexit
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module

SERVICES = ("moorage_admission", "moorage_hub", "moorage_ledger", "moorage_placement")
OTHERS = ("moorage_console.site", "moorage_k8s.adapter", "moorage_sandbox.postgres", "uvloop")


def preload():
    commands = {f"moorage_cli.{module}" for module, _ in import_module("moorage_cli.main").COMMANDS.values()}
    for name in (
        *commands,
        *(f"{each}.service" for each in SERVICES),
        *OTHERS,
    ):
        import_module(name)
    assert threading.active_count() == 1, "an import started a thread, which a fork would lose"
    # A collection would write to every page that the forks share.
    gc.freeze()


def tell(caller, number):
    with suppress(OSError):
        caller.sendall(b"%d\n" % number)


def report_ends(callers):
    while callers and (ended := os.waitpid(-1, os.WNOHANG))[0]:
        with callers.pop(ended[0]) as caller:
            tell(caller, os.waitstatus_to_exitcode(ended[1]))


def serve(requests):
    """Returns only in a fork, with its request and streams. A caller is told a process id, and later an exit code."""
    callers = {}
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        if woken in select.select([requests, woken], [], [])[0]:
            woken.recv(4096)
            report_ends(callers)
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 4)[1]):
            for pid in callers:
                os.kill(pid, signal.SIGTERM)
            os._exit(0)
        caller, streams = socket.socket(fileno=descriptors[0]), descriptors[1:]
        with caller.makefile() as lines:
            request = json.loads(lines.readline())
        if not (pid := os.fork()):
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (requests, woken, wake, caller, *callers.values()):
                each.close()
            return request, streams
        os.setpgid(pid, pid)
        callers[pid] = caller
        tell(caller, pid)
        for each in streams:
            os.close(each)


def become(request, streams):
    os.setpgid(0, 0)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["command"]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)


def run():
    """Ends as Python does, short of freeing every module, which would copy every shared page."""
    code = 0
    try:
        import_module("moorage_cli.main").main()
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        code = end.code
    if threading.active_count() > 1:
        sys.exit(code)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    preload()
    become(*serve(socket.socket(fileno=int(sys.argv[1]))))
    run()
