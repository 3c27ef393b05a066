"""Says which workload each part belongs to, and which parts each workload has."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from moorage.model.value import replace
from moorage.model.workload import StopCause, Workload, WorkloadState
from moorage_k8s.core.model.job_objects import GROUP, POD_GROUP, Group, Owner, Part
from moorage_k8s.core.model.related_objects import Surroundings, find
from moorage_k8s.core.workloads.assembly import alone, label_of, together, with_children


class Parts:
    """Every queued object. One that is deleted stays until admission has heard how it ended."""

    def __init__(self) -> None:
        self.by_key: dict[str, Part] = {}
        # By the uid of their parent, or by their group.
        self._under: dict[str | Group, dict[str, Part]] = {}

    def under(self, above: str | Group) -> Iterable[Part]:
        return self._under[above].values() if above in self._under else ()

    def put(self, part: Part) -> None:
        old = self.by_key.get(part.key)
        if old and _above(old) != _above(part):
            self.drop(old.key)
        self.by_key[part.key] = part
        if above := _above(part):
            self._under.setdefault(above, {})[part.key] = part

    def drop(self, key: str) -> None:
        if above := _above(self.by_key.pop(key)):
            del self._under[above][key]
            if not self._under[above]:
                del self._under[above]


def _above(part: Part) -> str | Group:
    return part.parent or (part.membership.group if part.membership else "")


def _keeps_its_members(workload: Workload) -> bool:
    """A group that was ended on purpose does, or they would be queued again as a new one."""
    status = workload.status
    on_purpose = status.stop is not None and status.stop.cause in (StopCause.CANCELLED, StopCause.TIME_LIMIT)
    return not status.state.finished or (on_purpose and not status.forget_at_ms)


class Roster:
    """A part is a workload under its own uid, unless it is in a group. A group gets a new uid for each life."""

    def __init__(
        self, parts: Parts, around: Surroundings, workloads: Mapping[str, Workload], new_uid: Callable[[], str]
    ) -> None:
        self._parts, self._around, self._workloads, self._new_uid = parts, around, workloads, new_uid
        self._current: dict[Group, str] = {}
        self._groups: dict[str, Group] = {}
        # Pods beyond their gang's least size, each of which is a workload of its own.
        self._extras: set[str] = set()

    def hear(self, workload: Workload) -> list[str]:
        """Takes in a decision. Returns the keys of the parts that it sets free."""
        spec = workload.spec
        if spec.kind not in (GROUP, POD_GROUP):
            return []
        group = self._groups[spec.uid] = Group(spec.kind, spec.namespace, spec.name)
        if _keeps_its_members(workload):
            self._current[group] = spec.uid
        elif self._current.get(group) == spec.uid:
            del self._current[group]
            return [part.key for part in self._parts.under(group) if not part.ended]
        return []

    def _is_alone(self, part: Part) -> bool:
        if not part.membership or part.key in self._workloads or part.key in self._extras:
            return True
        return part.seat is not None and part.seat.workload == part.key

    def resolve(self, key: str) -> str:
        """The uid of the workload that a part or a pod's key is about."""
        part = self._parts.by_key.get(key)
        if part and part.parent:
            return self.resolve(part.parent)
        if not part or not part.membership or self._is_alone(part):
            return key
        group = part.membership.group
        if part.seat:
            self._groups.setdefault(part.seat.workload, group)
            return part.seat.workload
        if group not in self._current:
            # An adoption that was cut short has given some members a uid that admission never heard of.
            seats = (each.seat for each in self._parts.under(group) if each.seat and not each.ended)
            begun = (seat.workload for seat in seats if seat.workload not in self._workloads)
            self._current[group] = next((uid for uid in begun if uid not in self._parts.by_key), "") or self._new_uid()
            self._groups[self._current[group]] = group
        return self._current[group]

    def _size(self, group: Group) -> int:
        for part in self._parts.under(group):
            if (member := part.membership) and not part.deleted:
                declared = find(self._around.pod_groups.get(member.declared_in, {}), group.namespace, group.name)
                if size := member.size or (declared.least_size if declared else 0):
                    return size
        return 0

    def _members(self, uid: str, group: Group) -> Iterator[Part]:
        known = self._workloads.get(uid)
        current = self._current.get(group) == uid
        for part in self._parts.under(group):
            if part.seat:
                belongs = part.seat.workload == uid
            elif part.ended:
                names = (each.name for each in known.spec.pod_sets) if known and group.kind == GROUP else ()
                belongs = any(name.startswith(label_of(part)) for name in names)
            else:
                belongs = current and not self._is_alone(part)
            if belongs:
                yield with_children(part, self._parts.under(part.key))

    def _split(self, uid: str, group: Group, size: int) -> tuple[list[Part], list[Part]]:
        """The members, oldest first, and the pods for which the gang has no place."""
        members = sorted(self._members(uid, group), key=lambda part: part.spec.created_at_ms if part.spec else 0)
        if group.kind != POD_GROUP or not size:
            return members, []
        placed = sum(
            bool(part.seat and (part.outcome.succeeded if part.outcome else not part.deleted)) for part in members
        )
        surplus = [part for part in members if not part.seat][max(0, size - placed) :]
        keys = {part.key for part in surplus}
        return [part for part in members if part.key not in keys], surplus

    def owner(self, uid: str) -> Owner | None:
        group = self._groups.get(uid)
        if group is None:
            part = self._parts.by_key.get(uid)
            return alone(with_children(part, self._parts.under(uid))) if part else None
        size = self._size(group)
        members, others = self._split(uid, group, size)
        surplus = tuple(part.subject for part in others if part.membership and not part.membership.declared_in)
        return replace(together(uid, group, members, size, self._workloads.get(uid)), surplus=surplus)

    def free_extras(self, uid: str) -> list[str]:
        """Once a gang of a least size runs, its other pods are queued one by one. Returns their keys."""
        group, known = self._groups.get(uid), self._workloads.get(uid)
        if not (group and known and known.status.state is WorkloadState.RUNNING):
            return []
        surplus = self._split(uid, group, self._size(group))[1]
        keys = [part.key for part in surplus if part.membership and part.membership.declared_in]
        self._extras.update(keys)
        return keys

    def homes(self, uid: str, owner: Owner | None) -> set[str]:
        """The keys under which the workload's pods are found."""
        keys = {uid, *(part.key for part in owner.parts)} if owner else {uid}
        return keys | {child.key for key in keys for child in self._parts.under(key)}

    def needless(self, uid: str, *, over: bool) -> list[Part]:
        """The deleted parts that say nothing more about the workload. Success does, until it is over."""
        group, own = self._groups.get(uid), self._parts.by_key.get(uid)
        parts = [each for each in self._parts.under(group) if not self._is_alone(each)] if group else []
        parts = [each for each in parts if not each.seat or each.seat.workload == uid]
        keys = (uid, *(each.key for each in parts))
        children = [child for key in keys for child in self._parts.under(key) if child.deleted]
        if over:
            return children + [each for each in (*parts, own) if each and each.deleted]
        return children + [each for each in parts if each.deleted and not (each.outcome and each.outcome.succeeded)]

    def forget(self, uid: str) -> None:
        self._extras.discard(uid)
        if (group := self._groups.pop(uid, None)) and self._current.get(group) == uid:
            del self._current[group]
