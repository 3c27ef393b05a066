"""Builds Moorage's image from its Dockerfile, and a stand-in for Postgres's, with no registry."""

import ensurepip
import os
import resource
import subprocess
import sys
from pathlib import Path

import grpc

from moorage_sandbox.programs import program
from moorage_sandbox.real import images
from tests.support.commands import ROOT

MOORAGE_IMAGE = "localhost/moorage:built"
# The parts of glibc that wheels link against, though Python itself may not.
_GLIBC = ("libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2")


def _system_libraries():
    """The public base has these too."""
    found = images.shared_libraries(Path(grpc.__file__).parent.rglob("*.so"))
    [libc] = [each for each in found if each.name == "libc.so.6"]
    return [*found, *(libc.with_name(name) for name in _GLIBC)]


def _write_base(archive):
    """The nodes' own stand-in for python:3.11-slim, with what `python -m venv` and compiled wheels need."""
    python = images.stand_ins()[images.PYTHON]
    # Debian's Python keeps pip's wheel apart from ensurepip.
    pip = [Path(ensurepip.__file__).parent, *Path("/usr/share/python-wheels").glob("*.whl")]
    more = images.layer_of(images.at_their_paths([*pip, *_system_libraries()]), {})
    images.write_archive(archive, {images.PYTHON: python._replace(layers=[*python.layers, more])})


def _run(*command, env=None):
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout


def _buildah(folder, *args):
    config = folder / "containers.conf"
    # It looks for netavark even when it sets up no network.
    config.write_text(f'[engine]\nhelper_binaries_dir = ["{program("netavark").parent}"]\n')
    storage = f"--root={folder / 'store'}", f"--runroot={folder / 'run'}", "--storage-driver=vfs"
    _run(program("buildah"), *storage, *args, env=os.environ | {"CONTAINERS_CONF": str(config)})


def build_moorage(folder):
    """Returns the image's archive. In the build, pip reads a folder of wheels and needs no network."""
    wheels, base, archive = folder / "wheels", folder / "base.tar", folder / "moorage.tar"
    locked = f"--constraint={ROOT / 'requirements.lock'}"
    _run(sys.executable, "-m", "pip", "download", "--no-build-isolation", f"--dest={wheels}", locked, ROOT, "hatchling")
    _write_base(base)
    policy = f"--signature-policy={program('buildah').parents[1] / 'etc/containers/policy.json'}"
    pip_config = folder / "pip.conf"
    pip_config.write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    mounts = f"--volume={wheels}:/wheels:ro", f"--volume={pip_config}:/etc/pip.conf:ro"
    # By default it raises these two, which not every machine allows.
    kept = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    limits = [f"--ulimit={name}={':'.join(map(str, resource.getrlimit(each)))}" for name, each in kept.items()]
    _buildah(folder, "pull", policy, f"docker-archive:{base}")
    options = "--isolation=chroot", "--pull=never", *mounts, *limits
    _buildah(folder, "build", policy, *options, f"--tag={MOORAGE_IMAGE}", ROOT)
    _buildah(folder, "push", policy, MOORAGE_IMAGE, f"docker-archive:{archive}:{MOORAGE_IMAGE}")
    _buildah(folder, "rmi", "--all", "--force")
    return archive


def build_postgres(folder):
    """conda-forge's Postgres under the public image's name, with that image's user."""
    prefix, archive, users = program("postgres").parents[1], folder / "postgres.tar", folder / "passwd"
    users.write_text("postgres:x:999:999::/tmp:/bin/sh\n")
    programs = [program(name) for name in ("postgres", "initdb", "pg_isready")]
    modules = list((prefix / "lib").glob("*.so"))
    own = [each for each in modules if not each.name.startswith("lib")]
    needed = [*programs, *own, *images.shared_libraries([*programs, *own]), prefix / "share"]
    files = images.at_their_paths(needed) | {"etc/passwd": users}
    layer = images.layer_of(files, {f"usr/local/bin/{each.name}": str(each) for each in programs})
    busybox = images.stand_ins()[images.BUSYBOX]
    images.write_archive(
        archive, {"docker.io/library/postgres:17": images.Image([*busybox.layers, layer], ["postgres"])}
    )
    return archive
