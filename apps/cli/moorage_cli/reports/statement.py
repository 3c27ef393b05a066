"""Adds GPU time up by groups, and prices it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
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
    def __init__(self, groups: list[str], prices: Prices, parents: Mapping[str, str], top: str) -> None:
        """It takes only the queues at or below `top`, if that is named."""
        self.groups, self.amounts = groups, _HOURS + (_COSTS if prices else ())
        self._prices, self._parents, self._top = prices, parents, top
        self._sums: dict[tuple[str, ...], dict[str, float]] = defaultdict(lambda: dict.fromkeys(self.amounts, 0.0))

    def _path(self, queue: str) -> list[str]:
        """Up to the top, or else to the root."""
        path = [queue]
        while path[-1] != self._top and (parent := self._parents.get(path[-1])) and parent not in path:
            path.append(parent)
        return path

    def _price(self, flavor: str) -> float:
        price = self._prices.get(flavor, self._prices.get(None))
        what = f"the GPU type {quoted(flavor)}" if flavor else "GPUs of no flavor"
        is_missing = price is None and bool(self._prices)
        require(not is_missing, "--price", f"there is none for {what}. Add it, or one for all others.")
        return price or 0.0

    def add(self, day: str, usage: Usage) -> None:
        path = self._path(usage.queue)
        if self._top not in ("", path[-1]):
            return
        # A team is a child of the top queue, or a root ClusterQueue itself, as its LocalQueues are not teams.
        team = path[-1] if not self._top and path[-1].startswith("ClusterQueue/") else path[-2:][0]
        names = {"day": day, "team": team, "queue": usage.queue, "person": usage.submitter, "gpu": usage.flavor}
        names["cluster"] = usage.cluster
        funded_gpu_ms = usage.gpu_ms - usage.unfunded_gpu_ms
        hours = [ms / _MS_PER_HOUR for ms in (funded_gpu_ms, usage.unfunded_gpu_ms, usage.gpu_ms)]
        price, sums = self._price(usage.flavor), self._sums[tuple(map(names.__getitem__, self.groups))]
        for key, amount in zip(self.amounts, [*hours, *(each * price for each in hours)], strict=False):
            sums[key] += amount

    def rows(self) -> list[dict[str, Any]]:
        return [
            dict(zip(self.groups, names, strict=True)) | _rounded(sums) for names, sums in sorted(self._sums.items())
        ]

    def total(self) -> dict[str, Any]:
        return _rounded({key: sum(each[key] for each in self._sums.values()) for key in self.amounts})


def _rounded(sums: Mapping[str, float]) -> dict[str, Any]:
    return {key: round(amount, 6) for key, amount in sums.items()}
