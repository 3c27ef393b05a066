"""The flags that name a hub's members."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import typer

from moorage.model.validation import at_most, require
from moorage.rpc.addresses import replicas

MAX_MEMBERS = 256
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?")

Members = Annotated[
    list[str] | None,
    typer.Option(
        "--member", metavar="NAME=HOST:PORT", help="A cluster's admission: with TLS, its peer port. Repeatable."
    ),
]
MemberKubeconfigs = Annotated[
    list[str] | None,
    typer.Option("--member-kubeconfig", metavar="NAME=FILE", help="Lets Jobs be copied to that member. Repeatable."),
]


def _by_name(texts: Iterable[str], flag: str, form: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in texts:
        name, mark, value = (each.strip() for each in text.partition("="))
        name = name.lower()
        require(mark and value, flag, f'write "{text}" as {form}.')
        require(_NAME.fullmatch(name), flag, f'"{name}" is no name for a member. Use letters, digits and hyphens.')
        require(name not in found, flag, f'"{name}" is given twice. Give each member a name of its own.')
        found[name] = value
    at_most(len(found), MAX_MEMBERS, flag, "members")
    return found


def addresses_of(texts: Iterable[str] | None) -> dict[str, str]:
    members, owners = _by_name(texts or (), "--member", "NAME=HOST:PORT"), dict[tuple[str, int], str]()
    for name, addresses in members.items():
        for replica in replicas(addresses, "--member"):
            owner = owners.setdefault(replica, name)
            require(owner == name, "--member", f'"{owner}" and "{name}" have the same address. Keep one.')
    return members


def kubeconfigs_of(texts: Iterable[str] | None, members: Collection[str] | None = None) -> dict[str, Path]:
    flag = "--member-kubeconfig"
    files = {name: Path(text).expanduser() for name, text in _by_name(texts or (), flag, "NAME=FILE").items()}
    for name, path in files.items():
        require(members is None or name in members, flag, f'"{name}" is no member. Give its --member too.')
        require(path.is_file(), flag, f"{path} is not a file. Give the path of a kubeconfig.")
    return files
