"""No change of a budget is lost, and none can leave its siblings above 100%."""

import pytest

from moorage.model.config import Budget, BudgetChange
from moorage.model.errors import MoorageError
from tests.support.budget_builders import HOUR, budgeted, lab_of


@pytest.fixture
def lab():
    return lab_of(1, budgeted("a", percent=70), budgeted("b", percent=20), budgeted("c", 1))


def change(lab, queue, percent, hours=0):
    return BudgetChange(f"Queue/{queue}", Budget(percent), hours and lab.now_ms + hours * HOUR * 1000)


def percent_of(lab, queue):
    return lab.queue(f"Queue/{queue}").budget.budget.percent


def test_a_temporary_change_lies_on_top_of_a_lasting_one(lab):
    lab.apply(change(lab, "a", 50))
    lab.apply(change(lab, "a", 45, hours=2))
    lab.apply(change(lab, "a", 40, hours=1))
    lab.restart()
    assert percent_of(lab, "a") == 40
    lab.wait(HOUR)
    assert percent_of(lab, "a") == 50


def test_an_edit_of_budgets_that_have_changed_since_they_were_read_is_refused(lab):
    read = {"Queue/lab": lab.queue("Queue/lab").budgets_version}
    lab.apply(change(lab, "a", 60), budgets_versions=read)
    with pytest.raises(MoorageError) as caught:
        lab.apply(change(lab, "b", 10), budgets_versions=read)
    assert (caught.value.reason, percent_of(lab, "b")) == ("CONFLICT", 20)
    lab.restart()
    lab.apply(change(lab, "b", 10), budgets_versions={"Queue/lab": lab.queue("Queue/lab").budgets_version})


@pytest.mark.parametrize("hours", [0, 3])
def test_a_change_that_an_expiry_would_take_above_100_percent_is_refused(lab, hours):
    lab.apply(change(lab, "a", 40, hours=2))
    with pytest.raises(MoorageError, match="120% once a temporary change expires"):
        lab.apply(change(lab, "b", 50, hours))
    lab.apply(change(lab, "b", 50, hours=2))
