"""Joins a trace, a fleet and a configuration into what a replay needs, or says why they do not go together."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moorage.manifests.parsing.fields import advice, quoted
from moorage.model.accelerators import DEFAULT_ACCELERATORS, MILLI_PER_GPU
from moorage.model.config import Config
from moorage.model.fleet import DEFAULT_LEVELS, SHORT_LEVELS, Node
from moorage.model.matching import unmatched_label
from moorage.model.quantities import shown_duration
from moorage.model.validation import require
from moorage.model.value import Value
from moorage_simulator import policies
from moorage_simulator.policies import Policy
from moorage_simulator.queues import Queues
from moorage_simulator.trace import Job

_NO_CONFIG = Config()


class Line(Value, frozen=True):
    """Where the jobs of one of the trace's queues are submitted, and on what terms."""

    queue: str = ""
    namespace: str = "default"
    budget_gpus: float = 0.0
    min_runtime_ms: int = 0
    # With 0, the jobs' own minimum runtimes are dropped.
    max_min_runtime_ms: int = 0
    # In place of the queue.
    route: str = ""
    labels: dict[str, str] = {}


class Setup(Value, frozen=True):
    config: Config
    nodes: tuple[Node, ...]
    lines: dict[str, Line]
    uses_priorities: bool = True
    warnings: tuple[str, ...] = ()
    # With more than one, the nodes are divided among them in order, under a hub.
    clusters: int = 1


def gpus_of(node: Node) -> float:
    return DEFAULT_ACCELERATORS.milli_gpus(node.allocatable) / MILLI_PER_GPU


def usable_gpus(node: Node) -> float:
    return 0 if node.cordoned or node.not_ready else gpus_of(node)


def _lines(names: dict[str, str], written: Config, config: Config, fleet_gpus: float) -> dict[str, Line]:
    """What is owed follows from the budgets as written, so that a baseline is held to the same."""
    as_written, in_force = Queues(written), Queues(config)
    entitlements = {text: as_written.entitlement(name, fleet_gpus) for text, name in names.items()}
    sharers = Counter(owner for owner, _ in entitlements.values())
    lines = {}
    for text, name in sorted(names.items()):
        owner, gpus = entitlements[text]
        local = (each.name.split("/")[1] for each in in_force.path(name) if each.kind == "LocalQueue")
        lines[text] = Line(name, next(local, "default"), gpus / sharers[owner], *in_force.min_runtimes_ms(name))
    return lines


def _check_jobs(jobs: Sequence[Job], lines: dict[str, Line], config: Config) -> None:
    levels = dict.fromkeys([*DEFAULT_LEVELS, *(level for each in config.topologies for level in each.levels)])
    for job in jobs:
        if job.level and job.level not in levels:
            choices = [*SHORT_LEVELS, *(level for level in levels if level not in DEFAULT_LEVELS)]
            raise job.error("topology", f"unknown topology level {quoted(job.level)}. {advice(job.level, choices)}")
        if job.min_runtime_ms and 0 < (cap := lines[job.queue].max_min_runtime_ms) < job.min_runtime_ms:
            asked, most = shown_duration(job.min_runtime_ms), shown_duration(cap)
            message = f"{asked} is above the cap of {most} in queue {quoted(job.queue)}. Lower it, or raise the cap."
            raise job.error("min_runtime_s", message)


def _flavors_without_nodes(config: Config, nodes: Sequence[Node]) -> Iterator[str]:
    used = {flavor for queue in config.queues for flavor, _ in queue.quotas()}
    for flavor in (each for each in config.flavors if each.name in used):
        if all(unmatched_label(flavor.node_labels, node.labels) for node in nodes):
            labels = ", ".join(f"{key}={value}" for key, value in flavor.node_labels.items())
            yield f'No node has {labels}, which the flavor "{flavor.name}" selects. Give --nodes a file with labels.'


def set_up(jobs: Sequence[Job], nodes: Sequence[Node], policy: Policy, written: Config = _NO_CONFIG) -> Setup:
    fleet_gpus = sum(map(usable_gpus, nodes))
    require(fleet_gpus, "--nodes", "has no usable GPU. Give at least one node with GPUs.")
    firsts: dict[str, Job] = {}
    for job in jobs:
        firsts.setdefault(job.queue, job)
    if written.queues:
        queues = Queues(written)
        names = {text: queues.named_by(job) for text, job in firsts.items()}
    else:
        written = policies.with_equal_budgets(written, firsts)
        names = {text: policies.plain_queue_name(text) for text in firsts}
    config = policies.under(policy, written)
    lines = _lines(names, written, config, fleet_gpus)
    _check_jobs(jobs, lines, config)
    warnings = list(_flavors_without_nodes(written, nodes))
    dropped = next((job for job in jobs if job.min_runtime_ms and not lines[job.queue].max_min_runtime_ms), None)
    if dropped and policy is Policy.BUDGETS:
        warnings.append(f"min_runtime_s is not used in queues that allow none, such as {quoted(dropped.queue)}.")
    return Setup(config, tuple(nodes), lines, policy is Policy.BUDGETS, tuple(warnings))
