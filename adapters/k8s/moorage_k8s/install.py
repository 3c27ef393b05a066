"""Puts into a cluster what Moorage needs there, and takes it out again."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage_k8s import definitions, marks
from moorage_k8s.api import APPLY_PATCH, Api, ApiError, Resource, connect
from moorage_k8s.fields import Json, conditions_of
from moorage_k8s.policies import policies
from moorage_k8s.policies.policy import GROUP, MADE_BY, MUTATING, VALIDATING
from moorage_k8s.probes import policies_in_force, refuses_unqueued

_DEFINITIONS = Resource("apiextensions.k8s.io", ("v1",), "customresourcedefinitions")
_POLICY_VERSIONS = ("v1", "v1beta1", "v1alpha1")
# Bindings first, which is the order to remove them in.
_PLURALS = {
    f"{MUTATING}Binding": "mutatingadmissionpolicybindings",
    MUTATING: "mutatingadmissionpolicies",
    f"{VALIDATING}Binding": "validatingadmissionpolicybindings",
    VALIDATING: "validatingadmissionpolicies",
}
_TAKE_EFFECT_S = 60
_NO_POLICIES = (
    "This cluster does not serve MutatingAdmissionPolicy, so no policy was installed. On each queued Job, set "
    f"spec.suspend: true and spec.template.spec.schedulerName: {marks.SCHEDULER} yourself. Nothing keeps "
    "a pod with no queue from taking GPUs."
)


async def install(kubeconfig: Path | None, dry_run: bool = False, *, refuse_unqueued: bool = False) -> list[str]:
    """Returns lines to print, once all of it is in force."""
    async with _cluster(kubeconfig) as api:
        lines = [await _define(api, resource, dry_run) for resource in definitions.RESOURCES]
        version = await _policy_version(api)
        if version:
            items = policies(version, await _local_queue_version(api), refuse_unqueued=refuse_unqueued)
            lines += [await _apply(api, item, dry_run) for item in items]
            lines += await _remove_policies(api, version, dry_run, but=items)
        else:
            lines.append(_NO_POLICIES)
        if not dry_run:
            await _wait(lambda: _established(api), "the CustomResourceDefinitions are not served")
        if version and not dry_run:
            await _wait(lambda: _in_force(api, refuse_unqueued), "the admission policies are not in force")
        return lines


async def uninstall(kubeconfig: Path | None, dry_run: bool = False) -> list[str]:
    """Removes the policies. Deleting a definition would delete users' queues, so the definitions stay."""
    async with _cluster(kubeconfig) as api:
        lines = []
        if version := await _policy_version(api):
            lines = await _remove_policies(api, version, dry_run, but=[])
        if version and not dry_run:
            await _wait(lambda: _out_of_force(api), "the admission policies are still in force")
        return [
            *lines,
            "Queue objects, their definitions and running pods stay. Waiting work stays suspended or pending.",
        ]


@asynccontextmanager
async def _cluster(kubeconfig: Path | None) -> AsyncIterator[Api]:
    async with connect(kubeconfig) as api:
        try:
            yield api
        except ApiError as error:
            message = f"{error}. Check that the cluster is up and that you administer it, then run this again."
            raise MoorageError(Reason.UNAVAILABLE, message, subject=api.host) from None


async def _find(api: Api, path: str) -> Json | None:
    try:
        return await api.get(path)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


def _line(item: Json, what: str, dry_run: bool) -> str:
    return f"{item['kind']} {item['metadata']['name']}: {what}{' (dry run)' if dry_run else ''}"


def _query(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}


async def _define(api: Api, resource: Resource, dry_run: bool) -> str:
    definition = definitions.definition(resource)
    path = _DEFINITIONS.path(name=definition["metadata"]["name"])
    before = after = await _find(api, path)
    if before is None or before["metadata"].get("labels", {}).get(MADE_BY) == "moorage":
        try:
            after = await api.patch(path, definition, APPLY_PATCH, **_query(dry_run))
        except ApiError as error:
            # Someone has put their own definition over ours, and theirs stays.
            if before is None or error.status != HTTPStatus.CONFLICT:
                raise
    same = before and after and before["spec"] == after["spec"]
    return _line(definition, "created" if before is None else "already there" if same else "updated", dry_run)


async def _local_queue_version(api: Api) -> str:
    """The version that is stored, which can be read with no conversion webhook."""
    resource = definitions.LOCAL_QUEUES
    found = await _find(api, _DEFINITIONS.path(name=definitions.definition_name(resource)))
    versions = (found or definitions.definition(resource))["spec"]["versions"]
    return f"{resource.group}/{next(each['name'] for each in versions if each['storage'])}"


async def _policy_version(api: Api) -> str | None:
    for version in _POLICY_VERSIONS:
        served = await _find(api, f"/apis/{GROUP}/{version}") or {}
        if any(each["kind"] == MUTATING for each in served.get("resources", ())):
            return version
    return None


def _policy_path(item: Json) -> str:
    return f"/apis/{item['apiVersion']}/{_PLURALS[item['kind']]}/{item['metadata']['name']}"


async def _apply(api: Api, item: Json, dry_run: bool) -> str:
    before = await _find(api, _policy_path(item))
    after = await api.patch(_policy_path(item), item, APPLY_PATCH, force="true", **_query(dry_run))
    what = "created" if before is None else "unchanged" if before["spec"] == after["spec"] else "updated"
    return _line(item, what, dry_run)


async def _remove_policies(api: Api, mutating_version: str, dry_run: bool, but: list[Json]) -> list[str]:
    """Finds them by their label, so that those of any earlier version go too."""
    kept = set(map(_policy_path, but))
    lines = []
    for kind, plural in _PLURALS.items():
        version = f"{GROUP}/{mutating_version if kind.startswith(MUTATING) else 'v1'}"
        for found in (await api.get(f"/apis/{version}/{plural}", labelSelector=f"{MADE_BY}=moorage"))["items"]:
            item = found | {"apiVersion": version, "kind": kind}
            if item["metadata"]["name"].endswith(".moorage.dev") and _policy_path(item) not in kept:
                await api.call("DELETE", _policy_path(item), query=_query(dry_run))
                lines.append(_line(item, "deleted", dry_run))
    return lines


async def _established(api: Api) -> bool:
    names = map(definitions.definition_name, definitions.RESOURCES)
    found = await asyncio.gather(*(api.get(_DEFINITIONS.path(name=name)) for name in names))
    return all("Established" in conditions_of(each) for each in found)


async def _in_force(api: Api, refuse_unqueued: bool) -> bool:
    return all(await policies_in_force(api)) and await refuses_unqueued(api) == refuse_unqueued


async def _out_of_force(api: Api) -> bool:
    return not any(await policies_in_force(api)) and not await refuses_unqueued(api)


async def _wait(done: Callable[[], Awaitable[bool]], otherwise: str) -> None:
    deadline = time.monotonic() + _TAKE_EFFECT_S
    while not await done():
        if time.monotonic() > deadline:
            message = f"{otherwise} after {_TAKE_EFFECT_S} s. Look in the API server's log for the cause."
            raise MoorageError(Reason.UNAVAILABLE, message)
        await asyncio.sleep(0.2)
