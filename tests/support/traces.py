"""Jobs in seconds, and replays of them on a few nodes."""

from random import Random

from moorage.manifests.node_tables import uniform_nodes
from moorage.model.config import Config
from moorage_simulator.policies import Policy
from moorage_simulator.replay import replay
from moorage_simulator.report import Report
from moorage_simulator.setups import set_up
from moorage_simulator.trace import Job, in_arrival_order

HOUR = 3_600
HEADER = "name,queue,submit_s,duration_s,pods,gpus_per_pod"


def job(name, at=0, lasts=100, pods=1, gpus=8, queue="a", **fields):
    return Job(name, queue, at * 1000, lasts * 1000, pods, gpus, **fields)


def setup_for(jobs, nodes=1, policy="budgets", config=()):
    fleet = uniform_nodes(str(nodes), "nodes") if isinstance(nodes, int) else nodes
    return set_up(jobs, fleet, Policy(policy), Config.of(config))


def played(jobs, nodes=1, policy="budgets", config=()):
    jobs = in_arrival_order(jobs)
    setup = setup_for(jobs, nodes, policy, config)
    return Report.of(policy, setup, replay(jobs, setup))


def spans(report):
    return [(run.job.name, run.start_ms / 1000, run.end_ms / 1000) for run in report.replay.runs]


def busy_days(seed, count=120):
    """About twice what four nodes can do, from three queues."""
    rng = Random(seed)
    shapes = [(1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (3, 8)]
    return [
        job(
            f"j{n}",
            rng.randrange(72 * HOUR),
            rng.choice([600, HOUR, 5 * HOUR, 14 * HOUR]),
            *rng.choice(shapes),
            queue=rng.choice("aabc"),
        )
        for n in range(count)
    ]
