"""Writes the CEL that the policies share.

A holder is an expression for something with metadata, such as `object.spec.template`. A patch is an expression for a
list of JSONPatch operations. All the patches of a policy see the object as it came, so a map is opened once, first.
"""

import json
import re
from collections.abc import Iterable

from moorage.manifests import keys
from moorage.manifests.kinds.expressions import EACH_ENTRY, EACH_ITEM
from moorage.model.accelerators import Accelerators
from moorage.model.fleet import DEVICE_CLASS_RESOURCE
from moorage_k8s.core import label_names

LABELS, ANNOTATIONS = "labels", "annotations"
USER = "request.userInfo.username"
FIELD_MANAGER = "(has(request.options.fieldManager) ? request.options.fieldManager : '')"
BY_PARENT = f"'{keys.BY_PARENT}'"


def either(tests: Iterable[str]) -> str:
    return f"({' || '.join(tests)})"


def old(holder: str) -> str:
    return holder.replace("object", "oldObject", 1)


def of_old_object(expression: str) -> str:
    return re.sub(r"(?<![\w.?])object\b", "oldObject", expression)


def all_of(holder: str, field: str) -> str:
    return f"{holder}.?metadata.?{field}.orValue({{}})"


def optional(holder: str, field: str, key: str) -> str:
    return f"{holder}.?metadata.?{field}[?'{key}']"


def flag(holder: str, path: tuple[str, ...]) -> str:
    """A boolean under the holder's spec, which is false if it is missing."""
    return f"{holder}.{'.?'.join(path)}.orValue(false)"


def has(holder: str, field: str, key: str) -> str:
    return f"{optional(holder, field, key)}.hasValue()"


def queued(*holders: str) -> str:
    return either(has(holder, LABELS, key) for holder in holders for key in keys.QUEUE_LABELS)


def any_names_a_queue(label_maps: str) -> str:
    return f"{label_maps}.exists(labels, {list(keys.QUEUE_LABELS)}.exists(key, key in labels))"


def may(verb: str, group: str, resource: str, subresource: str) -> str:
    target = f"authorizer.group('{group}').resource('{resource}').subresource('{subresource}')"
    return f"{target}.namespace(request.namespace).check('{verb}').allowed()"


def owned_by(*kinds: str) -> str:
    test = f"== '{kinds[0]}'" if len(kinds) == 1 else f"in {list(kinds)}"
    return f"object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind {test})"


def controlled_by(*kinds: str) -> str:
    test = f"owner.kind in {list(kinds)} && owner.?controller.orValue(false)"
    return f"object.metadata.?ownerReferences.orValue([]).exists(owner, {test})"


def values_at(holder: str, path: tuple[str, ...]) -> str:
    """The list of what lies at a declaration's path, without what is absent."""
    at = next((n for n, step in enumerate(path) if step in (EACH_ITEM, EACH_ENTRY)), None)
    if at is None:
        value = ".?".join((holder, *path))
        return f"({value}.hasValue() ? [{value}.value()] : [])"
    is_list, outer = path[at] == EACH_ITEM, ".?".join((holder, *path[:at]))
    inner = ".?".join(("entry" if is_list else f"{outer}.value()[entry]", *path[at + 1 :]))
    return f"{outer}.orValue({'dyn([])' if is_list else 'dyn({})'}).map(entry, {inner}.hasValue(), {inner}.value())"


def in_a_gang_of_its_parent(pod: str) -> str:
    parents = [label_names.OF_A_STATEFUL_SET, label_names.OF_A_LEADER_WORKER_SET]
    return f"{optional(pod, ANNOTATIONS, label_names.GANG_OF_PARENT)}.orValue('') in {parents}"


def from_controller(group: str, kind: str) -> str:
    """Anyone can write an owner reference. Only controllers and administrators may update the owner's finalizers."""
    return f"({owned_by(kind)} && {may('update', group, f'{kind.lower()}s', 'finalizers')})"


MAY_BIND = may("create", "", "pods", "binding")
# A cluster's administrators may do all that the adapter may, so its rights alone do not tell it from them.
FROM_ADAPTER = f"({FIELD_MANAGER} == '{label_names.FIELD_MANAGER}' && {MAY_BIND})"


def _is_one_of(names: list[str]) -> str:
    prefixes = (f"name.startsWith({json.dumps(each[:-1])})" for each in names if each.endswith("*"))
    return either([f"name in {json.dumps([each for each in names if not each.endswith('*')])}", *prefixes])


def _asks_for(pod: str, test: str) -> str:
    """Whether a container asks for an extended resource whose `name` passes the test."""
    # Kubernetes refuses a request for a device that has no equal limit.
    limits = "each.?resources.?limits.orValue({})"
    asks = f"{limits}.exists(name, name.contains('/') && {test} && {limits}[name] != '0')"
    return f"({pod}.spec.?containers.orValue([]) + {pod}.spec.?initContainers.orValue([])).exists(each, {asks})"


def asks_for_one_of(pod: str, names: list[str]) -> str:
    return _asks_for(pod, _is_one_of(names))


def asks_for_accelerators(pod: str, accelerators: Accelerators) -> str:
    """A policy cannot look up what a claim is for, so any claim is taken for one."""
    counted = _is_one_of([*(name for name, worth in accelerators.worths.items() if worth), f"{DEVICE_CLASS_RESOURCE}*"])
    if worthless := [name for name, worth in accelerators.worths.items() if not worth]:
        counted += f" && !{_is_one_of(worthless)}"
    return either([f"has({pod}.spec.resourceClaims)", _asks_for(pod, counted)])


def in_a_gang(pod: str) -> str:
    labelled = (has(pod, LABELS, key) for key in (keys.GROUP_NAME, keys.COSCHEDULING_GROUP))
    return either([*labelled, has(pod, ANNOTATIONS, keys.GROUP_NAME), f"has(dyn({pod}.spec).schedulingGroup)"])


def pointer(holder: str, *rest: str) -> str:
    """An expression for the JSON pointer to something inside a holder."""
    escaped = (part.replace("/", "~1") for part in rest)
    return "'/" + "/".join((*holder.split(".")[1:], *escaped)) + "'"


def operation(path: str, value: str | None = None) -> str:
    """Sets the value, or with none removes what is there."""
    if value is None:
        return f"JSONPatch{{op: 'remove', path: {path}}}"
    return f"JSONPatch{{op: 'add', path: {path}, value: {value}}}"


def add(path: str, value: str) -> str:
    return f"[{operation(path, value)}]"


def set_field(path: tuple[str, ...], value: str) -> str:
    """Sets a field under the object's spec, and first makes the objects on the way to it that are missing."""
    parents = [path[:depth] for depth in range(2, len(path))]
    made = [when(f"!object.{'.?'.join(each)}.hasValue()", add(pointer("object", *each), "{}")) for each in parents]
    patch = add(pointer("object", *path), value)
    return joined(*made, patch) if made else patch


def when(condition: str, patch: str, otherwise: str = "[]") -> str:
    return f"(({condition}) ? {patch} : {otherwise})"


def joined(*patches: str) -> str:
    return f"({' + '.join(patches)})"


def opened(holder: str, *fields: str) -> str:
    """Makes the maps that labels or annotations go in, where they are missing."""
    maps = [
        when(f"!{holder}.?metadata.?{field}.hasValue()", add(pointer(holder, "metadata", field), "{}"))
        for field in fields
    ]
    if holder != "object":
        maps.insert(0, when(f"!has({holder}.metadata)", add(pointer(holder, "metadata"), "{}")))
    return joined(*maps)


def put(holder: str, field: str, key: str, value: str) -> str:
    return add(pointer(holder, "metadata", field, key), value)


def for_each_key(found: str, holder: str, field: str, value: str | None = None) -> str:
    """Sets each `key` of a list to the value, or with none removes it."""
    path = f"{pointer(holder, 'metadata', field, '')} + jsonpatch.escapeKey(key)"
    return f"{found}.map(key, {operation(path, value)})"


def without_annotations(*names: str) -> str:
    found = f"{all_of('object', ANNOTATIONS)}.filter(key, key in {list(names)})"
    return for_each_key(found, "object", ANNOTATIONS)


def stamp(holder: str, keep: str = "") -> str:
    """Names the requesting user as the submitter, or where `keep` holds, whoever was named before."""
    before = f"{optional(old(holder), ANNOTATIONS, keys.SUBMITTER)}.orValue({USER})"
    return put(holder, ANNOTATIONS, keys.SUBMITTER, when(keep, before, USER) if keep else USER)


TAKE_DEFAULT_QUEUE = put("object", LABELS, keys.LOCAL_QUEUE, "params.metadata.name")
