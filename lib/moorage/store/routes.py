"""Finds the queues that a workload may use, in order."""

from typing import NamedTuple

from moorage.model.config import RouteRule, Span
from moorage.model.fleet import HOSTNAME
from moorage.model.value import replace
from moorage.model.workload import Wait, WorkloadSpec
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import misconfigured

DEFAULT_NAMESPACE = DEFAULT_LOCAL_QUEUE = "default"


class ResolvedRoute(NamedTuple):
    queues: tuple[str, ...]
    priority_class: str


def _full_name(queue: str, namespace: str, catalog: Catalog) -> str:
    """A bare name is a LocalQueue of the namespace, or else a native Queue."""
    name = catalog.present_name(queue if "/" in queue else f"LocalQueue/{namespace}/{queue or DEFAULT_LOCAL_QUEUE}")
    if name in catalog.queues:
        return name
    native = catalog.present_name(f"Queue/{queue}")
    return native if native in catalog.queues else name


def _span(spec: WorkloadSpec) -> Span:
    groups = {each.topology.group or index for index, each in enumerate(spec.pod_sets)}
    one_host = len(groups) == 1 and spec.pod_sets[0].topology.required == HOSTNAME
    return Span.SINGLE_NODE if spec.pods == 1 or one_host else Span.MULTI_NODE


def _matches(rule: RouteRule, spec: WorkloadSpec, labels: dict[str, str]) -> bool:
    return (
        (not rule.namespaces or spec.namespace in rule.namespaces)
        and rule.labels.items() <= labels.items()
        and rule.span in (Span.UNSPECIFIED, _span(spec))
    )


def resolve_route(spec: WorkloadSpec, catalog: Catalog) -> ResolvedRoute | Wait:
    if not spec.namespace:
        spec = replace(spec, namespace=DEFAULT_NAMESPACE)
    if not spec.route:
        return ResolvedRoute((_full_name(spec.queue, spec.namespace, catalog),), spec.priority_class)
    route = catalog.routes.get(spec.route)
    if route is None:
        return misconfigured("routes", spec.route, f'The Route "{spec.route}" does not exist. Create it.')
    labels = route.defaults | spec.labels
    rule = next((rule for rule in route.rules if _matches(rule, spec, labels)), None)
    if rule is None:
        span = "single-node" if _span(spec) is Span.SINGLE_NODE else "multi-node"
        given = ", ".join(f"{key}={value}" for key, value in sorted(labels.items())) or "no labels"
        message = f'No rule of the Route "{route.name}" takes {span} work from "{spec.namespace}" with {given}.'
        return misconfigured("routes", route.name, message)
    queues = tuple(dict.fromkeys(_full_name(queue, spec.namespace, catalog) for queue in rule.queues))
    return ResolvedRoute(queues, rule.priority_class or spec.priority_class)


def first_queue(spec: WorkloadSpec, catalog: Catalog) -> str:
    route = resolve_route(spec, catalog)
    return "" if isinstance(route, Wait) else route.queues[0]
