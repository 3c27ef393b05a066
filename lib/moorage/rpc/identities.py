"""Maps a bearer token to its caller: by the access file, or else by a Kubernetes TokenReview."""

import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import lru_cache, partial
from hashlib import sha256
from pathlib import Path

from moorage.manifests.configuration.grants import read_grants
from moorage.manifests.files import content_of
from moorage.model.access import Caller, caller_for
from moorage.model.errors import MoorageError, Reason

log = logging.getLogger(__name__)

MAX_TOKEN = 8_192
_REREAD_S = 1
_REVIEW_KEPT_S, _MOST_REVIEWS = 30, 10_000

# A name and its groups.
Person = tuple[str, tuple[str, ...]]
Review = Callable[[str], Awaitable[Person | None]]


def digest_of(token: str) -> str:
    return sha256(token.encode()).hexdigest()


class Identities:
    def __init__(self, path: Path) -> None:
        self.review: Review | None = None
        self._path, self._content, self._read_at = path, b"", time.monotonic()
        self._reviewed: OrderedDict[str, tuple[float, Person | None]] = OrderedDict()
        self._last_error = ""
        self._load(content_of(path))

    def _load(self, content: bytes) -> None:
        grants = read_grants(content, str(self._path))
        self._content = content
        self._token_owners = {each.token_sha256: (each.subject, each.groups) for each in grants if each.token_sha256}
        self._grants = grants
        self._caller_for = lru_cache(_MOST_REVIEWS)(partial(caller_for, grants=grants))

    def _refresh(self) -> None:
        if time.monotonic() < self._read_at + _REREAD_S:
            return
        self._read_at, error_text = time.monotonic(), ""
        try:
            if (content := content_of(self._path)) != self._content:
                self._load(content)
                log.info("the access file has changed, and has %d rows", len(self._grants))
        except MoorageError as error:
            if (error_text := str(error)) != self._last_error:
                log.error("the access file cannot be used, so its last good content stays in force: %s", error_text)
        self._last_error = error_text

    async def _reviewed_as(self, token: str, digest: str) -> Person | None:
        if self.review is None:
            return None
        if digest not in self._reviewed or self._reviewed[digest][0] + _REVIEW_KEPT_S < time.monotonic():
            self._reviewed[digest] = time.monotonic(), await self.review(token)
            self._reviewed.move_to_end(digest)
            if len(self._reviewed) > _MOST_REVIEWS:
                self._reviewed.popitem(last=False)
        return self._reviewed[digest][1]

    async def caller(self, authorization: str) -> Caller:
        """From the value of an Authorization header. No error quotes it."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise MoorageError(Reason.UNAUTHENTICATED, "this server needs a bearer token. Set MOORAGE_TOKEN to yours.")
        self._refresh()
        digest = digest_of(token) if len(token) <= MAX_TOKEN and token.isascii() else ""
        person = digest and (self._token_owners.get(digest) or await self._reviewed_as(token, digest))
        if not person:
            message = "the token is not known here, or has expired. Ask for a new one."
            raise MoorageError(Reason.UNAUTHENTICATED, message)
        if caller := self._caller_for(*person):
            return caller
        raise MoorageError(Reason.FORBIDDEN, f'"{person[0]}" has no role here. Ask an admin for one.')
