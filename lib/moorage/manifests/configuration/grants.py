"""Reads the access file: who has which role, and the hashes of their tokens."""

import re

from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.tables import read_table
from moorage.model.access import GROUP, Grant, Role
from moorage.model.errors import MoorageError
from moorage.model.validation import MAX_TEXT

COLUMNS = ("name", "role", "groups", "token_sha256")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"(?= is )')


def role_from(field: Field) -> Role:
    role = Role.__members__.get(field.required().text().upper())
    if role is None:
        raise field.error(f"is not a role. Use one of {', '.join(each.name.lower() for each in Role)}.")
    return role


def grant_from(row: Field) -> Grant:
    subject, digest = row["name"].required().text(), row["token_sha256"].text().lower()
    if len(subject) > MAX_TEXT or not subject.isprintable():
        raise row["name"].error(f"has a control character, or more than {MAX_TEXT:,} characters.")
    if digest and not _SHA256.fullmatch(digest):
        raise row["token_sha256"].error("is not 64 hex digits. Give the token's SHA-256, and never the token.")
    if digest and subject.startswith(GROUP):
        raise row["token_sha256"].error("cannot stand for a group. Give each person a row, and list their groups.")
    groups = tuple(each.removeprefix(GROUP) for each in re.split(r"[\s,;]+", row["groups"].text()) if each)
    if groups and not digest:
        raise row["groups"].error("go only with a token. Kubernetes says which groups its own users are in.")
    return Grant(subject, role_from(row["role"]), groups, digest)


def read_grants(data: bytes, file: str) -> tuple[Grant, ...]:
    """No error quotes a cell, since someone may have pasted a token there."""
    grants, hashes = [], set()
    try:
        for row in read_table(data, file, COLUMNS[:2], COLUMNS[2:]):
            if not row.value.keys() <= set(COLUMNS):
                raise row.error(f"has a value in an unknown column. The columns are {','.join(COLUMNS)}.")
            grants.append(grant_from(row))
            if grants[-1].token_sha256 in hashes:
                raise row["token_sha256"].error("is in an earlier row too. Give each row a token of its own.")
            hashes |= {grants[-1].token_sha256} - {""}
    except MoorageError as error:
        raise MoorageError(
            error.reason, _QUOTED.sub("a value", error.message), field=error.field, subject=error.subject
        ) from None
    return tuple(grants)
