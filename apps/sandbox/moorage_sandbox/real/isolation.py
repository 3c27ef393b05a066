"""Makes the private namespaces, and keeps what runs in them from changing the machine.

Root in the user namespace is the machine's root, so it may write root's files, the cgroups and most sysctls.
Read-only mounts are what stops a kubelet from doing so. They guard against its habits, not against hostile code.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from moorage_sandbox.real.layout import PRIVATE_FOLDERS

# With only root mapped, runc cannot mount /dev/pts.
_ID_MAP = "0 0 65536"
_UNSHARE = ["unshare", "--mount", "--net", "--uts", "--ipc", "--cgroup", "--pid", "--fork", "--mount-proc"]
_SYS_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1


def as_first_process(module: str, *args: str) -> list[str]:
    """A command that runs the module in new namespaces. When it ends, the kernel kills all that it has started."""
    return [*_UNSHARE, "--kill-child", sys.executable, "-P", "-m", module, *args]


def start_in_user_namespace(command: list[str], **options: Any) -> subprocess.Popen[str]:
    """The process has pipes for its input and output. Only a process outside the namespace can map a range of ids."""
    wait_for_ids = 'echo; read mapped && exec "$@"'
    process = subprocess.Popen(
        ["unshare", "--user", "/bin/sh", "-c", wait_for_ids, "sh", *command],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
    assert process.stdin and process.stdout
    if process.stdout.readline():
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{process.pid}/{name}").write_text(_ID_MAP)
        print(file=process.stdin, flush=True)
    return process


def require_first_process() -> None:
    """The mounts below, and a kubelet, would harm the machine if a person ran their module by hand."""
    if os.getpid() != 1 or Path("/proc/self/uid_map").read_text().split() != _ID_MAP.split():
        sys.exit("This runs only in the namespaces that RealCluster makes.")


def make_machine_read_only(but: Path) -> None:
    mount("--bind", but, but)
    _set_read_only(Path("/"), True)
    for writable in (but, Path("/proc")):
        _set_read_only(writable, False)


def protect_sysctls() -> None:
    """Only those under `net` belong to the namespace. A kubelet would set `vm.overcommit_memory` and `kernel.panic`."""
    for group in Path("/proc/sys").iterdir():
        if group.name != "net":
            mount("--rbind", group, group)
            _set_read_only(group, True)


def mount_private_folders() -> None:
    for folder in PRIVATE_FOLDERS:
        mount_in_memory(folder)


def mount_in_memory(folder: Path) -> None:
    """What is written there goes with the namespace, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    mount("--types=tmpfs", "--options=mode=755", "tmpfs", folder)


def mount(*args: str | Path) -> None:
    subprocess.run(["mount", "--no-mtab", *args], check=True)


def _set_read_only(top: Path, read_only: bool) -> None:
    """For every mount under `top`. The `mount` command can do that only from util-linux 2.39."""
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    attributes = (ctypes.c_uint64 * 4)(to_set, to_clear, 0, 0)
    size = ctypes.c_size_t(ctypes.sizeof(attributes))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.syscall(_SYS_MOUNT_SETATTR, _AT_FDCWD, bytes(top), _AT_RECURSIVE, attributes, size):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(top))
