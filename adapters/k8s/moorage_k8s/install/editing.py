"""Changes objects for the commands that an administrator runs. Each change is safe to make again."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from copy import deepcopy
from http import HTTPStatus
from itertools import compress
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.client.api import Api, ApiError, connect
from moorage_k8s.client.metadata import Json, subject_of
from moorage_k8s.client.tasks import for_each
from moorage_k8s.core.label_names import FIELD_MANAGER

# It changes a copy of an object in place, and may be given a newer copy to do so again.
Edit = Callable[[Json], object]

# How long API servers are given to see a change of webhooks or policies, where no dry run can show it.
TAKE_EFFECT_S = 2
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


class Editor:
    """In a dry run it says what it would do, and neither changes anything nor waits."""

    def __init__(self, api: Api, dry_run: bool, tell: Callable[[str], object]) -> None:
        self.api, self.dry_run, self.tell = api, dry_run, tell

    def say(self, line: str) -> None:
        self.tell(f"{line} (dry run)" if self.dry_run else line)

    def say_of(self, items: list[Json], what: str) -> None:
        """One line for each kind."""
        for kind in dict.fromkeys(each["kind"] for each in items):
            alike = [each for each in items if each["kind"] == kind]
            self.say(f"{title_of_many(alike)}: {what}")

    async def pause(self, seconds: float) -> None:
        await asyncio.sleep(0 if self.dry_run else seconds)

    async def wait_until(self, done: Callable[[Api], Awaitable[bool]], otherwise: str) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while not (self.dry_run or await done(self.api)):
            if time.monotonic() > deadline:
                raise MoorageError(Reason.UNAVAILABLE, f"after {_PATIENCE_S} s, {otherwise}")
            await asyncio.sleep(0.2)

    async def edit(self, item: Json, edit: Edit, subresource: str = "", *, always: bool = False) -> bool:
        """Returns whether it changed anything. `item` then holds what is stored."""
        path, uid = path_of(item), item["metadata"]["uid"]
        while True:
            new = deepcopy(item)
            edit(new)
            if new == item and not always:
                return False
            try:
                if not self.dry_run:
                    new = await self.api.call("PUT", path + subresource, new, fieldManager=FIELD_MANAGER)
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
        listed = list(items)
        done = list(compress(listed, await for_each(listed, act, _AT_ONCE)))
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
        return self.dry_run or await self.api.delete(path_of(item), preconditions=preconditions)

    async def delete_if_there(self, path: str) -> None:
        if item := await self.api.find(path):
            await self.for_each([item], self.delete, "deleted")


@asynccontextmanager
async def administering(kubeconfig: Path | None, dry_run: bool, tell: Callable[[str], object]) -> AsyncIterator[Editor]:
    async with connect(kubeconfig) as api:
        try:
            yield Editor(api, dry_run, tell)
        except ApiError as error:
            message = f"{error}. Check that the cluster is up and that you administer it, then run this again."
            raise MoorageError(Reason.UNAVAILABLE, message, subject=api.host) from None


def _become(item: Json, new: Json) -> None:
    new["metadata"].pop("managedFields", None)
    item.clear()
    item.update(new)
