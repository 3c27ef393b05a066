"""Who makes a call, and how much they may do."""

from collections.abc import Iterable
from enum import IntEnum

from moorage.model.value import Value

GROUP = "group:"


class Role(IntEnum):
    """Each may do all that those before it may."""

    VIEWER = 1
    MEMBER = 2
    MANAGER = 3
    ADMIN = 4
    SERVICE = 5


class Caller(Value, frozen=True):
    name: str
    role: Role
    groups: tuple[str, ...] = ()

    def is_among(self, subjects: Iterable[str]) -> bool:
        return any(
            each.removeprefix(GROUP) in self.groups if each.startswith(GROUP) else each == self.name
            for each in subjects
        )


class Grant(Value, frozen=True):
    """Gives a role to a name or a group, and may let a token stand for the name."""

    subject: str
    role: Role
    groups: tuple[str, ...] = ()
    token_sha256: str = ""


def caller_for(name: str, groups: tuple[str, ...], grants: Iterable[Grant]) -> Caller | None:
    """With the highest role that the name or any of its groups has."""
    known = Caller(name, Role.VIEWER, groups)
    role = max((each.role for each in grants if known.is_among([each.subject])), default=None)
    return Caller(name, role, groups) if role else None
