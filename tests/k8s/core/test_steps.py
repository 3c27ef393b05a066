"""What the adapter does and reports, given a workload, its Job and its pods."""

import pytest

from moorage.model.admission import ObservationKind as Seen
from moorage.model.fleet import GPU, Node, PodSet, Taint, Toleration
from moorage.model.value import replace
from moorage.model.workload import Assignment, Stop, StopCause, Workload, WorkloadSpec, WorkloadStatus
from moorage.model.workload import WorkloadState as State
from moorage_k8s.core.model.job_objects import Demand, JobObject, Outcome, ReplicaGroup, SuspendState, Template
from moorage_k8s.core.model.objects import Phase, Pod, RankAssignment, Subject
from moorage_k8s.core.model.unmanaged import with_unmanaged
from moorage_k8s.core.reconcile.actions import Remove, Resume, Warn
from moorage_k8s.core.reconcile.inputs import ReconcileInput, ReconcileResult
from moorage_k8s.core.reconcile.steps import reconcile
from moorage_k8s.core.workloads.assembly import owner_of_one
from moorage_k8s.core.workloads.specs import spec_to_send

SPEC = WorkloadSpec(uid="u", name="train", pod_sets=(PodSet(count=3, requests={GPU: 8}),), source="kubernetes")
NODES = {name: Node(name, allocatable={GPU: 8}) for name in ("n0", "n1", "n2")}
INDEXED = Demand(3, pinned=True)


def workload(state=State.ADMITTED, attempt=1, tolerations=(), **status):
    given = (Assignment(tuple(NODES), tolerations=tolerations),)
    return Workload(SPEC, WorkloadStatus(state, attempt=attempt, assignments=given, admitted_at_ms=1_000, **status))


def owner(demand=INDEXED, **changes):
    suspend_state = {name: changes.pop(name) for name in SuspendState.__struct_fields__ if name in changes}
    replica_groups, templates = (ReplicaGroup("", 0, 3, demand, {"u": None}),), (Template(sizes={}),)
    job = JobObject(Subject(uid="u"), "u", spec=SPEC, templates=templates, replica_groups=replica_groups)
    return owner_of_one(replace(job, suspend_state=SuspendState(**{"attempt": 1} | suspend_state), **changes))


def suspended(**changes):
    return owner(**{"suspended": True, "suspend_observed": True, "attempt": 0} | changes)


def waiting(index=None, name="", requests=None, tolerations=(), **changes):
    name, needs = name or f"p{index}", PodSet(requests=requests or {GPU: 8}, tolerations=tolerations)
    return replace(Pod(name, name=name, controller_key="u", index=index, by_parent=True, needs=needs), **changes)


def assigned(rank, attempt=1, phase=Phase.RUNNING, **changes):
    return waiting(
        rank, f"old{rank}", node=f"n{rank}", assignment=RankAssignment(attempt, rank, 0, "u"), phase=phase, **changes
    )


def suspension(job, marked=(), **rest):
    return Remove(marked, suspended=job.objects, **rest)


def reconcile_input(workload, owner, *pods, nodes=NODES, **rest):
    return ReconcileInput(workload, owner, pods, nodes, **rest)


def step(*facts, **more):
    return reconcile(reconcile_input(*facts, **more))


def binds(step):
    return {each.pod.name: each.node for each in step.action.bindings} if step.action else {}


def seen(step):
    return [each.kind for each in step.observations]


def test_an_admitted_job_is_resumed_for_its_attempt():
    assert step(workload(attempt=2), suspended()) == ReconcileResult(Resume(suspended().objects, 2))


def test_nothing_is_bound_until_the_whole_gang_is_present():
    assert step(workload(), owner(), waiting(0), waiting(2)) == ReconcileResult()
    assert step(workload(), owner(), waiting(0), waiting(2), waiting(1, bindable=False)).action is None
    whole = step(workload(), owner(), waiting(2), waiting(0), waiting(1))
    assert binds(whole) == {"p0": "n0", "p1": "n1", "p2": "n2"}


def test_a_gang_that_was_half_bound_is_finished():
    assert binds(step(workload(), owner(), assigned(0), assigned(1), waiting(2))) == {"p2": "n2"}


def test_pods_get_only_the_tolerations_that_they_lack():
    gpu = Toleration(GPU, "Exists")
    pods = waiting(0, tolerations=(gpu,)), waiting(1), waiting(2)
    bindings = step(workload(tolerations=(gpu,)), owner(), *pods).action.bindings
    assert [each.missing_tolerations for each in bindings] == [(), (gpu,), (gpu,)]


def test_started_needs_every_pod_running():
    assert seen(step(workload(), owner(), assigned(0), assigned(1), assigned(2, phase=Phase.PENDING))) == []
    assert seen(step(workload(), owner(), assigned(0), assigned(1), assigned(2))) == [Seen.STARTED]


def test_a_replacement_takes_its_rank_once_the_old_pod_has_exited():
    rest = workload(State.RUNNING), owner(), assigned(0), assigned(2), waiting(1)
    assert binds(step(*rest, assigned(1, terminating=True))) == {}
    assert binds(step(*rest, assigned(1, phase=Phase.FAILED))) == {"p1": "n1"}


def test_later_completions_reuse_the_ranks_that_are_free():
    pods = assigned(0), assigned(1, phase=Phase.SUCCEEDED), assigned(2), waiting(3)
    assert binds(step(workload(State.RUNNING), owner(Demand(3)), *pods)) == {"p3": "n1"}


def test_ranks_are_given_back_as_the_completions_run_out():
    last = step(workload(State.RUNNING), owner(Demand(2)), assigned(1), waiting())
    assert binds(last) == {"pNone": "n0"}
    assert [each.ranks for each in last.observations if each.kind is Seen.RANKS_FINISHED] == [(2,)]


def test_a_rank_that_was_given_back_is_never_used_again():
    pods = assigned(1), assigned(2, phase=Phase.FAILED), waiting(name="retry")
    again = step(workload(State.RUNNING), owner(Demand(2)), *pods, released=frozenset({(0, 0)}))
    assert (binds(again), seen(again)) == ({"retry": "n2"}, [Seen.SHORT])


def test_a_second_attempt_does_not_wait_for_indexes_that_are_done():
    job = owner(Demand(2, pinned=True, done=((0, 0),)), attempt=2)
    second = step(workload(attempt=2), job, assigned(0, phase=Phase.SUCCEEDED), waiting(1), waiting(2))
    assert (binds(second), seen(second)) == ({"p1": "n1", "p2": "n2"}, [Seen.RANKS_FINISHED])


def test_a_pod_that_outgrew_its_template_is_admitted_again_at_its_real_size():
    grown = reconcile_input(workload(), owner(), waiting(0), waiting(1), waiting(2, requests={GPU: 8, "cpu": 500}))
    assert reconcile(grown) == ReconcileResult(spec_mismatch=True)
    bigger = spec_to_send(grown, spec_mismatch=True)
    assert bigger.pod_sets[0].requests == {GPU: 8, "cpu": 500}
    assert spec_to_send(reconcile_input(replace(workload(State.PENDING), spec=bigger), suspended())) == bigger


@pytest.mark.parametrize(
    "n2",
    [None, Node("n2", cordoned=True), Node("n2", not_ready=True), Node("n2", taints=(Taint("k", "", "NoExecute"),))],
)
def test_a_gang_whose_node_has_closed_binds_nothing_and_reports_the_rank_lost(n2):
    nodes = {name: node for name, node in (NODES | {"n2": n2}).items() if node}
    closed = step(workload(), owner(), waiting(0), waiting(1), waiting(2), nodes=nodes)
    assert (binds(closed), seen(closed)) == ({}, [Seen.RANKS_LOST])
    assert closed.observations[0].ranks == (2,)


def test_a_node_that_is_not_ready_stops_no_running_pod():
    nodes = NODES | {"n2": Node("n2", not_ready=True)}
    assert (
        step(workload(State.RUNNING), owner(), assigned(0), assigned(1), assigned(2), nodes=nodes) == ReconcileResult()
    )


def test_a_claimed_workload_starts_nothing():
    assert step(workload(State.CLAIMED), suspended()) == ReconcileResult()


@pytest.mark.parametrize(
    "last",
    [(), (assigned(2, terminating=True),), (assigned(2, phase=Phase.FAILED),), (assigned(2, phase=Phase.PENDING),)],
)
def test_a_started_gang_is_short_until_every_rank_runs_again(last):
    rest = owner(), assigned(0), assigned(1)
    known_short = workload(State.RUNNING, short_at_ms=1_500)
    assert seen(step(workload(State.RUNNING), *rest, *last)) == [Seen.SHORT]
    assert seen(step(known_short, *rest, *last)) == []
    assert seen(step(known_short, *rest, assigned(2))) == [Seen.STARTED]


def test_a_rank_between_two_completions_is_not_short():
    pods = assigned(0), assigned(1, phase=Phase.SUCCEEDED), assigned(2)
    assert seen(step(workload(State.RUNNING), owner(Demand(3)), *pods)) == []


def test_stopping_marks_the_pods_only_where_a_failure_policy_would_judge_them():
    pods = assigned(0), assigned(1, preempted=True)
    assert step(workload(State.STOPPING), owner(), *pods).action == suspension(owner())
    exits_count = owner(has_failure_policy=True)
    assert step(workload(State.STOPPING), exits_count, *pods).action == suspension(exits_count, pods[:1])


def test_stopped_is_reported_only_when_the_pods_are_gone():
    stopping = workload(State.STOPPING)
    assert step(stopping, suspended(), assigned(0, terminating=True)) == ReconcileResult()
    assert step(stopping, suspended(suspend_observed=False)) == ReconcileResult()
    assert seen(step(stopping, suspended(), assigned(0, phase=Phase.FAILED))) == [Seen.STOPPED]


def test_an_old_pod_holds_a_new_attempt_back():
    assert step(workload(attempt=2), suspended(), assigned(0, terminating=True)) == ReconcileResult()


@pytest.mark.parametrize("known", [None, workload(State.PENDING)])
def test_a_job_that_runs_without_being_admitted_is_suspended(known):
    assert step(known, owner(attempt=0), waiting(0)).action == suspension(owner(attempt=0))


@pytest.mark.parametrize("end", [State.CANCELLED, State.FAILED])
def test_a_job_that_moorage_ended_is_not_queued_again_when_admission_forgets_it(end):
    assert step(workload(end), suspended()).action == suspension(suspended(), for_good=True)
    assert spec_to_send(reconcile_input(workload(end, forget_at_ms=9_000), suspended(cancelled=True))) is None
    assert spec_to_send(reconcile_input(None, suspended(cancelled=True))) is None


@pytest.mark.parametrize("end", [State.CANCELLED, State.FAILED])
def test_admission_hears_when_a_job_that_it_ended_goes(end):
    waiting_there = reconcile_input(workload(end), suspended(cancelled=True))
    assert (reconcile(waiting_there), spec_to_send(waiting_there)) == (ReconcileResult(), SPEC)
    for gone in (None, suspended(cancelled=True, deleted=True)):
        assert seen(step(workload(end), gone)) == [Seen.DELETED]
        assert seen(step(workload(end, forget_at_ms=9_000), gone)) == []


def test_a_job_that_its_owner_suspends_is_held_and_not_resumed():
    paused = reconcile_input(workload(), suspended(attempt=1))
    assert spec_to_send(paused).held
    assert reconcile(paused) == ReconcileResult()
    assert not spec_to_send(reconcile_input(workload(State.STOPPING), suspended())).held


@pytest.mark.parametrize(
    ("job", "end"),
    [
        (None, Seen.DELETED),
        (owner(outcome=Outcome(False)), Seen.FAILED),
        (owner(outcome=Outcome(True), deleted=True), Seen.SUCCEEDED),
    ],
)
def test_an_end_is_reported_only_once_no_pod_runs(job, end):
    lingering = reconcile_input(workload(State.RUNNING), job, assigned(0, terminating=True))
    assert (reconcile(lingering).observations, spec_to_send(lingering)) == ((), SPEC)
    assert seen(step(workload(State.RUNNING), job)) == [end]


def test_an_end_that_was_missed_gets_the_best_time_left():
    def missed(job, *pods, **more):
        (end,) = step(workload(State.RUNNING), job, *pods, catching_up=True, **more).observations
        return end.at_ms, end.estimated

    done = owner(outcome=Outcome(True, at_ms=9_000))
    assert missed(done, assigned(0, phase=Phase.SUCCEEDED, exited_at_ms=8_000)) == (8_000, False)
    assert missed(done) == (9_000, True)
    assert missed(None, vacated_at_ms=7_000) == (7_000, True)
    assert missed(None) == (0, True)


def test_a_finished_job_that_admission_does_not_know_is_not_submitted():
    assert spec_to_send(reconcile_input(None, owner(outcome=Outcome(True)))) is None


def test_a_job_that_has_become_invalid_keeps_its_run_and_gets_no_other():
    assert spec_to_send(reconcile_input(workload(State.RUNNING), owner(spec=None))) == SPEC
    assert spec_to_send(reconcile_input(workload(State.PENDING), suspended(spec=None))).unsupported


def test_a_pod_counts_against_its_node_unless_admission_counts_it():
    def unmanaged(pod, known):
        return with_unmanaged(NODES["n0"], [pod], {"u": known} if known else {}).unmanaged

    assert unmanaged(assigned(0, terminating=True), workload(State.STOPPING)) == {}
    for known in (None, workload(State.PENDING), workload(attempt=2), workload(State.CANCELLED)):
        assert unmanaged(assigned(0, terminating=True), known) == {GPU: 8, "pods": 1}


NOTICE = Stop(StopCause.PREEMPTED, leave_at_ms=60_500)
LEAVE_AT = "1970-01-01T00:01:00Z"


def test_pods_with_notice_are_told_once_and_run_until_it_ends():
    stopping, told, unaware = workload(State.STOPPING, stop=NOTICE), assigned(0, leave_at=LEAVE_AT), assigned(1)
    assert step(stopping, owner(), told, unaware, at_ms=2_000) == ReconcileResult(
        Warn((unaware,), LEAVE_AT), requeue_at_ms=60_500
    )
    assert step(stopping, owner(), told, at_ms=60_499) == ReconcileResult(requeue_at_ms=60_500)
    assert step(stopping, owner(), told, unaware, at_ms=60_500) == ReconcileResult(suspension(owner()))


def test_a_notice_that_no_pod_can_use_is_not_waited_out():
    stopping = workload(State.STOPPING, stop=NOTICE)
    assert step(stopping, owner(), waiting(0), at_ms=2_000) == ReconcileResult(suspension(owner()))
    assert seen(step(stopping, suspended(), at_ms=2_000)) == [Seen.STOPPED]


def test_a_moved_job_stops_and_is_resumed_for_a_new_attempt():
    moved = Stop(StopCause.MOVED)
    assert step(workload(State.STOPPING, stop=moved), owner(), assigned(0)) == ReconcileResult(suspension(owner()))
    assert step(workload(attempt=2, stop=moved), suspended()) == ReconcileResult(Resume(suspended().objects, 2))


@pytest.mark.parametrize(("saved_ms", "news"), [(500, False), (2_000, False), (3_000, True), (900_000, False)])
def test_only_a_new_checkpoint_of_this_attempt_is_reported(saved_ms, news):
    running = workload(State.RUNNING, checkpoint_at_ms=2_000 if saved_ms > 1_000 else 0)
    told = step(running, owner(checkpoint_at_ms=saved_ms), *map(assigned, range(3)), at_ms=5_000).observations
    assert [(each.kind, each.at_ms) for each in told] == [(Seen.CHECKPOINTED, saved_ms)] * news


@pytest.mark.parametrize("size", [0, 4, 2_000_000])
def test_a_job_that_has_become_invalid_and_changed_its_size_is_left_as_it_runs(size):
    job = owner(spec=None, replica_groups=(ReplicaGroup("", 0, size, Demand(size, pinned=True), {"u": None}),))
    assert step(workload(State.RUNNING), job, assigned(0), assigned(1), waiting(2)) == ReconcileResult()


def test_replicas_that_come_back_after_all_their_ranks_were_given_back_start_the_workload_again():
    released = frozenset((0, rank) for rank in range(3))
    assert seen(step(workload(State.RUNNING), owner(Demand(3)), waiting(name="a"), released=released)) == [Seen.BROKEN]


@pytest.mark.parametrize(("made", "by_parent", "bound"), [(499, True, 0), (500, True, 500), (500, False, 0)])
def test_a_very_large_job_is_bound_from_its_first_wave_of_pods_on(made, by_parent, bound):
    spec = replace(SPEC, pod_sets=(replace(SPEC.pod_sets[0], count=600),))
    status = replace(workload().status, assignments=(Assignment(("n0",) * 600),))
    job = owner(spec=spec, replica_groups=(ReplicaGroup("", 0, 600, Demand(600, pinned=True), {"u": None}),))
    pods = (waiting(index, by_parent=by_parent) for index in range(made))
    large = {"n0": Node("n0", allocatable={GPU: 4_800, "pods": 600})}
    assert len(binds(step(Workload(spec, status), job, *pods, nodes=large))) == bound


def adoptable(rank, **changes):
    return replace(assigned(rank), assignment=None, adoptable=True, **changes)


def assignments(step):
    return {
        pod.name: (assignment.attempt, assignment.rank)
        for batch in step.action.assignments
        for pod, assignment in batch
    }


@pytest.mark.parametrize(
    ("known", "attempt"), [(None, 1), (workload(State.PENDING, 4), 5), (workload(State.RUNNING), 2)]
)
def test_pods_that_another_scheduler_started_get_an_attempt_that_admission_never_had(known, attempt):
    facts = known, owner(attempt=0), adoptable(2), adoptable(0)
    assert assignments(step(*facts)) == {"old0": (attempt, 0), "old2": (attempt, 2)}
    assert spec_to_send(reconcile_input(*facts)).awaits


def test_a_pod_that_kube_scheduler_binds_late_joins_the_attempt_under_way():
    assert assignments(step(workload(State.RUNNING), owner(), assigned(0), assigned(1), adoptable(2))) == {
        "old2": (1, 2)
    }


def test_an_adopted_job_is_not_stopped_before_admission_has_heard_of_it():
    found = step(workload(State.PENDING, 0), owner(), assigned(0), assigned(1), assigned(2), adopting=True)
    assert (found.action, seen(found)) == (None, [Seen.FOUND])


def test_a_pod_that_was_leaving_at_the_adoption_does_not_break_the_gang():
    pods = assigned(0), assigned(1), adoptable(2, terminating=True)
    assert seen(step(workload(State.RUNNING), owner(), *pods)) == [Seen.SHORT]


def test_a_pod_that_its_suspended_owner_leaves_running_is_evicted_and_one_that_it_leaves_unbound_is_ignored():
    stopping = workload(State.STOPPING, stop=Stop(StopCause.PREEMPTED, at_ms=10_000))
    assert step(stopping, suspended(), assigned(0), at_ms=11_000) == ReconcileResult(requeue_at_ms=40_000)
    assert step(stopping, suspended(), assigned(0), at_ms=40_000).action.evicted == (assigned(0),)
    assert [seen(step(stopping, suspended(), waiting(0), at_ms=at_ms)) for at_ms in (11_000, 40_000)] == [
        [],
        [Seen.STOPPED],
    ]


def test_an_operator_is_not_resumed_beside_a_stopped_pod_that_it_would_count_as_failed():
    stopped = assigned(0, phase=Phase.FAILED, terminating=True)
    assert step(workload(attempt=2), suspended(awaits_exits=True), stopped).action is None
    assert step(workload(attempt=2), suspended(awaits_exits=True)).action.attempt == 2
