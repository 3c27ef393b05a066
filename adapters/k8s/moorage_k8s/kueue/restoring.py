"""Puts back the parts of Kueue that a takeover removed or changed."""

from functools import partial

from moorage.model.config import SETTINGS_NAME
from moorage_k8s.cache.definitions import SETTINGS
from moorage_k8s.client.api import DEFINITIONS
from moorage_k8s.client.metadata import Json, annotations_of, full_name
from moorage_k8s.core import label_names
from moorage_k8s.install import kueue_check
from moorage_k8s.install.editing import TAKE_EFFECT_S, Editor, title
from moorage_k8s.install.webhook_registration import MUTATING_WEBHOOKS
from moorage_k8s.kueue import conversion, presence, saved


def _scale(count: int, deployment: Json) -> None:
    deployment["spec"]["replicas"] = count


class Restoration:
    def __init__(self, editor: Editor, before: saved.Saved | None, kueue: presence.Installation, active: bool) -> None:
        self._editor, self._before, self._kueue = editor, before, kueue
        self.was_taken_over, self.is_active = before is not None, active
        # Not if its Deployment has been deleted since the takeover.
        self.returns = bool(active or kueue.webhooks or kueue.controllers or (before and not before.replicas))
        self._removed = before.removed if before and self.returns else {}

    @classmethod
    async def find(cls, editor: Editor) -> "Restoration":
        before = await saved.load(editor.api)
        kueue = await presence.installation(editor.api, before.namespaces if before else [])
        return cls(editor, before, kueue, bool(await kueue_check.activity(editor.api, kueue.namespaces)))

    async def remove_stale_webhooks(self) -> None:
        """Webhooks that an interrupted run put back have no controller yet, and would refuse every write."""
        stale = [each for each in self._kueue.webhooks if title(each) in self._removed and not self.is_active]
        if await self._editor.for_each(stale, self._editor.delete, ""):
            await self._editor.pause(TAKE_EFFECT_S)

    async def guard_new_work(self) -> bool:
        """Until the controller is up, its mutating webhooks refuse new Jobs and pods, but no change to those there."""
        guards = [each for each in self._removed.values() if each["kind"] == MUTATING_WEBHOOKS.kind]
        if await self._editor.for_each(guards, self._editor.create, "put back"):
            await self._editor.pause(TAKE_EFFECT_S)
        return bool(guards)

    async def finish(self) -> None:
        editor, before = self._editor, self._before
        if not before:
            return
        settings = await editor.api.find(SETTINGS.path(name=SETTINGS_NAME))
        if settings and label_names.TAKEN_OVER in annotations_of(settings) and settings["metadata"]["generation"] == 1:
            await editor.for_each([settings], editor.delete, "deleted")
        if self.returns:
            await self._start(before)
        else:
            editor.tell("Kueue's Deployment is gone, so its webhooks and finalizers are not put back.")
        await editor.delete_if_there(saved.PATH)

    async def _start(self, before: saved.Saved) -> None:
        editor = self._editor
        for name, was in before.definitions.items():
            if definition := await editor.api.find(DEFINITIONS.path(name=name)):
                await editor.edit_all([definition], partial(conversion.restore, was), "has its conversion webhook")
        others = (each for each in self._removed.values() if each["kind"] != MUTATING_WEBHOOKS.kind)
        await editor.for_each(others, editor.create, "put back")
        for each in self._kueue.controllers:
            count = before.replicas.get(full_name(each), each["spec"]["replicas"])
            await editor.edit_all([each], partial(_scale, count), f"scaled to {count}")
        if not any(before.replicas.values()):
            editor.tell("Start Kueue's controller now: until it runs, its webhooks refuse new Jobs and pods.")
