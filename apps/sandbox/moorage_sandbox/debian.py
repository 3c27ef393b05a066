"""Unpacks the executables of one Debian package into a prefix. `programs` runs this as a process.

The package is not installed, so no service starts and the machine's package lists stay as they are.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from moorage_sandbox.programs import install_once


def _download(package: str, scratch: Path, lists: Path) -> Path:
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    apt = ["apt-get", "-qq", f"-oDir::State::Lists={lists}", f"-oDir::Cache={scratch}"]
    with FileLock(lists.with_suffix(".lock")):
        if subprocess.run([*apt, "download", package], cwd=scratch, capture_output=True).returncode:
            # The lists are absent or stale. An update also fails for a source that has nothing to do with the package.
            subprocess.run([*apt, "update"], stdout=subprocess.DEVNULL)
            subprocess.run([*apt, "download", package], cwd=scratch, check=True)
    [archive] = scratch.glob("*.deb")
    return archive


def _unpack(package: str, prefix: Path) -> None:
    (prefix / "bin").mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=prefix) as scratch:
        unpacked = Path(scratch, "unpacked")
        archive = _download(package, Path(scratch), prefix.parent / "apt-lists")
        subprocess.run(["dpkg", "--extract", archive, unpacked], check=True)
        for folder in ("bin", "sbin", "usr/bin", "usr/sbin"):
            for executable in (unpacked / folder).glob("*"):
                if not executable.is_symlink():
                    executable.rename(prefix / "bin" / executable.name)


def install(package: str, prefix: Path) -> None:
    install_once(prefix, lambda: _unpack(package, prefix))


if __name__ == "__main__":
    try:
        install(sys.argv[1], Path(sys.argv[2]))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
