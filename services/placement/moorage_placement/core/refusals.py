"""Says why a gang has no plan, as figures and as a sentence."""

from collections import Counter
from dataclasses import replace

import numpy as np

from moorage.model.fleet import PODS
from moorage.model.matching import TOKEN
from moorage.model.placement import Exclusion, ExclusionRule, Refusal, RefusalCause
from moorage.model.quantities import counted, shown
from moorage_placement.core.index.allocations import PORT
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.filters import Rejection
from moorage_placement.core.index.gang import Gang, PodSetInfo
from moorage_placement.core.index.view import View

_PHRASES = {
    ExclusionRule.NOT_READY: "not ready",
    ExclusionRule.CORDONED: "cordoned",
    ExclusionRule.NODE_SELECTOR: "not selected by {}",
    ExclusionRule.NODE_AFFINITY: "ruled out by node affinity",
    ExclusionRule.TAINT: "tainted with {}",
    ExclusionRule.MISSING_LABEL: "without the label {}",
    ExclusionRule.TOO_SMALL: "with less than {} in all",
    ExclusionRule.EXHAUSTED: "with less than {} free",
    ExclusionRule.HOST_PORT: "with host port {} taken",
    ExclusionRule.HELD: "held",
    ExclusionRule.OUTSIDE_DOMAIN: "outside the gang's domain",
}


def _exclusions(view: View, pod_set: PodSetInfo) -> tuple[Exclusion, ...]:
    fleet, size = view.fleet, len(view.tree)
    counts: Counter[Rejection] = Counter()
    remaining = fleet.ready[:size].copy()
    for node in map(fleet.nodes.__getitem__, (~remaining).nonzero()[0].tolist()):
        if node.name:
            counts[ExclusionRule.NOT_READY if node.not_ready else ExclusionRule.CORDONED, ""] += 1
    node_filter = view.cache.node_filter(pod_set.rules[0])
    if len(node_filter.code_of) > 1:
        by_code = np.bincount(node_filter.codes[remaining], minlength=len(node_filter.code_of)).tolist()
        counts.update({rejection: by_code[number] for rejection, number in node_filter.code_of.items() if rejection})
        remaining &= node_filter.codes == 0

    def exclude(rule: ExclusionRule, detail: str, failing: Bools) -> None:
        failing = failing & remaining
        if nodes := int(np.count_nonzero(failing)):
            counts[rule, detail] += nodes
            remaining[failing] = False

    if pod_set.mask is not None:
        exclude(ExclusionRule.OUTSIDE_DOMAIN, "", ~pod_set.mask[view.tree.position_of])
    # GPUs are the likeliest cause and the one that a person looks for, so extended resources come first.
    needs = sorted(pod_set.needs.items(), key=lambda need: (need[0][0] == PORT, "/" not in need[0], need[0]))
    for resource, amount in needs:
        exclude(ExclusionRule.TOO_SMALL, resource, fleet.capacity(resource)[:size] < amount)
    if not view.empty:
        exclude(ExclusionRule.HELD, "", ~fleet.open[:size])
        for resource, amount in needs:
            rule = ExclusionRule.HOST_PORT if resource[0] == PORT else ExclusionRule.EXHAUSTED
            exclude(rule, resource.removeprefix(PORT), fleet.left(resource)[:size] < amount)
    return tuple(Exclusion(rule, detail, nodes) for (rule, detail), nodes in sorted(counts.items()) if nodes)


def _phrase(exclusion: Exclusion, pod_set: PodSetInfo) -> str:
    detail = exclusion.detail
    if exclusion.rule is ExclusionRule.HOST_PORT and detail.startswith(TOKEN):
        return f"{counted(exclusion.nodes, 'node')} closed by pod anti-affinity or a disk in use ({detail})"
    if exclusion.rule in (ExclusionRule.TOO_SMALL, ExclusionRule.EXHAUSTED):
        if detail == PODS:
            return f"{counted(exclusion.nodes, 'node')} out of pod slots"
        detail = f"{shown(pod_set.needs[detail], detail)} {detail}"
    return f"{counted(exclusion.nodes, 'node')} {_PHRASES[exclusion.rule].format(detail)}"


def _largest(view: View, pod_set: PodSetInfo) -> tuple[int, int]:
    """The most pods of the pod set that fit, and a position in the domain that takes them."""
    room = view.room(pod_set)[pod_set.required]
    domain = int(room.argmax())
    largest = int(room[domain])
    if pod_set.one_per and largest:
        tree = view.tree
        at = tree.positions_in(pod_set.required, np.array([domain]))
        labels = [tree.node(each).labels for each in at[view.room(pod_set)[-1][at] > 0].tolist()]
        for key in pod_set.one_per:
            if all(key in each for each in labels):
                largest = min(largest, len({each[key] for each in labels}))
    return largest, int(view.tree.starts[pod_set.required][domain])


def _shortfall(gang: Gang, pod_set: PodSetInfo, largest: int, closest: tuple[str, ...], never: bool) -> str:
    when = "even when the fleet is empty" if never else "now"
    if largest >= pod_set.count:
        if len(gang.pod_sets) > 1:
            return f"Each pod set fits alone, but they do not fit together {when}."
        return f"Too few nodes with room differ in {' and '.join(pod_set.one_per)} {when}."
    asks = f'Pod set "{pod_set.spec.name}" needs' if len(gang.pod_sets) > 1 else "It needs"
    if not largest and not pod_set.sliced:
        return f"{asks} {counted(pod_set.count, 'pod')}, and no node has room for one {when}."
    slices = " in whole slices" if pod_set.sliced else ""
    if closest:
        level = pod_set.spec.topology.required
        best = f"the roomiest, {'/'.join(closest)}, takes {largest:,}{slices}"
        return f"{asks} {counted(pod_set.count, 'pod')} in one {level}, and {best} {when}."
    return f"{asks} {counted(pod_set.count, 'pod')}, and there is room for {largest:,}{slices} {when}."


def _lacks_accelerators(view: View, pod_set: PodSetInfo, largest: int, excluded: tuple[Exclusion, ...]) -> bool:
    """Whether what else its pods request plays no part in the refusal."""
    others = pod_set.spec.requests.keys() - pod_set.accelerators
    if view.empty or largest >= pod_set.count or any(each.detail in others for each in excluded):
        return False
    needs = {
        resource: amount for resource, amount in pod_set.needs.items() if resource not in others or resource == PODS
    }
    return not others or _largest(view, replace(pod_set, needs=needs))[0] == largest


def refusal(view: View, gang: Gang, remark: str = "") -> Refusal:
    """On an empty view, it says why the gang can never fit."""
    figures = {pod_set: _largest(view, pod_set) for pod_set in gang.pod_sets}
    pod_set = min(gang.pod_sets, key=lambda each: figures[each][0] / each.count)
    largest, position = figures[pod_set]
    required = pod_set.spec.topology.required
    closest = view.tree.path(position, required) if required and largest else ()
    excluded = _exclusions(view, pod_set)
    sentences = [_shortfall(gang, pod_set, largest, closest, view.empty), remark]
    if excluded:
        sentences.append(f"Excluded: {', '.join(_phrase(exclusion, pod_set) for exclusion in excluded)}.")
    cause = RefusalCause.NEVER_FITS if view.empty else RefusalCause.FULL_NOW
    message = " ".join(filter(None, sentences))
    figures_of_gang = pod_set.spec.name, pod_set.count, min(largest, pod_set.count), closest, excluded
    return Refusal(
        cause, message, *figures_of_gang, lacks_accelerators=_lacks_accelerators(view, pod_set, largest, excluded)
    )
