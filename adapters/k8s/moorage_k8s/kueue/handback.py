"""Leaves a cluster's work to Kueue, or to kube-scheduler. It stops no pod that has a node, and starts no held work.

Each step goes by what it finds, so running it again finishes what was cut short.
"""

from functools import partial

from moorage.manifests import keys
from moorage_k8s.cache.definitions import WORKLOADS
from moorage_k8s.client.metadata import Json, annotations_of, controller_of, labels_of
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor, title
from moorage_k8s.install.policies.policy import MADE_BY
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.integration import is_elastic_job, suspendable
from moorage_k8s.kueue import conversion, edits
from moorage_k8s.kueue.held_work import HeldWork, find_held_work
from moorage_k8s.kueue.readmitting import readmit
from moorage_k8s.kueue.restoring import Restoration
from moorage_k8s.kueue.survey import (
    Survey,
    has_exited,
    is_bound,
    is_of_a_job,
    is_suspended,
    open_templates_of,
    survey,
    templates_of,
)


def _suspend(suspend: bool, job: Json) -> None:
    job.update(suspendable()[job["kind"]].with_suspend(job, suspend))
    edits.remove_rank_annotations(job)


def _resizes(job: Json) -> bool:
    return is_elastic_job(job) or keys.MIN_PODS in labels_of(job) | annotations_of(job)


def _lift_kueues_gates(job: Json) -> None:
    for template in open_templates_of(job) if is_suspended(job) else ():
        edits.lift_gates(label_names.KUEUE_GATES, template)


def _is_uncounted(pod: Json) -> bool:
    labels = labels_of(pod)
    born_here = labels.get(keys.MANAGED) == keys.BY_ITSELF and label_names.KUEUE_MANAGED not in labels
    return born_here and is_bound(pod) and not has_exited(pod)


def _names_moorage(holder: Json) -> bool:
    return bool(holder["spec"].get("schedulerName") == label_names.SCHEDULER)


def _is_made_again(pod: Json) -> bool:
    return is_of_a_job(pod) or controller_of(pod).get("kind") in {each.pod_owner for each in INTEGRATIONS.values()}


def _waits_for_moorage(pod: Json) -> bool:
    return not is_bound(pod) and (_names_moorage(pod) or bool(pod["spec"].get("schedulingGates")))


def _untrack(pod: Json) -> None:
    if not is_bound(pod) and label_names.JOB_TRACKING in pod["metadata"].get("finalizers", ()):
        pod["metadata"]["finalizers"].remove(label_names.JOB_TRACKING)


def _withdraw_notice(pod: Json) -> None:
    if not has_exited(pod):
        annotations_of(pod).pop(label_names.LEAVE_AT, None)


class Handback:
    def __init__(self, editor: Editor, kueue: Restoration) -> None:
        self._editor, self._kueue = editor, kueue

    def _is_kueues(self, job: Json) -> bool:
        return self._kueue.returns and keys.LOCAL_QUEUE in labels_of(job)

    async def settle_work(self) -> None:
        """While the policies still keep new work from starting."""
        editor, found = self._editor, await survey(self._editor.api)
        mirrors = await editor.api.items(WORKLOADS, labelSelector=f"{MADE_BY}=moorage")
        await editor.for_each(mirrors, editor.delete, "deleted")
        holds = await find_held_work(editor.api, found)
        await self._suspend_unstarted(found, holds)
        resizing = (each for each in found.jobs if self._is_kueues(each) and _resizes(each) and not is_suspended(each))
        await editor.for_each(resizing, partial(self._keep_granted_size, found), "gets the size that it runs with")
        # A Kueue that is active, as after a takeover that was cut short, has current Workloads but knows of no hold.
        if not self._kueue.is_active:
            await editor.edit_all(found.jobs, edits.forget_start, "", "/status")
        await readmit(editor, found, holds, only_holds=self._kueue.is_active)
        if self._kueue.was_taken_over:
            await editor.edit_all(found.objects, conversion.respell, "has the field names of its stored version")
        everything = (*found.objects, *found.jobs, *found.sets, *found.pods)
        await editor.edit_all(everything, partial(edits.give_back, self._kueue.returns), "is as the takeover found it")
        await self._remove_rank_annotations(found)
        warned = (each for each in found.pods if label_names.LEAVE_AT in annotations_of(each))
        await editor.edit_all(warned, _withdraw_notice, "had notice, and runs on")
        uncounted = list(filter(_is_uncounted, found.pods)) if self._kueue.returns else []
        editor.say_of(uncounted, "runs on outside Kueue's quota")

    async def _keep_granted_size(self, found: Survey, job: Json) -> bool:
        """Or the pods that Moorage had no room for would start outside Kueue's quota."""
        uid, changed = job["metadata"]["uid"], False
        for item in filter(None, (job, found.companions.get(uid))):
            lower = partial(suspendable()[item["kind"]].lower_to_bound, pods=found.pods_of.get(uid, []))
            changed |= await self._editor.edit(item, lower)
        return changed

    async def _suspend_unstarted(self, found: Survey, holds: HeldWork) -> None:
        """Jobs that were resumed and have no pod on a node, if they are held or go back to Kueue's line."""

        def must_wait(job: Json) -> bool:
            pods = found.pods_of.get(job["metadata"]["uid"], ())
            if is_suspended(job) or not all(map(_waits_for_moorage, pods)):
                return False
            return holds.is_held(job) or (self._is_kueues(job) and not self._kueue.is_active and bool(pods))

        unstarted = filter(must_wait, found.jobs)
        await self._editor.edit_all(unstarted, partial(_suspend, True), "had yet to start, and waits")

    async def _remove_rank_annotations(self, found: Survey) -> None:
        """Pods that name Moorage as their scheduler keep their ranks, by which it would know them again."""

        def is_foreign(pod: Json) -> bool:
            return not labels_of(pod).keys().isdisjoint((label_names.KUEUE_MANAGED, label_names.KUEUE_POD_SET))

        def is_free(pod: Json) -> bool:
            return is_foreign(pod) and not _names_moorage(pod)

        running = (each for each in found.jobs if not is_suspended(each))
        jobs = [each for each in running if all(map(is_free, found.pods_of.get(each["metadata"]["uid"], ())))]
        pods = [pod for each in jobs for pod in found.pods_of.get(each["metadata"]["uid"], ())]
        pods += [each for each in found.pods if is_free(each) and not is_of_a_job(each)]
        await self._editor.edit_all((*pods, *jobs), edits.remove_rank_annotations, "")

    async def free_work(self, *, resume: bool) -> list[str]:
        """Once the policies are gone. Returns a line for each object that must be created again."""
        editor, found = self._editor, await survey(self._editor.api)
        holds = await find_held_work(editor.api, found)
        waiting = [each for each in found.jobs if is_suspended(each) and not self._is_kueues(each)]
        if resume:
            await editor.edit_all(() if self._kueue.returns else waiting, _lift_kueues_gates, "")
            free = (each for each in waiting if not holds.must_not_start(each))
            await editor.edit_all(free, partial(_suspend, False), "resumed, for kube-scheduler to run")
        editor.say_of([each for each in waiting if is_suspended(each)], "stays suspended until you resume it")
        pending = [each for each in found.pods if _waits_for_moorage(each) and not has_exited(each)]
        # A Job that runs on needs all of its pods, whether it is held or not.
        running = (each["metadata"]["uid"] for each in found.jobs if not is_suspended(each))
        needed = {pod["metadata"]["uid"] for uid in running for pod in found.pods_of.get(uid, ())}
        kept = {each["metadata"]["uid"] for each in filter(holds.must_not_start, pending)} - needed
        editor.say_of([each for each in pending if each["metadata"]["uid"] in kept], "is held, and stays pending")
        pending = [each for each in pending if each["metadata"]["uid"] not in kept]
        stranded = list(filter(_names_moorage, pending))
        orphaned = resume and self._kueue.was_taken_over and not self._kueue.returns
        lift = partial(edits.lift_gates, label_names.GATES if orphaned else (label_names.GATE,))
        await editor.edit_all((each for each in pending if not _names_moorage(each)), lift, "left to kube-scheduler")
        owned = (each for each in stranded if _is_made_again(each))
        await editor.for_each(owned, self._replace, "was pending, and is deleted for its controller to make again")
        fixed = (each for each in found.jobs if any(map(_names_moorage, templates_of(each))))
        bare = (each for each in stranded if not _is_made_again(each))
        lines = [f"{title(each)} waits for the scheduler moorage. Create it again." for each in bare]
        return lines + [f"{title(each)} names the scheduler moorage. Create it again without that." for each in fixed]

    async def _replace(self, pod: Json) -> bool:
        """No pod can change its scheduler."""
        await self._editor.edit(pod, _untrack)
        return not is_bound(pod) and await self._editor.delete(pod, "resourceVersion")
