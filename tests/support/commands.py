"""Runs the real `moorage` command, to its end or in the background."""

import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from tests.support.forks import Fork

ROOT = Path(__file__).parents[2]
GKE = ROOT / "examples" / "gke"
MOORAGE = Path(sys.executable).with_name("moorage")
ANY_PORTS = ("--listen=127.0.0.1:0", "--http=127.0.0.1:0")


def environment(**extra):
    """Without the developer's own server and database."""
    own = (
        "MOORAGE_SERVER",
        "MOORAGE_LEDGER",
        "MOORAGE_DATABASE_URL",
        "MOORAGE_TOKEN",
        "MOORAGE_CA",
        "PYTHONPATH",
        "GRPC_VERBOSITY",
    )
    return {key: value for key, value in os.environ.items() if key not in own} | extra


def needs_new_interpreter(command, env):
    """A fork would miss variables that are read at the start. `serve` shows that a service's own imports suffice."""
    return (
        "MOORAGE_TEST_NO_FORKS" in os.environ
        or command[0] != MOORAGE
        or command[1:2] == ["serve"]
        or not all(name.startswith("MOORAGE_") for name in env)
    )


def moorage(*args, stdin="", **env):
    command = [MOORAGE, *args]
    if stdin or needs_new_interpreter(command, env):
        return subprocess.run(command, input=stdin, capture_output=True, text=True, env=environment(**env), timeout=120)
    with (
        Path(os.devnull).open() as nothing,
        tempfile.TemporaryFile("w+") as out,
        tempfile.TemporaryFile("w+") as err,
        Fork(command, stdin=nothing, stdout=out, stderr=err, cwd=Path.cwd(), env=environment(**env)) as process,
    ):
        code = process.wait(timeout=120)
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, code, out.read(), err.read())


def succeed(*args, **env):
    done = moorage(*args, **env)
    assert done.returncode == 0, done.stderr or done.stdout
    return done.stdout


def refusal(*args, code=2, **env):
    """The one line with which the command fails."""
    done = moorage(*args, **env)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (code, "", 1), done.stderr
    return done.stderr


def eventually(check, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.1)
    return result


def fetch(url, ca=None, token=""):
    trust = (
        urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
        if ca
        else urllib.request.BaseHandler()
    )
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({}), trust).open(request, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def alive(processes):
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


class Background:
    def __init__(self, process, log):
        self.process = process
        self.log = log

    def read_until(self, pattern):
        """Everything printed up to and including the first line that matches."""
        printed = ""
        for line in self.process.stdout:
            printed += line
            if re.search(pattern, line):
                return printed
        raise AssertionError(f"it ended early:\n{printed}\n{self.log.read_text()}")

    def ready(self):
        addresses = dict(re.findall(r"(\w+)=(\S+)", self.read_until("is ready")))
        self.grpc, self.peers, self.http = addresses.get("grpc"), addresses.get("peers"), addresses["http"]
        return self

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get(self, kind, *args, **env):
        return json.loads(succeed("get", kind, *args, "--server", self.grpc, "-o", "json", **env))[kind]


@contextmanager
def background(log, *args, command=MOORAGE, **env):
    line = [command, *args]
    # Either way it has a group of its own, which a test can signal as a terminal does.
    new = partial(subprocess.Popen, stdout=subprocess.PIPE, text=True, process_group=0)
    start = new if needs_new_interpreter(line, env) else Fork
    with (
        Path(os.devnull).open() as nothing,
        log.open("a") as stderr,
        start(line, stdin=nothing, stderr=stderr, cwd=log.parent, env=environment(**env)) as process,
    ):
        try:
            yield Background(process, log)
        finally:
            process.terminate()
            process.wait(timeout=90)


@contextmanager
def moorage_up(folder, *args):
    with background(folder / "up.log", "up", *ANY_PORTS, *args) as up:
        yield up.ready()
