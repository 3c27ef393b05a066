"""Lists the ways in which a gang could take its resources from a queue's flavors."""

from collections.abc import Iterator
from itertools import chain, islice, product

from moorage.model.accelerators import Accelerators
from moorage.model.config import Flavor, Provisioner, Queue, ResourceGroup
from moorage.model.errors import MoorageError
from moorage.model.fleet import PodSet, Toleration
from moorage.model.matching import untolerated
from moorage.model.placement import GangRequest
from moorage.model.sizes import at_minimum
from moorage.model.topologies import levels_for_exclusive, levels_with
from moorage.model.validation import check_levels_known
from moorage.model.value import Resources, Value, fingerprint, replace
from moorage.model.workload import Assignment, Growth, ProvisioningOrder, Wait, WorkloadSpec
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import FlavorResource, QueueNode, misconfigured
from moorage_admission.core.cluster.allocations import (
    flavored,
    in_gpus,
    main_accelerator,
    milli_gpus_by_flavor,
    totals,
    under_quota,
)
from moorage_admission.core.queue.reach import NodeReach, reaches_of
from moorage_admission.core.wait_reasons.admission_checks import (
    check_blocking_flavor,
    check_blocking_queue,
    outside_checks,
)

# Pod sets that mix flavors multiply. Those that agree on one come first, so they are never cut off by the mixes.
MAX_OPTIONS = 256
# Stands in for a gang whose nodes are yet to be made. It fits anywhere, so placement picks victims for quota alone.
QUOTA_ONLY = (PodSet("quota", 1, tolerations=(Toleration(operator="Exists"),)),)


class FlavorOption(Value, frozen=True):
    """One choice of flavors, with all that follows from it."""

    # Complete but for their nodes.
    assignments: tuple[Assignment, ...]
    demand: dict[FlavorResource, int]
    gang: GangRequest
    # Equal for gangs that placement cannot tell apart, whichever queue they are in.
    shape: bytes
    # Equal for shapes that differ only in their host requests: the amounts of all but accelerators.
    family: bytes
    host_requests: tuple[int, ...]
    milli_gpus: int
    # How many units of accelerators it asks for, whatever each is worth.
    devices: int
    resources: Resources
    gpus_by_flavor: dict[str, float]
    # Equal for options whose flavors select the same nodes, and that ask for the same accelerators.
    pool: bytes
    reaches: frozenset[NodeReach]
    # The one that it asks for most of.
    accelerator: FlavorResource | None
    # Tells apart the sets of nodes that the gang may be barred from.
    exclusion: bytes = b""
    # What to order, if its nodes are made on demand. Complete but for its name and times.
    order: ProvisioningOrder | None = None
    # The admission checks that other controllers must pass before its pods start.
    checks: tuple[str, ...] = ()
    # Under partial admission this option is for the minimum, and the one for all the pods is tried first.
    whole: "FlavorOption | None" = None

    @property
    def fleet_milli_gpus(self) -> int:
        """What it needs on the nodes that are there now."""
        return 0 if self.order else self.milli_gpus

    @property
    def needs_several_devices(self) -> bool:
        """Of those that are there now. Only then can smaller work keep it waiting by leaving gaps."""
        return self.devices > 1 and not self.order

    def is_same_choice(self, other: "FlavorOption") -> bool:
        return self.assignments == other.assignments and self.order == other.order

    @property
    def may_evict(self) -> bool:
        """Not for nodes that an autoscaler may never make. The flavor's other option takes victims' nodes."""
        return not (self.order and self.order.provisioner.is_autoscaler)

    @property
    def shape_with_exclusions(self) -> bytes:
        return self.shape + self.exclusion if self.exclusion else self.shape


class _Choice(Value, frozen=True):
    """Pod sets that take one resource group from one flavor, and the flavors that suit them all."""

    members: tuple[int, ...]
    group: int
    resources: frozenset[str]
    flavors: tuple[Flavor, ...]


class _NoFlavorError(Exception):
    pass


def _objection(pod_set: PodSet, flavor: Flavor, queue: Queue, catalog: Catalog) -> str:
    if queue.checks and (blocked := check_blocking_flavor(queue, flavor.name, catalog)):
        return blocked.message.removesuffix(".")
    if (check := catalog.check_for(queue, flavor.name)) and check.provisioner not in catalog.provisioners:
        return f'its admission check "{check.name}" uses the provisioner "{check.provisioner}", which does not exist'
    for key, value in flavor.node_labels.items():
        if pod_set.node_selector.get(key, value) != value:
            return f"its nodes have {key}={value}, and the pods select {pod_set.node_selector[key]}"
    if taint := untolerated(flavor.node_taints, pod_set.tolerations + flavor.tolerations):
        return f"the pods do not tolerate its taint {taint.key}"
    levels = catalog.levels_of(flavor, pod_set.topology.named_levels())
    unknown = [level for level in pod_set.topology.named_levels() if level not in levels]
    return f'its topology has no level "{unknown[0]}", only {", ".join(levels)}' if unknown else ""


def _choices(pod_sets: tuple[PodSet, ...], queue: Queue, catalog: Catalog) -> Iterator[_Choice]:
    teams: dict[str | int, list[int]] = {}
    for index, pod_set in enumerate(pod_sets):
        teams.setdefault(pod_set.topology.group or index, []).append(index)
    for team, (number, group) in product(teams.values(), enumerate(queue.resource_groups)):
        resources = frozenset(quota.resource for quota in group.flavors[0].quotas)
        members = tuple(index for index in team if resources & pod_sets[index].footprint().keys())
        if not members:
            continue
        flavors = [catalog.flavors[each.flavor] for each in group.flavors]
        objections = {
            flavor.name: next(filter(None, (_objection(pod_sets[i], flavor, queue, catalog) for i in members)), "")
            for flavor in flavors
        }
        suitable = tuple(flavor for flavor in flavors if not objections[flavor.name])
        if not suitable:
            raise _NoFlavorError("; ".join(f'"{name}": {why}' for name, why in objections.items()) + ".")
        yield _Choice(members, number, resources, suitable)


def _picks(choices: list[_Choice], groups: tuple[ResourceGroup, ...]) -> Iterator[tuple[Flavor, ...]]:
    """One flavor per choice: first with all pod sets agreeing as far as they can, then every mix."""
    used = sorted({choice.group for choice in choices})
    agreed = (
        tuple(
            next((f for f in choice.flavors if f.name == wanted[used.index(choice.group)].flavor), choice.flavors[0])
            for choice in choices
        )
        for wanted in product(*(groups[number].flavors for number in used))
    )
    mixed = product(*(choice.flavors for choice in choices))
    seen = set()
    for pick in chain(islice(agreed, MAX_OPTIONS), islice(mixed, MAX_OPTIONS)):
        names = tuple(flavor.name for flavor in pick)
        if names not in seen:
            seen.add(names)
            yield pick


def _assignment(pod_set: PodSet, taken: list[tuple[_Choice, Flavor]]) -> Assignment:
    labels: dict[str, str] = {}
    for _, flavor in taken:
        if any(labels.setdefault(key, value) != value for key, value in flavor.node_labels.items()):
            raise _NoFlavorError("the flavors of its resource groups select different nodes.")
    tolerations = (each for _, flavor in taken for each in flavor.tolerations)
    return Assignment(
        flavors={r: flavor.name for choice, flavor in taken for r in pod_set.footprint() if r in choice.resources},
        tolerations=tuple(dict.fromkeys(tolerations)),
        node_labels=labels,
    )


def _with_riders(pod_sets: tuple[PodSet, ...], assignments: list[Assignment]) -> Iterator[Assignment]:
    """A pod set with no flavor, such as a leader without GPUs, may go where those that share its domain go."""
    for pod_set, own in zip(pod_sets, assignments, strict=True):
        if own.flavors or not pod_set.topology.group:
            yield own
        else:
            mates = (
                a for p, a in zip(pod_sets, assignments, strict=True) if p.topology.group == pod_set.topology.group
            )
            yield Assignment(tolerations=tuple(dict.fromkeys(chain.from_iterable(each.tolerations for each in mates))))


def _order(
    pod_sets: tuple[PodSet, ...], assignments: tuple[Assignment, ...], queue: Queue, catalog: Catalog
) -> ProvisioningOrder | None:
    """Nodes are ordered for a pod set that asks for the provisioner's resources, unless all its flavors have nodes."""
    names = dict.fromkeys(name for each in assignments for name in each.flavors.values())
    on_demand: dict[str, Provisioner] = {
        name: found for name in names if (found := catalog.provisioner_for(queue, catalog.flavors[name]))
    }
    orders = []
    for flavor, provisioner in on_demand.items():
        indexes = [
            index
            for index, (pod_set, each) in enumerate(zip(pod_sets, assignments, strict=True))
            if (not each.flavors or flavor in each.flavors.values())
            and (not provisioner.resources or any(map(pod_set.requests.get, provisioner.resources)))
        ]
        if indexes:
            orders.append((flavor, provisioner, indexes))
    if not orders:
        return None
    flavors, provisioners, ordered = zip(*orders, strict=True)
    if len({fingerprint((each.class_name, each.parameters)) for each in provisioners}) > 1:
        raise _NoFlavorError(f"its flavors {' and '.join(flavors)} are provisioned in different ways.")
    return ProvisioningOrder("", provisioners[0], tuple(sorted(set(chain(*ordered)))), flavors=flavors)


def _family_of(gang: GangRequest, accelerators: Accelerators) -> tuple[bytes, tuple[int, ...]]:
    pod_sets, amounts = [], []
    for each in gang.pod_sets:
        others = sorted(resource for resource in each.requests if not accelerators.worth(resource))
        amounts += [each.requests[resource] for resource in others]
        pod_sets.append(replace(each, requests=each.requests | dict.fromkeys(others, 0)))
    return fingerprint((pod_sets, gang.levels)), tuple(amounts)


def _options(
    pod_sets: tuple[PodSet, ...], taken: list[tuple[_Choice, Flavor]], queue: Queue, catalog: Catalog
) -> list[FlavorOption]:
    """An autoscaled flavor gives two: the nodes that it has, and then an order for more."""
    own = [
        _assignment(pod_set, [(choice, flavor) for choice, flavor in taken if index in choice.members])
        for index, pod_set in enumerate(pod_sets)
    ]
    assignments = tuple(_with_riders(pod_sets, own))
    named = {level for pod_set in pod_sets for level in pod_set.topology.named_levels()}
    topologies = [catalog.levels_of(flavor, named) for _, flavor in taken if flavor.topology]
    levels = next((each for each in topologies if named.issubset(each)), levels_with(named, catalog.fleet_levels))
    levels = levels_for_exclusive(pod_sets, levels)
    try:
        check_levels_known(pod_sets, levels)
    except MoorageError as error:
        raise _NoFlavorError(error.message) from None
    gang = GangRequest(tuple(map(flavored, pod_sets, assignments)), levels)
    total = totals((p, p.count, each.flavors) for p, each in zip(pod_sets, assignments, strict=True))
    resources: Resources = {}
    for flavor_resource, amount in total.items():
        resources[flavor_resource.resource] = resources.get(flavor_resource.resource, 0) + amount
    order = _order(pod_sets, assignments, queue, catalog)
    selectors = {fingerprint(each.node_labels) for each in assignments}
    on_present_nodes = FlavorOption(
        assignments,
        under_quota(total),
        gang,
        fingerprint(gang),
        *_family_of(gang, catalog.accelerators),
        catalog.accelerators.milli_gpus(resources),
        catalog.accelerators.devices(resources),
        resources,
        in_gpus(milli_gpus_by_flavor(total, catalog.accelerators)),
        fingerprint((sorted(selectors), catalog.accelerators.among(resources))),
        reaches_of(gang.pod_sets, catalog.accelerators),
        main_accelerator(total, catalog.accelerators),
        checks=outside_checks(queue, [flavor.name for _, flavor in taken], catalog),
    )
    if not order:
        return [on_present_nodes]
    shape = fingerprint((gang, order))
    ordering = replace(on_present_nodes, gang=GangRequest(QUOTA_ONLY, levels), shape=shape, family=shape, order=order)
    return [on_present_nodes, ordering] if order.provisioner.is_autoscaler else [ordering]


def _flavor_options(
    pod_sets: tuple[PodSet, ...], quota_queue: QueueNode, catalog: Catalog
) -> tuple[FlavorOption, ...] | Wait:
    """The options in the queue's order of flavors, or why there is none."""
    if blocked := check_blocking_queue(quota_queue.config, catalog):
        return blocked
    queue, options, fault = quota_queue.config, [], ""
    try:
        choices = list(_choices(pod_sets, queue, catalog))
    except _NoFlavorError as error:
        fault = str(error)
    else:
        for pick in _picks(choices, queue.resource_groups):
            try:
                options += _options(pod_sets, list(zip(choices, pick, strict=True)), queue, catalog)
            except _NoFlavorError as error:
                fault = str(error)
    return tuple(options) or misconfigured("queues", queue.name, f"No flavor of {queue.name} suits it: {fault}")


def options_for(spec: WorkloadSpec, quota_queue: QueueNode, catalog: Catalog) -> tuple[FlavorOption, ...] | Wait:
    """It asks for its minimum. Nodes that are made on demand are ordered for all its pods."""
    least = at_minimum(spec.pod_sets)
    options = _flavor_options(least, quota_queue, catalog)
    if isinstance(options, Wait):
        return options
    if spec.growth:
        message = f"{quota_queue.name} cannot add pods in the flavors of the run, as they need an order or a check."
        possible = tuple(each for each in options if not (each.order or each.checks) and _joins(each, spec.growth))
        return possible or misconfigured("queues", quota_queue.name, message)
    if least is spec.pod_sets:
        return options
    wholes = _flavor_options(tuple(replace(each, min_count=0) for each in spec.pod_sets), quota_queue, catalog)
    assert not isinstance(wholes, Wait)
    return tuple(
        whole if whole.order else replace(own, whole=whole) if spec.partial_admission else own
        for own, whole in zip(options, wholes, strict=True)
    )


def _joins(option: FlavorOption, growth: Growth) -> bool:
    pairs = zip(option.assignments, growth.assignments, strict=True)
    return all(own.flavors.items() <= theirs.flavors.items() for own, theirs in pairs if theirs.flavors)
