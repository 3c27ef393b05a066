"""Checks a ledger's intervals against its history: no GPU-second may be charged twice."""

from collections import Counter, defaultdict
from itertools import pairwise
from math import inf


def check_one_workload(intervals, gpus):
    """Its runs follow one another, and none is charged for more than it asked."""
    by_span = Counter()
    # Under budgets, pods above a minimum have an interval beside that of the minimum.
    for each in intervals:
        if each.gpus and each.start_at_ms != each.end_at_ms:
            by_span[each.start_at_ms, each.end_at_ms or inf] += each.gpus
    spans = sorted((*span, charged) for span, charged in by_span.items())
    assert all(charged <= gpus for _, _, charged in spans), f"it asked for {gpus} GPUs: {intervals}"
    assert all(first[1] <= second[0] for first, second in pairwise(spans)), f"charged twice: {intervals}"


def check_nodes(history, intervals, capacity):
    """No node is charged for more than it has. Attempts whose ranks moved are left out, as history has no times."""
    moved = {(each.uid, each.attempt) for each in history if each.event in ("RANKS_LOST", "REPAIRED", "GROWN")}
    placed = {
        (each.uid, each.attempt): list(filter(None, each.ranks[0].nodes))
        for each in history
        if each.event == "ADMITTED"
    }
    changes = defaultdict(Counter)
    first_gpus = {(each.uid, each.attempt): each.gpus for each in intervals if each.part == 0}
    for each in intervals:
        key = each.uid, each.attempt
        # A smaller part follows the end of some ranks, and does not say which.
        for node in placed[key] if key not in moved and each.gpus == first_gpus[key] else ():
            changes[node][each.start_at_ms] += each.gpus / len(placed[key])
            changes[node][each.end_at_ms or inf] -= each.gpus / len(placed[key])
    for node, by_time in changes.items():
        gpus = 0
        for at_ms in sorted(by_time):
            gpus += by_time[at_ms]
            assert gpus <= capacity, f"{gpus:g} GPUs of {node} are charged at {at_ms}"
