"""Says which workload each job object belongs to, and which job objects each workload has."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from moorage.model.value import replace
from moorage.model.workload import StopCause, Workload, WorkloadState
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.job_objects import (
    GROUP,
    GROUP_KINDS,
    POD_GROUP,
    Group,
    JobObject,
    WorkloadOwner,
    controller_keys_of,
    pod_set_prefix,
)
from moorage_k8s.core.model.related_objects import RelatedObjects, find
from moorage_k8s.core.workloads.assembly import owner_of_group, owner_of_one, with_children


class JobObjectIndex:
    """Every queued object. One that is deleted stays until admission has heard how it ended."""

    def __init__(self) -> None:
        self.by_key: dict[str, JobObject] = {}
        # By the uid of their parent, or by their group.
        self._under: dict[str | Group, dict[str, JobObject]] = {}
        # By a key that only pods have: that of their object.
        self.keys_of_pods: dict[str, str] = {}

    def under(self, above: str | Group) -> Iterable[JobObject]:
        return self._under[above].values() if above in self._under else ()

    def put(self, obj: JobObject) -> None:
        old = self.by_key.get(obj.key)
        if old and _above(old) != _above(obj):
            self.drop(old.key)
        elif old and old.replica_groups != obj.replica_groups:
            self._drop_pod_keys(old)
        self.by_key[obj.key] = obj
        self.keys_of_pods |= dict.fromkeys(controller_keys_of(obj.replica_groups) - {obj.key}, obj.key)
        if above := _above(obj):
            self._under.setdefault(above, {})[obj.key] = obj

    def drop(self, key: str) -> None:
        self._drop_pod_keys(obj := self.by_key.pop(key))
        unindex(self._under, _above(obj), key)

    def _drop_pod_keys(self, obj: JobObject) -> None:
        for key in controller_keys_of(obj.replica_groups):
            if self.keys_of_pods.get(key) == obj.key:
                del self.keys_of_pods[key]


def _above(obj: JobObject) -> str | Group:
    return obj.parent or (obj.membership.group if obj.membership else "")


def _keeps_its_members(workload: Workload) -> bool:
    """A group that was ended on purpose does, or they would be queued again as a new one."""
    status = workload.status
    on_purpose = status.stop is not None and status.stop.cause in (StopCause.CANCELLED, StopCause.TIME_LIMIT)
    return not status.state.finished or (on_purpose and not status.forget_at_ms)


class OwnerIndex:
    """A job object is a workload under its own uid, unless it is in a group. A group gets a new uid when it forms."""

    def __init__(
        self,
        objects: JobObjectIndex,
        related: RelatedObjects,
        workloads: Mapping[str, Workload],
        new_uid: Callable[[], str],
    ) -> None:
        self._objects, self._related, self._workloads, self._new_uid = objects, related, workloads, new_uid
        self._current: dict[Group, str] = {}
        self._groups: dict[str, Group] = {}
        # Pods beyond their gang's least size, each of which is a workload of its own.
        self._extras: set[str] = set()

    def on_decision(self, workload: Workload) -> list[str]:
        """Returns the keys of the members that outlive a finished group, and now form a new one."""
        spec = workload.spec
        if spec.kind not in GROUP_KINDS:
            return []
        group = self._groups[spec.uid] = Group(spec.kind, spec.namespace, spec.name)
        if _keeps_its_members(workload):
            self._current[group] = spec.uid
        elif self._current.get(group) == spec.uid:
            del self._current[group]
            return [obj.key for obj in self._objects.under(group) if not obj.ended]
        return []

    def _is_alone(self, obj: JobObject) -> bool:
        if not obj.membership or obj.key in self._workloads or obj.key in self._extras:
            return True
        return obj.assignment is not None and obj.assignment.workload == obj.key

    def resolve(self, key: str) -> str:
        """The uid of the workload that a job object's key, or a pod's, belongs to."""
        key = self._objects.keys_of_pods.get(key, key)
        obj = self._objects.by_key.get(key)
        if obj and obj.parent:
            return self.resolve(obj.parent)
        if not obj or not obj.membership or self._is_alone(obj):
            return key
        group = obj.membership.group
        if obj.assignment:
            self._groups.setdefault(obj.assignment.workload, group)
            return obj.assignment.workload
        if group not in self._current:
            # An adoption that was cut short has given some members a uid that admission never heard of.
            assignments = (each.assignment for each in self._objects.under(group) if each.assignment and not each.ended)
            begun = (assignment.workload for assignment in assignments if assignment.workload not in self._workloads)
            unfinished_adoption = next((uid for uid in begun if uid not in self._objects.by_key), "")
            self._current[group] = unfinished_adoption or self._new_uid()
            self._groups[self._current[group]] = group
        return self._current[group]

    def _size(self, group: Group) -> int:
        for obj in self._objects.under(group):
            if (member := obj.membership) and not obj.deleted:
                declared = find(self._related.pod_groups.get(member.declared_in, {}), group.namespace, group.name)
                if size := member.size or (declared.least_size if declared else 0):
                    return size
        return 0

    def _members(self, uid: str, group: Group) -> Iterator[JobObject]:
        known = self._workloads.get(uid)
        current = self._current.get(group) == uid
        for obj in self._objects.under(group):
            if obj.assignment:
                belongs = obj.assignment.workload == uid
            elif obj.ended:
                names = (each.name for each in known.spec.pod_sets) if known and group.kind == GROUP else ()
                belongs = any(name.startswith(pod_set_prefix(obj)) for name in names)
            else:
                belongs = current and not self._is_alone(obj)
            if belongs:
                yield with_children(obj, self._objects.under(obj.key))

    def _split(self, uid: str, group: Group, size: int) -> tuple[list[JobObject], list[JobObject]]:
        """The members, oldest first, and the pods for which the gang has no place."""
        members = sorted(self._members(uid, group), key=lambda obj: obj.spec.created_at_ms if obj.spec else 0)
        if group.kind != POD_GROUP or not size:
            return members, []
        bound = (obj for obj in members if obj.assignment)
        placed = sum(obj.outcome.succeeded if obj.outcome else not obj.deleted for obj in bound)
        surplus = [obj for obj in members if not obj.assignment][max(0, size - placed) :]
        keys = {obj.key for obj in surplus}
        return [obj for obj in members if obj.key not in keys], surplus

    def owner(self, uid: str) -> WorkloadOwner | None:
        group = self._groups.get(uid)
        if group is None:
            obj = self._objects.by_key.get(uid)
            return owner_of_one(with_children(obj, self._objects.under(uid))) if obj else None
        size = self._size(group)
        members, others = self._split(uid, group, size)
        surplus = tuple(obj.subject for obj in others if obj.membership and not obj.membership.declared_in)
        return replace(owner_of_group(uid, group, members, size, self._workloads.get(uid)), surplus=surplus)

    def release_extras(self, uid: str) -> list[str]:
        """Once a gang of a least size runs, its other pods are queued one by one. Returns their keys."""
        group, known = self._groups.get(uid), self._workloads.get(uid)
        if not (group and known and known.status.state is WorkloadState.RUNNING):
            return []
        surplus = self._split(uid, group, self._size(group))[1]
        keys = [obj.key for obj in surplus if obj.membership and obj.membership.declared_in]
        self._extras.update(keys)
        return keys

    def controller_keys(self, uid: str, owner: WorkloadOwner | None) -> set[str]:
        """The keys under which the workload's pods are found."""
        keys = {uid, *(obj.key for obj in owner.objects)} if owner else {uid}
        keys |= {child.key for key in keys for child in self._objects.under(key)}
        return keys.union(*(controller_keys_of(obj.replica_groups) for obj in (owner.objects if owner else ())))

    def removable(self, uid: str, *, over: bool) -> list[JobObject]:
        """The deleted job objects that can be forgotten. One that succeeded counts until the workload is over."""
        group, own = self._groups.get(uid), self._objects.by_key.get(uid)
        objects = [each for each in self._objects.under(group) if not self._is_alone(each)] if group else []
        objects = [each for each in objects if not each.assignment or each.assignment.workload == uid]
        keys = (uid, *(each.key for each in objects))
        children = [child for key in keys for child in self._objects.under(key) if child.deleted]
        if over:
            return children + [each for each in (*objects, own) if each and each.deleted]
        return children + [each for each in objects if each.deleted and not (each.outcome and each.outcome.succeeded)]

    def forget(self, uid: str) -> None:
        self._extras.discard(uid)
        if (group := self._groups.pop(uid, None)) and self._current.get(group) == uid:
            del self._current[group]
