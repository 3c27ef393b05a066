import pytest

from moorage.model.admission import Observation, ObservationKind, ReportRequest, SubmitRequest
from tests.support.builders import HIGH, WITHIN, job, nodes, team
from tests.support.lab import Lab

AWAITED = "It has 2 of its 3 pods."


def test_a_workload_does_not_start_while_its_source_awaits_something():
    lab = Lab(nodes(1))
    lab.submit(job("group", awaits=AWAITED))
    assert (lab.why("group"), lab.status("group").wait.message) == ("INCOMPLETE", AWAITED)
    lab.submit(job("group"))
    assert lab.admitted() == ["group"]


@pytest.mark.parametrize("change", [{"awaits": AWAITED}, {"disruption_budgets": {"default/web": 1}}])
def test_a_change_that_is_not_to_its_pods_stops_no_attempt(change):
    lab = Lab(nodes(1))
    lab.run(job("group"))
    lab.submit(job("group", **change))
    assert (lab.state_of("group"), lab.status("group").attempt) == ("RUNNING", 1)


@pytest.mark.parametrize(("unstarted", "state"), [(True, "PENDING"), (False, "FAILED")])
def test_what_runs_only_once_goes_back_in_line_if_no_pod_was_bound(unstarted, state):
    lab = Lab(nodes(1), *team("a", preemption=WITHIN))
    lab.submit(job("pod", once=True))
    lab.submit(job("urgent", priority=HIGH))
    lab.see("STOPPED", "pod", unstarted=unstarted)
    assert (lab.state_of("pod"), lab.admitted()) == (state, ["urgent"])


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("awaits", "a\0b"),
        ("disruption_budgets", {"": 1}),
        ("disruption_budgets", {"x" * 513: 1}),
        ("disruption_budgets", {"web": -1}),
        ("disruption_budgets", {str(number): 1 for number in range(65)}),
    ],
)
def test_a_bad_spec_is_refused_by_its_field(field, value):
    [submission] = Lab(nodes(1)).send(SubmitRequest(workloads=(job("bad", **{field: value}),))).submissions
    assert submission.problem.field.startswith(field)


@pytest.mark.parametrize(
    ("kind", "fields", "at_fault"),
    [
        ("UTILISATION", {"busy": 55.0, "period_ms": 1}, "busy"),
        ("UTILISATION", {"busy": float("nan"), "period_ms": 1}, "busy"),
        ("UTILISATION", {"busy": 0.5}, "period_ms"),
        ("UTILISATION", {"period_ms": -1}, "period_ms"),
        ("PROVISIONED", {}, "request"),
        ("PROVISIONED", {"request": "r", "node_labels": {"": "x"}}, "node_labels"),
    ],
)
def test_a_bad_observation_is_refused_by_its_field(kind, fields, at_fault):
    lab = Lab(nodes(1))
    lab.run(job("one"))
    seen = Observation("one", kind=ObservationKind[kind], **fields)
    assert [each.field for each in lab.send(ReportRequest(observations=(seen,))).problems] == [at_fault]
