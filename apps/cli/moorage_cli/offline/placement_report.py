"""Shows placement's answer: drawn by domain for a person, or as JSON."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from moorage.model.fleet import HOST, HOSTNAME, Node, Ranks, level_name
from moorage.model.placement import Allocation, Answer, Plan
from moorage.model.quantities import counted
from moorage_cli.common.terminal import plain, print_table
from moorage_cli.offline.place_input import PlaceInput, gpus_by_node

_MOST_NODES_DRAWN = 16
_MOST_GPUS_DRAWN = 16
_LEGEND = "One character per GPU: # this workload, x freed and not needed, o in use, . free"


def _flat(ranks: Iterable[Ranks]) -> list[str]:
    return [name for each in ranks for name in each.nodes]


def as_json(place_input: PlaceInput, answer: Answer) -> dict[str, object]:
    if refusal := answer.refusal:
        return {
            "placed": False,
            "nodes": [],
            "optimal": False,
            "cause": refusal.cause.name,
            "reason": refusal.message,
            "pod_set": refusal.pod_set,
            "asked": refusal.asked,
            "largest_gang": refusal.largest_gang,
            "closest_domain": refusal.closest_domain,
            "excluded": [
                {"rule": each.rule.name, "detail": each.detail, "nodes": each.nodes} for each in refusal.excluded
            ],
        }
    plan = answer.plan
    assert plan
    pod_sets = zip(place_input.gang.pod_sets, plan.ranks, strict=True)
    return {
        "placed": True,
        "nodes": place_input.nodes_by_rank(plan),
        "optimal": plan.optimal,
        "gap": plan.gap,
        "pod_sets": [{"name": pod_set.name, "nodes": ranks.nodes} for pod_set, ranks in pod_sets],
        "domains": dict(zip(place_input.gang.levels, plan.domains, strict=True)),
        "victims": [
            {"name": each.id, "lost_gpu_seconds": each.lost_gpu_seconds, "moved_to": _flat(each.moved_to)}
            for each in plan.victims
        ],
    }


def _spans(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)


class _Drawing:
    def __init__(self, place_input: PlaceInput, plan: Plan) -> None:
        self._nodes, self._by_rank = place_input.nodes, place_input.nodes_by_rank(plan)
        self.levels = tuple(level for level in place_input.gang.levels if level not in (HOST, HOSTNAME))
        evicted = {victim.id for victim in plan.victims}
        accelerators = self._accelerators = place_input.accelerators
        self._own = gpus_by_node([Allocation(place_input.name, place_input.gang.pod_sets, plan.ranks)], accelerators)
        self._staying = gpus_by_node((held for held in place_input.running if held.id not in evicted), accelerators)
        self._leaving = gpus_by_node((held for held in place_input.running if held.id in evicted), accelerators)

    def _cell(self, node: Node) -> str:
        size, own = self._accelerators.devices(node.allocatable), self._own[node.name]
        if size > _MOST_GPUS_DRAWN:
            return f"{own}#/{size}"
        in_use = "#" * own + "o" * self._staying[node.name] + "x" * (self._leaving[node.name] - own)
        return in_use.ljust(size, ".") or "-"

    def rows(self) -> Iterator[list[str]]:
        """One per domain that the gang uses, in the order of its ranks."""
        path_of = {node.name: tuple(node.labels.get(level, "") for level in self.levels) for node in self._nodes}
        members: dict[tuple[str, ...], list[Node]] = {}
        for node in self._nodes:
            members.setdefault(path_of[node.name], []).append(node)
        ranks: dict[tuple[str, ...], list[int]] = {}
        names = self._by_rank
        for rank, name in enumerate(names):
            ranks.setdefault(path_of[name], []).append(rank)
        first_rank = {name: rank for rank, name in reversed(list(enumerate(names)))}
        for path, numbers in ranks.items():
            nodes = sorted(members[path], key=lambda node: first_rank.get(node.name, len(names)))
            cells = " ".join(map(self._cell, nodes[:_MOST_NODES_DRAWN]))
            more = f" and {len(nodes) - _MOST_NODES_DRAWN:,} more" if len(nodes) > _MOST_NODES_DRAWN else ""
            used = [node.name for node in nodes if node.name in first_rank]
            yield [
                *path,
                _spans(numbers),
                " ".join(used) if len(used) < 3 else f"{used[0]} .. {used[-1]}",
                cells + more,
            ]


def show(place_input: PlaceInput, answer: Answer) -> None:
    if answer.refusal:
        print(plain(f"{place_input.name} is not placed. {answer.refusal.message}"))
    if not (plan := answer.plan):
        return
    spans = ", ".join(
        counted(count, level_name(level)) for level, count in zip(place_input.gang.levels, plan.domains, strict=True)
    )
    proof = "Proved optimal." if plan.optimal else f"The best found, within {plan.gap:.1%} of optimal."
    print(plain(f"{place_input.name}: {counted(len(_flat(plan.ranks)), 'pod')} in {spans}. {proof}"), end="\n\n")
    drawing = _Drawing(place_input, plan)
    print_table([*(level_name(level).upper() for level in drawing.levels), "RANKS", "NODES", "GPUS"], drawing.rows())
    print(f"\n{_LEGEND}")
    if plan.victims:
        print()
        rows = ([v.id, v.tier, f"{v.lost_gpu_seconds / 3600:.2f}", " ".join(_flat(v.moved_to))] for v in plan.victims)
        print_table(["VICTIM", "PRIORITY", "LOST GPU-HOURS", "MOVES TO"], rows)
