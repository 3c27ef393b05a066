"""Takes a cluster over from Kueue. It stops no pod, and the adapter then adopts those that run.

Each step goes by what it finds, so running it again finishes what was cut short.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moorage.manifests import keys
from moorage.model.config import AdmissionCheck, Flavor, Queue, Settings
from moorage.model.errors import MoorageError, Reason
from moorage_k8s.cache.definitions import KUEUE, WORKLOADS, definition_name, stored_version
from moorage_k8s.client.api import Api, ApiError, Resource
from moorage_k8s.client.metadata import Json, full_name
from moorage_k8s.install import custom_kinds, install, kueue_check
from moorage_k8s.install.autoscalers import find_autoscaler
from moorage_k8s.install.editing import Editor, administering, title
from moorage_k8s.kinds.reading import has_managed_label
from moorage_k8s.kueue import checks, conversion, edits, presence, saved, workloads
from moorage_k8s.kueue.settings import settings_object
from moorage_k8s.kueue.survey import Survey, is_moorages, kueues_definitions, objects_of, survey, templates_of

_API_SERVICES = Resource("apiregistration.k8s.io", ("v1",), "apiservices", "APIService")


class NotUnderstood(MoorageError):
    def __init__(self, objections: list[str]) -> None:
        super().__init__(
            Reason.INVALID_FIELD, "Nothing was changed. Deal with what is named above, and run this again."
        )
        self.objections = objections


class _Kueue(NamedTuple):
    # What its controller answers for, and would hold the API server up once that is gone.
    served: list[Json]
    namespaces: list[str]
    controllers: list[Json]
    definitions: list[Json]
    before: saved.Saved


async def _find_kueue(api: Api) -> _Kueue:
    before = await saved.load(api) or saved.Saved()
    hooks, namespaces, controllers = await presence.installation(api, before.namespaces)
    views = [each for each in await api.items(_API_SERVICES) if each["spec"].get("group") == f"visibility.{KUEUE}"]
    return _Kueue(hooks + views, namespaces, controllers, await kueues_definitions(api), before)


async def _examine(api: Api, kueue: _Kueue) -> tuple[Settings | None, list[str]]:
    """Raises unless all is understood. Returns Kueue's configuration, and what of the cluster is not honoured."""
    if definition_name(WORKLOADS) not in (
        each["metadata"]["name"] for each in kueue.definitions if not is_moorages(each)
    ):
        raise MoorageError(Reason.INVALID_FIELD, "this cluster has no Kueue. Leave the flag out.", field="--from-kueue")
    objections = list(checks.of_installation(kueue.definitions, kueue.controllers))
    if obstacle := await install.obstacle_to_claiming(api):
        objections.append(f"{obstacle} Beside Kueue, that needs shadow mode.")
    if not kueue.controllers and (sign := await kueue_check.activity(api, kueue.namespaces)):
        objections.append(f"Kueue's controller is in no Deployment that could be scaled down, and {sign}. Stop it.")
    try:
        configuration = await presence.configuration(api, kueue.namespaces)
    except MoorageError as error:
        raise NotUnderstood([*objections, f"Kueue's ConfigMap cannot be read: {error}"]) from None
    try:
        found = None if objections else await survey(api)
    except ApiError as error:
        if "conversion webhook" not in str(error):
            raise
        raise NotUnderstood([f"Some objects need Kueue's controller to convert them. Start it. ({error})"]) from None
    if not found or (objections := checks.objections(found)):
        raise NotUnderstood(objections)
    if not configuration:
        return None, [
            "Kueue's ConfigMap was not found, so none of its settings is carried over.",
            *checks.warnings(found),
        ]
    item, settings, ignored = configuration
    return settings, [*(f"{title(item)}: {each.field} {each.message}" for each in ignored), *checks.warnings(found)]


def _to_save(kueue: _Kueue) -> saved.Saved:
    """What an earlier run removed is known from the record alone."""

    def whole(item: Json) -> Json:
        meta = {key: value for key, value in item["metadata"].items() if key in ("name", "labels", "annotations")}
        return {key: value for key, value in item.items() if key != "status"} | {"metadata": meta}

    before, converted = kueue.before, filter(conversion.has_webhook, kueue.definitions)
    replicas = {full_name(each): each["spec"]["replicas"] for each in kueue.controllers}
    return saved.Saved(
        before.removed | {title(each): whole(each) for each in kueue.served},
        before.definitions | {each["metadata"]["name"]: conversion.as_it_was(each) for each in converted},
        before.replicas | {name: count or before.replicas.get(name, 0) for name, count in replicas.items()},
        kueue.namespaces,
    )


async def _retire_conversion(editor: Editor, definitions: list[Json]) -> None:
    """Objects that an older release stored are written again first, while the webhook can still convert them."""
    converted = list(filter(conversion.has_webhook, definitions))
    for each in converted:
        if each["status"].get("storedVersions") != [version := stored_version(each)]:
            await editor.edit_all(await objects_of(editor.api, each), id, f"stored as {version}", always=True)
    await editor.edit_all(converted, conversion.retire, "needs no conversion webhook")


async def _stop_controller(editor: Editor, kueue: _Kueue) -> None:
    async def stopped(api: Api) -> bool:
        return not await kueue_check.activity(api, kueue.namespaces)

    await editor.edit_all(kueue.controllers, lambda each: each["spec"].update(replicas=0), "scaled to 0")
    otherwise = "Kueue's controller is still active. See that nothing scales it up, and run this again."
    await editor.wait_until(stopped, otherwise)


async def _take_objects(editor: Editor, found: Survey, settings: Settings | None) -> None:
    position = found.workloads, bool(settings and settings.failures_keep_age)
    unlabelled = (each for each in found.jobs if not all(map(has_managed_label, templates_of(each))))
    await editor.edit_all(unlabelled, edits.forget_start, "", "/status")
    await editor.edit_all(found.jobs, partial(edits.take_job, *position), "queued in its place")
    inactive = (
        each for each in found.of_kind("Workload") if not (workloads.is_active(each) or workloads.is_finished(each))
    )
    held = {owner["uid"] for each in inactive for owner in workloads.owners_of(each)}
    await editor.edit_all(found.sets, partial(edits.take_set, held), "is held, as Kueue had deactivated it")
    await editor.edit_all(found.pods, partial(edits.take_pod, *position), "freed of Kueue's finalizer")
    await editor.edit_all(found.objects, edits.retire_finalizer, "freed of Kueue's finalizer")


async def _mark_autoscaled_flavors(editor: Editor, found: Survey) -> None:
    """Without a topology, Kueue starts pods on quota alone, and any autoscaler then makes their nodes."""
    config = found.config([])
    provisioning = {each.name for each in config if isinstance(each, AdmissionCheck) and each.provisioner}
    on_quota_alone = {
        flavor
        for queue in config
        if isinstance(queue, Queue)
        for flavor, _ in queue.quotas()
        if not any(rule.check in provisioning and flavor in (rule.flavors or (flavor,)) for rule in queue.checks)
    }
    plain = (each for each in config if isinstance(each, Flavor) and not (each.topology or each.provisioning_class))
    names = {each.name for each in plain} & on_quota_alone
    if autoscaler := await find_autoscaler(editor.api):
        flavors = (each for each in found.of_kind("ResourceFlavor") if each["metadata"]["name"] in names)
        what = f"is marked {keys.AUTOSCALED}, for {autoscaler}. Set that to false if its nodes are fixed"
        await editor.edit_all(flavors, edits.mark_autoscaled, what)


async def take_over(
    kubeconfig: Path | None, dry_run: bool, tell: Callable[[str], object], *, refuse_unqueued: bool = False
) -> None:
    """Moorage's policies come before Kueue's webhooks go, so that at no moment does new work start unqueued."""
    async with administering(kubeconfig, dry_run, tell) as editor:
        await custom_kinds.use_all(editor)
        kueue = await _find_kueue(editor.api)
        settings, warnings = await _examine(editor.api, kueue)
        for line in warnings:
            tell(f"Warning: {line}")
        await install.check_webhook(editor)
        await saved.store(editor, _to_save(kueue))
        await install.add(editor, refuse_unqueued)
        # The webhooks of a Kueue that is down refuse the dry runs, and all new work with them.
        with suppress(ApiError):
            await install.until_in_force(editor)
        await editor.for_each(kueue.served, editor.delete, "deleted")
        await _retire_conversion(editor, kueue.definitions)
        await _stop_controller(editor, kueue)
        await install.until_in_force(editor)
        if settings:
            await editor.for_each([settings_object(settings)], editor.create, "made from Kueue's Configuration")
        found = await survey(editor.api)
        await _mark_autoscaled_flavors(editor, found)
        await _take_objects(editor, found, settings)
        await install.let_adapters_lead(editor)
        if not dry_run:
            tell("Kueue is stopped. Start Moorage without --shadow, and it adopts the running work where it stands.")
