"""Random losses, orders, refused evictions and idle GPUs, under quota and under budgets of GPU time."""

from collections import Counter
from functools import cache
from random import Random

import pytest

from moorage.model.admission import CancelRequest, DisruptionBudget, Observation, SyncRequest, WorkloadRef
from moorage.model.admission import ObservationKind as Kind
from moorage.model.config import NEVER, Queue, Terms
from moorage.model.fleet import SUBBLOCK
from moorage.model.workload import WorkloadState as S
from tests.support.budget_builders import budgeted
from tests.support.builders import WITHIN, flavor, gpus_of, group, job, node, settings, team
from tests.support.lab import Lab

SEEDS = range(12)
BUDGETS = ("web", "db")


def some_config(dice, has_budgets):
    idle = {"idle_after_ms": 20_000, "idle_grace_ms": 0, "notice_ms": dice.choice([0, 30_000])}
    groups = (group(own=32, flex=16) if dice.random() < 0.7 else group(flex=16, own=32),)
    if has_budgets:
        root = Queue("Queue/lab", resource_groups=groups, terms=Terms(min_runtime_ms=120_000, **idle))
        queues = [root, budgeted("a", 1), budgeted("b", 1)]
    else:
        queues = [each for name in "ab" for each in team(name, groups=groups, preemption=WITHIN, terms=Terms(**idle))]
    limits = settings(reserve_after_ms=dice.choice([NEVER, 5_000]), start_timeout_ms=0, stop_timeout_ms=10**9)
    return [flavor("own"), flavor("flex", provisioning_class="queued"), limits, *queues]


def host(number, **fields):
    return node(f"n{number}", 8, "b1", f"s{number % 2}", {"pool": "own" if number < 5 else "flex"}, **fields)


def some_job(dice, name, has_budgets):
    size, queue = dice.choice(["1x4", "1x8", "2x4", "2x8", "3x2"]), "Queue/" * has_budgets + dice.choice("ab")
    covered = {dice.choice(BUDGETS): int(size[0])} if dice.random() < 0.4 else {}
    level = dice.choice(["", "", SUBBLOCK])
    return job(name, size, queue, level, source="kubernetes", priority=dice.randrange(3), disruption_budgets=covered)


def sync(**fields):
    return SyncRequest("kubernetes", **fields)


def seen(dice, kind, uids, **fields):
    return sync(
        observations=tuple(Observation(uid, kind=kind, **fields) for uid in dice.sample(uids, min(1, len(uids))))
    )


def some_loss(dice, lab, number):
    """A node fails, and each gang reports its ranks there."""
    name = f"n{number}"
    reports = tuple(
        Observation(uid, kind=Kind.RANKS_LOST, ranks=ranks)
        for uid in lab.admitted()
        if (ranks := tuple(rank for rank, each in enumerate(lab.nodes_of(uid)) if each == name))
    )
    if dice.random() < 0.5:
        return sync(removed_nodes=(name,), observations=reports)
    return sync(nodes=(host(number, not_ready=True),), observations=reports)


def some_event(dice, lab, number, has_budgets):
    orders = {uid: each.status.provisioning for uid, each in lab.state.workloads.items() if each.status.provisioning}
    ordering = dice.choice([*orders] or [""])
    answered = {"uids": [ordering] if ordering else [], "request": orders[ordering].name if ordering else ""}
    events = {
        8: [sync(workloads=(some_job(dice, f"w{number}", has_budgets),))],
        5: [
            seen(dice, Kind.STOPPED, lab.named("STOPPING")),
            seen(dice, Kind.PROVISIONED, **answered),
            sync(nodes=(host(dice.randrange(8)),)),
        ],
        3: [
            some_loss(dice, lab, dice.randrange(8)),
            seen(dice, Kind.SUCCEEDED, lab.admitted()),
            seen(dice, Kind.SPARED, lab.named("STOPPING")),
            seen(dice, Kind.UTILISATION, lab.admitted(), busy=dice.choice([0.0, 0.0, 0.5]), period_ms=30_000),
            sync(disruption_budgets=(DisruptionBudget(dice.choice(BUDGETS), dice.randrange(4)),)),
        ],
        1: [
            seen(dice, Kind.STARTED, lab.admitted()),
            seen(dice, Kind.RANKS_FINISHED, lab.admitted(), ranks=(0,)),
            seen(dice, Kind.NOT_PROVISIONED, **answered),
            CancelRequest(workload=WorkloadRef(ordering or "nobody")),
        ],
    }
    return dice.choice([event for weight, some in events.items() for event in some * weight])


def pods_evicted(lab):
    pods = Counter()
    for uid in lab.named("STOPPING"):
        if lab.status(uid).stop.cause.name in ("PREEMPTED", "MOVED"):
            pods.update(lab.state.workloads[uid].spec.disruption_budgets)
    return pods


def check(lab, victims_before):
    """No node is overfilled, no required domain is split, and no new victim takes a budget past what it allows."""
    gpus = Counter()
    for uid, workload in lab.state.workloads.items():
        status, [pod_set] = workload.status, workload.spec.pod_sets
        names = list(filter(None, lab.nodes_of(uid))) if status.state.holds_nodes else []
        assert not pod_set.topology.required or len({int(name[1:]) % 2 for name in names}) < 2
        for name in names if status.state is not S.CLAIMED else ():
            gpus[name] += gpus_of(workload.spec) // pod_set.count
        if status.state in (S.ADMITTED, S.RUNNING):
            assert bool(status.assignments[0].vacant) == bool(status.loss)
            assert bool(status.provisioning) == ("flex" in status.assignments[0].flavors.values())
    assert max(gpus.values(), default=0) <= 8
    leaving = pods_evicted(lab)
    for uid in set(lab.victims()) - victims_before:
        if lab.status(uid).stop.force_at_ms:
            continue
        for name in lab.state.workloads[uid].spec.disruption_budgets:
            assert leaving[name] <= lab.state.disruption_budgets.allowed.get(name, 0)


def step(lab, *events):
    before = set(lab.victims())
    lab.step(*events)
    check(lab, before)


def restart(lab):
    known = sync(
        nodes=tuple(lab.state.fleet.nodes.values()),
        workloads=tuple(each.spec for each in lab.state.workloads.values()),
        disruption_budgets=tuple(DisruptionBudget(*each) for each in lab.state.disruption_budgets.allowed.items()),
        complete=True,
    )
    lab.restart()
    lab.send(known)


@cache
def history(seed):
    dice, has_budgets = Random(seed), seed % 3 == 2
    lab = Lab([], *some_config(dice, has_budgets))
    lab.sync(nodes=tuple(host(number) for number in range(8)), complete=True)
    for number in range(160):
        lab.now_ms += 5_000
        step(lab, some_event(dice, lab, number, has_budgets))
        while lab.answers and dice.random() < 0.85:
            step(lab, lab.answers.pop())
        if number % 20 == 19:
            lab.settle()
            assert all(lab.status(uid).wait for uid in lab.named("PENDING", "CLAIMED"))
            # A restart forgets every refusal, so it fills whatever vacancy a lost wake-up had stranded.
            vacant = {uid: lab.nodes_of(uid) for uid in lab.state.vacancies.uids}
            restart(lab)
            assert all(lab.nodes_of(uid) == names for uid, names in vacant.items() if uid in lab.admitted())
    lab.wait(301)
    assert not any(lab.status(uid).loss for uid in lab.admitted())
    return {word for entry in lab.stored.history for word in (entry.event, entry.cause)}


@pytest.mark.parametrize("seed", SEEDS)
def test_totals_and_hard_rules_hold_and_no_vacancy_is_stranded(seed):
    assert "ADMITTED" in history(seed)


def test_the_histories_meet_every_kind_of_trouble():
    troubles = {"REPAIRED", "NODE_LOST", "SPARED", "PREEMPTED", "PROVISIONED", "NOT_PROVISIONED", "IDLE", "NOT_IDLE"}
    assert troubles - set().union(*map(history, SEEDS)) == set()
