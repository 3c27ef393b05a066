"""Random trees under random events: every total stays true, nothing is left waiting in vain, and evictions end."""

from collections import Counter
from functools import cache
from random import Random

import pytest

from moorage.model.admission import (
    ApplyRequest,
    CancelRequest,
    HoldRequest,
    Observation,
    ReleaseRequest,
    ReportRequest,
    SubmitRequest,
    WorkloadRef,
)
from moorage.model.admission import ObservationKind as Kind
from moorage.model.config import (
    NEVER,
    Config,
    Flavor,
    FlavorQuota,
    Fungibility,
    ObjectRef,
    Preemption,
    Queue,
    Quota,
    Reach,
    ResourceGroup,
    Route,
    RouteRule,
    Settings,
    Sharing,
    StopPolicy,
    UsageSettings,
)
from moorage.model.fleet import GPU, SUBBLOCK, Selector
from moorage.model.value import replace
from moorage.model.workload import WorkloadState as S
from tests.support.builders import job, node
from tests.support.effort import TIMES
from tests.support.lab import Lab

TEAMS = "abcd"
# A reserved node changes its domain; three workloads take one another's claims; a parked borrower stops borrowing.
SEEDS_THAT_FOUND_FAULTS = (16, 109, 188)
FLAVORS = [Flavor(name, {"pool": name}) for name in "xy"]


def some_groups(dice, has_parent, most):
    def quota(resource, unit):
        nominal = dice.choice([0, 4, 8, most]) * unit
        borrowing, lending = (dice.choice([None, None, amount]) for amount in (8 * unit, nominal // 2))
        return Quota(resource, nominal, *((borrowing, lending) if has_parent else ()))

    resources = dice.choice([{GPU: 1}, {GPU: 1}, {GPU: 1, "cpu": 1000}])
    flavors = dice.choice(["x", "xy", "yx"])
    return (ResourceGroup(tuple(FlavorQuota(f, tuple(quota(*each) for each in resources.items())) for f in flavors)),)


def some_team(dice, name):
    parent = dice.choice(["Cohort/root", "Cohort/left", "Cohort/left", "Cohort/right", ""])
    reclaim = dice.choice([Reach.UNSPECIFIED, Reach.LOWER, Reach.ANY, Reach.ANY])
    within = dice.choice([Reach.UNSPECIFIED, Reach.LOWER, Reach.LOWER_OR_NEWER])
    return Queue(
        f"ClusterQueue/{name}",
        parent,
        some_groups(dice, parent, 16),
        Selector(),
        strict_fifo=dice.random() < 0.15,
        stop_policy=dice.choices(list(StopPolicy), [30, 1, 1])[0],
        preemption=Preemption(within, reclaim, bool(reclaim) and dice.random() < 0.4),
        fungibility=Fungibility(*(dice.random() < 0.3 for _ in range(3))),
        weight=dice.choice([None, None, 0, 2]),
        sharing=dice.choice([Sharing.UNSPECIFIED, Sharing.USAGE]),
    )


def some_config(dice, reserve_after_ms):
    cohorts = [
        Queue(f"Cohort/{side}", "Cohort/root", dice.choice([(), some_groups(dice, True, 8)]))
        for side in ("left", "right")
    ]
    lines = [Queue(f"LocalQueue/default/{name}{n}", f"ClusterQueue/{name}") for name in TEAMS for n in "12"]
    # With no half-life, time alone reorders nothing, so a restart must decide as the running scheduler did.
    settings = Settings(
        "default",
        dice.random() < 0.5,
        usage=UsageSettings(0),
        reserve_after_ms=reserve_after_ms,
        start_timeout_ms=0,
        stop_timeout_ms=10**9,
    )
    route = Route("r", (RouteRule(queues=tuple(f"{name}1" for name in dice.sample(TEAMS, 3))),))
    return [*FLAVORS, *cohorts, *lines, settings, route, *(some_team(dice, name) for name in TEAMS)]


def some_node(dice, name):
    return node(name, 8, "b1", dice.choice(["s1", "s2"]), {"pool": dice.choice("xxy")}, cordoned=dice.random() < 0.05)


def some_job(dice, name):
    size, queue = dice.choice(["1x1", "1x2", "1x4", "1x8", "2x4", "2x8", "3x2"]), dice.choice(TEAMS) + dice.choice("12")
    level, source = dice.choice(["", "", SUBBLOCK]), dice.choice(["runner", "runner", ""])
    spec = job(name, size, queue, level, cpu=dice.choice([500, 2000]), source=source, priority=dice.randrange(3))
    return replace(spec, queue="", route="r") if dice.random() < 0.2 else spec


def reports(kind, uids):
    return ReportRequest(observations=tuple(Observation(uid, kind=kind, ranks=(0,)) for uid in uids))


def some_event(dice, lab, number):
    live = [uid for uid, each in lab.state.workloads.items() if not each.status.state.finished]
    ref, name = WorkloadRef(dice.choice(live or ["nobody"])), f"n{dice.randrange(7)}"
    events = {
        24: [SubmitRequest(workloads=tuple(some_job(dice, f"w{number}-{i}") for i in range(dice.randint(1, 2))))],
        10: [reports(Kind.STOPPED, lab.named("STOPPING")[:2]), reports(Kind.SUCCEEDED, lab.admitted()[:1])],
        2: [reports(kind, [ref.uid]) for kind in Kind if kind],
        1: [
            *(request(workload=ref) for request in (CancelRequest, HoldRequest, ReleaseRequest)),
            ApplyRequest(config=Config.of([some_team(dice, dice.choice(TEAMS))])),
            ApplyRequest(config=Config.of(some_config(dice, lab.state.catalog.settings.reserve_after_ms))),
            ApplyRequest(removed_config=(ObjectRef("queues", dice.choice(["Cohort/left", "ClusterQueue/b"])),)),
            ApplyRequest(nodes=(some_node(dice, name),)),
            ApplyRequest(removed_nodes=(name,)),
        ],
    }
    return dice.choice([event for weight, some in events.items() for event in some * weight])


def pods_of(workload):
    for pod_set, assignment in zip(workload.spec.pod_sets, workload.status.assignments, strict=True):
        # A vacant rank has no node, and keeps its quota.
        for name in (*filter(None, assignment.nodes), *(None for _ in assignment.vacant)):
            yield name, pod_set.footprint(), assignment.flavors


def cannot_leave(status):
    stop = status.stop
    return status.state is S.STOPPING and (stop.stuck or (stop.spared_at_ms and not stop.force_at_ms))


class Recount:
    """Quota and use worked out from the configuration and the workloads alone."""

    def __init__(self, state, counted):
        self.queues = {name: queue_node.config for name, queue_node in state.tree.items()}
        self.idle = {name for name, queue_node in state.tree.items() if queue_node.inactive}
        self.direct = Counter()
        self._state = state
        for name in ("own", "children", "quota", "private", "used"):
            setattr(self, name, cache(getattr(self, name)))
        for workload in state.workloads.values():
            status = workload.status
            for _, footprint, flavors in pods_of(workload) if status.state in counted or cannot_leave(status) else ():
                self.direct.update({(status.quota_queue, (f, r)): footprint[r] for r, f in flavors.items()})

    def count_swaps_once(self):
        """A claim's only victim, if it holds no more than the claim, is not counted where both would be."""
        workloads, tree = self._state.workloads, self._state.tree
        for victim in (each for each in workloads.values() if each.status.state is S.STOPPING):
            claim = workloads.get(victim.status.stop.by)
            if not claim or claim.status.state is not S.CLAIMED or claim.status.wait.workloads != (victim.spec.uid,):
                continue
            held, claimed = (
                sum(
                    (Counter({(f, r): pod[r] for r, f in flavors.items()}) for _, pod, flavors in pods_of(each)),
                    Counter(),
                )
                for each in (victim, claim)
            )
            theirs, ours = (tree.get(each.status.quota_queue) for each in (victim, claim))
            shared = theirs and ours and next((each for each in theirs.path if each in ours.path), None)
            if held <= claimed and shared and (shared.all_lent or theirs is ours) and not cannot_leave(victim.status):
                self.direct.subtract({(shared.name, what): amount for what, amount in held.items()})

    def own(self, name, flavor_resource):
        return next((q for flavor, q in self.queues[name].quotas() if (flavor, q.resource) == flavor_resource), Quota())

    def children(self, name):
        return [child for child, queue in self.queues.items() if queue.parent == name]

    def quota(self, name, flavor_resource):
        return self.own(name, flavor_resource).nominal + sum(
            self.quota(c, flavor_resource) - self.private(c, flavor_resource) for c in self.children(name)
        )

    def private(self, name, flavor_resource):
        limit = 0 if name in self.idle else self.own(name, flavor_resource).lending_limit
        return 0 if limit is None else max(0, self.quota(name, flavor_resource) - limit)

    def used(self, name, flavor_resource):
        return self.direct[name, flavor_resource] + sum(
            max(0, self.used(c, flavor_resource) - self.private(c, flavor_resource)) for c in self.children(name)
        )

    def excess(self, name, flavor_resource):
        limit = self.own(name, flavor_resource).borrowing_limit if self.queues[name].parent else 0
        return (
            0 if limit is None else max(0, self.used(name, flavor_resource) - self.quota(name, flavor_resource) - limit)
        )


FLAVOR_RESOURCES = [(flavor, resource) for flavor in "xy" for resource in (GPU, "cpu")]
WITH_PODS = {S.ADMITTED, S.RUNNING, S.STOPPING}
STAYING = {S.CLAIMED, S.ADMITTED, S.RUNNING}


def check_totals(state):
    everything, staying = Recount(state, WITH_PODS | STAYING), Recount(state, STAYING)
    everything.count_swaps_once()
    for name, queue_node in state.tree.items():
        for flavor_resource in FLAVOR_RESOURCES if queue_node.config.kind != "LocalQueue" else ():
            assert queue_node.quota.get(flavor_resource, 0) == everything.quota(name, flavor_resource)
            assert queue_node.usage.used.get(flavor_resource, 0) == everything.used(name, flavor_resource)
            assert queue_node.usage.staying.get(flavor_resource, 0) == staying.used(name, flavor_resource)
    taken = {states: Counter() for states in map(frozenset, (WITH_PODS, STAYING, WITH_PODS | STAYING))}
    for workload in state.workloads.values():
        for states, counts in taken.items():
            for name, footprint, _ in pods_of(workload) if workload.status.state in states else ():
                counts.update({(name, resource): amount for resource, amount in footprint.items() if name})
    with_pods, after_evictions, both = taken.values()
    assert both == {
        (name, r): amount for name, used in state.fleet.used.items() for r, amount in used.items() if amount
    }
    assert all(gpus <= 8 for counts in (with_pods, after_evictions) for (_, r), gpus in counts.items() if r == GPU)
    return {
        (name, flavor_resource): staying.excess(name, flavor_resource)
        for name in state.tree
        for flavor_resource in FLAVOR_RESOURCES
        if "Local" not in name
    }


def evictions(lab):
    return sum(each.status.preemptions for each in lab.state.workloads.values())


def come_to_rest(lab):
    """Victims leave and requeue, and nothing arrives or ends."""
    for _ in range(60):
        lab.settle()
        lab.wait(3_700)
        if not lab.named("STOPPING"):
            return
        lab.send(reports(Kind.STOPPED, lab.named("STOPPING")))
    raise AssertionError("evictions never end")


@pytest.mark.parametrize("seed", sorted({*range(12 * TIMES), *SEEDS_THAT_FOUND_FAULTS}))
def test_totals_stay_true_and_evictions_end_when_arrivals_do(seed):
    dice, reserve_after_ms = Random(seed), NEVER if seed % 2 else 5_000
    lab = Lab([some_node(dice, f"n{number}") for number in range(7)], *some_config(dice, reserve_after_ms), audit=False)
    excess = check_totals(lab.state)
    for number in range(120):
        lab.now_ms += 1_000
        event = some_event(dice, lab, number)
        lab.step(event)
        before, excess = excess, check_totals(lab.state)
        # A run that is spared may have been leaving when an edit lowered its queue's limit.
        is_spared = isinstance(event, ReportRequest) and any(each.kind is Kind.SPARED for each in event.observations)
        if isinstance(event, ApplyRequest) or is_spared:
            before = excess
        while lab.answers and dice.random() < 0.9:
            lab.step(lab.answers.pop())
            excess = check_totals(lab.state)
        # Only an edit can put a queue above its limit.
        assert all(excess[key] <= before[key] for key in excess)
        if number % 30 == 29:
            come_to_rest(lab)
            assert all(lab.status(uid).wait for uid in lab.named("PENDING"))
            assert not lab.named("CLAIMED")
            # A restart forgets every gate and refusal, so it starts whatever a lost wake-up had stranded.
            waiting, evicted = lab.named("PENDING"), evictions(lab)
            lab.restart()
            assert (lab.named("PENDING"), evictions(lab)) == (waiting, evicted)
            excess = check_totals(lab.state)
    assert lab.placements
