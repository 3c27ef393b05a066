"""Finds the programs that the sandbox runs, installing conda-forge's or Debian's builds on first use."""

import os
import subprocess
import sys
from pathlib import Path

import platformdirs

from moorage.model.errors import MoorageError, Reason
from moorage_sandbox.installer import INSTALLED_MARK

_PACKAGES = {
    "postgresql=17.10": (
        "postgres",
        "initdb",
        "createdb",
        "dropdb",
        "pg_ctl",
        "pg_dump",
        "pg_isready",
        "pg_restore",
        "psql",
    ),
    "etcd=3.4.16": ("etcd",),
    "kubernetes-server=1.34.3": ("kube-apiserver", "kube-controller-manager", "kube-scheduler"),
    "kubernetes-client=1.34.3": ("kubectl",),
    "kustomize=5.8.1": ("kustomize",),
    "kubernetes-helm=4.2.0": ("helm",),
    "buildah=1.43.0": ("buildah",),
    "netavark=1.17.2": ("netavark",),
    "prometheus=2.34.0": ("prometheus",),
    "buf=1.66.0": ("buf",),
    "grpcurl=1.9.3": ("grpcurl",),
    "docker-compose=5.5.1": ("docker-compose",),
    "kubernetes-node=1.34.3": ("kubelet",),
    "cni-plugins=1.3.0": ("bridge",),
    "coredns=1.8.4": ("coredns",),
}
# What conda-forge lacks, and the runc that goes with it. Their versions are those of the machine's release.
_DEBIAN_PACKAGES = {"containerd": ("containerd", "ctr"), "runc": ("runc",), "busybox-static": ("busybox",)}
_PACKAGE_OF = {name: package for package, names in (_PACKAGES | _DEBIAN_PACKAGES).items() for name in names}
_NOT_IN_BIN = {"bridge": "lib/cni", "netavark": "lib/podman"}
_INSTALL_TIMEOUT_S = 1800


def cache_dir() -> Path:
    if chosen := os.environ.get("MOORAGE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    # Root runs Postgres under another account, which cannot enter root's home.
    if os.geteuid() == 0:
        return platformdirs.site_cache_path("moorage")
    return platformdirs.user_cache_path("moorage")


def program(name: str) -> Path:
    """The path of an executable. Only the package that holds it is installed."""
    if name not in _PACKAGE_OF:
        known = ", ".join(sorted(_PACKAGE_OF))
        raise MoorageError(Reason.NOT_FOUND, f"The sandbox has no program {name!r}. It has {known}.")
    package = _PACKAGE_OF[name]
    prefix = cache_dir() / package.replace("=", "-")
    if not (prefix / INSTALLED_MARK).exists():
        _install(package, prefix)
    return prefix / _NOT_IN_BIN.get(name, "bin") / name


def _install(package: str, prefix: Path) -> None:
    source = "Debian" if package in _DEBIAN_PACKAGES else "conda-forge"
    # In its own process the installer has its own event loop and umask, whatever the caller's are.
    command = [sys.executable, "-P", "-m", "moorage_sandbox.installer", source, package, str(prefix)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, umask=0o022, timeout=_INSTALL_TIMEOUT_S)
        cause = " ".join(done.stderr.split()).rstrip(".") or f"exit status {done.returncode}"
    except subprocess.TimeoutExpired:
        cause = f"not done after {_INSTALL_TIMEOUT_S} s"
    if not (prefix / INSTALLED_MARK).exists():
        raise MoorageError(
            Reason.UNAVAILABLE,
            f"Cannot install {package} from {source} into {prefix.parent}: {cause}. "
            "Check the network, or set MOORAGE_CACHE_DIR to a directory that you can write to.",
        )


if __name__ == "__main__":
    try:
        print(program(sys.argv[1]))
    except MoorageError as error:
        sys.exit(str(error))
