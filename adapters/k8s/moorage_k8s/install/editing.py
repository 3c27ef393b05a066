"""Changes objects for the commands that an administrator runs. Each change is safe to make again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from copy import deepcopy
from http import HTTPStatus

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.client.api import Api, ApiError
from moorage_k8s.client.metadata import Json, subject_of
from moorage_k8s.core.label_names import FIELD_MANAGER

# It changes a copy of an object in place, and may be given a newer copy to do so again.
Edit = Callable[[Json], object]

_PATIENCE_S = 60
_AT_ONCE = 32


def path_of(item: Json) -> str:
    meta, kind = item["metadata"], item["kind"].lower()
    plural = f"{kind[:-1]}ies" if kind.endswith("y") else f"{kind}es" if kind.endswith("ss") else kind.rstrip("s") + "s"
    root = f"/apis/{item['apiVersion']}" if "/" in item["apiVersion"] else "/api/v1"
    return f"{root}{f'/namespaces/{space}' if (space := meta.get('namespace')) else ''}/{plural}/{meta['name']}"


def title(item: Json) -> str:
    return subject_of(item | {"metadata": {"uid": ""} | item["metadata"]}).title


def title_of_many(items: list[Json]) -> str:
    first, *others = items
    return title(first) + (f" and {len(others):,} more" if others else "")


async def wait_until(done: Callable[[], Awaitable[bool]], otherwise: str) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    while not await done():
        if time.monotonic() > deadline:
            raise MoorageError(Reason.UNAVAILABLE, f"after {_PATIENCE_S} s, {otherwise}")
        await asyncio.sleep(0.2)


class Editor:
    """In a dry run it says what it would do, and sends nothing."""

    def __init__(self, api: Api, dry_run: bool, tell: Callable[[str], object]) -> None:
        self.api, self.dry_run, self.tell = api, dry_run, tell

    def say(self, line: str) -> None:
        self.tell(f"{line} (dry run)" if self.dry_run else line)

    def say_of(self, items: list[Json], what: str) -> None:
        """One line for each kind."""
        for kind in dict.fromkeys(each["kind"] for each in items):
            alike = [each for each in items if each["kind"] == kind]
            self.say(f"{title_of_many(alike)}: {what}")

    async def edit(self, item: Json, edit: Edit, subresource: str = "", *, always: bool = False) -> bool:
        """Returns whether it changed anything. `item` then holds what is stored. `subresource` is a subresource."""
        path, uid = path_of(item), item["metadata"]["uid"]
        while True:
            new = deepcopy(item)
            edit(new)
            if new == item and not always:
                return False
            try:
                if not self.dry_run:
                    new = await self.api.call("PUT", path + subresource, new, query={"fieldManager": FIELD_MANAGER})
                _become(item, new)
                return True
            except ApiError as error:
                if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise ApiError(error.status, f"{title(item)}: {error}") from None
            if not (current := await self.api.find(path)) or current["metadata"]["uid"] != uid:
                return False
            _become(item, current)

    async def edit_all(
        self, items: Iterable[Json], edit: Edit, what: str, subresource: str = "", *, always: bool = False
    ) -> list[Json]:
        return await self.for_each(items, lambda item: self.edit(item, edit, subresource, always=always), what)

    async def for_each(self, items: Iterable[Json], act: Callable[[Json], Awaitable[bool]], what: str) -> list[Json]:
        """Returns those of which `act` was true, and says `what` of them."""
        listed, done = list(items), []
        for start in range(0, len(listed), _AT_ONCE):
            batch = listed[start : start + _AT_ONCE]
            for item, result in zip(batch, await asyncio.gather(*map(act, batch), return_exceptions=True), strict=True):
                if isinstance(result, BaseException):
                    raise result
                done += [item] * result
        self.say_of(done if what else [], what)
        return done

    async def create(self, item: Json) -> bool:
        """False if it is there already."""
        if self.dry_run:
            return not await self.api.find(path_of(item))
        try:
            _become(item, await self.api.post(path_of(item).rpartition("/")[0], item))
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                raise ApiError(error.status, f"{title(item)}: {error}") from None
            return False
        return True

    async def delete(self, item: Json, *conditions: str) -> bool:
        """Only if its uid, and any other of these fields of its metadata, are as they were read."""
        preconditions = {each: item["metadata"][each] for each in ("uid", *conditions)}
        try:
            if not self.dry_run:
                await self.api.call("DELETE", path_of(item), {"preconditions": preconditions})
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            return False
        return True


def _become(item: Json, new: Json) -> None:
    new["metadata"].pop("managedFields", None)
    item.clear()
    item.update(new)
