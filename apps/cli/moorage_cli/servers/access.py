"""`moorage access`: makes the certificates and tokens that secure a deployment."""

import csv
import io
import re
import secrets
import sys
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from moorage.manifests.parsing.fields import Field
from moorage.model.access import GROUP, Grant, Role
from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage_cli.common.moments import argument
from moorage_cli.common.terminal import plain
from moorage_cli.servers.install import Kubeconfig, check_cluster

app = typer.Typer(help="Make certificates, tokens and roles.", no_args_is_help=True)

ACCESS_FILE = "access.csv"
_SERVICES = ("admission", "placement", "ledger", "console", "hub", "member-a", "member-b")
# As compose.yaml, deploy/ and a forwarded port call them.
_HOSTS = (
    "localhost",
    "127.0.0.1",
    "::1",
    *_SERVICES,
    *(f"moorage-{each}" for each in _SERVICES),
    "*.moorage-system.svc",
)
_DAYS = 730
_HOST = re.compile(r"(\*\.)?[A-Za-z0-9][A-Za-z0-9.-]{0,252}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*")
# Nor can a spreadsheet take it for a formula.
_NAME = re.compile(r"\w[^\s,;]*")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A person or a client, or group:NAME.")]
Hosts = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Another name or IP that clients call.")]
File = Annotated[Path, typer.Option("--access", metavar="FILE", help="The access file to change.")]


def _new_token(grant: Grant) -> tuple[str, Grant]:
    from moorage.rpc.identities import digest_of

    token = secrets.token_hex(32)
    return token, Grant(grant.subject, grant.role, grant.groups, digest_of(token))


def _read(path: Path) -> tuple[Grant, ...]:
    from moorage.manifests.configuration.grants import read_grants
    from moorage.manifests.files import content_of

    return read_grants(content_of(path), str(path))


def _as_text(grants: list[Grant]) -> str:
    from moorage.manifests.configuration.grants import COLUMNS

    text = io.StringIO()
    rows = ((each.subject, each.role.name.lower(), " ".join(each.groups), each.token_sha256) for each in grants)
    csv.writer(text, lineterminator="\n").writerows((COLUMNS, *rows))
    return text.getvalue()


def _write(path: Path, grants: list[Grant]) -> None:
    """In place and in one write, since a container may have mounted this very file."""
    path.write_text(_as_text(grants), "utf-8")


def _checked_hosts(names: list[str] | None) -> list[str]:
    for name in names or ():
        require(_HOST.fullmatch(name), "--host", f'"{name}" is not a host name or an IP address. Leave any port out.')
    return names or []


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")], host: Hosts = None
) -> None:
    """Make a private CA, the services' certificate, an access file and an admin's token."""
    from moorage.rpc import tls
    from moorage.rpc.certificates import Certificate, write_private

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise MoorageError(Reason.INVALID_FIELD, "is in the way. Give a new or empty folder.", subject=str(folder))
    authority = Certificate("Moorage CA", hosts=(), days=_DAYS)
    own = Certificate(tls.SERVICE_NAME, issuer=authority, hosts=(*_HOSTS, *_checked_hosts(host)), days=_DAYS)
    token, admin = _new_token(Grant("admin", Role.ADMIN))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / tls.CA).write_text(authority.pem)
    (folder / tls.CERTIFICATE).write_text(own.pem)
    write_private(folder / tls.KEY, own.key_pem)
    write_private(folder / "admin.token", f"{token}\n")
    _write(folder / ACCESS_FILE, [admin])
    here = quote(str(folder.absolute()))
    print(plain(f"Start each service with: --tls {here} --access {here}/{ACCESS_FILE}"))
    print(plain(f"Then: export MOORAGE_CA={here}/{tls.CA} MOORAGE_TOKEN=$(cat {here}/admin.token)"))


@app.command("secrets")
def keep_secrets(
    kubeconfig: Kubeconfig = None,
    tls: Annotated[
        bool, typer.Option("--tls", help="A CA, and the services' certificate. Renews that when due.")
    ] = False,
    host: Hosts = None,
    admin: Annotated[
        bool, typer.Option("--admin", help="An access file, with tokens for an admin and metrics.")
    ] = False,
    postgres: Annotated[
        bool, typer.Option("--postgres", help="A password and a certificate for the trial Postgres.")
    ] = False,
) -> None:
    """Make those of the Helm chart's Secrets that are missing. The chart runs this."""
    check_cluster(kubeconfig)
    hosts = [*_HOSTS, *_checked_hosts(host)]
    import asyncio

    from moorage_k8s.install import secrets as cluster_secrets
    from moorage_k8s.install.editing import administering

    async def keep() -> None:
        async with administering(kubeconfig, False, print) as editor:
            if tls:
                await cluster_secrets.keep_certificate(editor, hosts)
            if admin:
                grants = {"token": Grant("admin", Role.ADMIN), "metrics-token": Grant("metrics", Role.VIEWER)}
                made = {key: _new_token(each) for key, each in grants.items()}
                access_file = {ACCESS_FILE: _as_text([each for _, each in made.values()])}
                await cluster_secrets.keep_access(editor, access_file, {key: token for key, (token, _) in made.items()})
            if postgres:
                await cluster_secrets.keep_postgres(editor)

    asyncio.run(keep())


@app.command()
def grant(
    name: Name,
    role: Annotated[str, typer.Argument(metavar="ROLE", help="viewer, member, manager, admin or service.")],
    access: File,
    group: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A group that the person is in.")] = None,
    no_token: Annotated[bool, typer.Option("--no-token", help="Kubernetes knows this person's token.")] = False,
) -> None:
    """Give a role in place of any earlier one. A person also gets a new token, which is printed once."""
    from moorage.manifests.configuration.grants import grant_from, role_from

    tokenless = no_token or name.startswith(GROUP)
    require(not (group and tokenless), "--group", "goes only with a token.")
    for text in (name, *(group or ())):
        require(
            _NAME.fullmatch(text), "NAME", f'"{text}" must start with a letter or digit, and have no comma or space.'
        )
    given = grant_from(Field({"name": name, "role": role_from(argument("ROLE", role)).name}))
    token, given = ("", given) if tokenless else _new_token(Grant(name, given.role, tuple(group or ())))
    _write(access, [*(each for each in _read(access) if each.subject != name), given])
    print(plain(f"{name} has the role {given.role.name.lower()}"), file=sys.stderr)
    if token:
        print(token)


@app.command()
def revoke(name: Name, access: File) -> None:
    """Take a role away, and the token with it."""
    grants = _read(access)
    left = [each for each in grants if each.subject != name]
    if len(left) == len(grants):
        raise MoorageError(Reason.NOT_FOUND, f'has no row for "{name}".', subject=str(access))
    require(left, "NAME", "has the last row. Grant somebody else a role first.")
    _write(access, left)
    print(plain(f"{name} has no role"))
