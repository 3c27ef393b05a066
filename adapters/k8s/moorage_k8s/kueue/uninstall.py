"""`moorage uninstall`: takes Moorage out of a cluster, and hands the work to Kueue or kube-scheduler."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from moorage_k8s.cache.declared_kinds import use_installed_kinds
from moorage_k8s.client import leader_election
from moorage_k8s.client.api import LEASES, NODES, Api, ApiError
from moorage_k8s.client.metadata import Json, annotations_of
from moorage_k8s.controllers.scale_down import marks_to_remove
from moorage_k8s.install import custom_kinds, device_tolerations, dra_resources, flow_control, unqueued
from moorage_k8s.install.editing import TAKE_EFFECT_S, Editor, administering
from moorage_k8s.install.install import SEE_LOG, adapters_leases, remove_policies
from moorage_k8s.install.probes import policies_in_force
from moorage_k8s.kueue import saved
from moorage_k8s.kueue.handback import Handback
from moorage_k8s.kueue.order_cleanup import withdraw_orders
from moorage_k8s.kueue.restoring import Restoration


async def uninstall(
    kubeconfig: Path | None,
    dry_run: bool = False,
    *,
    resume: bool = True,
    if_installed: bool = False,
    tell: Callable[[str], object] = print,
) -> None:
    """Deleting a definition would delete users' queues, so the definitions stay."""
    async with administering(kubeconfig, dry_run, tell) as editor:
        if if_installed and not await _is_installed(editor.api):
            tell("Moorage is not installed, so nothing was changed.")
            return
        await use_installed_kinds(editor.api)
        kueue = await Restoration.find(editor)
        handback = Handback(editor, kueue)
        await _shut_adapters_out(editor)
        await kueue.remove_stale_webhooks()
        await withdraw_orders(editor)
        await handback.settle_work()
        guarded = await kueue.guard_new_work()
        await remove_policies(editor, but=[])
        if guarded:
            await editor.pause(TAKE_EFFECT_S)
        else:
            await editor.wait_until(_out_of_force, f"the admission policies are still in force. {SEE_LOG}")
        stranded = await handback.free_work(resume=resume)
        await kueue.finish()
        await device_tolerations.forget(editor)
        await dra_resources.note(editor, [])
        await _allow_scale_down(editor)
        await custom_kinds.remove_rights(editor)
        await _remove_flow_control(editor)
        for line in ("Queue objects, their definitions and running pods stay.", *stranded):
            tell(line)


async def _is_installed(api: Api) -> bool:
    """Even in part. A takeover begins with its record, an install with the priority level, and that goes last."""
    traces = (flow_control.LEVELS.path(name=flow_control.NAME), unqueued.POLICY)
    return bool(await saved.load(api)) or any([await api.find(each) for each in traces])


async def _shut_adapters_out(editor: Editor) -> None:
    """An adapter that runs, or comes back, would stop the work that is about to be freed."""
    api, leases = editor.api, await adapters_leases(editor.api)
    shut = {"holderIdentity": leader_election.UNINSTALLED, "leaseDurationSeconds": 2**31 - 1}
    led = any(each["spec"].get("holderIdentity") not in (None, "", leader_election.UNINSTALLED) for each in leases)
    what = "keeps any adapter from acting until the next install"
    await editor.edit_all(leases, lambda lease: lease["spec"].update(shut), what)
    if not leases and await api.find(f"/api/v1/namespaces/{api.namespace}"):
        meta = {"namespace": api.namespace, "name": leader_election.LEASE}
        lease = {"apiVersion": f"{LEASES.group}/v1", "kind": LEASES.kind, "metadata": meta, "spec": shut}
        await editor.for_each([lease], editor.create, what)
    if led:
        await editor.pause(leader_election.TAKEOVER_S)


async def _allow_scale_down(editor: Editor) -> None:
    def unmark(node: Json) -> None:
        for key in marks_to_remove(annotations_of(node)):
            del annotations_of(node)[key]

    await editor.edit_all(await editor.api.items(NODES), unmark, "may be scaled down again")


async def _remove_flow_control(editor: Editor) -> None:
    for resource in (flow_control.SCHEMAS, flow_control.LEVELS):
        try:
            await editor.delete_if_there(resource.path(name=flow_control.NAME))
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            editor.tell(f"Warning: any {resource.kind} {flow_control.NAME} stays: {error}")


async def _out_of_force(api: Api) -> bool:
    try:
        return not any(await policies_in_force(api))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
    # Something else refuses the dry runs, and the work must still be freed.
    await asyncio.sleep(TAKE_EFFECT_S)
    return True
