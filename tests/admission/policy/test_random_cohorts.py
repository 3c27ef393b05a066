"""Random work in cohorts of plain quotas and budget pools. Promises are kept, and a restart starts nothing.

python -m tests.admission.policy.test_random_cohorts 0 1000      # those seeds, with a line for each that fails
"""

import sys
from contextlib import suppress
from random import Random

import pytest

from moorage.model.admission import ExtendRequest, WorkloadRef
from moorage.model.config import Preemption, Queue, Terms
from moorage.model.errors import MoorageError
from moorage.model.workload import WorkloadState
from tests.support.budget_builders import HOUR, budgeted, work
from tests.support.builders import RECLAIM, cohort, nodes, quota
from tests.support.lab import Lab

HOUR_MS = 1_000 * HOUR
STEPS = 40


def random_cohort(dice):
    """Queues q and r have a quota each, and a and b either that or budgets. There may be more nodes than quota."""

    def share():
        return {
            "resource_groups": quota(dice.choice([8, 8, 16])),
            "preemption": dice.choice([RECLAIM, RECLAIM, Preemption()]),
            "terms": Terms(
                min_runtime_ms=dice.choice([None, 2 * HOUR_MS]), max_min_runtime_ms=16 * HOUR_MS, notice_ms=0
            ),
        }

    has_pool = dice.random() < 0.5
    owners = [Queue(f"Queue/{name}", "Cohort/c", **share()) for name in ("qr" if has_pool else "abqr")]
    owners += [Queue("Queue/lab", "Cohort/c", **share())] if has_pool else []
    gpus = sum(each.resource_groups[0].flavors[0].quotas[0].nominal for each in owners)
    budgets = [budgeted("a", 1), budgeted("b", 1)] if has_pool else []
    return Lab(nodes(gpus // 8 + dice.choice([0, 2, 2])), cohort("c"), *owners, *budgets, audit=False)


def act(lab, dice, number):
    chance, running = dice.random(), lab.admitted()
    if chance < 0.6:
        size, limit_ms = dice.choice(["1x4", "1x8", "1x8", "2x8", "3x8"]), dice.choice([0, 3, 10]) * HOUR_MS
        lab.submit(work(f"{dice.choice('aabbqqr')}{number}", size, max_exec_ms=limit_ms))
    elif chance < 0.8 and running:
        lab.finish(dice.choice(running))
    elif chance < 0.9 and running:
        with suppress(MoorageError):
            lab.send(ExtendRequest(workload=WorkloadRef(dice.choice(running)), by_ms=4 * HOUR_MS))


def check_promises(lab, promised_at_ms):
    lab.obey()
    for uid, workload in lab.state.workloads.items():
        status = workload.status
        if status.state is not WorkloadState.PENDING:
            promised_at_ms.pop(uid, None)
        elif status.reservation and (at_ms := status.reservation.promised_at_ms):
            promised_at_ms[uid] = min(at_ms, promised_at_ms.get(uid, at_ms))
    assert [uid for uid, at_ms in promised_at_ms.items() if at_ms < lab.now_ms] == [], "a promise is broken"


@pytest.mark.parametrize("seed", range(12))
def test_promises_are_kept_and_a_restart_starts_nothing(seed):
    dice, promised_at_ms = Random(seed), {}
    lab = random_cohort(dice)
    for number in range(1, STEPS + 1):
        act(lab, dice, number)
        check_promises(lab, promised_at_ms)
        if number % 5 == 0:
            running = lab.admitted()
            lab.restart()
            lab.obey()
            assert lab.admitted() == running, "a restart starts work"
        for _ in range(dice.choice([0, 1, 2, 4])):
            lab.wait(HOUR // 2)
            check_promises(lab, promised_at_ms)


if __name__ == "__main__":
    for each in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            test_promises_are_kept_and_a_restart_starts_nothing(each)
        except AssertionError as error:
            print(each, error, flush=True)
