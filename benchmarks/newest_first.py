"""The baseline for victims: take the newest until the gang fits, then spare those that are not needed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from moorage.model.fleet import GPU
from moorage.model.placement import Allocation


def newest_first(running: Sequence[Allocation], domain_of: Mapping[str, object], wanted: int) -> list[Allocation]:
    """Victims on a full fleet, for `wanted` whole nodes in one domain."""
    free: Counter[str] = Counter()
    whole: Counter[object] = Counter()

    def count(victim: Allocation, sign: int) -> None:
        for name in victim.ranks[0].nodes:
            whole[domain_of[name]] -= free[name] == 8
            free[name] += sign * victim.pod_sets[0].requests[GPU]
            whole[domain_of[name]] += free[name] == 8

    taken = []
    for victim in sorted(running, key=lambda each: -each.saved_at_ms):
        taken.append(victim)
        count(victim, +1)
        if max(whole.values()) >= wanted:
            break
    needed = []
    for victim in reversed(taken):
        count(victim, -1)
        if max(whole.values()) < wanted:
            count(victim, +1)
            needed.append(victim)
    return needed
