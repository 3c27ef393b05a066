"""Reads the kinds that a cluster's admins have declared."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import msgspec

from moorage.manifests.kinds.registry import Declarations, built_in, with_declared
from moorage.manifests.parsing.fields import Field
from moorage.model.errors import MoorageError
from moorage_k8s.cache.definitions import DECLARED_KINDS
from moorage_k8s.client.api import Api
from moorage_k8s.client.informer import Freshness, Informer, Store
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.client.tasks import run_until
from moorage_k8s.core import label_names
from moorage_k8s.kinds import use_declarations


def read_declarations(items: Iterable[Json]) -> tuple[Declarations, dict[str, MoorageError]]:
    """With the built-in ones. Also returns, by name, why the other Integrations cannot be used."""
    known, errors = built_in(), {}
    for item in sorted(items, key=lambda each: (each["metadata"]["creationTimestamp"], each["metadata"]["name"])):
        try:
            known = with_declared(known, Field(item))
        except MoorageError as error:
            errors[item["metadata"]["name"]] = error
    return known, errors


def as_installed(items: Iterable[Json]) -> list[Json]:
    """The Integrations as they were when `install` made their policies. An edit counts only from the next install."""
    found = ((item, annotations_of(item).get(label_names.INSTALLED)) for item in items)
    return [item | {"spec": msgspec.json.decode(spec)} for item, spec in found if spec]


async def use_installed_kinds(api: Api) -> None:
    use_declarations(read_declarations(as_installed(await api.items(DECLARED_KINDS)))[0])


class _Integrations(Store):
    def __init__(self) -> None:
        self._by_uid: dict[str, Json] = {}
        self.declarations = built_in()
        self.changed = asyncio.Event()

    def stored(self) -> Iterable[str]:
        return self._by_uid

    def put(self, item: Json) -> None:
        self._by_uid[self.key(item)] = item
        self._read()

    def drop(self, key: str) -> None:
        self._by_uid.pop(key, None)
        self._read()

    def _read(self) -> None:
        declarations, _ = read_declarations(as_installed(self._by_uid.values()))
        if declarations != self.declarations:
            self.declarations = declarations
            self.changed.set()


async def run_with_declared_kinds(api: Api, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Starts the work anew whenever the kinds change, since every pod may then be read in another way."""
    integrations, freshness = _Integrations(), Freshness()

    async def run() -> None:
        while True:
            await freshness.fresh.wait()
            integrations.changed.clear()
            use_declarations(integrations.declarations)
            await run_until(work(), integrations.changed.wait())

    await run_until(run(), Informer(api, DECLARED_KINDS, integrations, freshness).run())
