"""Says why a gang has no plan, as figures and as a sentence."""

from collections import Counter

import numpy as np

from moorage.model.fleet import PODS
from moorage.model.matching import TOKEN
from moorage.model.placement import Exclusion, ExclusionRule, Refusal, RefusalCause
from moorage.model.quantities import shown
from moorage_placement.core.index.allocations import PORT
from moorage_placement.core.index.arrays import Bools
from moorage_placement.core.index.filters import Objection
from moorage_placement.core.index.gang import Crew, Gang
from moorage_placement.core.index.view import Ground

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


def _exclusions(ground: Ground, crew: Crew) -> tuple[Exclusion, ...]:
    fleet, size = ground.fleet, len(ground.tree)
    counts: Counter[Objection] = Counter()
    remaining = fleet.ready[:size].copy()
    for node in map(fleet.nodes.__getitem__, (~remaining).nonzero()[0].tolist()):
        if node.name:
            counts[ExclusionRule.NOT_READY if node.not_ready else ExclusionRule.CORDONED, ""] += 1
    sieve = ground.index.sieve(crew.rules[0])
    if len(sieve.number_of) > 1:
        tally = np.bincount(sieve.verdicts[remaining], minlength=len(sieve.number_of)).tolist()
        counts.update({objection: tally[number] for objection, number in sieve.number_of.items() if objection})
        remaining &= sieve.verdicts == 0

    def exclude(rule: ExclusionRule, detail: str, failing: Bools) -> None:
        failing = failing & remaining
        counts[rule, detail] += int(np.count_nonzero(failing))
        remaining[failing] = False

    if crew.fence is not None:
        exclude(ExclusionRule.OUTSIDE_DOMAIN, "", ~crew.fence[ground.tree.position_of])
    # GPUs are the likeliest cause and the one that a person looks for, so extended resources come first.
    needs = sorted(crew.needs.items(), key=lambda need: (need[0][0] == PORT, "/" not in need[0], need[0]))
    for resource, amount in needs:
        exclude(ExclusionRule.TOO_SMALL, resource, fleet.capacity(resource)[:size] < amount)
    if not ground.empty:
        exclude(ExclusionRule.HELD, "", ~fleet.open[:size])
        for resource, amount in needs:
            rule = ExclusionRule.HOST_PORT if resource[0] == PORT else ExclusionRule.EXHAUSTED
            exclude(rule, resource.removeprefix(PORT), fleet.left(resource)[:size] < amount)
    return tuple(Exclusion(rule, detail, nodes) for (rule, detail), nodes in sorted(counts.items()) if nodes)


def _count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def _phrase(exclusion: Exclusion, crew: Crew) -> str:
    detail = exclusion.detail
    if exclusion.rule is ExclusionRule.HOST_PORT and detail.startswith(TOKEN):
        return f"{_count(exclusion.nodes, 'node')} closed by pod anti-affinity or a disk in use ({detail})"
    if exclusion.rule in (ExclusionRule.TOO_SMALL, ExclusionRule.EXHAUSTED):
        if detail == PODS:
            return f"{_count(exclusion.nodes, 'node')} out of pod slots"
        detail = f"{shown(crew.needs[detail], detail)} {detail}"
    return f"{_count(exclusion.nodes, 'node')} {_PHRASES[exclusion.rule].format(detail)}"


def _largest(ground: Ground, crew: Crew) -> tuple[int, int]:
    """The most pods of the crew that fit, and a position in the domain that takes them."""
    room = ground.room(crew)[crew.required]
    domain = int(room.argmax())
    largest = int(room[domain])
    if crew.one_per and largest:
        tree = ground.tree
        at = tree.inside(crew.required, np.array([domain]))
        labels = [tree.node(each).labels for each in at[ground.room(crew)[-1][at] > 0].tolist()]
        for key in crew.one_per:
            if all(key in each for each in labels):
                largest = min(largest, len({each[key] for each in labels}))
    return largest, int(ground.tree.first[crew.required][domain])


def _shortfall(gang: Gang, crew: Crew, largest: int, closest: tuple[str, ...], never: bool) -> str:
    when = "even when the fleet is empty" if never else "now"
    if largest >= crew.count:
        if len(gang.crews) > 1:
            return f"Each pod set fits alone, but they do not fit together {when}."
        return f"Too few nodes with room differ in {' and '.join(crew.one_per)} {when}."
    asks = f'Pod set "{crew.pod_set.name}" needs' if len(gang.crews) > 1 else "It needs"
    if not largest and not crew.sliced:
        return f"{asks} {_count(crew.count, 'pod')}, and no node has room for one {when}."
    slices = " in whole slices" if crew.sliced else ""
    if closest:
        level = crew.pod_set.topology.required
        best = f"the roomiest, {'/'.join(closest)}, takes {largest:,}{slices}"
        return f"{asks} {_count(crew.count, 'pod')} in one {level}, and {best} {when}."
    return f"{asks} {_count(crew.count, 'pod')}, and there is room for {largest:,}{slices} {when}."


def refusal(ground: Ground, gang: Gang, remark: str = "") -> Refusal:
    """On an empty ground, it says why the gang can never fit."""
    figures = {crew: _largest(ground, crew) for crew in gang.crews}
    crew = min(gang.crews, key=lambda each: figures[each][0] / each.count)
    largest, position = figures[crew]
    required = crew.pod_set.topology.required
    closest = ground.tree.path(position, required) if required and largest else ()
    excluded = _exclusions(ground, crew)
    sentences = [_shortfall(gang, crew, largest, closest, ground.empty), remark]
    if excluded:
        sentences.append(f"Excluded: {', '.join(_phrase(exclusion, crew) for exclusion in excluded)}.")
    cause = RefusalCause.NEVER_FITS if ground.empty else RefusalCause.FULL_NOW
    message = " ".join(filter(None, sentences))
    return Refusal(cause, message, crew.pod_set.name, crew.count, min(largest, crew.count), closest, excluded)
