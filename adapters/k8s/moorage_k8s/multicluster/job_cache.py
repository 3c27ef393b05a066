"""Keeps the Jobs of one cluster that concern the hub, by the uid of their workload there."""

from collections.abc import Callable, Iterable

from moorage_k8s.client.metadata import Json


class JobCache:
    def __init__(self, workload_of: Callable[[Json], str], changed: Callable[[str], None]) -> None:
        """`workload_of` is empty for a Job of no concern."""
        self._workload_of, self._changed = workload_of, changed
        self._workloads: dict[str, str] = {}
        self.jobs: dict[str, dict[str, Json]] = {}

    def of(self, workload: str) -> list[Json]:
        return list(self.jobs.get(workload, {}).values())

    def key(self, item: Json) -> str:
        return str(item["metadata"]["uid"])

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
            del self.jobs[workload][key]
            if not self.jobs[workload]:
                del self.jobs[workload]
            self._changed(workload)
