"""Keeps the Jobs of one cluster that concern the hub, by the uid of their workload there."""

from collections.abc import Callable, Iterable

from moorage_k8s.client.informer import Store
from moorage_k8s.client.metadata import Json
from moorage_k8s.core.model.indexes import unindex


class JobCache(Store):
    def __init__(self, workload_of: Callable[[Json], str], changed: Callable[[str], None]) -> None:
        """`workload_of` is empty for a Job of no concern."""
        self._workload_of, self._changed = workload_of, changed
        self._workloads: dict[str, str] = {}
        self.jobs: dict[str, dict[str, Json]] = {}

    def of(self, workload: str) -> list[Json]:
        return list(self.jobs.get(workload, {}).values())

    def stored(self) -> Iterable[str]:
        return self._workloads

    def put(self, item: Json) -> None:
        self.drop(key := self.key(item))
        if workload := self._workload_of(item):
            item["metadata"].pop("managedFields", None)
            self._workloads[key] = workload
            self.jobs.setdefault(workload, {})[key] = item
            self._changed(workload)

    def drop(self, key: str) -> None:
        if workload := self._workloads.pop(key, ""):
            unindex(self.jobs, workload, key)
            self._changed(workload)
