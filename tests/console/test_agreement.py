"""The console, the command line and Kubernetes events say the same of every state, and what they say is so."""

from dataclasses import dataclass, field

import pytest

from moorage.model.access import Caller, Role
from moorage.model.admission import NodeStatus, Observation, ObservationKind, ReportRequest
from moorage.model.config import Brake, Budget, BudgetChange, Drain, ObjectRef, Queue, Terms, ref_of
from moorage.model.fleet import GPU
from moorage.model.ledger import Sample
from moorage.model.node_facts import unlisted
from moorage.model.overview import GetFleetRequest
from moorage.model.utc import shown_utc
from moorage.model.workload import WorkloadState, WorkloadStatus
from moorage.model.workload_facts import in_state_since_ms
from moorage_cli.common import budget_views, views
from moorage_cli.reports import describe
from moorage_cli.workloads.explain import lines_of
from moorage_console import budgets, calendar, fleet, shares, story
from moorage_console.formats import told
from moorage_console.overview import with_loss_where_it_was_held
from moorage_console.visits import Visit
from moorage_hub import member_queries
from moorage_k8s.core.reconcile import owner_events
from tests.support.booking_builders import at, booking
from tests.support.budget_builders import HOUR, budgeted, lab_of, work
from tests.support.builders import flavor, group, job, node, nodes, settings
from tests.support.lab import Lab
from tests.support.lab_client import LabClient, text_of


def time(seconds):
    return shown_utc(at(seconds))


def running(size="1x8", **fields):
    lab = lab_of(2, notice_s=60)
    lab.run(work("a1", size, source="runner", **fields))
    return lab


def drained(in_s=0, size="2x8", **fields):
    lab = running(size)
    lab.apply(Drain("d", ("n1",), at_ms=in_s and at(in_s), by="ops", **fields))
    return lab


def then(lab, *steps):
    for step in steps:
        step(lab)
    return lab


def waits(seconds):
    return lambda lab: lab.wait(seconds)


def sees(kind, **fields):
    return lambda lab: lab.see(kind, "a1", **fields)


def applies(*config, **fields):
    return lambda lab: lab.apply(*config, **fields)


def submitted(size="1x8", before=(), **fields):
    lab = lab_of(2, notice_s=60)
    for each in before:
        lab.run(each)
    lab.submit(work("a1", size, source="runner", **fields))
    return lab


def lost_n1(**fields):
    return then(running("2x8"), applies(nodes=[node("n1", **fields)]), sees("RANKS_LOST", ranks=(0,)))


def idle():
    lab = running()
    lab.apply(Queue("Queue/lab", terms=Terms(idle_after_ms=60_000, idle_grace_ms=600_000)))
    return then(lab, waits(60), sees("UTILISATION", period_ms=60_000))


def crashed():
    lab = running()
    crash = sees("POD_FAILED", nodes=tuple(lab.nodes_of("a1")), message="Pod a1-0 exited with code 3.")
    return then(lab, waits(5), crash, sees("FAILED", message="Its retries are spent."))


def claimed():
    lab = submitted(before=[work("b1", "2x8", source="runner", min_runtime_ms=1)])
    return then(lab, waits(1))


@dataclass
class Case:
    make: object
    state: str
    # What `get`, `explain`, the console and the events must all say.
    facts: list = field(default_factory=list)
    # What the events must say too, as `explain` and the console do.
    advice: list = field(default_factory=list)


WORKLOADS = {
    "never fits": Case(lambda: submitted("3x8"), "PENDING", ["It needs 3 pods"], ["no more than 2 pods"]),
    "held": Case(lambda: submitted(held=True), "PENDING", ["It is held."], ["Lift the hold where"]),
    "unsupported": Case(lambda: submitted(unsupported=("x",)), "PENDING", ["cannot honour x"], ["Remove that"]),
    "no queue": Case(lambda: submitted(queue="none"), "PENDING", ["Queue/none"], ["Create or correct"]),
    "promised": Case(lambda: submitted("2x8", [work("b1", "2x8")]), "PENDING", [time(8 * HOUR + 60)[:15]]),
    "backing off": Case(
        lambda: then(running(), sees("STOPPED")), "PENDING", ["backing off after attempt 1"], ["`moorage release`"]
    ),
    "claimed": Case(claimed, "CLAIMED", advice=["it starts when the evicted pods are gone"]),
    "admitted": Case(submitted, "ADMITTED"),
    "running": Case(running, "RUNNING"),
    "drain ahead": Case(
        lambda: drained(HOUR), "RUNNING", [f"by {time(HOUR)}. Its protection now ends at {time(HOUR - 60)}."]
    ),
    "lost node": Case(lambda: lost_n1(not_ready=True), "RUNNING", ["It has lost its pods on n1."]),
    "idle": Case(idle, "RUNNING", [f"idle since {time(0)}. It is evicted if they still are at {time(660)}."]),
    "notice": Case(
        lambda: then(drained(HOUR), waits(HOUR - 30)),
        "STOPPING",
        [f"Its node n1 is to be drained by ops at {time(HOUR)}.", f"has until {time(HOUR)} to save its work."],
    ),
    "stuck": Case(lambda: then(drained(HOUR), waits(3 * HOUR)), "STOPPING", ["outstayed the stop timeout"]),
    "kubectl drain": Case(lambda: lost_n1(cordoned=True), "STOPPING", ["A drain removed its pods on n1"]),
    "succeeded": Case(lambda: then(running(), sees("SUCCEEDED")), "SUCCEEDED"),
    "failed": Case(crashed, "FAILED", ["Its retries are spent. Pod a1-0 exited with code 3."]),
    "time limit": Case(
        lambda: then(running(max_exec_ms=60_000), waits(61), sees("STOPPED")), "FAILED", ["reached its time limit"]
    ),
    "cancelled": Case(lambda: then(submitted("3x8"), lambda lab: lab.cancel("a1")), "CANCELLED", ["was cancelled"]),
}


def events_of(workload):
    status = workload.status
    of_status = owner_events.notice_event, owner_events.idle_event, owner_events.drain_event, owner_events.loss_event
    events = [owner_events.wait_event(workload), owner_events.transition_event(WorkloadStatus(), status)]
    return " ".join(each.message for each in [*events, *(event(status) for event in of_status)] if each)


def test_every_state_of_a_workload_has_a_case():
    assert {each.state for each in WORKLOADS.values()} == {each.name for each in WorkloadState if each}


@pytest.mark.parametrize("case", WORKLOADS.values(), ids=WORKLOADS)
def test_all_say_the_same_of_a_workload(case):
    client = LabClient(case.make())
    explained = client.explain("a1")
    view = views.workload_view(explained.workload)
    page = text_of(client.page(story.workload, uid="a1")).partition(" Attempts ")[0]
    explain, events = " ".join(" ".join(lines_of(explained)).split()), events_of(explained.workload)
    row = " ".join(str(cell(view)) for cell in views.WORKLOAD_COLUMNS.values())
    assert view["state"] == case.state
    for fact in [*case.facts, *filter(None, [view["reason"]]), *view["warnings"]]:
        for said in (page, explain, events, row):
            assert fact in said
    for sentence in [*case.advice, *explained.advice]:
        assert sentence in page
        assert sentence in explain
    for sentence in case.advice:
        assert sentence in events
    for said in (page, explain, row) if view["protected_until"] else ():
        assert views.clock(view["protected_until"]) in said


def test_a_run_that_a_drain_cuts_short_is_nowhere_shown_with_its_full_protection():
    client = LabClient(drained(HOUR))
    for said in (text_of(client.page(story.workload, uid="a1")), " ".join(lines_of(client.explain("a1")))):
        assert time(8 * HOUR) not in said
        assert "Nothing evicts" not in said


def test_the_time_beside_a_state_is_the_time_in_that_state():
    lab, since = submitted("2x8"), []
    for step in (sees("STARTED"), lambda lab: lab.hold("a1"), sees("STOPPED"), sees("DELETED")):
        then(lab, waits(10), step)
        since.append((lab.state_of("a1"), in_state_since_ms(lab.status("a1"))))
    assert since == [("RUNNING", at(10)), ("STOPPING", at(20)), ("PENDING", at(30)), ("CANCELLED", at(40))]


@pytest.mark.parametrize(
    ("fields", "cause"), [({"cordoned": True}, "NODE_DRAINED"), ({"not_ready": True}, "NODE_LOST")]
)
def test_a_drain_is_not_recorded_as_a_lost_node(fields, cause):
    lab = then(lost_n1(**fields), waits(301), sees("STOPPED"))
    assert {each.cause for each in LabClient(lab).history("a1") if each.event in ("STOPPING", "PENDING")} == {cause}
    assert lab.status("a1").retry_at_ms == 0


def test_the_jobs_ahead_are_links():
    lab = lab_of(0)
    lab.submit(work("a1"), work("a2"))
    assert 'href="./workload?uid=a1">default/a1</a>' in LabClient(lab).page(story.workload, uid="a2")


def rejecting():
    lab = Lab([node("n1"), *nodes(30, "spare", gpus=0)])
    for number in range(3):
        lab.submit(job(f"r{number}", "1x1"))
    rejections = (
        Observation(f"r{n}", kind=ObservationKind.POD_REJECTED, nodes=("n1",), message="No.") for n in range(3)
    )
    lab.send(ReportRequest(observations=tuple(rejections)))
    return lab


def booked():
    lab = lab_of(2)
    lab.apply(booking(start_s=60))
    return then(lab, waits(61))


def edited(**fields):
    return then(lab_of(2), applies(nodes=[node("n1", **fields)]))


NODES = {
    "not ready": (lambda: edited(not_ready=True), ["It is not ready", "It stopped being ready."]),
    "cordoned": (lambda: edited(cordoned=True), ["It is cordoned", "It was cordoned."]),
    "drain ahead": (
        lambda: drained(12 * HOUR, until_ms=at(13 * HOUR), reason="fans"),
        [
            f"It is to be drained by ops (fans) at {time(12 * HOUR)}.",
            f"It will be empty of workloads by {time(12 * HOUR)}.",
            f"It opens again at {time(13 * HOUR)}.",
        ],
    ),
    "draining": (drained, ["It is drained by ops.", f"It will be empty of workloads by {time(8 * HOUR)}."]),
    "drained": (lambda: then(drained(), sees("SUCCEEDED")), ["It is drained by ops. It is empty of workloads."]),
    "paused": (lambda: then(drained(), applies(Brake("evictions"))), ["It is not known when it will be empty"]),
    "quarantined": (
        rejecting,
        [f"It is in quarantine until {time(HOUR / 2)}.", "`moorage unquarantine n1`", "r2: No."],
    ),
    "unmanaged": (lambda: then(edited(unmanaged={GPU: 3}), applies(Drain("d", ("n1",)))), ["hold 3 of its GPUs. The"]),
}


@pytest.mark.parametrize(("make", "facts"), NODES.values(), ids=NODES)
def test_the_pages_of_a_node_and_its_domain_and_describe_say_the_same(make, facts, capsys):
    client = LabClient(make())
    describe._node(client, client, "n1")
    described = " ".join(capsys.readouterr().out.split())
    for said in (described, text_of(client.page(fleet.fleet, node="n1")), text_of(client.page(fleet.fleet, path="b1"))):
        assert [fact for fact in facts if fact not in said] == []


def test_a_domain_says_when_its_last_drained_node_will_be_empty():
    lab = then(drained(HOUR), applies(Drain("e", ("n2",), at_ms=at(2 * HOUR))))
    page = text_of(LabClient(lab).page(fleet.fleet, path="b1"))
    assert f"The 2 nodes with a drain will be empty of workloads by {time(2 * HOUR)}." in page


def test_a_nodes_history_has_each_drain_once_whatever_the_restarts():
    lab = then(
        drained(HOUR), Lab.restart, waits(HOUR), Lab.restart, applies(removed_config=(ObjectRef("drains", "d"),))
    )
    assert [each.event for each in LabClient(lab).node_history(["n1", "n2"], 9)] == ["DRAIN_ENDED", "DRAIN_SET"]


def test_idle_booked_nodes_are_not_shown_as_free(capsys):
    client = LabClient(booked())
    gpus = client.fleet(GetFleetRequest()).domain.gpus
    assert (gpus.booked, gpus.free, gpus.available) == (16, 0, 16)
    for by in ("", "state"):
        assert "Idle, kept for a booking 16" in text_of(client.page(fleet.fleet, by=by))
    describe._node(client, client, "n1")
    assert "Node/n1 is Ready,Booked" in capsys.readouterr().out
    assert 'kept for the booking "paper"' in text_of(client.page(fleet.fleet, node="n1"))


def test_a_nodes_list_gives_the_part_of_each_gang_that_is_on_it(capsys):
    client = LabClient(running("4x4"))
    assert " 8 of its 16 Running" in text_of(client.page(fleet.fleet, node="n1"))
    describe._node(client, client, "n1")
    assert "GPUS_HERE" in (out := capsys.readouterr().out)
    assert "default a1 8 Queue/a" in " ".join(out.split())


def test_at_a_hub_a_members_own_work_is_counted_on_its_node():
    assert "2 workloads submitted directly to east" in unlisted(NodeStatus(cluster="east", workloads=3), 1)
    assert unlisted(NodeStatus(cluster="east", workloads=1), 1) == ""


def test_weighted_hours_are_called_so_and_numbers_of_gpus_are_plain(capsys):
    pool = Queue("Queue/lab", resource_groups=(group(old=16),))
    lab = Lab(
        nodes(2, labels={"pool": "old"}), flavor("old"), pool, budgeted("a", 1), settings(gpu_weights={"old": 0.25})
    )
    lab.run(work("a1", "2x8"))
    client = LabClient(then(lab, waits(HOUR)))
    page = text_of(client.page(budgets.budgets))
    assert "Use in weighted GPU-hours" in page
    assert "a weight 1 16 4 of 672" in page
    assert "It has 16 GPUs to divide" in client.page(shares.form, queue="Queue/lab")
    halved = {"queue": "Queue/lab", "version": lab.queue("Queue/lab").budgets_version, "budget:Queue/a": "50%"}
    assert "100% → 50% 16 → 8" in text_of(client.page(shares.form, **halved))
    view = budget_views.budget_tree(client.queues())[1]
    assert [budget_views.COLUMNS[name](view) for name in ("GPUS", "FUNDED", "USED_GPU_H")] == ["16.0", "16", "4.0"]
    budget_views.print_caveats(client.queues())
    assert capsys.readouterr().out.strip() in page
    assert "weighted" not in text_of(LabClient(running()).page(budgets.budgets)).lower()


@pytest.mark.parametrize(("queue", "why"), [("lab", "divided among the queues below it"), ("b", "has no share")])
def test_work_that_can_never_be_funded_is_told_why(queue, why):
    lab = lab_of(2, budgeted("a", 1), budgeted("b"))
    lab.run(work("a1", queue=queue))
    said = " ".join(then(lab, waits(HOUR)).explain("a1").advice)
    assert why in said
    assert "promoted" not in said


def test_the_page_of_a_deleted_queue_leads_to_its_work_and_its_cost():
    lab = then(lab_of(2), applies(removed_config=(ref_of(budgeted("a", 1)),)))
    page = LabClient(lab).page(budgets.budgets, queue="Queue/a")
    assert "No queue has this name" in page
    assert "./queue?show=all&amp;queue=Queue%2Fa" in page
    assert "./chargeback?queue=Queue%2Fa&amp;by=workload" in page


@pytest.mark.parametrize(("name", "status"), [("Queue/a", 200), ("Queue/typo", 404)])
def test_a_queues_page_is_found_only_if_the_queue_is(name, status):
    client = LabClient(lab_of(1))
    visit = Visit(client, client, Caller("", Role.ADMIN), [("queue", name)], client.lab.now_ms)
    assert budgets.budgets(visit).status == status


def test_the_map_the_calendar_and_describe_call_a_promises_node_reserved(capsys):
    client = LabClient(WORKLOADS["promised"].make())
    describe._node(client, client, "n1")
    assert "reserved for the promised start of default/a1" in " ".join(capsys.readouterr().out.split())
    assert "Reserved 2 nodes" in text_of(client.page(fleet.fleet))
    assert "Reserved (promised): default/a1" in client.page(calendar.calendar)


@pytest.mark.parametrize("case", ["never fits", "held", "unsupported", "no queue"])
def test_a_hub_gives_the_events_advice_for_work_that_no_cluster_has(case):
    workload = WORKLOADS[case].make().explain("a1").workload
    assert member_queries._advice(workload)[0] in events_of(workload)


def test_a_saved_budget_is_called_in_force_only_while_it_is():
    lab = then(lab_of(2), applies(BudgetChange("Queue/a", Budget(weight=3), at(60))))
    fields = {"queue": "Queue/lab", "saved": lab.queue("Queue/lab").budgets_version}
    assert "saved and in force" in LabClient(lab).page(budgets.budgets, **fields)
    assert "saved and in force" not in LabClient(then(lab, waits(61))).page(budgets.budgets, **fields)


def test_lost_work_is_put_where_it_was_done_and_never_passes_what_was_held():
    samples = [Sample(held_gpu_ms=10, lost_gpu_ms=lost) for lost in (50, 0, 0, 0, 25)]
    assert [each.lost_gpu_ms for each in with_loss_where_it_was_held(samples)] == [10, 0, 5, 10, 10]


def test_a_sentence_stays_text_whatever_times_and_commands_it_has():
    said = told("<b> `moorage <i>` 9999-99-99T00:00:00Z 0000-01-01T00:00:00Z")
    assert said == "&lt;b&gt; <code>moorage &lt;i&gt;</code> 9999-99-99T00:00:00Z 0000-01-01T00:00:00Z"
