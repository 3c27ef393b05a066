"""Lists the ways in which a gang could take its resources from a queue's flavors."""

from collections.abc import Iterator
from itertools import chain, islice, product

from moorage.model.config import Flavor, ResourceGroup
from moorage.model.errors import MoorageError
from moorage.model.fleet import DEFAULT_LEVELS, GPU, PodSet
from moorage.model.matching import untolerated
from moorage.model.placement import GangRequest
from moorage.model.validation import check_levels_known
from moorage.model.value import Resources, Value, fingerprint
from moorage.model.workload import Assignment, Wait
from moorage_admission.core.catalog import Catalog
from moorage_admission.core.holdings import flavored, totals, under_quota
from moorage_admission.core.tree import Branch, Slot, misconfigured

# Pod sets that mix flavors multiply. Those that agree on one come first, so they are never cut off by the mixes.
MAX_OPTIONS = 256


class Option(Value, frozen=True):
    """One choice of flavors, with all that follows from it."""

    # Complete but for their nodes.
    assignments: tuple[Assignment, ...]
    demand: dict[Slot, int]
    gang: GangRequest
    # Equal for gangs that placement cannot tell apart, whichever queue they are in.
    shape: bytes
    gpus: int
    resources: Resources
    gpus_by_flavor: dict[str, float]
    # Equal for options whose flavors select the same nodes.
    pool: bytes
    # Tells apart the sets of nodes that the gang may be barred from.
    fence: bytes = b""

    @property
    def fenced_shape(self) -> bytes:
        return self.shape + self.fence if self.fence else self.shape


class _Choice(Value, frozen=True):
    """Pod sets that take one resource group from one flavor, and the flavors that suit them all."""

    members: tuple[int, ...]
    group: int
    resources: frozenset[str]
    flavors: tuple[Flavor, ...]


class _NoFlavorError(Exception):
    pass


def _objection(pod_set: PodSet, flavor: Flavor, catalog: Catalog) -> str:
    for key, value in flavor.node_labels.items():
        if pod_set.node_selector.get(key, value) != value:
            return f"its nodes have {key}={value}, and the pods select {pod_set.node_selector[key]}"
    if taint := untolerated(flavor.node_taints, pod_set.tolerations + flavor.tolerations):
        return f"the pods do not tolerate its taint {taint.key}"
    levels = catalog.levels_of(flavor)
    unknown = [level for level in pod_set.topology.named_levels() if level not in levels]
    return f'its topology has no level "{unknown[0]}", only {", ".join(levels)}' if unknown else ""


def _choices(pod_sets: tuple[PodSet, ...], groups: tuple[ResourceGroup, ...], catalog: Catalog) -> Iterator[_Choice]:
    teams: dict[str | int, list[int]] = {}
    for index, pod_set in enumerate(pod_sets):
        teams.setdefault(pod_set.topology.group or index, []).append(index)
    for team, (number, group) in product(teams.values(), enumerate(groups)):
        resources = frozenset(quota.resource for quota in group.flavors[0].quotas)
        members = tuple(index for index in team if resources & pod_sets[index].footprint().keys())
        if not members:
            continue
        flavors = [catalog.flavors[each.flavor] for each in group.flavors]
        objections = {
            flavor.name: next(filter(None, (_objection(pod_sets[i], flavor, catalog) for i in members)), "")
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


def _option(pod_sets: tuple[PodSet, ...], taken: list[tuple[_Choice, Flavor]], catalog: Catalog) -> Option:
    assignments = tuple(
        _assignment(pod_set, [(choice, flavor) for choice, flavor in taken if index in choice.members])
        for index, pod_set in enumerate(pod_sets)
    )
    named = {level for pod_set in pod_sets for level in pod_set.topology.named_levels()}
    topologies = [catalog.levels_of(flavor) for _, flavor in taken if flavor.topology]
    levels = next((each for each in topologies if named.issubset(each)), DEFAULT_LEVELS)
    try:
        check_levels_known(pod_sets, levels)
    except MoorageError as error:
        raise _NoFlavorError(error.message) from None
    gang = GangRequest(tuple(map(flavored, pod_sets, assignments)), levels)
    total = totals((p, p.count, each.flavors) for p, each in zip(pod_sets, assignments, strict=True))
    resources: Resources = {}
    for slot, amount in total.items():
        resources[slot.resource] = resources.get(slot.resource, 0) + amount
    return Option(
        assignments,
        under_quota(total),
        gang,
        fingerprint(gang),
        resources.get(GPU, 0),
        resources,
        {slot.flavor: amount for slot, amount in total.items() if slot.resource == GPU},
        fingerprint(sorted({fingerprint(each.node_labels) for each in assignments})),
    )


def options_for(pod_sets: tuple[PodSet, ...], holder: Branch, catalog: Catalog) -> tuple[Option, ...] | Wait:
    """The options in the queue's order of flavors, or why there is none."""
    groups = holder.queue.resource_groups
    options, fault = [], ""
    try:
        choices = list(_choices(pod_sets, groups, catalog))
    except _NoFlavorError as error:
        fault = str(error)
    else:
        for pick in _picks(choices, groups):
            try:
                options.append(_option(pod_sets, list(zip(choices, pick, strict=True)), catalog))
            except _NoFlavorError as error:
                fault = str(error)
    return tuple(options) or misconfigured("queues", holder.name, f"No flavor of {holder.name} suits it: {fault}")
