"""Reads pods that have no node yet: bare ones, and Kueue's pod groups."""

from collections import Counter
from dataclasses import replace as with_fields

from moorage.manifests import keys
from moorage.manifests.fields import Field, Reading
from moorage.manifests.templates import Template, template_from, unsupported_in
from moorage.manifests.workloads import destination_of, workload_from
from moorage.model.value import fingerprint, replace
from moorage.model.workload import WorkloadSpec


def group_name(pod: Field) -> Field:
    annotation = pod["metadata"]["annotations"][keys.GROUP_NAME]
    return annotation if annotation.given else pod["metadata"]["labels"][keys.GROUP_NAME]


def group_index(pod: Field) -> Field:
    meta = pod["metadata"]
    return meta["labels"][meta["annotations"][keys.GROUP_INDEX_LABEL].text(keys.GROUP_INDEX)]


def pod_from(root: Field) -> Reading[WorkloadSpec]:
    return workload_from(root, "Pod", [template_from(root, "main", 1, root, {})])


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


def _sharing_domains(templates: list[Template]) -> list[Template]:
    """Puts the pod sets that name the same level in one topology group."""

    def request(template: Template) -> str:
        topology = template.pod_set.topology
        if topology.group or topology.slices or not (topology.required or topology.preferred):
            return ""
        return f"required:{topology.required}" if topology.required else f"preferred:{topology.preferred}"

    def grouped(template: Template) -> Template:
        topology = replace(template.pod_set.topology, group=request(template))
        return with_fields(template, pod_set=replace(template.pod_set, topology=topology))

    askers = Counter(filter(None, map(request, templates)))
    return [grouped(template) if askers[request(template)] > 1 else template for template in templates]


def pod_group_from(members: list[Field]) -> Reading[WorkloadSpec]:
    for pod in members:
        if (total := _total(pod).digits(least=1)) != len(members):
            raise _total(pod).error(f"is {total}, but the files hold {len(members)} of the group's pods.")
        if destination_of([pod]) != destination_of([members[0]]):
            raise pod["metadata"]["labels"].error("names another queue than the group's first pod. Use one queue.")
    members = _by_index(members)
    templates = _sharing_domains(_pod_sets(members))
    return workload_from(members[0], "PodGroup", templates, name=group_name(members[0]), between=members[1:])
