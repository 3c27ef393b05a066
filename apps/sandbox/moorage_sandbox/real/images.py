"""Builds local stand-ins for two public images, since the private network reaches no registry."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from moorage_sandbox.programs import program

# Debian's BusyBox, whatever its version. With no command it sleeps, so it also serves as every pod's pause container.
BUSYBOX = "docker.io/library/busybox:1.37"
# BusyBox, and the Python that runs this module with its standard library.
PYTHON = "docker.io/library/python:3.11-slim"

_UNUSED_LIBRARY_FOLDERS = re.compile(r"(site|dist)-packages|tests?|idlelib|tkinter|ensurepip|lib2to3|config-.*")
_UNUSED_LIBRARY_FILES = re.compile(r".*\.opt-\d\.pyc|_tkinter\..*|_test.*")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Image(NamedTuple):
    layers: list[bytes]
    command: list[str]


def stand_ins() -> dict[str, Image]:
    busybox = _busybox_layer()
    return {
        BUSYBOX: Image([busybox], ["sleep", str(2**31 - 1)]),
        PYTHON: Image([busybox, _python_layer()], ["python3"]),
    }


def write_archive(path: Path, images: dict[str, Image]) -> None:
    """In the format of `docker save`, which `ctr images import` reads."""
    files: dict[str, bytes] = {}
    manifest: list[dict[str, object]] = []
    for name, (layers, command) in images.items():
        digests = [hashlib.sha256(layer).hexdigest() for layer in layers]
        config = {
            "os": "linux",
            "architecture": _ARCHITECTURES.get(platform.machine(), platform.machine()),
            "config": {"Env": ["PATH=/usr/local/bin:/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]},
        }
        config_file = f"config-{len(manifest)}.json"
        files |= {config_file: json.dumps(config).encode(), **dict(zip(digests, layers, strict=True))}
        manifest.append({"RepoTags": [name], "Config": config_file, "Layers": digests})
    files["manifest.json"] = json.dumps(manifest).encode()
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def shared_libraries(binaries: Iterable[Path]) -> list[Path]:
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    return [Path(os.path.normpath(each)) for each in re.findall(r"(/.*) \(0x", needed)]


def at_their_paths(files: Iterable[Path]) -> dict[str, Path]:
    return {str(each).lstrip("/"): each for each in files}


def _busybox_layer() -> bytes:
    busybox = program("busybox")
    applets = subprocess.run([busybox, "--list"], capture_output=True, text=True, check=True).stdout.split()
    return layer_of({"bin/busybox": busybox}, {f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"})


def _python_layer() -> bytes:
    """Each file keeps its path, by which the interpreter finds its libraries."""
    interpreter = Path(sys.executable).resolve()
    standard_library = list(_standard_library())
    binaries = [interpreter, *(each for each in standard_library if each.suffix == ".so")]
    files = at_their_paths([interpreter, *standard_library, *shared_libraries(binaries)])
    links = {f"usr/local/bin/{name}": str(interpreter) for name in ("python", "python3")}
    return layer_of(files, {name: target for name, target in links.items() if name not in files})


def _standard_library() -> Iterator[Path]:
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [each for each in subfolders if not _UNUSED_LIBRARY_FOLDERS.fullmatch(each)]
        paths = (Path(folder, name) for name in names if not _UNUSED_LIBRARY_FILES.fullmatch(name))
        yield from filter(Path.exists, paths)


def layer_of(files: dict[str, Path], links: dict[str, str]) -> bytes:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", dereference=True) as layer:
        scratch = tarfile.TarInfo("tmp")
        scratch.type, scratch.mode = tarfile.DIRTYPE, 0o1777
        layer.addfile(scratch)
        for name, source in files.items():
            layer.add(source, name, filter=_owned_by_root)
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            layer.addfile(link)
    return content.getvalue()


def _owned_by_root(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = 0
    return entry
