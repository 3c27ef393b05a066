"""What a page is drawn from: who asks for what, and clients that call the API as that person."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlencode

from moorage.client import Client
from moorage.model.access import Caller


@dataclass(frozen=True, slots=True)
class Visit:
    admission: Client
    ledger: Client
    # With no name where the server has no access file.
    caller: Caller
    # Those of the query, or of a form that was sent.
    fields: Sequence[tuple[str, str]]
    now_ms: int

    def all(self, name: str) -> list[str]:
        return [value for key, value in self.fields if key == name]

    def get(self, name: str) -> str:
        return next(iter(self.all(name)), "")


class Page(NamedTuple):
    template: str
    values: dict[str, Any]
    status: int = 200


class Redirect(NamedTuple):
    to: str


def link(page: str, /, **fields: str | Sequence[str]) -> str:
    """Relative, so that a proxy may put the console under any path."""
    query = urlencode({key: value for key, value in fields.items() if value}, doseq=True)
    return f"./{page}?{query}" if query else f"./{page}"
