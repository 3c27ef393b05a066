"""`moorage install`: puts into a cluster what Moorage needs there. A takeover and `uninstall` share its steps."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from moorage.manifests.configuration.config import read_config
from moorage.model.accelerators import Accelerators
from moorage.model.config import SETTINGS_NAME, Settings
from moorage.model.errors import MoorageError, Reason
from moorage_k8s.cache import definitions
from moorage_k8s.cache.definitions import stored_version
from moorage_k8s.client import leader_election
from moorage_k8s.client.api import APPLY_PATCH, DEFINITIONS, LEASES, NAMESPACE, Api, ApiError, Resource, tolerating
from moorage_k8s.client.metadata import Json, conditions_of
from moorage_k8s.install import (
    custom_kinds,
    device_tolerations,
    dra_resources,
    flow_control,
    unqueued,
    webhook_registration,
)
from moorage_k8s.install.editing import TAKE_EFFECT_S, Editor, administering, path_of
from moorage_k8s.install.kueue_check import refuse_if_active
from moorage_k8s.install.policies import policies
from moorage_k8s.install.policies.policy import GROUP, MADE_BY, MUTATING, VALIDATING
from moorage_k8s.install.probes import policies_in_force

_POLICY_VERSIONS = ("v1", "v1beta1", "v1alpha1")
# Bindings first, which is the order to remove them in.
_PLURALS = {
    f"{MUTATING}Binding": "mutatingadmissionpolicybindings",
    MUTATING: "mutatingadmissionpolicies",
    f"{VALIDATING}Binding": "validatingadmissionpolicybindings",
    VALIDATING: "validatingadmissionpolicies",
}
SEE_LOG = "Look in the API server's log for the cause."
NO_MECHANISM = (
    "This cluster does not serve MutatingAdmissionPolicy and has no webhook of Moorage's, so a queue label would do "
    "nothing. Install the Helm chart, or first start `moorage up --kubeconfig FILE --webhook HOST:PORT`."
)
TOO_OLD = "This cluster does not serve ValidatingAdmissionPolicy. Moorage needs Kubernetes 1.30 or later."


async def install(kubeconfig: Path | None, dry_run: bool = False, *, refuse_unqueued: bool = False) -> list[str]:
    """Returns lines to print, once all of it is in force."""
    lines: list[str] = []
    async with administering(kubeconfig, dry_run, lines.append) as editor:
        await refuse_if_active(editor.api)
        if obstacle := await obstacle_to_claiming(editor.api):
            raise MoorageError(Reason.UNAVAILABLE, f"{obstacle} Nothing was changed.")
        await check_webhook(editor)
        await add(editor, refuse_unqueued)
        await until_in_force(editor)
        await let_adapters_lead(editor)
    return lines


async def obstacle_to_claiming(api: Api) -> str:
    if not await _serves(api, "v1", VALIDATING):
        return TOO_OLD
    return "" if await policy_version(api) or await webhook_registration.find_address(api) else NO_MECHANISM


async def check_webhook(editor: Editor) -> None:
    if not await policy_version(editor.api) and (address := await webhook_registration.find_address(editor.api)):
        await webhook_registration.check_answers(editor, address)


async def register_webhook(kubeconfig: Path, address: Json, tell: Callable[[str], object], *, shadow: bool) -> None:
    """For a webhook that has just started. It claims no work in shadow mode, or after `moorage uninstall`."""
    async with administering(kubeconfig, False, tell) as editor:
        if shadow or any(map(_is_shut, await adapters_leases(editor.api))):
            if webhook_registration.claims_work(await editor.api.find(webhook_registration.PATH)):
                raise MoorageError(
                    Reason.OWNED_BY_SOURCE, "a webhook of Moorage's claims work here.", field="--webhook"
                )
            await _apply(editor, webhook_registration.manifest(address, []))
            return
        await refuse_if_active(editor.api)
        await webhook_registration.check_answers(editor, address)
        await add(editor, refuse_unqueued=False, webhook=address)
        await until_in_force(editor)


async def add(editor: Editor, refuse_unqueued: bool, webhook: Json | None = None) -> None:
    """`webhook` is its address, if that is new."""
    api = editor.api
    integrations = await custom_kinds.use_all(editor)
    for resource in definitions.DEFINED:
        await _define(editor, resource)
    await _add_flow_control(editor)
    # The chart's installer may not grant rights, and has no need to once an admin has.
    if not all(map(custom_kinds.is_installed, integrations)) or (integrations and await _lacks_rights(api)):
        await _apply_all(editor, custom_kinds.rights(await _own_namespaces(api)))
    version, accelerators = await policy_version(api), await _accelerators(api)
    if not refuse_unqueued:
        await unqueued.allow_those_that_run(editor, accelerators)
    through_dra = await dra_resources.served(api)
    chosen = policies(await _local_queue_version(api), accelerators, through_dra)
    items = [item for each in chosen if version or not each.mutation for item in each.manifests(version or "")]
    if not version and (address := webhook or await webhook_registration.find_address(api)):
        items.insert(0, webhook_registration.manifest(address, chosen))
    await _apply_all(editor, items)
    await custom_kinds.note_installed(editor, integrations)
    if version and await api.find(webhook_registration.PATH):
        # The policies take over from the webhook.
        await editor.pause(TAKE_EFFECT_S)
    await remove_policies(editor, but=items)
    await device_tolerations.note(editor)
    await dra_resources.note(editor, through_dra)


async def _accelerators(api: Api) -> Accelerators:
    """With those that the cluster's Settings add. The adapter reports Settings that cannot be read."""
    with suppress(MoorageError):
        item = await api.find(definitions.SETTINGS.path(name=SETTINGS_NAME))
        if item and isinstance(settings := read_config(item)[0], Settings):
            return Accelerators(settings.worths())
    return Accelerators()


async def _lacks_rights(api: Api) -> bool:
    """As after an uninstall. It is false for whoever may not look."""
    with tolerating(HTTPStatus.FORBIDDEN):
        return not await api.find(custom_kinds.PATHS[0])
    return False


async def _own_namespaces(api: Api) -> list[str]:
    return [NAMESPACE, api.namespace, *(each["metadata"]["namespace"] for each in await adapters_leases(api))]


async def _add_flow_control(editor: Editor) -> None:
    try:
        for item in flow_control.manifests(await _own_namespaces(editor.api)):
            await _apply(editor, item)
    except ApiError as error:
        if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        editor.tell(f"Warning: no FlowSchema was added, so on a busy API server an adapter may lose its Lease: {error}")


async def until_in_force(editor: Editor) -> None:
    async def in_force(api: Api) -> bool:
        return all(await policies_in_force(api))

    await editor.wait_until(_established, f"the CustomResourceDefinitions are not served. {SEE_LOG}")
    await editor.wait_until(in_force, f"the admission policies are not in force. {SEE_LOG}")


async def adapters_leases(api: Api) -> list[Json]:
    return await api.items(LEASES, fieldSelector=f"metadata.name={leader_election.LEASE}")


def _is_shut(lease: Json) -> bool:
    return bool(lease["spec"].get("holderIdentity") == leader_election.UNINSTALLED)


async def let_adapters_lead(editor: Editor) -> None:
    await editor.for_each(filter(_is_shut, await adapters_leases(editor.api)), editor.delete, "")


def _query(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}


async def _define(editor: Editor, resource: Resource) -> None:
    api, definition = editor.api, definitions.definition(resource)
    path = DEFINITIONS.path(name=definition["metadata"]["name"])
    before = after = await api.find(path)
    if before is None or before["metadata"].get("labels", {}).get(MADE_BY) == "moorage":
        try:
            after = await api.patch(path, definition, APPLY_PATCH, **_query(editor.dry_run))
        except ApiError as error:
            # Someone has put their own definition over ours, and theirs stays.
            if before is None or error.status != HTTPStatus.CONFLICT:
                raise
    same = before and after and before["spec"] == after["spec"]
    editor.say_of([definition], "created" if before is None else "already there" if same else "updated")


async def _local_queue_version(api: Api) -> str:
    """The version that is stored, which can be read with no conversion webhook."""
    resource = definitions.LOCAL_QUEUES
    found = await api.find(DEFINITIONS.path(name=definitions.definition_name(resource)))
    return f"{resource.group}/{stored_version(found or definitions.definition(resource))}"


async def _serves(api: Api, version: str, kind: str) -> bool:
    served = await api.find(f"/apis/{GROUP}/{version}") or {}
    return any(each["kind"] == kind for each in served.get("resources", ()))


async def policy_version(api: Api) -> str | None:
    """Of MutatingAdmissionPolicy, if the cluster serves that."""
    for version in _POLICY_VERSIONS:
        if await _serves(api, version, MUTATING):
            return version
    return None


async def _apply(editor: Editor, item: Json) -> None:
    before = await editor.api.find(path_of(item))
    after = await editor.api.patch(path_of(item), item, APPLY_PATCH, force="true", **_query(editor.dry_run))
    same = before and all(before.get(field) == after.get(field) for field in ("spec", "webhooks", "rules", "subjects"))
    editor.say_of([item], "created" if before is None else "unchanged" if same else "updated")


async def _apply_all(editor: Editor, items: list[Json]) -> None:
    for item in items:
        await _apply(editor, item)


async def remove_policies(editor: Editor, but: list[Json]) -> None:
    """And the webhook's registration. It finds policies by their label, so that those of any earlier version go too."""
    kept = set(map(path_of, but))
    if webhook_registration.PATH not in kept:
        await editor.delete_if_there(webhook_registration.PATH)
    for kind, plural in _PLURALS.items():
        for item in await editor.api.items(
            Resource(GROUP, _POLICY_VERSIONS, plural, kind), labelSelector=f"{MADE_BY}=moorage"
        ):
            if item["metadata"]["name"].endswith(".moorage.dev") and path_of(item) not in kept:
                await editor.for_each([item], editor.delete, "deleted")


async def _established(api: Api) -> bool:
    names = map(definitions.definition_name, definitions.DEFINED)
    found = await asyncio.gather(*(api.get(DEFINITIONS.path(name=name)) for name in names))
    return all("Established" in conditions_of(each) for each in found)


async def declare(kubeconfig: Path | None, dry_run: bool, tell: Callable[[str], object], items: list[Json]) -> None:
    """Stores these Integrations, for the install or the takeover that follows."""

    async def is_served(api: Api) -> bool:
        return bool(await api.find(definitions.DECLARED_KINDS.path()))

    async with administering(kubeconfig, dry_run, tell) as editor:
        await _define(editor, definitions.DECLARED_KINDS)
        await editor.wait_until(is_served, f"the CustomResourceDefinitions are not served. {SEE_LOG}")
        if await is_served(editor.api):
            await _apply_all(editor, items)
