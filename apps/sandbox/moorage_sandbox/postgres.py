"""Runs a private Postgres in a directory, on loopback and behind a password."""

import os
import pwd
import secrets
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import psutil

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.certificates import write_private
from moorage_sandbox.host import LOOPBACK, failure, free_ports, sole_use
from moorage_sandbox.programs import program

_START_TIMEOUT_S = 300
_STOP_TIMEOUT_S = 60
_START_ATTEMPTS = 5
_MAX_RESTARTS, _RESTART_WINDOW_S = 5, 60
_POLL_S = 0.02
# Lines of postmaster.pid.
_PID, _PORT, _STATUS = 0, 3, 7
# Linux's name for the working directory needs no right to its parents, and is short however deep it lies.
_WORKING_DIR = Path("/proc/self/cwd")


class Postgres:
    """`with Postgres(directory) as pg: pg.url`. The data stays in the directory; the port varies."""

    url: str
    _port: int
    _server: psutil.Process

    def __init__(self, data_dir: str | Path) -> None:
        self._dir = Path(data_dir).absolute()
        self._cluster = self._dir / "pgdata"
        self._password = self._dir / "postgres.password"
        self._log = self._dir / "postgres.log"
        # Whom Postgres runs as, if it would refuse to run as the present user.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._exit = ExitStack()
        self._restarted_at: list[float] = []

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            _check_reach(self._dir)
            stack.enter_context(sole_use(self._dir))
            try:
                if not self._cluster.exists():
                    self._create_cluster()
                self._own_cluster()
                password = self._password.read_text().strip()
                self._pick_up_or_start(stack)
            except OSError as error:
                raise MoorageError(Reason.UNAVAILABLE, self._advice(error)) from None
            self._port = int(self._pid_file(_PORT))
            self.url = f"postgresql://moorage:{password}@{LOOPBACK}:{self._port}/postgres"
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def new_database(self, name: str) -> str:
        """Returns the URL of an empty one."""
        self._run_client("createdb", "--", name)
        return urlsplit(self.url)._replace(path=f"/{name}").geturl()

    def drop_database(self, name: str) -> None:
        """Whoever is still connected to it is cut off."""
        self._run_client("dropdb", "--force", "--if-exists", "--", name)

    def _run_client(self, name: str, *args: str) -> None:
        login = {"PGHOST": LOOPBACK, "PGPORT": str(self._port), "PGPASSWORD": urlsplit(self.url).password or ""}
        subprocess.run([program(name), "--username=moorage", *args], env=login, check=True)

    def process_id(self) -> int:
        return int(self._pid_file(_PID))

    def crash(self) -> None:
        """Stops the server with no checkpoint, and returns when one at the same address has recovered."""
        _stop(self._server, first=1)
        self._pick_up_or_start(self._exit, self._port)

    @property
    def has_stopped(self) -> bool:
        return not _is_alive(self._server)

    def restart(self) -> None:
        """Starts a server that has stopped, at the same address. Raises if it will not start, or keeps stopping."""
        now = time.monotonic()
        self._restarted_at = [*(at for at in self._restarted_at if now - at < _RESTART_WINDOW_S), now]
        if len(self._restarted_at) > _MAX_RESTARTS:
            raise failure(f"Postgres has stopped {len(self._restarted_at)} times in {_RESTART_WINDOW_S} s", self._log)
        try:
            self._pick_up_or_start(self._exit, self._port)
        except OSError as error:
            raise MoorageError(Reason.UNAVAILABLE, self._advice(error)) from None

    def _own_cluster(self) -> None:
        """Postgres must own its files. Root takes over a copy that root made, and nobody else's."""
        uid = self._account.pw_uid if self._account else os.geteuid()
        owners = {path: owner for path, owner in _owners(self._cluster) if owner != uid}
        if self._account and self._cluster in owners and not any(owners.values()):
            # The folder comes last: until then it keeps the account out, and shows that this is unfinished.
            for path in reversed(owners):
                os.chown(path, uid, self._account.pw_gid, follow_symlinks=False)
        elif owners:
            path = max(owners, key=lambda each: bool(owners[each]))
            raise _foreign(path, owners[path], self._cluster if self._account else self._dir, uid)

    def _advice(self, error: OSError) -> str:
        advice = f"Cannot run Postgres in {self._dir}: {error}."
        if self._account and isinstance(error, PermissionError):
            advice += f" It runs as {self._account.pw_name}, who must be able to read MOORAGE_CACHE_DIR."
        return advice

    def _create_cluster(self) -> None:
        """Builds it aside, so that an interrupted first start leaves nothing that looks like data."""
        for abandoned in self._dir.glob("pgdata-unfinished-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        staging = Path(tempfile.mkdtemp(prefix="pgdata-unfinished-", dir=self._dir))
        write_private(self._password, secrets.token_hex(24))
        with tempfile.TemporaryFile(buffering=0) as secret:
            secret.write(self._password.read_bytes())
            secret.seek(0)
            if self._account:
                os.chown(staging, self._account.pw_uid, self._account.pw_gid)
                os.fchown(secret.fileno(), self._account.pw_uid, self._account.pw_gid)
            options = ["--username=moorage", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
            options.append(f"--pwfile=/dev/fd/{secret.fileno()}")
            if self._spawn("initdb", staging, options, pass_fds=(secret.fileno(),)).wait():
                raise failure("Cannot create the database", self._log)
        staging.rename(self._cluster)

    def _pick_up_or_start(self, stack: ExitStack, port: int = 0) -> None:
        if survivor := self._survivor():
            self._server = survivor
            stack.callback(_stop, survivor)
            if self._becomes_ready(survivor):
                return
        # Another process can take the port first, and a killed server's backends need a moment to leave.
        for attempt in range(_START_ATTEMPTS):
            time.sleep(attempt / 2)
            # Postgres would take any process that has reused the old id for a live server.
            (self._cluster / "postmaster.pid").unlink(missing_ok=True)
            options = ["-h", LOOPBACK, "-p", str(port or free_ports(1)[0]), "--unix_socket_directories="]
            child = self._spawn("postgres", self._cluster, [*options, "--fsync=on", self._signature()])
            stack.callback(child.wait)
            server = self._server = psutil.Process(child.pid)
            stack.callback(_stop, server)
            if self._becomes_ready(server):
                return
        raise failure("Postgres did not start", self._log)

    def _signature(self) -> str:
        """An argument that tells this directory's server from any other, even that of a copy."""
        identity = self._cluster.stat()
        return f"--cluster_name=moorage-{identity.st_dev}-{identity.st_ino}"

    def _survivor(self) -> psutil.Process | None:
        with suppress(ValueError, psutil.Error):
            process = psutil.Process(int(self._pid_file(_PID)))
            if self._signature() in process.cmdline():
                return process
        return None

    def _pid_file(self, line: int) -> str:
        try:
            return (self._cluster / "postmaster.pid").read_text(errors="replace").splitlines()[line].strip()
        except (FileNotFoundError, IndexError):
            return ""

    def _becomes_ready(self, server: psutil.Process) -> bool:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while _is_alive(server):
            if self._pid_file(_STATUS) == "ready":
                return True
            if time.monotonic() > deadline:
                raise failure(f"Postgres is not ready after {_START_TIMEOUT_S} s", self._log)
            time.sleep(_POLL_S)
        return False

    def _spawn(
        self, name: str, cluster: Path, options: list[str], pass_fds: tuple[int, ...] = ()
    ) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [program(name), "-D", _WORKING_DIR if _WORKING_DIR.exists() else cluster, *options],
                cwd=cluster,
                env={"PATH": os.defpath, "LC_ALL": "C", "TZ": "UTC"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=pass_fds,
                # Ctrl-C must not take the database away from services that are still finishing.
                start_new_session=True,
                user=self._account.pw_uid if self._account else None,
                group=self._account.pw_gid if self._account else None,
                extra_groups=[] if self._account else None,
            )


def _owners(folder: Path) -> Iterator[tuple[Path, int]]:
    """The folder, and then all that is in it, each with its owner's id."""
    yield folder, folder.stat().st_uid
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            # A server that has outlived its owner still deletes files.
            with suppress(FileNotFoundError):
                if not path.is_symlink():
                    yield path, path.lstat().st_uid


def _check_reach(directory: Path) -> None:
    for path in (directory.parent, directory, directory / "owner.lock", directory / "postgres.password"):
        needed = os.X_OK if path == directory.parent else os.R_OK | os.W_OK
        # Unlike Path.exists, this does not raise inside a folder that is closed.
        if os.path.lexists(path) and not os.access(path, needed) and (owner := path.lstat().st_uid) != os.geteuid():
            raise _foreign(path, owner, path if path == directory.parent else directory, os.geteuid())


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _foreign(path: Path, owner: int, folder: Path, uid: int) -> MoorageError:
    theirs, ours = _user_name(owner), _user_name(uid)
    message = (
        f"{path} belongs to the user {theirs}, and Postgres runs as {ours}. "
        f"If it is Moorage's data, run `chown -R {ours} {shlex.quote(str(folder))}` as root. "
        "Otherwise choose another directory."
    )
    return MoorageError(Reason.UNAVAILABLE, message)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _stop(server: psutil.Process, first: int = 0) -> None:
    """Postgres's fast shutdown, then its immediate one, then force."""
    for request in (signal.SIGINT, signal.SIGQUIT, signal.SIGKILL)[first:]:
        with suppress(psutil.NoSuchProcess):
            server.send_signal(request)
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while time.monotonic() < deadline:
            if not _is_alive(server):
                return
            time.sleep(_POLL_S)
