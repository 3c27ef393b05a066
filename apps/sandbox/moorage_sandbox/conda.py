"""Installs one conda-forge package into a prefix. `programs` runs this as a process."""

import asyncio
import os
import sys
from pathlib import Path

import rattler

from moorage_sandbox.programs import install_once


async def _download_and_link(package: str, prefix: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [package.replace("=", "==")],
        gateway=rattler.Gateway(cache_dir=prefix.parent / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=prefix.parent / "packages", show_progress=False)


def install(package: str, prefix: Path) -> None:
    install_once(prefix, lambda: asyncio.run(_download_and_link(package, prefix)))


if __name__ == "__main__":
    try:
        install(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:  # rattler's errors share no base class.
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    # rattler's native threads may still call into Python while the interpreter shuts down.
    os._exit(0)
