"""What a configuration says of a trace's queues.

Shares and terms are worked out here and not asked of admission, since a replay checks admission against them.
"""

from collections import defaultdict

from moorage.manifests.parsing.fields import advice, quoted
from moorage.model.accelerators import DEFAULT_ACCELERATORS, MILLI_PER_GPU
from moorage.model.config import Config, Queue
from moorage_simulator.trace import Job

BUDGETED_MIN_RUNTIME_MS = 8 * 3_600_000
_CHOICES_SHOWN = 20


class Queues:
    def __init__(self, config: Config) -> None:
        self._by_name = {queue.name: queue for queue in config.queues}
        self._children: dict[str, list[Queue]] = defaultdict(list)
        for queue in config.queues:
            self._children[queue.parent].append(queue)

    def _ways_in(self, queue: Queue) -> list[str]:
        if queue.kind != "ClusterQueue":
            return [queue.name]
        return [each.name for each in self._children[queue.name] if each.kind == "LocalQueue"]

    def named_by(self, job: Job) -> str:
        """The full name of the queue that the job is submitted to."""
        usable = [queue for queue in self._by_name.values() if queue.kind != "Cohort"]
        exact = [queue for queue in usable if job.queue in (queue.name, queue.name.partition("/")[2])]
        exact = exact or [queue for queue in usable if job.queue in queue.full_former_names()]
        named = exact or [queue for queue in usable if queue.name.endswith(f"/{job.queue}")]
        if not named:
            names = dict.fromkeys(queue.name.partition("/")[2] for queue in usable)
            hint = advice(job.queue, names)
            if len(names) > _CHOICES_SHOWN and not hint.endswith("?"):
                hint = "Add it to the files."
            raise job.error("queue", f"the configuration has no queue {quoted(job.queue)}. {hint}")
        found = sorted({name for queue in named for name in self._ways_in(queue)})
        if not found:
            raise job.error("queue", f"{named[0].name} has no LocalQueue to submit to. Add one to the files.")
        if len(found) > 1:
            choices = ", ".join(found[:_CHOICES_SHOWN])
            raise job.error("queue", f"{quoted(job.queue)} could mean any of {choices}. Write one of those.")
        return found[0]

    def path(self, name: str) -> list[Queue]:
        """From the queue up to its root."""
        path: dict[str, Queue] = {}
        while name in self._by_name and name not in path:
            path[name] = self._by_name[name]
            name = path[name].parent
        return list(path.values())

    def _among_budgets(self, queue: Queue) -> bool:
        return any(sibling.budget for sibling in self._children[queue.parent])

    def min_runtimes_ms(self, name: str) -> tuple[int, int]:
        """The default and the cap."""
        path = self.path(name)
        usual = BUDGETED_MIN_RUNTIME_MS if any(map(self._among_budgets, path)) else 0
        default = next((ms for each in path if (ms := each.terms.min_runtime_ms) is not None), usual)
        cap = next((ms for each in path if (ms := each.terms.max_min_runtime_ms) is not None), max(default, usual))
        return min(default, cap), cap

    def _part_of_parent(self, queue: Queue) -> float:
        if not queue.budget:
            return 0.0 if self._among_budgets(queue) else 1.0
        if not queue.budget.weight:
            return queue.budget.percent / 100
        budgets = [each.budget for each in self._children[queue.parent] if each.budget]
        left = max(0.0, 1 - sum(each.percent for each in budgets) / 100)
        return left * queue.budget.weight / sum(each.weight for each in budgets)

    def entitlement(self, name: str, fleet_gpus: float) -> tuple[str, float]:
        """The nearest queue with a budget or a quota, and what that comes to in GPUs."""
        path, worth = self.path(name), DEFAULT_ACCELERATORS.worth
        holder = next((each for each in path if each.resource_groups), path[-1])
        nominal = [
            quota.nominal * worth(quota.resource) / MILLI_PER_GPU
            for _, quota in holder.quotas()
            if worth(quota.resource)
        ]
        gpus = float(min(sum(nominal), fleet_gpus) if nominal else fleet_gpus)
        below = path[: path.index(holder)]
        for queue in below:
            gpus *= self._part_of_parent(queue)
        return next((each for each in below if self._among_budgets(each)), holder).name, gpus
