"""`verify` finds a cached total that is wrong, and every change of a status is typed and follows the legal moves."""

import pytest

from moorage.model.fleet import GPU
from moorage.model.workload import Workload, WorkloadState
from moorage.store.queue_tree import FlavorResource
from moorage.store.transitions import changed, moved
from moorage_admission.core.accounting.usage_windows import Series
from moorage_admission.core.state.verify import verify
from tests.support.budget_builders import budgeted, fleet
from tests.support.builders import job, nodes
from tests.support.lab import Lab

GPUS = FlavorResource("any", GPU)


def usage(state):
    return state.tree["Queue/a"].usage


FAULTS = {
    "held of Queue/a": lambda state: usage(state).held.update({GPUS: 1}),
    "reserved of Queue/a": lambda state: usage(state).reserved.update({GPUS: 1}),
    "running_charge of Queue/a": lambda state: setattr(usage(state), "running_charge", 1.0),
    "waiting_milli_gpus of Queue/a": lambda state: setattr(usage(state), "waiting_milli_gpus", 0),
    "the used rate of Queue/a": lambda state: state.usage.windows.add(Series.USED, "Queue/a", {"any": 1}, 0, 0),
    "the fleet's free_milli_gpus": lambda state: setattr(state.fleet, "free_milli_gpus", 8),
    "the reservations": lambda state: state.reservations.by_uid.clear(),
    "the backlog's priorities": lambda state: state.backlog.priorities.update({7: 1}),
}


@pytest.mark.parametrize("total", FAULTS)
def test_a_wrong_total_is_named(total):
    lab = Lab(nodes(2), fleet(), budgeted("a", 1), budgeted("b", 1))
    lab.run(job("running", "2x8", queue="Queue/a"))
    lab.submit(job("next", "2x8", queue="Queue/a"), job("promised", "2x8", queue="Queue/b"))
    assert lab.status("promised").reservation
    FAULTS[total](lab.state)
    with pytest.raises(AssertionError, match=total):
        verify(lab.state)


def test_a_state_cannot_be_changed_past_the_table_of_moves():
    with pytest.raises(AssertionError, match="moved"):
        changed(Workload(), state=WorkloadState.RUNNING)


def test_a_move_that_the_table_lacks_is_refused():
    lab = Lab(nodes(1))
    lab.run(job("running"))
    with pytest.raises(AssertionError, match="may not move from RUNNING to CLAIMED"):
        moved(lab.state.workloads["running"], WorkloadState.CLAIMED)
