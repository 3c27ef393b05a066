"""Runs a real PgBouncer on loopback. One that is not on the PATH is unpacked from Debian's packages into the cache."""

import os
import pwd
import shutil
import socket
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from moorage_sandbox.host import LOOPBACK, free_ports
from moorage_sandbox.installer import from_debian, install_once
from moorage_sandbox.programs import cache_dir
from tests.support.commands import eventually

# An apt pattern, since these libraries have other names in each release.
_LIBRARIES = '?and(?reverse-depends(?exact-name(pgbouncer)),?name("^libevent|^libc-?ares"))'


def _program():
    """Its path, and the environment that it needs."""
    if installed := shutil.which("pgbouncer"):
        return installed, {}
    assert shutil.which("apt-get"), "These tests need PgBouncer. Install it, so that it is on the PATH."
    prefix = cache_dir() / "pgbouncer-debian"
    install_once(prefix, lambda: from_debian(["pgbouncer", _LIBRARIES], prefix))
    libraries = {str(each.parent) for each in prefix.rglob("lib*.so.*")}
    return prefix / "bin/pgbouncer", {"LD_LIBRARY_PATH": ":".join(libraries)}


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex((LOOPBACK, port)) == 0


@contextmanager
def pgbouncer(url, folder, **settings):
    """Gives the URL of the same database by way of it. All that `settings` do not name has its default."""
    target, (port,), (program, environment) = urlsplit(url), free_ports(1), _program()
    own = {"listen_addr": LOOPBACK, "listen_port": port, "unix_socket_dir": "", "auth_file": "users"}
    lines = [
        "[databases]",
        f"{target.path[1:]} = host={target.hostname} port={target.port}",
        "[pgbouncer]",
        *(f"{key} = {value}" for key, value in (own | settings).items()),
    ]
    folder.chmod(0o755)
    for name, text in (("pgbouncer.ini", "\n".join(lines)), ("users", f'"{target.username}" "{target.password}"')):
        (folder / name).write_text(f"{text}\n")
        (folder / name).chmod(0o644)
    # It refuses to run as root.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    with subprocess.Popen([program, "--quiet", "pgbouncer.ini"], cwd=folder, env=environment, user=user) as process:
        try:
            eventually(lambda: process.poll() is not None or _listens(port))
            assert process.poll() is None
            yield url.replace(f":{target.port}/", f":{port}/")
        finally:
            process.kill()
