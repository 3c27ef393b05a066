"""Reads Kueue's topology annotations, and Kubernetes' own topology constraints."""

import json
from collections import Counter

from moorage.manifests import keys
from moorage.manifests.parsing.fields import Field, advice
from moorage.manifests.parsing.shapes import check_shape, names
from moorage.model.fleet import PodSet, Slice, TopologyRequest
from moorage.model.value import replace


def _level(field: Field) -> str:
    return field.required().text() if field.given else ""


def _listed_slices(field: Field) -> tuple[Slice, ...]:
    try:
        listed = Field(json.loads(field.text()), field.where, field.steps)
    except (ValueError, RecursionError):
        raise field.error('is not JSON. Write it as [{"topology": "LEVEL", "size": 4}].') from None
    check_shape(listed, [names("topology size")])
    return tuple(
        Slice(each["topology"].required().text(), each["size"].required().integer(least=1))
        for each in listed.required().items()
    )


def _slices(annotations: Field, default_size: int) -> tuple[Slice, ...]:
    level, size, listed = annotations[keys.SLICE_LEVEL], annotations[keys.SLICE_SIZE], annotations[keys.SLICES]
    if listed.given and (level.given or size.given):
        raise listed.error(f"cannot go with {keys.SLICE_LEVEL} or {keys.SLICE_SIZE}. Keep one form.")
    if listed.given:
        return _listed_slices(listed)
    if size.given and not level.given:
        raise size.error(f"needs {keys.SLICE_LEVEL} beside it.")
    if level.given and not (size.given or default_size):
        raise level.error(f"needs {keys.SLICE_SIZE} beside it.")
    return (Slice(_level(level), size.digits(least=1) if size.given else default_size),) if level.given else ()


def topology_from(annotations: Field, default_slice_size: int = 0) -> TopologyRequest:
    for key, entry in annotations.entries().items():
        if key.startswith(keys.POD_SET) and key not in keys.TOPOLOGY:
            raise entry.error(f"unknown annotation. {advice(key, keys.TOPOLOGY)}")
    chosen = [key for key in (keys.REQUIRED, keys.PREFERRED) if annotations[key].given]
    if annotations[keys.UNCONSTRAINED].is_true():
        chosen.append(keys.UNCONSTRAINED)
    if len(chosen) > 1:
        raise annotations[chosen[1]].error(f"cannot go with {chosen[0]}. Keep one.")
    return TopologyRequest(
        required=_level(annotations[keys.REQUIRED]),
        preferred=_level(annotations[keys.PREFERRED]),
        slices=_slices(annotations, default_slice_size),
        group=annotations[keys.POD_SET_GROUP].text(),
    )


def constraint_keys(constraints: Field) -> tuple[str, ...]:
    """Reads the `schedulingConstraints` of a Job or a PodGroup: node labels whose value all its pods must share."""
    return tuple(dict.fromkeys(each["key"].required().text() for each in constraints["topology"].items()))


def within_one_domain(asked: TopologyRequest, levels: tuple[str, ...]) -> TopologyRequest | None:
    """None if one request cannot say both. A required level spans the fewest domains too, as a preferred one does."""
    if len(levels) != 1 or asked.required not in ("", levels[0]):
        return None
    return replace(asked, required=levels[0], preferred="")


def with_exclusive_domains(asked: TopologyRequest, level: str, size: int, count: int) -> TopologyRequest | None:
    """Gives each run of `size` pods a domain to itself. None if one request cannot say both."""
    exclusive = (*asked.exclusive, level)
    if size == count and (whole := within_one_domain(asked, (level,))):
        return replace(whole, exclusive=exclusive)
    own = Slice(level, size)
    if asked.group or asked.required == level or any(each.level == level and each != own for each in asked.slices):
        return None
    slices = sorted(dict.fromkeys((own, *asked.slices)), key=lambda each: -each.size)
    return replace(asked, slices=tuple(slices), exclusive=exclusive)


def topology_origins(annotations: Field) -> dict[str, Field]:
    """Where each part of a pod set's topology request was written."""

    def first(*candidates: str) -> Field:
        return next((annotations[key] for key in candidates if annotations[key].given), annotations)

    sliced = annotations[keys.SLICE_LEVEL].given or annotations[keys.SLICES].given
    return {
        # With slices, an error about a level may be about any of several annotations.
        "topology": annotations if sliced else first(keys.REQUIRED, keys.PREFERRED),
        "topology.slices": first(keys.SLICES, keys.SLICE_SIZE, keys.SLICE_LEVEL),
        "topology.group": first(keys.POD_SET_GROUP),
    }


def sharing_domains(pod_sets: list[PodSet]) -> list[PodSet]:
    """Puts the pod sets that name the same level in one topology group."""

    def request(pod_set: PodSet) -> str:
        topology = pod_set.topology
        if topology.group or topology.slices or not (topology.required or topology.preferred):
            return ""
        return f"required:{topology.required}" if topology.required else f"preferred:{topology.preferred}"

    askers = Counter(filter(None, map(request, pod_sets)))
    return [
        replace(each, topology=replace(each.topology, group=request(each))) if askers[request(each)] > 1 else each
        for each in pod_sets
    ]
