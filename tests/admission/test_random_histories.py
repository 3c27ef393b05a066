"""Random events, some of which overtake placement's answers. The lab recounts every total whenever it settles."""

import random

import pytest

from moorage.model.admission import ApplyRequest, CancelRequest, Observation, ReportRequest, SubmitRequest, WorkloadRef
from moorage.model.admission import ObservationKind as Kind
from moorage.model.config import NEVER, Config, ObjectRef, Settings
from moorage.model.fleet import GPU, SUBBLOCK
from tests.support.builders import flavor, group, job, node, team
from tests.support.lab import Lab

NO_RESERVATIONS = Settings("default", reserve_after_ms=NEVER)


def some_node(dice, name):
    labels = {"pool": dice.choice("xy")}
    return node(name, dice.choice([4, 8, 8]), "b1", dice.choice(["s1", "s2"]), labels, cordoned=dice.random() < 0.1)


def some_team(dice, name):
    return team(name, groups=[group(x=dice.choice([4, 16, 99]), y=dice.choice([0, 8, 99]))])


def some_job(dice, name):
    size, level = dice.choice(["1x1", "1x4", "1x8", "2x4", "2x8", "3x2"]), dice.choice(["", SUBBLOCK])
    return job(name, size, dice.choice("ab"), level, priority=dice.randrange(2), held=dice.random() < 0.1)


def some_event(dice, lab, number):
    unfinished = [uid for uid, each in lab.state.workloads.items() if not each.status.state.finished]
    uid, name = dice.choice(unfinished or [f"w{number}"]), f"n{dice.randrange(6)}"
    events = {
        8: [SubmitRequest(workloads=tuple(some_job(dice, f"w{number}-{i}") for i in range(dice.randint(1, 3))))],
        4: [ReportRequest(observations=(Observation(uid, kind=kind, ranks=(0,)),)) for kind in Kind if kind],
        2: [SubmitRequest(workloads=(some_job(dice, uid),)), ApplyRequest(nodes=(some_node(dice, name),))],
        1: [
            CancelRequest(workload=WorkloadRef(uid)),
            ApplyRequest(config=Config.of(some_team(dice, dice.choice("ab")))),
            ApplyRequest(removed_config=(ObjectRef("queues", "LocalQueue/default/b"),)),
            ApplyRequest(removed_nodes=(name,)),
        ],
    }
    return dice.choice([event for weight, some in events.items() for event in some * weight])


@pytest.mark.parametrize("seed", range(20))
def test_totals_stay_true_and_no_workload_that_could_start_is_left_waiting(seed):
    dice = random.Random(seed)
    fleet = [some_node(dice, f"n{number}") for number in range(6)]
    lab = Lab(fleet, flavor("x"), flavor("y"), NO_RESERVATIONS, *some_team(dice, "a"), *some_team(dice, "b"))
    for number in range(200):
        lab.now_ms += 1_000
        answers = [lab.answers.pop()] if lab.answers and dice.random() < 0.5 else []
        lab.step(some_event(dice, lab, number), *answers)
        if dice.random() < 0.3:
            lab.settle()
            assert all(lab.status(uid).wait for uid in lab.named("PENDING"))
        if number % 25 == 24:
            lab.settle()
            # A restart forgets every refusal, so it starts whatever a lost wake-up had stranded.
            waiting = lab.named("PENDING")
            lab.restart()
            assert lab.named("PENDING") == waiting
    assert sum(each.resources[GPU] for each in lab.stored.intervals.values()) > 0
