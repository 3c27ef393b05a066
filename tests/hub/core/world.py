"""The hub's core and its members' on a virtual clock, with every message and commit a step that can be lost."""

from collections import Counter, deque
from functools import partial

from moorage.model.admission import ApplyRequest, CancelRequest, HoldRequest, ReleaseRequest, SubmitRequest, WorkloadRef
from moorage.model.config import Config, Flavor
from moorage.model.errors import MoorageError
from moorage.model.federation import DeclareLostRequest, RecountResponse
from moorage.store.journal import Journal
from moorage_hub.core import accounting
from moorage_hub.core.hub import Closed, DeclareLost, Heard, Hub, Opened, Poll, is_read_only
from tests.support.builders import nodes, team
from tests.support.lab import START_MS, Lab


class World:
    def __init__(self, *config, **sizes):
        """Each member is a number of nodes, or a list of them."""
        self.now_ms = START_MS
        self.members = {
            name: Lab(nodes(each) if isinstance(each, int) else each, Flavor("own")) for name, each in sizes.items()
        }
        self.stored, self.cut_off = Journal(), set()
        # Requests that were sent on a stream that has since broken. They may still arrive.
        self.late = []
        self.steps = deque()
        self.start_hub()
        self.apply(Flavor("any"), *(config or team("a")))

    def start_hub(self):
        """Also in place of one that is killed, with all that it had not committed."""
        for name in self.members:
            self._break_stream(name)
        self.steps.clear()
        self.hub = Hub([self.stored.record()], dict.fromkeys(self.members, "somewhere"), self.now_ms)
        self.state = self.hub.state
        self.post(*(Opened(name) for name in self.members if name not in self.cut_off))

    def _break_stream(self, name):
        committed = True
        for kind, member, message in list(self.steps):
            committed = committed and kind != "commit"
            if member == name:
                self.steps.remove((kind, member, message))
                if kind == "deliver" and committed:
                    self.late.append((name, message))

    def cut(self, name):
        self._break_stream(name)
        self.cut_off.add(name)
        self.post(Closed(name, "It was cut off."))

    def heal(self, name):
        self.cut_off.discard(name)
        self.post(Opened(name))

    def deliver_late(self):
        for name, request in self.late:
            self.members[name].step(request)
            self.members[name].settle()
            self.check()
        self.late = []

    def post(self, *events):
        replies, journal, requests, self.wake_at_ms = self.hub.step(events, self.now_ms)
        if journal:
            self.steps.append(("commit", "", journal))
        for name, request in requests.items():
            (self.steps.appendleft if is_read_only(request) else self.steps.append)(("deliver", name, request))
        return replies

    def advance(self, most=10_000):
        """Takes steps, and says whether there are more."""
        for _ in range(most):
            if not self.steps:
                return False
            kind, name, message = self.steps.popleft()
            {"commit": self.stored.extend, "deliver": partial(self._deliver, name), "answer": self.post}[kind](message)
            self.check()
        return bool(self.steps)

    def _deliver(self, name, request):
        member = self.members[name]
        member.for_hub = None
        refusal = member.send(request)
        if not (refusal or member.for_hub):
            member.wait(2)
        self.steps.append(("answer", name, Heard(name, refusal or member.for_hub)))

    def check(self):
        """No two members may start one workload, unless the hub has given up on one of them."""
        able = Counter(
            each.spec.origin.uid
            for member in self.members.values()
            for each in member.state.workloads.values()
            if each.spec.origin and not each.status.state.finished and each.status.cluster
            if accounting.abandoned_key(each.spec.origin) not in self.state.notes
        )
        assert max(able.values(), default=0) <= 1, able

    def settle(self):
        assert not self.advance(), "the hub never comes to rest"
        self.post(*(Poll(name) for name in self.members))
        assert not self.advance(), "the hub never comes to rest"
        for name, member in self.members.items():
            if self.state.members[name].in_sync:
                entries = tuple(member.stored.history[accounting.cursor(self.state, self.state.members[name]) :])
                told = {(each.uid, each.attempt) for each in entries}
                intervals = tuple(each for each in member.stored.intervals.values() if (each.uid, each.attempt) in told)
                self.post(Heard(name, RecountResponse(entries, intervals, len(member.stored.history))))
        self.advance()

    def wait(self, seconds, every=1):
        for _ in range(round(seconds / every)):
            self.now_ms += round(every * 1000)
            for member in self.members.values():
                member.wait((self.now_ms - member.now_ms) / 1000 if member.now_ms < self.now_ms else 0)
            self.settle()

    def send(self, event):
        [reply] = self.post(event)
        self.settle()
        if isinstance(reply, MoorageError):
            raise reply
        return reply

    def apply(self, *config, **fields):
        return self.send(ApplyRequest(config=Config.of(config), **fields))

    def submit(self, *specs):
        for submission in self.send(SubmitRequest(workloads=specs)).submissions:
            assert submission.problem is None, submission.problem

    def cancel(self, uid):
        self.send(CancelRequest(workload=WorkloadRef(uid)))

    def hold(self, uid):
        self.send(HoldRequest(workload=WorkloadRef(uid)))

    def release(self, uid):
        self.send(ReleaseRequest(workload=WorkloadRef(uid)))

    def lose(self, name):
        still_open = [each for each in self.stored.intervals.values() if each.cluster == name and not each.end_at_ms]
        return self.send(DeclareLost(DeclareLostRequest(cluster=name), still_open))

    def obey(self):
        for member in self.members.values():
            member.obey()
        self.settle()

    def finish(self, *uids):
        for uid in uids:
            self.members[self.status(uid).cluster].finish(uid)
        self.wait(1)

    def status(self, uid):
        return self.state.workloads[uid].status

    def where(self, uid):
        return self.status(uid).cluster, self.status(uid).state.name

    def evictions(self):
        return {name: evicted for name, member in self.members.items() if (evicted := member.evictions())}

    def starts(self, uid):
        return [name for name, member in self.members.items() for each in member.events(uid) if each == "ADMITTED"]

    def gpu_seconds(self, uid):
        intervals = (each for each in self.stored.intervals.values() if each.uid == uid)
        return (
            sum(each.milli_gpus / 1000 * ((each.end_at_ms or self.now_ms) - each.start_at_ms) for each in intervals)
            / 1000
        )

    def events(self, uid):
        return [entry.event for entry in self.stored.history if entry.uid == uid]
