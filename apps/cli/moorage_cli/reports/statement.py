"""Adds GPU time up by groups, and prices it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from moorage.manifests.parsing.fields import advice, quoted
from moorage.model.ledger import Usage
from moorage.model.validation import require

GROUPS = ("day", "team", "queue", "person", "gpu", "cluster")
_OTHER_WORDS = {
    "submitter": "person",
    "user": "person",
    "flavor": "gpu",
    "type": "gpu",
    "gpu-type": "gpu",
    "date": "day",
}
_HOURS = ("funded_gpu_hours", "unfunded_gpu_hours", "gpu_hours")
_COSTS = ("funded_cost", "unfunded_cost", "cost")
_STRANDED = "stranded_gpu_hours"
_PRICE = re.compile(r"[0-9]{1,12}(\.[0-9]{0,12})?|\.[0-9]{1,12}")
_MS_PER_HOUR = 3_600_000

# By flavor, with None for all others.
Prices = Mapping[str | None, float]


def groups_from(texts: Iterable[str]) -> list[str]:
    words = [word.strip().lower() for text in texts for word in text.split(",")]
    groups = [_OTHER_WORDS.get(word, word) for word in words]
    for group in groups:
        require(group in GROUPS, "--by", f"cannot group by {quoted(group)}. {advice(group, GROUPS)}")
    return list(dict.fromkeys(groups))


def prices_from(texts: Iterable[str]) -> Prices:
    prices: dict[str | None, float] = {}
    for text in texts:
        flavor, mark, amount = (each.strip() for each in text.rpartition("="))
        is_price = _PRICE.fullmatch(amount)
        require(is_price, "--price", f"{quoted(amount)} is not a price. Write it like h100=2.50, or 2.50.")
        first_price = prices.setdefault(flavor if mark else None, float(amount))
        require(first_price == float(amount), "--price", f"{quoted(text)} is a second price. Keep one.")
    return prices


class Statement:
    def __init__(self, groups: list[str], prices: Prices, top: Collection[str], with_stranded: bool) -> None:
        """With `top`, the names that one queue has had, it takes only the time that was used at or below that."""
        self.groups, self.amounts = groups, _HOURS + (_COSTS if prices else ()) + (_STRANDED,) * with_stranded
        self._prices, self._top = prices, top
        self._sums: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: dict.fromkeys(self.amounts, 0.0))

    def _path(self, usage: Usage) -> list[str]:
        """As it was at the time, up to the top or else to the root. Empty if it was not below the top."""
        path = [usage.queue, *usage.ancestors]
        depth = next((depth for depth, name in enumerate(path, 1) if name in self._top), 0)
        return path[:depth] if self._top else path

    def _price(self, flavor: str) -> float:
        price = self._prices.get(flavor, self._prices.get(None))
        what = f"the GPU type {quoted(flavor)}" if flavor else "GPUs of no flavor"
        is_missing = price is None and bool(self._prices)
        require(not is_missing, "--price", f"there is none for {what}. Add it, or one for all others.")
        return price or 0.0

    def add(self, day: str, usage: Usage) -> None:
        if not (path := self._path(usage)):
            return
        # A team is a child of the top queue, or a root ClusterQueue itself, as its LocalQueues are not teams.
        team = path[-1] if not self._top and path[-1].startswith("ClusterQueue/") else path[-2:][0]
        names = {"day": day, "team": team, "queue": usage.queue, "person": usage.submitter, "gpu": usage.flavor}
        names["cluster"] = usage.cluster
        funded_gpu_ms = usage.gpu_ms - usage.unfunded_gpu_ms
        hours = [ms / _MS_PER_HOUR for ms in (funded_gpu_ms, usage.unfunded_gpu_ms, usage.gpu_ms)]
        price, sums = (
            self._price(usage.flavor) if usage.gpu_ms else 0,
            self._sums[tuple(map(names.__getitem__, self.groups))],
        )
        amounts = dict(zip((*_HOURS, *_COSTS), [*hours, *(each * price for each in hours)], strict=True))
        amounts[_STRANDED] = usage.stranded_gpu_ms / _MS_PER_HOUR
        for key in self.amounts:
            sums[key] += amounts[key]

    def rows(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.groups, names, strict=True)) | _rounded(sums) for names, sums in sorted(self._sums.items())
        ]

    def total(self) -> dict[str, Any]:
        return _rounded({key: sum(each[key] for each in self._sums.values()) for key in self.amounts})


def _rounded(sums: Mapping[str, float]) -> dict[str, Any]:
    return {key: round(amount, 6) for key, amount in sums.items()}
