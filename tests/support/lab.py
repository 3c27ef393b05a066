"""Admission's core and the real solver on a virtual clock, with a ledger in memory."""

from collections import Counter, defaultdict

from moorage.model.admission import (
    ApplyRequest,
    CancelRequest,
    HoldRequest,
    Observation,
    ObservationKind,
    ReleaseRequest,
    ReportRequest,
    SubmitRequest,
    SyncRequest,
    WorkloadRef,
)
from moorage.model.config import Config, Flavor
from moorage.model.errors import MoorageError
from moorage.model.fleet import GPU
from moorage.model.workload import WorkloadState
from moorage.store.journal import Journal
from moorage_admission.core.queries.dry_run import DryRun, snapshot
from moorage_admission.core.queries.views import queue_view, workload_view
from moorage_admission.core.scheduler import Link, Scheduler
from moorage_admission.core.state.verify import verify
from moorage_admission.reads import explanation
from moorage_placement.core.replica import Replica
from tests.support.builders import team

START_MS = 1_000_000_000


class Lab:
    def __init__(self, nodes, *config, audit=True):
        self.now_ms = START_MS
        self.stored = Journal()
        self.placements = 0
        self.asked = []
        self.audit = audit
        self.for_hub = None
        self.restart()
        self.apply(Flavor("any"), *(config or team("a")), nodes=nodes)

    def restart(self):
        self.scheduler = Scheduler([self.stored.record()], self.now_ms)
        self.state = self.scheduler.state
        self.replica = Replica()
        self.answers = []
        self.send(Link.PLACEMENT_UP)

    def down_for(self, seconds):
        self.now_ms += seconds * 1000
        self.restart()

    def step(self, *events):
        """One step. Placement's answers are kept back until `settle`."""
        outcome = self.scheduler.step(events, self.now_ms)
        self.stored.extend(outcome.journal)
        self.wake_at_ms, self.for_hub = outcome.wake_at_ms, outcome.for_hub or self.for_hub
        for proposal in outcome.proposals:
            response = self.replica.propose(proposal)
            self.placements += len(response.answers)
            self.asked += proposal.requests[: len(response.answers)]
            if proposal.requests:
                self.answers.append(response)
        return outcome.replies

    def settle(self):
        for _ in range(100_000):
            if not self.answers:
                break
            self.step(self.answers.pop())
        assert not self.answers, "the cycle never comes to rest"
        if self.audit:
            recount(self)

    def send(self, event):
        [reply] = self.step(event)
        self.settle()
        if isinstance(reply, MoorageError):
            raise reply
        return reply

    def wait(self, seconds):
        """Lets time pass, stepping only when the core asked to be woken."""
        until_ms = self.now_ms + round(seconds * 1000)
        while self.wake_at_ms is not None and self.wake_at_ms <= until_ms:
            assert self.wake_at_ms > self.now_ms
            self.now_ms = self.wake_at_ms
            self.step()
            self.settle()
        self.now_ms = until_ms

    def apply(self, *config, nodes=(), **fields):
        return self.send(ApplyRequest(config=Config.of(config), nodes=tuple(nodes), **fields))

    def submit(self, *specs):
        for submission in self.send(SubmitRequest(workloads=specs)).submissions:
            assert submission.problem is None, submission.problem

    def run(self, *specs):
        """Submits workloads that must start, and starts their pods."""
        self.submit(*specs)
        self.see("STARTED", *(spec.uid for spec in specs))
        assert {self.status(spec.uid).state for spec in specs} == {WorkloadState.RUNNING}

    def see(self, kind, *uids, **fields):
        seen = tuple(Observation(uid, kind=ObservationKind[kind], **fields) for uid in uids)
        assert self.send(ReportRequest(observations=seen)).problems == ()

    def problems_of(self, kind, uid, **fields):
        seen = Observation(uid, kind=ObservationKind[kind], **fields)
        return [each.reason for each in self.send(ReportRequest(observations=(seen,))).problems]

    def sync(self, *config, **fields):
        return self.send(SyncRequest("kubernetes", Config.of(config), **fields))

    def finish(self, *uids):
        self.see("SUCCEEDED", *uids)

    def cancel(self, uid):
        self.send(CancelRequest(workload=WorkloadRef(uid)))

    def hold(self, uid):
        self.send(HoldRequest(workload=WorkloadRef(uid)))

    def release(self, uid):
        self.send(ReleaseRequest(workload=WorkloadRef(uid)))

    def explain(self, uid):
        self.step()
        self.settle()
        explained, tried = explanation(self.scheduler, WorkloadRef(uid))
        self.step()
        self.settle()
        return tried.result(timeout=0) if tried else explained

    def dry_run(self, *config, **fields):
        request = ApplyRequest(config=Config.of(config), dry_run=True, **fields)
        dry_run, replica = DryRun(snapshot(self.state), request, self.now_ms), Replica()
        while any(proposal.requests for proposal in dry_run.proposals):
            dry_run.answer([replica.propose(proposal) for proposal in dry_run.proposals][-1])
        return dry_run.result().effects

    def obey(self):
        """Pods leave and start as soon as they are told to, until nothing more is asked of them."""
        for _ in range(100):
            if stopping := self.named("STOPPING"):
                self.see("STOPPED", *stopping)
            elif starting := self.named("ADMITTED"):
                self.see("STARTED", *starting)
            else:
                return
        raise AssertionError("evictions never stop")

    def cycles(self, count):
        """Obeys once a second. Restarts make it decide afresh, with no refusal remembered."""
        for number in range(count):
            self.wait(1)
            if number % 10 == 0:
                self.restart()
            self.step()
            self.settle()
            self.obey()

    def order_of_starts(self):
        """Finishes what runs, again and again, and lists what starts."""
        order = []
        while running := self.admitted():
            self.finish(*running)
            order += self.admitted()
        return order

    def evictions(self):
        return {uid: each.status.preemptions for uid, each in self.state.workloads.items() if each.status.preemptions}

    def victims(self):
        return [uid for uid in self.named("STOPPING") if self.status(uid).stop.cause.name == "PREEMPTED"]

    def queue(self, name):
        self.step()
        self.settle()
        return queue_view(self.state, name)

    def borrowed(self, queue, kind="ClusterQueue"):
        return sum(each.borrowed for each in self.queue(f"{kind}/{queue}").usage if each.resource == GPU)

    def free_gpus(self):
        return self.state.fleet.free_milli_gpus / 1000

    def open_intervals(self):
        return sorted(each.uid for each in self.stored.intervals.values() if not each.end_at_ms)

    def state_of(self, uid):
        return self.status(uid).state.name

    def status(self, uid):
        return workload_view(self.scheduler, self.state.workloads[uid]).status

    def named(self, *states):
        return sorted(uid for uid, each in self.state.workloads.items() if each.status.state.name in states)

    def admitted(self):
        return self.named("ADMITTED", "RUNNING")

    def why(self, uid):
        return self.status(uid).wait.cause.name

    def nodes_of(self, uid):
        return [name for each in self.status(uid).assignments for name in each.nodes]

    def used(self, queue, kind="ClusterQueue"):
        held = self.state.tree[f"{kind}/{queue}"].usage.held
        return sum(amount for key, amount in held.items() if key.resource == GPU)

    def gpu_seconds(self, uid):
        intervals = (each for each in self.stored.intervals.values() if each.uid == uid)
        return (
            sum(each.milli_gpus / 1000 * ((each.end_at_ms or self.now_ms) - each.start_at_ms) for each in intervals)
            / 1000
        )

    def events(self, uid):
        return [entry.event for entry in self.stored.history if entry.uid == uid]


def recount_queues(tree, in_queue):
    below = defaultdict(Counter)
    for (name, flavor, resource), amount in in_queue.items():
        for above in tree[name].path if name in tree else ():
            below[above.name][flavor, resource] += amount
    for name, queue in tree.items():
        if queue.quota_queue is queue:
            assert {key: amount for key, amount in queue.usage.held.items() if amount} == below[name]


def recount(lab):
    """Checks the stored state, and the main totals with none of admission's own arithmetic."""
    state, worth = lab.state, lab.state.catalog.accelerators.worth
    verify(state)
    assert state.workloads == {uid: each for uid, each in lab.stored.workloads.items() if each}
    on_node, in_queue, open_milli_gpus = Counter(), Counter(), Counter()
    for uid, workload in state.workloads.items():
        status = workload.status
        assert (uid in state.fleet.allocations) == status.state.holds_nodes
        assert status.state is WorkloadState.PENDING or not state.backlog.class_of(uid)
        for pod_set, place in zip(workload.spec.pod_sets, status.moving_to, strict=False):
            for name in place.nodes:
                on_node.update({(name, resource): amount for resource, amount in pod_set.footprint().items()})
        if not status.state.holds_nodes:
            continue
        for pod_set, assignment in zip(workload.spec.pod_sets, status.assignments, strict=True):
            assert not any(assignment.nodes[rank] for rank in assignment.vacant)
            for resource in assignment.resized.keys() & assignment.flavors.keys():
                in_queue[status.quota_queue, assignment.flavors[resource], resource] += assignment.resized[resource]
            for name in (*filter(None, assignment.nodes), *(None for _ in assignment.vacant)):
                on_node.update({(name, resource): amount for resource, amount in pod_set.footprint().items() if name})
                given_up = status.state is WorkloadState.STOPPING and status.stop.unreachable
                for resource, flavor in () if given_up else assignment.flavors.items():
                    in_queue[status.quota_queue, flavor, resource] += pod_set.footprint().get(resource, 0)
                if status.state is not WorkloadState.CLAIMED and not given_up:
                    open_milli_gpus[uid] += sum(
                        amount * worth(resource) for resource, amount in pod_set.requests.items()
                    )
    cached = {(name, r): amount for name, used in state.fleet.used.items() for r, amount in used.items() if amount}
    assert cached == on_node
    recount_queues(state.tree, in_queue)
    usable = (
        each
        for each in state.fleet.nodes.values()
        if not (each.cordoned or each.not_ready or state.drains.is_closed(each.name))
        and each.name not in state.health.quarantined
    )
    free = (
        max(0, amount - each.unmanaged.get(resource, 0) - on_node[each.name, resource]) * worth(resource)
        for each in usable
        for resource, amount in each.allocatable.items()
    )
    assert state.fleet.free_milli_gpus == sum(free)
    charged = Counter()
    for interval in lab.stored.intervals.values():
        if not interval.end_at_ms:
            charged[interval.uid] += interval.milli_gpus
    idle = {f"booking/{name}": sum(part.milli_gpus for part in b.usage) for name, b in state.bookings.by_name.items()}
    assert charged == open_milli_gpus + Counter(idle)
