"""Brings Kueue's Workloads up to date with what Moorage has done, before Kueue's controller sees them.

Kueue stops a running Job or pod that has no admitted Workload, and starts a waiting one that has.
"""

from functools import partial

from moorage.manifests import keys
from moorage_k8s import marks
from moorage_k8s.api import NODES, Resource
from moorage_k8s.cluster import now_ms
from moorage_k8s.core.notices import stamp
from moorage_k8s.definitions import RESOURCES
from moorage_k8s.editing import Editor
from moorage_k8s.fields import Json, annotations_of, conditions_of, labels_of
from moorage_k8s.kueue import admissions, edits, workloads
from moorage_k8s.kueue.survey import Survey, has_exited, is_bound, is_suspended, stored_version

_PRIORITY_CLASSES = Resource("scheduling.k8s.io", ("v1",), "priorityclasses", "PriorityClass")


def is_kept_back(job: Json) -> bool:
    """Held, cancelled, or suspended by its owner while it ran."""
    notes = annotations_of(job)
    held = notes.get(keys.HOLD, "false").lower() != "false"
    return held or marks.CANCELLED in notes or (is_suspended(job) and marks.ATTEMPT in notes)


def _set_active(active: bool, workload: Json) -> None:
    if workloads.is_active(workload) != active:
        workload["spec"]["active"] = active


class _Readmission:
    def __init__(self, editor: Editor, found: Survey, books: admissions.Books) -> None:
        self._editor, self._found, self._books, self._stamp = editor, found, books, stamp(now_ms())
        # Running work that Kueue could not admit, and the label by which it would claim it.
        self.unfit: list[tuple[Json, str]] = []

    async def _workload(self, owner: Json) -> Json:
        """Its own, unless the Job has been resized or moved to another queue since."""
        editor, new = self._editor, self._books.workload_for(owner)
        old = self._found.workloads.get(owner["metadata"]["uid"])

        def gist(workload: Json) -> object:
            spec = workload["spec"]
            return spec.get("queueName"), [each["count"] for each in spec["podSets"] if "minCount" not in each]

        if old and gist(old) == gist(new):
            return old
        if old:
            await editor.edit(old, edits.retire_finalizer)
            await editor.delete(old)
        await editor.create(new)
        return new

    async def _admit(self, workload: Json, pods: list[Json]) -> bool:
        conditions = conditions_of(workload)
        if "Admitted" in conditions and "Evicted" not in conditions and not any(map(edits.was_bound_by_moorage, pods)):
            return False
        queue = self._books.cluster_queue(workload["metadata"]["namespace"], workload["spec"]["queueName"])
        assert queue
        await self._editor.edit(workload, partial(_set_active, True))
        return await self._editor.edit(workload, partial(self._books.admit, queue, pods, self._stamp), "/status")

    def _has_queue(self, owner: Json) -> bool:
        return bool(
            self._books.cluster_queue(owner["metadata"]["namespace"], labels_of(owner).get(keys.LOCAL_QUEUE, ""))
        )

    async def running_job(self, job: Json) -> bool:
        if not self._has_queue(job):
            self.unfit.append((job, keys.LOCAL_QUEUE))
            return False
        pods = list(filter(is_bound, self._found.pods_of.get(job["metadata"]["uid"], ())))
        return await self._admit(await self._workload(job), pods)

    async def waiting_job(self, job: Json) -> bool:
        if not (is_kept_back(job) or job["metadata"]["uid"] in self._found.workloads):
            return False
        workload = await self._workload(job)
        # One that the takeover never reached has no hold to show that it was deactivated.
        active = not is_kept_back(job) and (workloads.is_active(workload) or marks.TAKEN_OVER in annotations_of(job))
        changed = await self._editor.edit(workload, partial(_set_active, active))
        return await self._editor.edit(workload, partial(admissions.evict, self._stamp), "/status") or changed

    async def running_pods(self, pods: list[Json]) -> bool:
        """They are one pod, or those of one group."""
        workload, alone = self._found.workloads.get(pods[0]["metadata"]["uid"]), not _group_of(pods[0])
        if not (self._has_queue(pods[0]) and (workload or alone)):
            self.unfit += [(each, marks.KUEUE_MANAGED) for each in pods]
            return False
        return await self._admit(workload if workload and not alone else await self._workload(pods[0]), pods)


def _group_of(pod: Json) -> str:
    return (labels_of(pod) | annotations_of(pod)).get(keys.GROUP_NAME, "")


async def readmit(editor: Editor, found: Survey) -> None:
    definition = next((each for each in found.definitions if each["spec"]["names"]["kind"] == "Workload"), None)
    if not definition:
        return
    nodes = {each["metadata"]["name"]: labels_of(each) for each in await editor.api.items(NODES)}
    config = [item for each in RESOURCES for item in found.of_kind(each.kind)] + await editor.api.items(
        _PRIORITY_CLASSES
    )
    work = _Readmission(editor, found, admissions.Books(stored_version(definition), config, nodes))
    jobs = [each for each in found.jobs if keys.LOCAL_QUEUE in labels_of(each)]
    groups: dict[object, list[Json]] = {}
    for pod in found.pods:
        if marks.KUEUE_MANAGED in labels_of(pod) and is_bound(pod) and not has_exited(pod):
            groups.setdefault((pod["metadata"]["namespace"], _group_of(pod) or pod["metadata"]["uid"]), []).append(pod)
    by_first = {pods[0]["metadata"]["uid"]: pods for pods in groups.values()}
    admitted = "runs on, admitted in Kueue's books"
    await editor.for_each((each for each in jobs if not is_suspended(each)), work.running_job, admitted)
    firsts = (pods[0] for pods in by_first.values())
    await editor.for_each(firsts, lambda first: work.running_pods(by_first[first["metadata"]["uid"]]), admitted)
    await editor.for_each(
        filter(is_suspended, jobs), work.waiting_job, "back in Kueue's line, or deactivated if it is held"
    )
    for label in (keys.LOCAL_QUEUE, marks.KUEUE_MANAGED):
        unfit = (item for item, claim in work.unfit if claim == label)
        drop = partial(_drop_label, label)
        await editor.edit_all(unfit, drop, f"runs on without the label {label}, as Kueue could not admit it")


def _drop_label(label: str, item: Json) -> None:
    labels_of(item).pop(label, None)
