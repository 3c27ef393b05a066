"""The steps that `install`, a takeover and `uninstall` share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.cache import definitions
from moorage_k8s.cache.definitions import DEFINITIONS, stored_version
from moorage_k8s.client import leader_election
from moorage_k8s.client.api import APPLY_PATCH, LEASES, NAMESPACE, Api, ApiError, Resource, connect
from moorage_k8s.client.metadata import Json, conditions_of
from moorage_k8s.core import label_names
from moorage_k8s.install import device_tolerations, flow_control
from moorage_k8s.install.editing import Editor, path_of, wait_until
from moorage_k8s.install.policies import policies
from moorage_k8s.install.policies.policy import GROUP, MADE_BY, MUTATING, VALIDATING
from moorage_k8s.install.probes import policies_in_force, refuses_unqueued

_POLICY_VERSIONS = ("v1", "v1beta1", "v1alpha1")
# Bindings first, which is the order to remove them in.
_PLURALS = {
    f"{MUTATING}Binding": "mutatingadmissionpolicybindings",
    MUTATING: "mutatingadmissionpolicies",
    f"{VALIDATING}Binding": "validatingadmissionpolicybindings",
    VALIDATING: "validatingadmissionpolicies",
}
SEE_LOG = "Look in the API server's log for the cause."
_NO_POLICIES = (
    "This cluster does not serve MutatingAdmissionPolicy, so no policy was installed. On each queued Job, set "
    f"spec.suspend: true and spec.template.spec.schedulerName: {label_names.SCHEDULER} yourself. Nothing keeps "
    "a pod with no queue from taking GPUs."
)


@asynccontextmanager
async def administering(kubeconfig: Path | None) -> AsyncIterator[Api]:
    async with connect(kubeconfig) as api:
        try:
            yield api
        except ApiError as error:
            message = f"{error}. Check that the cluster is up and that you administer it, then run this again."
            raise MoorageError(Reason.UNAVAILABLE, message, subject=api.host) from None


async def add(editor: Editor, refuse_unqueued: bool) -> None:
    api, dry_run = editor.api, editor.dry_run
    for resource in definitions.RESOURCES:
        editor.tell(await _define(api, resource, dry_run))
    await device_tolerations.note(editor)
    await _add_flow_control(editor)
    if not (version := await policy_version(api)):
        editor.tell(_NO_POLICIES)
        return
    items = policies(version, await _local_queue_version(api), refuse_unqueued=refuse_unqueued)
    for item in items:
        editor.tell(await _apply(api, item, dry_run))
    await remove_policies(editor, version, but=items)


async def _add_flow_control(editor: Editor) -> None:
    try:
        namespaces = [NAMESPACE, *(each["metadata"]["namespace"] for each in await adapters_leases(editor.api))]
        for item in flow_control.manifests(namespaces):
            editor.tell(await _apply(editor.api, item, editor.dry_run))
    except ApiError as error:
        if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        editor.tell(f"Warning: no FlowSchema was added, so on a busy API server an adapter may lose its Lease: {error}")


async def until_in_force(editor: Editor, refuse_unqueued: bool) -> None:
    api = editor.api
    if editor.dry_run:
        return
    await wait_until(lambda: _established(api), f"the CustomResourceDefinitions are not served. {SEE_LOG}")
    if await policy_version(api):
        await wait_until(lambda: _in_force(api, refuse_unqueued), f"the admission policies are not in force. {SEE_LOG}")


async def adapters_leases(api: Api) -> list[Json]:
    return await api.items(LEASES, fieldSelector=f"metadata.name={leader_election.LEASE}")


async def let_adapters_lead(editor: Editor) -> None:
    leases = await adapters_leases(editor.api)
    shut = (each for each in leases if each["spec"].get("holderIdentity") == leader_election.UNINSTALLED)
    await editor.for_each(shut, editor.delete, "")


def _line(item: Json, what: str, dry_run: bool) -> str:
    return f"{item['kind']} {item['metadata']['name']}: {what}{' (dry run)' if dry_run else ''}"


def _query(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}


async def _define(api: Api, resource: Resource, dry_run: bool) -> str:
    definition = definitions.definition(resource)
    path = DEFINITIONS.path(name=definition["metadata"]["name"])
    before = after = await api.find(path)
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
    found = await api.find(DEFINITIONS.path(name=definitions.definition_name(resource)))
    return f"{resource.group}/{stored_version(found or definitions.definition(resource))}"


async def policy_version(api: Api) -> str | None:
    for version in _POLICY_VERSIONS:
        served = await api.find(f"/apis/{GROUP}/{version}") or {}
        if any(each["kind"] == MUTATING for each in served.get("resources", ())):
            return version
    return None


async def _apply(api: Api, item: Json, dry_run: bool) -> str:
    before = await api.find(path_of(item))
    after = await api.patch(path_of(item), item, APPLY_PATCH, force="true", **_query(dry_run))
    what = "created" if before is None else "unchanged" if before["spec"] == after["spec"] else "updated"
    return _line(item, what, dry_run)


async def remove_policies(editor: Editor, mutating_version: str, but: list[Json]) -> None:
    """Finds them by their label, so that those of any earlier version go too."""
    kept = set(map(path_of, but))
    for kind, plural in _PLURALS.items():
        resource = Resource(GROUP, (mutating_version if kind.startswith(MUTATING) else "v1",), plural, kind)
        for item in await editor.api.items(resource, labelSelector=f"{MADE_BY}=moorage"):
            if item["metadata"]["name"].endswith(".moorage.dev") and path_of(item) not in kept:
                await editor.for_each([item], editor.delete, "deleted")


async def _established(api: Api) -> bool:
    names = map(definitions.definition_name, definitions.RESOURCES)
    found = await asyncio.gather(*(api.get(DEFINITIONS.path(name=name)) for name in names))
    return all("Established" in conditions_of(each) for each in found)


async def _in_force(api: Api, refuse_unqueued: bool) -> bool:
    return all(await policies_in_force(api)) and await refuses_unqueued(api) == refuse_unqueued
