"""Says what this machine lacks for real nodes, before anything is downloaded or started."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage_sandbox.programs import cache_dir
from moorage_sandbox.real.layout import PRIVATE_FOLDERS

_TOOLS = {"unshare": "util-linux", "mount": "mount", "ldd": "libc-bin", "apt-get": "apt", "dpkg": "dpkg"}
# The first that can make a tree of mounts read-only. Since 5.11, a user namespace can mount an overlay.
_OLDEST_KERNEL = (5, 12)


def check_machine(directory: Path) -> None:
    if missing := list(_missing(directory)):
        raise MoorageError(Reason.UNAVAILABLE, f"Real nodes cannot run here. They need {'; '.join(missing)}.")


def _missing(directory: Path) -> Iterator[str]:
    system = os.uname()
    if system.sysname != "Linux" or tuple(map(int, re.findall(r"\d+", system.release)[:2])) < _OLDEST_KERNEL:
        yield f"Linux {'.'.join(map(str, _OLDEST_KERNEL))} or later, not {system.sysname} {system.release}"
        return
    if os.geteuid() != 0:
        yield "root, to give containers a range of user ids"
    elif shutil.which("unshare") and (refusal := _refusal_of_namespaces()):
        yield f"the right to make namespaces and mount file systems in them ({refusal})"
    for tool, package in _TOOLS.items():
        if not shutil.which(tool):
            yield f"{tool} on the PATH, from Debian's or Ubuntu's package {package}"
    for path in (directory, cache_dir(), Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent):
        for hidden in PRIVATE_FOLDERS:
            if path.resolve().is_relative_to(hidden):
                yield f"{path} to be outside {hidden}, which they replace with their own"


def _refusal_of_namespaces() -> str:
    namespaces = ["--map-root-user", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--mount-proc"]
    done = subprocess.run(["unshare", *namespaces, "/bin/sh", "-c", ":"], capture_output=True, text=True)
    return (done.stderr.strip() or f"exit status {done.returncode}") if done.returncode else ""
