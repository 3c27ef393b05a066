"""Installs one package of conda-forge or Debian into a prefix. `programs` runs this as a process."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from filelock import FileLock

INSTALLED_MARK = ".installed"


def install_once(prefix: Path, fill: Callable[[], object]) -> None:
    """Conda packages have their prefix written into them, so a mark, not a rename, says that one is whole."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(prefix.parent / f"{prefix.name}.lock"):
        if (prefix / INSTALLED_MARK).exists():
            return
        if prefix.exists():
            shutil.rmtree(prefix)
        fill()
        (prefix / INSTALLED_MARK).touch()


async def _from_conda_forge(package: str, prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        [package.replace("=", "==")],
        gateway=rattler.Gateway(cache_dir=prefix.parent / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)


def from_debian(packages: Sequence[str], prefix: Path) -> None:
    """The packages are only unpacked, so no service starts and the machine's package lists stay as they are."""
    lists = prefix.parent / "apt-lists"
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    (prefix / "bin").mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=prefix) as scratch, FileLock(lists.with_suffix(".lock")):
        apt = ["apt-get", "-qq", f"-oDir::State::Lists={lists}", f"-oDir::Cache={scratch}"]
        if subprocess.run([*apt, "download", *packages], cwd=scratch, capture_output=True).returncode:
            # The lists are absent or stale. An update also fails for a source that has nothing to do with the package.
            subprocess.run([*apt, "update"], stdout=subprocess.DEVNULL)
            subprocess.run([*apt, "download", *packages], cwd=scratch, check=True)
        for archive in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "--extract", archive, prefix / "unpacked"], check=True)
    for folder in ("bin", "sbin", "usr/bin", "usr/sbin"):
        for executable in (prefix / "unpacked" / folder).glob("*"):
            if not executable.is_symlink():
                executable.rename(prefix / "bin" / executable.name)


if __name__ == "__main__":
    source, package, prefix = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    try:
        if source == "Debian":
            install_once(prefix, lambda: from_debian([package], prefix))
        else:
            install_once(prefix, lambda: asyncio.run(_from_conda_forge(package, prefix)))
    except Exception as error:  # rattler's errors share no base class.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    # rattler's native threads may still call into Python while the interpreter shuts down.
    os._exit(0)
