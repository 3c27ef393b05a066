"""Reads Moorage's own kinds: Queue, Route and Settings. A new field of a spec is one more row in its table."""

from moorage.manifests import keys
from moorage.manifests.configuration import kueue_queues, terms
from moorage.manifests.configuration.kueue_settings import share_rules, usage_settings
from moorage.manifests.configuration.kueue_shapes import FUNGIBILITY
from moorage.manifests.configuration.parts import Parts, Table, only, plain_name, word
from moorage.manifests.kubernetes_shapes import HEAD, LABEL_SELECTOR
from moorage.manifests.labels import route_label
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.durations import own_duration_ms
from moorage.manifests.parsing.fields import INT32, Field, quoted
from moorage.manifests.parsing.quantities import weight
from moorage.manifests.parsing.shapes import Shape, check_shape
from moorage.model.config import FlavorQuota, Preemption, ResourceGroup, RouteRule, Sharing, Span, UsageSettings
from moorage.model.fleet import Requirement, Selector

VERSION = "moorage.dev/v1alpha1"
_NAMESPACE_NAME = "kubernetes.io/metadata.name"


def _full_name(field: Field, default_kind: str) -> str:
    name = field.required().text()
    return name if "/" in name else f"{default_kind}/{name}"


def _parent(field: Field) -> str:
    if not isinstance(field.value, dict):
        return _full_name(field, "Queue")
    kind = only(field, "kind", "name", "namespace")["kind"].choice("Queue", "Cohort", "ClusterQueue", "LocalQueue")
    if kind == "LocalQueue":
        return f"LocalQueue/{plain_name(field['namespace'])}/{plain_name(field['name'])}"
    if field["namespace"].given:
        raise field["namespace"].error("applies only to a LocalQueue. Remove it.")
    return f"{kind or 'Queue'}/{plain_name(field['name'])}"


def _names(field: Field) -> tuple[str, ...]:
    if field.value == []:
        raise field.error("is empty. List some namespaces, or remove it to allow all.")
    return tuple(plain_name(each) for each in field.items())


def _namespaces(field: Field) -> Selector:
    if not isinstance(field.value, dict):
        return Selector((Requirement(_NAMESPACE_NAME, "In", _names(field)),))
    check_shape(field, LABEL_SELECTOR)
    return selectors.label_selector(field)


def _preemption(field: Field) -> Preemption:
    highest = only(field, "within", "reclaim", "whileBorrowing", "maxBorrowingVictim")["maxBorrowingVictim"]
    if highest.given and not field["whileBorrowing"].flag():
        raise highest.error("needs whileBorrowing: true beside it.")
    return Preemption(
        within=kueue_queues.reach_within(field["within"]),
        reclaim=kueue_queues.reach_to_reclaim(field["reclaim"]),
        while_borrowing=field["whileBorrowing"].flag(),
        max_borrowing_victim=highest.integer(least=-INT32 - 1) if highest.given else None,
    )


def _flavor_quota(parts: Parts, path: str, field: Field) -> FlavorQuota:
    nominal, borrowing, lending = field["nominal"], field["borrowingLimit"], field["lendingLimit"]
    for resource, limit in (*borrowing.entries().items(), *lending.entries().items()):
        if resource not in nominal.entries():
            raise limit.error("limits a resource that nominal does not list. Add it there, with 0 if need be.")
    parts.origins[path] = field
    quotas = (
        kueue_queues.quota_from(parts, f"{path}.quotas[{index}]", name, amount, borrowing[name], lending[name])
        for index, (name, amount) in enumerate(sorted(nominal.entries().items()))
    )
    return FlavorQuota(plain_name(field["flavor"]), tuple(quotas))


def _resource_groups(parts: Parts, listed: Field) -> tuple[ResourceGroup, ...]:
    """Flavors that list the same resources are one group."""
    groups: dict[frozenset[str], list[Field]] = {}
    covered: set[str] = set()
    for each in listed.items():
        resources = frozenset(only(each, "flavor", "nominal", "borrowingLimit", "lendingLimit")["nominal"].entries())
        if not resources:
            raise each["nominal"].error("is missing or empty. Give an amount, such as nvidia.com/gpu: 8.")
        if resources not in groups and (shared := resources & covered):
            raise each["nominal"].error(f"must list the same resources as the other flavors of {min(shared)}.")
        groups.setdefault(resources, []).append(each)
        covered |= resources
    return tuple(
        ResourceGroup(
            tuple(_flavor_quota(parts, f"resource_groups[{index}].flavors[{n}]", each) for n, each in enumerate(group))
        )
        for index, group in enumerate(groups.values())
    )


_SHARINGS = {"Priority": Sharing.PRIORITY, "DominantShare": Sharing.DOMINANT_SHARE, "Usage": Sharing.USAGE}
_QUEUE: Table = {
    "parent": ("parent", _parent),
    "namespaces": ("namespace_selector", _namespaces),
    "sharing": ("sharing", lambda field: word(_SHARINGS)(field.required())),
    "weight": ("weight", weight),
    "preemption": ("preemption", _preemption),
    "ordering": ("strict_fifo", kueue_queues.is_strict),
    "flavorFungibility": ("fungibility", kueue_queues.fungibility),
    "stopPolicy": ("stop_policy", kueue_queues.stop_policy),
}


def take_queue(parts: Parts) -> None:
    spec = parts.root["spec"]
    parts.take(spec, _QUEUE)
    terms.take_from_spec(parts)
    parts.set("resource_groups", _resource_groups(parts, spec["quota"]), spec["quota"])
    parts.origins["preemption.while_borrowing"] = spec["preemption"]["whileBorrowing"]


def _labels(field: Field) -> dict[str, str]:
    """A key with no prefix stands for Moorage's own, and true or false needs no quotes."""
    labels = {}
    for written, entry in field.entries().items():
        key = written if "/" in written else keys.MOORAGE + written
        if not keys.is_route_label(key):
            raise entry.error(f"is not a label that a route sees. Use one such as {keys.SPEND}.")
        if key in labels:
            raise entry.error(f"{quoted(key)} is there twice. Keep one.")
        value = str(entry.value).lower() if isinstance(entry.value, bool) else entry.value
        labels[key] = route_label(key, Field(value, entry.where, entry.steps).required())
    return labels


def _destination(field: Field) -> str:
    """A workload names a LocalQueue of its own namespace by the bare name."""
    name = _full_name(field, "Queue")
    local = name.removeprefix("LocalQueue/")
    return name if "/" in local else local


def _rule(field: Field) -> RouteRule:
    only(field, "namespaces", "labels", "nodes", "queues", "priorityClass")
    spans = {"": Span.UNSPECIFIED, "Single": Span.SINGLE_NODE, "Multiple": Span.MULTI_NODE}
    priority = field["priorityClass"]
    return RouteRule(
        namespaces=_names(field["namespaces"]),
        labels=_labels(field["labels"]),
        span=spans[field["nodes"].choice("Single", "Multiple")],
        queues=tuple(_destination(each) for each in field["queues"].required().items()),
        priority_class=_full_name(priority, "WorkloadPriorityClass") if priority.given else "",
    )


_ROUTE: Table = {
    "defaults": ("defaults", _labels),
    "rules": ("rules", lambda field: tuple(map(_rule, field.items()))),
}


def take_route(parts: Parts) -> None:
    rules = parts.root["spec"]["rules"].required()
    parts.take(parts.root["spec"], _ROUTE)
    for index, rule in enumerate(rules.items()):
        path = f"rules[{index}]"
        parts.origins |= {path: rule, f"{path}.queues": rule["queues"], f"{path}.priority_class": rule["priorityClass"]}


def _usage(field: Field) -> UsageSettings:
    only(field, "halfLife", "sampling", "resourceWeights")
    return usage_settings(field["halfLife"].required(), field["sampling"], field["resourceWeights"])


def _weights(field: Field) -> dict[str, float]:
    return {name: weight(each) for name, each in field.entries().items()}


_SETTINGS: Table = {
    "fairSharing": ("fair_sharing", Field.flag),
    "shareRules": ("share_rules", share_rules),
    "usage": ("usage", _usage),
    "startTimeout": ("start_timeout_ms", own_duration_ms),
    "recoveryTimeout": ("recovery_timeout_ms", own_duration_ms),
    "backoffBase": ("backoff_base_ms", own_duration_ms),
    "backoffMax": ("backoff_max_ms", own_duration_ms),
    "backoffLimit": ("backoff_limit", Field.integer),
    "failuresKeepAge": ("failures_keep_age", Field.flag),
    "resizeInterval": ("resize_interval_ms", own_duration_ms),
    "stopTimeout": ("stop_timeout_ms", own_duration_ms),
    "keepFinished": ("keep_finished_ms", own_duration_ms),
    "maxFinished": ("max_finished", lambda field: field.integer(least=1)),
    "maxWaiting": ("max_waiting", lambda field: field.integer(least=1)),
    "maxWaitingPerQueue": ("max_waiting_per_queue", lambda field: field.integer(least=1)),
    "maxEvictedGpusPerMinute": ("max_evicted_gpus_per_minute", lambda field: field.integer(least=1)),
    "reserveAfter": ("reserve_after_ms", terms.reserve_after_ms),
    "budgetWindow": ("budget_window_ms", own_duration_ms),
    "budgetHalfLife": ("budget_half_life_ms", own_duration_ms),
    "accelerators": ("accelerators", _weights),
    "deviceClasses": ("device_classes", Field.texts),
    "gpuWeights": ("gpu_weights", _weights),
    "drainTaints": ("drain_taints", Field.names),
    "drainConditions": ("drain_conditions", Field.names),
    "drainTimeLabels": ("drain_time_labels", Field.names),
}


def take_settings(parts: Parts) -> None:
    parts.take(parts.root["spec"], _SETTINGS)


SHAPES: dict[str, Shape] = {
    "Queue": {**HEAD, "spec": {**dict.fromkeys(("quota", *_QUEUE, *terms.FIELDS)), "flavorFungibility": FUNGIBILITY}},
    "Route": {**HEAD, "spec": dict.fromkeys(_ROUTE)},
    "Settings": {**HEAD, "spec": dict.fromkeys(_SETTINGS)},
}
