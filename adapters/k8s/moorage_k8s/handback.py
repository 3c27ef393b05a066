"""Leaves a cluster's work to Kueue, or to kube-scheduler, and undoes a takeover. It stops no pod that has a node.

Each step goes by what it finds, so running it again finishes what was cut short.
"""

import asyncio
from functools import partial

from moorage.manifests import keys
from moorage.model.config import SETTINGS_NAME
from moorage_k8s import marks
from moorage_k8s.api import PODS
from moorage_k8s.definitions import SETTINGS
from moorage_k8s.editing import Editor, title
from moorage_k8s.fields import Json, annotations_of, controller_of, full_name, labels_of
from moorage_k8s.kueue import conversion, edits, presence, saved
from moorage_k8s.kueue.readmitting import is_kept_back, readmit
from moorage_k8s.kueue.survey import DEFINITIONS, Survey, has_exited, is_bound, is_suspended, survey, templates_of

# The Job controller counts a deleted pod as failed only if it has this.
_TRACKED = "batch.kubernetes.io/job-tracking"
_TAKE_EFFECT_S = 2
_MAKE_PODS_AGAIN = ("Job", "ReplicaSet", "StatefulSet")


def _suspend(suspend: bool, job: Json) -> None:
    job["spec"]["suspend"] = suspend
    edits.unseat(job)


def _lift_kueues_gates(job: Json) -> None:
    for template in templates_of(job) if is_suspended(job) else ():
        edits.lift_gates(marks.KUEUE_GATES, template)


def _is_uncounted(pod: Json) -> bool:
    labels = labels_of(pod)
    born_here = labels.get(keys.MANAGED) == keys.BY_ITSELF and marks.KUEUE_MANAGED not in labels
    return born_here and is_bound(pod) and not has_exited(pod)


def _untrack(pod: Json) -> None:
    if not is_bound(pod) and _TRACKED in pod["metadata"].get("finalizers", ()):
        pod["metadata"]["finalizers"].remove(_TRACKED)


class Handback:
    def __init__(self, editor: Editor, before: saved.Saved | None, kueue: presence.Installation, active: bool) -> None:
        self._editor, self._before, self._controllers, self._kueue_is_active = editor, before, kueue.controllers, active
        # Not if its Deployment has been deleted since the takeover.
        self._kueue_returns = bool(active or kueue.webhooks or kueue.controllers or (before and not before.replicas))
        self._jobs: list[Json] = []
        self._stranded: list[Json] = []

    @classmethod
    async def begin(cls, editor: Editor) -> "Handback":
        before = await saved.load(editor.api)
        kueue = await presence.installation(editor.api, before.namespaces if before else [])
        return cls(editor, before, kueue, bool(await presence.activity(editor.api, kueue.namespaces)))

    def _is_kueues(self, job: Json) -> bool:
        return self._kueue_returns and keys.LOCAL_QUEUE in labels_of(job)

    async def settle_work(self) -> None:
        """While the policies still keep new work from starting."""
        editor, found = self._editor, await survey(self._editor.api)

        # An active Kueue has kept its own books, as after a takeover that was cut short.
        if not self._kueue_is_active:
            await self._update_kueues_books(found)
        if self._before:
            await editor.edit_all(found.objects, conversion.respell, "has the field names of its stored version")
        everything = (*found.objects, *found.jobs, *found.pods)
        await editor.edit_all(everything, partial(edits.give_back, self._kueue_returns), "is as the takeover found it")
        await self._unseat(found)
        editor.say_of(
            list(filter(_is_uncounted, found.pods if self._kueue_returns else ())), "runs on outside Kueue's quota"
        )
        self._jobs = found.jobs

    async def _update_kueues_books(self, found: Survey) -> None:
        def has_yet_to_start(job: Json) -> bool:
            pods = found.pods_of.get(job["metadata"]["uid"], ())
            return self._is_kueues(job) and not is_suspended(job) and not any(map(is_bound, pods))

        editor = self._editor
        await editor.edit_all(
            filter(has_yet_to_start, found.jobs), partial(_suspend, True), "had yet to start, and waits"
        )
        await editor.edit_all(found.jobs, edits.forget_start, "", "/status")
        await readmit(editor, found)

    async def _unseat(self, found: Survey) -> None:
        """Pods that name Moorage as their scheduler keep their seats, by which it would know them again."""

        def is_foreign(pod: Json) -> bool:
            return not labels_of(pod).keys().isdisjoint((marks.KUEUE_MANAGED, marks.KUEUE_POD_SET))

        def is_free(pod: Json) -> bool:
            return is_foreign(pod) and pod["spec"].get("schedulerName") != marks.SCHEDULER

        running = (each for each in found.jobs if not is_suspended(each))
        jobs = [each for each in running if all(map(is_free, found.pods_of.get(each["metadata"]["uid"], ())))]
        pods = [pod for each in jobs for pod in found.pods_of.get(each["metadata"]["uid"], ())]
        pods += [each for each in found.pods if is_free(each) and controller_of(each).get("kind") != "Job"]
        await self._editor.edit_all((*pods, *jobs), edits.unseat, "")

    async def free_work(self, *, resume: bool) -> None:
        """Once the policies are gone, and before Kueue's webhooks refuse changes for want of its controller."""
        editor = self._editor
        waiting = [each for each in self._jobs if is_suspended(each) and not self._is_kueues(each)]
        if resume:
            await editor.edit_all(() if self._kueue_returns else waiting, _lift_kueues_gates, "")
            free = (each for each in waiting if not is_kept_back(each))
            await editor.edit_all(free, partial(_suspend, False), "resumed, for kube-scheduler to run")
        editor.say_of([each for each in waiting if is_suspended(each)], "stays suspended until you resume it")
        pending = [
            each for each in await editor.api.items(PODS, fieldSelector="spec.nodeName=") if not has_exited(each)
        ]
        self._stranded = [each for each in pending if each["spec"].get("schedulerName") == marks.SCHEDULER]
        gates = (marks.GATE, *(marks.KUEUE_GATES if resume and self._before and not self._kueue_returns else ()))
        gated = (each for each in pending if each["spec"].get("schedulerName") != marks.SCHEDULER)
        await editor.edit_all(gated, partial(edits.lift_gates, gates), "left to kube-scheduler")
        await editor.edit_all(self._stranded, _untrack, "")

    async def restore_kueue(self) -> None:
        """Its controller comes last."""
        editor, before = self._editor, self._before
        if not before:
            return
        settings = await editor.api.find(SETTINGS.path(name=SETTINGS_NAME))
        if settings and marks.TAKEN_OVER in annotations_of(settings) and settings["metadata"]["generation"] == 1:
            await editor.for_each([settings], editor.delete, "deleted")
        if not self._kueue_returns:
            editor.tell("Kueue's Deployment is gone, so its webhooks and finalizers are not put back.")
            return
        for name, was in before.definitions.items():
            if definition := await editor.api.find(DEFINITIONS.path(name=name)):
                await editor.edit_all([definition], partial(conversion.restore, was), "has its conversion webhook")
        await editor.for_each(before.removed.values(), editor.create, "put back")
        if not editor.dry_run:
            # A pod that is made again before the API server has them in force would pass Kueue by.
            await asyncio.sleep(_TAKE_EFFECT_S)
        for each in self._controllers:
            count = before.replicas.get(full_name(each), each["spec"]["replicas"])
            await editor.edit_all([each], partial(_scale, count), f"scaled to {count}")
        if not any(before.replicas.values()):
            editor.tell("Start Kueue's controller now: until it runs, its webhooks refuse new Jobs and pods.")

    async def finish(self) -> None:
        """No pod can change its scheduler, so those that wait for Moorage are made again."""
        editor = self._editor

        async def replace(pod: Json) -> bool:
            return await editor.delete(pod, "resourceVersion")

        stranded = [each for each in self._stranded if not is_bound(each)]
        owned = [each for each in stranded if controller_of(each).get("kind") in _MAKE_PODS_AGAIN]
        await editor.for_each(owned, replace, "was pending, and is deleted for its controller to make again")
        await saved.discard(editor)
        for pod in (each for each in stranded if controller_of(each).get("kind") not in _MAKE_PODS_AGAIN):
            editor.tell(f"{title(pod)} waits for the scheduler {marks.SCHEDULER}. Delete it, and create it again.")
        for job in self._jobs:
            if any(each["spec"].get("schedulerName") == marks.SCHEDULER for each in templates_of(job)):
                editor.tell(f"{title(job)} names the scheduler {marks.SCHEDULER}. Create it again without that.")


def _scale(count: int, deployment: Json) -> None:
    deployment["spec"]["replicas"] = count
