"""Reads pods that have no node yet: bare ones, and Kueue's pod groups."""

from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, Reading
from moorage.manifests.templates import Template, template_from, unsupported_in
from moorage.manifests.topology import sharing_domains
from moorage.manifests.workloads import destination_of, workload_from
from moorage.model.value import fingerprint, replace
from moorage.model.workload import WorkloadSpec


def group_name(pod: Field) -> Field:
    annotation = pod["metadata"]["annotations"][keys.GROUP_NAME]
    return annotation if annotation.given else pod["metadata"]["labels"][keys.GROUP_NAME]


def group_index(pod: Field) -> Field:
    meta = pod["metadata"]
    return meta["labels"][meta["annotations"][keys.GROUP_INDEX_LABEL].text(keys.GROUP_INDEX)]


def pod_from(root: Field, kind: str = "Pod") -> Reading[WorkloadSpec]:
    """With the kind PodGroup, it is read as one member of a group."""
    return workload_from(root, kind, [template_from(root, "main", 1, root, {})])


def _total(pod: Field) -> Field:
    return pod["metadata"]["annotations"][keys.GROUP_COUNT]


def _by_index(members: list[Field]) -> list[Field]:
    """Without indexes, members keep the order in which they were written."""
    if not any(group_index(pod).given for pod in members):
        return members
    seats: dict[int, Field] = {}
    for pod in members:
        index = group_index(pod).digits()
        if index >= len(members):
            raise group_index(pod).error(f"{index} is too high for {len(members)} pods. Count from 0.")
        if seats.setdefault(index, pod) is not pod:
            raise group_index(pod).error(f"another pod of the group has the index {index}.")
    return [seats[index] for index in range(len(members))]


def _alike(members: list[Field]) -> list[dict[int, Template]]:
    """The members that ask for the same, by index."""
    alike: dict[bytes, dict[int, Template]] = {}
    for index, pod in enumerate(members):
        template = template_from(pod, f"from-{index}", 1, _total(pod), {})
        unsupported = [field.path for field in unsupported_in(template, [])]
        alike.setdefault(fingerprint((replace(template.pod_set, name=""), unsupported)), {})[index] = template
    return list(alike.values())


def _pod_sets(members: list[Field]) -> list[Template]:
    """Each set is named after its first member's index."""
    firsts = ((same[min(same)], len(same)) for same in _alike(members))
    return [with_fields(first, pod_set=replace(first.pod_set, count=count)) for first, count in firsts]


def member_indexes(members: list[Field]) -> tuple[int, ...]:
    """The index in the group of each pod, pod set after pod set."""
    return tuple(index for same in _alike(_by_index(members)) for index in same)


def pod_group_from(members: list[Field]) -> Reading[WorkloadSpec]:
    for pod in members:
        if (total := _total(pod).digits(least=1)) != len(members):
            raise _total(pod).error(f"is {total}, but the files hold {len(members)} of the group's pods.")
        if destination_of([pod]) != destination_of([members[0]]):
            raise pod["metadata"]["labels"].error("names another queue than the group's first pod. Use one queue.")
    members = _by_index(members)
    apart = _pod_sets(members)
    shared = sharing_domains([each.pod_set for each in apart])
    templates = [with_fields(each, pod_set=pod_set) for each, pod_set in zip(apart, shared, strict=True)]
    return workload_from(members[0], "PodGroup", templates, name=group_name(members[0]), between=members[1:])
